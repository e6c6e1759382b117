"""Counts, names and events as text, for the terminal, the report and a notebook."""

import json
import re
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from banditfleet_agent.events import Event

MOST_NAMED = 6


def event_text(event: Event) -> str:
    if not event.machine or event.names_its_machine:
        return event.text
    return f"{event.machine}: {event.text}"


def ascii_json(text: str) -> str:
    """The same JSON in ASCII, which every locale can print."""
    return re.sub(r"[^\x00-\x7e]+", lambda found: json.dumps(found[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def named(ids: Sequence[str], noun: str = "machine") -> str:
    """A few machines by name, or else their number."""
    if len(ids) > MOST_NAMED:
        return counted(len(ids), noun)
    return " and ".join(filter(None, [", ".join(ids[:-1]), *ids[-1:]])) or "nobody"


def shortened(name: str, width: int) -> str:
    """Cut a long name in the middle, since the names of a group differ only at their ends."""
    if cell_len(name) <= width:
        return name
    end = set_cell_size(name[::-1], width // 2).rstrip()[::-1]
    return f"{set_cell_size(name, width - 1 - cell_len(end)).rstrip()}…{end}"


def amount(value: float) -> str:
    """A sum of rewards, whose decimals matter only while it is small."""
    return f"{value:z,.0f}" if abs(value) >= 100 else f"{value:z.1f}"
