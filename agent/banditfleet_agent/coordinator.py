"""Takes a fleet through its run: messages and time in, messages and journal entries out."""

import math
from bisect import bisect
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import partial

from banditfleet_agent.agent import Agent
from banditfleet_agent.attendance import Attendance
from banditfleet_agent.dispatcher import Dispatcher
from banditfleet_agent.events import Event, Unreachable
from banditfleet_agent.journal import Batch, BatchHeader, Journal, MachineBatch
from banditfleet_agent.pace import RoundClock, SlowMachines
from banditfleet_agent.roster import listed
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.protocol.messages import Answer, Hello, MessageError, Reply, Request
from banditfleet_core.streams import machine_seed

# About what an emulated pull costs to compute, and what each arm's index adds.
_PULL_S = 5e-6
_USER_PULL_S = 20e-6
_INDEX_S = {"ct-ucb": 0.3e-6}
_SLOW_INDEX_S = 20e-6
_BUSY_HOST = 10  # how many times as long that may take


@dataclass(frozen=True)
class RunUntil:
    """How far to go before holding again, and what has been done to the machines meanwhile."""

    until: float = math.inf  # hold after this round
    until_excluded: str | None = None  # or once this machine is excluded
    started: Set[str] = frozenset()  # wait for these to show up first
    down: Set[str] = frozenset()  # these are known to be down, so nobody waits for them


def hello(settings: AgentSettings, run: str, machine: str) -> Hello:
    return Hello(
        run=run,
        arms=len(settings.arms),
        rounds=settings.rounds,
        policy=settings.policy_of(machine),
        seed=f"{machine_seed(settings.seed, machine):x}",
        deadline_s=settings.timing.deadline_s,
        read_s=settings.timing.read_s,
        wait_s=_longest_wait_s(settings) if machine in settings.devices else None,
    )


def _longest_wait_s(settings: AgentSettings) -> float:
    """For a request, if all devices wake at once. Every other batch keeps one place from them."""
    timing, batches = settings.timing, math.ceil(len(settings.devices) / (settings.h - 0.5))
    unpaced_s = timing.deadline_s + timing.read_s * settings.batch
    return timing.deadline_s + batches * (timing.round_s * settings.batch or unpaced_s)


def _pull_cost_s(settings: AgentSettings) -> float:
    """For the slowest emulated machine."""
    emulated = (id for id in settings.machines if id not in settings.devices)
    names = {settings.policy_of(id).name for id in emulated}
    index_s = max((_INDEX_S.get(name, _SLOW_INDEX_S) for name in names), default=0)
    return (_USER_PULL_S if settings.runs_user_code else _PULL_S) + len(settings.arms) * index_s


