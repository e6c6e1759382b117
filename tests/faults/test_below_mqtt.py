"""Faults below MQTT, on programs and on emulated machines, and how soon a test tells of a bug."""

import asyncio
import errno
import os
import signal
import socket
from contextlib import suppress

import pytest

import banditfleet
from banditfleet import InputError
from banditfleet.runtime.relayed import Conduct
from banditfleet.runtime.watchdog import Watchdog
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet_agent.dispatcher import Holdup
from tests.support.commands import small, started, wait_until, write
from tests.support.fleets import log
from tests.support.programs import firmware_program, paho_program, serve_program, with_program


async def test_a_sound_program_and_emulated_machines_miss_nothing(start_fleet, broker_kind):
    fleet = await start_fleet(with_program(firmware_program(), deadline_s=30), broker=broker_kind)
    for id in "porch", "good-1":
        await fleet.set_link(id, split=1, join=0.5, bytes_per_s=50_000)
    for do, keys in ("blackhole", {}), ("stall", {}), ("refuse", {"code": 5}):
        await fleet.advance(to=fleet.round + 50)
        for id in "porch", "good-1":
            await getattr(fleet, do)(id, **keys)
            await fleet.heal(id)
    await fleet.refuse("broker", for_s=0.5)
    assert (await fleet.finish()).summary.missed == 0
    said = log(fleet, "machine.porch")
    assert said.count("No connection: TimeoutError") >= 2  # its ping, and then its login
    assert "No connection: ConnectionRefusedError" in said


def test_a_shaped_link_changes_no_summary(tmp_path):
    link = {"split": 1, "join": 0.5, "bytes_per_s": 20_000}
    scenario = small(rounds=256, h=2, machines=[{"id": "far", "count": 3, "link": link}])
    assert load(scenario).simulator_warning() is None
    assert banditfleet.run(scenario, out=tmp_path).summary == inprocess.play(load(scenario))
    clogged = load(scenario, overrides={"machines.far.link.bytes_per_s": 500})
    assert "miss a deadline" in clogged.simulator_warning()


async def test_a_fault_on_the_broker_does_not_heal_a_machines_own(start_fleet):
    fleet = await start_fleet(small(h=2, machines=[{"id": "node", "count": 3}], deadline_s=3))
    await fleet.partition("node-1")
    await fleet.partition("node-2", direction="to-agent")
    await fleet.stall("broker", for_s=0)
    await fleet.advance(to=64)
    assert [each.pulls > 0 for each in fleet.summary.machines.values()] == [False, False, True]


def test_a_fault_on_every_link_is_refused_if_it_would_miss_a_real_device():
    faults = [{"at": 1, "do": "stall", "target": "broker", "for_s": 1}]
    with pytest.raises(InputError, match='stall cannot reach the real device "pi"'):
        load(small(h=1, machines=[{"id": "pi", "device": True}], faults=faults))


async def test_a_program_that_does_not_come_back_fails_the_test_and_not_the_record(start_fleet):
    scenario = with_program(firmware_program("subscribes-once"), deadline_s=3, start_timeout_s=600)
    fleet = await start_fleet(scenario)
    await fleet.advance(to=300)
    with pytest.raises(AssertionError) as failure:
        await fleet.kill("broker", for_s=0.5)
    lines = str(failure.value).splitlines()
    assert lines[0] == (
        "porch did not come back after the broker's restart at round 300: "
        "it connected again, and did not subscribe."
    )
    assert "  No connection: ConnectionResetError" in lines
    assert banditfleet.verify(fleet.folder)


async def test_a_program_that_hangs_at_its_second_boot_fails_the_test(start_fleet, tmp_path):
    script = f'mkdir "{tmp_path}/lock" || exec sleep 600; exec "$@"'
    command = ["sh", "-c", script, "sh", *firmware_program()]
    fleet = await start_fleet(with_program(command, deadline_s=1, start_timeout_s=600))
    await fleet.kill("porch")
    with pytest.raises(AssertionError, match="after its restart at round 0: it has not connected"):
        await fleet.restart("porch")


