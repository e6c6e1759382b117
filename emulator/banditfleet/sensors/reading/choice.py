"""Chooses, among a log's columns or names, the sensors that measure one quantity.

A name only raises a suspicion. A sensor is left out if its readings bear that out: they neither
follow the others' nor look like those of a broken sensor.
"""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise, takewhile
from typing import TypeVar

import numpy as np

from banditfleet.sensors.reading.columns import option
from banditfleet.sensors.reading.quantities import (
    DEVICE_HEALTH,
    MIN_SENSORS,
    TECHNICAL,
    likeliest,
    quantity_of,
    suggests_bookkeeping,
)
from banditfleet.sensors.reading.series import correlation
from banditfleet.sensors.reading.units import Readings
from banditfleet_core.arrays import Floats
from banditfleet_core.errors import InputError
from banditfleet_core.names import listing

_STATISTIC = re.compile(
    r"average|avg|mean|median|min(imum)?|max(imum)?|sum|total|st\.?d(ev)?", re.I
)
_STATISTIC_SUFFIX = re.compile(r"(.{2,}?)(?:[ _.](?i:std|sd|max|min)|Std|Max|Min)")
_SERIAL = re.compile(r"[\da-f]{6}|([\da-f]{2}:){2}", re.I)  # its letters mean nothing
_OF_A_SENSOR = "a statistic of one sensor"  # as T1_Max is of T1
_INCIDENTAL = {*DEVICE_HEALTH, "position", _OF_A_SENSOR}
_REST_AT_ZERO = {"rain", "on or off"}
_ERROR_CODES = [-127, -99.9, -999, -999.9, -9999, 9999, -32768, 32767, 65535]
_PLAUSIBLE_CODES = [85, -99, 255, 999, 1023, 4095]  # also a usual charge, signal or pressure
_SAMPLE = 2_000  # readings
_PEERS = 5  # a sensor is compared with this many others
_STRETCHES = 16
_MOST_NAMES = 100  # in a note

_Sequence = TypeVar("_Sequence", str, tuple[str, ...])


def matching(names: Iterable[str], globs: Sequence[str]) -> list[str]:
    return [n for n in names if n in globs or any(fnmatch.fnmatchcase(n, glob) for glob in globs)]


def shared_start(sequences: Sequence[_Sequence]) -> _Sequence:
    first, last = min(sequences), max(sequences)
    count = sum(
        1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    )
    return first[:count]


def choose_sensors(
    place: str, every: Mapping[str, Readings], globs: Sequence[str], notes: list[str], *, wide: bool
) -> list[str]:
    """Those that the globs match, or else those of the one quantity that enough measure."""
    for glob in globs:
        if not matching(every, [glob]):
            raise InputError(f"{place}: --only {glob!r} matches none of {listing(every)}")
    names = matching(every, globs) if globs else list(every)
    if wide:
        books = [name for name in bookkeeping({n: every[n] for n in names}) if name not in globs]
        names = _leave_out(names, books, "count or label the rows", notes)
    if not globs:
        names = _leave_out(names, _summaries(names, every), "sum up the other columns", notes)
        others = _other_quantities(place, names, every)
        names = _leave_out(names, others, "measure something else", notes)
        if doubted := _doubted(names, every):
            notes.append(
                f"Taken for sensors, though their names suggest something else: {listing(doubted)}."
                " --only chooses the sensors."
            )
    by_unit = _grouped({name: every[name].unit for name in names if every[name].unit})
    if len(by_unit) > 1:
        units = listing(f"{members[0]} in {unit}" for unit, members in by_unit.items())
        if not globs:
            only = _only([max(by_unit.values(), key=len)], every)
            raise InputError(
                f"{place}: the sensors have different units, such as {units}; convert them, or "
                f"choose those of one unit with --only, such as {only}"
            )
        notes.append(f"The sensors are compared in spite of their units: {units}.")
    return names


