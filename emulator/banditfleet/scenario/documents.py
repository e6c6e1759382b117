"""A scenario as plain nested data, from a TOML file or from Python."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from banditfleet.scenario.mistakes import ScenarioError
from banditfleet.scenario.names import nearest
from banditfleet_core.errors import InputError

MAX_SCENARIO_CHARS = 4_000_000
MAX_DEPTH = 16

Document = dict[str, Any]

# tomllib's time and memory grow with the square of the length of a dotted key.
_LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){32}""")
_TOO_DEEP = f"nested more than {MAX_DEPTH} deep; flatten it"

_SYNTAX_HINTS = {
    "[“”‘’]": 'replace the curly quotes with straight ones (")',
    "\xa0": "replace the non-breaking space with a plain one",
    r'"[^"]*\\': "write a path with / in place of \\",
    r"=\s*\d+[, ]\d": "write numbers like 20_000 or 0.25",
    r"=\s*[\d.]+\s*%": "write a share, such as 0.25 for 25%",
    r"[=,\[]\s*\.\d": "write 0.5, not .5",
    r"=\s*(True|False|TRUE|FALSE)": "write true and false in lower case",
    r"=\s*(?!true|false)[A-Za-z]": "put text in quotes",
    r"^\s*\w+\s*:": "write key = value",
    r"^\s*\[(machines|faults|drift)\]": "put double brackets around this heading",
}


def read_document(path: Path) -> Document:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_SCENARIO_CHARS + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise unreadable(path, error) from None
    if len(text) > MAX_SCENARIO_CHARS:
        raise InputError(
            f"{path}: a scenario has at most {MAX_SCENARIO_CHARS:,} characters; "
            "give like machines one entry with a count"
        )
    try:
        return parse_toml(text)
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}{_syntax_hint(error, text)}") from None


def unreadable(path: Path, error: OSError | UnicodeDecodeError) -> InputError:
    if isinstance(error, UnicodeDecodeError):
        return InputError(f"{path}: not UTF-8 text; save it again with the encoding UTF-8")
    if isinstance(error, FileNotFoundError):
        match = nearest(path.name, (other.name for other in path.parent.glob(f"*{path.suffix}")))
        fix = f'did you mean "{match}"?' if match else "check the path"
        return InputError(f"{path}: no such file; {fix}")
    return InputError(f"{path}: cannot be read: {error.strerror}")


def parse_toml(text: str) -> Document:
    if _LONG_DOTTED_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _syntax_hint(error: ValueError, text: str) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1].strip(" \t")[:200]
    if not line or not line.replace("\xa0", " ").expandtabs().isprintable():
        return ""
    code = line.partition("#")[0]
    fix = next((f"\n{fix}" for sign, fix in _SYNTAX_HINTS.items() if re.search(sign, code)), "")
    return f"\n    {line}{fix}"


def plain(value: object, path: tuple[str, ...] = ()) -> Any:
    """A copy of `value` that holds only what TOML can. A key set to None is left out."""
    if len(path) > MAX_DEPTH:
        raise ScenarioError(".".join(path[:2]), _TOO_DEEP)
    match value:
        case np.ndarray() | np.generic():
            return value.tolist()
        case str() | int() | float():
            return value
        case os.PathLike():
            return os.fspath(value)
        case Mapping():
            return {str(k): plain(v, (*path, str(k))) for k, v in value.items() if v is not None}
        case list() | tuple():
            return [plain(item, (*path, str(position))) for position, item in enumerate(value)]
    raise ScenarioError(
        ".".join(path), f"must be a number, text, a list or a table, not a {type(value).__name__}"
    )
