"""What a noise model's file works with: the types of its settings, and its arguments."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field, Strict

from banditfleet_core.arrays import Floats, Ints
from banditfleet_core.protocol import MAX_ROUNDS


def _whole(number: object) -> object:
    """A float with a whole value, as an integer. TOML reads 2e4 as a float."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


Fraction = Annotated[float, Strict(), Field(ge=0, le=1)]
Count = Annotated[int, Strict(), Field(ge=0, le=MAX_ROUNDS), BeforeValidator(_whole)]

UNLIMITED = 2**62


class NoiseParams(SimpleNamespace):
    """A `Noise` as its model sees it. Each setting is an attribute too, and 0 if it is left out.

    In compiled code this is a NumPy record, with those attributes that are numbers.
    """

    model: int  # its place in `MODELS`
    budget: int  # the most pulls that it may change
    first: int  # the round from which it holds
    needs_round: bool
    needs_last: bool


class Pull(NamedTuple):
    """One pull, before the noise acts on it."""

    command: int
    best: int  # the machine's true best arm,
    worst: int  # and its worst
    counts: Sequence[int] | Ints  # the machine's record, by command
    sums: Sequence[float] | Floats
    key: int  # of its noise stream. The pull's own draw is `uniform(key, number)`.
    number: int  # of pulls before this one
    table: Floats  # a number for each arm, as the model's `prepare` left it
    round: int  # from 1. A built-in model gets it only if it sets `NEEDS_ROUND`.
    last: float  # the last reward reported, or NaN. A built-in model must set `NEEDS_LAST`.


def check_arm(noise: NoiseParams, arms: int) -> None:
    """The `check` of a model that has the setting `arm`."""
    if noise.arm >= arms:
        raise ValueError(f"there is no arm {noise.arm}; the arms are numbered 0 to {arms - 1}")
