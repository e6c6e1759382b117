"""Joins the readings of several files, which may each hold one day, one sensor, or both.

Two files are of different sensors if they *clash*: under one name, they have different readings
for the same stretch of time. The sensors are then named after the files.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from itertools import pairwise

import numpy as np

from banditfleet.sensors.reading.cells import Times, zone_of
from banditfleet.sensors.reading.choice import bookkeeping, matching, shared_start
from banditfleet.sensors.reading.clocks import EXAMPLE_ZONE, was_never_set
from banditfleet.sensors.reading.columns import option
from banditfleet.sensors.reading.moments import moment
from banditfleet.sensors.reading.quantities import is_incidental, likeliest, quantity_of
from banditfleet.sensors.reading.sheet import printable
from banditfleet.sensors.reading.units import Readings, in_shared_units
from banditfleet_core.errors import InputError
from banditfleet_core.names import listing

_MONTHS = "january february march april may june july august september october november december"
_DATE = re.compile(
    r"(?<!\d)((19|20)\d\d([-_.]?[01]\d([-_.]?[0-3]\d([-_T ]?\d\d([-_.:h]?\d\d){0,2}Z?)?)?)?"
    r"|\d\d[-_.]\d\d[-_.](19|20)?\d\d)(?!\d)"
    rf"|(?<![a-z])({'|'.join(f'{m}|{m[:3]}' for m in _MONTHS.split())})(?![a-z])",
    re.I,
)
_ROTATED = re.compile(r"\.(log|csv|txt|jsonl?)[-._\d]*$", re.I)  # as in north.log.1
_MAX_REVISED = 2  # an export's first and last readings may be means of less than a whole step


@dataclass(eq=False)
class Part:
    """What one sheet holds."""

    name: str  # for messages
    route: tuple[str, ...]  # its folders and its stem
    readings: dict[str, Readings]  # by sensor or, in a wide table, by heading
    clock: Times  # with just the first and the last time
    columns: dict[str, str]


def merged(pieces: Sequence[Readings], notes: list[str]) -> Readings:
    """One sensor's readings, in one unit. A reading that several pieces have is taken once."""
    if len(pieces) == 1:
        return pieces[0]
    pieces = sorted(in_shared_units(pieces, notes), key=lambda piece: piece.times[0])
    unit = max(pieces, key=lambda piece: (bool(piece.unit), len(piece.times))).unit
    if odd := {piece.unit for piece in pieces} - {unit, ""}:
        notes.append(f"Skipped the readings in {listing(sorted(odd))} among those in {unit}.")
        pieces = [piece for piece in pieces if piece.unit not in odd]
    times = np.concatenate([piece.times for piece in pieces])
    values = np.concatenate([piece.values for piece in pieces])
    if any(later.times[0] <= earlier.times[-1] for earlier, later in pairwise(pieces)):
        origins = np.repeat(np.arange(len(pieces)), [len(piece.times) for piece in pieces])
        order = np.lexsort((values, times))
        is_new = np.r_[True, (np.diff(times[order]) != 0) | (np.diff(values[order]) != 0)]
        first_origin = origins[order][is_new][np.cumsum(is_new) - 1]
        kept = np.sort(order[origins[order] == first_origin])
        kept = kept[np.argsort(times[kept], kind="stable")]
        times, values = times[kept], values[kept]
    return Readings(times, values, unit, pieces[0].caption)


