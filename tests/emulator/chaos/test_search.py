"""`banditfleet chaos` on real programs."""

import asyncio
import sys
from xml.etree import ElementTree

import pytest

from banditfleet import InputError, verify
from banditfleet.chaos import Search
from banditfleet.scenario.loading import load
from tests.support.commands import banditfleet, small, write
from tests.support.programs import micropython_program, paho_program, serve_program, with_program

# This seed's first schedule only disconnects porch, so there is little to shrink.
SHORT = {"rounds": 96, "seed": 12, "exclusion": {"check_every": 8}}


@pytest.mark.parametrize(
    ("bug", "words"),
    [
        ("exits-when-dropped", "The program of porch exited with code 1"),
        ("never-subscribes-again", "Playing it again with the scenario's own deadlines"),
    ],
)
def test_a_bug_is_shrunk_to_a_scenario_that_run_replays(tmp_path, bug, words):
    scenario = with_program(paho_program(tmp_path, bug), deadline_s=2, **SHORT)
    arguments = write(tmp_path, scenario), "--out=found", "--junit=ci/chaos.xml", "--jobs=1"
    done = banditfleet("chaos", *arguments, cwd=tmp_path)
    assert done.returncode == 1
    assert "To replay it: banditfleet run found/scenario.toml" in done.stdout
    assert words in done.stdout
    assert {path.name for path in (tmp_path / "found").iterdir()} == {"run", "scenario.toml"}
    found = load(tmp_path / "found/scenario.toml")
    assert 1 <= len(found.faults) <= 2
    assert found.timing.deadline_s == 2
    assert verify(tmp_path / "found/run")

    suite = ElementTree.parse(tmp_path / "ci/chaos.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("tests")) == ("1", str(len(suite)))
    unmet = suite[-1].find("failure").get("message")
    assert unmet == "active: expected porch to end active, but it ended unreachable."
    again = banditfleet("run", "found/scenario.toml", cwd=tmp_path)
    assert again.returncode == 1
    assert unmet in again.stdout


@pytest.mark.device
def test_sound_programs_pass(tmp_path):
    commands = paho_program(tmp_path), serve_program(), micropython_program()
    machines = [{"id": f"porch-{n}", "command": command} for n, command in enumerate(commands)]
    scenario = write(tmp_path, small(machines=machines, **SHORT))
    done = banditfleet("chaos", scenario, "--runs=3", "--junit=chaos.xml", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    suite = ElementTree.parse(tmp_path / "chaos.xml").find("testsuite")
    assert [case.get("name") for case in suite] == ["run 1", "run 2", "run 3"]
    assert suite.get("failures") == "0"


def at_first_boot(statement, folder):
    """A sound program, but for what it does the first time that it is started."""
    script = f"""
import os, sys, time
if not os.path.exists("booted"):
    open("booted", "w").close()
    {statement}
os.execv(sys.argv[1], sys.argv[1:])
"""
    command = [sys.executable, "-c", script, *paho_program(folder)]
    return write(folder, with_program(command, **SHORT))


def test_a_crash_counts_though_it_does_not_recur(tmp_path):
    scenario = at_first_boot("sys.exit('no radio')", tmp_path)
    done = banditfleet("chaos", scenario, "--runs=1", cwd=tmp_path)
    assert done.returncode == 1, done.stdout
    assert 'its log ends with "no radio"' in done.stdout


def test_a_failure_that_does_not_recur_raises_no_alarm_and_leaves_nothing(tmp_path):
    scenario = at_first_boot("time.sleep(600)", tmp_path)  # as on a computer that is too busy
    done = banditfleet("chaos", scenario, "--runs=1", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert "Every run passed, but 1 only at a second try." in done.stdout
    assert not list((tmp_path / "runs").iterdir())


def test_a_readmission_does_not_hide_that_a_sound_machine_was_excluded(tmp_path):
    machines = [{"id": "good", "count": 2}, {"id": "weak", "arms": [0.1, 0.0, 0.0]}]
    faults = [{"at": 639, "do": "readmit", "target": "weak"}]
    found = search(small(rounds=640, h=2, machines=machines, faults=faults))
    found.schedule = lambda run: ()
    [problem] = asyncio.run(found.run(1, tmp_path, 1)).problems
    assert problem.startswith("weak is sound, and was excluded at round")


def search(scenario, broker="embedded"):
    return Search(load(scenario), print, broker=broker, compose=False)


def test_the_schedules_follow_the_seed():
    first, again, other = (
        [search(small(seed=seed)).schedule(run) for run in range(1, 6)] for seed in (1, 1, 2)
    )
    assert first == again != other
    assert len(set(first)) == 5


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
