"""The covert agent's decisions: when to pull, which arm, and when to stop. No I/O.

All three modes run the loop of Algorithm 1, which `Strategy` drives:

1. The mode proposes the mix P, which gives each arm's chance of being the one that is pulled, and
   the rate α, which is the chance that a step pulls at all.
2. `next_pull` skips the null steps up to the next pull, and draws its arm from P.
3. The reward is added to that arm's mean. The run stops once the evidence that the leader (the arm
   with the highest mean so far) beats every other arm passes a threshold.

Symbols: K arms, t steps, s pulls, N_a pulls of arm a. * is the leader, b is any other arm (a
rival), and Δ_b is the leader's mean less b's. η is the divergence budget, and B what is left of it.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from banditfleet_agent.covert.ledger import (
    Ledger,
    advance,
    chi_square,
    overlaps,
    quadrature,
    step_divergence,
)
from banditfleet_agent.covert.planner import information, plan, proportions, total
from banditfleet_core.arrays import Floats
from banditfleet_core.streams import derive, uniform

Mode = Literal["budgeted", "paper", "open"]
MODES: tuple[Mode, ...] = get_args(Mode)
_BUDGETED, _PAPER = MODES.index("budgeted"), MODES.index("paper")

NO_PULL = -1  # in place of an arm, once the run is over


@dataclass(frozen=True)
class CovertSettings:
    """All that the agent is told. It knows the warden's means, but never the arms' own."""

    seed: int
    warden: tuple[float, ...]
    eta: float
    delta: float
    mode: Mode
    max_steps: int
    max_pulls: int


class Constants(NamedTuple):
    """The settings and what follows from them, in a form that compiled code can take."""

    mode: int  # a position in MODES
    eta: float
    log_inverse_delta: float  # ln(1/δ)
    base_threshold: float  # the part of the stopping threshold that does not grow with the run
    max_steps: int
    max_pulls: int
    overlap: Floats  # from `ledger.overlaps`
    nodes: Floats  # from `ledger.quadrature`


class StreamKeys(NamedTuple):
    """The keys of the agent's random streams. A warden who knew them would know when to look."""

    waits: int  # for the number of null steps before each pull
    arms: int  # for the arm of each pull
    ties: int  # for the choice among the least-pulled arms


class StrategyState(NamedTuple):
    """What the pulls so far have shown, and what to pull next. The arrays change in place."""

    counts: Floats  # N, by arm
    means: Floats  # the mean reward so far, by arm
    plan: Floats  # the planner's latest answer, by arm: pulls if `budgeted`, and otherwise shares
    mix: Floats  # P, for the next pull
    replan_at: Floats  # a single number: the value of s at which to plan again


class PullRecord(NamedTuple):
    """One pull, with the evidence and the divergence spent just after it."""

    number: int  # counted from 1
    step: int
    arm: int
    reward: float
    evidence: float
    threshold: float
    spent: float


class Strategy:
    """One run's decisions. Pull `arm` and give its reward to `observe`, until `outcome` is set.

    The same settings and rewards give the same decisions, so a run resumes by replaying rewards.
    """

    def __init__(self, settings: CovertSettings) -> None:
        self._constants, self._keys = constants_of(settings), stream_keys(settings.seed)
        self._state = initial_state(len(settings.warden))
        self.best_arm: int | None = None
        self.arm = NO_PULL
        self.ledger = Ledger(0, 0, self._constants.eta, 0.0)
        """It runs ahead of the rewards: it already includes the step that pulls `arm`."""
        self._choose_next_pull()

    @property
    def outcome(self) -> Literal["identified", "undecided"] | None:
        """None while there is an arm to pull."""
        if self.best_arm is not None:
            return "identified"
        return "undecided" if self.arm == NO_PULL else None

    @property
    def counts(self) -> list[int]:
        return [int(count) for count in self._state.counts]

    def observe(self, reward: float) -> PullRecord:
        """Take the reward of `arm`, and move on to the next pull or to the outcome."""
        ledger, arm, state = self.ledger, self.arm, self._state
        add_reward(state, arm, reward)
        evidence, threshold = map(float, evidence_and_threshold(self._constants, state, ledger))
        if evidence > threshold:
            self.best_arm, self.arm = int(np.argmax(state.means)), NO_PULL
        else:
            self._choose_next_pull()
        spent = float(ledger.spent)
        return PullRecord(ledger.pulls, ledger.steps, arm, reward, evidence, threshold, spent)

    def _choose_next_pull(self) -> None:
        self.ledger, self.arm = next_pull(self._constants, self._keys, self._state, self.ledger)


