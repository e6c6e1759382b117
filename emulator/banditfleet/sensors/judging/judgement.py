"""`judge`, and the `Judgement` that it returns."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from banditfleet.display.text import counted, named
from banditfleet.sensors.judging import wording
from banditfleet.sensors.judging.assessment import Assessment, Sensor
from banditfleet.sensors.reading.log import MIN_SENSORS, read_log
from banditfleet.sensors.reading.steps import on_steps, without_repeats
from banditfleet_core.errors import InputError


@dataclass(frozen=True, repr=False)
class Judgement:
    """What `judge` found. Printing it gives the command's output."""

    name: str
    machines: dict[str, Sensor]
    tolerance: float
    step: timedelta
    start: datetime
    end: datetime
    columns: dict[str, str]
    notes: list[str]
    assessment: Assessment = field(compare=False)

    @property
    def faulty(self) -> list[str]:
        """The sensors that are faulty at the end of the log."""
        return [name for name, sensor in self.machines.items() if sensor.status == "faulty"]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        found = {"step_s": self.step.total_seconds(), **vars(self)}
        del found["step"], found["assessment"]
        found["machines"] = found.pop("machines")  # the longest part goes last
        text = json.dumps(
            found, default=lambda x: x.isoformat() if isinstance(x, datetime) else vars(x)
        )
        return dict(json.loads(text))

    def write_page(self, path: str | PathLike[str]) -> Path:
        """Write one self-contained HTML page, with the readings and the episodes."""
        from banditfleet.sensors.judging.page import write_page  # it loads Jinja

        return write_page(self.assessment, self.name, Path(path))

    def __repr__(self) -> str:
        return "\n".join(line.plain for line in wording.lines(self.assessment))


def judge(
    source: str | PathLike[str] | pd.DataFrame,
    *,
    time: str | None = None,
    time_format: str | None = None,
    machine: str | None = None,
    value: str | None = None,
    only: str | Iterable[str] = (),
    step: str | float | timedelta | None = None,
    tolerance: float | None = None,
) -> Judgement:
    """Say which of several sensors that measure one thing are bad, and since when.

    `source` is a log's path, or its table. `time`, `machine` and `value` name its columns, and
    `time_format` spells out unusual times in strptime's codes. `only` keeps the sensors that match
    a glob. `step` is like "10min", or in seconds. `tolerance` is how far sound sensors may differ.
    Each is chosen from the log if it is left out.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance must be 0 or more, in the readings' unit, not {tolerance}.")
    step_ns = None if step is None else _nanoseconds(step)
    log = read_log(
        source, time=time, time_format=time_format, machine=machine, value=value, only=only
    )
    log = without_repeats(log)
    name = "the table" if isinstance(source, pd.DataFrame) else Path(source).name
    if len(log.machines) < MIN_SENSORS:
        raise InputError(
            f"{name} has readings of {counted(len(log.machines), 'sensor')}: "
            f"{named(log.machines)}. Judging takes three or more that measure the same thing, "
            "since of two that disagree either could be wrong. If it has more, check --only, "
            "or name the column of sensors with --machine."
        )
    assessment = Assessment(log, on_steps(log, step_ns, min_sensors=MIN_SENSORS), tolerance)
    return Judgement(
        name=name,
        machines=assessment.sensors,
        tolerance=assessment.tolerance,
        step=assessment.step,
        start=assessment.start,
        end=assessment.end,
        columns=log.columns,
        notes=assessment.notes,
        assessment=assessment,
    )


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
