"""`--set` and `--vary`: changing one key of a scenario, such as machines.flaky.noise.rate."""

import copy
import re
from typing import Any

from banditfleet.scenario.documents import MAX_DEPTH, Document, parse_toml, plain
from banditfleet.scenario.mistakes import ScenarioError
from banditfleet.scenario.names import members, suggest
from banditfleet_core.errors import InputError
from banditfleet_core.limits import MAX_MACHINES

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


def override(document: Document, key: str, value: object) -> None:
    """Set `key` in `document`, or remove it if `value` is None."""
    if not _KEY.fullmatch(key):
        raise ScenarioError(key, "is not a key; write one like machines.flaky.noise.rate")
    parts = [quoted or bare for quoted, bare in _PART.findall(key)]
    node: Any = document
    for depth, part in enumerate(parts):
        slot: Any = part
        if depth == 1 and parts[0] == "machines" and isinstance(node, list):
            slot = _machine_position(node, part, key, from_trace="trace" in document)
        elif isinstance(node, list):
            slot = _position(node, part, key)
        elif not isinstance(node, dict):
            raise ScenarioError(key, f"{parts[depth - 1]} is one value, with no keys inside it")
        if depth < len(parts) - 1:
            if isinstance(node, dict):
                node.setdefault(slot, [] if part in ("machines", "faults", "drift") else {})
            node = node[slot]
        elif value is not None:
            node[slot] = plain(value, tuple(parts))
        elif isinstance(node, list) or slot in node:
            del node[slot]
        else:
            # The key may be mistyped, and validation only sees keys that are there.
            node[slot] = None


def _position(entries: list[Any], part: str, key: str) -> int:
    if part not in map(str, range(len(entries))):
        raise ScenarioError(
            key, f"this list has {len(entries)} entries, counted from 0, and no entry {part}"
        )
    return int(part)


def _machine_position(entries: list[Any], id: str, key: str, *, from_trace: bool) -> int:
    """Where the entry of `id` is. A member of a group or of a trace first gets one of its own."""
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
        raise ScenarioError(key, f'there is no machine "{id}"; {suggest(id, known)}')
    entries.append({"id": id})
    return len(entries) - 1
