"""What a sweep gives back."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from banditfleet import notebook
from banditfleet.sweep.grid import Grid

if TYPE_CHECKING:
    from banditfleet.covert import CovertSummary
    from banditfleet.summary import Summary
    from banditfleet.sweep.covert import CovertFigures
    from banditfleet.sweep.fleet import FleetFigures


@dataclass(frozen=True)
class Cell:
    """One combination of the varied values."""

    settings: dict[str, Any]
    runs: int  # those that are finished
    figures: "FleetFigures | CovertFigures"
    warden: dict[str, Any] | None = None  # by mode: a `banditfleet.covert.Watch`, as a dictionary


class Sweep:
    """The finished runs of a grid. They are kept as JSON, which takes a seventh of the memory."""

    def __init__(self, grid: Grid, folder: Path | None = None) -> None:
        self.grid = grid
        self.folder = folder
        self.summaries: list[dict[int, str]] = [{} for _ in grid.variants]  # by seed
        self.wardens: dict[int, dict[str, Any]] = {}  # by variant
        self._task = import_module(f"banditfleet.sweep.{grid.task}")

    @property
    def done(self) -> int:
        return sum(map(len, self.summaries))

    @property
    def total(self) -> int:
        return self.grid.runs * len(self.grid.variants)

    @property
    def runs(self) -> list["Summary | CovertSummary"]:
        """Each run's summary, cell by cell and seed by seed. Other placements are left out."""
        return [run for number in self._cell_starts() for run in self._runs_of(number)]

    @property
    def cells(self) -> list[Cell]:
        """The cells that have a finished run."""
        starts = self._cell_starts()
        cells = []
        for start, end in zip(starts, [*starts[1:], len(self.summaries)], strict=True):
            if runs := len(self.summaries[start]):
                placed = [(self.grid.variants[n], self._runs_of(n)) for n in range(start, end)]
                figures = self._task.figures(self.grid, placed)
                cells.append(Cell(placed[0][0].settings, runs, figures, self.wardens.get(start)))
        return cells

    def rows(self) -> Iterator[dict[str, Any]]:
        """One flat row for each run, as in runs.csv. `pandas.DataFrame` takes them."""
        for number in range(len(self.summaries)):
            for run in self._runs_of(number):
                yield self.row(number, run)

    def row(self, number: int, run: "Summary | CovertSummary") -> dict[str, Any]:
        variant = self.grid.variants[number]
        placement = {"placement": "; ".join(variant.faulty)} if self.grid.universal else {}
        return {**variant.settings, **placement, **self._task.row(variant, run)}

    def parse(self, summary: str) -> "Summary | CovertSummary":
        run: Summary | CovertSummary = self._task.SUMMARY.model_validate_json(summary)
        return run

    def overview(self) -> dict[str, Any]:
        """Everything but the runs themselves, as plain data."""
        cells = [
            {"settings": cell.settings, "runs": cell.runs, **cell.figures.model_dump(mode="json")}
            | ({"warden": cell.warden} if cell.warden else {})
            for cell in self.cells
        ]
        grid = self.grid.model_dump(include={"task", "seed", "vary"})
        return {**grid, "finished": self.done == self.total, "cells": cells}

    def json_parts(self) -> Iterator[str]:
        """The text of `--json`, in pieces, so that it is never in memory twice."""
        yield '{"runs":['
        runs = (text for n in self._cell_starts() for _, text in sorted(self.summaries[n].items()))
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
                for heading, (figure, form) in cell.figures.columns().items()
            }
            for cell in cells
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
        return notebook.table(self.caption, self.table())

    def _cell_starts(self) -> list[int]:
        return [n for n, variant in enumerate(self.grid.variants) if variant.placement == 0]

    def _runs_of(self, number: int) -> Iterator["Summary | CovertSummary"]:
        return (self.parse(text) for _, text in sorted(self.summaries[number].items()))


def value_text(value: object) -> str:
    """A varied value as a table or a plot shows it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
