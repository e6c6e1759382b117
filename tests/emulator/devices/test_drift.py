"""Which shared drift the defaults of a fleet with devices take for no fault."""

import math

import pytest

from banditfleet.scenario import load
from banditfleet.simulator import simulate_seeds
from tests.support.devices import scenario

ROUNDS = 50_000
DAY = [0.9, 0.7, 0.5, 0.3, 0.1]
SEEDS = range(20)


def scaled(factor):
    return [mean * factor for mean in DAY]


def every(rounds, arms_at):
    return {at: arms_at(at) for at in range(rounds, ROUNDS, rounds)}


def long_nights(factor):
    return every(5_000, lambda at: scaled(factor if at % 10_000 else 1))


DRIFTS = {
    "day and night": long_nights(0.5),
    "short days": every(100, lambda at: scaled(0.4 if at % 200 else 1)),
    "seasons": every(250, lambda at: scaled(0.7 + 0.3 * math.cos(at / 3_000))),
    "a slow decline": every(500, lambda at: scaled(1 - 0.8 * at / ROUNDS)),
    "a slow rise": every(500, lambda at: [m + (1 - m) * at / ROUNDS for m in DAY]),
    "an outage": {20_000: scaled(0), 22_000: DAY},
    "a new best arm": {25_000: [0.7, 0.7, 0.95, 0.3, 0.1]},
    "the best arm fails": {25_000: [0.1, *DAY[1:]]},
}


def convicted(drift, *faulty, seeds=SEEDS, **exclusion):
    defaults = load(scenario(["porch"])).resolved
    fleet = {
        "rounds": ROUNDS,
        "h": 3,
        "arms": DAY,
        "policy": defaults["policy"],
        "exclusion": defaults["exclusion"] | exclusion,
        "drift": [{"at": at, "arms": arms} for at, arms in drift.items()],
        "machines": [{"id": "good", "count": 5}, *faulty],
    }
    summaries = simulate_seeds(load(fleet), seeds)
    return [[id for id, m in s.machines.items() if m.status != "active"] for s in summaries]


@pytest.mark.parametrize("kind", DRIFTS)
def test_shared_drift_excludes_nobody(kind):
    assert convicted(DRIFTS[kind]) == [[]] * len(SEEDS)


def test_deeper_nights_need_a_wider_tolerance():
    """A machine that tries its second-best arm at dawn can stay on it, and then truly trails."""
    assert any(convicted(long_nights(0.4)))
    assert not any(convicted(long_nights(0.4), tolerance=0.1))
    assert not any(convicted(long_nights(0.2), tolerance=0.1))
    assert any(convicted(long_nights(0), tolerance=0.1))
    assert not any(convicted(long_nights(0), tolerance=0.2))


@pytest.mark.parametrize(("tolerance", "caught"), [(0.05, []), (0, ["crossed"])])
def test_crossed_wires_are_caught_only_with_no_tolerance(tolerance, caught):
    crossed = {"id": "crossed", "noise": {"kind": "corrupted", "attack": "shift"}}
    assert convicted({}, crossed, tolerance=tolerance) == [caught] * len(SEEDS)


def test_a_fault_is_still_caught_by_night():
    noise = {"kind": "corrupted", "attack": "worst-arm", "after": 5_500}
    caught = convicted(DRIFTS["day and night"], {"id": "evil", "noise": noise})
    assert caught == [["evil"]] * len(SEEDS)


if __name__ == "__main__":  # the table in docs/devices.md
    for factor in 0.5, 0.4, 0.2, 0:
        wronged = [
            sum(map(bool, convicted(long_nights(factor), seeds=range(300), tolerance=tolerance)))
            for tolerance in (0.05, 0.1, 0.2)
        ]
        print("", factor, *wronged, "", sep=" | ")
