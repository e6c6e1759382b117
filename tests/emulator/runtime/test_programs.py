"""A user's program as a device: what it is told, its faults, and its end."""

import json
import signal
import sys

import psutil
import pytest

import banditfleet
from banditfleet import InputError, RunError
from banditfleet.runtime.programs import program_spec
from banditfleet.scenario.loading import load
from banditfleet.scenario.plans import Program
from banditfleet_core.mqtt.credentials import password
from tests.support import commands
from tests.support.commands import is_alive, recorded_round, started, wait_until, write
from tests.support.fleets import happenings, health, log
from tests.support.programs import paho_program, serve_program, with_program

# It leaves a daemon behind that ignores SIGTERM, and then becomes the command in its arguments.
WRAPPER = """
import json, os, signal, sys, time
json.dump(dict(os.environ), open("environment.json", "w"))
with open("pids", "a") as pids:
    if not os.fork():
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if daemon := os.fork():
            print(os.getppid(), daemon, file=pids, flush=True)
        else:
            time.sleep(600)
        os._exit(0)
os.wait()
os.execv(sys.argv[1], sys.argv[1:])
"""


def wrapped(folder, **changes):
    (folder / "wrapper.py").write_text(WRAPPER)
    command = [sys.executable, "wrapper.py", *paho_program(folder)]
    return write(folder, with_program(command, **changes))


def processes(folder):
    """The program and its daemon, of the latest boot."""
    return [psutil.Process(int(pid)) for pid in (folder / "pids").read_text().split()[-2:]]


def test_a_run_starts_the_program_and_no_other_command_does(tmp_path, monkeypatch):
    monkeypatch.setenv("BANDITFLEET_SECRET_FILE", str(tmp_path / "secret"))
    result = banditfleet.run(wrapped(tmp_path, rounds=64), out=tmp_path / "run")
    assert (result.summary.machines["porch"].pulls, result.summary.missed) == (64, 0)
    assert "The broker says: Success" in (tmp_path / "run/logs/machine.porch.log").read_text()
    environment = json.loads((tmp_path / "environment.json").read_text())
    told = {name[12:]: text for name, text in environment.items() if name[:12] == "BANDITFLEET_"}
    assert told.keys() == {"ID", "FLEET", "BROKER", "USERNAME", "PASSWORD"}
    # With no link fault there is no relay.
    assert f"Connected to {told['BROKER']}." in (tmp_path / "run/logs/agent.log").read_text()
    assert not any(map(psutil.pid_exists, map(int, (tmp_path / "pids").read_text().split())))

    (tmp_path / "pids").unlink()
    assert banditfleet.load(tmp_path / "run").plan.programs["porch"].cwd == tmp_path
    assert banditfleet.verify(tmp_path / "run")
    for arguments in ["report", "run"], ["export", "run", "--out", "pulls.csv"]:
        assert commands.banditfleet(*arguments, cwd=tmp_path).returncode == 0
    assert not (tmp_path / "pids").exists()


def test_on_a_users_broker_it_gets_no_login_but_its_own(tmp_path, monkeypatch):
    def environment():
        program = Program(("true",), tmp_path)
        return program_spec("porch", program, "f", "mqtt://127.0.0.1:1", None, None).environment

    monkeypatch.setenv("BANDITFLEET_PASSWORD", "the agent's too")
    assert "BANDITFLEET_PASSWORD" not in environment()
    monkeypatch.delenv("BANDITFLEET_PASSWORD")
    (tmp_path / "secret").write_text("s" * 32)
    monkeypatch.setenv("BANDITFLEET_SECRET_FILE", str(tmp_path / "secret"))
    assert environment()["BANDITFLEET_PASSWORD"] == password("s" * 32, "machine.porch")
    assert "BANDITFLEET_SECRET_FILE" not in environment()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_of_a_frozen_program_outlives_its_run(tmp_path, number):
    faults = [{"at": 1, "do": "freeze", "target": "porch"}]
    scenario = wrapped(tmp_path, faults=faults, deadline_s=600)
    with started("run", scenario, "--out", "run", cwd=tmp_path) as run:
        wait_until(lambda: recorded_round(tmp_path / "run"))
        family = processes(tmp_path)
        wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in family))
        run.send_signal(number)
        run.wait()
    wait_until(lambda: not any(map(is_alive, family)))


async def test_a_program_takes_every_fault(start_fleet, tmp_path):
    fleet = await start_fleet(wrapped(tmp_path))
    family = processes(tmp_path)
    await fleet.advance(to=64)
    await fleet.kill("porch")
    assert not any(map(is_alive, family))
    await fleet.set_link("porch", duplicate=1)  # it holds once the program is back
    await fleet.restart("porch")
    await fleet.advance(to=128)
    await fleet.freeze("porch")
    wait_until(lambda: processes(tmp_path)[0].status() == psutil.STATUS_STOPPED)
    await fleet.thaw("porch")
    await fleet.partition("porch")
    await fleet.heal("porch")
    await fleet.disconnect("porch")
    with pytest.raises(InputError, match="choose an emulated machine"):
        await fleet.inject("porch", kind="defective", rate=0.5)
    assert (await fleet.finish()).summary.missed == 0
    assert log(fleet, "machine.porch").count("says: Success") == 4
    assert health(fleet)["porch"].repeats >= 9


async def test_a_one_way_partition_silences_a_machine_that_stays_connected(start_fleet):
    fleet = await start_fleet(with_program(serve_program(), deadline_s=3))
    await fleet.advance(to=64)
    await fleet.partition("porch", direction="to-agent")
    await fleet.partition("good-1", direction="to-machine")
    await fleet.advance(to=128)
    await fleet.heal("porch")
    await fleet.heal("good-1")
    await fleet.finish()
    for id, name in ("porch", "machine.porch"), ("good-1", "machines"):
        story = [(64, "fault"), (64, "unreachable"), (128, "fault"), (128, "back")]
        assert happenings(fleet, id) == story
        assert log(fleet, name).count(f"{id}: Connected") == 1


async def test_the_run_does_not_wait_for_a_program_that_has_exited(start_fleet, tmp_path):
    command = paho_program(tmp_path, "exits-when-dropped")
    patient = {"deadline_s": 3, "read_s": 86_400, "start_timeout_s": 86_400}
    fleet = await start_fleet(with_program(command, **patient), expect={"active": ["good"]})
    await fleet.advance(to=64)
    await fleet.disconnect("porch")
    await fleet.advance(to=128)
    assert fleet.summary.machines["porch"].status == "unreachable"
    assert "The program of porch exited with code 1. See" in log(fleet, "agent")
    await fleet.finish()


async def test_a_program_that_cannot_start_says_why(start_fleet, tmp_path):
    with pytest.raises(InputError, match=r'machines\.porch\.command: there is no executable "a b"'):
        start_fleet(with_program(["a b"]))
    with pytest.raises(RunError, match=r"exited with code 1.*No module named 'radio'"):
        await start_fleet(with_program([sys.executable, "-c", "import radio"]))
    for key, value in ("command", []), ("command", ["\0"]), ("noise", {"kind": "frozen"}):
        with pytest.raises(InputError, match=f"machines.porch.{key}"):
            load(with_program(["true"]), overrides={f"machines.porch.{key}": value})
