"""A scenario as plain nested data: reading it, and changing a key as `--set` and `--vary` do."""

import copy
import os
import re
import sys
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from banditfleet.scenario.errors import ScenarioError
from banditfleet_core.errors import InputError
from banditfleet_core.files import unreadable
from banditfleet_core.names import members, suggest
from banditfleet_core.protocol import MAX_MACHINES
from banditfleet_core.usercode.calling import CLASS_NAME

MAX_SCENARIO_CHARS = 4_000_000
MAX_DEPTH = 16

Document = dict[str, Any]
NameClass = Callable[[type], str]
"""Gives the `module:Class` that stands for a class object, or raises `ValueError`."""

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
            "give identical machines one entry with a count"
        )
    try:
        return parse_toml(text)
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}{_syntax_hint(error, text)}") from None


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


def importable_name(cls: type) -> str:
    """The name by which another process can import the class."""
    module, name = cls.__module__, cls.__name__
    if module == "__main__" or getattr(sys.modules.get(module), name, None) is not cls:
        raise ValueError(
            f"other processes cannot import {name}. A class from a script, a notebook or a "
            "function works only with simulate; put it at the top of a file beside the scenario"
        )
    return f"{module}:{name}"


def plain(
    value: object, path: tuple[str, ...] = (), name_class: NameClass = importable_name
) -> Any:
    """A copy of `value` that holds only what TOML can. A key set to None is left out."""
    if len(path) > MAX_DEPTH:
        raise ScenarioError(".".join(path[:2]), _TOO_DEEP)
    match value:
        case type():
            try:
                return name_class(value)
            except ValueError as error:
                raise ScenarioError(".".join(path), str(error)) from None
        case np.ndarray() | np.generic():
            return value.tolist()
        case str() | int() | float():
            return value
        case os.PathLike():
            return os.fspath(value)
        case Mapping():
            return {
                str(k): plain(v, (*path, str(k)), name_class)
                for k, v in value.items()
                if v is not None
            }
        case list() | tuple():
            return [plain(item, (*path, str(n)), name_class) for n, item in enumerate(value)]
    kind = type(value).__name__
    problem = f"must be a number, text, a list or a table, not a {kind}"
    if hasattr(value, "command") or hasattr(value, "pull"):
        problem = f"give the class {kind} and not an object of it, and put its arguments in options"
    raise ScenarioError(".".join(path), problem)


def spelt_out(value: Any, path: tuple[str, ...] = ()) -> Any:
    """A `plain` value without the short forms that Python and `--set` may use."""
    match path, value:
        case ("machines",), int() if not isinstance(value, bool):
            return [{"id": "node", "count": value}]
        case ("policy",) | ("machines", _, "policy"), str():
            return {"name": value}
        case ("machines" | "faults", _, "noise"), str() if CLASS_NAME.fullmatch(value):
            return {"kind": "corrupted", "attack": value}
        case _, dict():
            return {key: spelt_out(each, (*path, key)) for key, each in value.items()}
        case _, list():
            return [spelt_out(each, (*path, str(n))) for n, each in enumerate(value)]
    return value


_PART = re.compile(r'"([^"]+)"|([^."=]+)')
_KEY = re.compile(rf"(?:{_PART.pattern})(?:\.(?:{_PART.pattern})){{,{MAX_DEPTH}}}")
_OPENERS = ("[", "{", '"', "'")


