"""All that the agent is told. It never learns the means or who is faulty."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from banditfleet_agent.events import Convicted
from banditfleet_core.protocol.messages import Policy
from banditfleet_core.usercode.loading import UserModules
from banditfleet_core.usercode.policies import UserPolicy


@dataclass(frozen=True)
class Exclusion:
    rules: Literal["calibrated", "paper", "none"]
    delta: float
    check_every: int
    honest: int  # the least number of honest machines
    same_arms: bool
    tolerance: float
    allow_drift: bool
    c1: float  # (2 + √λ)², which Algorithm 2 needs for its threshold ζ
    # Algorithm 2 as printed: the factors in η and ζ, and the lines that exclude.
    eta_factor: float = 4.0
    zeta_factor: float = 4.0
    lines: Sequence[int] = (12, 13, 15, 18)
    extra_rules: Sequence[str] = ()  # users' files
    readmit_after: int | None = None  # rounds


@dataclass(frozen=True)
class Timing:
    """When things happen. None of it changes a summary unless a deadline is missed."""

    deadline_s: float = 10.0
    read_s: float = 1.0  # added to a device's deadline for each pull that it is asked for
    round_s: float = 0.0
    start_timeout_s: float = 60.0


@dataclass(frozen=True)
class MachinePolicy:
    """Machines that run the same policy with the same settings share one of these."""

    told: Policy  # what the hello says
    own: UserPolicy | None = None


class Draw(NamedTuple):
    """The fleet from which the panel was drawn."""

    number: int  # 0 for the run's first fleet, and then 1, 2, …
    machines: tuple[str, ...]
    honest: int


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
    policies: Mapping[str, MachinePolicy] = field(default_factory=dict)  # in place of `policy`
    readmissions: Sequence[tuple[int, str]] = ()  # scheduled: after which round, and whom
    runs_user_code: bool = False  # some emulated machine runs a class or a file of the user's
    most_machines: int = 0  # in an earlier fleet of this run, if it was changed
    changed_draw: Draw | None = None
    modules: UserModules = field(default_factory=UserModules, compare=False)  # for users' rules
    # Given when a record is only read. No user's code runs then: its verdicts are taken from these.
    recorded: Sequence[Convicted] | None = None

    def policy_of(self, machine: str) -> Policy:
        return self.policies[machine].told if machine in self.policies else self.policy

    def judges_like(self, other: "AgentSettings") -> bool:
        """Whether a change from the other settings to these is one of timing alone."""
        return (self.machines, self.h, self.rounds) == (other.machines, other.h, other.rounds)

    @property
    def draw(self) -> Draw:
        return self.changed_draw or Draw(0, self.machines, self.exclusion.honest)

    @property
    def judges_by_user_code(self) -> bool:
        indexed = any(each.own and each.own.has_index for each in self.policies.values())
        return self.exclusion.rules == "calibrated" and (
            indexed or bool(self.exclusion.extra_rules)
        )

    @property
    def period(self) -> int:
        """The rounds from one weighing of the evidence to the next.

        Pairing needs about four pulls of each machine, so it may wait for several checks.
        """
        check_every = self.exclusion.check_every
        if self.exclusion.rules != "calibrated":
            return check_every
        return check_every * math.ceil(4 * len(self.machines) / (self.h * check_every))
