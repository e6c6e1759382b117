"""Times, lengths of time and sizes, as the sentences give them."""

from datetime import datetime, timedelta

_UNITS = ("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1)


class Clock:
    """Formats times, with the year and the seconds only if this log needs them."""

    def __init__(self, start: datetime, end: datetime, step_ns: int) -> None:
        self._year = start.year != end.year
        self._time = "" if step_ns >= 86_400e9 else " %H:%M" if step_ns >= 60e9 else " %H:%M:%S"

    def __call__(self, moment: datetime, *, year: bool = False) -> str:
        return f"{moment.day} {moment:%b{' %Y' * (year or self._year)}{self._time}}"


def exactly(length: timedelta) -> str:
    """In the largest unit that gives a whole number."""
    seconds = length.total_seconds()
    unit, unit_s = next((each for each in _UNITS if seconds % each[1] == 0), _UNITS[-1])
    return f"{seconds / unit_s:g} {unit}"


def roughly(seconds: float) -> str:
    unit, unit_s = next((each for each in _UNITS if seconds >= each[1]), _UNITS[-1])
    count = seconds / unit_s
    return f"{count:,.0f} {unit}" if count >= 10 else f"{count:.2g} {unit}"


def size(number: float) -> str:
    """The number without its sign: to three digits, or whole from 100 on."""
    return f"{abs(number):,.0f}" if abs(number) >= 100 else f"{abs(number):.3g}"


def factor(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def rounded(number: float) -> float:
    """Without the digits that only arithmetic made."""
    return float(f"{number:.6g}")
