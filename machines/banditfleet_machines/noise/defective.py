"""The paper's defective machine: it pulls (command + W) mod K, with W drawn afresh for each pull.

W has the law `pmf`, or else is 0 with chance 1 − `rate` and otherwise uniform on 1 … K−1.
"""

import math
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field

from banditfleet_core.arrays import Floats
from banditfleet_core.protocol import MAX_ARMS
from banditfleet_core.registry import Setting
from banditfleet_core.streams import uniform
from banditfleet_machines.noise_types import Fraction, NoiseParams, Pull


def _adds_up(pmf: tuple[float, ...]) -> tuple[float, ...]:
    if not math.isclose(math.fsum(pmf), 1.0, abs_tol=1e-6):
        raise ValueError(f"pmf adds up to {math.fsum(pmf):.7g}; make it add up to 1")
    return pmf


Pmf = Annotated[tuple[Fraction, ...], Field(max_length=MAX_ARMS), AfterValidator(_adds_up)]

SETTINGS = {
    "rate": Setting(Fraction, 0.3, "the chance of another arm."),
    "pmf": Setting(Pmf, None, "the chances that W is 0, 1, ... K−1.", False, replaces="rate"),
}


def check(noise: NoiseParams, arms: int) -> None:
    if noise.pmf and len(noise.pmf) != arms:
        raise ValueError(f"pmf has {len(noise.pmf)} chances; give one for each of {arms} arms")


def harmless(noise: NoiseParams) -> bool:
    return not (noise.rate or any(noise.pmf[1:]))


def prepare(noise: NoiseParams, table: Floats, rounds: int) -> None:
    """Entry w of the table is the chance that 1 ≤ W ≤ w."""
    if noise.pmf:
        table[1:] = np.cumsum(noise.pmf[1:]) / math.fsum(noise.pmf)
    else:
        table[:] = np.linspace(0.0, noise.rate, len(table))
    noise.rate = float(table[-1])


def pulled_arm(noise: NoiseParams, pull: Pull) -> int:
    draw, shift = uniform(pull.key, pull.number), 1
    if draw >= noise.rate:
        return pull.command
    while draw >= pull.table[shift]:
        shift += 1
    return (pull.command + shift) % len(pull.table)


def leaves_alone(noise: NoiseParams, key: int, first: int, pulls: int) -> bool:
    slips = 0  # with no early return, the compiler can use vector instructions
    for pull in range(pulls):
        slips += uniform(key, first + pull) < noise.rate
    return slips == 0
