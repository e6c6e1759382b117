"""Add `by` to each reading, clamped to [0, 1].

With `over`, it adds by·min(t / over, 1) in the noise's t-th round.
"""

from typing import Annotated

from pydantic import Field, Strict

from banditfleet_core.arrays import Floats
from banditfleet_core.registry import Setting
from banditfleet_machines.noise_types import Count, NoiseParams, Pull
from banditfleet_machines.rewards import clamped

Shift = Annotated[float, Strict(), Field(ge=-1, le=1)]

NEEDS_ROUND = True
SETTINGS = {
    "by": Setting(Shift, 0.15, "what it adds to each reading."),
    "over": Setting(Count, 150, "the rounds in which it grows from 0.", required=False),
}


def harmless(noise: NoiseParams) -> bool:
    return not noise.by


def prepare(noise: NoiseParams, table: Floats, rounds: int) -> None:
    noise.needs_round = noise.over > 0


def reported(noise: NoiseParams, pull: Pull, reading: float) -> float:
    grown = min((pull.round - noise.first + 1) / noise.over, 1.0) if noise.over else 1.0
    return clamped(reading + grown * noise.by)
