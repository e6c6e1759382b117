"""Gets each question answered once, over a network that loses, repeats and delays messages.

It handles sessions, resends and deadlines. It does not know what the questions mean, and it does no
I/O. A machine picks a new session number at each boot. The dispatcher sends it hellos until it
answers with that number, and from then on the machine is *present* and can be asked.
"""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from banditfleet_agent.decoding import is_reply
from banditfleet_agent.events import Event
from banditfleet_core.protocol import HEARTBEAT_S
from banditfleet_core.protocol.messages import (
    Answer,
    Hello,
    Message,
    MessageError,
    Presence,
    Question,
    Reply,
    Request,
)
from banditfleet_core.protocol.status import Unjudged
from banditfleet_core.service_log import Drops, printable

log = logging.getLogger("banditfleet.agent")

RESENDS_PER_DEADLINE = 20  # at least
_SHORTEST_RESEND_S = 0.02
_LONGEST_LULL_S = 0.25  # see `_next_action_at` for this and the next
_BROKER_S_PER_REQUEST = 0.002

# A tick looks at every machine. So in a large fleet two ticks are this far apart for each machine
# beyond the first hundred, which keeps them to a few percent of the time.
_TICK_S_PER_MACHINE = 100e-6
_HELLO_S_PER_MACHINE = 400e-6  # likewise two hellos, or they would keep the fleet from logging in

# The interval between hellos to a machine that is not present doubles, within these bounds.
_FIRST_HELLO_S, _LONGEST_HELLO_S = 0.25, 2.0
# So does the time for which a machine is set aside. No pause of a device may last over an hour.
_FIRST_ASIDE_S, _LONGEST_ASIDE_S = 30.0, 1_800.0

# A device that said it would sleep for t seconds is overdue after _SLOW_TIMER·t + _BOOT_S.
_SLOW_TIMER = 1.1
_BOOT_S = 60.0

_DUPLICATES_TO_WARN = 3  # one alone may be a delayed message from before a reboot
_DUPLICATE_GONE_S = 6 * HEARTBEAT_S  # after so long with no sign of a second machine
_CLAMPED_TO_DOUBT = 32  # readings in a row
_MOST_READ_ERRORS = 5  # the different error texts that are logged for one machine
BINS_PER_DECADE = 10


@dataclass
class Health:
    """Statistics on a machine and its link. They are for the report, and decide nothing."""

    requests: int = 0
    resends: int = 0
    repeats: int = 0  # replies that came twice, or after their deadline
    dropped: int = 0  # its messages that were invalid
    clamped: int = 0  # readings outside a device's range, as counted by the device
    round_trips: Counter[int] = field(default_factory=Counter)
    """A histogram. Bin b counts the round trips from 10^(b/10) seconds up to the next bin."""

    def add_round_trip(self, seconds: float) -> None:
        self.round_trips[math.floor(BINS_PER_DECADE * math.log10(max(seconds, 1e-5)))] += 1

    def __add__(self, other: "Health") -> "Health":
        return Health(**{key: value + vars(other)[key] for key, value in vars(self).items()})


@dataclass(slots=True)
class _PendingRequest:
    question: Question
    check: Callable[[Answer], None]
    asked_at: float
    deadline: float
    longest_resend_s: float
    sends: int = 0
    is_rejected: bool = False


class Holdup(NamedTuple):
    """The agent waits for a machine: for its reply, or else for it to show up."""

    machine: str
    waited_s: float
    number: int = 0  # of the request
    pulls: int = 0  # that it asks for
    last_took_s: float = 0.0  # for the machine's previous reply
    dropped_for: str | None = None  # why one of its messages was dropped meanwhile
    is_rejected: bool = False  # that was the reply, which a machine may only repeat


