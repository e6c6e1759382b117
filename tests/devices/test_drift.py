"""Under the defaults of a device fleet, shared drift is no fault, and faults are caught."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds
from benchmarks.results import verdicts
from benchmarks.results.drift import FLEETS
from benchmarks.results.fleets import (
    ARMS,
    DEVICE_RULES,
    corrupted,
    defective,
    dimmed,
    drifting,
    in_turn,
    stuck,
)
from tests.support.devices import scenario

ROUNDS, RUNS = 50_000, 10
NIGHT = dimmed(ARMS, 0)
DARK = drifting(in_turn(ARMS, NIGHT, 5_000, ROUNDS))
DRIFTS = {
    "a dark start": in_turn(NIGHT, ARMS, 5_000, ROUNDS),
    "a sun": {at: dimmed(ARMS, max(math.sin(at / 1_600), 0)) for at in range(0, ROUNDS, 100)},
    "a slow decline": {at: dimmed(ARMS, 1 - 0.8 * at / ROUNDS) for at in range(0, ROUNDS, 500)},
    "an outage": {0: ARMS, 20_000: NIGHT, 22_000: ARMS},
    "a new best arm": {0: ARMS, 25_000: [0.7, 0.7, 0.95, 0.3, 0.1]},
    "the best arm fails": {0: ARMS, 25_000: [0.1, *ARMS[1:]]},
    "an arm that always pays by day": in_turn([1, 0.8, 0], [0, 0, 0], 5_000, ROUNDS),
}


def convicted(sky, *noises, size=5, runs=RUNS, tolerance=DEVICE_RULES["tolerance"], **keys):
    """Each run's convicted machines."""
    faulty = [{"id": f"bad-{n}", "noise": noise} for n, noise in enumerate(noises, 1)]
    fleet = {
        "rounds": ROUNDS,
        "h": 3,
        "arms": ARMS,
        "exclusion": DEVICE_RULES | {"tolerance": tolerance},
        "machines": [{"id": "good", "count": size - len(faulty)}, *faulty],
    }
    summaries = simulate_seeds(load(fleet | sky | keys), range(runs))
    return [[id for id, machine in run.machines.items() if machine.rule] for run in summaries]


def test_these_rules_are_a_device_fleets_defaults():
    assert DEVICE_RULES.items() <= load(scenario(["porch"])).resolved["exclusion"].items()


@pytest.mark.parametrize("name", FLEETS)
def test_honest_fleets_are_convicted_in_at_most_delta_of_runs(name):
    """By the guarantee, 4 or more of these runs have a chance below 1 in 1,000."""
    assert FLEETS[name].convictions(40, delta=0.01) <= 3


def test_without_allow_drift_short_nights_do_convict():
    assert FLEETS["Dark nights of 32 rounds"].convictions(40, allow_drift=False) > 10


def test_an_offset_beyond_the_tolerance_does_convict():
    fleet = FLEETS["Precise sensors, one lower by the tolerance"]
    assert fleet.convictions(RUNS, tolerance=0.04) == RUNS


@pytest.mark.parametrize("policy", ["ct-ucb", "kl-ucb"])
@pytest.mark.parametrize("kind", DRIFTS)
def test_shared_drift_needs_no_tolerance(kind, policy):
    assert convicted(drifting(DRIFTS[kind]), tolerance=0, policy={"name": policy}) == [[]] * RUNS


@settings(max_examples=25)
@given(st.data())
def test_any_shared_drift_in_any_fleet_convicts_nobody(data):
    size, arms = data.draw(st.integers(2, 8)), data.draw(st.integers(2, 6))
    means = st.lists(st.sampled_from([0.0, 0.1, 0.3, 0.6, 0.9, 1.0]), min_size=arms, max_size=arms)
    day, night = data.draw(means), data.draw(means | st.just([0.0] * arms))
    sky = drifting(in_turn(day, night, data.draw(st.integers(100, 12_000)), ROUNDS))
    assert convicted(sky, size=size, h=data.draw(st.integers(1, size)), runs=2) == [[]] * 2


@pytest.mark.parametrize("sky", [{}, DARK], ids=["steady", "dark nights"])
@pytest.mark.parametrize("fault", [name for name in verdicts.FAULTS if "shift" not in name])
def test_two_faulty_machines_are_caught_and_no_others(fault, sky):
    assert convicted(sky, *[verdicts.FAULTS[fault]] * 2) == [["bad-1", "bad-2"]] * RUNS


@pytest.mark.parametrize("sky", verdicts.PRECISE_DRIFTS)
@pytest.mark.parametrize("fault", [name for name in verdicts.PRECISE_FAULTS if name != "frozen"])
def test_a_precise_sensor_is_caught_unless_within_the_tolerance(fault, sky):
    keys, noise = verdicts.PRECISE_DRIFTS[sky], verdicts.PRECISE_FAULTS[fault]
    caught = [] if fault == "offset +0.04" else ["bad-1"]
    assert convicted(keys, noise, rounds=verdicts.PRECISE_ROUNDS) == [caught] * RUNS


def test_a_frozen_sensor_is_caught_once_the_true_value_moves():
    keys, noise = verdicts.PRECISE_DRIFTS["Nights of 720"], verdicts.PRECISE_FAULTS["frozen"]
    assert convicted(keys, noise, rounds=verdicts.PRECISE_ROUNDS) == [["bad-1"]] * RUNS


@pytest.mark.parametrize(("count", "size", "h"), [(2, 5, 3), (1, 9, 2), (3, 20, 4)])
def test_sensors_that_stick_high_by_night_are_convicted_alone(count, size, h):
    runs = convicted(DARK, *[stuck(1) | {"after": 5_500}] * count, size=size, h=h, runs=4)
    assert runs == [[f"bad-{n + 1}" for n in range(count)]] * 4


def test_half_a_fleet_with_a_slight_fault_is_caught():
    runs = convicted({}, *[defective(0.3)] * 10, size=20, h=10, runs=2)
    assert runs == [[f"bad-{n}" for n in range(1, 11)]] * 2


def test_crossed_wires_are_caught_and_hide_no_other_fault():
    runs = convicted({}, corrupted("shift"), corrupted("suppress-best"))
    assert runs == [["bad-1", "bad-2"]] * RUNS
