"""A sweep's folder. runs.jsonl is the record, and only ever grows; the rest follows from it."""

import csv
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from itertools import repeat
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import to_json

from banditfleet.record.checksums import checksum
from banditfleet.record.folder import SUMMARY_FILE, SWEEP_FILE, locked, writing
from banditfleet.scenario.plans import SCENARIO_FILE, TRACE_FILE, Plan
from banditfleet.simulation.grid import Grid
from banditfleet.simulation.result import KeptRun, Sweep, value_text
from banditfleet_core.errors import InputError
from banditfleet_core.files import expanded, replacing
from banditfleet_core.names import listing, to_cell

FORMAT = 2  # format 1 has no checksums and no curves
RECORD_FILE = "runs.jsonl"
ROWS_FILE = "runs.csv"
CURVES_FILE = "curves.csv"


def read_sweep(folder: str | Path) -> Sweep:
    """Open the folder of a sweep, be it finished, stopped or going on."""
    folder = expanded(folder)
    grid, stamp = _read_grid(folder)
    sweep = Sweep(grid, folder)
    _read_record(sweep, folder, has_checksums=stamp["format"] > 1)
    return sweep


def recorded_seed(folder: Path) -> int | None:
    return _read_grid(folder)[0].seed if (folder / SWEEP_FILE).is_file() else None


class Recorder:
    """Writes each run down as it finishes."""

    def __init__(self, sweep: Sweep, folder: Path, whole: int) -> None:
        self._sweep = sweep
        self._folder = folder
        self._origin = _origin(sweep.grid)
        self._whole = whole  # the length of the record's whole lines

    def add_runs(self, variant: int, runs: Sequence[KeptRun]) -> None:
        self._append(
            f'{{"variant":{variant},"summary":{run.summary},'
            f'"curves":{run.curves},"counts":{run.counts}}}'
            for run in runs
        )
        rows = (self._sweep.row(variant, self._sweep.task.parse(run.summary)) for run in runs)
        path = self._folder / ROWS_FILE
        with writing(self._folder), path.open("a", encoding="utf-8", newline="") as file:
            _write_rows(file, rows)

    def add_warden(self, variant: int, warden: dict[str, Any]) -> None:
        self._append([json.dumps({"variant": variant, "warden": warden})])

    def tidy(self) -> None:
        """Write the rows again in order, whichever order the runs finished in."""
        with _replacing(self._folder / ROWS_FILE) as file:
            _write_rows(file, self._sweep.rows())
        with _replacing(self._folder / SUMMARY_FILE) as file:
            file.write(to_json(self._sweep.overview(), indent=2).decode() + "\n")

    def write_curves(self) -> None:
        if self._sweep.task.CURVES:
            with _replacing(self._folder / CURVES_FILE) as file:
                _write_curves(file, self._sweep)

    def _append(self, lines: Iterable[str]) -> None:
        with writing(self._folder), (self._folder / RECORD_FILE).open("ab") as file:
            file.truncate(self._whole)
            file.write(b"".join(_sealed(line.encode(), self._origin) for line in lines))
            file.flush()
            self._whole = file.tell()
            os.fsync(file.fileno())


@contextmanager
def claim(folder: Path, sweep: Sweep, base: Plan, plans: Sequence[Plan]) -> Iterator[Recorder]:
    """Open a new folder, or one that holds this sweep, whose runs are then added to `sweep`."""
    with locked(folder, f"{folder} is in use. Wait, or give another --out."):
        with writing(folder):
            recorder = _begin(folder, sweep, base, plans)
        recorder.tidy()
        try:
            yield recorder
        finally:
            recorder.tidy()
            recorder.write_curves()


def _begin(folder: Path, sweep: Sweep, base: Plan, plans: Sequence[Plan]) -> Recorder:
    by_code = {(*plan.classes, *plan.files): plan for plan in (base, *plans)}.values()
    if (folder / SWEEP_FILE).exists():
        _check_same(folder, sweep.grid)
    else:
        ours = SCENARIO_FILE, TRACE_FILE, RECORD_FILE, ROWS_FILE, CURVES_FILE, SUMMARY_FILE
        for name in *ours, *(path for plan in by_code for path in plan.modules.sources):
            if (folder / name).exists():
                raise InputError(f"A sweep would overwrite {folder / name}. Give a new --out.")
    whole = _read_record(sweep, folder)
    with _replacing(folder / SWEEP_FILE) as file:
        file.write(_sealed(json.dumps(_stamp() | sweep.grid.model_dump()).encode()).decode())
    if not (folder / SCENARIO_FILE).exists():
        for plan in by_code:  # --vary may name other files
            plan.save_modules(folder)
        # Some defaults follow from other keys, which --vary may change.
        base.save(folder, as_written=True)
    return Recorder(sweep, folder, whole)


