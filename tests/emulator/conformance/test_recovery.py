"""`check-device --command` catches each planted bug by its own check, and passes sound programs."""

import asyncio
import shlex
import sys

import pytest

from banditfleet.conformance import check_program
from banditfleet.scenario.plans import Program
from banditfleet_agent.settings import Timing
from tests.support.commands import banditfleet
from tests.support.programs import BUGS, micropython_program, paho_program, serve_program

pytestmark = pytest.mark.xdist_group("check-program")

CAUGHT_BY = {
    "never-subscribes-again": ("resubscribes", "answers nothing"),
    "exits-when-dropped": ("reconnects", "exited with code 1"),
    "fixed-session": ("reboots", "the session 8 after each boot"),
    "pulls-again": ("repeats", "pulls again"),
    "gives-up-when-refused": ("broker-restart", "exited with code 1"),
}


def check_all(commands, folders):
    """All at once, since they mostly wait."""

    def check(name, command):
        timing = Timing(deadline_s=6 if name == "never-subscribes-again" else 30)  # it waits it out
        folder = folders.mktemp("check")
        return check_program(Program(tuple(command), folder), "a b", "c/d", 3, timing, folder)

    async def together():
        return await asyncio.gather(*map(check, commands, commands.values()))

    return dict(zip(commands, asyncio.run(together()), strict=True))


@pytest.fixture(scope="module")
def checkups(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    commands = {bug: paho_program(folder, bug) for bug in [None, *BUGS]}
    return check_all(commands | {"serve": serve_program()}, tmp_path_factory)


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_fails_its_own_check_alone(checkups, bug):
    [failed] = [check for check in checkups[bug].checks if check.status == "failed"]
    assert failed.name == CAUGHT_BY[bug][0]
    assert CAUGHT_BY[bug][1] in failed.finding


@pytest.mark.parametrize("name", [None, "serve"])
def test_a_sound_program_passes(checkups, name):
    assert [check.status for check in checkups[name].checks] == ["passed"] * 14, checkups[name]


@pytest.mark.device
def test_the_command_passes_the_micropython_device(tmp_path):
    command = shlex.join(micropython_program())
    done = banditfleet("check-device", "cellar", "--command", command, cwd=tmp_path)
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["passed"] * 14, done.stdout
    assert done.returncode == 0


def test_the_command_shows_why_a_program_did_not_start(tmp_path):
    command = shlex.join([sys.executable, "-c", "raise SystemExit('no radio')"])
    done = banditfleet("check-device", "porch", "--command", command, cwd=tmp_path)
    assert done.returncode == 1
    assert 'it exited with code 1, and its log ends with "no radio"' in done.stdout
    assert done.stderr.endswith("\nno radio\n")
    done = banditfleet("check-device", "porch", "--command", "'unclosed", cwd=tmp_path)
    assert (done.returncode, done.stderr[:16]) == (2, "Error: --command")
