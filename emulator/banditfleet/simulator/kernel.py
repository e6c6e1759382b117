"""The loops that the simulator compiles. Every decision in them is a call to a service's own step.

The services pass messages of rounds and rewards. Here only their totals matter, so a batch is
played as a number of pulls for each machine, and ends wherever a noise or a mean changes.
"""

import math

from banditfleet.simulator.tables import CALIBRATED, PAPER, Court, Fleet, Setup, World
from banditfleet_agent.rules import algorithm2, spans, trial
from banditfleet_agent.rules.base import next_multiple
from banditfleet_agent.rules.charges import INNOCENT
from banditfleet_agent.selection import BLOCK, draw
from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.indices import index
from banditfleet_core.messages import NO_ARM
from banditfleet_core.streams import uniform
from banditfleet_machines.faults import DEFECTIVE, HONEST, STUCK_COMMAND, pulled_arm, strikes
from banditfleet_machines.rewards import bernoulli_reward, replayed_reward

_MARGIN = 1e-9  # far above the error of an index that is solved for


def play(
    setup: Setup, world: World, fleet: Fleet, court: Court, key: int, played: int, until: int
) -> int:
    """Go on from round `played` through round `until`, or until nobody is left. Return the last."""
    active = fleet.active[: _muster(fleet)]
    while played < until and len(active) > 0:
        if setup.rules == PAPER:
            due = algorithm2.next_judged_round(played, setup.warm_up, setup.check_every)
        else:
            due = next_multiple(played, setup.check_every)
        last = _advance(world, fleet, active, played + 1, min(due, until))
        _select(key, played + 1, last, len(active), setup.terms.h, fleet)
        for place in range(len(active)):
            _pull(setup, world, fleet, court.ledger, active[place], fleet.turns[place])
        played = last
        if played == due and _check(setup, fleet, court, active, played):
            active = fleet.active[: _muster(fleet)]
    return played


def _muster(fleet: Fleet) -> int:
    """List in `active` the machines that are not excluded, and return their number."""
    size = 0
    for machine in range(len(fleet.machines)):
        if not fleet.machines[machine]["excluded"]:
            fleet.active[size] = machine
            size += 1
    return size


def _advance(world: World, fleet: Fleet, active: Ints, first: int, last: int) -> int:
    """Bring each noise and phase up to round `first`. Return how far towards `last` they hold."""
    for machine in active:
        state = fleet.machines[machine]
        while world.stretches[state["stretch"]]["last"] < first:
            state["stretch"] += 1
            state["spent"] = 0
        while world.phases[state["phase"]]["last"] < first:
            state["phase"] += 1
            state["tally"] += 1
        last = min(last, world.stretches[state["stretch"]]["last"])
        last = min(last, world.phases[state["phase"]]["last"])
    return last


def _select(key: int, first: int, last: int, size: int, h: int, fleet: Fleet) -> None:
    """Count in `turns` the rounds that select each of the active machines."""
    for place in range(size):
        fleet.turns[place] = 0
    for start in range(first, last + 1, BLOCK):
        draw(key, start, min(BLOCK, last + 1 - start), h, fleet.masks[:size], fleet.picks)
        for place in range(size):
            mask, selections = fleet.masks[place], 0
            while mask:  # LLVM turns this into one instruction
                mask &= mask - 1
                selections += 1
            fleet.turns[place] += selections


