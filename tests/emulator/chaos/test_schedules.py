import asyncio
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from banditfleet.chaos.schedules import Incident, draw, faults_of, last_round, shrink
from banditfleet.scenario.faults import UNDOES, Fault, as_table
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from tests.support.commands import small

IDS = ["node-1", "node-2", "node-3"]
SCENARIO = small(
    rounds=96, h=3, exclusion={"check_every": 8}, machines=[{"id": "node", "count": 3}]
)


def drawn(seed):
    return draw(Random(seed), IDS, IDS[:1], last_round(96, 8))


@given(st.integers(0, 2**32))
def test_a_sound_fleet_is_whole_again_after_any_schedule(seed):
    faults = faults_of(drawn(seed))
    plan = load(SCENARIO | {"faults": [as_table(fault) for fault in faults]})
    assert plan.faults == tuple(faults)
    assert {machine.status for machine in inprocess.play(plan).machines.values()} == {"active"}


def test_every_outage_is_drawn_for_every_target():
    faults = [fault for seed in range(200) for fault in faults_of(drawn(seed))]
    assert {fault.do for fault in faults} == {*UNDOES, *UNDOES.values(), "disconnect"}
    assert {fault.target for fault in faults} == {*IDS, "broker", "agent"}
    assert {fault.direction for fault in faults} == {None, "to-agent", "to-machine"}


def test_shrinking_keeps_only_what_the_failure_needs():
    long_freeze = Incident(Fault(10, "freeze", "node-1"), 20)
    others = Incident(Fault(5, "kill", "node-2"), 9), Incident(Fault(50, "disconnect", "node-1"))
    tried = []

    async def fails(schedule):
        tried.append(schedule)
        return long_freeze in schedule and any(e.fault.target == "broker" for e in schedule)

    whole = others[0], long_freeze, Incident(Fault(40, "kill", "broker", 1.0)), others[1]
    smallest = asyncio.run(shrink(whole, fails))
    assert smallest == (long_freeze, Incident(Fault(40, "kill", "broker", 0.0)))
    assert len(tried) == len(set(tried))
