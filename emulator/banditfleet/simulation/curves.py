"""Figures along a run, such as its regret so far."""

from typing import NamedTuple

from pydantic import BaseModel

_POINTS = 100


class Run(NamedTuple):
    summary: BaseModel
    curves: dict[str, list[float]]  # each has a value for each of `curve_rounds`


class CurveKind(NamedTuple):
    title: str
    is_share: bool = False


def curve_rounds(rounds: int) -> list[int]:
    """⌈n·(i/100)²⌉ for i from 1 to 100: closest early on, where most happens.

    A sweep's folder holds only the values, so this is part of its format.
    """
    return sorted({-(-rounds * i * i // _POINTS**2) for i in range(1, _POINTS + 1)})
