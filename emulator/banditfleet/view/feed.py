"""Events as lines."""

from collections import deque
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from banditfleet.scenario import FleetPlan, Plan
from banditfleet.view.terminal import STYLES
from banditfleet.wording import counted, told
from banditfleet_agent.journal import Event

_MOST_KEPT = 30


class Feed:
    """The latest events, for a screen. The record has them all."""

    def __init__(self, plan: Plan) -> None:
        self._unit = "Round" if isinstance(plan, FleetPlan) else "Step"
        self._events: deque[Event] = deque(maxlen=_MOST_KEPT)
        self._count = 0

    def add(self, event: Event) -> None:
        self._events.append(event)
        self._count += 1

    def line(self, event: Event) -> Text:
        kind = event.kind, STYLES.get(event.kind, "")
        return Text.assemble(
            (f"{self._unit} {event.round:,}", "dim"), "  ", kind, "  ", told(event)
        )

    def latest(self, console: Console, height: int) -> list[Text]:
        """As many whole events as fit."""
        lines: list[Text] = []
        for event in reversed(self._events):
            wrapped = self._wrapped(console, event)
            if len(lines) + len(wrapped) > height:
                break
            lines[:0] = wrapped
        return lines

    def kept(self, console: Console) -> Iterator[Text]:
        if earlier := self._count - len(self._events):
            yield Text(f"{counted(earlier, 'earlier event')}: see the report.", "dim")
        for event in self._events:
            yield from self._wrapped(console, event)

    def _wrapped(self, console: Console, event: Event) -> list[Text]:
        first, *others = self.line(event).wrap(console, max(console.width - 2, 1))
        return [first, *(Text("  ") + line for line in others)]