def bookkeeping(columns: Mapping[str, Readings]) -> list[str]:
    """The columns that number the rows, repeat their time, or hold an id or a state."""
    counters, labels = [], []
    for name, readings in columns.items():
        is_suspect = suggests_bookkeeping(name)
        first = readings.values[: _SAMPLE if is_suspect else 12]
        steps = np.diff(first := first[~np.isnan(first)])
        if len(steps) < 3:
            continue
        is_whole = not (first % 1).any()
        rises = np.mean(steps >= 0) > 0.95 and np.mean(steps > 0) > 0.5
        is_unix = rises and any(1 <= first[0] / 1000**power < 2 for power in (3, 4, 5, 6))
        if is_unix or (is_whole and (np.all(steps == 1) or np.all(steps == -1))):
            is_steady = is_unix or np.mean(np.diff(readings.values[:_SAMPLE]) == steps[0]) > 0.9
            counters += [name] * bool(is_steady)
        if is_suspect and name not in counters:
            peers = _peers(columns, [each for each in columns if not suggests_bookkeeping(each)])
            is_label = is_whole and len(np.unique(readings.without_gaps().values)) <= 8
            if (rises or is_label) and not _is_sensor(readings, peers, ""):
                labels.append(name)
    # Meters may count up in step, too.
    if sum(not suggests_bookkeeping(name) for name in counters) >= MIN_SENSORS:
        counters = list(filter(suggests_bookkeeping, counters))
    return [name for name in columns if name in counters or name in labels]


def _leave_out(names: list[str], others: Collection[str], why: str, notes: list[str]) -> list[str]:
    if not others or len(others) == len(names):
        return names
    notes.append(
        f"Left out, since they {why}: {listing(sorted(others), _MOST_NAMES)}. "
        "--only chooses the sensors."
    )
    return [name for name in names if name not in others]


def _is_statistic(name: str, names: Collection[str]) -> bool:
    """Where several columns are called "mean", each is one sensor's."""
    return bool(_STATISTIC.fullmatch(name)) and f"{name} (2)" not in names


def _summaries(names: Sequence[str], every: Mapping[str, Readings]) -> list[str]:
    """The columns with a name such as "mean" that are indeed a statistic of the others."""
    suspects = [name for name in names if _is_statistic(name, every)]
    sensors = [name for name in names if name not in suspects]
    if not suspects or len(sensors) < MIN_SENSORS:
        return []
    sensors = max(_grouped({name: quantity_of(name) for name in sensors}).values(), key=len)
    found = []
    for name in suspects:
        own = _sample(every[name])
        table = np.array([np.interp(own.times, *every[n].without_gaps()[:2]) for n in sensors])
        digit = next((10.0**-n for n in range(9) if np.all(own.values.round(n) == own.values)), 0)
        statistics = [
            f(table, axis=0) for f in (np.mean, np.median, np.min, np.max, np.sum, np.std)
        ]
        statistics.append(np.std(table, axis=0, ddof=int(len(table) > 1)))
        fits = np.isclose(statistics, own.values, rtol=1e-6, atol=0.51 * digit)
        if np.ptp(own.values) and fits.mean(axis=1).max() > 0.8:
            found.append(name)
    return found


def _doubted(names: Sequence[str], every: Mapping[str, Readings]) -> list[str]:
    """The sensors that may be broken, or else be what their names suggest."""
    usual = {"", "temperature", Counter(map(quantity_of, names)).most_common(1)[0][0]}
    odd = {name for name in names if quantity_of(name) not in usual or suggests_bookkeeping(name)}
    peers = _peers(every, [name for name in names if name not in odd])
    return [
        name
        for name in names
        if peers and name in odd
        if quantity_of(name) in TECHNICAL or not any(_follows(every[name], each) for each in peers)
    ]


