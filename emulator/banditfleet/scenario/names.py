"""The names of machines, arms and fleets."""

import difflib
import unicodedata
from collections.abc import Iterable

from banditfleet_core.limits import MAX_NAME_CHARS

# Control characters, surrogates and line breaks.
_UNPRINTABLE = {"Cc", "Cs", "Zl", "Zp"}


def check_name(name: str) -> str:
    """`name` with its accents composed, so that it matches however it was typed."""
    if not name.strip():
        raise ValueError("a name cannot be empty")
    if len(name) > MAX_NAME_CHARS:
        raise ValueError(f"{name[:20]!r}… is longer than {MAX_NAME_CHARS} characters; shorten it")
    if name != name.strip():
        raise ValueError(f"{name!r} starts or ends with a space; remove it")
    if any(unicodedata.category(character) in _UNPRINTABLE for character in name):
        raise ValueError(f"{name!r} holds a line break or a control character; remove it")
    return unicodedata.normalize("NFC", name)


def members(id: str, count: int | None) -> list[str]:
    """The machines that one `[[machines]]` entry stands for."""
    return [id] if count is None else [f"{id}-{number}" for number in range(1, count + 1)]


def nearest(word: str, known: Iterable[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word[:MAX_NAME_CHARS].lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, known: Iterable[str]) -> str:
    """The fix for a `word` that is not among the `known` ones."""
    known = list(known)
    if match := nearest(word, known):
        return f'did you mean "{match}"?'
    return f"choose from {listing(known)}"


def listing(names: Iterable[str], most: int = 20) -> str:
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
