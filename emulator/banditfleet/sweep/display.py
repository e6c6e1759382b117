"""A sweep in the terminal. Names and values go in as `Text`, so that none is read as markup."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from banditfleet.scenario.names import listing
from banditfleet.sweep.fleet import FleetFigures
from banditfleet.sweep.result import Cell, Sweep, value_text

_MOST_MACHINES = 20


def show(sweep: Sweep) -> Iterator[RenderableType]:
    cells = sweep.cells
    if not cells:
        return
    yield _table(*sweep.table(), labels=len(sweep.grid.vary))
    yield Text(f"\n{sweep.caption}", "dim")
    yield from _fleet(sweep, cells) if sweep.grid.task == "fleet" else _covert(sweep, cells)


def _fleet(sweep: Sweep, cells: list[Cell]) -> Iterator[RenderableType]:
    figures = [cell.figures for cell in cells if isinstance(cell.figures, FleetFigures)]
    notes = ["Wronging is convicting an honest machine, or excluding one before it turns."]
    if any(variant.replayed for variant in sweep.grid.variants):
        notes.append("A trace's machines count as honest, weak ones too, unless given noise.")
    if sweep.grid.universal:
        notes.append("Universal regret is the highest over all placements of the faulty machines.")
    elif all(each.universal_regret for each in figures):
        notes.append("The machines differ only in noise, so regret is also the universal regret.")
    else:
        notes.append("Add --universal for the worst case over which machines are faulty.")
    yield Text("\n".join(notes), "dim")
    if len(sweep.grid.vary) == 0 and figures[0].worst_placement:
        yield Text(f"\nThe worst placement: {listing(figures[0].worst_placement)}")
    if len(sweep.grid.vary) == 0 and 1 < len(figures[0].machines) <= _MOST_MACHINES:
        rows = (
            [id, each.caught.text(".1%"), each.caught_at.text(",.0f") if each.caught_at else "-"]
            for id, each in figures[0].machines.items()
        )
        yield ""
        yield _table(["faulty machine", "caught", "median round"], *rows, labels=1)


def _covert(sweep: Sweep, cells: list[Cell]) -> Iterator[RenderableType]:
    from banditfleet.covert import Aggregate, Watch
    from banditfleet.covert.display import tables
    from banditfleet.sweep.covert import plan_of

    if any(isinstance(cell.figures, Aggregate) and cell.figures.undecided for cell in cells):
        yield Text("An undecided run counts only its steps up to max_steps or max_pulls.", "dim")
    for cell in cells:
        if isinstance(cell.figures, Aggregate) and (cell.warden or len(cells) == 1):
            watches: dict[Any, Watch] = {
                mode: Watch.model_validate(watch) for mode, watch in (cell.warden or {}).items()
            }
            settings = (f"{key} = {value_text(value)}" for key, value in cell.settings.items())
            yield Text("\n" * bool(cell.settings) + ", ".join(settings), "bold")
            yield tables(plan_of(sweep.grid, cell.settings), cell.figures, watches)


def _table(headings: Sequence[str], *rows: Sequence[str], labels: int) -> Table:
    """The first `labels` columns may fold, so that a narrow terminal cuts no figure short."""
    columns = (
        Column(Text(heading.replace(".", ".\n")), overflow="fold")
        if position < labels
        else Column(Text(heading.replace(" ", "\n")), justify="right", no_wrap=True)
        for position, heading in enumerate(headings)
    )
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for row in rows:
        texts = [Text(entry) for entry in row]
        for text in texts:
            text.highlight_regex(r"\n.*", "dim")
        table.add_row(*texts)
    return table
