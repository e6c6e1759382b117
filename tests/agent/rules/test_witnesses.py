"""The allowance for drift, on fleets with one command and rewards made by hand."""

import pytest

from banditfleet_agent.evidence import Evidence
from banditfleet_agent.rules import make_rules
from tests.support.numerics import agent_settings, evidence_of

GOOD, DEAD, IDLE = (64, 64), (0, 64), (0, 0)


def convicted(*checks, h=2, excluded=(), down=(), **keys):
    """The check that convicts each machine. A check lists the (S, T) that each machine added."""
    size = len(checks[0])
    keys = {"allow_drift": True, "tolerance": 0.05, "check_every": 64} | keys
    rules, evidence = make_rules(agent_settings(size, 1, h, **keys)), Evidence(size, 1)
    found = {}
    for number, cells in enumerate(checks, 1):
        added = evidence_of(*([cell] for cell in cells))
        evidence.counts += added.counts
        evidence.sums += added.sums
        gone = {*found, *(excluded if number > 1 else ())}
        for verdict in rules.check(keys["check_every"] * number, evidence, gone, set(down)):
            found[verdict.machine] = number
    return found


@pytest.mark.parametrize("tolerance", [0, 0.05])
def test_pulling_mostly_by_night_is_no_fault(tolerance):
    day, night = [GOOD, GOOD, (4, 4)], [(0, 4), (0, 4), DEAD]
    assert convicted(day, night, tolerance=tolerance, allow_drift=False) == {2: 2}
    assert convicted(day, night, tolerance=tolerance) == {}


def test_earning_less_at_the_same_time_is_one():
    assert convicted([GOOD, GOOD, DEAD]) == {2: 1}


def test_with_no_tolerance_so_is_earning_more():
    assert convicted([DEAD, DEAD, GOOD], tolerance=0) == {2: 1}


@pytest.mark.parametrize(("pulls", "expected"), [(7, {}), (8, {2: 2})])
def test_the_lead_must_beat_chance(pulls, expected):
    # Against n pulls each, U = 0.95·n/2 and V = n²/(8n − 4), and ℓ = ln 600.
    # For n = 7, U² = 11.06 and the bound is 12.68. For n = 8 they are 14.44 and 14.42.
    apart = [GOOD, GOOD, IDLE]
    together = [(pulls, pulls), (pulls, pulls), (0, pulls)]
    assert convicted(apart, together, [IDLE, IDLE, DEAD]) == expected


def test_a_lead_within_the_tolerance_is_no_fault():
    day, night = [(6_400, 6_400), (6_400, 6_400), (6_100, 6_400)], [IDLE, IDLE, (0, 6_400)]
    assert convicted(day, night) == {}
    assert convicted(day, night, tolerance=0.02) == {2: 1}


def test_a_dawn_within_a_bout_is_paid_from_credit():
    night, dawn, day = [[DEAD] * 3] * 20, [GOOD, GOOD, DEAD], [[GOOD, GOOD, IDLE]] * 8
    assert list(convicted(*night, dawn, *day, allow_drift=False)) == [2]
    assert convicted(*night, dawn, *day) == {}
    assert list(convicted(*night[:1], dawn, *day)) == [2]


def test_a_long_clean_record_buys_only_one_bout():
    assert convicted(*[[GOOD] * 3] * 500, *[[GOOD, GOOD, DEAD]] * 3) == {2: 502}


def test_one_machine_stuck_high_cannot_testify_alone():
    day, night = [GOOD, GOOD, IDLE], [GOOD, (0, 1), DEAD]
    assert convicted(day, night, allow_drift=False) == {2: 2}
    assert convicted(day, night) == {}


def test_an_excluded_machines_testimony_lapses():
    first = [GOOD, IDLE, GOOD, DEAD, IDLE]  # too few others have a record for a charge
    second = [IDLE, GOOD, IDLE, IDLE, GOOD]
    assert convicted(first, second, h=3, excluded={0, 2}, allow_drift=False) == {3: 2}
    assert convicted(first, second, h=3, excluded={0, 2}) == {}


def test_machines_meet_even_if_each_check_sees_only_one():
    turns = [[(1, 1), IDLE], [IDLE, (0, 1)]] * 32
    assert list(convicted(*turns, h=1, check_every=1)) == [1]


def test_the_fleet_needs_fewer_witnesses_while_honest_machines_are_down():
    clean, turned = [[GOOD] * 5] * 3, [[IDLE, IDLE, GOOD, GOOD, DEAD]] * 3
    assert convicted(*clean, *turned, h=3) == {}
    assert list(convicted(*clean, *turned, h=3, down={0, 1})) == [4]


def test_but_no_fewer_while_plenty_answer():
    day, night = [GOOD] * 7 + [IDLE], [IDLE, IDLE, GOOD, *[(0, 1)] * 4, DEAD]
    assert list(convicted(day, night, h=3, down={0, 1}, allow_drift=False)) == [7]
    assert convicted(day, night, h=3, down={0, 1}) == {}


@pytest.mark.parametrize(("h", "needed"), [(1, 1), (3, 2), (40, 20)])
def test_in_a_large_fleet_a_share_of_the_witnesses_must_testify(h, needed):
    """Of 128 machines, the even ones are witnesses."""

    def with_awake(machines):
        night = [GOOD if machine in machines else IDLE for machine in range(127)]
        return convicted([GOOD] * 127 + [IDLE], [*night, DEAD], h=h)

    assert with_awake(range(0, 2 * needed, 2)) == {127: 2}
    assert with_awake(range(2, 2 * needed, 2)) == {}
    assert with_awake(range(1, 127, 2)) == {}
