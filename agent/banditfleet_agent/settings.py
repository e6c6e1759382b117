"""All that the agent is told. It never learns the arms' means or which machines are faulty."""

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
    """A scenario's `[exclusion]` table, with its defaults resolved."""

    rules: Literal["calibrated", "paper", "none"]
    delta: float
    check_every: int
    honest: int  # at least this many machines are assumed to be honest
    same_arms: bool
    tolerance: float
    allow_drift: bool
    c1: float  # (2 + √λ)², which Algorithm 2 needs for its threshold ζ
    # For Algorithm 2: the factors in η and ζ, and the lines to use. The defaults are the paper's.
    eta_factor: float = 4.0
    zeta_factor: float = 4.0
    lines: Sequence[int] = (12, 13, 15, 18)
    extra_rules: Sequence[str] = ()  # the names of users' own rule files
    readmit_after: int | None = None  # in rounds
    trials: bool = False

    @property
    def compares(self) -> bool:
        """Whether machines are compared at each check, for the calibrated rules or a user's own."""
        return self.rules == "calibrated" or bool(self.extra_rules)


@dataclass(frozen=True)
class Timing:
    """When things happen. None of it changes a summary unless a deadline is missed."""

    deadline_s: float = 10.0
    read_s: float = 1.0  # added to a device's deadline for each pull that it is asked for
    round_s: float = 0.0  # the length of a round, or 0 to run as fast as the machines answer
    start_timeout_s: float = 60.0


@dataclass(frozen=True)
class Scale:
    """The readings that the rewards 0 and 1 stand for, and their unit. It decides nothing."""

    low: float
    high: float
    unit: str = ""

    def reading(self, reward: float) -> float:
        return self.low + reward * (self.high - self.low)

    def level(self, reward: float) -> str:
        """A mean reward as a reading, down to a five-hundredth of the range or less: "21.3 °C"."""
        decimals = max(math.ceil(math.log10(500 / (self.high - self.low))), 0)
        return f"{self.reading(reward):z,.{decimals}f} {self.unit}".rstrip()

    def difference(self, rewards: float) -> str:
        """The size of a gap between two rewards, to at least two digits: "3.1 °C"."""
        size = round(abs(rewards), 9) * (self.high - self.low)
        decimals = max(1 - int(f"{size:.1e}".partition("e")[2]), 0)
        return f"{size:,.{decimals}f} {self.unit}".rstrip()


@dataclass(frozen=True)
class MachinePolicy:
    """A machine's policy. Machines with the same policy and settings share one instance."""

    in_hello: Policy  # as the hello describes it to the machine
    own: UserPolicy | None = None  # set if it is a user's own code


class PanelDraw(NamedTuple):
    """The fleet from which the panel, a large fleet's fixed set of peers, was last drawn."""

    number: int  # 0 for the run's first draw, and 1, 2, … for those after changes of the fleet
    machines: tuple[str, ...]
    honest: int


@dataclass(frozen=True)
class AgentSettings:
    seed: int
    rounds: int
    h: int  # the number of machines selected in each round
    machines: tuple[str, ...]  # the ids of all machines, emulated or not
    devices: frozenset[str]  # the ids of those that are not emulated
    arms: tuple[str, ...]
    policy: Policy
    exclusion: Exclusion
    batch: int  # the most rounds in one request; a batch also ends at each check
    timing: Timing
    policies: Mapping[str, MachinePolicy] = field(default_factory=dict)  # by id; overrides `policy`
    readmissions: Sequence[tuple[int, str]] = ()  # scheduled ones: the round, and the machine's id
    runs_user_code: bool = False  # whether any emulated machine runs a user's own code
    # Whether the emulated machines publish their readings. They then stand for sensors with clocks
    # of their own: none waits for one that is down, and none sits out once it is back.
    telemetry: bool = False
    scale: Scale | None = None  # for sentences in the user's terms
    # The last round that was played by a release without trials. Those rounds must be replayed as
    # they were: with no forced pulls, and with frozen peers able to convict.
    trials_after: int = 0
    # These two are set only if the run has been resumed with changes.
    most_machines: int = 0  # the size of its largest fleet so far
    changed_draw: PanelDraw | None = None
    modules: UserModules = field(default_factory=UserModules, compare=False)  # for users' rules
    # A record's verdicts, if the record is only being read. Reading must not run users' code, so
    # the verdicts that depend on that code are taken from here.
    recorded: Sequence[Convicted] | None = None

    def policy_of(self, machine: str) -> Policy:
        return self.policies[machine].in_hello if machine in self.policies else self.policy

    def judges_like(self, other: "AgentSettings") -> bool:
        """Whether the pulls made under `other` since its last check can be judged under these."""
        ours, theirs = ((s.machines, s.h, s.rounds, s.exclusion.trials) for s in (self, other))
        return ours == theirs

    @property
    def draw(self) -> PanelDraw:
        return self.changed_draw or PanelDraw(0, self.machines, self.exclusion.honest)

    @property
    def judges_by_user_code(self) -> bool:
        """Whether a verdict can depend on a user's own rule, or on their policy's index."""
        indexed = any(each.own and each.own.has_index for each in self.policies.values())
        return bool(self.exclusion.extra_rules) or (
            indexed and self.exclusion.rules == "calibrated"
        )

    @property
    def period(self) -> int:
        """For how many rounds pulls are collected before the rules compare them.

        It is usually `check_every`. But to pair two machines' pulls, the calibrated rules need
        about four of each, so in a large fleet they wait for several checks.
        """
        check_every = self.exclusion.check_every
        if not self.exclusion.compares:
            return check_every
        return check_every * math.ceil(4 * len(self.machines) / (self.h * check_every))
