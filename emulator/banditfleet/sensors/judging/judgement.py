"""`judge`, and the `Judgement` that it returns."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from banditfleet.display.text import counted, named
from banditfleet.sensors.judging import wording
from banditfleet.sensors.judging.angles import apparent_period
from banditfleet.sensors.judging.assessment import Assessment, Sensor
from banditfleet.sensors.judging.findings import Findings
from banditfleet.sensors.judging.flags import flags_of, write_flags
from banditfleet.sensors.judging.notes import notes_on
from banditfleet.sensors.judging.scale import Tolerance
from banditfleet.sensors.judging.table import bounded
from banditfleet.sensors.judging.units import rounded
from banditfleet.sensors.reading.log import SensorLog, Source, read_log
from banditfleet.sensors.reading.quantities import MIN_SENSORS
from banditfleet.sensors.reading.steps import without_repeats
from banditfleet_core.errors import InputError
from banditfleet_core.files import expanded


@dataclass(frozen=True, repr=False)
class Judgement:
    """What `judge` found. Printing it gives the command's output."""

    name: str
    tolerance: float
    step: timedelta
    start: datetime
    end: datetime
    columns: dict[str, str]
    notes: list[str]
    machines: dict[str, Sensor]
    assessment: Assessment = field(compare=False)
    log: SensorLog = field(compare=False)

    @property
    def faulty(self) -> list[str]:
        """The sensors that are faulty at the end of the log."""
        return [name for name, sensor in self.machines.items() if sensor.status == "faulty"]

    @cached_property
    def flags(self) -> pd.DataFrame:
        """A row for each reading: `time`, `sensor`, `value`, and its QARTOD `flag`.

        That is 1 for pass, 2 for not evaluated, 3 for suspect and 4 for fail.
        """
        return flags_of(self.assessment, self.log)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        found = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        text = json.dumps(
            {"step_s": found.pop("step").total_seconds(), **found},
            default=lambda x: x.isoformat() if isinstance(x, datetime) else vars(x),
        )
        return dict(json.loads(text))

    def write_page(self, path: str | PathLike[str]) -> Path:
        """Write one self-contained HTML page, with the readings and the episodes."""
        from banditfleet.sensors.judging.page import write_page  # it loads Jinja

        return write_page(self.assessment, self._output(path))

    def write_flags(self, path: str | PathLike[str]) -> Path:
        """Write `flags` as a CSV file. It replaces an earlier one, but no other file."""
        write_flags(self.flags, path := self._output(path))
        return path

    def _output(self, path: str | PathLike[str]) -> Path:
        path = expanded(path)
        if path.exists() and any(each.exists() and path.samefile(each) for each in self.log.files):
            raise InputError(f"{path} is the log itself, and would be lost. Name another file.")
        return path

    def __repr__(self) -> str:
        return "\n".join(line.plain for line in wording.lines(self.assessment))


class Options(NamedTuple):
    """Each is None if it is to be chosen from the log."""

    step_ns: int | None = None
    tolerance: Tolerance | None = None
    wrap: float | None = None


def parse_options(
    step: str | float | timedelta | None, tolerance: str | float | None, wrap: float | None
) -> Options:
    allowed = None if tolerance is None else _tolerance(tolerance)
    step_ns = None if step is None else _nanoseconds(step)
    if wrap is not None and not 0 <= wrap < math.inf:
        raise InputError(f"--wrap must be a full turn, such as 360, not {wrap:g}.")
    if wrap and allowed and allowed.relative:
        raise InputError("An angle has no percent. With --wrap, give --tolerance as an angle.")
    return Options(step_ns, allowed, wrap)


def judge(
    source: Source,
    *,
    time: str | None = None,
    time_format: str | None = None,
    zone: str | None = None,
    machine: str | None = None,
    value: str | None = None,
    only: str | Iterable[str] = (),
    step: str | float | timedelta | None = None,
    tolerance: str | float | None = None,
    wrap: float | None = None,
) -> Judgement:
    """Say which of several sensors that measure one thing are bad, and since when.

    `source` is a log's file or folder, a list of those, or a table. `time`, `machine` and `value`
    name its columns. `time_format` spells out unusual times in strptime's codes, and `zone` names
    their zone. `only` keeps the sensors that match a glob. `step` is like "10min", or in seconds.
    `tolerance` is how far a sound sensor may read from the median, in the readings' unit or like
    "10%". Each is chosen from the log if it is left out. For angles, `wrap` is a full turn.
    """
    options = parse_options(step, tolerance, wrap)
    log = read_log(
        source,
        time=time,
        time_format=time_format,
        zone=zone,
        machine=machine,
        value=value,
        only=only,
    )
    return judge_log(log, options)


def judge_log(log: SensorLog, options: Options) -> Judgement:
    step_ns, allowed, wrap = options
    if len(log.machines) < MIN_SENSORS:
        raise InputError(
            f"{log.name} has readings of {counted(len(log.machines), 'sensor')}: "
            f"{named(log.machines)}. Judging takes three or more that measure the same thing, "
            "since of two that disagree either could be wrong. If it has more, check --only, "
            "or name the column of sensors with --machine."
        )
    judged = without_repeats(bounded(log))
    if wrap is None and (period := apparent_period(judged.values)):
        raise InputError(
            f"{log.name}: the readings jump by nearly {period:.5g}, as angles do when they wrap. "
            f"If they are angles, give --wrap {period:.5g}. If not, give --wrap 0."
        )
    assessment = Assessment(judged, Findings(judged, step_ns, wrap or None, allowed))
    given = allowed.size if allowed and not allowed.relative else None
    return Judgement(
        name=log.name,
        tolerance=rounded(assessment.found.least_limit) if given is None else given,
        step=assessment.step,
        start=assessment.start,
        end=assessment.end,
        columns=log.columns,
        notes=notes_on(assessment),
        machines=assessment.sensors,
        assessment=assessment,
        log=log,
    )


def _tolerance(given: str | float) -> Tolerance:
    text = str(given).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(
            "--tolerance must be 0 or more, in the readings' unit or in percent, "
            f'such as 0.5 or 10%, not "{given}".'
        )
    return Tolerance(number / 100, True) if text.endswith("%") else Tolerance(number, False)


def _nanoseconds(step: str | float | timedelta) -> int:
    try:
        has_no_unit = not isinstance(step, timedelta) and not str(step)[-1:].isalpha()
        length = int(pd.Timedelta(f"{step}s" if has_no_unit else step).as_unit("ns").value)
    except (ValueError, OverflowError):
        length = 0
    if length <= 0:
        raise InputError(
            f'--step must be a length of time, such as 30s, 10min or 1h, not "{step}".'
        )
    return length
