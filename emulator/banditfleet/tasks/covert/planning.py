"""A covert scenario's keys, and the plan that they make."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from banditfleet.scenario.documents import Document
from banditfleet.scenario.errors import ScenarioError
from banditfleet.scenario.keys import WHOLE, Round, TaskKeys
from banditfleet.scenario.plans import Plan
from banditfleet_agent.covert.strategy import Mode
from banditfleet_agent.settings import Timing
from banditfleet_machines.covert import GaussianPlayer
from banditfleet_machines.machine import Player

_MAX_ARMS = 100  # the time to compute a pull or a plan grows with the square of this
_MAX_MEAN = 1e6  # in standard deviations; up to here a float holds ten digits of a reward's noise
_MAX_WARDEN_MEAN = 10.0  # χ² grows as exp(m²), and above this no run would end in 10¹⁸ steps


class CovertKeys(TaskKeys):
    """Covert best-arm identification: find the best arm while a warden watches."""

    task: Literal["covert"] = Field(description='"fleet" or "covert".')
    arms: list[float] = Field(description="Each arm's mean reward.")
    warden: list[float] = Field(description="Each arm's mean in the warden's signal.")
    eta: float = Field(description="η: the divergence budget, in nats.")
    delta: float = Field(gt=0, lt=0.25, description="δ: the most chance of a wrong answer.")
    mode: Mode = Field("budgeted", description='"paper" is Algorithm 1; "open" hides nothing.')
    max_steps: Annotated[int, Field(ge=1, le=10**18), WHOLE] = Field(
        10**12, description="Where an undecided run ends."
    )
    max_pulls: Round = Field(10**6, description="It also ends after this many pulls.")

    @property
    def needs_secret_seed(self) -> bool:
        return True  # a warden who knew the seed would know which steps pull


@dataclass(frozen=True, eq=False, kw_only=True)
class CovertPlan(Plan):
    task_name = "covert"

    arms: tuple[float, ...]
    warden: tuple[float, ...]
    eta: float
    delta: float
    mode: Mode
    max_steps: int
    max_pulls: int

    @property
    def machine_ids(self) -> tuple[str, ...]:
        return ("sensor",)

    @property
    def arm_names(self) -> tuple[str, ...]:
        return tuple(map(str, range(len(self.arms))))

    def player(self, id: str) -> Callable[[], Player]:
        return partial(GaussianPlayer, self.arms)

    @property
    def best_arms_tie(self) -> bool:
        return self.arms.count(max(self.arms)) > 1


KEYS = CovertKeys


def check_instance(arms: Sequence[float], warden: Sequence[float], eta: float) -> None:
    """Raise `ScenarioError` unless these values make a valid covert task."""
    if not 2 <= len(arms) <= _MAX_ARMS:
        raise ScenarioError(
            "arms", f"needs at least two arms and at most {_MAX_ARMS}, but has {len(arms)}"
        )
    if len(warden) != len(arms):
        raise ScenarioError(
            "warden",
            f"has {len(warden)} means but arms has {len(arms)}; give the two lists the same length",
        )
    _check_means("arms", arms, _MAX_MEAN)
    _check_means("warden", warden, _MAX_WARDEN_MEAN)
    if not 0 < eta < math.inf:
        raise ScenarioError("eta", f"must be a finite number above 0, not {eta}")


def _check_means(key: str, means: Sequence[float], limit: float) -> None:
    for arm, mean in enumerate(means):
        if not abs(mean) <= limit:  # written this way round to refuse NaN too
            raise ScenarioError(
                key,
                f"the mean of arm {arm} must be a number from {-limit:,.0f} "
                f"to {limit:,.0f}, not {mean}",
            )


def can_run(mode: Mode, warden: Sequence[float]) -> bool:
    """Theorem 2, on which `paper` mode rests, assumes that no warden mean is 0."""
    return mode != "paper" or 0 not in warden


def make_plan(
    keys: CovertKeys, written: Document, seed: int, folder: Path, earlier: Plan | None
) -> CovertPlan:
    check_instance(keys.arms, keys.warden, keys.eta)
    if not can_run(keys.mode, keys.warden):
        raise ScenarioError(
            "warden",
            f'the mean of arm {keys.warden.index(0)} is 0, which mode = "paper" rules out '
            '(Theorem 2); use mode = "budgeted"',
        )
    start_timeout_s = keys.start_timeout_s or Timing.start_timeout_s
    resolved = keys.model_dump(exclude={"seed"}, exclude_none=True)
    return CovertPlan(
        seed=seed,
        fleet=keys.fleet,
        timing=Timing(
            deadline_s=keys.deadline_s, round_s=keys.round_s, start_timeout_s=start_timeout_s
        ),
        folder=folder.resolve(),
        written=written,
        resolved={**resolved, "start_timeout_s": start_timeout_s},
        arms=tuple(keys.arms),
        warden=tuple(keys.warden),
        eta=keys.eta,
        delta=keys.delta,
        mode=keys.mode,
        max_steps=keys.max_steps,
        max_pulls=keys.max_pulls,
    )
