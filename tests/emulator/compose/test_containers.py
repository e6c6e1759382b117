"""Compose projects in real containers. The first test to run builds the image, for minutes."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from banditfleet import verify
from banditfleet.hosting.tasks import recorded_summary
from banditfleet.record.folder import read
from banditfleet.scenario import load
from banditfleet.simulator import simulate_seeds
from banditfleet_broker.credentials import password
from tests.support.brokers import free_port
from tests.support.commands import banditfleet, recorded_round, small, wait_until, write
from tests.support.containers import compose_command, docker, project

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


# It dawdles until the test has done its harm, so the run cannot end too soon.
POLICY = """
import os, time

class Dawdler:
    def command(self, history):
        if not os.path.exists("/tmp/hurry"):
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

        assert fleet.exit_codes() == dict.fromkeys(box, 0) | {"machine-kuche-1": 137}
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


DEVICE = "import banditfleet, sys; banditfleet.serve(lambda _: 0.9, id='pi', broker=sys.argv[1])"


def test_a_device_joins_over_tls_and_each_start_is_a_new_run_with_its_own_exit_code(tmp_path):
    machines = [{"id": "good"}, {"id": "pi", "device": True}]
    write(tmp_path, small(rounds=200, machines=machines, expect={"excluded": ["good"]}))
    address = f"127.0.0.1:{free_port()}"
    made = banditfleet("compose", "fleet.toml", "--out=project", "--publish", address, cwd=tmp_path)
    assert made.returncode == 0

    with project(tmp_path / "project") as fleet:
        told = fleet.compose("run", "--rm", "broker", "banditfleet", "password", "pi")
        login = {
            "BANDITFLEET_PASSWORD": told.splitlines()[-1],
            "BANDITFLEET_CA_FILE": "project/certificates/ca.crt",
        }
        device = [sys.executable, "-c", DEVICE, f"mqtts://{address}"]
        with subprocess.Popen(device, cwd=tmp_path, env=os.environ | login) as pi:
            try:
                fleet.compose("run", "--rm", "agent", exit_code=1)  # `good` is not excluded
                assert set(fleet.exit_codes().values()) == {0}
                fleet.compose("up")
            finally:
                pi.kill()

    first, second = map(summary_in, fleet.runs())
    assert first == second
    assert (first["outcome"], first["machines"]["pi"]["pulls"]) == ("completed", 200)