@dataclass(slots=True)
class _Contact:
    """What the dispatcher knows of one machine."""

    name: str
    hello: Hello
    health: Health = field(default_factory=Health)

    session: int | None = None  # None while the machine is not present
    other_session: int | None = None  # it has rebooted, or a second machine has the same id
    duplicates_seen: int = 0  # how often that lately proved to be a second machine
    duplicate_seen_at: float = -math.inf
    last_answer: Answer | None = None
    max_batch: int | None = None  # the most rounds that it accepts in one request
    join_error: str | None = None  # why it says that it cannot take part
    read_errors: set[str] = field(default_factory=set)  # those already logged
    last_read_error: str | None = None
    dropped_for: str | None = None  # why a message was dropped, since it was last asked or present

    sent_at: float = -math.inf  # when the last message of any kind went to it
    hello_sent_at: float = -math.inf
    hello_interval_s: float = _FIRST_HELLO_S
    longest_hello_interval_s: float = _LONGEST_HELLO_S
    wakes_at: float = -math.inf  # it is asleep until then, and gets no hellos
    slept_instead: bool = False  # it went to sleep instead of answering its last question
    next_aside_s: float = _FIRST_ASIDE_S
    excused_until: float = -math.inf  # no question to it expires sooner

    round_trip_s: float | None = None  # a moving average
    resend_s: float = math.inf  # how long to wait for an answer before sending again
    took_s: float = 0.0  # for its last answer, from when the question was first sent
    recent_questions: deque[int] = field(default_factory=lambda: deque(maxlen=128))  # by number


