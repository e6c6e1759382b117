"""MQTT's topic filters (section 4.7): `+` stands for one level, and a last `#` for any number."""

import re
from itertools import zip_longest

MAX_TOPIC_CHARS = 1_000


def check_filter(text: str) -> str:
    """Raises `ValueError` unless a broker would take it."""
    if not text or len(text) > MAX_TOPIC_CHARS or not text.isprintable() or text != text.strip():
        raise ValueError(
            f"a topic has 1 to {MAX_TOPIC_CHARS:,} printable characters, and no space at its ends"
        )
    levels = text.split("/")
    if any(len(level) > 1 and {"+", "#"} & {*level} for level in levels) or "#" in levels[:-1]:
        raise ValueError("+ and # each stand for a whole level, and # comes last, as in home/+/#")
    return text


def has_wildcard(text: str) -> bool:
    return "+" in text or "#" in text


def as_pattern(topic_filter: str) -> str:
    """A regular expression for the topics that it matches, with a group for each wildcard."""
    pattern = re.escape(topic_filter).replace(r"\+", "([^/]*)")
    return pattern.replace(r"/\#", "(?:/(.*))?").replace(r"\#", "(.*)")


def overlap(one: str, other: str) -> bool:
    """Whether some topic matches both filters."""
    for levels in zip_longest(one.split("/"), other.split("/")):
        if "#" in levels:
            return True
        if None in levels or not ("+" in levels or levels[0] == levels[1]):
            return False
    return True
