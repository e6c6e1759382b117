"""Losing, repeating and delaying a machine's messages on purpose."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import from_json

from banditfleet_core.streams import derive, uniform

Direction = Literal["to-machine", "to-agent"]

_Delay = Annotated[float, Field(ge=0, le=60_000)]

_MAX_DELAYED = 1_000  # messages on their way over one wire
_MAX_REMEMBERED = 256  # messages whose copies are counted


class Impairment(BaseModel):
    """What happens to each message and each byte on a machine's link, in both directions."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    loss: float = Field(0.0, ge=0, lt=1, description="The share of messages that are lost.")
    burst: float | None = Field(
        None,
        ge=1,
        le=1_000,
        description="The mean number lost in a row. Left out: losses are independent.",
    )
    duplicate: float = Field(0.0, ge=0, le=1, description="The chance that one arrives twice.")
    delay_ms: tuple[_Delay, _Delay] = Field(
        (0.0, 0.0), description="The least and the most that it is delayed."
    )
    split: float = Field(
        0.0, ge=0, le=1, description="The chance that a packet comes in several TCP segments."
    )
    join: float = Field(
        0.0, ge=0, le=1, description="The chance that a packet waits to share a TCP segment."
    )
    bytes_per_s: float | None = Field(
        None, ge=10, le=1e9, description="The bandwidth, each way. Left out: no limit."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.delay_ms[0] > self.delay_ms[1]:
            raise ValueError("delay_ms is [least, most]; swap the two")
        if self.burst and not self.loss:
            raise ValueError("burst says how losses bunch up, and there are none; add loss")
        if self.burst and self.loss > (most := self.burst / (self.burst + 1)):
            raise ValueError(
                f"bursts of {self.burst:g} lose a share of {most:.3g} at most; "
                "raise burst or lower loss"
            )
        return self

    @property
    def acts_on_messages(self) -> bool:
        return bool(self.loss or self.duplicate or self.delay_ms[1])

    @property
    def can_silence(self) -> bool:
        """Whether it can explain a missed deadline. Splitting and joining segments cannot."""
        return self.acts_on_messages or self.bytes_per_s is not None

    def chance_of_loss(self, *, after_loss: bool) -> float:
        """Gilbert's two-state channel, whose bursts have geometric lengths."""
        if self.burst is None:
            return self.loss
        return 1 - 1 / self.burst if after_loss else self.loss / (1 - self.loss) / self.burst

    def chance_of_silence(self, copies: int) -> float:
        """The chance that a request is sent this many times and no reply gets through."""
        first, again = (self.chance_of_loss(after_loss=lost) for lost in (False, True))
        # The chance of no answer so far, by whether the last request and the last reply were lost.
        silent = {(False, False): 1.0}
        for _ in range(copies):
            before, silent = silent, defaultdict(float)
            for (request, reply), chance in before.items():
                lost = again if request else first
                silent[True, reply] += chance * lost
                silent[False, True] += chance * (1 - lost) * (again if reply else first)
        return sum(silent.values())


SOUND = Impairment()


class Wire:
    """One machine's messages on their way, whether the machine is emulated or a program.

    A message's fate is drawn from the seed, its type, its number, and how often it was sent before.
    So a seed loses the same copies whatever the timing. A message is repeated until it is answered,
    so a burst of losses falls on successive copies of one message.
    """

    def __init__(self, impairment: Impairment | None, seed: int = 0) -> None:
        self.impairment, self.seed = impairment, seed
        self.blocked: Direction | None = None
        # For each recent message: how many copies were sent, and whether the last was lost.
        self._copies: dict[int, tuple[int, bool]] = {}
        self._delayed = 0

    @property
    def degraded(self) -> bool:
        """Whether messages must go through `carry`."""
        return bool(self.blocked or (self.impairment and self.impairment.acts_on_messages))

    @property
    def shapes_bytes(self) -> bool:
        """Whether the connection's bytes must go through `segments.Segments`."""
        link = self.impairment
        return bool(link and (link.split or link.join or link.bytes_per_s))

    def carry(self, direction: Direction, payload: bytes, deliver: Callable[[], None]) -> None:
        """Call `deliver` for each copy that arrives, when it does."""

        def arrive() -> None:
            self._delayed -= 1
            if direction != self.blocked:
                deliver()

        for delay_s in self.delays_s(direction, payload):
            if self._delayed < _MAX_DELAYED:
                self._delayed += 1
                asyncio.get_running_loop().call_later(delay_s, arrive)

    def delays_s(self, direction: Direction, payload: bytes) -> list[float]:
        """One delay for each copy that arrives."""
        if direction == self.blocked:
            return []
        if (impairment := self.impairment) is None:
            return [0.0]
        key = derive(self.seed, "link", direction, _label(payload))
        copy, lost = self._copies.pop(key, (0, False))
        loss, duplicate, *delays = (uniform(key, 4 * copy + draw) for draw in range(4))
        lost = loss < impairment.chance_of_loss(after_loss=lost)
        self._copies[key] = copy + 1, lost
        if len(self._copies) > _MAX_REMEMBERED:
            del self._copies[next(iter(self._copies))]
        arrivals = 0 if lost else 2 if duplicate < impairment.duplicate else 1
        least, most = impairment.delay_ms
        return [(least + delay * (most - least)) / 1000 for delay in delays[:arrivals]]


def _label(payload: bytes) -> str:
    """A name for a message that is the same in every run, so without its run or session."""
    with suppress(ValueError):
        if isinstance(message := from_json(payload), dict):
            return f"{message.get('type')} {message.get('number')}"
    return ""
