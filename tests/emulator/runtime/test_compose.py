"""The files of a Compose project. `test_project_in_docker.py` runs them."""

import re
import tomllib
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet.runtime.compose import PublicAddress, compose_file, write_project
from banditfleet.runtime.services import PACKAGES, machine_containers
from banditfleet.scenario.loading import load
from banditfleet_core.errors import InputError
from tests.support.commands import banditfleet, room_for, small

CHECKOUT = Path(__file__).parents[3]


def fleet(*ids):
    return load(small(h=1, machines=[{"id": id} for id in ids]))


def test_the_checkouts_files_are_the_commands_output(tmp_path):
    assert banditfleet("compose", "--out=project", cwd=tmp_path).returncode == 0
    for name in "docker-compose.yml", "Dockerfile", ".dockerignore":
        assert (CHECKOUT / name).read_text() == (tmp_path / "project" / name).read_text(), (
            f"run `banditfleet compose --out DIR`, and copy {name} from there"
        )
    ours, theirs = (
        tomllib.loads((folder / "pyproject.toml").read_text())
        for folder in (CHECKOUT, tmp_path / "project")
    )
    assert ours["build-system"] == theirs["build-system"]
    assert ours["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"] == list(PACKAGES)


names = st.text("aA2-_ é漢😀$\"'\\:#{}/", min_size=1, max_size=4).map(str.strip).filter(bool)


@settings(max_examples=30)
@given(st.lists(names | st.sampled_from(["agent", "broker", "x" * 100]), min_size=1, unique=True))
def test_any_ids_get_distinct_plain_services_and_stay_text(ids):
    plan = fleet(*ids)
    services = yaml.safe_load(compose_file(plan))["services"]
    machines = [container.name for container in machine_containers(plan).values()]
    assert list(services) == ["setup", "broker", "agent", *machines]
    assert all(re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", name) for name in services)
    given_ids = [services[name]["command"][-1] for name in machines]
    assert given_ids == [f"--id={id}".replace("$", "$$") for id in ids]


def test_a_project_holds_the_trace_and_the_users_classes_and_no_drawn_seed(tmp_path):
    (tmp_path / "links.csv").write_text("machine,arm,reward\na,x,1\na,y,0\nb,x,1\nb,y,0\n")
    (tmp_path / "mine.py").write_text("class First:\n    def command(self, history): return 0\n")
    scenario = tmp_path / "fleet.toml"
    scenario.write_text('rounds = 9\nh = 1\ntrace = "links.csv"\npolicy.name = "mine:First"\n')
    plan = load(scenario)
    write_project(plan, tmp_path / "project")
    (tmp_path / "links.csv").unlink()

    copy = load(tmp_path / "project/scenario/scenario.toml")
    assert not copy.seed_given
    assert copy.with_seed(plan.seed) == plan
    assert (copy.folder / "mine.py").is_file()


def test_a_project_is_rewritten_in_place_but_no_other_folder_is(tmp_path):
    write_project(fleet("a"), tmp_path)
    (tmp_path / "runs/kept").touch()
    write_project(fleet("b"), tmp_path)
    assert "machine-b" in (tmp_path / "docker-compose.yml").read_text()
    assert (tmp_path / "runs/kept").exists()

    (tmp_path / "pyproject.toml").write_text("[project]\n")
    with pytest.raises(InputError, match="holds other files"):
        write_project(fleet("a"), tmp_path)
    with pytest.raises(InputError, match="Cannot write"):
        write_project(fleet("a"), tmp_path / "pyproject.toml")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"machines": [{"id": "a"}, {"id": "pi", "device": True}]}, "Add --publish"),
        ({"machines": [{"id": "a"}, {"id": "pi", "command": ["true"]}]}, "Add --publish"),
        ({"machines": [{"id": "a"}, {"id": "pi", "build": "/nowhere"}]}, "no Dockerfile in"),
        ({"faults": [{"at": 5, "do": "kill", "target": "evil"}]}, "only `run` and `simulate`"),
        ({"machines": [{"id": "m", "count": 1_001}]}, "about 1,000 containers"),
    ],
)
def test_what_containers_cannot_play_is_refused_before_anything_is_written(
    tmp_path, changes, complaint
):
    with pytest.raises(InputError, match=complaint):
        write_project(load(small(**changes)), tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("typed", "mapping"),
    [
        ("Lab.example.org", "8883:8883"),
        ("192.168.1.20:443", "443:8883"),
        ("localhost:9000", "127.0.0.1:9000:8883"),
    ],
)
def test_only_the_tls_port_is_ever_published(typed, mapping):
    plan = load(small(machines=[{"id": "a"}, {"id": "pi", "device": True}]))
    services = yaml.safe_load(compose_file(plan, PublicAddress.parse(typed)))["services"]
    assert {name: s["ports"] for name, s in services.items() if "ports" in s} == {
        "broker": [mapping]
    }
    assert "machine-pi" not in services
    assert services["agent"]["command"][-1] == f"--url={PublicAddress.parse(typed).url}"


@pytest.mark.parametrize(
    "typed", ["", "8883", ":8883", "0.0.0.0", "a,DNS:b", "mqtts://lab", "lab:0", "lab:x", "lab/x"]
)
def test_a_bad_address_is_shown_the_right_form(typed):
    with pytest.raises(InputError, match=r"such as lab\.example\.org"):
        PublicAddress.parse(typed)


