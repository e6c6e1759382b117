"""The loop that all modes share: wait, pull, weigh the evidence."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from banditfleet_agent.covert.ledger import Ledger, advance, chi_square, overlaps, quadrature
from banditfleet_agent.covert.planner import information, plan, proportions, total
from banditfleet_core.arrays import Floats
from banditfleet_core.streams import derive, uniform

Mode = Literal["budgeted", "paper", "open"]
MODES: tuple[Mode, ...] = get_args(Mode)


@dataclass(frozen=True)
class CovertSettings:
    """The agent knows the warden's means. It never learns its own."""

    seed: int
    warden: tuple[float, ...]
    eta: float
    delta: float
    mode: Mode
    max_steps: int
    max_pulls: int


class Constants(NamedTuple):
    """The settings, in the form that compiled code can take."""

    mode: int  # a position in MODES
    eta: float
    surprise: float  # ln(1/δ)
    level: float  # the constant term of the mode's stopping threshold
    max_steps: int
    max_pulls: int
    overlap: Floats
    nodes: Floats


class Keys(NamedTuple):
    """The agent's random streams. A warden who knows them knows when to look."""

    waits: int
    arms: int
    ties: int


class Observations(NamedTuple):
    """What the pulls so far have shown, and what the agent means to do about it."""

    counts: Floats  # N
    means: Floats
    plan: Floats  # the planner's last answer
    mix: Floats  # P, the proportions of the step at hand
    replan_at: Floats  # one number: the s at which the next plan is due


def keys_of(seed: int) -> Keys:
    return Keys(*(derive(seed, "covert", name) for name in Keys._fields))


def no_observations(arms: int) -> Observations:
    return Observations(np.zeros(arms), np.zeros(arms), np.zeros(arms), np.zeros(arms), np.zeros(1))


def observe(seen: Observations, arm: int, reward: float) -> None:
    seen.counts[arm] += 1
    seen.means[arm] += (reward - seen.means[arm]) / seen.counts[arm]


def all_seen(seen: Observations, pulls: int) -> bool:
    """Every mode spends its first K pulls on K different arms."""
    return pulls >= len(seen.counts)


def plan_is_due(seen: Observations, pulls: int) -> bool:
    """True once all arms are seen, and again ⌈s/50⌉ pulls after each time that it was."""
    if not all_seen(seen, pulls) or pulls < seen.replan_at[0]:
        return False
    seen.replan_at[0] = pulls + (pulls + 49) // 50
    return True


def copy_into(target: Floats, source: Floats) -> None:
    """`target[:] = source`, which Numba takes seconds to compile."""
    for index in range(len(source)):
        target[index] = source[index]


def explore_or_follow(seen: Observations, pulls: int, ties: int) -> None:
    """Algorithm 1, lines 2 to 5: P is a least-pulled arm if min N ≤ √s, and otherwise the plan."""
    fewest, tied = math.inf, 0
    for count in seen.counts:
        if count < fewest:
            fewest, tied = count, 0
        if count == fewest:
            tied += 1
    if fewest > math.sqrt(pulls):
        copy_into(seen.mix, seen.plan)
        return
    chosen = int(uniform(ties, pulls) * tied)
    for arm in range(len(seen.counts)):
        seen.mix[arm] = 0.0
        if seen.counts[arm] == fewest:
            seen.mix[arm] = 1.0 if chosen == 0 else 0.0
            chosen -= 1


# The modes `budgeted` and `open`, and the stopping rule that they share.
#
# For each rival, a normal mixture of likelihood ratios with prior variance 1/10 is a martingale.
# Ville's inequality bounds the chance that it ever reaches (K − 1)/δ, and a union bound over the
# K − 1 rivals gives an error below δ, however the arms are chosen.
#
# `budgeted` spreads what is left of η over the pulls that are still needed. Making n̂ more pulls at
# rate α takes n̂/α steps of about χ²·α²/2 each, so the rate that uses up a budget B is 2B/(χ²·n̂).
# The
# ledger charges every step a bound on its KL, so a wrong forecast costs time and never covertness.
#
# `open` is the baseline that ignores the warden and pulls at every step.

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


# `paper` mode: Algorithm 1 with the least repair that makes it run.
#
# It is covert only in the limit δ → 0. At any δ that one would use, it spends several times η.


def paper_level(arms: int, delta: float) -> float:
    """f⁻¹(δ) on the branch x ≥ K, where f(x) = e^(K − x)·(x/K)^K. By Newton's method on ln f."""
    x = 2.0 * arms
    for _ in range(30):
        x -= (arms - x + arms * math.log(x / arms) - math.log(delta)) / (arms / x - 1)
    return x


def paper_contest(constants: Constants, seen: Observations, steps: int) -> tuple[float, float]:
    """Line 1: the evidence L_t and its threshold β_t(δ) = K·ln(t² + t) + f⁻¹(δ)."""
    threshold = len(seen.counts) * math.log(steps * (steps + 1.0)) + constants.level
    return information(seen.counts, seen.means), threshold


