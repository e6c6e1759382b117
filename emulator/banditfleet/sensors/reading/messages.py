"""Makes sheets of logs with a message on each line: JSON Lines, and mosquitto_sub's output."""

import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import chain, islice

import numpy as np
import pandas as pd
from pydantic_core import from_json

from banditfleet.sensors.reading.cells import Cells, is_number, is_time, is_unix_time
from banditfleet.sensors.reading.columns import option
from banditfleet.sensors.reading.quantities import MIN_SENSORS, is_incidental, likeliest
from banditfleet.sensors.reading.sheet import (
    MAX_COLUMNS,
    FrameSheet,
    NoLogError,
    Sheet,
    check_size,
    printable,
)
from banditfleet_core.arrays import Ints
from banditfleet_core.errors import InputError
from banditfleet_core.names import listing, nearest

MAX_NESTING = 20

_FIRST_LINES = 1_000  # they tell the format; a broker first sends all its retained messages
_BARE = "value"  # the key of a payload that is just a number
_OBJECT = re.compile(rb'\s*(\[\s*)?\{\s*"')
_DECODER = json.JSONDecoder()
_LEAVES = frozenset({str, int, float, bool})

_Streams = Mapping[tuple[str, str], dict[int, object]]
"""By topic and key, the values by the number of their message."""


def sheet_of_json_lines(name: str, text: bytes) -> Sheet | None:
    """None if the text is no JSON."""
    first = list(islice(io.BytesIO(text), 5))  # the very first may be cut
    objects = sum(bool(_OBJECT.match(line)) for line in first)
    return _json_lines(name, text) if _OBJECT.match(text) or 2 * objects > len(first) else None


def sheet_of_mqtt(name: str, data: bytes, value: str | None, machine: str | None) -> Sheet | None:
    """None if the lines are no messages. `value` and `machine` name keys of their payloads."""
    if b"{" not in data and b";" not in data:  # `_are_mqtt` looks for one of these
        return None
    first = [line[:200].decode(errors="ignore") for line in islice(io.BytesIO(data), _FIRST_LINES)]
    for separator in ";\t|, ":
        if _are_mqtt(first, separator):
            return _mqtt(
                name, data.decode("utf-8-sig", errors="replace"), separator, value, machine
            )
    return None


def _flat(text: str) -> dict[str, object]:
    """A JSON object's values by their dotted keys. Raises ValueError if it is damaged."""
    try:
        found = from_json(text)
    except ValueError:
        return _leniently_flat(text)
    return _flat_object(found)


def _leniently_flat(text: str) -> dict[str, object]:
    """Python's own parser is slower, but allows other text after the object."""
    try:
        flat = _flat_object(_DECODER.raw_decode(text)[0])
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if "\\u" in text:
        json.dumps(flat, ensure_ascii=False).encode()  # half a surrogate pair is no text
    return flat


def _flat_object(found: object) -> dict[str, object]:
    if not isinstance(found, dict):
        raise ValueError("no object")
    return found if _LEAVES.issuperset(map(type, found.values())) else flattened(found)


def flattened(tree: dict[str, object] | list[object]) -> dict[str, object]:
    """Its values by their dotted keys, less any null. Raises ValueError if it nests too deeply."""
    flat: dict[str, object] = {}
    _add_leaves(flat, tree, "", MAX_NESTING)
    return flat


def _add_leaves(
    flat: dict[str, object], tree: dict[str, object] | list[object], prefix: str, depth: int
) -> None:
    if not depth:
        raise ValueError("nested too deeply")
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(value, (dict, list)):
            _add_leaves(flat, value, f"{prefix}{key}.", depth - 1)
        elif value is not None:
            flat[f"{prefix}{key}"] = value


def _json_lines(name: str, text: bytes) -> Sheet:
    records, lines, damaged = [], [], []
    for number, line in enumerate(io.BytesIO(text), 1):
        try:
            if line := line.strip():
                records.append(_flat(line.decode()))
                lines.append(number)
        except ValueError:
            damaged.append(number)
    if len(damaged) > len(records):
        raise NoLogError(
            f"{name}, line {damaged[0]}: no whole JSON object of up to {MAX_NESTING} levels; "
            "write one on each line, as jq -c '.[]' does with an array"
        )
    sheet = _table(name, records, lines)
    sheet.note_skipped(damaged, "row", "with damaged JSON")
    return sheet


def _table(name: str, records: list[dict[str, object]], lines: Ints | list[int]) -> Sheet:
    keys = dict.fromkeys(chain.from_iterable(records))
    if len(keys) > MAX_COLUMNS:
        raise NoLogError(f"{name}: more than {MAX_COLUMNS:,} keys; keep fewer")
    check_size(f"{name}, as a table", 8 * len(keys) * len(records))
    # As objects, since pandas would turn the id 17 into 17.0 if one line lacks it.
    return FrameSheet(name, pd.DataFrame(records, columns=list(keys), dtype=object), lines)


def _are_mqtt(lines: list[str], separator: str) -> bool:
    """Whether they are a time, a topic and a payload, and no ordinary table of three columns."""
    messages = [
        parts
        for line in lines
        if ("{" in line or separator == ";") and len(parts := line.split(separator, 2)) == 3
        if re.search(r"[^\W\d]", parts[1]) and (is_unix_time(parts[0]) or is_time(parts[0]))
    ]
    if any(payload.startswith("{") for _, _, payload in messages):
        return True
    has_header = not messages or not lines[0][:1].isdigit()
    is_wider = 2 * sum(separator in payload for _, _, payload in messages) > len(messages)
    return not has_header and not is_wider and any("/" in topic for _, topic, _ in messages)


