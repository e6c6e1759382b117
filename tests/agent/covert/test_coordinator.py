"""The coordinator and the machine wired together, with no socket and a clock of our own."""

import random

import pytest

from banditfleet_agent.coordinator import RunUntil
from banditfleet_agent.covert.coordinator import CovertCoordinator
from banditfleet_agent.settings import Timing
from banditfleet_core.errors import RunError
from banditfleet_core.protocol.messages import Question
from banditfleet_machines.covert import GaussianPlayer
from banditfleet_machines.machine import Machine
from tests.support.covert import settings_of

SETTINGS = settings_of([0.3, 1.0], 0.1)


class Journal:
    def __init__(self, pulls=()):
        self.written, self.events, self.committed = list(pulls), [], len(pulls)

    def pulls(self):
        return iter(self.written[:])

    def write_pull(self, pull):
        self.written.append(pull)

    def write_events(self, events):
        self.events += events

    def commit(self):
        self.committed = len(self.written)


class Wire:
    def __init__(self, journal=None, settings=SETTINGS, **timing):
        self.journal = journal or Journal()
        self.coordinator = CovertCoordinator(
            settings, Timing(**timing), "sensor", "run", self.journal
        )
        self.coordinator.run_until(RunUntil())
        self.machine = Machine(GaussianPlayer([1.0, 0.0]), session=0)
        self.now, self.questions = 0.0, []

    def run(self, copies=lambda: 1, until=lambda: False):
        dispatcher = self.coordinator.dispatcher
        while not (self.coordinator.finished or until()):
            dispatcher.tick(self.now)
            wake_at = min(self.coordinator.step(self.now), dispatcher.wake_at)
            sent, dispatcher.outbox = dispatcher.outbox, []
            for _, message in sent:
                if isinstance(message, Question):
                    assert self.journal.committed == message.number - 1
                    self.questions.append((self.now, message))
                for _ in range(copies()):
                    response = self.machine.receive(message)
                    for _ in range(copies()):
                        dispatcher.receive(0, response, self.now)
            self.now = self.now if sent else max(wake_at, self.now)
        return self


@pytest.fixture(scope="module")
def calm():
    return Wire().run()


def test_null_steps_send_nothing(calm):
    ledger = calm.coordinator.strategy.ledger
    assert calm.coordinator.strategy.outcome == "identified"
    assert len(calm.questions) == ledger.pulls < ledger.steps / 20


def test_lost_and_repeated_messages_change_nothing(calm):
    chance = random.Random(1)
    wire = Wire().run(copies=lambda: chance.choice([0, 1, 1, 2]))
    assert len(wire.questions) > len(calm.questions)
    assert wire.journal.written == calm.journal.written


def test_a_machine_that_dies_and_returns_loses_no_pull(calm):
    wire = Wire()
    wire.run(until=lambda: len(wire.journal.written) == 10)
    wire.run(copies=lambda: 0, until=lambda: wire.now > 35)
    wire.machine = Machine(GaussianPlayer([1.0, 0.0]), session=99)
    assert wire.run().journal.written == calm.journal.written
    assert [event.kind for event in wire.journal.events] == ["unreachable", "back"]


def test_a_machine_that_never_answers_ends_the_run():
    wire = Wire(start_timeout_s=30)
    with pytest.raises(RunError, match="No reading from sensor in 30 s"):
        wire.run(copies=lambda: 0)
    assert wire.now == pytest.approx(30, abs=0.1)


@pytest.mark.parametrize("kept", [1, 17, None])
def test_a_run_resumes_from_its_journal(calm, kept):
    resumed = Wire(Journal(calm.journal.written[:kept])).run()
    assert resumed.journal.written == calm.journal.written
    assert resumed.coordinator.strategy.ledger == calm.coordinator.strategy.ledger


def test_another_runs_journal_is_refused(calm):
    with pytest.raises(RunError, match="Pull 1 on record"):
        Wire(Journal(calm.journal.written), settings_of([0.3, 1.0], 0.1, seed=2))


def test_it_holds_before_the_first_pull_past_its_order(calm):
    wire = Wire()
    wire.coordinator.run_until(RunUntil(until=calm.journal.written[5].step - 1))
    wire.run(until=lambda: wire.coordinator.holding)
    assert wire.journal.written == calm.journal.written[:5]
    assert wire.coordinator.recorded.spent == calm.journal.written[4].spent


def test_a_run_may_end_before_its_first_pull():
    wire = Wire(settings=settings_of([0.3, 1.0], 0.1, max_steps=1)).run()
    assert (wire.coordinator.strategy.outcome, wire.coordinator.recorded.steps) == ("undecided", 1)
    assert wire.questions == []


def test_round_s_gives_every_step_its_time(calm):
    times = [now for now, _ in Wire(round_s=0.01).run().questions]
    assert times == pytest.approx([pull.step * 0.01 for pull in calm.journal.written])