def parse_setting(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`. The value is TOML, a bare word, or null to remove the key."""
    key, value = _split(text, "KEY=VALUE, such as rounds=5000")
    return key, parse_value(value, key)


def parse_values(text: str) -> tuple[str, list[Any]]:
    """`KEY=V1,V2,…`. A comma inside brackets, braces or quotes belongs to its value."""
    key, rest = _split(text, "KEY=V1,V2,…, such as rounds=1000,2000")
    values, depth, start = [], 0, 0
    for mark in re.finditer(r""""(?:\\.|[^"\\])*"|'[^']*'|[][{},]""", rest):
        depth += (mark[0] in "[{") - (mark[0] in "]}")
        if mark[0] == "," and depth == 0:
            values.append(rest[start : mark.start()])
            start = mark.end()
    return key, [parse_value(value, key) for value in (*values, rest[start:])]


def parse_value(text: str, key: str) -> Any:
    text = re.sub(r"^(-?)\.(?=\d)", r"\g<1>0.", text.strip())
    if not text:
        raise InputError(f"{key}: a value is missing; give one, or null to remove the key")
    if text == "null":
        return None
    try:
        return parse_toml(f"value = {text}")["value"]
    except ValueError:
        if text.startswith(_OPENERS):
            raise InputError(
                f"{key}: {text:.100} is not a TOML value. Write it like [0.9, 0.5] or "
                '{kind="defective", rate=0.3}, and put the whole option in single quotes'
            ) from None
        return text


def _split(text: str, form: str) -> tuple[str, str]:
    key = _KEY.match(text)
    if not key or not text.startswith("=", key.end()):
        raise InputError(f"{text:.100}: write {form}")
    return key[0].strip(), text[key.end() + 1 :]


def override(
    document: Document, key: str, value: object, name_class: NameClass = importable_name
) -> None:
    """Set `key` in `document`, or remove it if `value` is None."""
    if not _KEY.fullmatch(key):
        raise ScenarioError(key, "is not a key; write one like machines.flaky.noise.rate")
    parts = [quoted or bare for quoted, bare in _PART.findall(key)]
    node: Any = document
    for depth, part in enumerate(parts):
        slot: Any = part
        if depth == 1 and parts[0] in ("machines", "clients") and isinstance(node, list):
            from_trace = parts[0] == "machines" and "trace" in document
            slot = _position_by_id(node, part, key, from_trace=from_trace)
        elif isinstance(node, list):
            slot = _position(node, part, key)
        elif not isinstance(node, dict):
            raise ScenarioError(key, f"{parts[depth - 1]} is one value, with no keys inside it")
        if depth < len(parts) - 1:
            if isinstance(node, dict):
                node.setdefault(
                    slot, [] if part in ("machines", "clients", "faults", "drift") else {}
                )
            node = node[slot]
        elif value is not None:
            node[slot] = spelt_out(plain(value, tuple(parts), name_class), tuple(parts))
        elif isinstance(node, list) or slot in node:
            del node[slot]
        else:
            # The key is not there, so it may be misspelt. Store None, so that validation sees it.
            node[slot] = None


def merge(
    table: Document, changes: Mapping[str, Any], name_class: NameClass, path: tuple[str, ...] = ()
) -> None:
    """Set these keys in `table` and in the tables inside it, and keep all others. None removes."""
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(table.get(key), dict):
            merge(table[key], value, name_class, (*path, key))
        elif value is not None:
            table[key] = plain(value, (*path, str(key)), name_class)
        elif table.pop(key, None) is None:
            table[key] = None  # as in `override`, so that validation sees a misspelt key


def _position(entries: list[Any], part: str, key: str) -> int:
    if part not in map(str, range(len(entries))):
        raise ScenarioError(
            key, f"this list has {len(entries)} entries, counted from 0, and no entry {part}"
        )
    return int(part)


def _position_by_id(entries: list[Any], id: str, key: str, *, from_trace: bool) -> int:
    """The position of this id's entry in `[[machines]]` or `[[clients]]`.

    A machine may have none. Then its group is split into single entries, or, if it comes from a
    trace, an entry is added for it.
    """
    known = []
    for position, entry in enumerate(entries):
        match entry:
            case {"id": str(name)} if name == id:
                return position
            case {"id": str(name), "count": int(count)} if count <= MAX_MACHINES:
                group = members(name, count)
                if id in group:
                    del entry["count"]
                    entries[position : position + 1] = [
                        {**copy.deepcopy(entry), "id": member} for member in group
                    ]
                    return position + group.index(id)
                known.append(name)
            case {"id": str(name)}:
                known.append(name)
    if not from_trace:
        noun = "client" if key.startswith("clients") else "machine"
        raise ScenarioError(key, f'there is no {noun} "{id}"; {suggest(id, known)}')
    entries.append({"id": id})
    return len(entries) - 1
