"""All that the covert agent is told, and which instances it accepts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

Mode = Literal["budgeted", "paper", "open"]
MODES: tuple[Mode, ...] = get_args(Mode)

MAX_COVERT_ARMS = 100  # a pull and a plan each cost K²
MAX_MEAN = 1e6  # in standard deviations; a reward keeps ten digits of its noise
MAX_WARDEN_MEAN = 10.0  # χ² grows as exp(m²), and past this no run ends in 10¹⁸ steps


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


def check_instance(arms: Sequence[float], warden: Sequence[float], eta: float) -> None:
    """Raise `ValueError`, with the key and the cause, unless these make a covert task."""
    if not 2 <= len(arms) <= MAX_COVERT_ARMS:
        raise ValueError(
            f"arms: needs at least two arms and at most {MAX_COVERT_ARMS}, but has {len(arms)}"
        )
    if len(warden) != len(arms):
        raise ValueError(
            f"warden: has {len(warden)} means but arms has {len(arms)}; "
            "give the two lists the same length"
        )
    _check_means("arms", arms, MAX_MEAN)
    _check_means("warden", warden, MAX_WARDEN_MEAN)
    if not 0 < eta < math.inf:
        raise ValueError(f"eta: must be a finite number above 0, not {eta}")


def check_mode(mode: Mode, warden: Sequence[float]) -> None:
    """Raise `ValueError` if `mode` cannot run against this warden."""
    if mode == "paper" and 0 in warden:
        raise ValueError(
            f'warden: the mean of arm {warden.index(0)} is 0, which mode = "paper" rules out '
            '(Theorem 2); use mode = "budgeted"'
        )


def _check_means(key: str, means: Sequence[float], limit: float) -> None:
    for arm, mean in enumerate(means):
        if not abs(mean) <= limit:
            raise ValueError(
                f"{key}: the mean of arm {arm} must be a number from {-limit:,.0f} "
                f"to {limit:,.0f}, not {mean}"
            )
