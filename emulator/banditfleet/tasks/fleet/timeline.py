"""Each machine's status and outages through a run, rebuilt from the run's events."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from banditfleet.scenario.faults import UNDOES, VERBS
from banditfleet_agent.events import (
    Back,
    Condition,
    Event,
    Excluded,
    FaultApplied,
    ScenarioChanged,
    Status,
    Unreachable,
)
from banditfleet_core.mqtt.impairment import Impairment


class Stretch(NamedTuple):
    """A machine had this status in the rounds after `after`, up to and including `last`."""

    status: Status
    after: int
    last: int


class Periods:
    """The times at which something held. Each pair (a, b) is the rounds after a, up to b."""

    def __init__(self, rounds: int) -> None:
        self.spans: list[tuple[int, int]] = []
        self.holds = False  # after the latest event
        self._rounds = rounds

    def begin(self, round: int) -> None:
        self.spans.append((round, self._rounds))
        self.holds = True

    def end(self, round: int) -> None:
        if self.holds:
            self.spans[-1] = self.spans[-1][0], round
            self.holds = False


class Timeline:
    """One machine, in a run that has played `rounds` rounds."""

    def __init__(self, rounds: int) -> None:
        self.events: list[Event] = []
        self._rounds = rounds
        self._statuses: list[tuple[int, Status | None]] = [(0, "active")]  # None: not in the fleet
        self._has_joined_or_left = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        """These cover only the time since the machine last joined the fleet."""
        self.condition = Condition()
        self.silences = Periods(self._rounds)  # it did not answer
        self.outages = Periods(self._rounds)  # a fault held it down
        self.has_link_fault = False

    def follow(self, event: Event) -> None:
        self.events.append(event)
        self.condition = self.condition.after(event)
        if self._statuses[-1][1] is not None:
            self._set_status(event.round, self.condition.status)
        match event:
            case Unreachable(cause=None):
                self.silences.begin(event.round)
            case Back() | Excluded():
                self.silences.end(event.round)
            case FaultApplied(do=verb) if verb in UNDOES:
                self.outages.end(event.round)
            case FaultApplied(do=verb) if verb in VERBS and VERBS[verb].undone_by:
                self.outages.begin(event.round)
            case FaultApplied(do=verb) if verb in VERBS and VERBS[verb].needs == "link":
                # An old record's event lacks the link.
                link = None if event.link is None else Impairment.model_validate(event.link)
                self.has_link_fault |= link is None or link.can_silence

    def join(self, round: int) -> None:
        if not self._has_joined_or_left:  # so it was not there from the start
            self._statuses = [(0, None)]
        self._move(round, "active")

    def leave(self, round: int) -> None:
        self._move(round, None)

    def stretches(self) -> list[Stretch]:
        """Its statuses in order. One that lasted no round is left out, unless it is the last."""
        ends = [round for round, _ in self._statuses[1:]]
        found = [
            Stretch(status, after, last)
            for (after, status), last in zip(self._statuses, ends, strict=False)
            if status and last > after
        ]
        after, status = self._statuses[-1]
        return [*found, Stretch(status, after, self._rounds)] if status else found

    def unforced_silences(self) -> Iterator[tuple[int, int]]:
        """The parts of its silences in which no fault held it down."""
        for lost, back in self.silences.spans:
            for start, end in self.outages.spans:
                if start < back and end > lost:
                    if start > lost:
                        yield lost, start
                    lost = end
            if lost < back:
                yield lost, back

    def _move(self, round: int, status: Status | None) -> None:
        self._has_joined_or_left = True
        self._start_afresh()
        self._set_status(round, status)

    def _set_status(self, round: int, status: Status | None) -> None:
        if status != self._statuses[-1][1]:
            self._statuses.append((round, status))


def timelines(events: Iterable[Event], rounds: int) -> dict[str, Timeline]:
    """By machine. One that has no event is active throughout, and is added when it is looked up."""
    found: dict[str, Timeline] = defaultdict(lambda: Timeline(rounds))
    for event in events:
        if isinstance(event, ScenarioChanged):
            for id in event.added:
                found[id].join(event.round)
            for id in event.removed:
                found[id].leave(event.round)
        elif event.machine is not None:
            found[event.machine].follow(event)
    return found
