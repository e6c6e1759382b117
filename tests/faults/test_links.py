"""Links that change in mid-run, and what the simulator says of those that it ignores."""

from itertools import count

import pytest
from pydantic_core import to_json

import banditfleet
from banditfleet.runtime.launch import Launch
from banditfleet.scenario.loading import load
from banditfleet_core.mqtt.impairment import Impairment, Wire
from banditfleet_core.streams import machine_seed
from tests.support.commands import small
from tests.support.fleets import finish_as_if_nothing_happened, happenings, health, log
from tests.support.programs import paho_program, with_program


def fault(at, do, **keys):
    return {"at": at, "do": do, "target": "good-1", **keys}


async def test_a_link_that_is_set_while_its_machine_is_down_holds_until_the_next(start_fleet):
    faults = [
        *(fault(64, "freeze"), fault(64, "set-link", link={"duplicate": 1}), fault(64, "thaw")),
        *(fault(192, "kill"), fault(192, "restart"), fault(256, "disconnect")),
        fault(384, "set-link", link={}),
    ]
    machines = [{"id": "good", "count": 2}]
    fleet = await start_fleet(small(faults=faults, machines=machines, rounds=640))
    await finish_as_if_nothing_happened(fleet)
    assert health(fleet)["good-1"].repeats >= 10  # five requests, each answered four times
    assert log(fleet, "machines").count("good-1: Connected") == 3
    texts = [event.text for event in fleet.events if event.detail.get("do") == "set-link"]
    assert texts == ["set-link to duplicate = 1.0", "set-link to a sound one"]


async def test_a_resumed_run_has_the_link_that_was_last_set(start_fleet, tmp_path):
    faults = [fault(8, "set-link", link={"duplicate": 1}), fault(9, "disconnect")]
    scenario = small(faults=faults, machines=[{"id": "good", "count": 2}], rounds=640)
    async with Launch(load(scenario), out=tmp_path) as stopped:
        await stopped.advance(64)
    fleet = await start_fleet(scenario, out=tmp_path)
    assert fleet.round == 64
    await finish_as_if_nothing_happened(fleet)
    assert health(fleet)["good-1"].repeats >= 18  # nine requests, each answered four times


async def test_the_seed_alone_says_when_a_link_silences_a_program(start_fleet, tmp_path):
    link = {"loss": 0.97, "burst": 1_000}  # a message seldom starts a burst, and then all is lost
    scenario = with_program(paho_program(tmp_path), rounds=64, batch=1, deadline_s=3, read_s=0)
    wire = Wire(Impairment(**link), machine_seed(scenario["seed"], "porch"))

    def is_answered(number):
        ways = {"to-machine": "request", "to-agent": "reply"}.items()
        return all(wire.delays_s(way, to_json({"type": t, "number": number})) for way, t in ways)

    last_answered = next(number for number in count(1) if not is_answered(number)) - 1
    fleet = await start_fleet(scenario)
    await fleet.set_link("porch", **link)
    await fleet.finish()
    assert last_answered > 0
    assert happenings(fleet, "porch") == [(0, "fault"), (last_answered, "unreachable")]


@pytest.mark.parametrize(
    ("link", "matters"),
    [
        ({"loss": 0.1, "duplicate": 1, "delay_ms": [0, 50]}, False),
        ({"loss": 0.1, "burst": 10}, True),
        ({"loss": 0.5}, True),
        ({"delay_ms": [5_000, 6_000]}, True),
    ],
)
def test_which_links_the_simulator_warns_of(link, matters):
    from_the_start = load(small(), overrides={"machines.good-1.link": link})
    later = load(small(faults=[fault(5, "set-link", link=link)]))
    assert bool(from_the_start.simulator_warning()) == bool(later.simulator_warning()) == matters


def test_a_sweep_names_the_setting_whose_link_it_ignores():
    outage = [fault(1, "kill"), fault(1, "restart")]  # so that nothing needs compiling
    vary = {"machines.evil.link.loss": [0.01, 0.6]}
    [warning] = banditfleet.simulate(small(rounds=64, faults=outage), runs=1, vary=vary).warnings
    assert "0.6: The simulator ignores links, and that of evil is bad enough" in warning
