"""A sweep's folder. runs.jsonl is the record, and only ever grows; the rest follows from it."""

import csv
import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import to_json

from banditfleet.cells import to_cell
from banditfleet.files import expanded, replacing
from banditfleet.record.folder import writing
from banditfleet.scenario import Plan
from banditfleet.scenario.names import listing
from banditfleet.scenario.plans import SCENARIO_FILE, TRACE_FILE
from banditfleet.sweep.grid import Grid
from banditfleet.sweep.result import Sweep, value_text
from banditfleet_core.errors import InputError

FORMAT = 1
SWEEP_FILE = "sweep.json"
RECORD_FILE = "runs.jsonl"
ROWS_FILE = "runs.csv"
SUMMARY_FILE = "summary.json"


def read_sweep(folder: str | Path) -> Sweep:
    """Open the folder of a sweep, be it finished, stopped or going on."""
    folder = expanded(folder)
    grid, _ = _read_grid(folder)
    sweep = Sweep(grid, folder)
    _read_record(sweep, folder)
    return sweep


def recorded_seed(folder: Path) -> int | None:
    return _read_grid(folder)[0].seed if (folder / SWEEP_FILE).is_file() else None


class Recorder:
    """Writes each run down as it finishes."""

    def __init__(self, sweep: Sweep, folder: Path, whole: int) -> None:
        self._sweep = sweep
        self._folder = folder
        self._whole = whole  # the length of the record's whole lines

    def add_runs(self, variant: int, summaries: Sequence[str]) -> None:
        self._append(f'{{"variant":{variant},"summary":{summary}}}' for summary in summaries)
        rows = (self._sweep.row(variant, self._sweep.parse(summary)) for summary in summaries)
        with (
            writing(self._folder),
            (self._folder / ROWS_FILE).open("a", encoding="utf-8", newline="") as file,
        ):
            _write_rows(file, rows)

    def add_warden(self, variant: int, warden: dict[str, Any]) -> None:
        self._append([json.dumps({"variant": variant, "warden": warden})])

    def tidy(self) -> None:
        """Write the rows again in order, whichever order the runs finished in."""
        with _replacing(self._folder / ROWS_FILE) as file:
            _write_rows(file, self._sweep.rows())
        with _replacing(self._folder / SUMMARY_FILE) as file:
            file.write(to_json(self._sweep.overview(), indent=2).decode() + "\n")

    def _append(self, lines: Iterable[str]) -> None:
        with writing(self._folder), (self._folder / RECORD_FILE).open("ab") as file:
            file.truncate(self._whole)
            file.write("".join(f"{line}\n" for line in lines).encode())
            file.flush()
            self._whole = file.tell()
            os.fsync(file.fileno())


@contextmanager
def claim(folder: Path, sweep: Sweep, base: Plan) -> Iterator[Recorder]:
    """Open a new folder, or one that holds this sweep, whose runs are then added to `sweep`."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    with ExitStack() as stack:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{folder} is in use. Wait, or give another --out.") from None
            recorder = _begin(folder, sweep, base)
        recorder.tidy()
        stack.callback(recorder.tidy)
        yield recorder


def _begin(folder: Path, sweep: Sweep, base: Plan) -> Recorder:
    if (folder / SWEEP_FILE).exists():
        _check_same(folder, sweep.grid)
    else:
        ours = SCENARIO_FILE, TRACE_FILE, RECORD_FILE, ROWS_FILE, SUMMARY_FILE
        for name in *ours, *map(str, base.modules):
            if (folder / name).exists():
                raise InputError(f"A sweep would overwrite {folder / name}. Give a new --out.")
    whole = _read_record(sweep, folder)
    with _replacing(folder / SWEEP_FILE) as file:
        stamp = {"format": FORMAT, "version": version("banditfleet")}
        json.dump({**stamp, **sweep.grid.model_dump()}, file)
    if not (folder / SCENARIO_FILE).exists():
        # Some defaults follow from other keys, which --vary may change.
        base.save(folder, as_written=True)
    return Recorder(sweep, folder, whole)


def _check_same(folder: Path, grid: Grid) -> None:
    recorded, made_by = _read_grid(folder)
    differences = grid.differences(recorded)
    if made_by != version("banditfleet"):
        differences.append(f"the version of banditfleet ({made_by})")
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


def _read_grid(folder: Path) -> tuple[Grid, str]:
    path = folder / SWEEP_FILE
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise InputError(f"{folder} is in a newer format. Upgrade banditfleet to open it.")
        return Grid.model_validate(stored), stored["version"]
    except OSError as error:
        raise InputError(f"{folder} is not a sweep's folder: {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path} is damaged. Run the sweep again with another --out.") from None


def _read_record(sweep: Sweep, folder: Path) -> int:
    """Add the recorded runs to `sweep`. Returns the length of the record's whole lines."""
    path, whole = folder / RECORD_FILE, 0
    if not path.exists():
        return whole
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                break  # cut short by a kill or a full disk
            try:
                entry = json.loads(line)
                if "warden" in entry:
                    sweep.wardens[entry["variant"]] = entry["warden"]
                else:
                    summary = to_json(entry["summary"]).decode()
                    sweep.summaries[entry["variant"]][sweep.parse(summary).seed] = summary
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
