"""The plugin as its users meet it: installed, and in a folder with no configuration."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from banditfleet import InputError, RunError, pytest_plugin, verify
from tests.support.commands import small

EXAMPLE = Path(__file__).parents[2] / "examples" / "test_faults.py"

USERS_TESTS = """
import asyncio, sqlite3
import psutil, pytest

KEYS = {"rounds": 200, "h": 1, "arms": [0.9, 0.1], "machines": 2}
processes = []

@pytest.mark.asyncio(loop_scope="module")
async def test_that_fails(start_fleet):
    fleet = await start_fleet(**KEYS, deadline_s=600)
    processes.extend(psutil.Process().children(recursive=True))
    await fleet.freeze("node-1")
    await asyncio.wait_for(fleet.advance(to=100), 0.2)

def test_that_nothing_is_left():
    assert len(processes) == 5
    assert not any(process.is_running() for process in processes)

@pytest.mark.asyncio
async def test_that_overlooks_things(start_fleet):
    doctored, unjudged = await asyncio.gather(
        start_fleet(**KEYS, seed=5), start_fleet(**KEYS, expect={"excluded": []})
    )
    await doctored.advance(to=130)
    doctored.kill("node-1")
    with sqlite3.connect(doctored.folder / "run.db") as database:
        database.execute("DELETE FROM batches WHERE first = 65")
"""


def run_pytest(folder, *arguments):
    command = [sys.executable, "-m", "pytest", f"--basetemp={folder / 'tmp'}", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280).stdout


def test_the_example_passes_in_strict_mode(tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    said = run_pytest(tmp_path)
    assert "mode=Mode.STRICT" in said
    assert re.search(r"= 1 passed in", said), said


def test_it_is_free_until_it_is_used_and_needs_nothing_until_then(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_other():\n"
        "    ours = {name for name in sys.modules if name.startswith('banditfleet')}\n"
        "    assert ours == {'banditfleet', 'banditfleet.pytest_plugin'}\n"
        "    assert not {'numpy', 'pydantic', 'aiomqtt', 'pytest_asyncio'} & set(sys.modules)\n"
    )
    said = run_pytest(tmp_path, "--disable-plugin-autoload", "-p", "banditfleet")
    assert "1 passed" in said, said


def test_failures_name_the_seed_and_the_folder_and_leave_nothing_running(tmp_path):
    (tmp_path / "test_user.py").write_text(USERS_TESTS)
    said = run_pytest(tmp_path, "--fleet-seed=4321", "--show-capture=no")
    assert "1 failed, 2 passed, 1 error in" in said, said
    errors, failures = said.split("= FAILURES =")

    assert "seed: 4321" in failures
    [folder] = re.findall(r"run folder: (.*)", failures)
    assert "The run is unfinished" in str(verify(folder))

    assert "seed: 5\n" in errors
    assert "kill() did nothing. Put `await` before it." in errors
    assert "run.db is damaged: in batches" in errors
    assert "[expect] was never checked" in errors


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"round": 5, "h": 1, "arms": [0.9, 0.1], "machines": 2}, "rounds"),
        ({"scenario": "absent.toml"}, "absent.toml"),
        ({"scenario": small(), "broker": "mosquito"}, 'no broker "mosquito"'),
        ({"task": "covert", "arms": [1, 0], "warden": [1, 1], "eta": 1, "delta": 0.1}, "covert"),
    ],
)
async def test_a_bad_scenario_starts_nothing(start_fleet, keys, message):
    with pytest.raises(InputError, match=message):
        await start_fleet(**keys)


async def test_misuse_gets_a_clear_error_and_the_fleet_goes_on(start_fleet):
    faults = [{"at": 1_900, "do": do, "target": "good-3"} for do in ("kill", "restart")]
    fleet = await start_fleet(small(faults=faults), expect={"excluded": []})
    await fleet.advance(to=10)
    await fleet.freeze("good-1")
    for misuse, message in [
        (fleet.advance(to=5), "Give a round from 10 to 2000"),
        (fleet.advance(to=2_001), "Give a round from 10 to 2000"),
        (fleet.kill("good1"), 'no machine "good1"; did you mean'),
        (fleet.kill("good-1"), "still down from the freeze at 10; thaw it first"),
        (fleet.restart("good-1"), "thaw it first"),
        (fleet.heal("good-2"), "nothing to heal"),
        (fleet.kill("good-2", for_s=1), "for the broker and the agent"),
        (fleet.restart("good-3"), "scenario still has faults"),
        (fleet.kill("broker"), r'kill\("broker"\): for_s is missing.* for_s = 0.5'),
        (fleet.kill("broker", for_s=-1), "for_s must be from 0 to 86,400, not -1"),
        (fleet.freeze("good-2", mid_batch=True), "mid_batch is only for the broker"),
        (fleet.partition("agent"), 'takes "kill" or "freeze"'),
        (fleet.inject("good-1", kind="honest"), "Bring it back first"),
        (fleet.inject("good-2", kind="defective"), "needs rate"),
        (fleet.inject("good-2", kind="defective", rat=0.3), "rate"),
        (fleet.inject("good-2", kind="stuck-command", arm=3), "no arm 3"),
        (fleet.wait_for_exclusion("nobody"), 'no machine "nobody"'),
    ]:
        with pytest.raises(InputError, match=message):
            await misuse
    await fleet.thaw("good-1")

    with pytest.raises(AssertionError, match='"good-1" is not excluded at round 30, but active'):
        await fleet.wait_for_exclusion("good-1", within=20)
    exclusion = await fleet.wait_for_exclusion("evil")
    assert exclusion.round == fleet.round == fleet.summary.machines["evil"].excluded_at
    with pytest.raises(AssertionError, match="expected nobody, but got evil"):
        await fleet.finish()
    with pytest.raises(InputError, match="Cannot kill: the run ended at round 2,000"):
        await fleet.kill("good-1")


async def test_a_run_that_fails_raises_its_problem(start_fleet, tmp_path, monkeypatch):
    (tmp_path / "brittle.py").write_text("class Policy:\n    def command(self, history): 1 / 0\n")
    monkeypatch.chdir(tmp_path)
    fleet = await start_fleet(small(), policy={"name": "brittle:Policy"})
    with pytest.raises(RunError, match="ZeroDivisionError"):
        await fleet.advance(to=10)


def test_the_plugins_hook_is_of_the_kind_that_pluggy_1_0_knows():
    options = pytest_plugin.pytest_runtest_makereport.pytest_impl
    assert (options["hookwrapper"], options["wrapper"]) == (True, False)