def constants_of(settings: CovertSettings) -> Constants:
    base_threshold = paper_base_threshold if settings.mode == "paper" else _mixture_base_threshold
    return Constants(
        mode=MODES.index(settings.mode),
        eta=float(settings.eta),
        log_inverse_delta=-math.log(settings.delta),
        base_threshold=base_threshold(len(settings.warden), settings.delta),
        max_steps=settings.max_steps,
        max_pulls=settings.max_pulls,
        overlap=overlaps(settings.warden),
        nodes=quadrature(settings.warden),
    )


def stream_keys(seed: int) -> StreamKeys:
    return StreamKeys(*(derive(seed, "covert", name) for name in StreamKeys._fields))


def initial_state(arms: int) -> StrategyState:
    counts, means, plan, mix = np.zeros((4, arms))
    return StrategyState(counts, means, plan, mix, replan_at=np.zeros(1))


# The loop, which all modes share


def next_pull(
    constants: Constants, keys: StreamKeys, state: StrategyState, ledger: Ledger
) -> tuple[Ledger, int]:
    """Algorithm 1, lines 2 to 11: the ledger after the next step that pulls, and that step's arm.

    One draw skips all the null steps before it. The arm is NO_PULL once `max_steps` or `max_pulls`
    is reached.
    """
    pulls = ledger.pulls
    while ledger.steps < constants.max_steps and pulls < constants.max_pulls:
        if constants.mode == _BUDGETED:
            alpha, cost = propose_budgeted(constants, state, ledger)
        elif constants.mode == _PAPER:
            alpha, cost = propose_paper(constants, state, pulls, keys.ties), 0.0
        else:
            alpha, cost = propose_open(state, pulls, keys.ties), 0.0
        divergence = step_divergence(constants.nodes, state.mix, alpha)
        draw = uniform(keys.waits, ledger.steps)
        ledger = advance(ledger, alpha, cost, divergence, draw, constants.max_steps)
        if ledger.pulls > pulls:
            return ledger, draw_arm(state.mix, uniform(keys.arms, pulls))
    return ledger, NO_PULL


def draw_arm(mix: Floats, draw: float) -> int:
    """An arm at random, with the chances in `mix`, from a uniform draw.

    Track-and-Stop would take the arm that is furthest behind its share. But a warden could predict
    that arm, and the ledger's divergence assumes that it cannot.
    """
    chosen = NO_PULL
    for arm in range(len(mix)):
        if mix[arm] > 0 and draw >= 0:
            chosen = arm
            draw -= mix[arm]
    return chosen


def add_reward(state: StrategyState, arm: int, reward: float) -> None:
    state.counts[arm] += 1
    state.means[arm] += (reward - state.means[arm]) / state.counts[arm]


def evidence_and_threshold(
    constants: Constants, state: StrategyState, ledger: Ledger
) -> tuple[float, float]:
    """Algorithm 1, line 1: the evidence for the leader, and the threshold that it must pass."""
    if not _all_arms_pulled(state, ledger.pulls):
        return 0.0, constants.base_threshold
    if constants.mode == _PAPER:
        return paper_test(constants, state, ledger.steps)
    return mixture_test(constants, state)


def explore_or_follow(state: StrategyState, pulls: int, ties_key: int) -> None:
    """Algorithm 1, lines 2 to 5: set P to the plan, or to one least-pulled arm if min N ≤ √s."""
    fewest, tied = math.inf, 0
    for count in state.counts:
        if count < fewest:
            fewest, tied = count, 0
        if count == fewest:
            tied += 1
    if fewest > math.sqrt(pulls):
        _copy_into(state.mix, state.plan)
        return
    to_skip = int(uniform(ties_key, pulls) * tied)  # of the least-pulled arms
    for arm in range(len(state.counts)):
        state.mix[arm] = 0.0
        if state.counts[arm] == fewest:
            state.mix[arm] = 1.0 if to_skip == 0 else 0.0
            to_skip -= 1


