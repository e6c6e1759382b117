"""What the calibrated rules promise, over many simulated runs."""

from statistics import fmean

import pytest

from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds
from banditfleet_core.policies import POLICIES
from tests.support.numerics import NOISES

ARMS = [0.9, 0.7, 0.5, 0.3, 0.1]
STUCK = {"kind": "stuck-reward", "value": 1.0}


def fleet(noise, *, h=3, faulty=2, rounds=10_000, arms=ARMS, **keys):
    machines = [{"id": "good", "count": h}, {"id": "bad", "count": faulty, "noise": noise}]
    return load({"rounds": rounds, "h": h, "arms": arms, "machines": machines} | keys)


def share_wronged(plan, runs):
    return fmean(
        any(machine.rule for id, machine in summary.machines.items() if id.startswith("good"))
        for summary in simulate_seeds(plan, range(runs))
    )


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("noise", NOISES)
def test_no_noise_gets_an_honest_machine_excluded(noise, policy):
    assert share_wronged(fleet(NOISES[noise], policy={"name": policy}), 20) == 0


@pytest.mark.parametrize("h", [1, 3])
def test_tied_arms_and_a_faulty_majority_stay_within_delta(h):
    plan = fleet(NOISES["mimic"], h=h, faulty=5, rounds=3_000, arms=[0.5, 0.5, 0.4])
    assert share_wronged(plan, 300) <= 0.01


@pytest.mark.parametrize("drift", [False, True], ids=["no drift", "drift allowed"])
@pytest.mark.parametrize("h", [1, 2, 3])
@pytest.mark.parametrize(("stuck", "honest"), [(1, 2), (1, 9), (2, 3), (2, 8)])
def test_machines_stuck_at_1_among_an_honest_majority_are_the_only_ones_caught(
    stuck, honest, h, drift
):
    machines = [{"id": "good", "count": honest}, {"id": "bad", "count": stuck, "noise": STUCK}]
    plan = fleet(STUCK, h=h, rounds=20_000, machines=machines, exclusion={"allow_drift": drift})
    # Exclusion stops at h machines, so a fleet of only h keeps the faulty one as a suspect.
    status = "excluded" if honest >= h else "suspect"
    expected = ["active"] * honest + [status] * stuck
    for summary in simulate_seeds(plan, range(10)):
        assert [machine.status for machine in summary.machines.values()] == expected


def test_a_majority_that_falsifies_rewards_does_evict_honest_machines():
    assert share_wronged(fleet(STUCK, faulty=4), 20) > 0.5


@pytest.mark.parametrize("noise", ["defective", "worst-arm", "suppress-best", "demote-leader"])
def test_exclusion_removes_most_of_a_faults_cost(noise):
    def regret(rules):
        plan = fleet(NOISES[noise], rounds=100_000, exclusion={"rules": rules})
        return fmean(summary.regret for summary in simulate_seeds(plan, range(4)))

    assert regret("calibrated") < regret("none") / 5
