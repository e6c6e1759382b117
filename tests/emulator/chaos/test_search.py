"""`banditfleet chaos` on real programs."""

import asyncio
import sys
from itertools import islice
from xml.etree import ElementTree

import pytest

from banditfleet import InputError, verify
from banditfleet.chaos import Search
from banditfleet.chaos.schedules import LONG_OUTAGE_S, Incident
from banditfleet.runtime import PRELOADED
from banditfleet.runtime.children.processes import Processes
from banditfleet.scenario.faults import Fault
from banditfleet.scenario.loading import load
from tests.support.commands import banditfleet, small, write
from tests.support.programs import (
    firmware_program,
    micropython_program,
    paho_program,
    serve_program,
    with_program,
)

SHORT = {"rounds": 96, "exclusion": {"check_every": 8}}


def search(scenario, broker="embedded", say=print):
    return Search(load(scenario), Processes(PRELOADED), say, broker=broker, compose=False)


async def play(scenario, folder, *incidents, **options):
    """The failure of a search that has only this one schedule."""
    found = search(scenario, **options)
    found.schedules = lambda: iter([incidents])
    return await found.run(1, folder)


def test_a_bug_is_reported_at_once_and_shrunk_to_a_scenario_that_run_replays(tmp_path):
    scenario = with_program(firmware_program("subscribes-once"), deadline_s=4, **SHORT)
    arguments = write(tmp_path, scenario), "--out=found", "--junit=ci/chaos.xml"
    done = banditfleet("chaos", *arguments, cwd=tmp_path)
    assert done.returncode == 1
    cause = "it connected again, and did not subscribe."
    assert done.stdout.index(cause) < done.stdout.rindex("Shrunk to") < done.stdout.rindex(cause)
    assert "To replay it: banditfleet run found/scenario.toml" in done.stdout
    assert "The last lines of found/run/logs/machine.porch.log" in done.stdout
    assert {path.name for path in (tmp_path / "found").iterdir()} == {"run", "scenario.toml"}
    found = load(tmp_path / "found/scenario.toml")
    assert 1 <= len(found.faults) <= 2
    assert found.timing.deadline_s == 4
    assert verify(tmp_path / "found/run")

    suite = ElementTree.parse(tmp_path / "ci/chaos.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("tests")) == ("1", str(len(suite)))
    problem = suite.find("testcase/failure").get("message")
    assert problem.startswith("porch did not come back after")
    again = banditfleet("run", "found/scenario.toml", cwd=tmp_path)
    assert again.returncode == 1
    assert problem in again.stdout
    assert verify(next((tmp_path / "runs").iterdir()))


async def test_the_bugs_of_real_firmware_are_named(tmp_path):
    def one(bug, *faults):
        scenario = with_program(firmware_program(bug), deadline_s=5, rounds=384)
        return play(scenario, tmp_path / bug, *(Incident(*each) for each in faults))

    harmless = (Fault(3, "disconnect", "good-1"),)
    blackhole = Fault(9, "blackhole", "porch"), Fault(20, "heal", "porch")
    deaf, tired, cutting = await asyncio.gather(
        one("no-keepalive", harmless, blackhole),
        one("gives-up-after-5-s", (Fault(9, "kill", "broker", LONG_OUTAGE_S),)),
        one("cuts-the-batch", (Fault(60, "disconnect", "porch"),)),
    )
    assert deaf.schedule == (Incident(*blackhole).instant,)
    assert "since its keepalive is 0" in deaf.problems[0]
    assert tired.schedule[0].fault.for_s == LONG_OUTAGE_S
    assert "it has not tried to connect since" in tired.problems[0]
    assert tired.problems[0].count("No connection: ConnectionRefusedError") == 1
    assert "ConnectionRefusedError (" in tired.problems[0]  # with its count
    assert cutting.schedule == ()
    assert "commands: 32 of them for 6" in cutting.problems[0]


@pytest.mark.device
def test_sound_programs_pass(tmp_path, broker_kind):
    commands = paho_program(tmp_path), serve_program(), micropython_program()
    machines = [{"id": f"porch-{n}", "command": command} for n, command in enumerate(commands)]
    scenario = write(tmp_path, small(machines=machines, deadline_s=30, **SHORT))
    options = "--runs=3", "--junit=chaos.xml", f"--broker={broker_kind}"
    done = banditfleet("chaos", scenario, *options, cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert "Every run passed. Some kinds of fault were not tried" in done.stdout
    suite = ElementTree.parse(tmp_path / "chaos.xml").find("testsuite")
    assert [case.get("name") for case in suite] == ["run 1", "run 2", "run 3"]
    assert suite.get("failures") == "0"
    assert not list((tmp_path / "runs").iterdir())


@pytest.mark.mosquitto
async def test_mosquitto_takes_every_fault_on_the_broker(tmp_path):
    verbs = "kill", "kill", "freeze", "refuse", "stall", "blackhole"
    incidents = (Incident(Fault(at, do, "broker", 0.0)) for at, do in enumerate(verbs, 1))
    scenario = with_program(firmware_program(), deadline_s=30, **SHORT)
    assert await play(scenario, tmp_path, *incidents, broker="mosquitto") is None


def at_first_boot(statement, folder, bug=None, **changes):
    """A program that does this the first time that it is started."""
    script = f"""
import os, sys, time
if not os.path.exists("booted"):
    open("booted", "w").close()
    {statement}
os.execv(sys.argv[1], sys.argv[1:])
"""
    command = [sys.executable, "-c", script, *firmware_program(bug)]
    return write(folder, with_program(command, **SHORT, **changes))


async def test_a_crash_counts_though_it_does_not_recur(tmp_path):
    scenario = at_first_boot("sys.exit('no radio')", tmp_path)
    failure = await play(scenario, tmp_path / "out", Incident(Fault(0, "disconnect", "porch")))
    assert 'its log ends with "no radio"' in failure.problems[0]


async def test_a_late_boot_fails_no_run_and_hides_no_later_failure(tmp_path):
    disconnect = Incident(Fault(9, "disconnect", "porch"))

    async def late(bug):
        def say(line):
            said.append(line)
            (folder / "noticed").touch()

        (folder := tmp_path / str(bug)).mkdir()
        said, wait = [], "while not os.path.exists('noticed'): time.sleep(0.05)"
        scenario = at_first_boot(wait, folder, bug, deadline_s=4)
        return await play(scenario, folder / "out", disconnect, say=say), said

    (nothing, said), (failure, _) = await asyncio.gather(late(None), late("subscribes-once"))
    assert nothing is None
    assert "in doubt\n  porch did not join the run: it has not connected" in said[0]
    assert "only late" in said[-1]
    assert failure.schedule == (disconnect,)


async def test_a_sound_machine_that_is_excluded_must_be_readmitted(tmp_path):
    machines = [{"id": "good", "count": 2}, {"id": "weak", "arms": [0.1, 0.0, 0.0]}]
    scenario = small(rounds=640, h=2, machines=machines)
    [problem] = (await play(scenario, tmp_path / "a")).problems
    assert problem == "active: expected weak to end active, but it ended excluded."
    readmitted = scenario | {"faults": [{"at": 639, "do": "readmit", "target": "weak"}]}
    assert await play(readmitted, tmp_path / "b") is None


def test_the_schedules_follow_the_seed():
    first, again, other = (
        list(islice(search(small(seed=seed)).schedules(), 30)) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert len(set(first)) == 30


@pytest.mark.parametrize(
    ("scenario", "broker", "fix"),
    [
        (small(rounds=300), "embedded", "Raise rounds to 384"),
        (small(), "mqtt://127.0.0.1:1", "Give --broker embedded or mosquitto"),
        (small(h=1, machines=[{"id": "pi", "device": True}]), "embedded", "device a command"),
        (small(h=1, machines=[{"id": "pi", "image": "pi"}]), "embedded", "Add --compose"),
    ],
)
def test_what_chaos_cannot_play_is_refused(scenario, broker, fix):
    with pytest.raises(InputError, match=fix):
        search(scenario, broker)
