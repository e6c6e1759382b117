"""A covert scenario's keys, and the plan that they make."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from banditfleet.scenario.documents import Document
from banditfleet.scenario.errors import ScenarioError
from banditfleet.scenario.keys import WHOLE, Round, TaskKeys
from banditfleet.scenario.plans import Plan
from banditfleet_agent.covert.state import Mode, check_instance, check_mode
from banditfleet_agent.settings import Timing
from banditfleet_machines.covert import GaussianPlayer
from banditfleet_machines.machine import Player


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
        return True  # from the warden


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
    def tied(self) -> bool:
        return self.arms.count(max(self.arms)) > 1


KEYS = CovertKeys


def make_plan(
    keys: CovertKeys, written: Document, seed: int, folder: Path, earlier: Plan | None
) -> CovertPlan:
    try:
        check_instance(keys.arms, keys.warden, keys.eta)
        check_mode(keys.mode, keys.warden)
    except ValueError as error:
        raise ScenarioError(*str(error).split(": ", 1)) from None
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
