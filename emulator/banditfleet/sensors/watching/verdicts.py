"""What `judge` says of the latest part of a log, or why it can say nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from dateutil.tz import tzlocal

from banditfleet.display.text import named
from banditfleet.sensors.judging.assessment import Assessment
from banditfleet.sensors.judging.judgement import Judgement, Options, judge_log
from banditfleet.sensors.reading.log import FRAME, read_log
from banditfleet.sensors.reading.quantities import MIN_SENSORS
from banditfleet_core.errors import InputError
from banditfleet_core.names import from_cell

_RECURRING = 3  # times


@dataclass(frozen=True)
class Verdicts:
    readings: dict[str, int]  # how many each sensor has in the latest part, if it has any
    gone: Sequence[str] = ()  # the sensors that have none there
    judgement: Judgement | None = None
    obstacle: str = ""  # why there is no judgement

    @property
    def assessment(self) -> Assessment | None:
        return self.judgement.assessment if self.judgement else None

    @cached_property
    def recurring_gap(self) -> int:
        """The most steps from one reading of any sensor to the next that recur, as nights do."""
        gaps = np.diff(self.assessment.found.table.places if self.assessment else [])
        return int(np.sort(gaps)[-_RECURRING]) if len(gaps) >= _RECURRING else 0


def verdicts_on(latest: pd.DataFrame, name: str, options: Options, *, all_chosen: bool) -> Verdicts:
    """Unless `all_chosen`, sensors that measure something else are left out, as by `judge`."""
    counts = latest["sensor"].value_counts(sort=False).rename(from_cell)
    found = Verdicts(counts[counts > 0].to_dict(), counts.index[counts == 0].tolist())
    if len(sensors := [*found.readings]) < MIN_SENSORS:
        obstacle = (
            "Judging takes three sensors that measure the same thing, and there are readings of "
            f"only {named(sensors)}."
        )
        return replace(found, obstacle=obstacle)
    try:
        only = ["*"] if all_chosen else []
        log = read_log(latest, time="time", machine="sensor", value="value", only=only)
        return replace(found, judgement=judge_log(replace(log, zone=tzlocal(), name=name), options))
    except InputError as error:
        return replace(found, obstacle=str(error).replace(FRAME, name, 1))
