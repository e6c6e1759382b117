"""All that the agent is told. It never learns the means or who is faulty."""

from dataclasses import dataclass
from typing import Literal

from banditfleet_core.messages import Policy


@dataclass(frozen=True)
class Exclusion:
    rules: Literal["calibrated", "paper", "none"]
    delta: float
    check_every: int
    tolerance: float
    allow_drift: bool
    c1: float  # (2 + √λ)², which Algorithm 2 needs for its threshold ζ


@dataclass(frozen=True)
class Timing:
    """When things happen. None of it changes a summary unless a deadline is missed."""

    deadline_s: float = 10.0
    read_s: float = 1.0  # added to a device's deadline for each pull that it is asked for
    round_s: float = 0.0
    start_timeout_s: float = 60.0


@dataclass(frozen=True)
class AgentSettings:
    seed: int
    rounds: int
    h: int
    machines: tuple[str, ...]
    devices: frozenset[str]
    arms: tuple[str, ...]
    policy: Policy
    exclusion: Exclusion
    batch: int  # the most rounds in one request; a batch also ends at each check
    timing: Timing
