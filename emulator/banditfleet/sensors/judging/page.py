"""What `judge` found, as one self-contained HTML page."""

from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from banditfleet.display import charts
from banditfleet.display.charts import Axis, Chart, Curve, Tile
from banditfleet.display.report import render, save
from banditfleet.sensors.judging import wording
from banditfleet.sensors.judging.assessment import Assessment, Sensor
from banditfleet.sensors.judging.middle import wrapped
from banditfleet.sensors.judging.notes import notes_on
from banditfleet_core.arrays import Floats, Ints

_TEMPLATE = Path(__file__).with_name("template.html")
_BINS = 400  # across a chart; each shows the lowest and the highest reading in its time
_MAX_CURVES = 40
_MAX_LANES = 40
_MAX_CARDS = 40
_MAX_TICKS = 6
_EPISODE_STYLE = "bad thin episodes"  # the style of a curve that shows only episodes
_TICKS = {  # pandas' frequencies, each with its length in seconds and its labels' format
    **{f"{n}s": (n, "%H:%M:%S") for n in (1, 5, 15, 30)},
    **{f"{n}min": (60 * n, "%H:%M") for n in (1, 2, 5, 15, 30)},
    **{f"{n}h": (3_600 * n, "%H:%M") for n in (1, 2, 3, 6, 12)},
    **{f"{n}D": (86_400 * n, "%-d %b") for n in (1, 2, 3, 4, 7, 10, 14)},
    **{f"{n}MS": (2_630_000 * n, "%b %Y") for n in (1, 2, 3, 6)},
    **{f"{n}YS": (31_560_000 * n, "%Y") for n in (1, 2, 5, 10, 100)},
}


class Card(NamedTuple):
    name: str
    status: str
    findings: list[str]
    chart: Chart


class Lane(NamedTuple):
    name: str
    bars: list[tuple[str, float, float]]  # a CSS class, and its ends in percent


def write_page(assessment: Assessment, path: Path) -> Path:
    places = {name: place for place, name in enumerate(assessment.sensors)}
    sensors = wording.worst_first(assessment)
    troubled = [(name, sensor) for name, sensor in sensors if _is_troubled(sensor)]
    whole = _Window(assessment, 0, len(assessment.found.median))
    title = assessment.log.columns.get("value", "reading")
    title += "'s rise per step" * assessment.found.table.has_rises
    statuses: list[str] = [sensor.status for _, sensor in sensors]
    answer = wording.answer(assessment)
    if statuses.count("faulty") == 1:
        answer.insert(1, f"It {wording.why_faulty(sensors[0][1])}.")
    drawn = [places[name] for name, _ in sensors[:_MAX_CURVES]]
    content = {
        "name": assessment.log.name,
        "version": version("banditfleet"),
        "answer": answer,
        "tiles": [Tile(f"{n:,}", each) for each in wording.STATUSES if (n := statuses.count(each))],
        "overview": _all_sensors(whole, title, drawn, whole.readings),
        "offsets": _all_sensors(whole, f"{title} less the median", drawn, assessment.found.offsets),
        "lanes": [Lane(name, whole.bars(places[name])) for name, _ in sensors[:_MAX_LANES]],
        "name_chars": max(len(name) for name, _ in sensors[:_MAX_LANES]),
        "cards": [
            Card(
                name,
                sensor.status,
                wording.findings(sensor),
                _close_up(assessment, title, places[name]),
            )
            for name, sensor in troubled[:_MAX_CARDS]
        ],
        "troubled": len(troubled),
        "headings": wording.HEADINGS,
        "rows": wording.table(assessment),
        "choices": wording.choices(assessment),
        "notes": notes_on(assessment),
    }
    return save(render(_TEMPLATE, content), path)


def _is_troubled(sensor: Sensor) -> bool:
    return sensor.status != "ok" or sensor.strays > sensor.compared / 20


