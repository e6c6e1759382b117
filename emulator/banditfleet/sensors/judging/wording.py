"""What was found, in words, for the terminal and the page."""

import math
from collections.abc import Iterator

from rich.cells import cell_len
from rich.text import Text

from banditfleet.display.text import counted, named, shortened
from banditfleet.sensors.judging.assessment import Assessment, Sensor
from banditfleet.sensors.judging.notes import notes_on
from banditfleet.sensors.judging.units import exactly, roughly, size

# Each status with its style in the terminal, the most urgent first.
STATUSES = {
    "faulty": "bold red",
    "silent": "yellow",
    "suspect": "bold magenta",
    "undecided": "bold yellow",
    "recovered": "magenta",
    "ok": "blue",
}
HEADINGS = ["sensor", "status", "offset", "gain", "scatter", "uptime", "gaps"]

_MAX_EPISODES = 5
_MAX_NAME_CHARS = 60  # in the terminal's table


def findings(sensor: Sensor) -> list[str]:
    """What there is to say about a sensor: sentences that lack only its name."""
    texts = [
        each.text + " (suspect)" * (each.grade == "suspect" != sensor.status)
        for each in sensor.episodes[-_MAX_EPISODES:]
    ]
    if earlier := len(sensor.episodes) - len(texts):
        texts.insert(0, f"had {counted(earlier, 'earlier episode')}")
    if sensor.remark:
        texts.append(sensor.remark)
    share = sensor.strays / max(sensor.compared, 1)
    often = f" ({share:.0%})" if share >= 0.01 else ""
    if often or (sensor.strays and not texts):
        texts.append(f"had {counted(sensor.strays, 'stray reading')}{often}")
    return texts


def why_faulty(sensor: Sensor) -> str:
    lasting = [each for each in sensor.episodes if each.grade == "faulty" and not each.end]
    return lasting[0].text if lasting else sensor.remark


def worst_first(assessment: Assessment) -> list[tuple[str, Sensor]]:
    """By status, and then by how far a sensor reads from the median."""
    order, span = list(STATUSES), assessment.found.scale.span

    def urgency(item: tuple[str, Sensor]) -> tuple[int, float]:
        sensor = item[1]
        by_gain = (
            span / 3 * (0 if sensor.gain is None else sensor.gain - 1)
        )  # a third of the span is about one σ
        distance = math.hypot(sensor.offset or 0, sensor.scatter or 0, by_gain)
        return order.index(sensor.status), -distance

    return sorted(assessment.sensors.items(), key=urgency)


def table(assessment: Assessment) -> list[list[str]]:
    """A row for each sensor, under `HEADINGS`."""
    # All sizes get the same decimals: enough for two digits of a tenth of the tolerance.
    decimals = 2 - math.floor(math.log10(assessment.found.least_limit))
    form = f"z,.{max(decimals, 0)}f" if -9 <= decimals <= 6 else "z.2g"

    def cell(number: float | None, form: str) -> str:
        return "–" if number is None else format(number, form)

    return [
        [
            name,
            sensor.status,
            cell(sensor.offset, f"+{form}"),
            cell(sensor.gain, "z.2f"),
            cell(sensor.scatter, form),
            f"{math.floor(sensor.uptime * 100)}%",  # so that 100% means all
            _gaps(assessment, sensor),
        ]
        for name, sensor in worst_first(assessment)
    ]


def _gaps(assessment: Assessment, sensor: Sensor) -> str:
    if not sensor.gaps:
        return ""
    seconds, gap = max(((g.end - g.start).total_seconds(), g.start) for g in sensor.gaps)
    others = f", and {len(sensor.gaps) - 1:,} more" * (len(sensor.gaps) > 1)
    return f"{roughly(seconds)} from {assessment.clock(gap)}{others}"


def answer(assessment: Assessment) -> list[str]:
    """Sentences that sum it all up. The first is the headline."""
    names: dict[str, list[str]] = {status: [] for status in STATUSES}
    for name, sensor in worst_first(assessment):
        names[sensor.status].append(name)
    everyone = len(assessment.sensors)
    if len(names["ok"]) == everyone:
        if assessment.found.splits:
            return ["The sensors disagreed for a time, and no majority says which were wrong."]
        return [f"All {everyone:,} sensors agree."]
    if len(names["undecided"]) == everyone:
        return ["No sensor can be judged."]
    verbs = {
        "faulty": ("is faulty", "are faulty"),
        "silent": ("has gone silent", "have gone silent"),
        "suspect": ("is suspect", "are suspect"),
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
    start, end = clock(assessment.start, year=True), clock(assessment.end, year=True)
    return {
        "Log": f"{counted(len(assessment.sensors), 'sensor')}, {start} to {end}{zone}",
        "Columns": ", ".join(chosen),
        "Step": exactly(assessment.step),
        "Tolerance": _tolerance(assessment),
    }


def _tolerance(assessment: Assessment) -> str:
    if given := assessment.found.scale.tolerance:
        return f"{100 * given.size:g}%, as given" if given.relative else f"{given.size:g}, as given"
    return f"{size(assessment.found.least_limit)}, and more for a brief fault"


def lines(assessment: Assessment) -> Iterator[Text]:
    """The command's output. What matters most comes last, where a terminal shows it."""
    width = max(map(len, STATUSES)) + 2
    notes = [("Note", note) for note in notes_on(assessment)]
    for label, text in *choices(assessment).items(), *notes:
        yield Text.assemble((label.ljust(width), "dim"), text)
    yield Text()
    yield from table_lines(table(assessment))
    yield Text()
    said = False
    for name, sensor in worst_first(assessment):
        for number, text in enumerate(findings(sensor)):
            status = ("" if number else sensor.status).ljust(width), STATUSES[sensor.status]
            yield Text.assemble(status, (name, "bold"), f" {text}")
            said = True
    if said:
        yield Text()
    yield Text(" ".join(answer(assessment)), "bold")


def table_lines(rows: list[list[str]]) -> Iterator[Text]:
    headings = HEADINGS if any(row[-1] for row in rows) else [*HEADINGS[:-1], ""]
    rows = [headings, *([shortened(name, _MAX_NAME_CHARS), *rest] for name, *rest in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for number, (name, status, *figures, gaps) in enumerate(rows):
        rest = "  ".join(["", *map(str.rjust, figures, widths[2:]), gaps]).rstrip()
        yield Text.assemble(
            name + " " * (widths[0] + 2 - cell_len(name)),
            (status.ljust(widths[1]), STATUSES.get(status, "")),
            rest,
            style="" if number else "dim",
        )
