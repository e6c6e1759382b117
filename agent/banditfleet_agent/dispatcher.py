"""Gets each question answered once, over a network that loses, repeats and delays. No I/O.

It knows sessions, resends and deadlines, and nothing of what the questions mean.
"""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field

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
)
from banditfleet_core.service_log import Drops, printable

log = logging.getLogger("banditfleet.agent")

RESENDS_PER_DEADLINE = 20
_SHORTEST_WAIT_S = 0.02
_LONGEST_LULL_S = 0.25
_IN_LINE_S = 0.002  # what one exchange may cost a busy broker
_PROBE_S = (0.25, 2.0)
_TWIN_SIGHTINGS = 3
_ASIDE_S = (30.0, 1_800.0)  # so that it can be back within the hour that any pause may last
_OVERSLEEP = 1.1  # a board's timer may be this slow
_BOOT_S = 60.0
_MOST_READ_ERRORS = 5  # different ones that are shown for one machine
BINS_PER_DECADE = 10


@dataclass
class Health:
    """How a machine and its link fared. None of it reaches a decision or a summary."""

    requests: int = 0
    resends: int = 0
    repeats: int = 0  # replies that came twice, or after their deadline
    dropped: int = 0
    clamped: int = 0  # readings outside a device's range, by its own count
    round_trips: Counter[int] = field(default_factory=Counter)
    """Bin b counts the round trips from 10^(b/10) seconds up to the next bin."""

    def add_round_trip(self, seconds: float) -> None:
        self.round_trips[math.floor(BINS_PER_DECADE * math.log10(max(seconds, 1e-5)))] += 1

    def __add__(self, other: "Health") -> "Health":
        return Health(**{key: value + vars(other)[key] for key, value in vars(self).items()})


@dataclass
class _PendingRequest:
    question: Question
    check: Callable[[Answer], None]
    asked_at: float
    deadline: float
    longest_wait_s: float
    sends: int = 0


@dataclass
class _Peer:
    name: str
    hello: Hello
    health: Health = field(default_factory=Health)
    session: int | None = None
    newcomer: int | None = None  # another session that says it is this machine
    twin_sightings: int = 0
    max_batch: int | None = None
    complaint: str | None = None
    sent_at: float = -math.inf
    wakes_at: float = -math.inf
    excused: bool = False  # it went to sleep instead of answering its last question
    greeted_at: float = -math.inf
    probe_s: float = _PROBE_S[0]
    longest_probe_s: float = _PROBE_S[1]
    round_trip_s: float | None = None
    wait_s: float = math.inf
    numbers: deque[int] = field(default_factory=lambda: deque(maxlen=128))
    took_s: float = 0.0  # from the first copy of its last answered question
    aside_s: float = _ASIDE_S[0]  # for how long it is set aside next
    read_errors: set[str] = field(default_factory=set)