def _all_arms_pulled(state: StrategyState, pulls: int) -> bool:
    """Counting pulls is enough, since every mode spends its first K on K different arms."""
    return pulls >= len(state.counts)


def _plan_is_due(state: StrategyState, pulls: int) -> bool:
    """Whether to plan now. If so, this also schedules the next plan, ⌈s/50⌉ pulls later."""
    if not _all_arms_pulled(state, pulls) or pulls < state.replan_at[0]:
        return False
    state.replan_at[0] = pulls + (pulls + 49) // 50
    return True


def _copy_into(target: Floats, source: Floats) -> None:
    """The same as `target[:] = source`, which Numba would take seconds to compile."""
    for index in range(len(source)):
        target[index] = source[index]


# The stopping rule of `budgeted` and `open`
#
# For each rival, the likelihood ratio averaged over a normal prior with variance 1/10 is a
# martingale. Ville's inequality bounds the chance that it ever reaches (K − 1)/δ, and a union bound
# over the K − 1 rivals gives an error below δ, however the arms are chosen.

_PRIOR_PULLS = 10.0  # the prior weighs as much as this many pulls


def _mixture_base_threshold(arms: int, delta: float) -> float:
    """L = ln((K − 1)/δ)."""
    return math.log(arms - 1) - math.log(delta)


def mixture_test(constants: Constants, state: StrategyState) -> tuple[float, float]:
    """Z_b and β_b for the rival with the least Z_b − β_b. If that one is beaten, all are."""
    leader = int(np.argmax(state.means))
    closest = math.inf, 0.0
    for rival in range(len(state.counts)):
        if rival != leader:
            evidence, threshold = _compare(constants, state, leader, rival)
            if evidence - threshold < closest[0] - closest[1]:
                closest = evidence, threshold
    return closest


def _compare(
    constants: Constants, state: StrategyState, leader: int, rival: int
) -> tuple[float, float]:
    """Z_b, the evidence that the leader beats this rival, and β_b, the threshold that it must pass.

    Z_b = Δ_b² / (2·(u_* + u_b)) with u = (N + 10)/N², and β_b = L + ½·ln((1 + N_*/10)(1 + N_b/10)).
    """
    leader_pulls, rival_pulls = state.counts[leader], state.counts[rival]
    gap = state.means[leader] - state.means[rival]
    variance = (leader_pulls + _PRIOR_PULLS) / (leader_pulls * leader_pulls)
    variance += (rival_pulls + _PRIOR_PULLS) / (rival_pulls * rival_pulls)
    growth = (1 + leader_pulls / _PRIOR_PULLS) * (1 + rival_pulls / _PRIOR_PULLS)
    return gap * gap / (2 * variance), constants.base_threshold + math.log(growth) / 2


# `budgeted` mode


def propose_budgeted(
    constants: Constants, state: StrategyState, ledger: Ledger
) -> tuple[float, float]:
    """Set P. Return α, and the cost χ²·α²·(1 + α)/2, which is an upper bound on one step's KL.

    The rate spreads the remaining budget B over the n̂ pulls that are forecast to be needed still.
    At rate α they take n̂/α steps of about χ²·α²/2 each, so the rate that uses B up is 2B/(χ²·n̂).
    α = B/(B + χ²·n̂/2) is close to that when it is small, and never exceeds 1.

    The ledger charges every step its cost. So a wrong forecast makes the run longer, but cannot
    make it spend more than η.
    """
    if _plan_is_due(state, ledger.pulls):
        replan(constants, state, ledger.remaining)
    forecast = _set_mix_and_forecast_pulls(constants, state, ledger.pulls)
    chi2 = chi_square(constants.overlap, state.mix)
    alpha = ledger.remaining / (ledger.remaining + chi2 * forecast / 2)
    return alpha, chi2 * alpha * alpha * (1 + alpha) / 2