class Coordinator:
    """Goes on from where the journal ends, and holds there until it gets a `RunUntil`.

    Each batch is committed before the next is sent, and so is the next one's header. After a
    crash the very same requests go out again, and the machines answer from their caches.
    `observe` sees each new batch. A run that resumes gives the `agent` that its journal led to.

    With a pace, a batch waits for devices only until its time is up. A request that is still open
    then stays open until its deadline, and what comes of it is recorded with a later batch.
    """

    answer = Reply

    def __init__(
        self,
        settings: AgentSettings,
        run: str,
        journal: Journal,
        observe: Callable[[Batch], None],
        agent: Agent | None = None,
    ) -> None:
        self.agent = agent or Agent(settings)
        self.dispatcher = Dispatcher(
            run, {id: hello(settings, run, id) for id in settings.machines}
        )
        self._settings = settings
        self._journal = journal
        self._observe = observe
        self._devices = {self.agent.numbers[id] for id in settings.devices}
        self._slow = SlowMachines(self.dispatcher, settings.timing, self._devices)
        self.clock = RoundClock(settings.timing.round_s)
        # All emulated machines may share one core, so each may have to wait for all the others.
        emulated = min(settings.h, len(settings.machines) - len(self._devices))
        self._round_cost_s = emulated * _pull_cost_s(settings)
        self._memos = journal.memos()
        self._unfinished = journal.unfinished()
        self._in_flight: tuple[BatchHeader, dict[int, list[int]]] | None = None
        self._goal = RunUntil(until=0)
        self._attendance = Attendance(self.agent, self.dispatcher, self._devices)
        self._overdue: dict[int, list[int]] = {}  # the rounds of each request that outlasts a batch
        self.readmitting: set[int] = set()  # with the next batch
        self._scheduled: dict[int, list[int]] = {}  # by round: those to readmit after it
        for at, id in settings.readmissions:
            self._scheduled.setdefault(at, []).append(self.agent.numbers[id])
        self._stops = sorted(self._scheduled)

    @property
    def finished(self) -> bool:
        return self.agent.outcome is not None

    @property
    def holding(self) -> bool:
        if self._in_flight or self._attendance.awaited:
            return False
        wanted = self.agent.numbers.get(self._goal.until_excluded or "")
        staying_out = wanted is not None and wanted not in self._to_readmit()
        if staying_out and self.agent.roster.excluded[wanted]:
            return True
        return self.agent.round >= self._goal.until

    @property
    def awaited_devices(self) -> set[int]:
        """Those that have yet to show up. The roster learns of them once the wait is over."""
        awaited = self._attendance.awaited if self.agent.round else self._devices
        unheard = self._devices.intersection(awaited).difference(self.dispatcher.asleep)
        return {machine for machine in unheard if not self.dispatcher.is_present(machine)}

    def run_until(self, goal: RunUntil) -> None:
        self._goal = goal
        for id in goal.started | goal.down:
            self.dispatcher.forget(self.agent.numbers[id])
        started = {self.agent.numbers[id] for id in goal.started}
        out = set(listed(self.agent.roster.excluded)).difference(*self._scheduled.values())
        self._attendance.expect(sorted(started - out))

    def give_up_on(self, id: str) -> None:
        """The machine is down from now on, though no fault took it down."""
        self._goal = replace(self._goal, down=self._goal.down | {id})
        machine, attendance = self.agent.numbers[id], self._attendance
        attendance.awaited = [other for other in attendance.awaited if other != machine]
        self.dispatcher.expire(machine)

    def step(self, now: float) -> float:
        """Do what can be done now, and say when to call again if no message comes."""
        if self.dispatcher.notices:
            self._journal.write_events(notices(self.dispatcher, self.agent.round))
            self._journal.commit()
        if self._in_flight:
            if self.dispatcher.busy and now < self.clock.closes_at:
                return self.clock.closes_at
            if not self.dispatcher.awaits_only(self._devices):
                return math.inf
            self._close(*self._in_flight, now)
        wake_at = math.inf
        try:
            if not self.finished:
                wake_at = self._wait(now)
                if wake_at <= now:
                    self._open(now)
                    wake_at = self.clock.closes_at if self.dispatcher.busy else now
        finally:
            self._journal.commit()
        return wake_at

    def _wait(self, now: float) -> float:
        """When the next batch may open."""
        self._attendance.note(now)
        if self.holding:
            return math.inf
        for_anyone = not (self._settings.timing.round_s or self._goal.down)
        until = self._attendance.wait(now, for_anyone=for_anyone)
        return self.clock.opens_at if until is None else until

    def _to_readmit(self) -> list[int]:
        asked = self.readmitting.union(self._scheduled.get(self.agent.round, ()))
        return sorted(self.agent.verdicts.keys() & asked)

    def _plan(self, now: float) -> BatchHeader:
        settings, attendance, roster = self._settings, self._attendance, self.agent.roster
        readmitted = self._to_readmit()
        self.readmitting.clear()
        batch_s = max(settings.timing.round_s * settings.batch, self.clock.lasted_s)
        returned = attendance.returned(readmitted, self._goal.down, now + batch_s)
        absent = attendance.absent(now)
        lists = map(tuple, (absent, returned, readmitted))
        header = BatchHeader(self.agent.round + 1, self._last_round(), *lists)
        if not self._devices:
            return header
        answering = [machine for machine in readmitted if not roster.unreachable[machine]]
        pool = {*roster.pool, *returned, *answering}.difference(absent)
        ready = {m for m in pool if not roster.unreachable[m] or m in returned}
        for machine in list(self._overdue):
            if machine not in ready or machine in readmitted:
                del self._overdue[machine]
                self.dispatcher.withdraw(machine)
        asleep = sorted(ready.intersection(self.dispatcher.asleep).difference(self._overdue))
        ready.difference_update(asleep, self._overdue)
        woken = attendance.woken(ready)
        header = header._replace(
            asleep=tuple(asleep), busy=tuple(sorted(self._overdue)), woken=tuple(woken)
        )
        if woken and ready.issubset(woken):  # nobody could take a second round
            return header._replace(last=header.first)
        return self._within_max_batch(header, sorted(pool), ready)

    def _last_round(self) -> int:
        stop = bisect(self._stops, self.agent.round)
        last = int(min(self.agent.horizon, self._goal.until, *self._stops[stop : stop + 1]))
        if self._round_cost_s:  # a machine that computes for long neither answers nor pings
            affordable = self._settings.timing.deadline_s / 4 / self._round_cost_s
            last = min(last, self.agent.round + math.ceil(affordable))
        return last

    def _within_max_batch(
        self, header: BatchHeader, pool: list[int], ready: Set[int]
    ) -> BatchHeader:
        """End the batch before any device that will be asked gets more rounds than it accepts."""
        peers, played = self.dispatcher.peers, self.agent.round
        limits = {
            machine: most
            for machine in self._devices & ready
            if (most := peers[machine].max_batch) and most < header.last - played
        }
        if not limits:
            return header
        # Looking twice as far as the tightest limit usually reaches keeps this cheap.
        reach = math.ceil(2 * min(limits.values()) * len(pool) / self._settings.h)
        header = header._replace(last=min(header.last, played + reach))
        selected = self.agent.select(header, pool)
        excess = (selected.get(machine, [])[most:] for machine, most in limits.items())
        return header._replace(last=min((r[0] - 1 for r in excess if r), default=header.last))

    def _open(self, now: float) -> None:
        header, self._unfinished = self._unfinished or self._plan(now), None
        self._journal.write_header(header)
        selected = self.agent.open(header)
        self._in_flight = header, selected
        timing, evidence = self._settings.timing, self.agent.evidence
        self.clock.open(header.last - header.first + 1, now)
        computing_s = _BUSY_HOST * self._round_cost_s * (header.last - header.first + 1)
        for machine, rounds in selected.items():
            if self.agent.roster.unreachable[machine]:
                continue
            request = Request(
                run=self.dispatcher.run,
                session=self.dispatcher.peers[machine].session or 0,
                number=header.first,
                rounds=rounds,
                counts=evidence.record_counts[machine].tolist(),
                sums=evidence.record_sums[machine].tolist(),
                pulls=evidence.pulls(machine),
                memo=self._memos.get(machine),
            )
            is_device = machine in self._devices
            pulling_s = timing.read_s * len(rounds) if is_device else computing_s
            if self._settings.machines[machine] in self._goal.down:
                pulling_s = 0
                if is_device and timing.round_s:  # so it is lost in this batch, and no later one
                    self.dispatcher.peers[machine].excused = False
                    continue
            check = partial(_check_reply, request, is_device)
            self.dispatcher.ask(machine, request, check, timing.deadline_s + pulling_s, now)

    def _close(self, header: BatchHeader, selected: dict[int, list[int]], now: float) -> None:
        dispatcher, memos, late, excused = self.dispatcher, dict[int, str | None](), [], []
        for machine in [
            m for m in header.busy if m in self._overdue and not dispatcher.is_asked(m)
        ]:
            rounds = self._overdue.pop(machine)
            if not dispatcher.peers[machine].excused:
                late.append(self._entry(machine, rounds, memos))
        entries = [self._entry(machine, rounds, memos) for machine, rounds in selected.items()]
        for machine, rounds, commands, *_ in entries:
            if commands is None and not self.agent.roster.unreachable[machine]:
                if dispatcher.is_asked(machine):
                    self._overdue[machine] = rounds
                if machine in self._overdue or dispatcher.peers[machine].excused:
                    excused.append(machine)
        batch = Batch(header, entries, tuple(excused), tuple(late))
        self.clock.close(now)
        self._observe(batch)
        self._journal.write_batch(batch, memos)
        self._journal.write_events([self._explained(event) for event in self.agent.close(batch)])
        self._memos.update(memos)
        self._in_flight = None
        self._slow.watch(batch, now)
        if dispatcher.notices:
            self._journal.write_events(notices(dispatcher, self.agent.round))

    def _entry(self, machine: int, rounds: list[int], memos: dict[int, str | None]) -> MachineBatch:
        """Take the machine's reply, if any. Its memo goes into `memos` if it has changed."""
        reply = self.dispatcher.answers.pop(machine, None)
        if not isinstance(reply, Reply):
            return MachineBatch(machine, rounds)
        if reply.memo != self._memos.get(machine):
            memos[machine] = reply.memo
        pulled = None if machine in self._devices else reply.pulled
        return MachineBatch(machine, rounds, reply.commands, reply.rewards, pulled)

    def _explained(self, event: Event) -> Event:
        """The agent sees only silence, where the dispatcher has stopped asking."""
        silent = isinstance(event, Unreachable) and not event.cause
        if silent and self.agent.numbers[event.machine or ""] in self.dispatcher.aside:
            return replace(event, text="it is set aside")
        return event


def notices(dispatcher: Dispatcher, round: int) -> list[Event]:
    """Take what the dispatcher has to tell of its machines, as events."""
    told, dispatcher.notices = dispatcher.notices, []
    return [event_type(round, dispatcher.peers[m].name, text) for m, event_type, text in told]


def _check_reply(request: Request, is_device: bool, reply: Answer) -> None:
    assert isinstance(reply, Reply)
    pulls, arms = len(request.rounds), len(request.counts)
    pulled = None if is_device else reply.pulled
    for name, entries in (
        ("commands", reply.commands),
        ("rewards", reply.rewards),
        ("pulled", pulled),
    ):
        if entries is not None and len(entries) != pulls:
            raise MessageError(f"{name}: {len(entries)} of them for {pulls} rounds")
    if (arm := max(reply.commands + (pulled or []))) >= arms:
        raise MessageError(f"there is no arm {arm}; they count from 0 to {arms - 1}")