class Dispatcher:
    """Machines are numbered from 0, in the order of `hellos`.

    The caller gives each incoming message to `receive`, calls `tick` again by `wake_at`, and takes
    the messages to send out of `outbox`.
    """

    def __init__(self, run: str, hellos: Mapping[str, Hello]) -> None:
        self.run = run
        self.outbox: list[tuple[int, Message]] = []
        self.answers: dict[int, Answer] = {}  # each machine's accepted answer, until it is taken
        self.aside: dict[int, float] = {}  # each machine that is set aside, and until when
        self.asleep: dict[int, float] = {}  # each sleeping device, and when it is overdue
        self.woken: dict[int, None] = {}  # an ordered set: the devices not asked since they woke
        self.duplicated: set[int] = set()  # the ids to which two machines answer
        self.unheard: set[int] = set()  # those in `asleep` that are only presumed to be
        self.drops = Drops(log)
        self.wake_at = 0.0
        self.last_answer_at = -math.inf  # from any machine
        self.contacts = [_Contact(name, hello) for name, hello in hellos.items()]
        self._clamped_in_a_row = Counter[int]()  # by device, while its readings are all clamped
        self._pending: dict[int, _PendingRequest] = {}
        self._events: list[tuple[type[Event], str, str]] = []  # each one's type, machine and text
        many = max(len(hellos) - 100, 0)
        self._between_ticks_s = min(_TICK_S_PER_MACHINE * many, _LONGEST_HELLO_S)
        self._may_tick_at = -math.inf
        self._heartbeat_s = HEARTBEAT_S - self._between_ticks_s
        self._between_hellos_s = min(_HELLO_S_PER_MACHINE * many, self._heartbeat_s)

    @property
    def busy(self) -> bool:
        """Whether any question still waits for its answer."""
        return bool(self._pending)

    @property
    def open_questions(self) -> int:
        return len(self._pending)

    @property
    def out_of_range(self) -> set[int]:
        """The devices that have long clamped every reading."""
        return {m for m, count in self._clamped_in_a_row.items() if count >= _CLAMPED_TO_DOUBT}

    @property
    def doubts(self) -> dict[int, Unjudged]:
        """The machines that cannot be judged, for a reason that only their messages show."""
        causes: dict[Unjudged, set[int]] = {
            "not-heard": self.unheard,
            "out-of-range": self.out_of_range,
            "duplicate-id": self.duplicated,
        }
        return {machine: why for why, machines in causes.items() for machine in machines}

    def presume_asleep(self, machine: int, until: float) -> None:
        """For a device that may have gone to sleep before the agent started."""
        if not (self.is_present(machine) or machine in self.asleep):
            self.asleep[machine] = until
            self.unheard.add(machine)

    def is_present(self, machine: int) -> bool:
        return self.contacts[machine].session is not None

    def awaits(self, machine: int) -> bool:
        """Whether a question to this machine still waits for its answer."""
        return machine in self._pending

    def awaits_only(self, machines: Set[int]) -> bool:
        """Whether no machine other than these still owes an answer."""
        return self._pending.keys() <= machines

    def holdup(self, machine: int, now: float) -> Holdup | None:
        """If a request to this machine still waits for its reply."""
        contact, pending = self.contacts[machine], self._pending.get(machine)
        if not (pending and isinstance(request := pending.question, Request)):
            return None
        return Holdup(
            contact.name,
            now - pending.asked_at,
            request.number,
            len(request.rounds),
            contact.took_s,
            contact.dropped_for,
            pending.is_rejected,
        )

    def is_asleep(self, machine: int, now: float) -> bool:
        """Whether it has said that it sleeps, and is not yet overdue."""
        return now < self.asleep.get(machine, -math.inf)

    def ask(
        self,
        machine: int,
        question: Question,
        check: Callable[[Answer], None],
        timeout_s: float,
        now: float,
    ) -> None:
        """Send the question again and again, until an answer is accepted or `timeout_s` is over.

        `check` rejects an answer by raising `MessageError`. An accepted one goes into `answers`.
        The question's session is filled in here. A machine that is asleep or set aside is
        not asked.
        """
        self.answers.pop(machine, None)
        self.woken.pop(machine, None)
        contact = self.contacts[machine]
        contact.slept_instead = self.is_asleep(machine, now)
        if machine in self.aside or contact.slept_instead:
            return
        deadline = max(now + timeout_s, contact.excused_until)
        self._pending[machine] = _PendingRequest(
            question, check, now, deadline, timeout_s / RESENDS_PER_DEADLINE
        )
        contact.recent_questions.append(question.number)
        contact.dropped_for = None
        contact.health.requests += 1
        self._send(machine, now)

    def withdraw(self, machine: int) -> None:
        """Cancel the question to this machine, and discard its answer if that has come."""
        self._pending.pop(machine, None)
        self.answers.pop(machine, None)

    def expire(self, machine: int) -> None:
        """Let the machine miss its deadline now, because it is known that no answer can come."""
        if pending := self._pending.get(machine):
            pending.deadline = -math.inf
        self.drop_session(machine)

    def extend(self, seconds: float) -> None:
        """Give every open question this much more time."""
        for pending in self._pending.values():
            pending.deadline += seconds

    def excuse(self, machine: int, until: float) -> None:
        """Let no question to the machine expire sooner, unless its session is dropped first."""
        self.contacts[machine].excused_until = until
        if pending := self._pending.get(machine):
            pending.deadline = max(pending.deadline, until)

    def postpone(self, machine: int, seconds: float) -> None:
        """Do not count this time against the machine: the agent had not yet sent its message."""
        self.contacts[machine].sent_at += seconds
        if pending := self._pending.get(machine):
            pending.asked_at += seconds
            pending.deadline += seconds

    def drop_session(self, machine: int, timeout_s: float = math.inf) -> None:
        """Drop the machine's session, and send it hellos until it is present again.

        A caller that will wait only `timeout_s` says so, and enough hellos then fit in that time.
        """
        contact = self.contacts[machine]
        contact.session = contact.other_session = contact.dropped_for = None
        contact.longest_hello_interval_s = min(_LONGEST_HELLO_S, timeout_s / RESENDS_PER_DEADLINE)
        contact.hello_interval_s = min(_FIRST_HELLO_S, contact.longest_hello_interval_s)
        contact.sent_at = contact.wakes_at = contact.excused_until = self.wake_at = -math.inf

    def set_aside(self, machine: int, event_type: type[Event], reason: str, now: float) -> None:
        """Stop asking the machine and listening to it for a while, twice as long each time."""
        contact = self.contacts[machine]
        self.aside[machine] = now + contact.next_aside_s
        text = f"{reason}, so it is set aside for {contact.next_aside_s:g} s"
        self.add_event(event_type, machine, text)
        contact.next_aside_s = min(2 * contact.next_aside_s, _LONGEST_ASIDE_S)
        self._pending.pop(machine, None)
        self.drop_session(machine)

    def add_event(self, event_type: type[Event], machine: int, text: str) -> None:
        """Keep an event until the coordinator, which knows the round, takes it."""
        self._events.append((event_type, self.contacts[machine].name, text))

    def take_events(self, round: int) -> list[Event]:
        kept, self._events = self._events, []
        return [event_type(round, name, text) for event_type, name, text in kept]

    def receive(self, machine: int, message: Presence | Answer, now: float) -> None:
        if machine in self.aside:
            return
        if type(message) is Presence:  # `isinstance` is slow with a pydantic model
            self._on_presence(machine, message, now)
            return
        try:
            self._on_answer(machine, message, now)
        except MessageError as error:
            self.drop(machine, error)

    def drop(self, machine: int, reason: MessageError) -> None:
        """Count and log an invalid message from this machine."""
        self.contacts[machine].health.dropped += 1
        self.contacts[machine].dropped_for = printable(str(reason))
        self.drops.add(self.contacts[machine].name, reason)

    def report_failed_read(self, machine: int, reason: str) -> None:
        contact = self.contacts[machine]
        contact.last_read_error = reason
        if reason not in contact.read_errors and len(contact.read_errors) < _MOST_READ_ERRORS:
            contact.read_errors.add(reason)
            log.warning("%s has a failed read: %s", contact.name, printable(reason))

    def tick(self, now: float) -> None:
        """Send the resends and hellos that are due, and drop the questions past their deadline."""
        self.wake_at = max(self.wake_at, self._may_tick_at)
        if now < self.wake_at:
            return
        if self._between_ticks_s:
            self._may_tick_at = now + self._between_ticks_s
        for machine in list(self.duplicated):
            if now > self.contacts[machine].duplicate_seen_at + _DUPLICATE_GONE_S:
                self.duplicated.remove(machine)
        for machine, contact in enumerate(self.contacts):
            pending = self._pending.get(machine)
            if pending and now >= pending.deadline:
                del self._pending[machine]
                self.drop_session(machine)
            elif now >= self._next_action_at(machine):
                self.aside.pop(machine, None)
                if pending:
                    contact.resend_s = 2 * min(contact.resend_s, pending.longest_resend_s)
                    # Switch sessions only once the current one has failed to answer, so that a
                    # second machine with the same id cannot displace one that works.
                    if contact.other_session is not None:
                        contact.session, contact.other_session = contact.other_session, None
                elif contact.session is None:
                    doubled_s = 2 * contact.hello_interval_s
                    contact.hello_interval_s = min(doubled_s, contact.longest_hello_interval_s)
                self._send(machine, now)
        soonest = min(map(self._next_action_at, range(len(self.contacts))))
        if self._pending:  # each answer that comes can make the other resends due sooner
            soonest = min(soonest, now + _LONGEST_LULL_S)
        self.wake_at = max(soonest, now + _SHORTEST_RESEND_S / 4, self._may_tick_at)

    def _next_action_at(self, machine: int) -> float:
        """When `tick` must next send to this machine, or give up on its question."""
        contact = self.contacts[machine]
        if machine in self.aside:
            return self.aside[machine]
        if (pending := self._pending.get(machine)) is None:
            interval_s = self._heartbeat_s
            if contact.session is None:
                interval_s = max(contact.hello_interval_s, self._between_hellos_s)
            return max(contact.sent_at + interval_s, contact.wakes_at)
        resend_s = min(contact.resend_s, pending.longest_resend_s)
        # While a large fleet's answers still stream in, the missing ones are probably queued at the
        # broker. Resends would lengthen that queue, and the broker might never catch up. So in the
        # first half of its time a question also waits for a lull: a time with no answer from any
        # machine, long enough for the broker to have handled every open request.
        lull_s = max(min(resend_s, _LONGEST_LULL_S), len(self._pending) * _BROKER_S_PER_REQUEST)
        lull_at = max(self.last_answer_at, pending.asked_at) + lull_s
        halfway = (pending.asked_at + pending.deadline) / 2
        resend_at = max(contact.sent_at + resend_s, min(lull_at, halfway))
        return min(resend_at, pending.deadline)

    def _send(self, machine: int, now: float) -> None:
        """Send the machine its question, if it has one and is present, and otherwise a hello."""
        contact, pending = self.contacts[machine], self._pending.get(machine)
        if pending and contact.session is not None:
            if pending.question.session != contact.session:
                pending.question = pending.question.model_copy(update={"session": contact.session})
            if pending.sends:
                contact.health.resends += 1
            pending.sends += 1
            self.outbox.append((machine, pending.question))
        else:
            self._send_hello(machine, now)
        contact.sent_at = now
        # No resend is due before its interval is over. That settles it for most of a large batch.
        if not pending or now + min(contact.resend_s, pending.longest_resend_s) < self.wake_at:
            self.wake_at = min(self.wake_at, self._next_action_at(machine))

    def _send_hello(self, machine: int, now: float) -> None:
        self.contacts[machine].hello_sent_at = now
        self.outbox.append((machine, self.contacts[machine].hello))

    def _on_presence(self, machine: int, presence: Presence, now: float) -> None:
        contact = self.contacts[machine]
        if not presence.online:
            return  # a will can arrive after its machine is back, so only deadlines are trusted
        self.unheard.discard(machine)
        if presence.sleep_s:
            self._on_sleep(machine, presence.sleep_s, now)
            return
        if now < contact.wakes_at:  # it has woken early
            contact.wakes_at = self.wake_at = -math.inf
        if presence.error:
            if contact.join_error is None:
                contact.join_error = printable(presence.error)
                log.warning("%s cannot take part: %s", contact.name, contact.join_error)
        elif presence.run != self.run:  # it has had no hello from this run yet
            if now - contact.hello_sent_at >= _SHORTEST_RESEND_S:
                self._send_hello(machine, now)
        else:
            contact.max_batch = presence.max_batch
            if self.asleep.pop(machine, None) is not None:
                self.woken[machine] = None
            if contact.session is None:
                contact.session = presence.session
                if machine in self._pending:
                    self._send(machine, now)
            elif presence.session != contact.session:
                contact.other_session = presence.session
            elif contact.other_session is not None:  # so both sessions are alive
                self._on_duplicate_id(machine, now)

    def _on_sleep(self, machine: int, sleep_s: float, now: float) -> None:
        contact = self.contacts[machine]
        if pending := self._pending.pop(machine, None):
            # The question and this message may have crossed on the way. But a device that has had
            # the question for half of its time has ignored it, which counts as a missed deadline.
            contact.slept_instead = now < (pending.asked_at + pending.deadline) / 2
        self.drop_session(machine)
        self.woken.pop(machine, None)
        contact.wakes_at = now + sleep_s
        self.asleep[machine] = now + _SLOW_TIMER * sleep_s + _BOOT_S

    def _on_answer(self, machine: int, answer: Answer, now: float) -> None:
        contact, pending = self.contacts[machine], self._pending.get(machine)
        if answer.run != self.run:
            raise MessageError(f"run: {answer.run} is another run")
        if pending is None or answer.number != pending.question.number:
            if answer.number not in contact.recent_questions:
                raise MessageError(f"number: request {answer.number} is stale or was never sent")
            contact.health.repeats += 1
            self.last_answer_at = now
            last = contact.last_answer
            is_same_turn = last and (last.number, last.session) == (answer.number, answer.session)
            if is_same_turn and last != answer:  # one machine would have sent the same again
                self._on_duplicate_id(machine, now)
            return
        try:
            pending.check(answer)
        except MessageError:
            pending.is_rejected = True
            raise
        del self._pending[machine]
        self.answers[machine] = contact.last_answer = answer
        contact.took_s = now - pending.asked_at
        self.last_answer_at = now
        if pending.sends == 1:  # Karn's rule: after a resend, which copy was answered is unknown
            self._add_round_trip(contact, now - contact.sent_at)
        if contact.other_session not in (None, answer.session):  # so both sessions are alive
            self._on_duplicate_id(machine, now)
        if is_reply(answer):
            if answer.error:
                self.report_failed_read(machine, answer.error)
            if answer.clamped or machine in self._clamped_in_a_row:
                self._count_clamped(machine, answer)

    def _count_clamped(self, machine: int, reply: Reply) -> None:
        contact, clamped = self.contacts[machine], reply.clamped or 0
        if clamped and not contact.health.clamped:
            log.warning("%s has readings outside its reward_range, and clamps them.", contact.name)
        contact.health.clamped += clamped
        if clamped < len(reply.rewards) - reply.rewards.count(None):
            del self._clamped_in_a_row[machine]
        else:
            self._clamped_in_a_row[machine] += clamped

    def _add_round_trip(self, contact: _Contact, round_trip_s: float) -> None:
        """Update the moving average as TCP does, and resend after three times that average."""
        contact.health.add_round_trip(round_trip_s)
        average_s = contact.round_trip_s or round_trip_s
        contact.round_trip_s = average_s + (round_trip_s - average_s) / 8
        contact.resend_s = max(3 * contact.round_trip_s, _SHORTEST_RESEND_S)

    def _on_duplicate_id(self, machine: int, now: float) -> None:
        contact = self.contacts[machine]
        is_recent = now <= contact.duplicate_seen_at + _DUPLICATE_GONE_S
        contact.duplicates_seen = contact.duplicates_seen + 1 if is_recent else 1
        contact.other_session, contact.duplicate_seen_at = None, now
        if contact.duplicates_seen >= _DUPLICATES_TO_WARN and machine not in self.duplicated:
            self.duplicated.add(machine)
            log.warning(
                "Two machines answer to the id %s. Give each an id of its own. If its device file "
                "was stolen, use `banditfleet enroll --renew`.",
                contact.name,
            )
