"""What `judge` says of the latest part of a log, or why it can say nothing."""

from dataclasses import dataclass, replace

import pandas as pd
from dateutil.tz import tzlocal

from banditfleet.display.text import counted, named
from banditfleet.sensors.judging.assessment import Assessment
from banditfleet.sensors.judging.judgement import Judgement, Options, judge_log
from banditfleet.sensors.reading.log import FRAME, read_log
from banditfleet.sensors.reading.quantities import MIN_SENSORS
from banditfleet_core.errors import InputError


@dataclass(frozen=True)
class Verdicts:
    readings: dict[str, int]  # how many each sensor has
    judgement: Judgement | None = None
    obstacle: str = ""  # why there is no judgement

    @property
    def assessment(self) -> Assessment | None:
        return self.judgement.assessment if self.judgement else None


def verdicts_on(latest: pd.DataFrame, name: str, options: Options, *, all_chosen: bool) -> Verdicts:
    """Unless `all_chosen`, sensors that measure something else are left out, as by `judge`."""
    counts = latest["sensor"].value_counts(sort=False)
    readings: dict[str, int] = counts[counts > 0].to_dict()
    if len(readings) < MIN_SENSORS:
        heard = f"{counted(len(readings), 'sensor')} ({named([*readings])})"
        return Verdicts(
            readings,
            obstacle=f"Judging takes three sensors that measure the same thing, and there are "
            f"readings of {heard if readings else 'none'}.",
        )
    try:
        only = ["*"] if all_chosen else []
        log = read_log(latest, time="time", machine="sensor", value="value", only=only)
        return Verdicts(readings, judge_log(replace(log, zone=tzlocal(), name=name), options))
    except InputError as error:
        return Verdicts(readings, obstacle=str(error).replace(FRAME, name, 1))
