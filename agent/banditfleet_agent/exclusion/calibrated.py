"""`rules = "calibrated"`. The functions are one check's decisions, which the simulator compiles.

`CalibratedRules` calls them for the agent, and turns their results into events. It also serves
`rules = "none"` with a user's own rules, which see the same comparisons and then judge alone.
"""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, Self, cast

import numpy as np

from banditfleet_agent import rules
from banditfleet_agent.comparison import changes
from banditfleet_agent.comparison.cost import plain_check_s, worst_check_s
from banditfleet_agent.comparison.explaining import Explanation, RecentSums, Verdict
from banditfleet_agent.comparison.pairs import smallest
from banditfleet_agent.comparison.peers import BELOW, below, compare, is_raised, seat_peers
from banditfleet_agent.comparison.readmission import readmit, serve_probation
from banditfleet_agent.comparison.second_chances import give_second_chances
from banditfleet_agent.comparison.state import (
    EVERYTHING,
    NO_RULE,
    NOBODY,
    NOTHING,
    UNJUDGED,
    State,
    learnt,
    new_state,
    user_rules,
)
from banditfleet_agent.comparison.trials import advance_trial, end_trial, pair_forced_pulls
from banditfleet_agent.comparison.unjudged import Doubts, find_doubts, peers_needed
from banditfleet_agent.events import Convicted, Event, SecondChance, Switched, Undecided
from banditfleet_agent.evidence import (
    REPEATS_TO_TELL,
    Evidence,
    is_silent,
    mean_reward,
    start_period,
)
from banditfleet_agent.exclusion import Rules
from banditfleet_agent.jit.kernels import LINK_S, LOAD_S, Kernel, can_compile
from banditfleet_agent.roster import Roster, flagged
from banditfleet_agent.rules import outvoted, trailing
from banditfleet_agent.saving import Kept, Saved, restore_arrays
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.errors import InputError
from banditfleet_core.registry import UserSteps, discover, switch
from banditfleet_core.usercode.calling import describe, read_only

# A larger fleet always loads the checks if they are cached, or its live view would seldom change.
_MOST_MACHINES_VIEWED_PLAIN = 20

# The agent sends nothing during a check, so one must stay well below MQTT's keepalive of 15 s,
# even on a computer that is several times as slow as the estimate.
_LONGEST_PLAIN_CHECK_S = 2.0

_LOG = logging.getLogger("banditfleet.compiling")

FIND, APPLY, START_PERIOD, MEASURE = range(4)
"""What `take_step` can do."""

RULES = discover(rules)
_RULE_COUNT = len(RULES)
rule_holds = switch((rule.holds for rule in RULES.values()), "holds", bool)


def rule_names(settings: AgentSettings) -> list[str]:
    """A convicted machine is marked with its rule's place in this list. Users' rules come last."""
    return [*RULES, *settings.exclusion.extra_rules]


def link_user_code(state: State) -> None:
    """Compile the users' rules and indices that a compiled check of this state calls."""
    if not _calls_user_code(state):
        return
    from banditfleet_agent.jit.linking import link  # it loads Numba's compiler

    for number in state.extra_rules.tolist():
        link(UserSteps.by_number[number], holds=(state, 0))
    for number in _user_indices(state):
        link(UserSteps.by_number[number], index=(0.0, 0, 0.0))


def _calls_user_code(state: State) -> bool:
    return bool(len(state.extra_rules) or _user_indices(state))


def _user_indices(state: State) -> set[int]:
    return UserSteps.by_number.keys() & set(state.machines["policy"].tolist())


def take_step(state: State, step: int, round: int, convicted: int) -> int:
    """All that is compiled, as one kernel. It is the same for the agent and for the simulator."""
    if step == FIND:
        return find_verdicts(state, round)
    if step == APPLY:
        apply_verdicts(state, round, convicted)
    elif step == START_PERIOD:
        start_period(state.evidence)
    else:
        measure_nearness(state)
    return 0


CHECKS = Kernel(take_step, compile_s=7.0)


def find_verdicts(state: State, round: int) -> int:
    """Compare the pulls since the last check, try the rules, and count the new verdicts."""
    if state.terms.trials:
        pair_forced_pulls(state)
    compare(state, state.judged[: seat_peers(state)], round)
    return _try_rules(state)


def _try_rules(state: State) -> int:
    """Mark each machine with the first rule that holds for it, and count the marked ones."""
    convicted, first = 0, 0 if state.terms.built_in else _RULE_COUNT
    for machine in state.judged[: state.quorum[0]["machines"]]:
        if state.roster.unreachable[machine] and is_silent(state.evidence, machine):
            continue
        for rule in range(first, _RULE_COUNT + len(state.extra_rules)):
            number = rule if rule < _RULE_COUNT else state.extra_rules[rule - _RULE_COUNT]
            if rule_holds(number, state, machine):
                state.machines[machine]["rule"] = rule
                convicted += 1
                break
    return convicted