def shared_zone(parts: Sequence[Part]) -> tzinfo | None:
    """Raises InputError if the files' times cannot be laid on one line."""
    earliest, *others = sorted(parts, key=lambda part: part.clock.ns[0])
    start, end = earliest.clock.ns
    for part in others:
        if was_never_set(start, end, part.clock.ns[0]):
            raise InputError(
                f"{earliest.name}: its times begin on {moment(start, None):%Y-%m-%d}, as if its "
                f"clock was never set, unlike those of {part.name}; correct them, or leave the "
                "file out"
            )
        end = max(end, part.clock.ns[1])
    first = parts[0]
    for part in parts:
        if _zone_in_words(part) != _zone_in_words(first):
            raise InputError(
                f"{part.name}: its times have {_zone_in_words(part)}, and those of {first.name} "
                f"have {_zone_in_words(first)}; name the zone, as in {option('zone', EXAMPLE_ZONE)}"
            )
    if all(part.clock.zone == parts[0].clock.zone for part in parts):  # not every zone hashes
        return first.clock.zone
    ends = (moment(ns, part.clock.zone) for part in parts for ns in part.clock.ns)
    return zone_of({int(end.timestamp() * 1e9): end.utcoffset() for end in ends})


def _zone_in_words(part: Part) -> str:
    return "an offset" if part.clock.zone else part.clock.abbreviation or "no zone"


def join(
    place: str, parts: Sequence[Part], globs: Sequence[str], notes: list[str]
) -> tuple[dict[str, Readings], list[str]]:
    """The readings of each sensor, and the globs that are still to be applied to their names."""
    values = {part.columns["value"] for part in parts if "machine" in part.columns}
    if len({*map(quantity_of, values)} - {""}) > 1:
        raise InputError(
            f"{place}: the files hold different things, {listing(sorted(values))}; "
            f"give {option('value', likeliest(sorted(values)))}"
        )
    owners = next((each for each in _namings(parts) if not _any_clash(parts, each)), None)
    owners = owners or [part.name for part in parts]
    held = defaultdict[str, dict[str, list[Readings]]](dict)  # by owner, and by name within it
    for part, owner in zip(parts, owners, strict=True):
        for name, readings in part.readings.items():
            held[owner].setdefault(name, []).append(readings)
        part.readings = {}
    by_owner = _merge_each(held, notes)
    if len(by_owner) == 1:
        return by_owner.popitem()[1], list(globs)

    names = [name for own in by_owner.values() for name in own]
    shared = {name for name, count in Counter(names).items() if count > 1}
    own_names = [name for name in names if not is_incidental(name)]
    if own_names and shared.isdisjoint(own_names):  # the headings tell the sensors apart after all
        return _named(by_owner, lambda name: name in shared), list(globs)
    if not any("machine" in part.columns for part in parts):
        by_owner, globs = _one_column_each(place, by_owner, globs, notes, parts[0].clock.dated)
    if any(len(own) > 1 for own in by_owner.values()):
        return _named(by_owner, lambda _: True), list(globs)
    return {
        owner: readings._replace(caption=name if quantity_of(name) else "")
        for owner, own in by_owner.items()
        for name, readings in own.items()
    }, list(globs)


def _merge_each(
    held: dict[str, dict[str, list[Readings]]], notes: list[str]
) -> dict[str, dict[str, Readings]]:
    """Sensors with equal times share one array of them. Each piece is freed once it is merged."""
    found = defaultdict[str, dict[str, Readings]](dict)
    last = None
    for owner, own in held.items():
        for name in list(own):
            readings = merged(own.pop(name), notes)
            if last is not None and (
                readings.times is last or np.array_equal(readings.times, last)
            ):
                readings = readings._replace(times=last)
            found[owner][name], last = readings, readings.times
    return dict(found)


def _named(
    by_owner: dict[str, dict[str, Readings]], needs_owner: Callable[[str], bool]
) -> dict[str, Readings]:
    return {
        f"{owner} {name}" if needs_owner(name) else name: readings
        for owner, own in by_owner.items()
        for name, readings in own.items()
    }