def test_only_a_traces_rewards_are_copied(tmp_path):
    rows = ["=a;x,0,0.25", "=a;x,1,0.1", "北,0,1", "北,1,0", "北,1,0.5", "hidden,0,1"]
    lines = ["machine,arm,reward,token", *(f"{row},hunter2" for row in rows)]
    (tmp_path / "log.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    plan = load({"trace": str(tmp_path / "log.csv"), "omit": ["hidden"], "rounds": 9, "h": 1})
    write_project(plan, tmp_path / "project")
    folder = tmp_path / "project/scenario"
    assert not any(re.search(b"hunter2|hidden", path.read_bytes()) for path in folder.iterdir())
    assert load(folder / "scenario.toml").trace.digest == plan.trace.digest
    write_project(fleet("a"), tmp_path / "project")
    assert [path.name for path in folder.iterdir()] == ["scenario.toml"]


@pytest.mark.parametrize("room", [0, 3_000])
def test_what_a_full_disk_left_is_taken_up_again(tmp_path, room):
    done = banditfleet("compose", "--out=project", cwd=tmp_path, **room_for(room))
    assert "Cannot write to project" in done.stderr
    write_project(load(), tmp_path / "project")
    assert (tmp_path / "project/scenario/scenario.toml").is_file()


def test_every_bind_mount_is_labelled_for_selinux():
    services = yaml.safe_load(compose_file(load(), PublicAddress.parse("lab")))["services"].values()
    mounts = [mount for service in services for mount in service["volumes"] if mount[0] == "."]
    assert {mount.split(":")[-1] for mount in mounts} == {"z", "ro,z"}


@pytest.mark.parametrize(("heading", "zone"), [("when", ""), ("last_changed", "+02:00")])
def test_a_trace_in_order_is_copied_with_its_times_and_its_range_applied(tmp_path, heading, zone):
    rows = [
        f"2026-03-01T10:{minute:02}:07{zone},{id},{minute % 9 - 3},hunter2\n"
        for id in "ba"
        for minute in [*range(20), *range(30, 50)]
    ]
    (tmp_path / "log.csv").write_text(f"{heading},node,celsius,token\n{''.join(rows)}")
    keys = {"columns": {"machine": "node", "reward": "celsius"}, "reward_range": [-10, 30]}
    plan = load({"trace": str(tmp_path / "log.csv"), "in_order": True, "h": 1, **keys})
    write_project(plan, tmp_path / "project")
    copy = load(tmp_path / "project/scenario/scenario.toml")
    assert (copy.trace.digest, copy.time_of(9)) == (plan.trace.digest, plan.time_of(9))
    assert "hunter2" not in copy.trace.path.read_text()


@settings(max_examples=30)
@given(st.lists(names, min_size=2, unique=True))
def test_a_container_device_gets_a_relay_and_its_words_stay_text(ids):
    devices = [{"id": id, "image": "radio:1", "command": ["say", id]} for id in ids[1:]]
    plan = load(small(h=1, machines=[{"id": ids[0]}, *devices]))
    services = yaml.safe_load(compose_file(plan))["services"]
    assert len(services) == 4 + 2 * len(devices)
    for id in ids[1:]:
        relay = machine_containers(plan)[id]
        device, text = services[relay.companion.name], id.replace("$", "$$")
        assert (device["command"], device["environment"]["BANDITFLEET_ID"]) == (["say", text], text)
        assert device["network_mode"] == f"service:{relay.name}"
        assert services[relay.name]["command"][-2:] == ["relay", f"--id={text}"]
        assert relay.companion.name in services["agent"]["depends_on"]


def test_a_build_folder_is_copied_without_what_docker_would_ignore(tmp_path):
    kept = {"Dockerfile", ".dockerignore", "main.py", "lib/a.py", "lib/wifi.txt", "keys/public.pem"}
    left_out = {".env", "wifi.txt", "keys/private.pem", "lib/deep/a.log", ".git/config"}
    for name in kept | left_out:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    rules = "# main.py", ".*", "Dockerfile", "/*.txt ", "./keys/", "!keys/pub*", "**/*.log", ""
    (tmp_path / ".dockerignore").write_text("\n".join(rules))
    plan = load(small(h=1, machines=[{"id": "porch", "build": str(tmp_path)}]))
    copy = tmp_path / "project/builds/machine-porch"
    for _ in range(2):  # the project is inside the folder, and must not be copied into itself
        write_project(plan, tmp_path / "project")
        assert {str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_file()} == kept

    from_the_copy = load(small(h=1, machines=[{"id": "porch", "build": str(copy)}]))
    with pytest.raises(InputError, match="would be lost"):
        write_project(from_the_copy, tmp_path / "project")
    assert (copy / "main.py").exists()


def test_a_build_folder_may_be_in_the_project(tmp_path):
    write_project(fleet("a"), tmp_path)
    (tmp_path / "porch").mkdir()
    (tmp_path / "porch/Dockerfile").touch()
    plan = load(small(h=1, machines=[{"id": "porch", "build": str(tmp_path / "porch")}]))
    write_project(plan, tmp_path)
    assert (tmp_path / "builds/machine-porch/Dockerfile").exists()
