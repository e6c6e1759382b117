"""`budgeted` mode: spread what is left of η over the pulls that are still needed.

Making n̂ more pulls at rate α takes n̂/α steps of about χ²·α²/2 each, so the rate that uses up a
budget B is 2B/(χ²·n̂). The ledger charges every step a bound on its KL, so a wrong forecast costs
time and never covertness.
"""

import math

import numpy as np

from banditfleet_agent.covert.divergence import chi_square
from banditfleet_agent.covert.ledger import Ledger
from banditfleet_agent.covert.planner import plan, total
from banditfleet_agent.covert.state import Record, Task, all_seen, copy_into, plan_is_due
from banditfleet_agent.covert.stopping import contest


def propose(task: Task, record: Record, ledger: Ledger) -> tuple[float, float]:
    """Set the record's mix. Return α, and the cost c = χ²·α²·(1 + α)/2 that bounds a step's KL."""
    if plan_is_due(record, ledger.pulls):
        replan(task, record, ledger.remaining)
    forecast = _mix_and_forecast(task, record, ledger.pulls)
    chi2 = chi_square(task.overlap, record.mix)
    alpha = ledger.remaining / (ledger.remaining + chi2 * forecast / 2)
    return alpha, chi2 * alpha * alpha * (1 + alpha) / 2


def replan(task: Task, record: Record, budget: float) -> None:
    """Plan the further pulls n that settle every contest in the fewest steps, nᵀMn/(2B) + Σn.

    Evidence grows as 1/(1/N_* + 1/N_b). The aim is √L past the threshold, so that one plan usually
    suffices, and the halves keep a gap that looks like 0 from asking for endless pulls.
    """
    leader = int(np.argmax(record.means))
    bounds = np.zeros(len(record.counts))
    for rival in range(len(bounds)):
        if rival != leader:
            evidence, threshold = contest(task, record, leader, rival)
            progress = (evidence + 0.5) / (threshold + math.sqrt(task.level) + 0.5)
            bounds[rival] = (1 / record.counts[leader] + 1 / record.counts[rival]) * progress
    price = min(budget, 1e100)  # already so high that M has no say
    copy_into(record.plan, plan(task.overlap, price, record.counts, leader, bounds))


def _mix_and_forecast(task: Task, record: Record, pulls: int) -> float:
    """Set P, and return n̂, the pulls that the remaining budget must last for."""
    arms = len(record.counts)
    opening = 4 * arms * task.level  # early estimates are too noisy to promise a quicker end
    if not all_seen(record, pulls):
        for arm in range(arms):
            record.mix[arm] = 1 / (arms - pulls) if record.counts[arm] == 0 else 0.0
        return opening
    planned = total(record.plan)
    explore = 1 / math.sqrt(pulls)
    for arm in range(arms):
        record.mix[arm] = (1 - explore) * record.plan[arm] / planned + explore / arms
    return max(planned, pulls / math.sqrt(task.level), opening - pulls, 8.0)
