"""Takes readings from messages within the limits, and says what it has to leave out."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from banditfleet.sensors.reading.choice import matching
from banditfleet.sensors.reading.columns import option
from banditfleet.sensors.watching.payloads import Payloads
from banditfleet_core.names import check_name, listing

MAX_SENSORS = 5_000
MAX_READINGS_A_MINUTE = 600_000

_Readings = list[tuple[str, float]]


class Intake:
    """`known` has the log's sensors. `say` takes what a notice is about, and the notice."""

    def __init__(
        self,
        payloads: Payloads,
        only: Sequence[str],
        known: Collection[str],
        say: Callable[[str, str], None],
    ) -> None:
        self._payloads, self._only, self._known, self._say = payloads, only, known, say
        self._unmatched = set(only)  # the globs that have picked no sensor
        self._unwanted: set[str] = set()  # the sensors that no glob picks
        self._minute = self._readings_this_minute = 0
        self._earlier_problems: Collection[str] = ()

    def readings(self, messages: Iterable[tuple[str, bytes]]) -> _Readings:
        found = [each for message in messages for each in self._payloads.readings(*message)]
        if not all(name in self._known for name, _ in found):
            found = self._admitted(found)
        return found if self._is_within_rate(len(found)) else []

    def is_wanted(self, name: str) -> bool:
        spellings = self._payloads.spellings(name)
        matched = {glob for glob in self._only if matching(spellings, [glob])}
        self._unmatched -= matched
        return bool(matched or not self._only)

    def explain(self) -> None:
        """Name each topic or glob that gives no reading, if it gave none at the last call too."""
        problems = dict([*self._payloads.problems(), *self._unmatched_globs()])
        for argument in problems.keys() & self._earlier_problems:
            self._say(argument, problems[argument])
        self._earlier_problems = problems

    def _unmatched_globs(self) -> Iterator[tuple[str, str]]:
        for glob in self._unmatched if self._unwanted else ():
            heard, given = listing(sorted(self._unwanted)), option("only", glob)
            yield given, f"So far {given} matches no sensor. Left out: {heard}."

    def _admitted(self, readings: _Readings) -> _Readings:
        """Less those of new sensors that are not wanted, have no usable name, or are too many."""
        admitted, new = [], set[str]()
        for given, value in readings:
            name = given if given in self._known else self._usable(given)
            if name is None:
                continue
            if name not in self._known and name not in new:
                if len(self._known) + len(new) >= MAX_SENSORS:
                    self._say(
                        "too many sensors",
                        f"There are over {MAX_SENSORS:,} sensors, so {name} and any further ones "
                        "are ignored. Split them among several watches, by topic or with --only.",
                    )
                    continue
                new.add(name)
            admitted.append((name, value))
        return admitted

    def _usable(self, given: str) -> str | None:
        """The name as the log would have it, or None if that sensor is left out."""
        if given in self._unwanted:
            return None
        try:
            name = check_name(given.strip())
        except ValueError as error:
            self._say("a bad name", f"A sensor is ignored, since {error}.")
            return None
        if self.is_wanted(name):
            return name
        if len(self._unwanted) < MAX_SENSORS:
            self._unwanted.add(name)
        return None

    def _is_within_rate(self, readings: int) -> bool:
        if (minute := int(time.monotonic() // 60)) != self._minute:
            self._minute, self._readings_this_minute = minute, 0
        self._readings_this_minute += readings
        if self._readings_this_minute <= MAX_READINGS_A_MINUTE:
            return True
        self._say(
            "too many readings",
            f"Over {MAX_READINGS_A_MINUTE:,} readings came in one minute, and the rest of such a "
            "minute's are dropped. Have the sensors report less often, or narrow the topics.",
        )
        return False
