"""What a fleet's run comes to. One scenario and seed give one summary, wherever they run."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from banditfleet_agent.roster import Status

Outcome = Literal["completed", "all-excluded", "interrupted", "failed"]


class MachineSummary(BaseModel):
    model_config = ConfigDict(frozen=True)

    status: Status
    excluded_at: int | None  # the last round whose evidence was used
    rule: str | None  # the rule that convicted an excluded machine or a suspect
    pulls: int
    reward: float
    commands: list[int]  # how often it commanded each arm


class Summary(BaseModel):
    model_config = ConfigDict(frozen=True)

    outcome: Outcome
    seed: int
    rounds: int  # those played
    pulls: int
    missed: int
    reward: float
    regret: float | None  # None where there is no ground truth
    best_arm: str | None  # None before the first pull
    machines: dict[str, MachineSummary]
    resumed_at: list[int]

    @property
    def excluded(self) -> list[str]:
        """The excluded machines, in the scenario's order."""
        return [id for id, machine in self.machines.items() if machine.status == "excluded"]
