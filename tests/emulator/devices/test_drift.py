"""Under the defaults of a device fleet, shared drift is no fault, and faults are caught."""

import math
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet.scenario import load
from banditfleet.simulator import simulate_seeds
from banditfleet_core.indices import POLICIES
from tests.support.devices import scenario

ROUNDS = 50_000
DAY = [0.9, 0.7, 0.5, 0.3, 0.1]
SEEDS = range(20)


def scaled(factor):
    return [mean * factor for mean in DAY]


def every(rounds, arms_at):
    """The means after every so many rounds, from round 0 on."""
    return {at: arms_at(at) for at in range(0, ROUNDS, rounds)}


def in_turn(*arms, rounds=5_000):
    return every(rounds, lambda at: arms[at // rounds % len(arms)])


STEADY = {0: DAY}
DARK = in_turn(DAY, scaled(0))
BRIEF = in_turn(DAY, scaled(0), rounds=500)
DRIFTS = {
    "Nights at half the day's means": in_turn(DAY, scaled(0.5)),
    "Nights at a fifth": in_turn(DAY, scaled(0.2)),
    "Dark nights": DARK,
    "Dark nights, starting with one": in_turn(scaled(0), DAY),
    "Dark nights of 100 rounds": in_turn(DAY, scaled(0), rounds=100),
    "The arms' order reversed by night": in_turn(DAY, DAY[::-1]),
    "A sun that rises and sets": every(100, lambda at: scaled(max(math.sin(at / 1_600), 0))),
    "Seasons": every(250, lambda at: scaled(0.7 + 0.3 * math.cos(at / 3_000))),
    "A slow decline": every(500, lambda at: scaled(1 - 0.8 * at / ROUNDS)),
    "A slow rise": every(500, lambda at: [m + (1 - m) * at / ROUNDS for m in DAY]),
    "An outage": {0: DAY, 20_000: scaled(0), 22_000: DAY},
    "A new best arm": {0: DAY, 25_000: [0.7, 0.7, 0.95, 0.3, 0.1]},
    "The best arm fails": {0: DAY, 25_000: [0.1, *DAY[1:]]},
}


def attack(name, **settings):
    return {"kind": "corrupted", "attack": name, **settings}


FAULTS = {
    "`worst-arm` after round 5,500": attack("worst-arm", after=5_500),
    "`suppress-best`": attack("suppress-best"),
    "`defective`, 0.5": {"kind": "defective", "rate": 0.5},
    "`stuck-reward`, 0": {"kind": "stuck-reward", "value": 0},
}
STUCK_HIGH = {"kind": "stuck-reward", "value": 1, "after": 5_500}
DIES_LATE = {"kind": "stuck-reward", "value": 0, "after": 22_000}
LATE_OR_SLIGHT_FAULTS = {
    "`stuck-reward`, 0, after round 22,000": DIES_LATE,
    "`defective`, 0.2": {"kind": "defective", "rate": 0.2},
    "`suppress-best` after round 22,000": attack("suppress-best", after=22_000),
}


def simulate(means, *noises, size=5, h=3, seeds=SEEDS, policy="ct-ucb", **exclusion):
    defaults = load(scenario(["porch"])).resolved
    faulty = [{"id": f"bad-{n}", "noise": noise} for n, noise in enumerate(noises, 1)]
    fleet = {
        "rounds": ROUNDS,
        "h": h,
        "arms": means[0],
        "policy": defaults["policy"] | {"name": policy},
        "exclusion": defaults["exclusion"] | exclusion,
        "drift": [{"at": at, "arms": arms} for at, arms in means.items() if at],
        "machines": [{"id": "good", "count": size - len(faulty)}, *faulty],
    }
    return simulate_seeds(load(fleet), seeds)


def convicted(*fleet, **keys):
    summaries = simulate(*fleet, **keys)
    return [[id for id, m in s.machines.items() if m.status != "active"] for s in summaries]


@pytest.mark.parametrize("tolerance", [{}, {"tolerance": 0}], ids=["default", "no tolerance"])
@pytest.mark.parametrize("kind", DRIFTS)
def test_shared_drift_excludes_nobody(kind, tolerance):
    assert convicted(DRIFTS[kind], **tolerance) == [[]] * len(SEEDS)


def test_without_the_allowance_dark_nights_do_exclude():
    assert any(convicted(DARK, allow_drift=False))


@settings(max_examples=40)
@given(st.data())
def test_any_shared_drift_in_any_fleet_excludes_nobody(data):
    size, arms = data.draw(st.integers(2, 8)), data.draw(st.integers(2, 6))
    means = st.lists(st.sampled_from([0.0, 0.1, 0.3, 0.6, 0.9, 1.0]), min_size=arms, max_size=arms)
    phases = data.draw(st.lists(means | st.just([0.0] * arms), min_size=2, max_size=4))
    drift = in_turn(*phases, rounds=data.draw(st.integers(100, 12_000)))
    h = data.draw(st.integers(1, size))
    assert convicted(drift, size=size, h=h, seeds=range(4)) == [[]] * 4


@pytest.mark.parametrize("means", [STEADY, DARK], ids=["steady", "dark nights"])
@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_machines_are_still_caught_and_no_others(fault, means):
    assert convicted(means, FAULTS[fault], FAULTS[fault]) == [["bad-1", "bad-2"]] * len(SEEDS)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("means", [STEADY, DARK, BRIEF], ids=["steady", "dark", "brief nights"])
@pytest.mark.parametrize(("faulty", "size", "h"), [(1, 5, 3), (6, 8, 2)], ids=["one", "most"])
def test_the_allowance_frees_few_faulty_machines(faulty, size, h, means, policy):
    def caught(noise, **keys):
        runs = convicted(means, *[noise] * faulty, size=size, h=h, policy=policy, **keys)
        return sum(id.startswith("bad") for run in runs for id in run)

    for noise in *FAULTS.values(), DIES_LATE:
        stated_limit = (means, policy, noise) == (BRIEF, "kl-ucb", attack("suppress-best"))
        frees_few = caught(noise) >= 0.9 * caught(noise, allow_drift=False)
        assert frees_few != stated_limit, noise


@pytest.mark.parametrize(("stuck", "size", "h"), [(2, 5, 3), (1, 9, 2), (3, 20, 4)])
def test_sensors_stuck_high_get_nobody_excluded_by_night(stuck, size, h):
    assert convicted(DARK, *[STUCK_HIGH] * stuck, size=size, h=h) == [[]] * len(SEEDS)


def test_half_a_fleet_with_a_slight_fault_is_caught():
    slight = [{"kind": "defective", "rate": 0.3}] * 10
    caught = convicted(STEADY, *slight, size=20, h=10, seeds=range(4))
    assert caught == [[f"bad-{n}" for n in range(1, 11)]] * 4


def test_with_no_tolerance_a_dawn_between_two_checks_is_no_fault():
    """An arm that always pays by day leaves no variance to put a lead down to."""
    assert not any(convicted(in_turn([1, 0.8, 0], [0, 0, 0]), tolerance=0, seeds=range(60)))


@pytest.mark.parametrize("means", [STEADY, DARK], ids=["steady", "dark nights"])
@pytest.mark.parametrize(("tolerance", "caught"), [(0.05, []), (0, ["bad-1"])])
def test_crossed_wires_are_caught_only_with_no_tolerance(tolerance, caught, means):
    assert convicted(means, attack("shift"), tolerance=tolerance) == [caught] * len(SEEDS)


def test_crossed_wires_hide_no_other_fault():
    caught = convicted(STEADY, attack("shift"), attack("suppress-best"))
    assert caught == [["bad-2"]] * len(SEEDS)


def print_tables(seeds=range(1_000, 2_000)):
    """Those of docs/drift.md."""

    def wronged(*fleet, **keys):
        runs = convicted(*fleet, seeds=seeds, **keys)
        return sum(any(id.startswith("good") for id in run) for run in runs)

    def caught(*fleet, **keys):
        runs = simulate(*fleet, seeds=seeds, **keys)
        rounds = [at for run in runs if (at := run.machines["bad-1"].excluded_at)]
        return f"{len(rounds):,} ({statistics.median_low(rounds):,})" if rounds else "0"

    def row(*cells):
        print("|", " | ".join(map(str, cells)), "|")

    turning = attack("worst-arm", after=5_500)
    for name, fleet, keys in [
        *((kind, [means], {}) for kind, means in DRIFTS.items()),
        ("Dark nights, two turn to `worst-arm`", [DARK, turning, turning], {}),
        ("Dark nights, two stick at 1", [DARK, STUCK_HIGH, STUCK_HIGH], {}),
        ("Dark nights, 20 machines, `h` = 15", [DARK], {"size": 20, "h": 15}),
        ("Dark nights, `check_every` = 1,024", [DARK], {"check_every": 1_024}),
        ("Dark nights, `kl-ucb`", [DARK], {"policy": "kl-ucb"}),
        ("The order reversed by night, `kl-ucb`", [in_turn(DAY, DAY[::-1])], {"policy": "kl-ucb"}),
    ]:
        both = [(tolerance, allow) for tolerance in (0.05, 0) for allow in (True, False)]
        row(name, *(wronged(*fleet, tolerance=t, allow_drift=a, **keys) for t, a in both))
    for name, noise, keys in [
        *((name, noise, {}) for name, noise in (FAULTS | LATE_OR_SLIGHT_FAULTS).items()),
        (
            "`shift` after round 22,000, `tolerance` = 0",
            attack("shift", after=22_000),
            {"tolerance": 0},
        ),
        ("`suppress-best`, `kl-ucb`", attack("suppress-best"), {"policy": "kl-ucb"}),
    ]:
        both = [(means, allow) for means in (STEADY, DARK, BRIEF) for allow in (True, False)]
        row(name, *(caught(means, noise, allow_drift=a, **keys) for means, a in both))


if __name__ == "__main__":
    print_tables()
