"""What the calibrated rules promise, over many simulated runs."""

from statistics import fmean

import pytest

from banditfleet.scenario import load
from banditfleet.simulator import simulate_seeds
from banditfleet_core.indices import POLICIES
from tests.support.numerics import NOISES

ARMS = [0.9, 0.7, 0.5, 0.3, 0.1]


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
def test_no_noise_gets_an_honest_machine_convicted(noise, policy):
    assert share_wronged(fleet(NOISES[noise], policy={"name": policy}), 20) == 0


@pytest.mark.parametrize("h", [1, 3])
def test_tied_arms_and_a_faulty_majority_stay_within_delta(h):
    plan = fleet(NOISES["mimic"], h=h, faulty=5, rounds=3_000, arms=[0.5, 0.5, 0.4])
    assert share_wronged(plan, 300) <= 0.01


def test_h_machines_that_falsify_rewards_do_evict_honest_ones():
    assert share_wronged(fleet({"kind": "stuck-reward", "value": 1.0}, faulty=3), 20) > 0.5


@pytest.mark.parametrize("noise", ["defective", "worst-arm", "suppress-best", "demote-leader"])
def test_exclusion_removes_most_of_a_faults_cost(noise):
    def regret(rules):
        plan = fleet(NOISES[noise], rounds=100_000, exclusion={"rules": rules})
        return fmean(summary.regret for summary in simulate_seeds(plan, range(4)))

    assert regret("calibrated") < regret("none") / 5