def _check_same(folder: Path, grid: Grid) -> None:
    recorded, stamp = _read_grid(folder)
    differences = grid.differences(recorded)
    if stamp != _stamp():
        differences.append(f"the version of banditfleet ({stamp['version']})")
    if differences:
        raise InputError(
            f"{folder} holds a different sweep; it differs in {listing(differences, 5)}. "
            "Repeat its command to resume it, or give another --out."
        )
    if grid.runs < recorded.runs:
        raise InputError(
            f"{folder} holds this sweep with --runs {recorded.runs}. "
            "Ask for at least as many, or give another --out."
        )


def _stamp() -> dict[str, Any]:
    return {"format": FORMAT, "version": version("banditfleet")}


def _origin(grid: Grid) -> int:
    """What each line's checksum goes on from, so that another sweep's line does not fit."""
    return checksum([json.dumps([grid.seed, grid.scenario, grid.vary], sort_keys=True)])


def _sealed(text: bytes, origin: int = 0) -> bytes:
    """A JSON object as a line, with its checksum for a last member."""
    return b'%s,"checksum":%d}\n' % (text[:-1], checksum([text], origin))


def _check(line: bytes, origin: int = 0) -> None:
    if line != _sealed(line.rpartition(b',"checksum":')[0] + b"}", origin):
        raise ValueError("The checksum does not match.")


def _read_grid(folder: Path) -> tuple[Grid, dict[str, Any]]:
    """The grid, and the format and the version that wrote it."""
    path = folder / SWEEP_FILE
    try:
        stored = json.loads(text := path.read_bytes())
        if stored["format"] > FORMAT:
            raise InputError(f"{folder} is in a newer format. Upgrade banditfleet to open it.")
        if stored["format"] != 1 or "checksum" in stored:
            _check(text)
        return Grid.model_validate(stored), {key: stored[key] for key in _stamp()}
    except OSError as error:
        raise InputError(f"{folder} is not a sweep's folder: {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path} is damaged. Run the sweep again with another --out.") from None


def _read_record(sweep: Sweep, folder: Path, *, has_checksums: bool = True) -> int:
    """Add the recorded runs to `sweep`. Returns the length of the record's whole lines."""
    path, whole, origin = folder / RECORD_FILE, 0, _origin(sweep.grid)
    if not path.exists():
        return whole
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                break  # cut short by a kill or a full disk
            try:
                if has_checksums:
                    _check(line, origin)
                entry = json.loads(line)
                if "warden" in entry:
                    sweep.wardens[entry["variant"]] = entry["warden"]
                else:
                    parts = entry["summary"], entry.get("curves", {}), entry.get("counts", {})
                    run = KeptRun(*(to_json(part).decode() for part in parts))
                    sweep.kept[entry["variant"]][sweep.task.parse(run.summary).seed] = run
            except (ValueError, LookupError, TypeError):
                raise InputError(
                    f"{path}, line {number} is damaged. Delete it, and its run is played again."
                ) from None
            whole += len(line)
    return whole


def _write_rows(file: TextIO, rows: Iterable[dict[str, Any]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    empty = file.tell() == 0
    for position, row in enumerate(rows):
        if empty and position == 0:
            writer.writerow(map(to_cell, row))
        writer.writerow(map(_cell, row.values()))


def _write_curves(file: TextIO, sweep: Sweep) -> None:
    writer = csv.writer(file, lineterminator="\n")
    for position, (run, columns) in enumerate(sweep.curves_by_run()):
        if position == 0:
            writer.writerow(map(to_cell, run | columns))
        same = (repeat(_cell(value)) for value in run.values())
        writer.writerows(zip(*same, *columns.values(), strict=False))


def _cell(value: object) -> object:
    return to_cell(value_text(value)) if isinstance(value, str | list | dict) else value


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    with (
        writing(path.parent),
        replacing(path) as draft,
        draft.open("w", encoding="utf-8", newline="") as file,
    ):
        yield file
