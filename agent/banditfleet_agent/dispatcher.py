"""Gets each question answered once, over a network that loses, repeats and delays. No I/O.

It knows sessions, resends and deadlines, and nothing of what the questions mean.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from banditfleet_agent.health import Health
from banditfleet_core.drops import Drops, printable
from banditfleet_core.limits import HEARTBEAT_S
from banditfleet_core.messages import Answer, Hello, Message, MessageError, Presence, Question

log = logging.getLogger("banditfleet.agent")

RESENDS_PER_DEADLINE = 20
_SHORTEST_WAIT_S = 0.02
_LONGEST_LULL_S = 0.25
_IN_LINE_S = 0.002  # what one exchange may cost a busy broker
_PROBE_S = (0.25, 2.0)
_TWIN_SIGHTINGS = 3


@dataclass
class _Errand:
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
    greeted_at: float = -math.inf
    probe_s: float = _PROBE_S[0]
    longest_probe_s: float = _PROBE_S[1]
    round_trip_s: float | None = None
    wait_s: float = math.inf
    numbers: deque[int] = field(default_factory=lambda: deque(maxlen=128))


class Dispatcher:
    """Machines are numbered as in `hellos`. Whoever drives it empties `outbox`."""

    def __init__(self, run: str, hellos: Mapping[str, Hello]) -> None:
        self.run = run
        self.outbox: list[tuple[int, Message]] = []
        self.answers: dict[int, Answer] = {}
        self.drops = Drops(log)
        self.wake_at = 0.0
        self.peers = [_Peer(name, hello) for name, hello in hellos.items()]
        self._errands: dict[int, _Errand] = {}
        self._answered_at = -math.inf

    @property
    def busy(self) -> bool:
        return bool(self._errands)

    def is_present(self, machine: int) -> bool:
        return self.peers[machine].session is not None

    def forget(self, machine: int, allowance_s: float = math.inf) -> None:
        """The machine must say again that it is there, maybe within a time of its own."""
        peer = self.peers[machine]
        peer.session = peer.newcomer = None
        peer.longest_probe_s = min(_PROBE_S[1], allowance_s / RESENDS_PER_DEADLINE)
        peer.probe_s = min(_PROBE_S[0], peer.longest_probe_s)
        peer.sent_at = self.wake_at = -math.inf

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
        peer = self.peers[machine]
        longest_wait_s = allowance_s / RESENDS_PER_DEADLINE
        self._errands[machine] = _Errand(question, check, now, now + allowance_s, longest_wait_s)
        self.answers.pop(machine, None)
        peer.numbers.append(question.number)
        peer.health.requests += 1
        self._send(machine, now)

    def extend(self, seconds: float) -> None:
        for errand in self._errands.values():
            errand.deadline += seconds

    def receive(self, machine: int, message: Presence | Answer, now: float) -> None:
        if isinstance(message, Presence):
            self._meet(machine, message, now)
            return
        try:
            self._accept(machine, message, now)
        except MessageError as error:
            self.drop(machine, error)

    def drop(self, machine: int, reason: MessageError) -> None:
        self.peers[machine].health.dropped += 1
        self.drops.add(self.peers[machine].name, reason)

    def tick(self, now: float) -> None:
        """Resend, probe and give up, as the time calls for. It is cheap before `wake_at`."""
        if now < self.wake_at:
            return
        for machine, peer in enumerate(self.peers):
            errand = self._errands.get(machine)
            if errand and now >= errand.deadline:
                del self._errands[machine]
                self.forget(machine)
            elif now >= self._due(machine):
                if errand:
                    peer.wait_s = 2 * min(peer.wait_s, errand.longest_wait_s)
                    # Only now, when the session in hand has failed to answer, is another tried.
                    if peer.newcomer is not None:
                        peer.session, peer.newcomer = peer.newcomer, None
                elif peer.session is None:
                    peer.probe_s = min(2 * peer.probe_s, peer.longest_probe_s)
                self._send(machine, now)
        soonest = min(map(self._due, range(len(self.peers))))
        if self._errands:  # answers shorten the line, and so bring the resends forward
            soonest = min(soonest, now + _LONGEST_LULL_S)
        self.wake_at = max(soonest, now + _SHORTEST_WAIT_S / 4)

    def _due(self, machine: int) -> float:
        peer = self.peers[machine]
        if (errand := self._errands.get(machine)) is None:
            return peer.sent_at + (peer.probe_s if peer.session is None else HEARTBEAT_S)
        wait_s = min(peer.wait_s, errand.longest_wait_s)
        # While a large fleet's answers still stream in, the missing ones are probably in line.
        # Copies would lengthen that line, and a broker that falls behind never catches up.
        lull_s = max(min(wait_s, _LONGEST_LULL_S), len(self._errands) * _IN_LINE_S)
        lull_at = max(self._answered_at, errand.asked_at) + lull_s
        halfway = (errand.asked_at + errand.deadline) / 2
        return min(max(peer.sent_at + wait_s, min(lull_at, halfway)), errand.deadline)

    def _send(self, machine: int, now: float) -> None:
        peer, errand = self.peers[machine], self._errands.get(machine)
        if errand and peer.session is not None:
            if errand.question.session != peer.session:
                errand.question = errand.question.model_copy(update={"session": peer.session})
            peer.health.resends += errand.sends > 0
            errand.sends += 1
            self.outbox.append((machine, errand.question))
        else:
            self._greet(machine, now)
        peer.sent_at = now
        self.wake_at = min(self.wake_at, self._due(machine))

    def _greet(self, machine: int, now: float) -> None:
        self.peers[machine].greeted_at = now
        self.outbox.append((machine, self.peers[machine].hello))

    def _meet(self, machine: int, presence: Presence, now: float) -> None:
        peer = self.peers[machine]
        if not presence.online:
            return  # a will can arrive after its machine is back, so only a deadline counts
        if presence.error:
            if peer.complaint is None:
                peer.complaint = printable(presence.error)
                log.warning("%s cannot take part: %s", peer.name, peer.complaint)
        elif presence.run != self.run:
            if now - peer.greeted_at >= _SHORTEST_WAIT_S:
                self._greet(machine, now)
        else:
            peer.max_batch = presence.max_batch
            if peer.session is None:
                peer.session = presence.session
                if machine in self._errands:
                    self._send(machine, now)
            elif presence.session != peer.session:
                peer.newcomer = presence.session

    def _accept(self, machine: int, answer: Answer, now: float) -> None:
        peer, errand = self.peers[machine], self._errands.get(machine)
        if answer.run != self.run:
            raise MessageError(f"run: {answer.run} is another run")
        if errand is None or answer.number != errand.question.number:
            if answer.number not in peer.numbers:
                raise MessageError(f"number: request {answer.number} is stale or was never sent")
            peer.health.repeats += 1
            self._answered_at = now
            return
        errand.check(answer)
        del self._errands[machine]
        self.answers[machine] = answer
        self._answered_at = now
        if errand.sends == 1:  # Karn's rule: after a resend, which copy was answered is unknown
            self._measure(peer, now - peer.sent_at)
        if peer.newcomer not in (None, answer.session):
            self._sight_twin(peer)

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