def replan(constants: Constants, state: StrategyState, budget: float) -> None:
    """Plan the further pulls n that would beat every rival in the fewest steps, nᵀMn/(2B) + Σn.

    The evidence against rival b grows as 1/(1/N_* + 1/N_b). So to multiply it by some factor, the
    planner must divide that sum by the same factor. The target lies √L above the threshold, so that
    one plan is usually enough.
    """
    leader = int(np.argmax(state.means))
    bounds = np.zeros(len(state.counts))
    for rival in range(len(bounds)):
        if rival != leader:
            evidence, threshold = _compare(constants, state, leader, rival)
            target = threshold + math.sqrt(constants.base_threshold)
            # Without the 0.5, a gap that happens to look like 0 would ask for endless pulls.
            progress = (evidence + 0.5) / (target + 0.5)
            bounds[rival] = (1 / state.counts[leader] + 1 / state.counts[rival]) * progress
    price = min(budget, 1e100)  # a higher one could overflow, and would give the same plan
    _copy_into(state.plan, plan(constants.overlap, price, state.counts, leader, bounds))


def _set_mix_and_forecast_pulls(constants: Constants, state: StrategyState, pulls: int) -> float:
    """Set P, and return n̂, the number of further pulls that the remaining budget must last for.

    P follows the plan, except for a share 1/√s that is spread evenly over all arms.
    """
    arms = len(state.counts)
    # The first estimates are too noisy to promise a run with fewer pulls than this.
    shortest_run = 4 * arms * constants.base_threshold
    if not _all_arms_pulled(state, pulls):
        for arm in range(arms):
            state.mix[arm] = 1 / (arms - pulls) if state.counts[arm] == 0 else 0.0
        return shortest_run
    planned = total(state.plan)
    explore = 1 / math.sqrt(pulls)
    for arm in range(arms):
        state.mix[arm] = (1 - explore) * state.plan[arm] / planned + explore / arms
    # Even when the plan says that the end is near, keep some budget in case it is wrong.
    return max(planned, pulls / math.sqrt(constants.base_threshold), shortest_run - pulls, 8.0)


# `open` mode: the baseline, which ignores the warden and pulls at every step


def propose_open(state: StrategyState, pulls: int, ties_key: int) -> float:
    """Set P, from the shares that gain the most information g in each pull. Return α = 1."""
    if _plan_is_due(state, pulls):
        arms = len(state.counts)
        _copy_into(state.plan, proportions(np.zeros((arms, arms)), 1.0, state.means))
    explore_or_follow(state, pulls, ties_key)
    return 1.0


# `paper` mode: Algorithm 1, with the fewest changes that make it run
#
# It is covert only in the limit δ → 0. At any δ that one would use, it spends several times η.


def paper_base_threshold(arms: int, delta: float) -> float:
    """f⁻¹(δ) on the branch x ≥ K, where f(x) = e^(K − x)·(x/K)^K. By Newton's method on ln f."""
    x = 2.0 * arms
    for _ in range(30):
        x -= (arms - x + arms * math.log(x / arms) - math.log(delta)) / (arms / x - 1)
    return x


def paper_test(constants: Constants, state: StrategyState, steps: int) -> tuple[float, float]:
    """Line 1: the evidence L_t and its threshold β_t(δ) = K·ln(t² + t) + f⁻¹(δ)."""
    threshold = len(state.counts) * math.log(steps * (steps + 1.0)) + constants.base_threshold
    return information(state.counts, state.means), threshold


def propose_paper(constants: Constants, state: StrategyState, pulls: int, ties_key: int) -> float:
    """Lines 2 to 6: set the mix P_t, and return α_t = 2η·ĝ / (χ²(P_t)·|ln 4δ|), but at most 1.

    As printed, ĝ is g(P_t). That is 0 when P_t is a single arm, so nothing would ever be pulled.
    Here ĝ is g of the plan. It is also kept at 1/(s + 1) or more, since a near tie would otherwise
    make the expected number of steps infinite.
    """
    if _plan_is_due(state, pulls):
        _copy_into(state.plan, proportions(constants.overlap, 0.0, state.means))
    explore_or_follow(state, pulls, ties_key)
    gain = 1 / (pulls + 1)
    if _all_arms_pulled(state, pulls):
        gain = max(gain, information(state.plan, state.means))
    log_4_delta = max(1.0, constants.log_inverse_delta - math.log(4))  # |ln 4δ|, kept away from 0
    denominator = chi_square(constants.overlap, state.mix) * log_4_delta
    if constants.eta >= denominator / (2 * gain):
        return 1.0
    return 2 * constants.eta * gain / denominator