def paper_propose(constants: Constants, seen: Observations, pulls: int, ties: int) -> float:
    """Lines 2 to 6: set the mix P_t, and return α_t = 2η·ĝ / (χ²(P_t)·|ln 4δ|).

    As printed, ĝ is g(P_t). That is 0 when P_t is one arm, so nothing would ever be pulled. Here
    it is g of the plan, and at least 1/(s + 1), or a near tie would make the mean of τ infinite.
    """
    if plan_is_due(seen, pulls):
        copy_into(seen.plan, proportions(constants.overlap, 0.0, seen.means))
    explore_or_follow(seen, pulls, ties)
    gain = 1 / (pulls + 1)
    if all_seen(seen, pulls):
        gain = max(gain, information(seen.plan, seen.means))
    exposure = chi_square(constants.overlap, seen.mix) * max(1.0, constants.surprise - math.log(4))
    return 1.0 if constants.eta >= exposure / (2 * gain) else 2 * constants.eta * gain / exposure


NO_PULL = -1

_BUDGETED, _PAPER = MODES.index("budgeted"), MODES.index("paper")


def constants_of(settings: CovertSettings) -> Constants:
    level_of = paper_level if settings.mode == "paper" else level
    return Constants(
        mode=MODES.index(settings.mode),
        eta=float(settings.eta),
        surprise=-math.log(settings.delta),
        level=level_of(len(settings.warden), settings.delta),
        max_steps=settings.max_steps,
        max_pulls=settings.max_pulls,
        overlap=overlaps(settings.warden),
        nodes=quadrature(settings.warden),
    )


def next_pull(
    constants: Constants, keys: Keys, seen: Observations, ledger: Ledger
) -> tuple[Ledger, int]:
    """Algorithm 1, lines 2 to 11: the ledger after the next step that pulls, and that step's arm.

    The null steps before it are skipped in one draw. The arm is NO_PULL once a limit is reached.
    """
    pulls = ledger.pulls
    while ledger.steps < constants.max_steps and pulls < constants.max_pulls:
        if constants.mode == _BUDGETED:
            alpha, cost = propose_budgeted(constants, seen, ledger)
        elif constants.mode == _PAPER:
            alpha, cost = paper_propose(constants, seen, pulls, keys.ties), 0.0
        else:
            alpha, cost = propose_open(seen, pulls, keys.ties), 0.0
        ledger = advance(
            ledger, seen.mix, alpha, cost, keys.waits, constants.max_steps, constants.nodes
        )
        if ledger.pulls > pulls:
            return ledger, draw_arm(seen.mix, uniform(keys.arms, pulls))
    return ledger, NO_PULL


def draw_arm(mix: Floats, draw: float) -> int:
    """Arms are drawn, never tracked: a warden can predict tracking, and the ledger assumes not."""
    chosen = NO_PULL
    for arm in range(len(mix)):
        if mix[arm] > 0 and draw >= 0:
            chosen = arm
            draw -= mix[arm]
    return chosen


def weigh(constants: Constants, seen: Observations, ledger: Ledger) -> tuple[float, float]:
    """Algorithm 1, line 1: the evidence for the leader, and the threshold that it must pass."""
    if not all_seen(seen, ledger.pulls):
        return 0.0, constants.level
    if constants.mode == _PAPER:
        return paper_contest(constants, seen, ledger.steps)
    return closest_contest(constants, seen)


class PullRecord(NamedTuple):
    """One pull, and where it left the agent."""

    number: int  # counted from 1
    step: int
    arm: int
    reward: float
    evidence: float
    threshold: float
    spent: float


class Strategy:
    """The agent's decisions in one run. It does no I/O: pull `arm`, then call `observe`.

    The same settings and rewards give the same decisions, so a run resumes by replaying rewards.
    """

    def __init__(self, settings: CovertSettings) -> None:
        self._constants, self._keys = constants_of(settings), keys_of(settings.seed)
        self._seen = no_observations(len(settings.warden))
        self.best_arm: int | None = None
        self.arm = NO_PULL
        self.ledger = Ledger(0, 0, self._constants.eta, 0.0)
        """The account up to and including the step that pulls `arm`."""
        self._advance()

    @property
    def outcome(self) -> Literal["identified", "undecided"] | None:
        """None while there is an arm to pull."""
        if self.best_arm is not None:
            return "identified"
        return "undecided" if self.arm == NO_PULL else None

    @property
    def counts(self) -> list[int]:
        return [int(count) for count in self._seen.counts]

    def observe(self, reward: float) -> PullRecord:
        """Take the reward of `arm`, and move on to the next pull or to the outcome."""
        ledger, arm = self.ledger, self.arm
        observe(self._seen, arm, reward)
        evidence, threshold = map(float, weigh(self._constants, self._seen, ledger))
        if evidence > threshold:
            self.best_arm, self.arm = int(np.argmax(self._seen.means)), NO_PULL
        else:
            self._advance()
        spent = float(ledger.spent)
        return PullRecord(ledger.pulls, ledger.steps, arm, reward, evidence, threshold, spent)

    def _advance(self) -> None:
        self.ledger, self.arm = next_pull(self._constants, self._keys, self._seen, self.ledger)
