"""A sweep's folder.

sweep.json says what is swept. runs.jsonl is the record, with a line for each run, and is only ever
appended to. The tables and summary.json are made from those two.

A line names its variant by a key that no other variant affects. So a sweep gains a value by
replacing sweep.json alone, which a kill cannot leave half done.
"""

import csv
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from itertools import compress, repeat
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from pydantic_core import to_json

from banditfleet.record.folder import SUMMARY_FILE, SWEEP_FILE, locked, writing
from banditfleet.record.tables import checksum
from banditfleet.scenario.plans import SCENARIO_FILE, TRACE_FILE, Plan
from banditfleet.simulation.grid import Grid, Variant
from banditfleet.simulation.result import KeptRun, Sweep, settings_text, value_text
from banditfleet_core.errors import BanditfleetError, InputError
from banditfleet_core.files import DRAFTS, expanded, replacing
from banditfleet_core.names import listing, to_cell

FORMAT = 3
RECORD_FILE = "runs.jsonl"
ROWS_FILE = "runs.csv"
CURVES_FILE = "curves.csv"


def read_sweep(folder: str | Path) -> Sweep:
    """Open the folder of a sweep that has finished, was stopped, or is still running."""
    folder = expanded(folder)
    stored = _open(folder)
    sweep = Sweep(stored.grid, folder)
    _read_runs(stored, sweep)
    return sweep


def recorded_grid(folder: Path) -> Grid | None:
    return _open(folder).grid if (folder / SWEEP_FILE).is_file() else None


class Recorder:
    """Writes each run to the folder as it finishes."""

    def __init__(self, sweep: Sweep, folder: Path, intact_bytes: int) -> None:
        self._sweep = sweep
        self._folder = folder
        self._intact_bytes = intact_bytes  # of the record, up to the end of its last whole line

    def add_runs(self, variant: int, runs: Sequence[KeptRun]) -> None:
        self._append(_run_lines(self._sweep.grid.variants[variant], runs))
        path = self._folder / ROWS_FILE
        with writing(self._folder), path.open("a", encoding="utf-8", newline="") as file:
            _write_rows(file, (self._sweep.row(variant, run) for run in runs))

    def add_warden(self, variant: int, warden: dict[str, Any]) -> None:
        self._append([_warden_line(self._sweep.grid.variants[variant], warden)])

    def write_results(self) -> None:
        """Write summary.json, and runs.csv in order, however the runs happened to finish."""
        with _replacing(self._folder / ROWS_FILE) as file:
            _write_rows(file, self._sweep.rows())
        with _replacing(self._folder / SUMMARY_FILE) as file:
            file.write(to_json(self._sweep.overview(), indent=2).decode() + "\n")

    def write_curves(self) -> None:
        if self._sweep.task.CURVES:
            with _replacing(self._folder / CURVES_FILE) as file:
                _write_curves(file, self._sweep)

    def _append(self, lines: Iterable[bytes]) -> None:
        with writing(self._folder), (self._folder / RECORD_FILE).open("ab") as file:
            file.truncate(self._intact_bytes)
            file.write(b"".join(lines))
            file.flush()
            self._intact_bytes = file.tell()
            os.fsync(file.fileno())


@contextmanager
def recording(
    folder: Path, sweep: Sweep, base: Plan, plans: Sequence[Plan], check_runs: Callable[[], None]
) -> Iterator[Recorder]:
    """Start the sweep in a new folder, or resume it in the one that holds it.

    To resume, the stored runs are added to `sweep`, which may have more values than before. Then
    `check_runs` may refuse them before anything is written. A new sweep that fails before its first
    run removes its files, so that the same command works once the mistake is fixed.
    """
    with locked(folder, f"{folder} is in use. Wait, or give another --out."):
        intact_bytes, new_files = 0, []
        if (folder / SWEEP_FILE).exists():
            with writing(folder):
                stored = _open(folder)
                intact_bytes = _read_runs(stored, before := Sweep(stored.grid, folder))
                _check_same(stored, sweep.grid, compress(stored.grid.variants, before.kept))
                _take_over(before, sweep)
                _check_gained_modules(folder, stored.grid, sweep.grid, plans)
            check_runs()
            with writing(folder):
                for draft in folder.glob(DRAFTS):  # left by a kill
                    draft.unlink()
                if stored.format < FORMAT:
                    intact_bytes = _rewrite_record(folder, sweep)
                if stored.grid.scenario != sweep.grid.scenario:
                    base.save(folder, as_written=True)
        else:
            new_files = _free_paths(folder, [base, *plans])
        with writing(folder):
            _describe(folder, sweep.grid, base, plans)
        recorder = Recorder(sweep, folder, intact_bytes)
        recorder.write_results()
        try:
            try:
                yield recorder
            finally:
                recorder.write_results()
                recorder.write_curves()
        except BanditfleetError:
            for path in [] if sweep.done else new_files:
                path.unlink(missing_ok=True)
            raise


