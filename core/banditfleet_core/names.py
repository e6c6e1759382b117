"""The names of machines, arms and fleets: checking them, suggesting one, and writing one to CSV."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

from banditfleet_core.errors import InputError
from banditfleet_core.protocol import MAX_NAME_CHARS

# Control characters, surrogates and line breaks.
_UNPRINTABLE = {"Cc", "Cs", "Zl", "Zp"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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


def lookalikes(names: Iterable[str]) -> tuple[str, str] | None:
    """Two names that differ only in case, in spaces, or as 11 does from 11.0."""
    seen: dict[str, str] = {}
    for name in names:
        spaced = " ".join(name.casefold().split())
        # A space between two digits tells "1 11" from "11 1".
        bare = re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"^(\d+)[.,]0+$", r"\1", spaced))
        if seen.setdefault(bare, name) != name:
            return seen[bare], name
    return None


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


def checked_name(argument: str, name: object) -> str:
    """`check_name` for an argument of a command or a call. Raises `InputError`."""
    if not isinstance(name, str):
        raise InputError(f"{argument}: {name!r:.80} is not text; put it in quotes")
    try:
        return check_name(name)
    except ValueError as error:
        raise InputError(f"{argument}: {error}") from None


def to_cell(name: str) -> str:
    """`name` as a cell that a spreadsheet shows as text, and does not run as a formula."""
    return f"'{name}" if _needs_apostrophe(name) else name


def csv_cell(name: str) -> str:
    """`to_cell`, in quotes if a spreadsheet of any locale needs them."""
    cell = to_cell(name)
    return '"{}"'.format(cell.replace('"', '""')) if set(cell) & set('",;') else cell


def from_cell(cell: str) -> str:
    """The name that `to_cell` was given."""
    return cell.removeprefix("'") if _needs_apostrophe(cell) else cell


def _needs_apostrophe(text: str) -> bool:
    # A name such as `'=x` gets an apostrophe too, or it would be read back as `=x`.
    return text.lstrip("'").startswith(_FORMULA_STARTS)
