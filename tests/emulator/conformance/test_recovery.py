"""`check-device --command` catches each planted bug by its own check, and passes sound programs."""

import asyncio
import shlex
import sys
from contextlib import aclosing

import pytest

from banditfleet import conformance
from banditfleet.conformance import Setup, check_program, recovery, transport
from banditfleet.runtime import PRELOADED
from banditfleet.runtime.children.processes import Processes
from banditfleet.scenario.plans import Program
from banditfleet_agent.settings import Timing
from tests.support.commands import banditfleet
from tests.support.programs import (
    BUGS,
    firmware_program,
    micropython_program,
    paho_program,
    serve_program,
)

CAUGHT_BY = {
    "whole-packets-only": (transport.split_packets, "with packets split"),
    "one-packet-a-read": (transport.joined_packets, "with packets joined"),
    "wrong-puback": (transport.acks, "unacknowledged"),
    "encodes-too-little": (transport.names, "was not granted"),
    "takes-retained": (transport.retained, "joins the run of a retained hello"),
    "ids-never-wrap": (transport.endurance, "OverflowError"),
    "fixed-session": (recovery.reboots, "the session 8 after two boots"),
    "exits-when-dropped": (recovery.reconnects, "exited with code 1"),
    "subscribes-once": (recovery.many_reconnects, "connected again, and did not subscribe"),
    "a-handler-a-connection": (recovery.resubscribes, "answers one request 2 times"),
    "keeps-its-buffer": (recovery.torn_packet, "in the middle of a packet"),
    "needs-its-broker-at-boot": (recovery.late_broker, "it has not connected"),
    "ten-tries-in-all": (recovery.many_reconnects, "broke 11 times"),
    "no-keepalive": (recovery.dead_link, "since its keepalive is 0"),
    "no-ping-timeout": (recovery.dead_link, "does not mind that no answer comes"),
    "keeps-its-ping": (recovery.dead_link, "after its link died"),
    "no-ping-while-listening": (recovery.pings, "while it only listened"),
    "takes-a-refusal-as-final": (recovery.refusals, "did not try again"),
    "no-pause": (recovery.refusals, "times a second"),
    "gives-up-when-refused": (recovery.broker_restart, "exited with code 1"),
    "gives-up-after-5-s": (recovery.broker_restart, "has not tried to connect"),
    "no-login-timeout": (recovery.silent_broker, "still waits for the answer to a login"),
}


def setup_of(command, folder, processes, deadline_s):
    program, timing = Program(tuple(command), folder), Timing(deadline_s=deadline_s)
    return Setup(program, "a b", "c/d", 3, timing, folder, processes)


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    """Each bug's own check alone. They run all at once, since they mostly wait."""

    async def check(bug, processes):
        folder = tmp_path_factory.mktemp("check")
        command = paho_program(folder, bug) if bug in BUGS else firmware_program(bug)
        setup = setup_of(command, folder, processes, deadline_s=12)
        return await conformance._check_apart(CAUGHT_BY[bug][0], setup, asyncio.Semaphore())

    async def together():
        async with aclosing(Processes(PRELOADED)) as processes:
            return await asyncio.gather(*(check(bug, processes) for bug in CAUGHT_BY))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transport, "_LONGEST_ENDURANCE_S", 200)  # however busy the computer is
        patch.setattr(recovery, "_RECONNECTING_S", 200)
        return dict(zip(CAUGHT_BY, asyncio.run(together()), strict=True))


@pytest.mark.xdist_group("planted-bugs")
@pytest.mark.parametrize("bug", CAUGHT_BY)
def test_a_bug_is_caught_and_named(findings, bug):
    check = findings[bug]
    assert check.status == "failed"
    assert CAUGHT_BY[bug][1] in check.finding
    assert check.fix
    assert check.protocol.startswith("The protocol, under")


def test_every_check_is_shown_to_fail():
    steps = {*conformance._QUICK_FAULTS, *conformance._SLOW_FAULTS}
    assert {step for step, _ in CAUGHT_BY.values()} == steps


@pytest.mark.device
async def test_sound_programs_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "ENDURANCE", 2_000)
    commands = paho_program(tmp_path), serve_program(), micropython_program(), firmware_program()
    async with aclosing(Processes(PRELOADED)) as processes:
        setups = (setup_of(command, tmp_path, processes.branch(), 30) for command in commands)
        checkups = await asyncio.gather(*map(check_program, setups))
    for checkup in checkups:
        assert [str(check) for check in checkup.checks if check.status != "passed"] == []
        assert (checkup.passed, len(checkup.checks)) == (True, 37)


@pytest.mark.parametrize(
    ("bug", "finding"), [("fixed-client-id", "two copies"), ("retains", "retained messages")]
)
async def test_a_program_that_cannot_run_twice_is_checked_in_turn(
    tmp_path, monkeypatch, bug, finding
):
    monkeypatch.setattr(conformance, "_BY_MESSAGES", ())
    monkeypatch.setattr(conformance, "_QUICK_FAULTS", (recovery.reboots,))
    monkeypatch.setattr(conformance, "_SLOW_FAULTS", (transport.names, recovery.reconnects))
    locked = ["flock", "--nonblock", "--no-fork", "serial-port", *firmware_program(bug)]
    checkup = await check_program(setup_of(locked, tmp_path, Processes(PRELOADED), 30))
    [failed] = [check for check in checkup.checks if check.status != "passed"]
    assert failed.name == "login"
    assert finding in failed.finding


def test_the_command_shows_why_a_program_did_not_start(tmp_path):
    command = shlex.join([sys.executable, "-c", "raise SystemExit('no radio')"])
    done = banditfleet("check-device", "porch", "--command", command, cwd=tmp_path)
    assert done.returncode == 1
    assert 'it exited with code 1, and its log ends with "no radio"' in done.stdout
    assert done.stdout.count("it needs `appears` to pass") == 36
    assert done.stderr.endswith("\nno radio\n")
    done = banditfleet("check-device", "porch", "--command", "'unclosed", cwd=tmp_path)
    assert (done.returncode, done.stderr[:16]) == (2, "Error: --command")