class _Window:
    """Some steps of a log, put into the bins of a chart. Its x is in seconds from the first."""

    def __init__(self, assessment: Assessment, start: int, stop: int) -> None:
        self.assessment, self.steps, table = assessment, slice(start, stop), assessment.found.table
        first = min(int(times[0]) for times in assessment.log.times)
        self._origin = first + table.grid.step * int(table.places[start])
        self._step_s = table.grid.step / 1e9
        self._seconds: Floats = (table.places - table.places[start]) * self._step_s
        self._x = self._seconds[self.steps]
        self.axis = self._time_axis()
        self._width = max(self.axis.high / _BINS, self._step_s)
        self._starts: Ints = np.unique(self._x // self._width, return_index=True)[1]

    def readings(self, sensor: int) -> Floats:
        return self.as_read(self.assessment.found.table.values[sensor])

    def as_read(self, values: Floats) -> Floats:
        """Angles are drawn around their usual direction, so that north is no jump."""
        found = self.assessment.found
        return wrapped(values, found.scale.period) + found.table.zero

    def curve(self, label: str, values: Floats, style: str) -> Curve:
        """`values` is by step of the whole log. The line breaks only at a long gap."""
        lows, highs = (f.reduceat(values[self.steps], self._starts) for f in (np.fmin, np.fmax))
        x, lows, highs = (each[~np.isnan(lows)] for each in (self._x[self._starts], lows, highs))
        falling = np.diff(lows + highs, append=np.inf) < 0
        y = np.where(falling[:, None], np.c_[highs, lows], np.c_[lows, highs])
        gaps = np.diff(x, append=np.inf) > self._longest_gap(x)
        drawn = np.c_[np.ones(len(x), bool), lows < highs, gaps]
        points = np.c_[x, x + self._width / 2, x][drawn], np.c_[y, x * np.nan][drawn]
        return Curve(label, points[0].tolist(), points[1].tolist(), style)

    def chart(self, title: str, curves: list[Curve], periods: list[tuple[float, float]]) -> Chart:
        """A few wild readings run off the scale, so that they do not flatten the rest."""
        drawn = [curve for curve in curves if curve.y]
        # A curve of episodes often has many spikes, so only its middle half counts as usual.
        ends = ([25, 75] if curve.style == _EPISODE_STYLE else [5, 95] for curve in drawn)
        usual = np.array([*map(np.nanpercentile, (c.y for c in drawn), ends)] or np.zeros(1))
        low, high, room = usual.min(), usual.max(), np.ptp(usual) or np.inf
        shown = [y for curve in drawn for y in curve.y if low - room <= y <= high + room]
        return Chart(self.axis, charts.around(title, shown), drawn, periods=periods)

    def episodes(self, sensor: int) -> list[tuple[float, float]]:
        return [
            (self._seconds[span.start], self._seconds[-1 if span.lasts else span.stop])
            for span in self.assessment.spans[sensor]
        ]

    def bars(self, sensor: int) -> list[tuple[str, float, float]]:
        bars = [("active", *bar) for bar in self._times_with_readings(sensor)]
        episodes = zip(self.assessment.spans[sensor], self.episodes(sensor), strict=True)
        for span, bar in sorted(episodes, key=lambda each: each[0].grade == "faulty"):
            bars.append(("episode" if span.grade == "faulty" else "episode slight", *bar))
        return [(kind, self.axis.at(start), self.axis.at(end)) for kind, start, end in bars]

    def _times_with_readings(self, sensor: int) -> Iterator[tuple[float, float]]:
        x = self._x[~np.isnan(self.readings(sensor)[self.steps])]
        for part in np.split(x, np.flatnonzero(np.diff(x) > self._longest_gap(x)) + 1):
            if len(part):
                yield part[0], part[-1]

    def _longest_gap(self, x: Floats) -> float:
        return 4 * max(self._width, float(np.median(np.diff(x))) if len(x) > 1 else 0.0)

    def _time_axis(self) -> Axis:
        span, log = max(float(self._x[-1]), self._step_s), self.assessment.log
        first, last = (pd.Timestamp(log.moment(self._origin + int(s * 1e9))) for s in (0, span))
        frequency = next(key for key, (s, _) in _TICKS.items() if span / s <= _MAX_TICKS)
        seconds, form = _TICKS[frequency]
        # Ticks fall on round local times, so they are found with no zone, which is added after.
        wall = first.tz_localize(None)
        begin = wall.floor(frequency) if seconds < 86_400 else wall.normalize()
        ticks = pd.date_range(begin, last.tz_localize(None), freq=frequency)
        ticks = ticks.tz_localize(first.tz, ambiguous="NaT", nonexistent="NaT").dropna()
        labels = {
            (tick - first).total_seconds(): tick.strftime(
                "%-d %b" if seconds < 86_400 and tick == tick.normalize() else form
            )
            for tick in ticks[ticks >= first]
        }
        clock = self.assessment.clock
        return Axis(f"{clock(first, year=True)} to {clock(last, year=True)}", 0, span, labels)


def _all_sensors(
    window: _Window, title: str, sensors: list[int], values_of: Callable[[int], Floats]
) -> Chart:
    """A curve for each sensor, in another colour within its episodes."""
    sound: list[Curve] = []
    wrong: list[Curve] = []
    for sensor in sensors:
        values = values_of(sensor)
        within = np.zeros(len(values), bool)
        for span in window.assessment.spans[sensor]:
            within[span.steps] = True
        label = "" if sound else "each sensor"
        sound.append(window.curve(label, np.where(within, np.nan, values), "c0 thin crowd"))
        if within.any():
            label = "" if wrong else "in an episode"
            wrong.append(window.curve(label, np.where(within, values, np.nan), _EPISODE_STYLE))
    return window.chart(title, sound + wrong, [])


def _close_up(assessment: Assessment, title: str, sensor: int) -> Chart:
    """One sensor beside the median, around its episodes."""
    median = assessment.found.median
    start, stop = 0, len(median)
    if spans := assessment.spans[sensor]:
        start, stop = min(span.start for span in spans), spans[-1].steps.stop or stop
        room = max(stop - start, 100)
        start, stop = max(start - room, 0), min(stop + room, len(median))
    window = _Window(assessment, start, stop)
    curves = [
        window.curve("median of the sound sensors", window.as_read(median), "c0 thin"),
        window.curve("this sensor", window.readings(sensor), "bad thin"),
    ]
    return window.chart(title, curves, window.episodes(sensor))