def _pull(
    setup: Setup, world: World, fleet: Fleet, ledger: spans.Ledger, machine: int, turns: int
) -> None:
    """`EmulatedBandit.play` for so many turns."""
    state = fleet.machines[machine]
    counts, sums, indices = ledger.counts[machine], ledger.sums[machine], fleet.indices[machine]
    fault, law = world.stretches[state["stretch"]], world.laws[state["stretch"]]
    phase, means = world.phases[state["phase"]], world.means[state["phase"]]
    offsets, pulled = world.offsets[state["phase"]], fleet.pulled[state["tally"]]
    best, worst, replayed = phase["best"], phase["worst"], phase["replayed"]
    noise_key, reward_key, spent = state["noise_key"], state["reward_key"], state["spent"]
    first, end = state["pulls"], state["pulls"] + turns
    while first < end:
        if fault.model == STUCK_COMMAND:
            command, streak = fault.arm, end - first
        else:
            command, streak = _streak(setup.terms, indices, counts, sums, end - first)
        total, count = sums[command], counts[command]
        pulled[command] += streak
        obeys = fault.model == HONEST or spent >= fault.budget
        if fault.model == DEFECTIVE and not obeys:
            obeys = _strikes_among(fault.rate, noise_key, first, streak) == 0
        if obeys and not replayed and total == int(total):
            total += _wins(means[command], reward_key, first, streak)
            count += streak
        else:
            for pull in range(first, first + streak):
                sums[command], counts[command] = total, count
                arm = pulled_arm(fault, law, command, best, worst, counts, sums, noise_key, pull)
                if arm != command:
                    arm = arm if spent < fault.budget else command
                    spent += 1
                    pulled[command] -= 1
                    pulled[arm] += 1
                if arm == NO_ARM:
                    total += fault.value
                elif replayed:
                    total += replayed_reward(world.values, offsets, arm, uniform(reward_key, pull))
                else:
                    total += bernoulli_reward(means[arm], uniform(reward_key, pull))
                count += 1
        sums[command], counts[command] = total, count
        indices[command] = index(setup.terms.policy, setup.terms.exploration, total, count)
        first += streak
    state["pulls"], state["spent"] = end, spent


def _strikes_among(rate: float, key: int, first: int, pulls: int) -> int:
    struck = 0
    for pull in range(pulls):
        struck += strikes(rate, key, first + pull)
    return struck


def _wins(mean: float, key: int, first: int, pulls: int) -> int:
    """The rewards of one Bernoulli arm. Whole numbers add up in any order, so this vectorizes."""
    wins = 0
    for pull in range(pulls):
        wins += int(bernoulli_reward(mean, uniform(key, first + pull)))
    return wins


def _streak(
    terms: trial.Terms, indices: Floats, counts: Ints, sums: Floats, most: int
) -> tuple[int, int]:
    """The next command, and a number of pulls for which it stays so even if they all earn 0."""
    command, rival = 0, -math.inf
    for other in range(1, len(indices)):
        rival = max(rival, min(indices[other], indices[command]))
        if indices[other] > indices[command]:
            command = other
    count = counts[command]
    if count == 0:
        return command, 1
    # A pull lowers an index by about 1/T at most. That is a guess, which the index then confirms.
    streak = int(min(0.9 * (indices[command] - rival) * count + 1.0, most))
    if streak > 1:
        lowest = index(terms.policy, terms.exploration, sums[command], count + streak - 1)
        if lowest > rival + _MARGIN:
            return command, streak
    return command, 1


def _check(setup: Setup, fleet: Fleet, court: Court, active: Ints, round: int) -> bool:
    """`Rules.check`. True if it convicts anyone."""
    ledger, docket = court.ledger, court.docket
    convicted = 0
    if setup.rules == CALIBRATED:
        check = round // setup.check_every
        levels = court.levels
        convicted = trial.try_fleet(
            check, setup.terms, levels, ledger, court.panel, active, court.bench, docket
        )
        spans.take_snapshots(ledger, check, len(levels) - 1)
    elif setup.rules == PAPER:
        convicted = algorithm2.judge_round(
            round,
            setup.rounds,
            setup.c1,
            ledger.counts,
            ledger.sums,
            active,
            court.leaders,
            court.former_leaders,
            court.lines,
        )
    if convicted == 0:
        return False
    for machine in active:
        state, charge = fleet.machines[machine], docket[machine]
        if court.lines[machine] or (charge["rule"] != INNOCENT and not charge["immune"]):
            state["convicted_at"] = round
            state["excluded"] = charge["excluded"] or court.lines[machine] > 0
            charge["immune"] = True
    return True
