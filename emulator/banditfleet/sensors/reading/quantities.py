"""What sensors measure, as far as their names tell. Only those of one quantity can be compared."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain

from banditfleet.sensors.reading.sheet import Table
from banditfleet_core.names import listing

FEWEST = 3  # of two sensors that disagree, either could be wrong

# These words may also name a place, so they count only at the end of a name.
_LAST_WORDS = "power", "energy", "current", "wind", "rain", "moisture", "uptime"
_QUANTITIES = {
    "battery": r"batt|(?<![a-z])v?bat(?![a-z])|volt",
    "signal": r"rssi|linkquality|signal",
    "humidity": r"humid|feucht|(?<![a-z])(hum|rh)(?![a-z])",
    "pressure": r"pressure|hpa",
    "CO2": r"co2",
    "light": r"illuminance|lux",
    "temperature": r"temp|°[cf]",
    "on or off": r"^(binary_sensor|switch|light|input_boolean|automation)\..*",
    **{word: rf"(?<![a-z]){word}(.?speed|fall)?(_\d+)?$" for word in _LAST_WORDS},
}
_HOUSEKEEPING = {"battery", "signal", "uptime"}
_SUMMARY = re.compile(r"average|avg|mean|median|min(imum)?|max(imum)?|sum|total|st\.?d(ev)?", re.I)


def quantity_of(name: str) -> str:
    """By the last word that tells. Empty if none does."""
    said = [
        (match.end(), kind)
        for kind, pattern in _QUANTITIES.items()
        for match in re.finditer(pattern, name.lower())
    ]
    return max(said, default=(0, "a percentage" * ("%" in name)))[1]


def without_housekeeping(headings: Sequence[str]) -> list[str]:
    """Without batteries and the like, unless that is all there is."""
    return [each for each in headings if quantity_of(each) not in _HOUSEKEEPING] or [*headings]


def comparable(table: Table, names: Sequence[str]) -> tuple[str, ...]:
    """The sensors of the one quantity that enough of them measure."""
    sensors = [name for name in names if not _SUMMARY.fullmatch(name) or f"{name} (2)" in names]
    kinds = defaultdict(list)
    for name in sensors if len(sensors) >= FEWEST else names:
        kinds[quantity_of(name)].append(name)
    # A sensor whose name tells nothing may measure anything, and most often temperature.
    unnamed = kinds.pop("", [])
    if len(unnamed) >= FEWEST:
        kinds["temperature"] += unnamed
    groups = [kind for kind, members in kinds.items() if len(members) >= FEWEST]
    groups = [kind for kind in groups if kind not in _HOUSEKEEPING] or groups
    if len(kinds) > 1 and len(groups) != 1:
        examples = listing(members[0] for members in kinds.values())
        raise table.error(
            f"the sensors measure different things, by names such as {examples}; "
            f"choose those of one kind with --only, such as --only {_glob(kinds, groups)}"
        )
    kept = {*unnamed, *kinds[next(iter(groups or kinds), "")]}
    if others := sorted({*names} - kept):
        table.notes.append(
            f"Left out, since they measure something else: {listing(others, 5)}. "
            "--only chooses the sensors."
        )
    return tuple(name for name in names if name in kept)


def _glob(kinds: Mapping[str, list[str]], groups: Sequence[str]) -> str:
    """One that picks just the sensors of some group, by a word of their names."""
    for kind in groups:
        for word in re.findall(r"[^\W\d_]+", kinds[kind][0]):
            if fnmatch.filter(chain(*kinds.values()), f"*{word}*") == kinds[kind]:
                return f"'*{word}*'"
    return "'*temp*'"
