"""Compose projects in real containers. The first test to run builds the image, for minutes."""

import json
import os
import shutil
import stat
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from banditfleet import load as load_run
from banditfleet import verify
from banditfleet.record.folder import read, recorded_summary
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds
from banditfleet_core.mqtt.credentials import password
from banditfleet_core.mqtt.endpoint import DeviceFile
from tests.support.brokers import free_port
from tests.support.commands import banditfleet, recorded_round, small, wait_until, write
from tests.support.containers import SENSOR, compose_command, device_image, docker, project
from tests.support.devices import EXAMPLES, KINDS, enrolled
from tests.support.telemetry import backend, greenhouse, received, rounds_of

pytestmark = [pytest.mark.compose, pytest.mark.timeout(900), pytest.mark.xdist_group("compose")]

CHECKOUT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def _needs_compose():
    compose_command()


def summary_in(run):
    return json.loads((run / "summary.json").read_text())


def unreachable_in(run):
    with read(run) as record:
        machines = recorded_summary(record).machines
    return {id for id, machine in machines.items() if machine.status == "unreachable"}


def clone(folder):
    """The checkout as it would be committed, owned by an ordinary user."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=CHECKOUT, text=True).split("\0")
    for name in filter(lambda name: (CHECKOUT / name).is_file(), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, folder / name)
    if os.geteuid() == 0:
        subprocess.run(["chown", "-R", "1234:1234", folder], check=True)
    return folder


def test_up_in_a_fresh_clone_plays_the_default_scenario_in_private(tmp_path):
    with project(clone(tmp_path)) as fleet:
        fleet.compose("up", "--detach")
        containers = fleet.containers()
        broker, evil = containers["broker"]["Id"], containers["machine-evil"]["Id"]
        secret = docker("exec", broker, "cat", "/private/secret").strip()
        evils_files = docker("exec", evil, "grep", "-r", "", "/private")
        assert set(fleet.exit_codes().values()) == {0}
        logs = fleet.compose("logs")
        network = json.loads(docker("network", "inspect", f"{fleet.name}_fleet"))[0]

    assert evils_files == f"/private/password:{password(secret, 'machine.evil')}\n"
    assert network["Internal"]
    del containers["setup"]
    assert len(containers) == 7
    for service, container in containers.items():
        assert container["Config"]["User"] == "10001:10001"
        assert not container["HostConfig"]["PortBindings"]
        volumes = [mount["Name"] for mount in container["Mounts"] if mount["Type"] == "volume"]
        assert volumes == [f"{fleet.name}_{service}"]

    [run] = fleet.runs()
    assert summary_in(run) == simulate_seeds(load(), [1])[0].model_dump(mode="json")
    owner = tmp_path.stat()
    assert run.parent.stat().st_uid == owner.st_uid
    for path in run, *run.rglob("*"):
        needed = stat.S_IRWXG if path.is_dir() else stat.S_IRGRP
        assert (path.stat().st_gid, path.stat().st_mode & needed) == (owner.st_gid, needed)

    files = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    in_sight = files + (logs + json.dumps(containers)).encode()
    for private in secret, password(secret, "agent"), password(secret, "machine.evil"):
        assert private.encode() not in in_sight


# In a machine it dawdles until the test has injected its faults, so the run cannot end too soon.
POLICY = """
import os, sys, time

class Dawdler:
    def command(self, history):
        if "machine" in sys.argv and not os.path.exists("/tmp/hurry"):
            time.sleep(0.05)
        return 0
