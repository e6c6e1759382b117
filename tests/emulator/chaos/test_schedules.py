import asyncio
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet.chaos.schedules import LONG_OUTAGE_S, Incident, deal, faults_of, shrink
from banditfleet.scenario.faults import VERBS, Fault, as_table
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from tests.support.commands import small
from tests.support.programs import with_program

SCENARIO = small(
    rounds=96, h=3, exclusion={"check_every": 8}, machines=[{"id": "node", "count": 3}]
)


@settings(max_examples=12)
@given(st.integers(0, 2**32))
def test_a_sound_fleet_is_whole_again_after_any_schedule(seed):
    for schedule in deal(Random(seed), load(SCENARIO)):
        faults = faults_of(schedule)
        plan = load(SCENARIO | {"faults": [as_table(fault) for fault in faults]})
        assert plan.faults == tuple(faults)
        assert {each.status for each in inprocess.play(plan).machines.values()} == {"active"}


@settings(max_examples=20)
@given(st.integers(0, 2**32))
def test_one_deck_has_every_kind_of_fault_for_a_program_and_the_services(seed):
    schedules = deal(Random(seed), load(with_program(["true"])))
    faults = [fault for schedule in schedules for fault in faults_of(schedule)]
    own = [fault for fault in faults if fault.target == "porch"]
    assert {fault.do for fault in own} == VERBS.keys() - {"set-noise", "readmit"}
    assert {fault.direction for fault in own} == {None, "to-agent", "to-machine"}
    assert {fault.code for fault in own} == {None, 3}
    keys = {key for fault in own if fault.link for key in as_table(fault)["link"]}
    assert keys >= {"split", "join", "bytes_per_s", "duplicate"}
    on_services = {(fault.do, fault.target) for fault in faults if fault.on_service}
    assert on_services == {(do, each) for do, verb in VERBS.items() for each in verb.services}
    assert LONG_OUTAGE_S in {fault.for_s for fault in faults}


def outage(do, target, at, until):
    return Incident(Fault(at, do, target), Fault(until, VERBS[do].undone_by, target))


def test_shrinking_keeps_only_what_the_failure_needs():
    long_freeze, tried = outage("freeze", "node-1", 10, 30), []

    async def fails(schedule):
        tried.append(schedule)
        return long_freeze in schedule and any(e.fault.target == "broker" for e in schedule)

    whole = (
        outage("kill", "node-2", 5, 14),
        long_freeze,
        Incident(Fault(40, "kill", "broker", 1.0)),
        Incident(Fault(50, "disconnect", "node-1")),
    )
    smallest = asyncio.run(shrink(whole, fails))
    assert smallest == (long_freeze, Incident(Fault(40, "kill", "broker", 0.0)))
    assert len(tried) == len(set(tried))


def test_shrinking_does_not_wait_for_a_try_that_is_of_no_more_use():
    async def fails(schedule):
        if schedule == (kill,):
            await asyncio.Event().wait()
        return schedule == (kill.instant,)

    kill = outage("kill", "node-1", 10, 30)
    whole = Incident(Fault(5, "disconnect", "node-2")), kill
    assert asyncio.run(shrink(whole, fails)) == (kill.instant,)