def _other_quantities(place: str, names: Sequence[str], every: Mapping[str, Readings]) -> list[str]:
    """The names to leave out. Raises InputError if no one quantity stands out."""
    groups = _grouped(_kinds(names, every))
    # A sensor whose name tells nothing may measure anything, and most often temperature.
    if len(unknown := groups.pop("", [])) >= MIN_SENSORS:
        groups["temperature"], unknown = [*unknown, *groups.get("temperature", [])], []
    if not groups:
        return []

    def rank(kind: str) -> tuple[bool, int, bool]:
        is_enough = len(groups[kind]) >= MIN_SENSORS and kind not in _INCIDENTAL
        return is_enough, len(groups[kind]), kind == "temperature"

    main = max(groups, key=rank)
    if len(groups[main]) == 1 and main != "temperature":
        main = ""  # no name stands out, so each is compared with the rest
    apart: dict[str, list[str]] = {}
    for kind, members in groups.items():
        if kind == main:
            continue
        pack = groups.get(main, []) + unknown if main else [n for n in names if n not in members]
        peers, is_group = _peers(every, pack), len(members) >= MIN_SENSORS
        some = members[:: len(members) // 20 + 1]
        unlike = [name for name in some if pack and not _is_sensor(every[name], peers, kind)]
        is_plain = kind == _OF_A_SENSOR or ({kind, main} & TECHNICAL and kind not in _INCIDENTAL)
        # Names can form a family by chance, so its members must also read alike.
        is_kind = kind == quantity_of(members[0]) or _hold_together(_peers(every, members))
        if is_group and (is_plain or (is_kind and 2 * len(unlike) > len(some))):
            apart[kind] = members
        elif unlike and not is_group:
            apart[kind] = unlike

    others = [name for members in apart.values() for name in members]
    rivals = [apart[kind] for kind in apart if rank(kind)[0]]
    if rivals or (others and len(names) - len(others) < MIN_SENSORS):
        examples = listing(likeliest(members) for members in groups.values())
        problem = f"{place}: the sensors measure different things, by names such as {examples}"
        if not rivals:
            raise InputError(
                f"{problem}, and no three measure the same; add the other sensors' files, name "
                "the column of sensors with --machine, or compare them anyway with --only '*'"
            )
        peers = _peers(every, groups[main])
        alike = [
            name
            for name in names
            if name in groups[main]
            or (name not in others and any(_follows(every[name], peer) for peer in peers))
        ]
        named = [name for name in alike if quantity_of(name) == main]
        only = _only([alike, *[named] * (len(named) >= MIN_SENSORS), *rivals], every)
        raise InputError(f"{problem}; choose those of one kind with --only, such as {only}")
    return others


def _kinds(names: Sequence[str], every: Mapping[str, Readings]) -> dict[str, str]:
    """What each name suggests. Names of one kind get the same text, and "" tells nothing."""
    captions = {name: every[name].unit or every[name].caption for name in names}
    has_usual_caption = max(Counter(captions.values()).values()) >= MIN_SENSORS
    patterns = {name: re.sub(r"\d+", "#", name) for name in names}  # as of Spd40m and Spd60m
    counts = Counter(patterns[name] for name in names if not _SERIAL.search(name))
    families = {pattern for pattern, count in counts.items() if count >= MIN_SENSORS}
    of_a_sensor = {
        name
        for name in names
        if (match := _STATISTIC_SUFFIX.fullmatch(name))
        and any(match[1] + end in every for end in ("", "Avg", "_Avg", "_avg", "_mean", " mean"))
    }

    def kind(name: str) -> str:
        if name in of_a_sensor and len(of_a_sensor) >= MIN_SENSORS:
            return _OF_A_SENSOR
        if _is_statistic(name, every):
            return name
        if quantity := quantity_of(name) or quantity_of(captions[name]):
            return quantity
        family = patterns[name] if patterns[name] in families and len(families) > 1 else ""
        return f"{captions[name] if has_usual_caption else ''}{family}"

    return {name: kind(name) for name in names}


def _grouped(keys: Mapping[str, str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, key in keys.items():
        groups[key].append(name)
    return dict(groups)


def _only(choices: Sequence[list[str]], names: Collection[str]) -> str:
    """Options that pick just one of these lists: a single glob, or else the first list's names."""
    globs = [(f"*{word}*", each) for each in choices for word in re.findall(r"[^\W\d_]+", each[0])]
    for members in choices:
        start = shared_start(members)
        end = shared_start([name[::-1] for name in members])[::-1]
        globs += [(glob, members) for glob in (f"{start}*", f"*{end}")]
        globs += [(start.ljust(len(members[0]), "?"), members)] * bool(start)
    for glob, members in globs:
        if {*matching(names, [glob])} == {*members}:
            return option("only", glob)
    return " ".join(option("only", name) for name in choices[0])


# What the readings show


def _peers(every: Mapping[str, Readings], names: Sequence[str]) -> list[Readings]:
    return [every[name].without_gaps() for name in names[:: len(names) // (_PEERS + 1) + 1]]


def _sample(readings: Readings) -> Readings:
    times, values, *_ = readings.without_gaps()
    every = len(times) // _SAMPLE + 1
    return Readings(times[::every], values[::every])


def _is_sensor(readings: Readings, peers: Sequence[Readings], kind: str) -> bool:
    """Whether these could be the readings of a sensor like its peers, be it sound or broken."""
    values = readings.without_gaps().values[:_SAMPLE]
    if any(_follows(readings, peer) for peer in peers):
        return True
    codes = [*_ERROR_CODES, *([] if kind in TECHNICAL else _PLAUSIBLE_CODES)]
    if kind not in _REST_AT_ZERO:
        codes.append(0)
    if np.isin(_sample(readings).values, codes).mean() > 0.95:
        return True
    if kind in TECHNICAL | _REST_AT_ZERO or not peers or not len(values):
        return False
    low, high = np.median([np.quantile(_sample(peer).values, [0, 1]) for peer in peers], axis=0)
    if np.ptp(values) == 0:  # stuck, if the others have been near that value
        return bool(low - (high - low) <= values[0] <= high + (high - low))
    is_loud = 4 * values.std() > (high - low) / 10 and len(np.unique(values)) > 8
    return bool(is_loud and correlation(values[1:], values[:-1]) < 0.5)  # noise


def _hold_together(members: Sequence[Readings]) -> bool:
    """Whether most of them rise and fall with the next."""
    pairs = [(_sample(one), other) for one, other in pairwise(members)]
    likeness = [correlation(a.values, np.interp(a.times, b.times, b.values)) for a, b in pairs]
    return 2 * sum(each > 0.8 for each in likeness) >= len(likeness)


def _follows(readings: Readings, peer: Readings) -> bool:
    """Whether it moves with the peer throughout, or reads like it for a stretch."""
    times, own, *_ = _sample(readings)
    other = np.interp(times, peer.times, peer.values, left=np.nan, right=np.nan)
    both = ~np.isnan(other) & ~np.isin(own, _ERROR_CODES + _PLAUSIBLE_CODES)
    if both.sum() < 4:
        return False
    # Without their extremes, since one spike would outweigh all else.
    own, other = (np.clip(x[both], *np.quantile(x[both], [0.05, 0.95])) for x in (own, other))
    span = np.ptp(other)
    noise = np.abs(np.diff(peer.values[:_SAMPLE])).mean() if len(peer.values) > 1 else 0.0

    def swings_alike(a: Floats, b: Floats) -> bool:
        return bool(a.std() <= 3 * b.std() and b.std() <= 3 * a.std())

    if swings_alike(own, other):
        if np.median(np.abs(own - other)) <= max(span / 10, min(3 * noise, span)):
            return True
        is_in_reach = abs(own.mean() - other.mean()) < 2 * (abs(other.mean()) + span)
        if is_in_reach and correlation(own, other) > 0.8:
            return True
    count = min(max(len(own) // 16, 1), _STRETCHES)
    return any(
        np.median(np.abs(a - b)) <= span / 10 and swings_alike(a, b) and correlation(a, b) > 0.8
        for a, b in zip(np.array_split(own, count), np.array_split(other, count), strict=True)
    )
