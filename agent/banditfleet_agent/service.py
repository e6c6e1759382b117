"""Puts the agent on MQTT: it hands the agent each message and the time, and sends its requests."""

import math
import random
import re
import time
from collections.abc import Callable
from typing import Protocol

from banditfleet_agent.decoding import report_decoder
from banditfleet_agent.dispatcher import Dispatcher, log
from banditfleet_agent.events import Flooding
from banditfleet_agent.pace import Throttle
from banditfleet_core.errors import RunError
from banditfleet_core.mqtt.endpoint import Endpoint
from banditfleet_core.mqtt.link import MAX_BACKOFF_S, Link
from banditfleet_core.protocol import MAX_BATCH, MAX_MACHINES, MAX_PAYLOAD_BYTES
from banditfleet_core.protocol.messages import (
    SESSIONS,
    Announcement,
    Answer,
    Decoder,
    End,
    Hello,
    MessageError,
    Presence,
    Refusal,
)
from banditfleet_core.protocol.quota import BURST_BYTES, Quota
from banditfleet_core.protocol.topics import agent_topic, machine_of, machine_topic

STRANGER = "a sender outside the fleet"
"""The name under which such senders' dropped messages are counted."""

_FIRST_ECHO_S = 5.0  # for the agent's first announcement to come back
_OUTAGE_S = 5.0  # a run with no end tells the user of an outage that lasts this long
_MOST_ON_THEIR_WAY = 2  # announcements; there are at least five in a deadline
_SIGN_OFF_S = 2.0  # for the machines to answer that the run has ended
_SIGN_OFF_S_PER_MACHINE = 200e-6  # more time, and between two copies, in a large fleet

# Sampling would notice a rate limit too late. So the first messages all go at QoS 1, until there
# have been this many requests, or this many messages of any kind.
_WATCHED_REQUESTS, _WATCHED_MESSAGES = 128, 512

# Being woken for a message costs more than handling it. So while many are expected, the agent lets
# them gather for this long for each, which is a fraction of the time that it will spend on them.
_GATHER_S_PER_MESSAGE = 20e-6
_SHORTEST_GATHER_S, _LONGEST_GATHER_S = 0.001, 0.05

_decode_announcement: Decoder[Announcement] = Decoder.of(Announcement)
_REWARDS = re.compile(rb'"rewards"\s*:\s*\[([^][]+)\]')


class BrokerClock:
    """The clock for deadlines. It stops `trust_s` after the broker was last proven to work.

    So when the broker dies or freezes, or the agent itself does, no machine takes the blame.
    """

    def __init__(self, trust_s: float) -> None:
        self.proven_at: float | None = None
        self._trust_s = trust_s
        self._now = 0.0
        self._read_at = 0.0

    def prove(self, monotonic: float) -> None:
        """The broker has just carried a message."""
        self.read(monotonic)
        self.proven_at = monotonic

    def is_running(self, monotonic: float) -> bool:
        return self.proven_at is not None and monotonic < self.proven_at + self._trust_s

    def read(self, monotonic: float) -> float:
        if self.proven_at is not None:
            self._now += max(min(monotonic, self.proven_at + self._trust_s) - self._read_at, 0)
        self._read_at = monotonic
        return self._now


class AnyCoordinator(Protocol):
    """A state machine that puts questions to the machines through its dispatcher."""

    @property
    def dispatcher(self) -> Dispatcher: ...

    @property
    def answer(self) -> type[Answer]:
        """The kind of answer that it expects."""

    @property
    def finished(self) -> bool: ...

    def step(self, now: float) -> float:
        """Do what can be done now, and say when to call again if no message comes."""


