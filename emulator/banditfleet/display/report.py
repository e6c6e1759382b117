"""One self-contained HTML page about a run or a sweep. See docs/guides/reports.md."""

import json
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from banditfleet.display import charts, text
from banditfleet.display.charts import Chart, Tile, histogram
from banditfleet.display.sweep import sweep_page
from banditfleet.record.folder import DATABASE_FILE, SWEEP_FILE, Record, read
from banditfleet.scenario.plans import SCENARIO_FILE
from banditfleet.simulation.folder import read_sweep
from banditfleet.tasks import task_part
from banditfleet_agent.dispatcher import BINS_PER_DECADE, Health
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.files import cannot_write, expanded, replacing

REPORT_FILE = "report.html"

_TEMPLATES = Path(__file__).with_name("templates")
_MOST_ROWS = 12
_HEADINGS = ["machine", "requests", "median", "resent", "repeats", "invalid"]


class Report(Protocol):
    @property
    def TEMPLATE(self) -> Path: ...
    def page(self, record: Record) -> dict[str, Any]:
        """The template's variables."""


def write_report(folder: str | Path) -> Path:
    """Write report.html in the folder of a run or a sweep, finished or not. Returns its path."""
    folder = expanded(folder)
    if (folder / SWEEP_FILE).is_file():
        content = sweep_page(read_sweep(folder))
        content["version"] = json.loads((folder / SWEEP_FILE).read_bytes())["version"]
        page = _render_folder(_TEMPLATES / "sweep.html", folder, content)
    elif (folder / DATABASE_FILE).is_file():
        with read(folder) as record:
            facts = {
                "seed": record.plan.seed,
                "version": record.database.get("version"),
                "network": network(record.database.health()),
            }
            report: Report = task_part(record.plan.task_name, "report")
            page = _render_folder(report.TEMPLATE, folder, facts | report.page(record))
    else:
        raise InputError(
            f"{folder} is not the folder of a run or a sweep, since it has no {DATABASE_FILE} or "
            f"{SWEEP_FILE}. Name the one that `run` printed, or that `simulate` had as --out."
        )
    return save(page, folder / REPORT_FILE)


def render(template: Path, content: dict[str, Any]) -> str:
    environment = Environment(
        loader=FileSystemLoader([template.parent, _TEMPLATES]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(count="{:,}".format, counted=text.counted)
    return environment.get_template(template.name).render(content)


def save(page: str, path: Path) -> Path:
    try:
        with replacing(path) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise RunError(cannot_write(path, error)) from None
    return path


def _render_folder(template: Path, folder: Path, content: dict[str, Any]) -> str:
    try:
        scenario = (folder / SCENARIO_FILE).read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot read {folder / SCENARIO_FILE}: {error.strerror}.") from None
    # A report is made to be sent, so it has the folder's name and not its path.
    return render(template, content | {"name": folder.resolve().name, "scenario": scenario})


@dataclass(frozen=True)
class Network:
    """The network's health, which every run's page shows."""

    tiles: list[Tile]
    round_trips: Chart | None
    table: list[list[str]]  # the headings, and then the worst links
    links: int


def network(health: dict[str, Health]) -> Network:
    total = sum(health.values(), Health())
    tiles = [
        Tile(_quantile(total.round_trips, 0.5), "median round trip"),
        Tile(_quantile(total.round_trips, 0.99), "99th percentile"),
        Tile(f"{total.requests:,}", "requests"),
        Tile(f"{total.resends:,}", "resent"),
        Tile(f"{total.repeats:,}", "repeated replies"),
        Tile(_unanswered(total), "of sendings unanswered"),
        Tile(f"{total.dropped:,}", "invalid messages"),
    ]
    links = [(id, link) for id, link in health.items() if id or link.dropped]
    links.sort(key=lambda item: _trouble(item[1]), reverse=True)
    headings = _HEADINGS
    if total.clamped:
        tiles.append(Tile(f"{total.clamped:,}", "clamped readings"))
        headings = [*headings, "clamped"]
    rows = [
        [
            id or "(outside the fleet)",
            f"{link.requests:,}",
            _quantile(link.round_trips, 0.5),
            *(f"{count:,}" for count in (link.resends, link.repeats, link.dropped, link.clamped)),
        ][: len(headings)]
        for id, link in links[:_MOST_ROWS]
    ]
    chart = _chart(total.round_trips) if total.round_trips else None
    return Network(tiles, chart, [headings, *rows], len(links))


def _trouble(link: Health) -> tuple[float, ...]:
    return link.dropped, link.clamped, link.resends / max(link.requests, 1)


def _chart(round_trips: Counter[int]) -> Chart:
    bins = range(min(round_trips), max(round_trips) + 1)
    edges = [_seconds(each) for each in (*bins, bins.stop)]
    counts = [round_trips[each] for each in bins]
    x, y = charts.decades("round trip", edges, _time), charts.around("replies", [0, 5, *counts])
    return Chart(x, y, [histogram("", edges, counts)])


def _unanswered(link: Health) -> str:
    """The share of requests that were lost, or whose reply was.

    A resend that brought a second reply was needless. Each other resend stands for one loss.
    """
    sent = link.requests + link.resends
    return f"{max(link.resends - link.repeats, 0) / max(sent, 1):.1%}"


def _quantile(round_trips: Counter[int], share: float) -> str:
    """The middle of the histogram's bin that holds the quantile. That is right to within 13%."""
    bins, wanted = sorted(round_trips), share * round_trips.total()
    for each, so_far in zip(bins, accumulate(map(round_trips.__getitem__, bins)), strict=True):
        if so_far >= wanted:
            return _time(_seconds(each + 0.5))
    return "–"


def _seconds(position: float) -> float:
    return float(10 ** (position / BINS_PER_DECADE))


def _time(seconds: float) -> str:
    rounded = float(f"{seconds:.2g}")
    return f"{rounded:g} s" if rounded >= 1 else f"{1000 * rounded:g} ms"