def _one_column_each(
    place: str,
    by_owner: dict[str, dict[str, Readings]],
    globs: Sequence[str],
    notes: list[str],
    dated: bool,
) -> tuple[dict[str, dict[str, Readings]], list[str]]:
    """Keeps the columns that globs pick, or else each file's only column of readings.

    A glob that matches a file's name picks files. Those that match nothing are given back.
    """
    headings = list(dict.fromkeys(name for own in by_owner.values() for name in own))
    of_files = [glob for glob in globs if matching(by_owner, [glob])]
    of_columns = [glob for glob in globs if glob not in of_files and matching(headings, [glob])]
    chosen, left_out = {}, set()
    for owner in matching(by_owner, of_files or ["*"]):
        own = by_owner[owner]
        names = matching(own, of_columns or ["*"])
        if not of_columns and len(names) > 1:
            books = bookkeeping(own)
            names = [name for name in names if name not in books] or names
            names = [name for name in names if not is_incidental(name)] or names
            left_out |= own.keys() - names
            if len(names) > 1:
                names.sort(key=lambda name: _only_rises(own[name]))  # a counter is no example
                raise _which_column(place, names, dated)
        if not names:
            notes.append(f"Left out {owner}, since --only picks none of its columns.")
        chosen[owner] = {name: own[name] for name in names}
    if left_out:
        notes.append(f"Left out of the files: {listing(sorted(left_out))}. --value picks a column.")
    unmatched = [glob for glob in globs if glob not in of_files + of_columns]
    return chosen, unmatched or ["*"] * bool(globs)


def _only_rises(readings: Readings) -> bool:
    return bool(np.mean(np.diff(readings.values, prepend=-np.inf) > 0) > 0.95)


def _which_column(place: str, headings: list[str], dated: bool) -> InputError:
    fix = f"give {option('value', likeliest(headings))}"
    if not dated:
        return InputError(
            f"{place}: the files have no dates to be joined by; judge them one at a time or, if "
            f"each is one sensor's and they began together, {fix}"
        )
    return InputError(
        f"{place}: the files cover the same times, so each is taken for one sensor's, and any of "
        f"{listing(headings)} could hold its readings; {fix}"
    )


def _namings(parts: Sequence[Part]) -> Iterator[list[str]]:
    """Ways to name each file's sensor, beginning with those that join the most files."""
    shared = len(shared_start([part.route for part in parts]))
    routes = [part.route[min(shared, len(part.route) - 1) :] for part in parts]
    dateless = [[_DATE.sub("", _ROTATED.sub("", each)) for each in route] for route in routes]
    yield [""] * len(parts)
    if all(len(route) > 1 for route in routes):
        for each in dateless, routes:
            yield [_name(route[:1]) for route in each]
            yield [_name(route[:-1]) for route in each]
    for each in dateless, routes:
        yield [_name([re.sub(r"[ (]*\d+\)?$", "", route[-1])]) for route in each]
        yield [_name(route[-1:]) for route in each]
        yield [_name(route) for route in each]


def _name(words: Iterable[str]) -> str:
    trimmed = (re.sub(r"([-_. ])[-_. ]+", r"\1", word).strip("-_. ") for word in words)
    return printable("/".join(filter(None, trimmed)))


def _any_clash(parts: Sequence[Part], owners: Sequence[str]) -> bool:
    if "" in owners and any(owners):  # a file would be left with no name
        return True
    pieces = defaultdict(list)
    for part, owner in zip(parts, owners, strict=True):
        for name, readings in part.readings.items():
            pieces[owner, name].append(readings)
    for own in pieces.values():
        reaching: list[Readings] = []  # the earlier pieces that last until this one begins
        for piece in sorted(own, key=lambda each: each.times[0]):
            reaching = [each for each in reaching if each.times[-1] >= piece.times[0]]
            if any(_clash(each, piece) for each in reaching):
                return True
            reaching.append(piece)
    return False


def _clash(one: Readings, other: Readings) -> bool:
    one, other = (each.without_gaps() for each in in_shared_units([one, other], []))
    within = (other.times >= one.times[0]) & (other.times <= one.times[-1])
    # As complex numbers, pairs of a time and a value can be looked up at once.
    pairs, others = ((each.times - one.times[0]) + 1j * each.values for each in (one, other))
    different = np.count_nonzero(~np.isin(others[within], pairs))
    return bool(different > min(_MAX_REVISED, len(other.times) // 2))
