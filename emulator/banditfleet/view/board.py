"""The live board. Its lines are laid out here, since a Rich table costs several times as much."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from banditfleet.news import CovertProgress, Progress
from banditfleet.scenario import CovertPlan, FleetPlan
from banditfleet.view.pace import duration
from banditfleet.view.terminal import STYLES
from banditfleet.wording import STATUSES, census, counted, shortened
from banditfleet_agent.rules import Standings

_HEADINGS = ("machine", "status", "pulls", "command", "mean", "interval")
_WIDEST = (16, 11, 13, 8, 4, 9)
_RIGHT_ALIGNED = (2, 3)
_NARROWEST_GAUGE = 11


def progress_line(progress: Progress | CovertProgress, left_s: float | None) -> str:
    """The board in one line, for a pipe."""
    if isinstance(progress, CovertProgress):
        return (
            f"Step {progress.steps:,}, {counted(progress.pulls, 'pull')}: evidence "
            f"{progress.evidence:.1f} of {progress.threshold:.1f}, spent {progress.spent:.3g}"
        )
    left = "" if left_s is None else f", {duration(left_s)} left"
    return f"Round {progress.round:,} of {progress.rounds:,}{left}: {census(progress.statuses)}"


def fleet_board(
    plan: FleetPlan, progress: Progress, left_s: float | None, width: int, height: int
) -> list[Text]:
    left = "" if left_s is None else f"{duration(left_s)} left"
    lines = [
        _meter(
            f"Round {progress.round:>{len(f'{progress.rounds:,}')},} of {progress.rounds:,}",
            progress.round / progress.rounds,
            f"{100 * progress.round // progress.rounds:3}%  {left:<12}",
            width,
        ),
        Text(),
    ]
    if not progress.round or (standings := progress.standings) is None:
        return [*lines, Text(f"Waiting for {counted(len(plan.machines), 'machine')}.", "dim")]
    shown = list(range(len(plan.machines)))
    if len(shown) > (room := max(height - 4, 2)):
        shown = _most_suspicious(progress.statuses, standings, room - 1)
        lines.insert(1, Text(f"{census(progress.statuses)}. The most suspicious:"))
    return lines + _rows(plan, progress, standings, shown, width)


def as_convicted(progress: Progress, evidence: Mapping[int, dict[str, Any]]) -> Progress:
    """Show these machines as they were convicted: a long clean record would hide a late turn."""
    if (whole := progress.standings) is None:
        return progress
    standings = Standings(
        whole.commands[:], whole.means[:], whole.lo[:], whole.hi[:], whole.reference
    )
    for machine, found in evidence.items():
        standings.commands[machine], standings.means[machine] = found["command"], found["mean"]
        standings.lo[machine], standings.hi[machine] = found["interval"]
    return replace(progress, standings=standings)


def covert_board(plan: CovertPlan, progress: CovertProgress, width: int) -> list[Text]:
    meters = [
        ("evidence", progress.evidence, progress.threshold, "to answer"),
        ("spent   ", progress.spent, plan.eta, "allowed"),
    ]
    counts = ", ".join(f"{count:,}" for count in progress.counts)
    return [
        Text(f"Step {progress.steps:,}, {counted(progress.pulls, 'pull')}", "bold"),
        *(
            _meter(name, value / (goal or 1), f"{f'{value:.3g} of {goal:.3g} {what}':<28}", width)
            for name, value, goal, what in meters
        ),
        Text(f"pulls by arm: {counts}", "dim"),
    ]


def _meter(before: str, share: float, after: str, width: int) -> Text:
    cells = max(width - len(before) - len(after) - 4, 0)
    full = int(min(share, 1) * cells)
    bar = ("━" * full, "blue"), ("─" * (cells - full), "dim")
    return Text.assemble((before, "bold"), "  ", *bar, "  ", after)


def _most_suspicious(statuses: Sequence[str], standings: Standings, room: int) -> list[int]:
    """Those still in play whose intervals end lowest. The excluded fill what room is left."""

    def suspicion(machine: int) -> tuple[bool, int, float, float]:
        rank = STATUSES.index(statuses[machine])
        return rank == 0, rank, standings.hi[machine], standings.means[machine]

    return sorted(range(len(statuses)), key=suspicion)[:room]


def _rows(
    plan: FleetPlan, progress: Progress, standings: Standings, shown: list[int], width: int
) -> list[Text]:
    table = [_HEADINGS, *(_cells(plan, progress, standings, machine) for machine in shown)]
    widths = [
        min(max(map(cell_len, column)), widest)
        for column, widest in zip(zip(*table, strict=True), _WIDEST, strict=True)
    ]
    # These two would otherwise shift the gauge about as the run goes on.
    widths[1], widths[2] = _WIDEST[1], max(len(f"{progress.rounds:,}"), len("pulls"))
    styles = [STYLES[progress.statuses[machine]] for machine in shown]
    lines = [_row(row, widths, style) for row, style in zip(table, ["", *styles], strict=True)]
    reference = standings.reference
    key = f"the fleet's reference, {reference or 0:.2f}"
    if (cells := width - lines[0].cell_len) >= _NARROWEST_GAUGE:
        values = [standings.means[machine] for machine in shown if progress.pulls[machine]]
        gauge = _Gauge([*values, reference or 1.0], reference, cells)
        key = f"{key} ┘".rjust(width - cells + (gauge.reference or 0) + 1)
        lines[0].append(gauge.scale())
        for line, machine, style in zip(lines[1:], shown, styles, strict=True):
            if progress.pulls[machine]:
                ends = standings.lo[machine], standings.means[machine], standings.hi[machine]
                line.append_text(gauge.draw(*ends, style))
    lines[0].stylize("dim")
    if reference is not None:
        lines.append(Text(key, "dim"))
    return lines


def _cells(
    plan: FleetPlan, progress: Progress, standings: Standings, machine: int
) -> tuple[str, ...]:
    who = plan.machine_ids[machine], progress.statuses[machine], f"{progress.pulls[machine]:,}"
    if not progress.pulls[machine]:
        return *who, "", "", ""
    interval = f"{standings.lo[machine]:.2f}–{standings.hi[machine]:.2f}"
    command = plan.agent.arms[standings.commands[machine]]
    return *who, command, f"{standings.means[machine]:.2f}", interval


def _row(cells: Sequence[str], widths: Sequence[int], status_style: str) -> Text:
    line = Text()
    for column, (cell, width) in enumerate(zip(cells, widths, strict=True)):
        text = Text(shortened(cell, width), status_style if column == 1 else "")
        text.align("right" if column in _RIGHT_ALIGNED else "left", width)
        line.append_text(text).append(" " if column in (1, 4) else "  ")
    return line


class _Gauge:
    """A scale that ends at 1, and starts on a tenth below the least of `values`."""

    def __init__(self, values: Sequence[float], reference: float | None, cells: int) -> None:
        self._low = max(math.floor(10 * min(values) - 1), 0) / 10
        self._cells = cells
        self.reference = None if reference is None else self._cell(reference)

    def scale(self) -> str:
        return f"{self._low:g}".ljust(self._cells - 1) + "1"

    def draw(self, lo: float, mean: float, hi: float, style: str) -> Text:
        first, last = self._cell(lo), self._cell(hi)
        marks = ["─" if first <= cell <= last else " " for cell in range(self._cells)]
        if self.reference is not None:
            marks[self.reference] = "┼" if first <= self.reference <= last else "│"
        marks[self._cell(mean)] = "●"
        text = Text("".join(marks))
        text.stylize(style, first, last + 1)
        return text

    def _cell(self, value: float) -> int:
        share = max(value - self._low, 0) / (1 - self._low)
        return round(share * (self._cells - 1))
