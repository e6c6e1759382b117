"""What each noise model does to one pull: the paper's arm (command + W) mod K."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from banditfleet_core.arrays import Floats
from banditfleet_core.messages import NO_ARM
from banditfleet_core.streams import uniform
from banditfleet_machines.noise import Noise

(
    HONEST,
    DEFECTIVE,
    WORST_ARM,
    SHIFT,
    SUPPRESS_BEST,
    MIMIC,
    DEMOTE_LEADER,
    STUCK_REWARD,
    STUCK_COMMAND,
    CUSTOM,
) = range(10)

_MODELS = {
    "honest": HONEST,
    "defective": DEFECTIVE,
    "worst-arm": WORST_ARM,
    "shift": SHIFT,
    "suppress-best": SUPPRESS_BEST,
    "mimic": MIMIC,
    "poison": SUPPRESS_BEST,  # with a budget of `commands`
    "stealth": DEFECTIVE,  # at rate n^(β−1)
    "demote-leader": DEMOTE_LEADER,
    "stuck-reward": STUCK_REWARD,
    "stuck-command": STUCK_COMMAND,
}

UNLIMITED = 2**62


class Fault(NamedTuple):
    """A `Noise` in numbers alone, as the compiled simulator needs it."""

    model: int
    rate: float
    budget: int
    value: float
    arm: int


def resolve(noise: Noise, arms: int, rounds: int) -> tuple[Fault, Floats]:
    """The fault, and the law of its W: entry w is the chance that 1 ≤ W ≤ w."""
    model = CUSTOM if noise.is_custom else _MODELS[noise.attack or noise.kind]
    rate = (noise.rate or 0.0) if noise.beta is None else math.pow(rounds, noise.beta - 1.0)
    law = np.linspace(0.0, rate, arms)
    if noise.pmf is not None:
        law = np.cumsum([0.0, *noise.pmf[1:]]) / math.fsum(noise.pmf)
    if model == DEFECTIVE:
        rate = float(law[-1])
    budget = min(limit for limit in (noise.budget, noise.commands, UNLIMITED) if limit is not None)
    return Fault(model, rate, budget, noise.value or 0.0, noise.arm or 0), law


def timeline(noises: Sequence[tuple[int, Noise]]) -> list[tuple[int, Noise]]:
    """A machine's noises as (first round, noise) in order, with the honest waits spelled out."""
    stretches = [(1, Noise())]
    for at, noise in noises:
        while stretches and stretches[-1][0] > at:
            stretches.pop()
        if noise.after > at:
            stretches.append((at + 1, Noise()))
        stretches.append((max(at, noise.after) + 1, noise))
    return stretches


def pulled_arm(
    fault: Fault,
    law: Floats,
    command: int,
    best: int,
    worst: int,
    counts: Sequence[int],
    sums: Sequence[float],
    key: int,
    pull: int,
) -> int:
    """The arm really pulled, while the fault's budget lasts.

    `best` and `worst` are the machine's true best and worst arms, `counts` and `sums` its own
    history, `key` its noise stream and `pull` the number of pulls that it has made.
    """
    model = fault.model
    if model == DEFECTIVE and strikes(fault.rate, key, pull):
        return _slip(law, command, uniform(key, pull))
    if model == WORST_ARM:
        return worst
    if model == SHIFT:
        return (command + 1) % len(counts)
    if model == SUPPRESS_BEST and command == best:
        return worst
    if model == MIMIC and strikes(fault.rate, key, pull):
        return best
    if model == DEMOTE_LEADER and _leads(command, counts, sums):
        return worst
    if model == STUCK_REWARD:
        return NO_ARM
    return command


def strikes(rate: float, key: int, pull: int) -> bool:
    """Whether a fault that acts at random acts on this pull."""
    return uniform(key, pull) < rate


def _slip(law: Floats, command: int, draw: float) -> int:
    shift = 1
    while draw >= law[shift]:
        shift += 1
    return (command + shift) % len(law)


def _leads(command: int, counts: Sequence[int], sums: Sequence[float]) -> bool:
    if counts[command] == 0:
        return False
    mean = sums[command] / counts[command]
    for other in range(len(counts)):
        if counts[other] > 0 and sums[other] / counts[other] > mean:
            return False
    return True
