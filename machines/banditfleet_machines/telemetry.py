"""An emulated machine's readings as an ordinary sensor publishes them: in units, on a topic."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import quote

from banditfleet_core.protocol.messages import Reply, Request

PLACEHOLDER = re.compile(r"\{(\w+)\}")
IN_TOPIC = "id", "arm"
IN_PAYLOAD = "value", "time", "round", *IN_TOPIC

_OPENS_JSON = re.compile(r'\s*(\[|"|\{\s*")')


@dataclass(frozen=True)
class Telemetry:
    """A scenario's `[telemetry]`. `topic` and `payload` have placeholders, such as `{id}`."""

    topic: str
    payload: str
    low: float  # the value of a reward of 0
    high: float  # and of 1
    decimals: int
    arms: Sequence[str]
    time_of: Callable[[int], datetime] | None = None  # a round's, in a trace replayed in order

    @property
    def filter(self) -> str:
        """It matches every machine's topics."""
        return "/".join("+" if PLACEHOLDER.search(each) else each for each in self.topic.split("/"))

    @property
    def is_json(self) -> bool:
        return bool(_OPENS_JSON.match(self.payload))

    def topic_of(self, id: str, arm: str) -> str:
        return filled(self.topic, id=_in_topic(id), arm=_in_topic(arm))

    def payload_of(self, id: str, arm: str, round: int, reward: float) -> str:
        as_text = _in_json if self.is_json else _in_plain_text
        time = (
            self.time_of(round).isoformat()
            if self.time_of
            else datetime.now(UTC).isoformat(timespec="milliseconds")
        )
        names = {"id": as_text(id), "arm": as_text(arm)}
        return filled(self.payload, value=self.value(reward), time=time, round=str(round), **names)

    def value(self, reward: float) -> str:
        return f"{self.low + reward * (self.high - self.low):z.{self.decimals}f}"

    def messages(self, id: str, request: Request, reply: Reply) -> Iterator[tuple[str, bytes]]:
        """A topic and a payload for each reading. The arm is the commanded one."""
        for round, command, reward in zip(
            request.rounds, reply.commands, reply.rewards, strict=True
        ):
            if reward is not None:
                arm = self.arms[command]
                yield self.topic_of(id, arm), self.payload_of(id, arm, round, reward).encode()


def filled(template: str, /, **texts: str) -> str:
    """Only these placeholders are replaced, and none that is inside a replacement."""
    return PLACEHOLDER.sub(lambda found: texts.get(found[1], found[0]), template)


def _in_topic(name: str) -> str:
    return _percent_encoded(name, lambda char: char.isprintable() and char not in "%/+#$")


def _in_json(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _in_plain_text(name: str) -> str:
    """The format is unknown, so any space or mark could be its syntax."""
    return _percent_encoded(name, str.isalnum)


def _percent_encoded(name: str, is_safe: Callable[[str], bool]) -> str:
    return "".join(char if is_safe(char) else quote(char, safe="") for char in name)