def apply_verdicts(state: State, round: int, convicted: int) -> None:
    """Exclude the convicted. For the others, decide the trial and give second chances."""
    judged = state.judged[: state.quorum[0]["machines"]]
    if serve_probation(state, judged) + convicted > 0:  # a new peer may let a suspect be excluded
        _exclude(state)
    if state.terms.trials:
        advance_trial(state, judged, round)
    give_second_chances(state, judged, round)


def measure_nearness(state: State) -> None:
    """How far each machine has come towards `trailing` or `outvoted`: ln(score)/ln Θ, in [0, 1]."""
    quorum, seats, sample = state.quorum[0], len(state.peers), state.pairing.sample
    nearness = state.nearness
    for machine in range(len(nearness)):
        nearness[machine] = 1.0
    for machine in state.judged[: seat_peers(state)]:
        highest = 1.0
        for rule in range(2):
            needed = quorum["outvoted"] if rule else quorum["trailing"]
            for seat in range(seats):
                if rule:
                    sample[seat] = -outvoted.score(state, machine, seat)
                else:
                    sample[seat] = -trailing.score(state, machine, seat)
            if needed <= seats:
                highest = max(highest, -smallest(sample, seats, needed))
        nearness[machine] = min(math.log(highest) / math.log(state.bets.threshold), 1.0)


def _exclude(state: State) -> None:
    """Exclude the convicted, lowest mean reward first, while more than h machines are left.

    Those that must stay become suspects.
    """
    roster, means, room = state.roster, state.pairing.sample, -state.terms.h
    machines = len(roster.excluded)
    for machine in range(machines):
        room += not roster.excluded[machine]
        total, count = 0.0, 0
        for command in range(state.earnings.shape[1]):
            total += state.evidence.sums[machine, command]
            count += state.evidence.counts[machine, command]
        convicted = state.machines[machine]["rule"] != NO_RULE and not roster.excluded[machine]
        means[machine] = mean_reward(total, count) if convicted else math.inf
    for machine in range(machines):
        if means[machine] < math.inf:
            lower = 0
            for other in range(machines):
                tied = means[other] == means[machine] and other < machine
                lower += means[other] < means[machine] or tied
            roster.excluded[machine], roster.suspect[machine] = lower < room, lower >= room


def _explain_as_user(rule: ModuleType, verdict: Verdict) -> Explanation:
    """What a user's `explain` says, or a stock sentence if the rule has none.

    A mistake in it does not stop the run, since the verdict stands and the simulator, which
    explains nothing, would go on. Its figures go under a key of their own, so that the report
    never takes them for ours.
    """
    stock = "your own rule holds for it"
    try:
        answer: Any = getattr(rule, "explain", lambda _: stock)(verdict)
        sentence, figures = (answer, {}) if isinstance(answer, str) else answer
        text = json.dumps(figures, default=lambda number: number.tolist(), allow_nan=False)
    except (Exception, SystemExit) as error:
        sentence, text = f"{stock}, and its explain failed: {describe(error)}", "{}"
    leader = int(verdict.state.machines[verdict.machine]["leader"])
    return str(sentence), {
        "span": [1, verdict.round],
        "command": leader,
        "figures": json.loads(text),
    }


def _announce_compiling() -> None:
    _LOG.info("Compiling the exclusion rules. Later runs load them from a cache.")


