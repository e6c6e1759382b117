"""A sensor's readings with their unit, and how readings in different units are brought to one."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from banditfleet_core.arrays import Floats, Ints

_PREFIXES = {"n": 1e-9, "µ": 1e-6, "μ": 1e-6, "u": 1e-6, "m": 1e-3, "c": 1e-2, "h": 1e2}
_PREFIXES |= {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}
_MULTIPLIERS = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "Mil": 1e6, "Bil": 1e9}  # Grafana's "short"
_TO_CELSIUS = {"°C": (1.0, 0.0), "°F": (5 / 9, -160 / 9), "K": (1.0, -273.15)}
_TO_CELSIUS |= {"kelvin": _TO_CELSIUS["K"]}  # where it cannot mean a thousand
_SPELLINGS = {"℃": "°C", "C": "°C", "degC": "°C", "℉": "°F", "F": "°F", "degF": "°F"}
_SPELLINGS |= {"ºC": "°C", "ºF": "°F", "mbar": "hPa", "%RH": "%", "%H": "%", "lux": "lx"}
_SPELLINGS |= {"celsius": "°C", "Celsius": "°C", "fahrenheit": "°F", "Fahrenheit": "°F"}
_SPELLINGS |= {f"{micro}g/m{cubed}": "µg/m³" for micro in "µμu" for cubed in "³3"}
_IN_HEADING = re.compile(
    r"(?:[°º*]|[Dd]eg ?)([CF])(?![a-z])|[(\[]([CFK℃℉]|[kM]?Wh?|m?[VA]|[hk]?Pa|mbar|inHg|"
    r"[mc]m|m/s|km/h|mph|pp[mb]|[µμum]g/m[³3])[)\]]"
)
_LETTER = re.compile(r"[(\[]([A-Z])[)\]]")


class Readings(NamedTuple):
    times: Ints  # sorted, in ns since 1970
    values: Floats  # NaN where a row has none
    unit: str = ""  # "" if the file names none
    caption: str = ""  # what else the file says of them, such as the heading of their column

    def without_gaps(self) -> "Readings":
        if not (gaps := np.isnan(self.values)).any():
            return self
        return self._replace(times=self.times[~gaps], values=self.values[~gaps])


def usual_spelling(unit: str) -> str:
    return _SPELLINGS.get(unit.replace(" ", ""), unit)


def is_temperature(unit: str) -> bool:
    return usual_spelling(unit) in ("°C", "°F")


def units_in(captions: Mapping[str, str]) -> dict[str, str]:
    """By heading, the unit that it or its caption names, as "Cellar (°F)" does; or else ""."""
    texts = {heading: f"{heading} ({caption})" for heading, caption in captions.items()}
    if {*_LETTER.findall(" ".join(texts.values()))} - {*"ACFKVW"}:  # beside (B), (A) is a label
        texts = {heading: _LETTER.sub("", text) for heading, text in texts.items()}
    matches = {heading: _IN_HEADING.search(text) for heading, text in texts.items()}
    units = {heading: (match[1] or match[2]) if match else "" for heading, match in matches.items()}
    return {each: "kelvin" if unit == "K" else usual_spelling(unit) for each, unit in units.items()}


def conversion(unit: str, target: str) -> tuple[float, float] | None:
    """The factor and then the shift that turn one into the other, or None if they are unrelated."""
    if unit == target:
        return 1.0, 0.0
    if unit in _TO_CELSIUS and target in _TO_CELSIUS:
        (factor, shift), (target_factor, target_shift) = _TO_CELSIUS[unit], _TO_CELSIUS[target]
        return factor / target_factor, (shift - target_shift) / target_factor
    scales, target_scales = _scales(unit), _scales(target)
    for base in scales.keys() & target_scales.keys():
        return scales[base] / target_scales[base], 0.0
    return (1.0, 0.0) if unit.lower() == target.lower() else None


def in_shared_units(every: Sequence[Readings], notes: list[str]) -> list[Readings]:
    """Converts the readings whose units are related to one of those, and notes it."""
    counts = Counter[str]()
    for readings in every:
        counts[readings.unit] += len(readings.values)
    if counts.keys() & {"°C", "°F"}:  # then K is the kelvin, and no thousand
        del counts[""]
    # Of W and kW it is W, which needs no more digits. Of °C and °F it is the commoner.
    preferred = sorted(counts, key=lambda unit: (_has_prefix(unit, counts), -counts[unit]))
    converted = []
    for readings in every:
        unit = readings.unit
        target = next((each for each in preferred if unit and conversion(unit, each)), unit)
        factor, shift = conversion(unit, target) or (1.0, 0.0)
        if (factor, shift) != (1.0, 0.0):
            notes.append(f"Readings in {unit} are converted to {target or 'plain numbers'}.")
            readings = readings._replace(values=_tidy(readings.values * factor + shift))
        converted.append(readings._replace(unit=target))
    return converted


def _scales(unit: str) -> dict[str, float]:
    """What the unit may be a multiple of."""
    scales = {unit: 1.0}
    if len(unit) > 1 and unit[0] in _PREFIXES:
        scales[unit[1:]] = _PREFIXES[unit[0]]
    if unit in _MULTIPLIERS:
        scales[""] = _MULTIPLIERS[unit]
    return scales


def _has_prefix(unit: str, units: Iterable[str]) -> bool:
    return bool((_scales(unit).keys() - {unit}) & {*units})


def _tidy(values: Floats) -> Floats:
    """Rounds off the error of a conversion, so that 2.01 kW equals 2010 W."""
    largest = np.nanmax(np.abs(values), initial=1e-200)
    return np.round(values, 12 - int(np.log10(largest)))