"""


def test_a_run_survives_what_docker_can_do_to_it(tmp_path):
    ids = ["Küche/1", "$HOME", "--help", "agent"]
    rows = [f"{id},{arm},{reward}" for id in ids for arm, reward in [("x", 0.9), ("y", 0.2)]]
    (tmp_path / "links.csv").write_text("\n".join(["machine,arm,reward", *rows]), encoding="utf-8")
    (tmp_path / "mine.py").write_text(POLICY)
    scenario = {"rounds": 6_000, "h": 2, "trace": "links.csv", "batch": 8, "deadline_s": 2}
    write(tmp_path, scenario | {"policy": {"name": "mine:Dawdler"}, "start_timeout_s": 200})
    assert banditfleet("compose", "fleet.toml", "--out=project", cwd=tmp_path).returncode == 0

    with project(tmp_path / "project") as fleet:
        fleet.compose("up", "--detach")
        [run] = fleet.runs()
        box = {service: container["Id"] for service, container in fleet.containers().items()}
        network = f"{fleet.name}_fleet"

        def play_on():
            target = recorded_round(run) + 24
            wait_until(lambda: recorded_round(run) >= target)

        def is_healthy(service):
            return fleet.containers()[service]["State"]["Health"]["Status"] == "healthy"

        play_on()
        wait_until(lambda: is_healthy("agent") and is_healthy("machine-home"))
        docker("network", "disconnect", network, box["machine-help"])
        docker("kill", box["machine-kuche-1"])
        docker("pause", box["machine-home"])
        wait_until(lambda: unreachable_in(run) == {"--help", "Küche/1", "$HOME"})
        status = "exec", box["broker"], "banditfleet", "status", "--broker=mqtt://localhost"
        wait_until(lambda: "3 unreachable, 1 active" in docker(*status))
        docker("unpause", box["machine-home"])
        docker("network", "connect", network, box["machine-help"])
        play_on()
        docker("restart", box["broker"])
        play_on()
        docker("restart", box["agent"])
        play_on()
        docker("kill", box["agent"])
        docker("start", "--attach", box["setup"])  # as Compose does before it starts any service
        docker("start", box["agent"])
        play_on()
        wait_until(lambda: unreachable_in(run) == {"Küche/1"})
        for service in "machine-home", "machine-help", "machine-agent":
            docker("exec", box[service], "touch", "/tmp/hurry")

        assert fleet.exit_codes() == dict.fromkeys(box, 0) | {"machine-kuche-1": 137, "agent": 1}
        said = docker("logs", box["agent"])

    assert f"To resume: banditfleet run runs/{run.name}/scenario.toml --out=runs/{run.name}" in said
    assert (run / "run.db").stat().st_mode & stat.S_IWGRP
    assert fleet.runs() == [run]
    summary = summary_in(run)
    assert (summary["outcome"], summary["pulls"] + summary["missed"]) == ("completed", 12_000)
    assert summary["missed"] > 0
    assert len(summary["resumed_at"]) == 2
    statuses = {id: machine["status"] for id, machine in summary["machines"].items()}
    assert statuses == dict.fromkeys(ids, "active") | {"Küche/1": "unreachable"}
    assert (verification := verify(run)), verification


def test_devices_join_over_tls_and_each_start_is_a_new_run_with_its_own_exit_code(tmp_path):
    machines = [{"id": "good"}, *({"id": id, "device": True} for id in KINDS)]
    write(tmp_path, small(rounds=200, h=4, machines=machines, expect={"excluded": ["good"]}))
    address = f"127.0.0.1:{free_port()}"
    made = banditfleet("compose", "fleet.toml", "--out=project", "--publish", address, cwd=tmp_path)
    assert "docker compose run --rm enroll ID" in made.stdout

    with project(tmp_path / "project") as fleet, ExitStack() as devices:
        for kind in KINDS:
            fleet.compose("run", "--rm", "enroll", kind)
            devices.enter_context(enrolled(kind, fleet.folder / f"devices/{kind}.json"))
        said = fleet.compose("run", "--rm", "agent", exit_code=1)  # `good` is not excluded
        assert set(fleet.exit_codes().values()) == {0}
        fleet.compose("up")
        told = fleet.compose("run", "--rm", "--no-deps", "broker", "banditfleet", "password", "pi")

    assert f"at mqtts://{address}." in said
    device = DeviceFile.read(fleet.folder / "devices/pi.json")
    assert device.password == told.splitlines()[-1]
    assert device.ca == (fleet.folder / "certificates/ca.crt").read_text()
    assert len(fleet.runs()) == 2
    for summary in map(summary_in, fleet.runs()):
        assert (summary["outcome"], summary["pulls"]) == ("completed", 800)


def test_a_project_builds_starts_and_stops_the_devices_that_are_containers(tmp_path):
    (porch := tmp_path / "porch").mkdir()
    shutil.copy(EXAMPLES / "paho_machine.py", porch)  # it knows only the documented variables
    with device_image(tmp_path) as image:
        (porch / "Dockerfile").write_text(
            f'FROM {image}\nCOPY paho_machine.py /\nCMD ["python", "/paho_machine.py"]\n'
        )
        shed = {"id": "$HOME/shed", "image": image, "command": ["python", "-c", SENSOR]}
        machines = [{"id": "good"}, {"id": "porch", "build": "porch"}, shed]
        shed["link"] = {"duplicate": 1}
        write(tmp_path, small(rounds=200, h=3, machines=machines, start_timeout_s=200))
        assert banditfleet("compose", "fleet.toml", "--out=project", cwd=tmp_path).returncode == 0
        shutil.rmtree(porch)  # the project has its own copy

        with project(tmp_path / "project") as fleet:
            said = fleet.compose("run", "--rm", "agent")
            codes = fleet.exit_codes()

    killed = {"machine-porch", "machine-home-shed"}  # these two programs would serve for ever
    relays = {"relay-porch", "relay-home-shed"}
    assert codes.keys() == {"setup", "broker", "machine-good", *relays, *killed}
    assert {service for service, code in codes.items() if code} == killed
    assert "enroll" not in said
    [run] = fleet.runs()
    assert [machine["pulls"] for machine in summary_in(run)["machines"].values()] == [200] * 3
    with read(run) as record:
        assert record.database.health()["$HOME/shed"].repeats > 0


def test_a_run_with_no_end_outlasts_its_containers_and_takes_a_new_device(tmp_path):
    def write_project(*ids):
        stuck = {"id": "stuck", "noise": {"kind": "stuck-reward", "value": 0.0}}
        machines = [{"id": "good", "count": 2}, stuck, *({"id": id, "device": True} for id in ids)]
        exclusion = {"check_every": 16, "honest": 2}
        scenario = {"h": 2, "arms": [0.9, 0.8], "round_s": 0.01, "exclusion": exclusion}
        write(tmp_path, scenario | {"machines": machines, "start_timeout_s": 30, "deadline_s": 2})
        made = banditfleet("compose", "fleet.toml", "--out=project", published, cwd=tmp_path)
        assert made.returncode == 0, made.stderr

    def operate(*arguments):
        command = "banditfleet", *arguments, "--broker=mqtt://localhost"
        return fleet.compose("exec", "-T", "broker", *command)

    published = f"--publish=127.0.0.1:{free_port()}"
    write_project("pi")
    with project(tmp_path / "project") as fleet, ExitStack() as devices:
        fleet.compose("run", "--rm", "enroll", "pi")
        pi = devices.enter_context(enrolled("pi", fleet.folder / "devices/pi.json"))
        fleet.compose("up", "--detach")
        [run] = fleet.runs()
        wait_until(lambda: recorded_round(run) > 0 and "stuck" in load_run(run).summary.excluded)

        fleet.compose("run", "--rm", "enroll", "pi", "--renew")
        fleet.compose("restart", "broker")
        pi.wait_for("refused the password")
        joins = pi.output.count("Joined")
        pi.power_off()
        pi.power_on()
        pi.wait_for("Joined", joins + 1)
        fleet.compose("stop")
        assert fleet.exit_codes()["agent"] == 0
        assert "To resume: docker compose up" in fleet.compose("logs", "agent")
        stopped_at = recorded_round(run)

        write_project("pi", "new")
        fleet.compose("up", "--detach")
        wait_until(lambda: recorded_round(run) > stopped_at)
        assert "is back" in operate("readmit", "stuck")
        assert "new" in [each["id"] for each in json.loads(operate("status", "--json"))["machines"]]
        wait_until(lambda: load_run(run).summary.machines["stuck"].readmissions == 1)

    assert fleet.runs() == [run]
    assert (verification := verify(run)), verification


def test_a_project_waits_for_its_client_and_stops_it_at_the_end(tmp_path):
    with device_image(tmp_path) as image:
        client = backend(python="python", image=image)
        scenario = greenhouse(machines=[{"id": "$HOME/1"}], clients=[client], start_timeout_s=200)
        write(tmp_path, scenario)
        assert banditfleet("compose", "fleet.toml", "--out=project", cwd=tmp_path).returncode == 0
        with project(tmp_path / "project") as fleet:
            fleet.compose("run", "--rm", "agent")
            codes = fleet.exit_codes()
            said = fleet.compose("logs", "--no-log-prefix", "client-backend")
    assert rounds_of(received(said), "$HOME/1") == [*range(1, 61)]
    assert {service for service, code in codes.items() if code} == {"client-backend"}
