from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from banditfleet.tasks.fleet.timeline import timelines
from banditfleet_agent.events import (
    Back,
    Excluded,
    FaultApplied,
    ScenarioChanged,
    Unreachable,
    read_event,
)


def change(round, added=(), removed=()):
    return ScenarioChanged(round, None, "", list(added), list(removed), {})


def test_a_machine_with_no_event_is_active_throughout():
    assert timelines([], 100)["a"].stretches() == [("active", 0, 100)]


def test_a_device_has_no_status_outside_the_fleet_and_comes_back_with_a_clean_one():
    events = [
        change(10, added="a"),
        Excluded(20, "a", "", "trailing"),
        change(30, removed="a"),
        change(40, added="a"),
    ]
    assert timelines(events, 100)["a"].stretches() == [
        ("active", 10, 20),
        ("excluded", 20, 30),
        ("active", 40, 100),
    ]


def test_a_silence_counts_only_while_no_fault_holds_the_machine_down():
    events = [
        Unreachable(5, "a", ""),
        FaultApplied(10, "a", "", "kill"),
        FaultApplied(30, "a", "", "restart"),
        Back(45, "a", ""),
        Unreachable(60, "a", "", "failed reads"),
    ]
    assert list(timelines(events, 100)["a"].unforced_silences()) == [(5, 10), (30, 45)]


KINDS = st.sampled_from(["unreachable", "back", "suspect", "excluded", "readmitted", "slow"])


@given(st.lists(st.tuples(st.integers(0, 20), KINDS)))
def test_stretches_cover_the_run_and_end_in_the_latest_status(happenings):
    detail = {"rule": "trailing"}
    events = [read_event(round, kind, "a", "", detail) for round, kind in sorted(happenings)]
    timeline = timelines(events, 20)["a"]
    stretches = timeline.stretches()
    assert (stretches[0].after, stretches[-1].last) == (0, 20)
    assert all(one.last == other.after for one, other in pairwise(stretches))
    assert stretches[-1].status == timeline.condition.status
