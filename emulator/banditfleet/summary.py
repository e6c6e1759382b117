"""What the summary of a run has, whatever its task."""

from abc import abstractmethod
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

Unfinished = Literal["interrupted", "failed"]
UNFINISHED = get_args(Unfinished)


class RunSummary(BaseModel):
    model_config = ConfigDict(frozen=True)

    outcome: str
    seed: int

    @property
    def finished(self) -> bool:
        """False for a run that can be resumed, or is still going on."""
        return self.outcome not in UNFINISHED

    @property
    @abstractmethod
    def succeeded(self) -> bool:
        """Whether the run ended as its task intends."""