class AgentService:
    """Runs a coordinator over a link to the broker.

    It also announces the agent about once a second. Hearing its own announcements proves that the
    broker works, and hearing others shows that a second agent has the same fleet.

    It gives up after `timeout_s` without a broker. An `endless` one does so only until the broker
    has first worked, and from then on waits for it.
    """

    def __init__(
        self,
        coordinator: AnyCoordinator,
        endpoint: Endpoint,
        fleet: str,
        *,
        deadline_s: float,
        timeout_s: float,
        endless: bool = False,
    ) -> None:
        self._coordinator, self._fleet = coordinator, fleet
        self._dispatcher = coordinator.dispatcher
        self._timeout_s, self._endless = timeout_s, endless
        self._is_waiting = False  # it has told the user that it waits for the broker
        ids = [contact.name for contact in coordinator.dispatcher.contacts]
        self._request_topics = [machine_topic(fleet, id, "request") for id in ids]
        self._senders = {machine_topic(fleet, id, "report"): m for m, id in enumerate(ids)}
        self._own_topic = agent_topic(fleet)
        self._decode = report_decoder(coordinator.answer)
        self._announcement = Announcement(
            run=coordinator.dispatcher.run, session=random.randrange(SESSIONS), new=True
        )
        self._interval_s = min(1.0, deadline_s / 5)
        self._clock = BrokerClock(trust_s=2 * self._interval_s)
        self._announce_at = 0.0
        self._joined_at = math.inf
        self._connections = 0
        self._unheard = 0  # announcements sent since the last that came back
        self._on_their_way = 0  # all those of this connection that have not come back
        self._rival_session: int | None = None  # of another agent for this fleet
        self._give_way_at = math.inf  # when this agent stops, if that one is still there
        self._stopping = False
        self._quotas = [Quota() for _ in ids]
        self._strangers_quota = Quota()
        self.heard_at: list[float | None] = [None] * len(ids)  # Unix times
        self._muted: set[int] = set()
        self._throttle = Throttle()
        self._dropped = 0  # messages that the broker has dropped
        self._requests = self._watched = 0  # counts of messages sent
        # Messages that wait for the throttle: only the latest of each kind for each machine.
        self._held: dict[tuple[int, type], bytes] = {}
        self._stepped_at = 0.0
        self.link = Link(
            endpoint,
            [machine_topic(fleet, None, "report"), self._own_topic],
            log=log,
            timeout_s=timeout_s,
            backlog=5 * MAX_MACHINES,
        )

    @property
    def broker_time(self) -> float:
        """The time that the coordinator goes by."""
        return self._clock.read(time.monotonic())

    def stop(self) -> None:
        """Leave the run unfinished. The machines are not told, so that it can resume."""
        self._stopping = True
        self.link.wake()

    def announce_premise(self, injections: int, premise: str | None) -> None:
        """Tell `inject` how many injections took effect, and why the guarantee fails if it does."""
        update = {"injections": injections, "premise": premise}
        self._announcement, self._announce_at = self._announcement.model_copy(update=update), 0.0
        self.link.wake()

    async def run(self, after_step: Callable[[], None]) -> None:
        async with self.link:
            wait_s = 0.0
            while not (self._coordinator.finished or self._stopping):
                messages = await self.link.receive(wait_s)
                monotonic = time.monotonic()
                for topic, payload in messages:
                    self._hear(topic, payload, monotonic)
                self._announce(monotonic)
                wait_s = self._announce_at - monotonic
                if self._clock.proven_at is not None:
                    wait_s = min(wait_s, self._step(monotonic))
                after_step()
                if messages:  # with no question open, any machine may send a presence
                    self._let_gather(self._dispatcher.open_questions or len(self._senders))
            if self._coordinator.finished:
                await self._announce_end()

    def _step(self, monotonic: float) -> float:
        """Let the coordinator act, and send its messages. Returns how long to wait for more."""
        broker_time = self._clock.read(monotonic)
        for machine in {machine for machine, _ in self._held}:  # these have not been asked yet
            self._dispatcher.postpone(machine, broker_time - self._stepped_at)
        self._stepped_at = broker_time
        self._dispatcher.tick(broker_time)
        wake_at = min(self._coordinator.step(broker_time), self._dispatcher.wake_at)
        if self._dispatcher.aside.keys() != self._muted:
            self._mute()
        if self._dispatcher.outbox or self._held:
            self._send(monotonic)
        wait_s = wake_at - broker_time if self._clock.is_running(monotonic) else math.inf
        return min(wait_s, self._throttle.wait_s(monotonic)) if self._held else wait_s

    def _send(self, monotonic: float) -> None:
        if self._dropped != self.link.dropped:
            if not self._dropped:
                log.warning(
                    "The broker at %s drops messages, probably above some rate. The run slows "
                    "down to its pace.",
                    self.link.endpoint.url,
                )
            self._dropped = self.link.dropped
            self._throttle.slow_down(monotonic)
        for machine, message in self._dispatcher.outbox:
            self._held[machine, type(message)] = message.encode()
        self._dispatcher.outbox.clear()
        leaving = []
        to_watch = _WATCHED_MESSAGES - self._watched if self._requests < _WATCHED_REQUESTS else 0
        for machine, kind in list(self._held):
            if not self._throttle.take(monotonic):
                break
            self._quotas[machine].ask(len(payload := self._held.pop((machine, kind))))
            leaving.append((self._request_topics[machine], payload))
            self._requests += kind is not Hello
        if watched := leaving[:to_watch]:
            self._watched += len(watched)
            self.link.post_all(watched, watched=True)
        self.link.post_all(leaving[to_watch:])

    def _let_gather(self, expected: int) -> None:
        if (gather_s := _GATHER_S_PER_MESSAGE * expected) >= _SHORTEST_GATHER_S:
            self.link.let_gather(min(gather_s, _LONGEST_GATHER_S))

    def _mute(self) -> None:
        """Listen to the fleet's machines alone, and not to those that are set aside."""
        self._muted = set(self._dispatcher.aside)
        heard = [topic for topic, machine in self._senders.items() if machine not in self._muted]
        # Its own topic is last. If a broker ignores some, deadlines stop, and nobody is blamed.
        self.link.listen_only_to([*heard, self._own_topic])

    def _announce(self, monotonic: float) -> None:
        if self._connections != self.link.connections:
            self._connections = self.link.connections
            self._announce_at, self._unheard, self._on_their_way = monotonic, 0, 0
            self._joined_at = min(self._joined_at, monotonic)
            self._dispatcher.extend(2 * MAX_BACKOFF_S)  # the machines may be reconnecting too
        if monotonic < self._announce_at:
            return
        self._announce_at = monotonic + self._interval_s
        if self._on_their_way >= _MOST_ON_THEIR_WAY:  # then replies are as late as they are
            self.link.skip_backlog()
        self._unheard += self.link.up
        self._on_their_way += self.link.up
        self.link.post(self._own_topic, self._announcement.encode())
        if self._endless and self._clock.proven_at is not None:
            self._tell_of_outage(monotonic - self._clock.proven_at)
            return
        limit_s = _FIRST_ECHO_S if self._clock.proven_at is None else self._timeout_s
        if self._unheard * self._interval_s > max(limit_s, _FIRST_ECHO_S):
            raise RunError(
                f"The broker at {self.link.endpoint.url} accepts messages on {self._own_topic} "
                "and does not deliver them. It is silently denying that topic, so let the agent "
                "read and write it in the broker's access list."
            )

    def _tell_of_outage(self, silent_s: float) -> None:
        # An agent that was itself held up has heard nothing either, but has sent nothing.
        is_gone = not self.link.up or self._unheard * self._interval_s > _OUTAGE_S
        if is_gone and silent_s > _OUTAGE_S and not self._is_waiting:
            self._is_waiting = True
            log.warning(
                "The broker at %s has not carried the agent's messages on %s for %.0f s. "
                "The run waits for it.",
                *(self.link.endpoint.url, self._own_topic, silent_s),
            )

    def _hear(self, topic: str, payload: bytes, monotonic: float) -> None:
        machine = self._senders.get(topic)
        try:
            if machine is not None:
                self._hear_machine(machine, payload, monotonic)
            elif topic == self._own_topic:
                self._hear_announcement(_decode_announcement(payload), monotonic)
            else:
                self._hear_stranger(topic, payload, monotonic)
                raise MessageError(f"the scenario has no machine {machine_of(topic)!r:.120}")
        except MessageError as error:
            if machine is None:
                self._dispatcher.drops.add(STRANGER, error)
            else:
                self._dispatcher.drop(machine, error)

    def _hear_stranger(self, topic: str, payload: bytes, monotonic: float) -> None:
        """Tell a machine that its id is not in the fleet, or stop listening if it floods."""
        if self._strangers_quota.spend(_size(payload), monotonic):
            self._strangers_quota = Quota()
            log.warning("%.120r floods the fleet's topics.", machine_of(topic))
            self._mute()
        elif self._is_presence(payload, online=True) and self._throttle.take(monotonic):
            requests = f"{topic.removesuffix('report')}request"
            self.link.post(requests, Refusal(run=self._dispatcher.run).encode())

    def _hear_machine(self, machine: int, payload: bytes, monotonic: float) -> None:
        if machine in self._dispatcher.aside:
            return
        broker_time = self._clock.read(monotonic)
        if self._quotas[machine].spend(_size(payload), monotonic):
            reason = "it sends more than the protocol's rate limit allows"
            self._dispatcher.set_aside(machine, Flooding, reason, broker_time)
            self._mute()  # at once, since a flood can keep the agent from ever taking a step
            return
        try:
            message = self._decode(payload)
        except MessageError:
            if len(payload) > MAX_PAYLOAD_BYTES:
                raise
            message = self._decode(_REWARDS.sub(_null_bad_rewards, payload, count=1))
            self._dispatcher.report_failed_read(machine, "a reward is not a number from 0 to 1")
        if type(message) is not Presence or message.online:  # a will comes from the broker
            self.heard_at[machine] = time.time()
        self._dispatcher.receive(machine, message, broker_time)

    def _hear_announcement(self, announcement: Announcement, monotonic: float) -> None:
        if announcement.session == self._announcement.session:
            self._announcement = self._announcement.model_copy(update={"new": False})
            self._unheard, self._on_their_way = 0, max(self._on_their_way - 1, 0)
            self._clock.prove(monotonic)
            if self._endless:
                self.link.keep_trying()
            if self._is_waiting:
                self._is_waiting = False
                log.warning("The broker at %s is back. The run goes on.", self.link.endpoint.url)
        elif announcement.session != self._rival_session:
            # Of two agents, the one whose announcement the broker carried first stays. So does one
            # that has run for a while. The other waits a little before it gives way, since an agent
            # that has just died may still have one announcement on its way.
            came_first = announcement.new and not self._announcement.new
            stays = came_first or monotonic > self._joined_at + _FIRST_ECHO_S
            self._rival_session = announcement.session
            self._give_way_at = math.inf if stays else monotonic + 0.5
        elif monotonic > self._give_way_at and not announcement.ended:
            raise RunError(
                f'Another agent is running the fleet "{self._fleet}" on this broker. Stop it, or '
                'give this one a name of its own with --set fleet="NAME".'
            )

    async def _announce_end(self) -> None:
        """Repeat to the machines that the run has ended, until those present have signed off."""
        end = End(run=self._dispatcher.run).encode()
        last_announcement = self._announcement.model_copy(update={"ended": True}).encode()
        staying = set(self._senders.values())
        # After a resume that found the run over, nobody has been heard yet, so all are awaited.
        awaited = set(filter(self._dispatcher.is_present, staying)) or set(staying)
        give_up_at = time.monotonic() + _SIGN_OFF_S + 2 * _SIGN_OFF_S_PER_MACHINE * len(staying)
        send_at = 0.0
        while not awaited.isdisjoint(staying) and (monotonic := time.monotonic()) < give_up_at:
            if monotonic >= send_at:
                send_at = monotonic + max(_SIGN_OFF_S / 10, _SIGN_OFF_S_PER_MACHINE * len(staying))
                self.link.post_all([(self._request_topics[machine], end) for machine in staying])
            for topic, payload in await self.link.receive(send_at - monotonic):
                if topic in self._senders and self._is_presence(payload, online=False):
                    staying.discard(self._senders[topic])
            self._let_gather(len(staying))
        self.link.post(self._own_topic, last_announcement)

    def _is_presence(self, payload: bytes, *, online: bool) -> bool:
        try:
            message = self._decode(payload)
        except MessageError:
            return False
        return isinstance(message, Presence) and message.online == online


def _size(payload: bytes) -> int:
    """What a message costs its sender's quota. The link cuts a huge one short, so guess high."""
    return len(payload) if len(payload) <= MAX_PAYLOAD_BYTES else BURST_BYTES // 2


def _null_bad_rewards(rewards: re.Match[bytes]) -> bytes:
    """Turn each bad reward into a failed read. It works on text, since C's `nan` is not JSON."""

    def mended(reward: bytes) -> bytes:
        try:
            return reward if 0 <= float(reward) <= 1 else b"null"
        except ValueError:
            return b"null"

    return b'"rewards":[%b]' % b",".join(map(mended, rewards[1].split(b",", MAX_BATCH)))