def _mqtt(name: str, text: str, separator: str, wanted: str | None, machine: str | None) -> Sheet:
    """A long table of one key's values, in which the topic names the sensor.

    If the payloads tell the sensors apart instead, it is a table of all their keys.
    """
    naming = {*machine.lower().split("+")} if machine and machine != "topic" else set()
    mark = re.escape(separator)
    # What precedes the first message, and then each one's time, topic and payload.
    parts = re.split(rf"\n(\d[-+:./\dTZ ]{{7,40}}){mark}([^{mark}\n]+){mark}", f"\n{text}")
    times = np.array(parts[1::3], object)
    lines = np.cumsum([part.count("\n") + 1 for part in parts[:-1:3]], dtype=np.int64)
    streams = defaultdict[tuple[str, str], dict[int, object]](dict)
    damaged = []
    for number, (topic, payload) in enumerate(zip(parts[2::3], parts[3::3], strict=True)):
        payload = payload.strip()  # it may take several lines
        try:
            is_json = payload.startswith("{")
            values = _flat(payload) if is_json else {_BARE: payload.partition("\n")[0]}
        except ValueError:
            damaged.append(lines[number])
            continue
        has_unit = values.get("TempUnit") in ("C", "F")  # as Tasmota's have
        for key, value in values.items():
            if has_unit and key.endswith("Temperature"):
                value = f"{value} °{values['TempUnit']}"
            if not isinstance(value, str) or is_number(value) or key.lower() in naming:
                streams[topic, key][number] = value
    del parts
    if not streams:
        raise NoLogError(f"{name}: no payload holds a number; subscribe to the sensors' topics")

    regular = {topic for (topic, _), own_rows in streams.items() if len(own_rows) > 2}
    if naming or (len(regular) == 1 and not wanted and len(_likely_keys(streams)) > 1):
        sheet = _whole_payloads(name, streams, times, lines, with_topic=bool(naming))
        sheet.note_skipped(damaged, "row", "with damaged JSON")
        return sheet

    key = wanted or _shared_key(name, streams)
    chosen = [each for each in streams if _is_picked(*each, key)]
    if not chosen:
        keys = _keys(streams)
        raise NoLogError(
            f'{name}: no payload has a number under "{key:.100}", only under {listing(keys)}; '
            f"give {option('value', nearest(key, keys) or likeliest(keys))}"
        )
    keys_of = Counter(topic for topic, _ in chosen)
    sensors = [f"{topic} {own}" if keys_of[topic] > 1 else topic for topic, own in chosen]
    picked = [streams[each] for each in chosen]
    numbers = np.fromiter(chain.from_iterable(picked), np.int64)
    columns = [
        times[numbers],
        np.repeat(np.array(sensors, object), [*map(len, picked)]),
        np.fromiter(chain.from_iterable(each.values() for each in picked), object),
    ]
    order = np.argsort(numbers, kind="stable")
    table = np.array([column[order] for column in columns]).T
    frame = pd.DataFrame(table, columns=["time", "topic", key], dtype=object)
    sheet = FrameSheet(name, frame, lines[numbers[order]])
    sheet.roles = dict(zip(("time", "machine", "value"), sheet.headings, strict=True))
    sheet.note_skipped(damaged, "row", "with damaged JSON")
    if others := sorted(map(printable, regular - keys_of.keys())):
        sheet.note(f'Left out, since they have no "{key}": {listing(others)}.')
    if not wanted and (
        unused := {own for topic, own in streams.keys() - chosen if topic in keys_of}
    ):
        names = listing(sorted(map(printable, unused)))
        sheet.note(f'The readings are those under "{key}", not {names}.')
    return sheet


def _whole_payloads(
    name: str, streams: _Streams, times: Cells, lines: Ints, *, with_topic: bool
) -> Sheet:
    records: dict[int, dict[str, object]] = {}
    for (topic, key), values in streams.items():
        origin = {"topic": topic} if with_topic else {}
        for number, value in values.items():
            records.setdefault(number, {"time": times[number], **origin}).setdefault(key, value)
    numbers = sorted(records)
    return _table(name, [records[number] for number in numbers], lines[numbers])


def _is_picked(topic: str, key: str, wanted: str) -> bool:
    """ "temperature" picks the key DS18B20.Temperature, and bare numbers at attic/temperature."""
    if key == _BARE and re.search(rf"[/_-]{re.escape(wanted)}/", f"/{topic}/", re.I):
        return True
    return has_key(key, wanted)


def has_key(dotted: str, wanted: str) -> bool:
    """Whether it ends in the wanted key or keys, in any letter case."""
    return f".{dotted}".lower().endswith(f".{wanted}".lower())


def _keys(streams: _Streams) -> Counter[str]:
    """The last part of each key, which devices of different makes share, and how many send it."""
    regular = [each for each, rows in streams.items() if len(rows) > 2] or streams
    spellings: dict[str, str] = {}
    lasts = (printable(re.sub(r"^.*\.(?=\D)", "", key)) for _, key in regular)
    return Counter(spellings.setdefault(last.lower(), last) for last in lasts)


def _likely_keys(streams: _Streams) -> list[str]:
    counts = _keys(streams)
    keys = [key for key, count in counts.items() if count >= MIN_SENSORS] or list(counts)
    return [key for key in keys if not is_incidental(key)] or keys


def _shared_key(name: str, streams: _Streams) -> str:
    if len(keys := _likely_keys(streams)) > 1:
        raise InputError(
            f"{name}: any of the keys {listing(keys)} could hold the readings; "
            f"give {option('value', likeliest(keys))}"
        )
    return keys[0]