def test_a_long_boot_does_not_count_against_the_time_to_join(tmp_path):
    watchdog = Watchdog(load(with_program(["true"])), tmp_path, tested={"porch"})
    assert not watchdog.on_holdup(Holdup("porch", waited_s=50)).is_certain
    watchdog.on_conduct(Conduct("porch", has_logged_in=True, has_subscribed=True))
    assert not watchdog.on_holdup(Holdup("porch", waited_s=51)).is_certain


async def test_giving_up_on_a_machine_between_two_steps_plays_no_round(start_fleet):
    """The agent's own timeout ends the wait here, while it is told to hold."""
    command = firmware_program("subscribes-once")
    keys = {"start_timeout_s": 8, "deadline_s": 60, "expect": {"active": ["good"]}}
    fleet = await start_fleet(with_program(command, **keys))
    await fleet.advance(to=300)
    await fleet.disconnect("porch")
    assert fleet.summary.rounds == 300
    assert (await fleet.finish()).summary.machines["porch"].status == "unreachable"


async def test_the_relay_refuses_while_the_broker_is_down(start_fleet, tmp_path):
    fleet = await start_fleet(with_program(paho_program(tmp_path, "gives-up-when-refused")))
    await fleet.advance(to=10)
    with pytest.raises(AssertionError, match="the program of porch exited with code 1"):
        await fleet.kill("broker", for_s=600)


async def test_a_killed_brokers_port_refuses_and_is_kept_for_it(start_fleet, broker_kind):
    fleet = await start_fleet(small(), broker=broker_kind)
    address = "127.0.0.1", fleet.endpoint("agent").port

    def is_refused():
        with socket.socket() as client:
            return client.connect_ex(address) == errno.ECONNREFUSED

    def is_kept():
        """Bound sockets that do not listen are in no table, so this looks at its own files."""
        for number in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
            with (
                suppress(OSError),
                socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as own,
            ):
                if own.getsockname() == address:
                    return is_refused()
        return False

    killing = asyncio.create_task(fleet.kill("broker", for_s=600))
    await asyncio.to_thread(wait_until, is_kept)
    killing.cancel()


async def test_a_reply_that_can_never_be_accepted_fails_the_test_at_once(start_fleet):
    fleet = await start_fleet(with_program(firmware_program("cuts-the-batch"), deadline_s=600))
    with pytest.raises(AssertionError, match=r"porch did not answer.*commands: 32 of them for 64"):
        await asyncio.wait_for(fleet.finish(), 200)


async def test_a_program_gets_the_time_for_the_readings_that_it_owes(start_fleet):
    slow = ["env", "READ_S=0.5", *firmware_program()]
    fleet = await start_fleet(with_program(slow, rounds=18, deadline_s=3, batch=17))
    await fleet.kill("agent", for_s=0, mid_batch=True)  # it reads for 8.5 s, and hears nothing
    assert (await fleet.finish()).summary.missed == 0


async def test_a_sleeper_whose_goodbye_was_lost_is_not_blamed(start_fleet):
    sleeper = [*serve_program()[:-1], serve_program()[-1].replace("(read)", "(read, sleep_s=8)")]
    fleet = await start_fleet(with_program(sleeper, deadline_s=3, round_s=0.1))
    await fleet.partition("porch", direction="to-agent")
    await fleet.advance(to=5)
    await fleet.heal("porch")
    await fleet.advance(to=10)
    assert fleet.summary.rounds == 10


def test_a_faults_line_is_printed_before_its_deadline_and_once(tmp_path):
    faults = [{"at": 5, "do": "freeze", "target": "good-1"}]
    scenario = write(tmp_path, small(faults=faults, deadline_s=600))
    with started("run", scenario, cwd=tmp_path) as run:
        assert any("good-1: freeze" in line for line in run.stdout)
        run.send_signal(signal.SIGINT)
    events = []
    scenario = small(faults=[faults[0], faults[0] | {"do": "thaw"}], rounds=64)
    banditfleet.run(scenario, out=tmp_path / "whole", watch=events.append)
    assert [each.do for each in events if getattr(each, "kind", "") == "fault"] == [
        "freeze",
        "thaw",
    ]
