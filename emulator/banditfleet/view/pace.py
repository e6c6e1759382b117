"""How long a run has left."""

from collections import deque

_SAMPLE_EVERY_S = 1.0
_SAMPLES = 30


class Pace:
    """It goes by the recent rounds, so a slow start, an outage or a resume is soon forgotten."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque(maxlen=_SAMPLES)
        self._start: int | None = None

    def seconds_left(self, now: float, round: int, rounds: int) -> float | None:
        """Take note of the round. None until the rounds have moved for a while, and at the end."""
        if self._start is None:
            self._start = round
        if round == self._start:
            return None  # still waiting for the machines
        samples = self._samples
        if not samples or (now - samples[-1][0] >= _SAMPLE_EVERY_S and round > samples[-1][1]):
            samples.append((now, round))
        if len(samples) < 2 or round == rounds:
            return None
        then, round_then = samples[0]
        return (rounds - round) * (now - then) / (round - round_then)


def duration(seconds: float) -> str:
    for unit, length_s in ("days", 86_400), ("h", 3_600), ("min", 60):
        if seconds >= 2 * length_s:
            return f"{seconds / length_s:,.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"
