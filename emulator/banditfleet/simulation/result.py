"""`Sweep`, the result of `simulate`: its runs, and the rows, curves and table made from them."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic_core import from_json, to_json

from banditfleet.result import AnySummary, notebook_table
from banditfleet.simulation.estimates import Estimate, mean
from banditfleet.simulation.grid import Cell, Grid, SimulatedRun, curve_rounds, sweep_of

_LAST_DECIMAL = 1.5e-4  # one unit of it, in a curve's value


class KeptRun(NamedTuple):
    """A `SimulatedRun` with each part as JSON text, which takes a seventh of the memory."""

    summary: str
    curves: str
    counts: str

    @classmethod
    def of(cls, run: SimulatedRun) -> Self:
        is_usual = not run.rounds or run.rounds == curve_rounds(run.rounds[-1])
        return cls(
            run.summary.model_dump_json(),
            to_json(run.curves if is_usual else {"round": run.rounds, **run.curves}).decode(),
            to_json(run.counts).decode(),
        )

    def points(self, usual_rounds: list[int]) -> dict[str, dict[int, float]]:
        """Each of its curves, by round. It has rounds of its own if its world changes."""
        curves = from_json(self.curves)
        rounds = curves.pop("round", usual_rounds)
        return {name: dict(zip(rounds, each, strict=True)) for name, each in curves.items()}

    def is_repeated_by(self, again: Self, usual_rounds: list[int]) -> bool:
        """Compared as data, since a stored run may be formatted differently, or have fewer points.

        More points add the pulls up in another order, which can change a value's last decimal.
        """
        theirs = again.points(usual_rounds)
        return from_json(self.summary) == from_json(again.summary) and all(
            math.isclose(value, theirs.get(name, {}).get(round, math.nan), abs_tol=_LAST_DECIMAL)
            for name, curve in self.points(usual_rounds).items()
            for round, value in curve.items()
        )


class Sweep:
    """The finished runs of a grid."""

    def __init__(self, grid: Grid, folder: Path | None = None) -> None:
        self.grid = grid
        self.folder = folder
        self.kept: list[dict[int, KeptRun]] = [{} for _ in grid.variants]  # by variant and seed
        self.wardens: dict[int, dict[str, Any]] = {}  # by variant
        self.warnings: list[str] = []  # where the guarantee does not hold, or a link is ignored
        self.notes: list[str] = []  # what was skipped or assumed in reading a trace
        self.task = sweep_of(grid.task)

    @property
    def done(self) -> int:
        return sum(map(len, self.kept))

    @property
    def total(self) -> int:
        return self.grid.runs * len(self.grid.variants)

    @property
    def runs(self) -> list[AnySummary]:
        """Each run's summary, cell by cell and seed by seed. Other placements are left out."""
        return [run for number in self._cell_starts() for run in self._runs_of(number)]

    @property
    def cells(self) -> list[Cell]:
        """The cells that have a finished run."""
        starts = self._cell_starts()
        cells = []
        for start, end in zip(starts, [*starts[1:], len(self.kept)], strict=True):
            if runs := len(self.kept[start]):
                placed = [(self.grid.variants[n], self._runs_of(n)) for n in range(start, end)]
                counts = self._counts_of(start)
                figures = self.task.figures(self.grid, placed, counts)
                means = {n: mean(counts[n], least=0) for n in self.task.COUNTS if n in counts}
                settings, warden = placed[0][0].settings, self.wardens.get(start)
                cells.append(Cell(start, settings, runs, figures, means, warden))
        return cells

    def rows(self) -> Iterator[dict[str, Any]]:
        """One flat row for each run, as in runs.csv. `pandas.DataFrame` takes them."""
        for number, runs in enumerate(self.kept):
            for _, run in sorted(runs.items()):
                yield self.row(number, run)

    def row(self, number: int, run: KeptRun) -> dict[str, Any]:
        """The row of a run of the variant with that number. A count that it lacks is None."""
        variant = self.grid.variants[number]
        placement = {"placement": "; ".join(variant.faulty)} if self.grid.universal else {}
        columns = self.task.row(variant, self.task.parse(run.summary))
        counts = dict.fromkeys(self.task.COUNTS) | from_json(run.counts)
        return {**variant.settings, **placement, **columns, **counts}

    def columns(self, cells: Sequence[Cell]) -> list[dict[str, tuple[Estimate | None, str]]]:
        """For each cell, the table's headings with their figures and formats.

        A column is left out if no cell has its figure, or if it is a count that is 0 in all.
        """
        shown = {name for cell in cells for name, count in cell.counts.items() if count.value}
        headings = {name: heading for name, heading in self.task.COUNTS.items() if name in shown}
        by_cell = [
            cell.figures.columns()
            | {heading: (cell.counts.get(name), ",.0f") for name, heading in headings.items()}
            for cell in cells
        ]
        filled = {heading for each in by_cell for heading, (figure, _) in each.items() if figure}
        telling = filled - self.task.idle_columns(self.grid)
        return [{key: each[key] for key in each if key in telling} for each in by_cell]

    def curves(self) -> Iterator[dict[str, Any]]:
        """One flat row for each run and point, as in curves.csv. `pandas.DataFrame` takes them."""
        for run, columns in self.curves_by_run():
            for values in zip(*columns.values(), strict=True):
                yield run | dict(zip(columns, values, strict=True))

    def curves_by_run(self) -> Iterator[tuple[dict[str, Any], dict[str, list[Any]]]]:
        """Each run's settings and seed, with the columns of its points."""
        for number in self._cell_starts():
            variant = self.grid.variants[number]
            for seed, curves in self._curves_of(number):
                rounds = list(next(iter(curves.values())))
                columns = {
                    name: list(map(curves.get(name, {}).get, rounds)) for name in self.task.CURVES
                }
                yield variant.settings | {"seed": seed}, {"round": rounds} | columns

    def mean_curves(self, cell: Cell) -> dict[str, dict[int, Estimate]]:
        """A cell's curves with Student's intervals, at the rounds where all runs have a point."""
        samples: dict[str, dict[int, array[float]]]
        samples = defaultdict(lambda: defaultdict(lambda: array("d")))
        runs = 0
        for _, curves in self._curves_of(cell.variant):
            runs += 1
            for name, curve in curves.items():
                for round, value in curve.items():
                    samples[name][round].append(value)
        means = {}
        for name, by_round in samples.items():
            estimate = partial(mean, least=0, most=1) if self.task.CURVES[name].is_share else mean
            means[name] = {at: estimate(each) for at, each in by_round.items() if len(each) == runs}
        return means

    def overview(self) -> dict[str, Any]:
        """Everything but the runs themselves, as plain data."""
        cells = [
            {"settings": cell.settings, "runs": cell.runs, **cell.figures.model_dump(mode="json")}
            | {name: each.model_dump(mode="json") for name, each in cell.counts.items()}
            | ({"warden": cell.warden} if cell.warden else {})
            for cell in self.cells
        ]
        grid = self.grid.model_dump(include={"task", "seed", "vary"})
        return {**grid, "finished": self.done == self.total, "cells": cells}

    def json_parts(self) -> Iterator[str]:
        """The text of `--json`, in pieces, so that a large sweep is not held in memory twice."""
        yield '{"runs":['
        runs = (run.summary for n in self._cell_starts() for _, run in sorted(self.kept[n].items()))
        for position, text in enumerate(runs):
            yield f",{text}" if position else text
        yield f"],{to_json(self.overview()).decode()[1:]}\n"

    def table(self) -> list[list[str]]:
        """The headings and a row for each cell. An interval is on its entry's second line."""
        cells = self.cells
        uneven = any(cell.runs < self.grid.runs for cell in cells)
        rows = [
            {key: value_text(value) for key, value in cell.settings.items()}
            | ({"runs": f"{cell.runs:,}"} if uneven else {})
            | {
                heading: figure.text(form) if figure else "-"
                for heading, (figure, form) in columns.items()
            }
            for cell, columns in zip(cells, self.columns(cells), strict=True)
        ]
        headings = list(dict.fromkeys(heading for row in rows for heading in row))
        return [headings, *([row.get(heading, "-") for heading in headings] for row in rows)]

    @property
    def caption(self) -> str:
        each = " of each setting" if self.grid.vary else ""
        if self.grid.runs == 1:
            return f"One run{each}. More runs give confidence intervals."
        if self.done < self.total:
            return f"{self.done:,} of {self.total:,} runs, with 95% confidence intervals."
        return f"{self.grid.runs:,} runs{each}, with 95% confidence intervals."

    def __repr__(self) -> str:
        return f"<Sweep of {self.done:,} runs in {len(self._cell_starts()):,} cells>"

    def _repr_html_(self) -> str:
        return notebook_table(self.caption, self.table())

    def _cell_starts(self) -> list[int]:
        """The number of each cell's first variant, which has the scenario's own placement."""
        return [n for n, variant in enumerate(self.grid.variants) if variant.placement == 0]

    def _runs_of(self, number: int) -> Iterator[AnySummary]:
        return (self.task.parse(run.summary) for _, run in sorted(self.kept[number].items()))

    def _counts_of(self, number: int) -> dict[str, list[int]]:
        """Only those that every run has. A run that was stored without a count did not count 0."""
        by_run = [from_json(run.counts) for _, run in sorted(self.kept[number].items())]
        return {
            name: [counts[name] for counts in by_run]
            for name in by_run[0]
            if all(name in counts for counts in by_run)
        }

    def _curves_of(self, number: int) -> Iterator[tuple[int, dict[str, dict[int, float]]]]:
        usual_rounds = curve_rounds(self.grid.variants[number].rounds)
        for seed, run in sorted(self.kept[number].items()):
            if curves := run.points(usual_rounds):
                yield seed, curves


def value_text(value: object) -> str:
    """A varied value as a table or a plot shows it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def settings_text(settings: dict[str, Any], but: str | None = None) -> str:
    """Such as "h = 2, rounds = 100", without the key `but`."""
    return ", ".join(f"{key} = {value_text(each)}" for key, each in settings.items() if key != but)
