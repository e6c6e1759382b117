"""The network's health."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

from banditfleet.report import axes
from banditfleet.report.charts import Chart, Tile, histogram
from banditfleet_agent.health import BINS_PER_DECADE, Health

_MOST_ROWS = 12
_HEADINGS = ["machine", "requests", "median", "resent", "repeats", "dropped"]


@dataclass(frozen=True)
class Network:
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
        Tile(f"{total.dropped:,}", "dropped messages"),
    ]
    links = [(id, link) for id, link in health.items() if id or link.dropped]
    links.sort(key=lambda item: (-item[1].dropped, -item[1].resends / max(item[1].requests, 1)))
    rows = [
        [
            id or "(outside the fleet)",
            f"{link.requests:,}",
            _quantile(link.round_trips, 0.5),
            *(f"{count:,}" for count in (link.resends, link.repeats, link.dropped)),
        ]
        for id, link in links[:_MOST_ROWS]
    ]
    chart = _chart(total.round_trips) if total.round_trips else None
    return Network(tiles, chart, [_HEADINGS, *rows], len(links))


def _chart(round_trips: Counter[int]) -> Chart:
    bins = range(min(round_trips), max(round_trips) + 1)
    edges = [_seconds(each) for each in (*bins, bins.stop)]
    counts = [round_trips[each] for each in bins]
    x, y = axes.decades("round trip", edges, _time), axes.around("replies", [0, 5, *counts])
    return Chart(x, y, [histogram("", edges, counts)])


def _quantile(round_trips: Counter[int], share: float) -> str:
    """The middle of the bin that it lies in, which is within 13% of it."""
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
