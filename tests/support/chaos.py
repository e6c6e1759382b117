"""The agent's and the machines' state machines in a made-up world: no sockets, and seeded luck.

The record is a real database, so what a crash leaves behind is what SQLite leaves behind.
"""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass

from banditfleet.record.database import Database
from banditfleet.tasks.fleet.hosting import FleetRun
from banditfleet.tasks.fleet.verify.books import RecordedRun
from banditfleet_agent.coordinator import RunUntil
from banditfleet_agent.events import RunResumed
from banditfleet_core.errors import RunError
from banditfleet_core.protocol.messages import (
    SESSIONS,
    Decoder,
    End,
    Hello,
    Injection,
    MessageError,
    Presence,
    Reply,
    Request,
)
from banditfleet_machines.emulated import EmulatedBandit
from banditfleet_machines.machine import Machine

RUN = "chaos"
MOST_STEPS = 2_000_000

decode_report = Decoder.of(Presence, Reply)
decode_request = Decoder.of(Hello, End, Request)


@dataclass(frozen=True)
class Weather:
    """Chances are for each message, but `crash` is for each write to the record."""

    loss: float = 0.0
    duplicate: float = 0.0
    delay_s: float = 0.001  # the most, which reorders messages
    straggle: float = 0.0  # a copy arrives up to three deadlines late
    reboot: float = 0.0  # as a machine gets a message, or just after it has pulled
    freeze: float = 0.0
    outage_s: float = 0.0  # the longest that a reboot or a freeze lasts
    inject: float = 0.0
    crash: float = 0.0


class CrashError(Exception):
    """The agent has been killed."""


class MortalDatabase(Database):
    """Once `dies()` says so, nothing more is written, as after `kill -9`."""

    dead = False

    def dies(self):
        return False

    def execute(self, statement, *values):
        if not (self.dead or self.dies()):
            super().execute(statement, *values)
            if not self.dies():
                return
        self.dead = True
        raise CrashError


class WatchedPlayer(EmulatedBandit):
    """It keeps every reply for which it really pulled."""

    replies = ()

    def answer(self, request):
        self.replies += ((request.rounds, reply := super().answer(request)),)
        return reply


class World:
    def __init__(self, plan, weather, seed, path):
        self.plan, self.weather, self.now = plan, weather, 0.0
        self.happened = Counter()
        self.players = [[] for _ in plan.machines]  # one for each boot of each machine
        self.machines = [None] * len(plan.machines)
        self.task = None
        self.database = MortalDatabase(path, writable=True)
        self.database.execute("PRAGMA journal_mode = MEMORY")
        self.database.execute("PRAGMA synchronous = OFF")
        self.database.create({"run": RUN, "trials_after": 0})
        self._luck = random.Random(seed)
        self._agenda, self._ticket = [], itertools.count()
        self._frozen_until = [0.0] * len(plan.machines)
        self._wake_at = 0.0
        for machine in range(len(plan.machines)):
            self.later(self._luck.uniform(0, weather.outage_s), self._boot, machine)

    def play(self):
        """The history of the whole run."""
        self._start_agent()
        for _ in range(MOST_STEPS):
            if self.task and self.task.coordinator.finished:
                self.database.dies = lambda: False
                batches = list(self.database.batches())
                events, summary = self.database.events(), self.task.summary("failed")
                self.database.close()
                return RecordedRun(self.plan, batches.__iter__, events, summary)
            if self._agenda and (not self.task or self._agenda[0][0] <= self._wake_at):
                self.now, _, action, arguments = heapq.heappop(self._agenda)
                action(*arguments)
            else:
                self.now = max(self.now, self._wake_at)
                self._step_agent()
        raise AssertionError("the run makes no progress")

    def later(self, delay_s, action, *arguments):
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._ticket), action, arguments))

    def send(self, arrive, machine, message):
        """Put a message on its way, to `at_agent` or to `at_machine`."""
        payload = message.encode()
        if self._befalls("straggle"):
            late_s = self._luck.uniform(0, 3 * self.plan.timing.deadline_s)
            self.later(late_s, arrive, machine, payload)
        if not self._befalls("loss"):
            for _ in range(1 + self._befalls("duplicate")):
                self.later(self._luck.uniform(0, self.weather.delay_s), arrive, machine, payload)

    def at_agent(self, machine, payload):
        if self.task:
            dispatcher = self.task.coordinator.dispatcher
            try:
                dispatcher.receive(machine, decode_report(payload), self.now)
            except MessageError as error:
                dispatcher.drop(machine, error)
            self._step_agent()

    def at_machine(self, machine, payload):
        if self.machines[machine] is None or self._reboots(machine):
            return
        if self.now >= self._frozen_until[machine] and self._befalls("freeze"):
            self._frozen_until[machine] = self.now + self._luck.uniform(0, self.weather.outage_s)
        if (frozen_s := self._frozen_until[machine] - self.now) > 0:
            self.later(frozen_s + 1e-9, self.at_machine, machine, payload)
            return
        if self._befalls("inject"):
            noise = self._luck.choice([{}, {"kind": "defective", "rate": self._luck.random()}])
            token = f"t{next(self._ticket)}"
            self.machines[machine].inject(Injection(token=token, run=RUN, noise=noise))
        try:
            response = self.machines[machine].receive(decode_request(payload))
        except MessageError:
            self.happened["refused"] += 1
            return
        if response and not self._reboots(machine):
            self.send(self.at_agent, machine, response)

    def _befalls(self, mishap):
        befalls = self._luck.random() < getattr(self.weather, mishap)
        self.happened[mishap] += befalls
        return befalls

    def _boot(self, machine):
        player = WatchedPlayer(list(self.plan.machines.values())[machine].bandit)
        self.players[machine].append(player)
        self.machines[machine] = Machine(player, self._luck.randrange(SESSIONS))
        self.send(self.at_agent, machine, self.machines[machine].presence())

    def _reboots(self, machine):
        if not self._befalls("reboot"):
            return False
        will = self.machines[machine].presence(online=False)
        self.machines[machine] = None
        self.later(self._luck.uniform(0, self.weather.outage_s), self._boot, machine)
        self.later(self._luck.uniform(0, 2), self.send, self.at_agent, machine, will)
        return True

    def _start_agent(self):
        self.database.dead, self.database.dies = False, lambda: False
        self.task = FleetRun(self.plan, self.database)
        if self.happened["crash"] or self.happened["gave up"]:
            self.database.write_events([RunResumed(self.task.round, None, "")])
            self.database.commit()
        self.database.dies = lambda: self._befalls("crash")
        self.task.coordinator.run_until(
            RunUntil(started=set(self.plan.machine_ids) - self.task.missing)
        )
        self._wake_at = self.now

    def _step_agent(self):
        coordinator = self.task.coordinator
        dispatcher = coordinator.dispatcher
        try:
            dispatcher.tick(self.now)
            self._wake_at = min(coordinator.step(self.now), dispatcher.wake_at)
        except (CrashError, RunError) as error:
            self.happened["gave up"] += isinstance(error, RunError)
            self.task = None
            self.database.rollback()
            self.later(self._luck.uniform(0, 2), self._start_agent)
            return
        for machine, message in dispatcher.outbox:
            self.send(self.at_machine, machine, message)
        dispatcher.outbox.clear()
