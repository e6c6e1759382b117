"""`run --compose` and `start_fleet(compose=True)`, in real containers."""

import json
import signal
import sys
from contextlib import aclosing

import pytest

import banditfleet
from banditfleet.runtime.children import Job
from banditfleet.runtime.children.containers import LABEL, Container, Containers, UserContainer
from tests.support.commands import recorded_round, small, started, wait_until, write
from tests.support.containers import SENSOR, compose_command, device_image, docker
from tests.support.telemetry import backend, greenhouse, received_in, rounds_of

pytestmark = [pytest.mark.compose, pytest.mark.timeout(900), pytest.mark.xdist_group("compose")]


@pytest.fixture(autouse=True)
def _needs_docker():
    compose_command()


@pytest.fixture
def image(tmp_path):
    with device_image(tmp_path) as tag:
        yield tag


def label_of(folder):
    """That of the run whose agent records to this folder."""
    [agent] = docker("ps", "--all", "--quiet", f"--filter=volume={folder}").split()
    return f"--filter=label={LABEL}={inspect([agent])[0]['Config']['Labels'][LABEL]}"


def inspect(ids):
    return json.loads(docker("inspect", *ids))


def left_behind(label):
    return docker("ps", "--all", "--quiet", label) + docker("network", "ls", "--quiet", label)


async def test_faults_land_on_containers_as_they_do_on_processes(start_fleet, image, tmp_path):
    (tmp_path / "porch").mkdir()
    (tmp_path / "porch/Dockerfile").write_text(
        f"FROM {image}\nCMD {json.dumps(['python', '-c', SENSOR])}\n"
    )
    machines = [{"id": "good", "count": 2}, {"id": "porch", "build": "porch"}]
    scenario = small(rounds=400, h=2, machines=machines, deadline_s=4, read_s=0)
    fleet = await start_fleet(write(tmp_path, scenario), compose=True)
    await fleet.advance(to=100)
    await fleet.partition("good-1")
    await fleet.freeze("porch")
    label = label_of(fleet.folder)
    containers = inspect(docker("ps", "--quiet", label).split())
    await fleet.advance(to=150)
    await fleet.heal("good-1")
    await fleet.thaw("porch")
    await fleet.kill("porch")
    await fleet.restart("porch")
    await fleet.set_link("porch", split=1, join=0.5)
    await fleet.blackhole("broker", for_s=0)
    await fleet.refuse("porch", code=3)
    await fleet.heal("porch")
    await fleet.inject("good-2", kind="defective", rate=0.1)
    await fleet.kill("agent", for_s=0)
    await fleet.kill("broker", for_s=0)
    summary = (await fleet.finish()).summary

    def names(condition):
        """Without the run's name before them and the number after them."""
        return sorted("-".join(c["Name"].split("-")[2:-1]) for c in containers if condition(c))

    machines = ["machine-good-1", "machine-good-2", "machine-porch"]
    assert names(bool) == ["agent", "broker", *machines, "relay-porch"]
    assert names(lambda c: c["State"]["Paused"]) == ["machine-porch"]
    # The device has no network of its own, and the machine is disconnected.
    off_network = names(lambda c: not c["NetworkSettings"]["Networks"])
    assert off_network == ["machine-good-1", "machine-porch"]
    assert [m["Source"] for c in containers for m in c["Mounts"]] == [str(fleet.folder)]
    assert not left_behind(label)
    as_process = {
        "machines.porch.build": None,
        "machines.porch.command": [sys.executable, "-c", SENSOR],
    }
    again = await banditfleet.run_async(
        fleet.folder / "replay.toml", overrides=as_process, out=tmp_path / "again"
    )
    assert summary.missed > 0
    assert summary == again.summary


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_nothing_is_left_behind_however_the_run_ends(number, code, image, tmp_path):
    machines = [{"id": "porch", "image": image, "command": ["python", "-c", SENSOR]}]
    faults = [{"at": 1, "do": "freeze", "target": "porch"}]
    scenario = write(tmp_path, small(h=1, machines=machines, faults=faults, deadline_s=600))
    with started("run", scenario, "--compose", "--out=out", cwd=tmp_path) as run:
        wait_until(lambda: recorded_round(tmp_path / "out") or run.poll(), timeout_s=600)
        label = label_of(tmp_path / "out")
        wait_until(lambda: docker("ps", "--quiet", "--filter=status=paused", label))
        run.send_signal(number)
        assert run.wait() == code
        if number == signal.SIGKILL:
            wait_until(lambda: not left_behind(label))
        assert not left_behind(label)
    assert banditfleet.load(tmp_path / "out").summary.rounds == 1


def test_a_device_that_exits_is_reported_with_its_code_and_last_line(image, tmp_path):
    command = ["sh", "-c", "echo no radio; exit 3"]
    scenario = small(h=1, machines=[{"id": "porch", "image": image, "command": command}])
    with pytest.raises(banditfleet.RunError, match=r'porch exited with code 3.*"no radio"'):
        banditfleet.run(scenario, out=tmp_path / "out", compose=True)


async def test_a_job_that_fails_before_its_companion_starts_gives_its_error(image, tmp_path):
    companion = UserContainer("device", image, ("true",), {})
    (folder := tmp_path / "ours").mkdir()
    (folder / "Dockerfile").write_text(f"FROM {image}\n")
    async with aclosing(Containers({"job": Container("relay", companion=companion)})) as containers:
        await containers.prepare(folder)
        with pytest.raises(banditfleet.RunError, match="crashed with TypeError"):
            await containers.start(Job("job", len, tmp_path / "job.log"))


def test_a_client_in_a_container_takes_faults(image, tmp_path):
    faults = [
        {"at": 0, "do": "partition", "target": "backend"},
        {"at": 10, "do": "heal", "target": "backend"},
        {"at": 10, "do": "kill", "target": "backend"},
        {"at": 20, "do": "restart", "target": "backend"},
    ]
    client = backend(python="python", image=image)
    scenario = greenhouse(machines=[{"id": "bench"}], clients=[client], faults=faults)
    assert banditfleet.run(scenario, out=tmp_path / "out", compose=True).passed
    assert rounds_of(received_in(tmp_path / "out"), "bench") == [*range(21, 61)]