class Dispatcher:
    """Machines are numbered as in `hellos`. Whoever drives it empties `outbox`."""

    def __init__(self, run: str, hellos: Mapping[str, Hello]) -> None:
        self.run = run
        self.outbox: list[tuple[int, Message]] = []
        self.answers: dict[int, Answer] = {}
        self.aside: dict[int, float] = {}  # the machines that nobody listens to, and until when
        self.asleep: dict[int, float] = {}  # and from when on it has overslept
        self.woken: dict[int, None] = {}  # those not asked since they woke, the earliest first
        self.notices: list[tuple[int, type[Event], str]] = []  # a machine, an event and its text
        self.drops = Drops(log)
        self.wake_at = 0.0
        self.peers = [_Peer(name, hello) for name, hello in hellos.items()]
        self._pending: dict[int, _PendingRequest] = {}
        self._answered_at = -math.inf

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    def is_present(self, machine: int) -> bool:
        return self.peers[machine].session is not None

    def is_asked(self, machine: int) -> bool:
        return machine in self._pending

    def awaits_only(self, machines: Set[int]) -> bool:
        return self._pending.keys() <= machines

    def is_asleep(self, machine: int, now: float) -> bool:
        """False for one that should have woken by now."""
        return now < self.asleep.get(machine, -math.inf)

    def withdraw(self, machine: int) -> None:
        """Its answer is no longer wanted."""
        self._pending.pop(machine, None)
        self.answers.pop(machine, None)

    def forget(self, machine: int, allowance_s: float = math.inf) -> None:
        """The machine must say again that it is there, maybe within a time of its own."""
        peer = self.peers[machine]
        peer.session = peer.newcomer = None
        peer.longest_probe_s = min(_PROBE_S[1], allowance_s / RESENDS_PER_DEADLINE)
        peer.probe_s = min(_PROBE_S[0], peer.longest_probe_s)
        peer.sent_at = peer.wakes_at = self.wake_at = -math.inf

    def set_aside(self, machine: int, why: type[Event], reason: str, now: float) -> None:
        """Neither ask it nor listen to it for a while, twice as long each time."""
        peer = self.peers[machine]
        self.aside[machine] = now + peer.aside_s
        self.notices.append((machine, why, f"{reason}, so it is set aside for {peer.aside_s:g} s"))
        peer.aside_s = min(2 * peer.aside_s, _ASIDE_S[1])
        self._pending.pop(machine, None)
        self.forget(machine)

    def ask(
        self,
        machine: int,
        question: Question,
        check: Callable[[Answer], None],
        allowance_s: float,
        now: float,
    ) -> None:
        """Send until an answer passes `check`, which raises `MessageError`, or the time is up.

        The question's session is filled in here.
        """
        self.answers.pop(machine, None)
        self.woken.pop(machine, None)
        peer = self.peers[machine]
        peer.excused = self.is_asleep(machine, now)
        if machine in self.aside or peer.excused:
            return
        longest_wait_s = allowance_s / RESENDS_PER_DEADLINE
        self._pending[machine] = _PendingRequest(
            question, check, now, now + allowance_s, longest_wait_s
        )
        peer.numbers.append(question.number)
        peer.health.requests += 1
        self._send(machine, now)

    def expire(self, machine: int) -> None:
        """Its deadline is now, since no answer can come."""
        if pending := self._pending.get(machine):
            pending.deadline = -math.inf
        self.forget(machine)

    def extend(self, seconds: float) -> None:
        for pending in self._pending.values():
            pending.deadline += seconds

    def postpone(self, machine: int, seconds: float) -> None:
        """Its last message has waited this much longer to leave, which is not its fault."""
        self.peers[machine].sent_at += seconds
        if pending := self._pending.get(machine):
            pending.asked_at += seconds
            pending.deadline += seconds

    def receive(self, machine: int, message: Presence | Answer, now: float) -> None:
        if machine in self.aside:
            return
        if isinstance(message, Presence):
            self._on_presence(machine, message, now)
            return
        try:
            self._on_answer(machine, message, now)
        except MessageError as error:
            self.drop(machine, error)

    def drop(self, machine: int, reason: MessageError) -> None:
        self.peers[machine].health.dropped += 1
        self.drops.add(self.peers[machine].name, reason)

    def report_failed_read(self, machine: int, reason: str) -> None:
        peer = self.peers[machine]
        if reason not in peer.read_errors and len(peer.read_errors) < _MOST_READ_ERRORS:
            peer.read_errors.add(reason)
            log.warning("%s has a failed read: %s", peer.name, printable(reason))

    def tick(self, now: float) -> None:
        """Resend, probe and give up, as the time calls for. It is cheap before `wake_at`."""
        if now < self.wake_at:
            return
        for machine, peer in enumerate(self.peers):
            pending = self._pending.get(machine)
            if pending and now >= pending.deadline:
                del self._pending[machine]
                self.forget(machine)
            elif now >= self._due(machine):
                self.aside.pop(machine, None)
                if pending:
                    peer.wait_s = 2 * min(peer.wait_s, pending.longest_wait_s)
                    # Only now, when the session in hand has failed to answer, is another tried.
                    if peer.newcomer is not None:
                        peer.session, peer.newcomer = peer.newcomer, None
                elif peer.session is None:
                    peer.probe_s = min(2 * peer.probe_s, peer.longest_probe_s)
                self._send(machine, now)
        soonest = min(map(self._due, range(len(self.peers))))
        if self._pending:  # answers shorten the line, and so bring the resends forward
            soonest = min(soonest, now + _LONGEST_LULL_S)
        self.wake_at = max(soonest, now + _SHORTEST_WAIT_S / 4)

    def _due(self, machine: int) -> float:
        peer = self.peers[machine]
        if machine in self.aside:
            return self.aside[machine]
        if (pending := self._pending.get(machine)) is None:
            quiet_s = peer.probe_s if peer.session is None else HEARTBEAT_S
            return max(peer.sent_at + quiet_s, peer.wakes_at)
        wait_s = min(peer.wait_s, pending.longest_wait_s)
        # While a large fleet's answers still stream in, the missing ones are probably in line.
        # Copies would lengthen that line, and a broker that falls behind never catches up.
        lull_s = max(min(wait_s, _LONGEST_LULL_S), len(self._pending) * _IN_LINE_S)
        lull_at = max(self._answered_at, pending.asked_at) + lull_s
        halfway = (pending.asked_at + pending.deadline) / 2
        return min(max(peer.sent_at + wait_s, min(lull_at, halfway)), pending.deadline)

    def _send(self, machine: int, now: float) -> None:
        peer, pending = self.peers[machine], self._pending.get(machine)
        if pending and peer.session is not None:
            if pending.question.session != peer.session:
                pending.question = pending.question.model_copy(update={"session": peer.session})
            peer.health.resends += pending.sends > 0
            pending.sends += 1
            self.outbox.append((machine, pending.question))
        else:
            self._greet(machine, now)
        peer.sent_at = now
        self.wake_at = min(self.wake_at, self._due(machine))

    def _greet(self, machine: int, now: float) -> None:
        self.peers[machine].greeted_at = now
        self.outbox.append((machine, self.peers[machine].hello))

    def _on_presence(self, machine: int, presence: Presence, now: float) -> None:
        peer = self.peers[machine]
        if not presence.online:
            return  # a will can arrive after its machine is back, so only a deadline counts
        if presence.sleep_s:
            self._on_sleep(machine, presence.sleep_s, now)
            return
        if now < peer.wakes_at:
            peer.wakes_at = self.wake_at = -math.inf
        if presence.error:
            if peer.complaint is None:
                peer.complaint = printable(presence.error)
                log.warning("%s cannot take part: %s", peer.name, peer.complaint)
        elif presence.run != self.run:
            if now - peer.greeted_at >= _SHORTEST_WAIT_S:
                self._greet(machine, now)
        else:
            peer.max_batch = presence.max_batch
            if self.asleep.pop(machine, None) is not None:
                self.woken[machine] = None
            if peer.session is None:
                peer.session = presence.session
                if machine in self._pending:
                    self._send(machine, now)
            elif presence.session != peer.session:
                peer.newcomer = presence.session

    def _on_sleep(self, machine: int, sleep_s: float, now: float) -> None:
        peer = self.peers[machine]
        if pending := self._pending.pop(machine, None):
            # The two messages may have crossed. One that first sat on the question has no excuse.
            peer.excused = now < (pending.asked_at + pending.deadline) / 2
        self.forget(machine)
        self.woken.pop(machine, None)
        peer.wakes_at = now + sleep_s
        self.asleep[machine] = now + _OVERSLEEP * sleep_s + _BOOT_S

    def _on_answer(self, machine: int, answer: Answer, now: float) -> None:
        peer, pending = self.peers[machine], self._pending.get(machine)
        if answer.run != self.run:
            raise MessageError(f"run: {answer.run} is another run")
        if pending is None or answer.number != pending.question.number:
            if answer.number not in peer.numbers:
                raise MessageError(f"number: request {answer.number} is stale or was never sent")
            peer.health.repeats += 1
            self._answered_at = now
            return
        pending.check(answer)
        del self._pending[machine]
        self.answers[machine] = answer
        peer.took_s = now - pending.asked_at
        self._answered_at = now
        if pending.sends == 1:  # Karn's rule: after a resend, which copy was answered is unknown
            self._measure(peer, now - peer.sent_at)
        if peer.newcomer not in (None, answer.session):
            self._sight_twin(peer)
        if isinstance(answer, Reply) and answer.error:
            self.report_failed_read(machine, answer.error)
        if isinstance(answer, Reply) and answer.clamped:
            if not peer.health.clamped:
                log.warning("%s has readings outside its reward_range, and clamps them.", peer.name)
            peer.health.clamped += answer.clamped

    def _measure(self, peer: _Peer, round_trip_s: float) -> None:
        peer.health.add_round_trip(round_trip_s)
        smoothed_s = peer.round_trip_s or round_trip_s
        peer.round_trip_s = smoothed_s + (round_trip_s - smoothed_s) / 8
        peer.wait_s = max(3 * peer.round_trip_s, _SHORTEST_WAIT_S)

    def _sight_twin(self, peer: _Peer) -> None:
        peer.newcomer = None
        peer.twin_sightings += 1
        if peer.twin_sightings == _TWIN_SIGHTINGS:
            log.warning("Two machines answer to the id %s. Give each an id of its own.", peer.name)
