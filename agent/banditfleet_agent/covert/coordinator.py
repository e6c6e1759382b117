"""Drives a covert run: asks the machine for each pull that the strategy chooses, and records it.

No I/O: messages and the time go in, and messages and journal entries come out.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

from banditfleet_agent.coordinator import RunUntil
from banditfleet_agent.covert.ledger import Ledger
from banditfleet_agent.covert.strategy import CovertSettings, PullRecord, Strategy
from banditfleet_agent.dispatcher import Dispatcher
from banditfleet_agent.events import Back, Event, Unreachable
from banditfleet_agent.settings import Timing
from banditfleet_core.errors import RunError
from banditfleet_core.protocol.messages import Hello, Policy, PullRequest, Reading
from banditfleet_core.streams import machine_seed

_MACHINE = 0  # the dispatcher's number for the run's only machine
_CATCH_UP_S = 1.0  # a paced run makes up for a delay of at most this


class CovertJournal(Protocol):
    """Stores a covert run. A crash keeps all writes up to the last `commit`, and none after it."""

    def pulls(self) -> Iterator[PullRecord]: ...

    def write_pull(self, pull: PullRecord) -> None: ...

    def write_events(self, events: Sequence[Event]) -> None: ...

    def commit(self) -> None: ...


class CovertCoordinator:
    """Starts where the journal ends, and does nothing until `run_until` is called.

    Each pull is committed before the next is asked for. A pull that gets no answer is asked for
    again, and is never replaced by a new one. The machine may have made it, and a second pull would
    show the warden more than the ledger has counted.
    """

    answer = Reading  # the kind of answer that the service should decode

    def __init__(
        self,
        settings: CovertSettings,
        timing: Timing,
        machine: str,
        run: str,
        journal: CovertJournal,
    ) -> None:
        hello = Hello(
            run=run,
            arms=len(settings.warden),
            rounds=settings.max_pulls,
            policy=Policy(name="custom", exploration=0.0),  # the machine never chooses
            seed=f"{machine_seed(settings.seed, machine):x}",
        )
        self.dispatcher = Dispatcher(run, {machine: hello})
        self.strategy = Strategy(settings)
        self.last_pull: PullRecord | None = None
        self._timing, self._machine, self._journal = timing, machine, journal
        self._asked_at: float | None = None  # when the current pull was first asked for
        self._step_zero_at = -math.inf  # the time of step 0; step t is due t·`round_s` later
        self._unreachable = False
        self._until = 0.0
        self._ledger_at_last_pull = Ledger(0, 0, settings.eta, 0.0)
        for pull in journal.pulls():
            self._replay(pull)

    @property
    def finished(self) -> bool:
        return self.strategy.outcome is not None

    @property
    def recorded(self) -> Ledger:
        """The ledger of the pulls already made. The strategy's own also counts the next pull."""
        return self.strategy.ledger if self.finished else self._ledger_at_last_pull

    @property
    def holding(self) -> bool:
        """Whether it has gone as far as `run_until` asked."""
        return self._asked_at is None and self.strategy.ledger.steps > self._until

    def run_until(self, order: RunUntil) -> None:
        """Make the pulls up to step `order.until`."""
        self._until = order.until

    def step(self, now: float) -> float:
        """Do what can be done now, and return when to call again if no message comes."""
        if events := self.dispatcher.take_events(self.recorded.steps):
            self._journal.write_events(events)
            self._journal.commit()
        if self.dispatcher.busy:
            return math.inf
        if isinstance(reading := self.dispatcher.answers.pop(_MACHINE, None), Reading):
            self._on_reading(reading.reward)
        if self.finished or self.holding:
            return math.inf
        if self._asked_at is not None:
            self._on_silence(now - self._asked_at)
        elif now < (due := self._next_pull_at(now)):
            return due
        else:
            self._asked_at = now
        request = PullRequest(
            run=self.dispatcher.run,
            session=self.dispatcher.contacts[_MACHINE].session or 0,
            number=self.strategy.ledger.pulls,
            arm=self.strategy.arm,
        )
        timeout_s = min(self._timing.deadline_s, self._timing.start_timeout_s)
        self.dispatcher.ask(_MACHINE, request, lambda reading: None, timeout_s, now)
        return math.inf

    def _next_pull_at(self, now: float) -> float:
        """The time at which to make the next pull.

        After a short delay the run catches up. After a long one the schedule starts again from now.
        """
        round_s = self._timing.round_s
        offset_s = self.strategy.ledger.steps * round_s
        if now > self._step_zero_at + offset_s + _CATCH_UP_S:
            self._step_zero_at = now - self.recorded.steps * round_s
        return self._step_zero_at + offset_s

    def _replay(self, pull: PullRecord) -> None:
        if (self.strategy.ledger.steps, self.strategy.arm) != (pull.step, pull.arm):
            raise RunError(
                f"Pull {pull.number} on record is not the one that this scenario makes here. "
                "Resume with the release and the platform that began the run, or start a new one."
            )
        self._observe(pull.reward)

    def _observe(self, reward: float) -> PullRecord:
        self._ledger_at_last_pull = self.strategy.ledger
        self.last_pull = self.strategy.observe(reward)
        return self.last_pull

    def _on_reading(self, reward: float) -> None:
        self._journal.write_pull(self._observe(reward))
        if self._unreachable:
            self._write_event(Back, "it answers again")
        self._journal.commit()
        self._asked_at, self._unreachable = None, False

    def _on_silence(self, silent_s: float) -> None:
        aside = bool(self.dispatcher.aside)
        if silent_s >= (limit_s := self._timing.start_timeout_s):
            advice = (
                "It is set aside for flooding. See the events."
                if aside
                else "Start it with this scenario, broker and fleet name, and check that the "
                "broker's access list lets it and the agent use its topics."
            )
            raise RunError(
                f"No reading from {self._machine} in {limit_s:g} s (start_timeout_s). {advice}"
            )
        if self.last_pull and not self._unreachable:
            self._unreachable = True
            self._write_event(Unreachable, "it is set aside" if aside else "it missed its deadline")
            self._journal.commit()

    def _write_event(self, event_type: type[Event], text: str) -> None:
        self._journal.write_events([event_type(self.recorded.steps, self._machine, text)])
