"""Finds the sensor's name and its reading in a message, and says why some topics give none."""

import math
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pydantic_core import from_json

from banditfleet.sensors.reading.columns import option
from banditfleet.sensors.reading.messages import flattened, has_key
from banditfleet.sensors.reading.quantities import likeliest
from banditfleet_core.mqtt.filters import as_pattern
from banditfleet_core.names import listing, nearest
from banditfleet_core.service_log import printable

_MOST_KEYS = 200  # that are remembered, to name them
_MOST_TOPICS = 50_000  # whose names are cached
_OWN_CHIP = "ESP32."  # under this, Tasmota reports how warm its own processor is


@dataclass
class _Subscription:
    """A topic filter, and until it gives a reading, what has come on it instead."""

    filter: str
    pattern: re.Pattern[str]
    has_read: bool = False
    keys: dict[str, bool] = field(default_factory=dict)  # whether each held a number
    text: str | None = None  # the last payload that was neither a number nor JSON


class Payloads:
    """`keys` are dotted, and the first that a payload has is used. `known` names are in the log."""

    def __init__(self, filters: Sequence[str], keys: Sequence[str], known: Container[str]) -> None:
        self._subscriptions = [
            _Subscription(each, re.compile(as_pattern(each), re.DOTALL)) for each in filters
        ]
        self._keys, self._known = keys, known
        self._topics: dict[str, tuple[_Subscription, str]] = {}  # with what the wildcards matched
        self._owners: dict[str, str] = {}  # each name's topic

    def readings(self, topic: str, payload: bytes) -> list[tuple[str, float]]:
        """A name and a value for each sensor in the message. Most messages have one, or none."""
        if not (found := self._topics.get(topic) or self._match(topic)):
            return []
        subscription, matched = found
        if not (numbers := self._numbers(payload, subscription)):
            return []
        subscription.has_read = True
        name = self._name(topic, matched)
        if len(numbers) == 1 and not numbers[0][0]:
            return [(name, numbers[0][1])]
        # A device with several probes has a sensor for each, even while only one of them reports.
        named = [(f"{name} {probe}".rstrip(), value) for probe, value in numbers]
        return named if len(named) > 1 or named[0][0] in self._known else [(name, named[0][1])]

    def spellings(self, name: str) -> list[str]:
        """The name, and if it is a whole topic, what the wildcards match in it."""
        matches = (each.pattern.fullmatch(name) for each in self._subscriptions)
        return [name, *(_matched(match) for match in matches if match)]

    def problems(self) -> Iterator[tuple[str, str]]:
        """Each filter that has had messages but no reading, with the cause and the fix."""
        for each in self._subscriptions:
            if not each.has_read and (each.keys or each.text is not None):
                yield each.filter, f"Messages come on {each.filter}, but {self._why_none(each)}"

    def _match(self, topic: str) -> tuple[_Subscription, str] | None:
        if len(self._topics) == _MOST_TOPICS:
            self._topics.clear()
            self._owners = {name: own for name, own in self._owners.items() if name in self._known}
        for each in self._subscriptions:
            if match := each.pattern.fullmatch(topic):
                self._topics[topic] = each, _matched(match)
                return self._topics[topic]
        return None

    def _name(self, topic: str, matched: str) -> str:
        """If two topics would give one name, the later is named in full, and stays so."""
        if topic in self._known or self._owners.setdefault(matched, topic) != topic:
            return topic
        return matched

    def _numbers(self, payload: bytes, subscription: _Subscription) -> list[tuple[str, float]]:
        """Each number with its probe: what comes before the wanted key, as in AM2301.Humidity."""
        if payload.lstrip()[:1] not in (b"{", b"["):
            if (value := _number(payload.strip().strip(b'"'))) is not None:
                return [("", value)]
            subscription.text = payload[:60].decode(errors="replace")
            return []
        try:
            values = flattened(from_json(payload))
        except ValueError:
            subscription.text = payload[:60].decode(errors="replace")
            return []
        for wanted in self._keys:
            if (value := _number(values.get(wanted))) is not None:
                return [("", value)]
        for wanted in self._keys:
            numbers = [
                (_probe(key[: -len(wanted)], values), value)
                for key in values
                if has_key(key, wanted) and not key.startswith(_OWN_CHIP)
                if (value := _number(values[key])) is not None
            ]
            if numbers:
                return numbers
        if not subscription.has_read:
            for key in list(values)[: _MOST_KEYS - len(subscription.keys)]:
                subscription.keys[printable(key, 100)] = _number(values[key]) is not None
        return []

    def _why_none(self, subscription: _Subscription) -> str:
        keys = sorted(subscription.keys, key=lambda key: not subscription.keys[key])
        if not keys:
            last = printable(subscription.text or "")
            return f'none is a number or JSON. The last was "{last}". Check the topic.'
        problem = "they are JSON, and no key is named."
        if self._keys:
            problem = f"none has a number under {' or '.join(self._keys)}."
        numbers = [key for key in keys if subscription.keys[key] and not key.startswith(_OWN_CHIP)]
        near = next(filter(None, (nearest(each, numbers) for each in self._keys)), None)
        fix = "Check the topic."
        if numbers:
            fix = f"Give one of those, as in {option('value', near or likeliest(numbers))}"
        return f"{problem} Their keys are {listing(keys, 40)}. {fix}"


def _matched(match: re.Match[str]) -> str:
    return "/".join(filter(None, match.groups())) or match[0]


def _probe(prefix: str, values: Mapping[str, object]) -> str:
    """Its serial number if it has one, since Tasmota numbers its probes anew when one drops out."""
    return str(values.get(f"{prefix}Id") or prefix.rstrip("."))


def _number(given: object) -> float | None:
    """None for what sensors send in place of a reading: null, "nan", "unavailable" or false."""
    if isinstance(given, bool) or not isinstance(given, float | int | str | bytes):
        return None
    try:
        number = float(given)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
