"""Each reading with its QARTOD flag, so that people can clean their data."""

from pathlib import Path

import numpy as np
import pandas as pd

from banditfleet.sensors.judging.assessment import Assessment
from banditfleet.sensors.reading.log import SensorLog
from banditfleet_core.arrays import Ints
from banditfleet_core.errors import InputError
from banditfleet_core.files import cannot_write, replacing
from banditfleet_core.names import csv_cell

PASS, NOT_EVALUATED, SUSPECT, FAIL = 1, 2, 3, 4

_ROWS_AT_ONCE = 1 << 18


def flags_of(assessment: Assessment, log: SensorLog) -> pd.DataFrame:
    """`log` is as it was read, with the repeats that were not judged."""
    found, flags = assessment.found, []
    places = np.append(found.table.places, -1)  # for a reading past the last step
    for place, times in enumerate(log.times):
        own = found.table.grid.places(times)
        steps = np.searchsorted(places[:-1], own)
        by_step = np.append(_by_step(assessment, place), NOT_EVALUATED)
        by_reading = np.where(places[steps] == own, by_step[steps], NOT_EVALUATED).astype(np.int8)
        by_reading[np.isin(own, found.wild_places)] = SUSPECT
        flags.append(by_reading)
    times = np.concatenate(log.times)
    order = np.argsort(times, kind="stable")
    moments = pd.to_datetime(times[order], utc=log.zone is not None)
    sensors = np.repeat(np.arange(len(flags), dtype=np.int32), [len(each) for each in flags])
    columns = {
        "time": moments.tz_convert(log.zone) if log.zone else moments,
        "sensor": pd.Categorical.from_codes(sensors[order], log.machines),
        "value": np.concatenate(log.values)[order],
        "flag": np.concatenate(flags)[order],
    }
    return pd.DataFrame(columns, copy=False)


def _by_step(assessment: Assessment, place: int) -> Ints:
    found = assessment.found
    flags = np.where(found.has_peers, PASS, NOT_EVALUATED)
    for span in found.splits:
        flags[span.steps] = NOT_EVALUATED
    flags[found.strays(place)] = SUSPECT
    if assessment.has_too_few(place) or place in assessment.other_quantity:
        flags[:] = NOT_EVALUATED
    for span in sorted(
        [*found.stalls, *assessment.spans[place]], key=lambda s: s.grade == "faulty"
    ):
        flags[span.steps] = FAIL if span.grade == "faulty" else SUSPECT
    return flags


def write_flags(flags: pd.DataFrame, path: Path) -> None:
    """Replaces an earlier file of flags, but no other."""
    header = ",".join(flags.columns) + "\n"
    try:
        if path.exists():
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                if file.readline(len(header)) not in ("", header):
                    raise InputError(f"{path} exists and holds no flags. Give another --flags.")
        # Excel needs a byte order mark to show a name that is not ASCII.
        is_ascii = all(name.isascii() for name in flags["sensor"].cat.categories)
        encoding = "utf-8" if is_ascii else "utf-8-sig"
        with replacing(path) as draft, draft.open("w", encoding=encoding, newline="") as file:
            file.write(header)
            for start in range(0, len(flags), _ROWS_AT_ONCE):
                file.write(_lines(flags.iloc[start : start + _ROWS_AT_ONCE]))
    except OSError as error:
        raise InputError(cannot_write(path, error)) from None


def _lines(rows: pd.DataFrame) -> str:
    """Spells each distinct cell once, which is several times quicker than `to_csv`."""
    cells = np.empty(rows.shape, object)
    for column, (heading, end) in enumerate(zip(rows.columns, ",,,\n", strict=True)):
        codes, distinct = pd.factorize(rows[heading])
        texts = map(csv_cell, distinct) if heading == "sensor" else distinct.astype(str).tolist()
        cells[:, column] = np.array([text + end for text in texts], object)[codes]
    return "".join(cells.ravel().tolist())
