"""The modes `budgeted` and `open`, and the stopping rule that they share.

For each rival, a normal mixture of likelihood ratios with prior variance 1/10 is a martingale.
Ville's inequality bounds the chance that it ever reaches (K − 1)/δ, and a union bound over the
K − 1 rivals gives an error below δ, however the arms are chosen.

`budgeted` spreads what is left of η over the pulls that are still needed. Making n̂ more pulls at
rate α takes n̂/α steps of about χ²·α²/2 each, so the rate that uses up a budget B is 2B/(χ²·n̂). The
ledger charges every step a bound on its KL, so a wrong forecast costs time and never covertness.

`open` is the baseline that ignores the warden and pulls at every step.
"""

import math

import numpy as np

from banditfleet_agent.covert.ledger import Ledger, chi_square
from banditfleet_agent.covert.planner import plan, proportions, total
from banditfleet_agent.covert.state import (
    Constants,
    Observations,
    all_seen,
    copy_into,
    explore_or_follow,
    plan_is_due,
)

_PRIOR_PULLS = 10.0


def level(arms: int, delta: float) -> float:
    """L = ln((K − 1)/δ)."""
    return math.log(arms - 1) - math.log(delta)


def contest(
    constants: Constants, seen: Observations, leader: int, rival: int
) -> tuple[float, float]:
    """Z_b, the evidence that the leader beats this rival, and β_b, the threshold that settles it.

    Z_b = Δ_b² / (2·(u_* + u_b)) with u = (N + 10)/N², and β_b = L + ½·ln((1 + N_*/10)(1 + N_b/10)).
    """
    ours, theirs = seen.counts[leader], seen.counts[rival]
    gap = seen.means[leader] - seen.means[rival]
    variance = (ours + _PRIOR_PULLS) / (ours * ours) + (theirs + _PRIOR_PULLS) / (theirs * theirs)
    growth = (1 + ours / _PRIOR_PULLS) * (1 + theirs / _PRIOR_PULLS)
    return gap * gap / (2 * variance), constants.level + math.log(growth) / 2


def closest_contest(constants: Constants, seen: Observations) -> tuple[float, float]:
    """Z_b and β_b for the rival with the least Z_b − β_b. Once it is settled, all are."""
    leader = int(np.argmax(seen.means))
    closest = math.inf, 0.0
    for rival in range(len(seen.counts)):
        if rival != leader:
            evidence, threshold = contest(constants, seen, leader, rival)
            if evidence - threshold < closest[0] - closest[1]:
                closest = evidence, threshold
    return closest


def propose_budgeted(
    constants: Constants, seen: Observations, ledger: Ledger
) -> tuple[float, float]:
    """Set the mix. Return α, and the cost c = χ²·α²·(1 + α)/2 that bounds a step's KL."""
    if plan_is_due(seen, ledger.pulls):
        replan(constants, seen, ledger.remaining)
    forecast = _mix_and_forecast(constants, seen, ledger.pulls)
    chi2 = chi_square(constants.overlap, seen.mix)
    alpha = ledger.remaining / (ledger.remaining + chi2 * forecast / 2)
    return alpha, chi2 * alpha * alpha * (1 + alpha) / 2


def replan(constants: Constants, seen: Observations, budget: float) -> None:
    """Plan the further pulls n that settle every contest in the fewest steps, nᵀMn/(2B) + Σn.

    Evidence grows as 1/(1/N_* + 1/N_b). The aim is √L past the threshold, so that one plan usually
    suffices, and the halves keep a gap that looks like 0 from asking for endless pulls.
    """
    leader = int(np.argmax(seen.means))
    bounds = np.zeros(len(seen.counts))
    for rival in range(len(bounds)):
        if rival != leader:
            evidence, threshold = contest(constants, seen, leader, rival)
            progress = (evidence + 0.5) / (threshold + math.sqrt(constants.level) + 0.5)
            bounds[rival] = (1 / seen.counts[leader] + 1 / seen.counts[rival]) * progress
    price = min(budget, 1e100)  # already so high that M has no say
    copy_into(seen.plan, plan(constants.overlap, price, seen.counts, leader, bounds))


def _mix_and_forecast(constants: Constants, seen: Observations, pulls: int) -> float:
    """Set P, and return n̂, the pulls that the remaining budget must last for."""
    arms = len(seen.counts)
    opening = 4 * arms * constants.level  # early estimates are too noisy to promise a quicker end
    if not all_seen(seen, pulls):
        for arm in range(arms):
            seen.mix[arm] = 1 / (arms - pulls) if seen.counts[arm] == 0 else 0.0
        return opening
    planned = total(seen.plan)
    explore = 1 / math.sqrt(pulls)
    for arm in range(arms):
        seen.mix[arm] = (1 - explore) * seen.plan[arm] / planned + explore / arms
    return max(planned, pulls / math.sqrt(constants.level), opening - pulls, 8.0)


def propose_open(seen: Observations, pulls: int, ties: int) -> float:
    """Set the mix to the proportions that maximise g, and return α = 1."""
    if plan_is_due(seen, pulls):
        arms = len(seen.counts)
        copy_into(seen.plan, proportions(np.zeros((arms, arms)), 1.0, seen.means))
    explore_or_follow(seen, pulls, ties)
    return 1.0
