"""A bad link, made on purpose."""

import random
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

_Delay = Annotated[float, Field(ge=0, le=60_000)]


class Impairment(BaseModel):
    """What happens to each message on a machine's link, in both directions."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    loss: float = Field(0.0, ge=0, lt=1, description="The chance that a message is lost.")
    duplicate: float = Field(0.0, ge=0, le=1, description="The chance that it arrives twice.")
    delay_ms: tuple[_Delay, _Delay] = Field(
        (0.0, 0.0), description="The least and the most that it is delayed."
    )

    @model_validator(mode="after")
    def _check_delays(self) -> Self:
        if self.delay_ms[0] > self.delay_ms[1]:
            raise ValueError("delay_ms is [least, most]; swap the two")
        return self

    def delays_s(self, chance: random.Random) -> list[float]:
        """One delay for each copy of a message that arrives."""
        if chance.random() < self.loss:
            return []
        copies = 2 if chance.random() < self.duplicate else 1
        return [chance.uniform(*self.delay_ms) / 1000 for _ in range(copies)]