class CalibratedRules(Rules):
    def __init__(self, settings: AgentSettings, evidence: Evidence, roster: Roster) -> None:
        super().__init__(settings, evidence, roster)
        self._state = new_state(settings, evidence, roster)
        self._history = RecentSums(evidence.counts.size)
        self._told_undecided = False
        self._has_changed = False  # whether devices came or went since the last check
        self._reasons: dict[int, tuple[str, str, dict[str, Any]]] = {}  # for each verdict
        self._users = user_rules(settings)
        self._recorded = self._verdicts_of_user_code()
        self._step, self._is_settled = take_step, False
        if settings.recorded is None:  # the reader of a record may play only a few of its rounds
            self._compile_if_it_saves(self._saved_s(settings.rounds), may_wait=False)

    @property
    def state(self) -> State:
        """What a rule sees. It follows the run, and cannot be changed."""
        return cast(State, read_only(self._state))

    def prepare(self, rounds: int, *, live: bool, binary: bool) -> None:
        self._compile_if_it_saves(self._saved_s(rounds, live=live, binary=binary), may_wait=True)
        worst_s = worst_check_s(self._settings, binary=binary)
        if live and self._step is take_step and worst_s > _LONGEST_PLAIN_CHECK_S:
            _LOG.warning(
                "A check of this fleet may take %.0f s in plain Python, and a long one can cost "
                "the connection to the broker. %s, or use fewer machines or arms.",
                worst_s,
                "Change your file so that it compiles" if can_compile() else "Install numba",
            )

    def _saved_s(self, rounds: int, *, live: bool = True, binary: bool = True) -> float:
        """How much sooner so many rounds would end if their checks were compiled.

        It is infinite if a single check could take too long in plain Python.
        """
        settings = self._settings
        checks, worst_s = rounds // settings.period, worst_check_s(settings, binary=binary)
        if worst_s > _LONGEST_PLAIN_CHECK_S and (live or checks):
            return math.inf
        spare_s = settings.timing.round_s / 2 if live else 0.0  # a paced run has time to spare
        check_s = plain_check_s(settings, binary=binary)
        view_s = check_s if live else 0.0  # measuring the nearness once takes about as long
        return (checks * check_s if worst_s > spare_s else 0.0) + view_s

    def _compile_if_it_saves(self, saved_s: float, *, may_wait: bool) -> None:
        state = self._state
        if _calls_user_code(state):
            saved_s -= LINK_S
        elif len(state.machines) <= _MOST_MACHINES_VIEWED_PLAIN:
            saved_s -= LOAD_S
        if saved_s <= 0 or self._is_settled or not can_compile():
            return
        step = None
        if may_wait and saved_s > CHECKS.compile_s:
            step = CHECKS.compiled_for(state, 0, 0, 0, announce=_announce_compiling)
        elif CHECKS.is_at_hand():
            step = CHECKS.loaded_for(state, 0, 0, 0)
        if step:
            self._is_settled = True
            try:
                link_user_code(state)
                self._step = step
            except InputError as error:  # whether a run works must not depend on the cache
                _LOG.info("The exclusion rules run as plain Python, which is slower. %s", error)

    def check(self, round: int) -> list[Event]:
        state, period = self._state, self._settings.period
        if round % period:
            return []
        self._history.add(round - period + 1, round, self._evidence)
        judged = ~(self._roster.excluded | self._roster.suspect)
        try:
            self._step(state, FIND, round, 0)
        except Exception:
            if self._step is take_step:
                raise
            # A user's compiled code gave up. Plain Python gives its answer, or names its error.
            state.machines["rule"][judged] = NO_RULE
            _try_rules(state)
        for machine, event in self._recorded.get(round, {}).items():
            if judged[machine] and state.machines[machine]["rule"] == NO_RULE:
                state.machines[machine]["rule"] = rule_names(self._settings).index(event.rule)
        convicted = flagged(judged & (state.machines["rule"] != NO_RULE))
        self._reasons.update({machine: self._explain(round, machine) for machine in convicted})
        suspects = flagged(self._roster.suspect)
        self._step(state, APPLY, round, len(convicted) + self._has_changed)
        self._has_changed = False
        replaced = [machine for machine in suspects if self._roster.excluded[machine]]
        events = [self._verdict(round, m, *self._reasons[m]) for m in convicted + replaced]
        switched = flagged(judged & (state.machines["replaced"] != NOTHING))
        events += (self._switch(round, machine) for machine in switched)
        cleared = flagged(judged & (state.machines["cleared"] != NOTHING))
        events += (self._second_chance(round, machine) for machine in cleared)
        if not (convicted or self._told_undecided) and np.count_nonzero(state.raised):
            events += self._undecided(round)
        return events

    def start_period(self) -> None:
        self._step(self._state, START_PERIOD, 0, 0)

    @property
    def forced_until(self) -> int:
        return int(self._state.trial[0]["forced_until"])

    @property
    def challenger(self) -> int:
        return int(self._state.trial[0]["challenger"])

    def end_trial(self) -> None:
        end_trial(self._state)

    def doubts(self, round: int) -> Doubts:
        return find_doubts(self._state, round)

    def explain_dispute(self, round: int, machine: int, seats: Sequence[int]) -> str:
        return Verdict(self._settings, self._state, self._history, round, machine).against(seats)[0]

    def quorum(self) -> tuple[list[int], int]:
        if not self._state.terms.drift:
            return [], 0
        seat_peers(self._state)
        peers = self._state.peers[self._state.peers != NOBODY]
        return peers.tolist(), int(peers_needed(self._state, len(peers) - 1))

    def readmit(self, machine: int, after_round: int) -> None:
        readmit(self._state, machine, after_round)
        self._history.forget(machine)

    def probation(self, machine: int) -> int:
        return int(self._state.machines[machine]["probation"])

    def save(self) -> Saved:
        seat_peers(self._state)  # so that the saved state is the same whether or not it was shown
        return {
            "state": learnt(self._state),
            "history": self._history.save(),
            "reasons": [[machine, *reason] for machine, reason in sorted(self._reasons.items())],
            "told_undecided": self._told_undecided,
            "has_changed": self._has_changed,
        }

    def restore(self, saved: Saved) -> None:
        restore_arrays(learnt(self._state), saved["state"])
        self._history.restore(saved["history"])
        self._reasons = {machine: tuple(reason) for machine, *reason in saved["reasons"]}
        self._told_undecided, self._has_changed = saved["told_undecided"], saved["has_changed"]

    def inherit(self, before: Self, kept: Kept) -> None:
        changes.inherit(self._state, before._state, kept)
        self._history.inherit(before._history, kept, len(self._settings.machines))
        numbers = dict(zip(*kept, strict=True))
        self._reasons = {numbers[m]: why for m, why in before._reasons.items() if m in numbers}
        self._told_undecided, self._has_changed = before._told_undecided, True

    def _verdicts_of_user_code(self) -> dict[int, dict[int, Convicted]]:
        """The recorded verdicts that rest on a user's rule or index, by round and machine.

        Reading a record never runs users' code, so these are taken as they were recorded.
        """
        settings, found = self._settings, defaultdict[int, dict[int, Convicted]](dict)
        numbers = {id: machine for machine, id in enumerate(settings.machines)}
        for event in settings.recorded or ():
            if event.machine in numbers:
                machine, rule = numbers[event.machine], event.rule
                by_index = (
                    rule == "wasteful" and self._state.machines[machine]["policy"] == UNJUDGED
                )
                if by_index or rule in settings.exclusion.extra_rules:
                    found[event.round][machine] = event
        return found

    def _nearness(self) -> list[float] | None:
        if not self._state.terms.built_in:
            return None
        self._step(self._state, MEASURE, 0, 0)
        return list(self._state.nearness.tolist())

    def _explain(self, round: int, machine: int) -> tuple[str, str, dict[str, Any]]:
        number = self._state.machines[machine]["rule"]
        name, event = rule_names(self._settings)[number], self._recorded.get(round, {}).get(machine)
        if event and event.rule == name:
            return name, event.text, event.evidence
        verdict = Verdict(self._settings, self.state, self._history, round, machine)
        if name in RULES:
            reason, figures = RULES[name].explain(verdict)
        else:
            module = self._users[number - _RULE_COUNT].module
            reason, figures = _explain_as_user(module, verdict)
        if (reward := self._evidence.repeated_reward(machine)) is not None:
            verb = "may be" if reward in (0, 1) else "is"  # a sound 0/1 arm can repeat too
            scale = self._settings.scale
            what = (
                f"readings were all {scale.level(reward)}"
                if scale
                else f"rewards were all {reward:.4g}"
            )
            reason += f"; its last {REPEATS_TO_TELL} {what}"
            reason += f", so it {verb} frozen or stuck"
            figures["frozen_at"] = reward
        return name, reason, figures

    def _switch(self, round: int, machine: int) -> Event:
        own, arms = self._state.machines[machine], self._settings.arms
        old, new = int(own["replaced"]), int(own["incumbent"])
        if own["won_at"] == round:
            text = f"arm {arms[new]} has beaten arm {arms[old]} in a trial, and takes its place"
        else:
            text = (
                f"it has earned less since arm {arms[old]} won a trial, so arm {arms[new]} is back"
            )
        return Switched(round, self._settings.machines[machine], text, old, new)

    def _second_chance(self, round: int, machine: int) -> Event:
        command = int(self._state.machines[machine]["cleared"])
        if whole := command == EVERYTHING:
            text = "it earns less than its peers with another command, so it tries every arm afresh"
        else:
            arm = self._settings.arms[command]
            text = f"its peers do better with command {arm}, so it tries that afresh"
        id = self._settings.machines[machine]
        return SecondChance(round, id, text, None if whole else command)

    def _undecided(self, round: int) -> Iterator[Event]:
        """Say once that two machines disagree, if too few others answer to settle it."""
        state, roster, ids = self._state, self._roster, self._settings.machines
        judged = ~(roster.excluded | roster.suspect)
        answering = judged & ~roster.unreachable
        seated = state.peers[state.peers != NOBODY]
        voters = answering[seated].sum()
        enough = voters > state.quorum[0]["outvoted"] or 2 < voters == len(seated)
        if enough or not (state.terms.same_arms and state.terms.built_in):
            return
        for machine, seat in np.argwhere(state.raised & answering[:, None]).tolist():
            peer = state.peers[seat]
            disagree = is_raised(state, machine, seat, BELOW) and answering[peer]
            if disagree and below(state, machine, seat) >= state.bets.threshold:
                self._told_undecided = True
                how = "earns less than {} with the same commands"
                if self._settings.scale:
                    how = "reads lower than {}"
                text = (
                    f"{ids[machine]} {how.format(ids[peer])}, and too few other machines answer "
                    "to tell which of the two is wrong."
                )
                yield Undecided(round, None, text, [ids[machine], ids[peer]])
                return
