"""How the network treated each machine. None of it reaches a decision or a summary."""

import math
from collections import Counter
from dataclasses import dataclass, field

BINS_PER_DECADE = 10


@dataclass
class Health:
    requests: int = 0
    resends: int = 0
    repeats: int = 0  # replies that came twice, or after their deadline
    dropped: int = 0
    round_trips: Counter[int] = field(default_factory=Counter)
    """Bin b counts the round trips from 10^(b/10) seconds up to the next bin."""

    def add_round_trip(self, seconds: float) -> None:
        self.round_trips[math.floor(BINS_PER_DECADE * math.log10(max(seconds, 1e-5)))] += 1

    def __add__(self, other: "Health") -> "Health":
        return Health(**{key: value + vars(other)[key] for key, value in vars(self).items()})
