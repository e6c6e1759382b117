"""A judgement in words, for the terminal and the page."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

import numpy as np
from rich.text import Text

from banditfleet.display.text import counted, named
from banditfleet.sensors.judging.survey import LASTING
from banditfleet_core.arrays import Floats

if TYPE_CHECKING:
    from banditfleet.sensors.judging.judgement import Judgement, Sensor

# The most urgent first.
STATUSES = {
    "faulty": "bold red",
    "silent": "yellow",
    "undecided": "bold yellow",
    "recovered": "magenta",
    "ok": "blue",
}
_MOST_EPISODES = 5
_MOST_LINES = 30  # past so many, the sensors that have nothing to report share one line
_MOSTLY = 0.8


class Clock:
    """Writes a time with the year and the seconds only if this log needs them."""

    def __init__(self, start: datetime, end: datetime, step_ns: int) -> None:
        self._year = start.year != end.year
        self._time = "" if step_ns >= 86_400e9 else " %H:%M" if step_ns >= 60e9 else " %H:%M:%S"

    def __call__(self, moment: datetime, *, year: bool = False) -> str:
        return f"{moment.day} {moment:%b{' %Y' * (year or self._year)}{self._time}}"


def size(number: float) -> str:
    """To three digits, or whole."""
    return f"{abs(number):,.0f}" if abs(number) >= 100 else f"{abs(number):.3g}"


def length(step: timedelta) -> str:
    seconds = step.total_seconds()
    for unit, unit_s in ("d", 86_400), ("h", 3_600), ("min", 60):
        if seconds >= unit_s and seconds % unit_s == 0:
            return f"{seconds / unit_s:g} {unit}"
    return f"{seconds:g} s"


def episode(readings: Floats, offsets: Floats, held: bool, start: str, end: str | None) -> str:
    """What a sensor did, from its readings in an episode and their offsets from the median."""
    when = f"from {start} to {end}" if end else f"since {start}"
    usual = np.sort(readings)[len(readings) // 2]
    if held:
        return f"{'reported' if end else 'has reported'} no change from {usual:z.10g} {when}"
    still = readings == usual
    # A steady offset from a steady quantity does not move either, but that is not being stuck.
    if not len(offsets) or (still.mean() >= 2 / 3 and np.ptp(offsets) > 0):
        stuck = f"{'' if still.mean() >= 0.95 else 'mostly '}stuck at {usual:z.10g}"
        if still.argmax() < LASTING or not len(offsets):
            return f"{'was' if end else 'has been'} {stuck} {when}"
        when += f", and got stuck at {usual:z.10g}"
    read, offset = "read" if end else "has read", float(np.median(offsets))
    if np.mean(offsets * offset > 0) < _MOSTLY:
        return f"{read} about {size(np.median(np.abs(offsets)))} off the others, both ways, {when}"
    side = "above" if offset > 0 else "below"
    parts = np.array_split(offsets * np.sign(offset), min(4, len(offsets)))
    course = np.array([np.median(part) for part in parts])
    if (np.diff(course) > course[-1] / 20).all() and course[-1] > 1.5 * course[0] > 0:
        reached = size(np.median(parts[-1][-len(parts[-1]) // 8 :]))
        return f"{'drifted' if end else 'has drifted'} to {reached} {side} the others {when}"
    return f"{read} {size(offset)} {side} the others {when}"


def findings(sensor: "Sensor") -> list[str]:
    """What follows its name, in a sentence each."""
    texts = [each.text for each in sensor.episodes[-_MOST_EPISODES:]]
    if earlier := len(sensor.episodes) - len(texts):
        texts.insert(0, f"had {counted(earlier, 'earlier episode')}")
    if sensor.remark:
        texts.append(sensor.remark)
    share = sensor.strays / sensor.readings
    often = f" ({share:.0%})" if share >= 0.01 else ""
    if often or (sensor.strays and not texts):
        texts.append(f"had {counted(sensor.strays, 'stray reading')}{often}")
    return texts


def by_urgency(judgement: "Judgement") -> list[tuple[str, "Sensor"]]:
    """By status, and then by who failed first."""
    order = list(STATUSES)

    def urgency(item: tuple[str, "Sensor"]) -> tuple[int, datetime]:
        episodes = item[1].episodes
        return order.index(item[1].status), episodes[-1].start if episodes else judgement.end

    return sorted(judgement.machines.items(), key=urgency)


def answer(judgement: "Judgement") -> list[str]:
    """The first sentence is the headline."""
    names: dict[str, list[str]] = {status: [] for status in STATUSES}
    for name, sensor in by_urgency(judgement):
        names[sensor.status].append(name)
    everyone = len(judgement.machines)
    if len(names["ok"]) == everyone:
        return [f"All {everyone:,} sensors agree."]
    if len(names["undecided"]) == everyone:
        return ["No sensor can be judged."]
    verbs = {
        "faulty": ("is faulty", "are faulty"),
        "silent": ("has gone silent", "have gone silent"),
        "undecided": ("cannot be judged", "cannot be judged"),
        "recovered": ("had a fault and recovered", "had faults and recovered"),
    }
    sentences = [
        f"{named(names[status], 'sensor')} {verb[len(names[status]) > 1]}."
        for status, verb in verbs.items()
        if names[status]
    ]
    if ok := len(names["ok"]):
        sentences.append("The other one is ok." if ok == 1 else f"The other {ok:,} are ok.")
    return sentences


def choices(judgement: "Judgement") -> dict[str, str]:
    """What was read, and what was chosen."""
    clock, columns = judgement.hearing.clock, judgement.columns
    zone = f" ({judgement.end.tzname()})" if judgement.end.tzinfo else ""
    roles = {"time": "time", "machine": "sensor", "value": "value"}
    chosen = [f'{role} in "{columns[key]}"' for key, role in roles.items() if key in columns]
    if "machine" not in columns:
        chosen.append("a column for each sensor")
    given = judgement.hearing.survey.tolerance_given
    return {
        "Log": f"{counted(len(judgement.machines), 'sensor')}, {clock(judgement.start, year=True)} "
        f"to {clock(judgement.end, year=True)}{zone}",
        "Columns": ", ".join(chosen),
        "Step": length(judgement.step),
        "Tolerance": f"{judgement.tolerance:g}, as given"
        if given
        else f"{size(judgement.tolerance)}, widened when the sensors scatter",
    }


def lines(judgement: "Judgement") -> Iterator[Text]:
    """The command's output."""
    width = max(map(len, STATUSES)) + 2
    notes = [("Note", note) for note in judgement.notes]
    for label, text in *choices(judgement).items(), *notes:
        yield Text.assemble((label.ljust(width), "dim"), text)
    yield Text()
    sensors, plain = by_urgency(judgement), []
    for name, sensor in sensors:
        quiet = sensor.status == "ok" and sensor.strays < sensor.readings / 100
        if quiet and len(sensors) > _MOST_LINES:
            plain.append(name)
            continue
        for number, text in enumerate(findings(sensor) or [""]):
            status = ("" if number else sensor.status).ljust(width), STATUSES[sensor.status]
            yield Text.assemble(status, (name, "bold"), f" {text}".rstrip())
    if plain:
        yield Text.assemble(("ok".ljust(width), STATUSES["ok"]), ", ".join(plain))
    yield Text()
    yield Text(" ".join(answer(judgement)), "bold")
