"""What was found, in words, for the terminal and the page."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from rich.text import Text

from banditfleet.display.text import counted, named
from banditfleet.sensors.judging.assessment import Assessment, Sensor, size

# Each status with its style in the terminal, the most urgent first.
STATUSES = {
    "faulty": "bold red",
    "silent": "yellow",
    "undecided": "bold yellow",
    "recovered": "magenta",
    "ok": "blue",
}
_MAX_EPISODES = 5
_MAX_LINES = 30  # with more sensors than this, those with nothing to report share one line


def _duration(step: timedelta) -> str:
    seconds = step.total_seconds()
    for unit, unit_s in ("d", 86_400), ("h", 3_600), ("min", 60):
        if seconds >= unit_s and seconds % unit_s == 0:
            return f"{seconds / unit_s:g} {unit}"
    return f"{seconds:g} s"


def findings(sensor: Sensor) -> list[str]:
    """What there is to say about a sensor: sentences that lack only its name."""
    texts = [each.text for each in sensor.episodes[-_MAX_EPISODES:]]
    if earlier := len(sensor.episodes) - len(texts):
        texts.insert(0, f"had {counted(earlier, 'earlier episode')}")
    if sensor.remark:
        texts.append(sensor.remark)
    share = sensor.strays / sensor.readings
    often = f" ({share:.0%})" if share >= 0.01 else ""
    if often or (sensor.strays and not texts):
        texts.append(f"had {counted(sensor.strays, 'stray reading')}{often}")
    return texts


def by_urgency(assessment: Assessment) -> list[tuple[str, Sensor]]:
    """By status, and then by who failed first."""
    order = list(STATUSES)

    def urgency(item: tuple[str, Sensor]) -> tuple[int, datetime]:
        episodes = item[1].episodes
        return order.index(item[1].status), episodes[-1].start if episodes else assessment.end

    return sorted(assessment.sensors.items(), key=urgency)


def answer(assessment: Assessment) -> list[str]:
    """Sentences that sum it all up. The first is the headline."""
    names: dict[str, list[str]] = {status: [] for status in STATUSES}
    for name, sensor in by_urgency(assessment):
        names[sensor.status].append(name)
    everyone = len(assessment.sensors)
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


def choices(assessment: Assessment) -> dict[str, str]:
    """What was read and which settings were used, as a text for each label."""
    clock, columns = assessment.clock, assessment.log.columns
    zone = f" ({assessment.end.tzname()})" if assessment.end.tzinfo else ""
    roles = {"time": "time", "machine": "sensor", "value": "value"}
    chosen = [f'{role} in "{columns[key]}"' for key, role in roles.items() if key in columns]
    if "machine" not in columns:
        chosen.append("a column for each sensor")
    given = assessment.survey.tolerance_given
    start, end = clock(assessment.start, year=True), clock(assessment.end, year=True)
    return {
        "Log": f"{counted(len(assessment.sensors), 'sensor')}, {start} to {end}{zone}",
        "Columns": ", ".join(chosen),
        "Step": _duration(assessment.step),
        "Tolerance": f"{assessment.tolerance:g}, as given"
        if given
        else f"{size(assessment.tolerance)}, widened when the sensors scatter",
    }


def lines(assessment: Assessment) -> Iterator[Text]:
    """The command's output."""
    width = max(map(len, STATUSES)) + 2
    notes = [("Note", note) for note in assessment.notes]
    for label, text in *choices(assessment).items(), *notes:
        yield Text.assemble((label.ljust(width), "dim"), text)
    yield Text()
    sensors, unremarkable = by_urgency(assessment), []
    for name, sensor in sensors:
        quiet = sensor.status == "ok" and sensor.strays < sensor.readings / 100
        if quiet and len(sensors) > _MAX_LINES:
            unremarkable.append(name)
            continue
        for number, text in enumerate(findings(sensor) or [""]):
            status = ("" if number else sensor.status).ljust(width), STATUSES[sensor.status]
            yield Text.assemble(status, (name, "bold"), f" {text}".rstrip())
    if unremarkable:
        yield Text.assemble(("ok".ljust(width), STATUSES["ok"]), ", ".join(unremarkable))
    yield Text()
    yield Text(" ".join(answer(assessment)), "bold")