def _free_paths(folder: Path, plans: Sequence[Plan]) -> list[Path]:
    """The files that a new sweep will write. None of them may exist."""
    ours = SWEEP_FILE, SCENARIO_FILE, TRACE_FILE, RECORD_FILE, ROWS_FILE, CURVES_FILE, SUMMARY_FILE
    modules = {name for plan in plans for name in plan.modules.sources}
    paths = [folder / name for name in (*ours, *sorted(modules))]
    for path in paths:
        if path.exists():
            raise InputError(f"A sweep would overwrite {path}. Give a new --out.")
    return paths


def _take_over(before: Sweep, sweep: Sweep) -> None:
    """Give `sweep` the stored runs. A value may go only if it has none, as after a mistake."""
    numbers = {variant.key: number for number, variant in enumerate(sweep.grid.variants)}
    for old, variant in enumerate(before.grid.variants):
        if variant.key in numbers:
            sweep.kept[numbers[variant.key]] = before.kept[old]
            if old in before.wardens:
                sweep.wardens[numbers[variant.key]] = before.wardens[old]
        elif before.kept[old] or old in before.wardens:
            raise InputError(
                f"{before.folder} holds runs with {settings_text(sweep.grid.lacking(variant))}, "
                "which --vary leaves out. Put that back, or give another --out."
            )


def _check_gained_modules(folder: Path, before: Grid, grid: Grid, plans: Sequence[Plan]) -> None:
    """A new value may name a module, whose copy must not replace another file."""
    known = {variant.key for variant in before.variants}
    gained = (
        p for p, variant in zip(plans, grid.variants, strict=True) if variant.key not in known
    )
    for name, source in {each for plan in gained for each in plan.modules.sources.items()}:
        if (path := folder / name).exists() and path.read_bytes() != source:
            raise InputError(f"A sweep would overwrite {path}. Remove it, or give a new --out.")


def _rewrite_record(folder: Path, sweep: Sweep) -> int:
    """Bring the record to the current format, and return its length in bytes.

    The old sweep.json can read the new lines too, so a kill before it is replaced does no harm.
    """
    with replacing(folder / RECORD_FILE) as draft, draft.open("wb") as file:
        for number, variant in enumerate(sweep.grid.variants):
            file.writelines(_run_lines(variant, sweep.kept[number].values()))
            if number in sweep.wardens:
                file.write(_warden_line(variant, sweep.wardens[number]))
        return file.tell()


def _describe(folder: Path, grid: Grid, base: Plan, plans: Sequence[Plan]) -> None:
    """Write sweep.json, and the scenario with copies of its files."""
    header = {"format": FORMAT, "version": version("banditfleet"), **grid.model_dump()}
    with _replacing(folder / SWEEP_FILE) as file:
        file.write(_with_checksum(json.dumps(header).encode()).decode())
    by_code = {(*plan.classes, *plan.files): plan for plan in plans}  # --vary may name files
    for plan in by_code.values():
        if not all((folder / name).exists() for name in plan.modules.sources):
            plan.save_modules(folder)
    if not (folder / SCENARIO_FILE).exists():
        # As written, since some defaults follow from other keys, which --vary may change.
        base.save(folder, as_written=True)


class _Stored(NamedTuple):
    """An opened folder. Its lines have curves and checksums, whichever format they are in."""

    folder: Path
    format: int
    version: str  # of the banditfleet that wrote it
    grid: Grid
    lines: Iterator[bytes]  # the whole lines of its record


