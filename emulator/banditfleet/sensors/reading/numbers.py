"""Numbers as people and programs write them: 21.5, "21,5", 1,234.5, 21.5 °C, 84%, true."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd

from banditfleet_core.arrays import Flags, Floats

Mark = Literal[".", ",", "either"]
"""The decimal mark. It settles 1,234 and 1.234, and "either" allows for no thousands."""

_NO_VALUE = "na n/a nan -nan null none nil undefined unavailable unknown #n/a #div/0! #value! - --"
NO_VALUE = frozenset(
    spell(word) for word in _NO_VALUE.split() for spell in (str.lower, str.upper, str.title)
) | {"", "NaN"}

_TRUTHS = {"true": 1.0, "false": 0.0, "on": 1.0, "off": 0.0, "yes": 1.0, "no": 0.0}
_PREFIXES = {"µ": 1e-6, "m": 1e-3, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}
_WITH_UNIT = re.compile(
    r"([-+]?(?:\d{1,3}(?:[ '’]\d{3})+|\d*)(?:[.,]?\d)+\.?(?:[eE][-+]?\d+)?+)"
    r" ?((?:[^\W\d_]|[%°℃℉])(?:[^\W\d_]|[%°/²³ ]){0,9})?"
)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_TO_ASCII = {ord("−"): ord("-")} | {code + 0xFEE0: code for code in range(33, 127)}  # full width
_LONGEST = 60
_CERTAIN = 1_000_000  # the weight of a cell that can be read only one way


def decimal_mark(cells: Iterable[str], separator: str) -> Mark:
    """The mark that most cells show. If none does, a semicolon between cells implies a comma."""
    shown = Counter[str]()
    for cell in cells:
        if max(shown.values(), default=0) > 50 * _CERTAIN:
            break
        digits = _split(cell)[0]
        if (marks := re.findall("[.,]", digits)) and marks.count(marks[-1]) == 1:
            shown[marks[-1]] += 1 if _GROUPED.fullmatch(digits) else _CERTAIN
    if max(shown.values(), default=0) < _CERTAIN and shown[","]:
        return "." if separator == "," else ","
    return "," if shown[","] > shown["."] else "."


def is_number(cell: str) -> bool:
    return not math.isnan(_number(cell, "either")[0])


def to_numbers(
    column: pd.Series, mark: Mark, *, percent_is_share: bool = False
) -> tuple[Floats, Flags]:
    """Each cell's number or else NaN, and which cells hold something else than a number."""
    if pd.api.types.is_numeric_dtype(column):
        values = column.to_numpy(np.float64, na_value=np.nan)
        endless = np.isinf(values)
        return (np.where(endless, np.nan, values) if endless.any() else values), endless
    codes, distinct = pd.factorize(column)
    cells = [*distinct, ""]  # the code of a missing cell is -1
    read = [_number(c, mark) if isinstance(c, str) else _plain(c) for c in cells]
    if percent_is_share:
        # Moving the point gives exactly the float that 0.84 is; dividing by 100 may not.
        shares = (_share(cell) if isinstance(cell, str) else math.nan for cell in cells)
        read = [
            old if math.isnan(new) else (new, "") for old, new in zip(read, shares, strict=True)
        ]
    numbers = _in_one_unit(read, np.bincount(codes % len(cells), minlength=len(cells)).tolist())
    filled = np.array([bool(str(cell).strip()) for cell in cells])
    return numbers[codes], (filled & np.isnan(numbers))[codes]


def _plain(cell: object) -> tuple[float, str]:
    """A cell of a data frame, or one that pandas has read already."""
    return (cell, "") if isinstance(cell, float) else _number(str(cell), ".")


def _share(cell: str) -> float:
    text = cell.strip()
    return _float(f"{text[:-1].strip().replace(',', '.')}e-2") if text.endswith("%") else math.nan


def _number(cell: str, mark: Mark) -> tuple[float, str]:
    """The number and its unit."""
    if mark != "," and not math.isnan(plain := _float(cell)):
        return plain, ""
    if mark == "either" and not math.isnan(plain := _float(cell.replace(",", "."))):
        return plain, ""
    digits, unit = _split(cell)
    if not digits:
        return _TRUTHS.get(cell.strip().lower(), math.nan), ""
    *groups, last = re.findall("[.,]", digits) or [""]
    if last in groups or (_GROUPED.fullmatch(digits) and mark not in (last, "either")):
        groups, last = [last], ""
    for group in set(groups):
        if re.search(rf"\{group}(?!\d{{3}}(?!\d))", digits):
            return math.nan, ""
        digits = digits.replace(group, "")
    return _float(digits.replace(",", ".")), unit


def _split(cell: str) -> tuple[str, str]:
    text = " ".join(cell.translate(_TO_ASCII).removeprefix("'").split())
    if text[:1] + text[-1:] == "()" or text.endswith("-"):  # as accountants write a minus
        text = f"-{text[:-1].removeprefix('(')}"
    match = _WITH_UNIT.fullmatch(text) if len(text) <= _LONGEST else None
    return (re.sub("[ '’]", "", match[1]), match[2] or "") if match else ("", "")


def _float(text: str) -> float:
    try:
        number = float(text.strip())
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def _in_one_unit(read: list[tuple[float, str]], counts: list[int]) -> Floats:
    """Grafana writes 900 W and then 1.2 kW. A cell with any other stray unit is garbled."""
    units = Counter[str]()
    for (number, unit), count in zip(read, counts, strict=True):
        units[unit] += 0 if math.isnan(number) else count
    usual = units.most_common(1)[0][0]
    base = usual[1:] if usual[:1] in _PREFIXES and usual[1:] and units[usual[1:]] else usual
    scales = {prefix + base: scale for prefix, scale in _PREFIXES.items() if base}
    scales |= dict.fromkeys([base, ""] if base else ["", "°C", "°F", "%"], 1.0)
    return np.array([number * scales.get(unit, math.nan) for number, unit in read])
