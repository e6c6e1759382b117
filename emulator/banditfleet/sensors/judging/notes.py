"""What a reader should know of the whole log, besides each sensor's status."""

from collections.abc import Iterator

import numpy as np

from banditfleet.display.text import counted, named
from banditfleet.sensors.judging.assessment import Assessment
from banditfleet.sensors.judging.episodes import Span
from banditfleet.sensors.judging.scale import LASTING
from banditfleet.sensors.judging.table import OUTAGE_STEPS
from banditfleet.sensors.judging.units import roughly

_MOST_NAMED = 3  # stretches of time in a note


def notes_on(assessment: Assessment) -> list[str]:
    return [*assessment.log.notes, *_on_sensors(assessment), *_on_times(assessment)]


def _on_sensors(assessment: Assessment) -> Iterator[str]:
    found, steps = assessment.found, len(assessment.found.table.places)
    if steps < LASTING:
        yield (
            f"The log has readings in only {counted(steps, 'step')}, and it takes {LASTING} to "
            "call a sensor ok."
        )
    never = [
        name
        for sensor, name in enumerate(assessment.sensors)
        if assessment.spans[sensor] and assessment.never_agreed(sensor)
    ]
    if never:
        yield (
            f"{named(never, 'sensor')} never read like the others. --only can leave out a "
            "sensor that measures something else."
        )
    mostly_split = 2 * sum(span.stop - span.start for span in found.splits) > steps
    if mostly_split or (not found.scale.tolerance and found.least_limit > 5 * found.scale.slack):
        yield (
            "The sensors differ so much throughout that only a gross fault would show. If they "
            "measure different things, pick some with --only. If not, say how far they may "
            "differ with --tolerance."
        )
    if found.table.has_rises:
        yield (
            "The readings look like running totals, so their rise per step is judged. If they "
            "are not, give --tolerance in their unit."
        )


def _on_times(assessment: Assessment) -> Iterator[str]:
    """What happened to all sensors at once, and so counts against none."""
    found, log, clock = assessment.found, assessment.log, assessment.clock
    grid, places = found.table.grid, found.table.places
    if count := len(found.wild_places):
        begins = grid.begins(found.wild_places[0])
        first = min(t[np.searchsorted(t, begins)] for t in log.times if t[-1] >= begins)
        yield (
            f"Left out {counted(count, 'step')} in which most sensors read wildly at once, "
            f"the first at {clock(log.moment(first))}."
        )
    if found.stalls:
        when = _when(assessment, found.stalls)
        yield f"No reading changed {when}, as if the logger repeated old values."
    if over := [span for span in found.splits if not span.lasts]:
        yield (
            f"Half of the sensors disagreed with the other half {_when(assessment, over)}, and no "
            "majority says who was right."
        )
    waits = np.diff(places, prepend=places[0])
    if (outages := int((waits > OUTAGE_STEPS).sum())) and not log.on_change:
        longest = int(waits.argmax())
        length, last = (
            roughly(int(waits[longest]) * grid.step / 1e9),
            assessment.moment(longest - 1),
        )
        others = f", or in {counted(outages - 1, 'other long gap')}" * (outages > 1)
        yield f"No sensor read for {length} after {clock(last)}{others}."


def _when(assessment: Assessment, spans: list[Span]) -> str:
    def at(step: int) -> str:
        return assessment.clock(assessment.moment(step))

    times = [
        f"since {at(span.start)}" if span.lasts else f"from {at(span.start)} to {at(span.stop)}"
        for span in spans[-_MOST_NAMED:]
    ]
    if earlier := len(spans) - len(times):
        times.append(f"{counted(earlier, 'time')} before")
    return named(times)