def _open(folder: Path) -> _Stored:
    path = folder / SWEEP_FILE
    try:
        header = json.loads(text := path.read_bytes())
        if header["format"] > FORMAT:
            raise InputError(f"{folder} is in a newer format. Upgrade banditfleet to open it.")
        lines = _whole_lines(folder / RECORD_FILE)
        grid = Grid.model_validate(header)
        stored = _Stored(folder, header["format"], header["version"], grid, lines)
        if header["format"] == 1 and "checksum" not in header:
            return _from_format_1(stored)
        _verify_checksum(text)
        return stored
    except OSError as error:
        raise InputError(f"{folder} is not a sweep's folder: {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path} is damaged. Run the sweep again with another --out.") from None


def _from_format_1(stored: _Stored) -> _Stored:
    """Before 0.3.0, a sweep had no checksums and no curves. The folder itself is not changed."""
    salt = _salt(stored.grid)
    lines = (b'{"curves":{},' + line.strip().removeprefix(b"{") for line in stored.lines)
    return stored._replace(lines=(_with_checksum(line, salt) for line in lines))


def _whole_lines(path: Path) -> Iterator[bytes]:
    """All but a last line that a kill or a full disk has cut short."""
    if path.exists():
        with path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))


def _read_runs(stored: _Stored, sweep: Sweep) -> int:
    """Add the recorded runs to `sweep`, and return the length of their lines in bytes."""
    length, salt = 0, _salt(stored.grid)
    by_key = {variant.key: place for place, variant in enumerate(stored.grid.variants)}
    for number, line in enumerate(stored.lines, 1):
        try:
            entry = json.loads(line)
            is_numbered = isinstance(entry["variant"], int)  # as in formats 1 and 2
            _verify_checksum(line, salt if is_numbered else 0)
            if is_numbered and stored.format > 2:
                raise ValueError("The variants may have had other numbers.")
            variant = entry["variant"] if is_numbered else by_key[entry["variant"]]
            if "warden" in entry:
                sweep.wardens[variant] = entry["warden"]
            else:
                parts = entry["summary"], entry["curves"], entry.get("counts", {})
                run = KeptRun(*(to_json(part).decode() for part in parts))
                sweep.kept[variant][sweep.task.parse(run.summary).seed] = run
        except (ValueError, LookupError, TypeError):
            raise InputError(
                f"{stored.folder / RECORD_FILE}, line {number} is damaged. "
                "Delete it, and its run is played again."
            ) from None
        length += len(line)
    return length


def _check_same(stored: _Stored, grid: Grid, played: Iterable[Variant]) -> None:
    differences = grid.differences(stored.grid, played)
    if stored.version != version("banditfleet"):
        differences.append(f"the version of banditfleet ({stored.version})")
    if differences:
        raise InputError(
            f"{stored.folder} holds a different sweep; it differs in {listing(differences, 5)}. "
            "Repeat its command to resume it, or give another --out."
        )
    if grid.runs < stored.grid.runs:
        raise InputError(
            f"{stored.folder} holds this sweep with --runs {stored.grid.runs}. "
            "Ask for at least as many, or give another --out."
        )


def _salt(grid: Grid) -> int:
    """The start value of a numbered line's checksum, so that another sweep's line is refused."""
    return checksum([json.dumps([grid.seed, grid.scenario, grid.vary], sort_keys=True)])


def _run_lines(variant: Variant, runs: Iterable[KeptRun]) -> Iterator[bytes]:
    key = variant.key
    for summary, curves, counts in runs:
        text = f'{{"variant":"{key}","summary":{summary},"curves":{curves},"counts":{counts}}}'
        yield _with_checksum(text.encode())


def _warden_line(variant: Variant, warden: dict[str, Any]) -> bytes:
    return _with_checksum(json.dumps({"variant": variant.key, "warden": warden}).encode())


def _with_checksum(text: bytes, salt: int = 0) -> bytes:
    """A JSON object as a line, with its checksum added as the last member."""
    return b'%s,"checksum":%d}\n' % (text[:-1], checksum([text], salt))


def _verify_checksum(line: bytes, salt: int = 0) -> None:
    if line != _with_checksum(line.rpartition(b',"checksum":')[0] + b"}", salt):
        raise ValueError("The checksum does not match.")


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
