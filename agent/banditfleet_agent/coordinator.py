"""Drives a fleet's run: plans each batch of rounds, asks the machines for it, and records it.

No I/O: messages and the time go in, and messages and journal entries come out.
"""

import math
from bisect import bisect
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, replace
from functools import partial

from banditfleet_agent.agent import Agent
from banditfleet_agent.attendance import Attendance
from banditfleet_agent.decoding import is_reply
from banditfleet_agent.dispatcher import Dispatcher, Holdup
from banditfleet_agent.events import Event, Unreachable
from banditfleet_agent.journal import Batch, BatchHeader, Journal, MachineBatch
from banditfleet_agent.mixing import Mixer
from banditfleet_agent.pace import RoundClock, SlowMachines
from banditfleet_agent.roster import flagged
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.protocol.messages import Answer, Hello, MessageError, Reply, Request
from banditfleet_core.streams import machine_seed

# Rough CPU times of an emulated machine. A pull costs a fixed time, plus one index for each arm.
_PULL_S = 5e-6
_USER_CODE_PULL_S = 20e-6
_INDEX_S = {"ct-ucb": 0.3e-6}  # by policy
_OTHER_INDEX_S = 20e-6
_BUSY_HOST_FACTOR = 10  # a deadline allows for this many times the estimate
_QUICK_REQUEST_S = 0.5e-3  # to split one that takes less would cost more in messages than it saves

_LULL_S = 0.5  # after this long with no reply at all, one that is missing is not just in a queue


@dataclass(frozen=True)
class RunUntil:
    """An order to the coordinator: run up to some point, and hold there until the next order.

    Faults are applied while it holds, so the order also says what they have done to the machines.
    """

    until: float = math.inf  # hold after this round
    until_excluded: str | None = None  # or as soon as this machine is excluded
    started: Set[str] = frozenset()  # machines that were just started: wait for them first
    down: Set[str] = frozenset()  # machines that are known to be down: do not wait for them
    down_s: float = math.inf  # the most that a request to one of those may take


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
    """The longest that a woken device may have to wait for its request: when all wake at once.

    A batch has h places for woken devices, but every second one may have only h − 1. A device may
    also be held back for one batch.
    """
    timing = settings.timing
    batches = math.ceil(len(settings.devices) / (settings.h - 0.5)) + 1
    paced_batch_s = timing.round_s * settings.batch
    unpaced_batch_s = timing.deadline_s + timing.read_s * settings.batch
    return timing.deadline_s + batches * (paced_batch_s or unpaced_batch_s)


def _pull_cpu_s(settings: AgentSettings) -> float:
    """An estimate of the CPU time that the slowest emulated machine needs for one pull."""
    emulated = [id for id in settings.machines if id not in settings.devices]
    policies = {settings.policy_of(id).name for id in emulated}
    index_s = max((_INDEX_S.get(name, _OTHER_INDEX_S) for name in policies), default=0)
    fixed_s = _USER_CODE_PULL_S if settings.runs_user_code else _PULL_S
    return fixed_s + len(settings.arms) * index_s


class Coordinator:
    """Starts where the journal ends, and does nothing until `run_until` is called.

    Before a batch's requests are sent, its header and the batch before it are committed. So after a
    crash the same requests go out again, and the machines answer them from their caches.

    A paced run waits for devices only until the batch's time is up. A request that is unanswered
    then is *overdue*. It stays open until its deadline, and its result is recorded with a later
    batch. With telemetry that goes for emulated machines too, once the others have replied.

    `observe` is called with each new batch. To resume a run, give the `agent` that was rebuilt from
    the journal.
    """

    answer = Reply  # the kind of answer that the service should decode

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
        self.clock = RoundClock(settings.timing.round_s)
        self.readmitting: set[int] = set()  # add a machine here to readmit it with the next batch
        self._settings = settings
        self._journal = journal
        self._observe = observe
        self._devices = {self.agent.numbers[id] for id in settings.devices}
        self._attendance = Attendance(self.agent, self.dispatcher, self._devices)
        self._mixer = Mixer(self.agent, self.dispatcher)
        self._slow_machines = SlowMachines(self.dispatcher, settings.timing, self._devices)
        self._pull_cpu_s = _pull_cpu_s(settings)
        # The emulated machines may all share one core, so each may have to wait for all the others.
        emulated = len(settings.machines) - len(settings.devices)
        self._round_cpu_s = min(settings.h, emulated) * self._pull_cpu_s
        self._order = RunUntil(until=0)
        self._memos = journal.memos()
        self._unfinished = journal.unfinished()  # the batch that was open at a crash
        # The open batch's header, and each selected machine's rounds.
        self._open_batch: tuple[BatchHeader, dict[int, list[int]]] | None = None
        self._overdue: dict[int, list[int]] = {}  # by machine: the rounds of its overdue request
        self._readmit_after: dict[int, list[int]] = {}  # by round: the scenario's readmissions
        for round, id in settings.readmissions:
            self._readmit_after.setdefault(round, []).append(self.agent.numbers[id])
        self._readmission_rounds = sorted(self._readmit_after)

    @property
    def finished(self) -> bool:
        return self.agent.outcome is not None

    @property
    def holding(self) -> bool:
        """Whether it has gone as far as `run_until` asked."""
        if self._open_batch or self._attendance.awaited:
            return False
        if self.agent.round >= self._order.until:
            return True
        machine = self.agent.numbers.get(self._order.until_excluded or "")
        if machine is None:
            return False
        return bool(self.agent.roster.excluded[machine]) and machine not in self._to_readmit()

    @property
    def awaited_devices(self) -> set[int]:
        """The devices that have yet to show up. The roster has them as active meanwhile."""
        awaited = self._attendance.awaited if self.agent.round else self._devices
        not_asleep = self._devices.intersection(awaited).difference(self.dispatcher.asleep)
        return {machine for machine in not_asleep if not self.dispatcher.is_present(machine)}

    @property
    def _skips_the_down(self) -> bool:
        """Whether a machine that is known to be down is not asked at all."""
        return bool(self._settings.timing.round_s or self._settings.telemetry)

    def run_until(self, order: RunUntil) -> None:
        self._order = order
        for id in order.started | order.down:
            self.dispatcher.drop_session(self.agent.numbers[id])
        started = {self.agent.numbers[id] for id in order.started}
        excluded = set(flagged(self.agent.roster.excluded))
        excluded_for_good = excluded.difference(*self._readmit_after.values())
        self._attendance.expect(sorted(started - excluded_for_good))

    def give_up_on(self, id: str) -> None:
        """Stop waiting for a machine that has gone down by itself, not by a scheduled fault."""
        self._order = replace(self._order, down=self._order.down | {id})
        self.go_on_without(id)

    def go_on_without(self, id: str) -> None:
        """End the present wait for a machine. It takes part again once it answers."""
        machine = self.agent.numbers[id]
        self._attendance.stop_expecting(machine)
        self.dispatcher.expire(machine)

    def holdup(self, id: str, now: float) -> Holdup | None:
        """If the run waits for this machine, and no fault holds it down."""
        machine = self.agent.numbers[id]
        if (waited_s := self._attendance.waited_s(machine, now)) is not None:
            return Holdup(id, waited_s, dropped_for=self.dispatcher.contacts[machine].dropped_for)
        return None if id in self._order.down else self.dispatcher.holdup(machine, now)

    def step(self, now: float) -> float:
        """Do what can be done now, and return when to call again if no message comes."""
        if events := self.dispatcher.take_events(self.agent.round):
            self._journal.write_events(events)
            self._journal.commit()
        if self._open_batch:
            if self.dispatcher.busy and now < (closes_at := self._closes_at(now)):
                return closes_at
            self._close(*self._open_batch, now)
        wake_at = math.inf
        try:
            if not self.finished:
                wake_at = self._next_batch_at(now)
                if wake_at <= now:
                    self._open(now)
                    wake_at = self.clock.closes_at if self.dispatcher.busy else now
        finally:  # the batch that just closed is kept even if waiting for machines ends the run
            self._journal.commit()
        return wake_at

    def _closes_at(self, now: float) -> float:
        """When the open batch stops waiting for the replies that are missing."""
        if now < self.clock.closes_at or self.dispatcher.awaits_only(self._devices):
            return self.clock.closes_at
        if not self._settings.telemetry:
            return math.inf  # even a paced batch waits for emulated machines
        if self.dispatcher.awaits_only(self._devices | self._overdue.keys()):
            return now
        return max(self.dispatcher.last_answer_at, self.clock.opened_at) + _LULL_S

    def _next_batch_at(self, now: float) -> float:
        self._attendance.update(now)
        if self.holding:
            # It stays here even if the exclusion that stopped it is lifted before the next order.
            self._order = replace(self._order, until=self.agent.round)
            return math.inf
        # With no machine answering, an unpaced run would race to its end, missing every round.
        # But if faults took machines down, it must go on to the round at which they come back.
        need_an_answer = not (self._settings.timing.round_s or self._order.down)
        until = self._attendance.wait_until(now, need_an_answer=need_an_answer)
        if until is not None:
            return until
        # It may just have given up on a machine, and that was all that kept it from holding.
        return self._next_batch_at(now) if self.holding else self.clock.opens_at

    # Planning a batch

    def _plan(self, now: float) -> BatchHeader:
        settings, attendance = self._settings, self._attendance
        readmitted = self._to_readmit()
        self.readmitting.clear()
        batch_s = max(settings.timing.round_s * settings.batch, self.clock.lasted_s)  # a guess
        returned = attendance.take_returned(readmitted, self._order.down, now + batch_s)
        header = BatchHeader(
            first=self.agent.round + 1,
            last=self._last_round(),
            absent=tuple(attendance.take_absent(now)),
            returned=tuple(returned),
            readmitted=tuple(readmitted),
        )
        return self._plan_for_devices(header, now) if self._devices or self._overdue else header

    def _to_readmit(self) -> list[int]:
        asked = self.readmitting.union(self._readmit_after.get(self.agent.round, ()))
        return sorted(self.agent.verdicts.keys() & asked)

    def _last_round(self) -> int:
        """The next batch ends at the first round after which something else must happen."""
        played = self.agent.round
        last = min(self.agent.batch_limit, self._order.until)
        if (index := bisect(self._readmission_rounds, played)) < len(self._readmission_rounds):
            last = min(last, self._readmission_rounds[index])
        if self._round_cpu_s:
            # While a machine computes, it neither answers nor pings the broker. So keep that short.
            most_rounds = self._settings.timing.deadline_s / 4 / self._round_cpu_s
            most_rounds = max(most_rounds, _QUICK_REQUEST_S / self._pull_cpu_s)
            last = min(last, played + math.ceil(most_rounds))
        return int(last)

    def _plan_for_devices(self, header: BatchHeader, now: float) -> BatchHeader:
        """Add the devices that are asleep, busy or woken, and shorten the batch if they need it."""
        roster = self.agent.roster
        # The pool that the agent will select from once it has applied this header.
        reachable_readmitted = [m for m in header.readmitted if not roster.unreachable[m]]
        pool = {*roster.pool, *header.returned, *reachable_readmitted}.difference(header.absent)
        # A machine that went silent stays in the pool until the next check, but is not asked.
        ready = {m for m in pool if not roster.unreachable[m] or m in header.returned}
        for machine in list(self._overdue):
            if machine not in ready or machine in header.readmitted:
                del self._overdue[machine]
                self.dispatcher.withdraw(machine)
        ready.difference_update(self._overdue)
        asleep = sorted(
            [*ready.intersection(self.dispatcher.asleep), *self._mixer.hold_back(ready, now)]
        )
        ready.difference_update(asleep)
        woken = self._attendance.choose_woken(ready)
        header = header._replace(
            asleep=tuple(asleep), busy=tuple(sorted(self._overdue)), woken=tuple(woken)
        )
        if woken and ready.issubset(woken):  # each gets one round, so a second would be empty
            return header._replace(last=header.first)
        return self._within_max_batch(header, sorted(pool), ready)

    def _within_max_batch(
        self, header: BatchHeader, pool: list[int], ready: Set[int]
    ) -> BatchHeader:
        """End the batch before any ready device gets more rounds than it accepts in one request."""
        contacts, played = self.dispatcher.contacts, self.agent.round
        limits = {
            machine: limit
            for machine in self._devices & ready
            if (limit := contacts[machine].max_batch) and limit < header.last - played
        }
        if not limits:
            return header
        # A machine is selected about once in len(pool)/h rounds. To keep this cheap, draw only
        # twice as many rounds as it should take to reach the lowest limit.
        rounds_to_draw = math.ceil(2 * min(limits.values()) * len(pool) / self._settings.h)
        last = min(header.last, played + rounds_to_draw)
        selected = self.agent.select(header._replace(last=last), pool)
        for machine, limit in limits.items():
            if too_many := selected.get(machine, [])[limit:]:
                last = min(last, too_many[0] - 1)
        return header._replace(last=last)

    # Opening and closing a batch

    def _open(self, now: float) -> None:
        header, self._unfinished = self._unfinished or self._plan(now), None
        self._journal.write_header(header)
        selected = self.agent.open(header)
        self._open_batch = header, selected
        timing, length = self._settings.timing, header.last - header.first + 1
        self.clock.open(length, now)
        computing_s = _BUSY_HOST_FACTOR * self._round_cpu_s * length
        unreachable = set(flagged(self.agent.roster.unreachable))
        asked = {m: rounds for m, rounds in selected.items() if m not in unreachable}
        for machine, request in zip(asked, self._requests(header.first, asked), strict=True):
            is_device = machine in self._devices
            if self._settings.machines[machine] not in self._order.down:
                pulling_s = timing.read_s * len(request.rounds) if is_device else computing_s
                timeout_s = timing.deadline_s + pulling_s
            elif self._skips_the_down:
                # Asking it would hold up the others, or leave an overdue request. Unasked and
                # unexcused, it becomes unreachable in this very batch, whatever the timing.
                self.dispatcher.contacts[machine].slept_instead = False
                continue
            else:
                timeout_s = min(timing.deadline_s, self._order.down_s)
            check = partial(_check_reply, request, is_device)
            self.dispatcher.ask(machine, request, check, timeout_s, now)

    def _requests(self, number: int, asked: dict[int, list[int]]) -> Iterator[Request]:
        """Each is a copy of one request, since validating the agent's own numbers would be slow."""
        blank = Request(
            run=self.dispatcher.run, session=0, number=number, rounds=[number], counts=[], sums=[]
        )
        machines, contacts = list(asked), self.dispatcher.contacts
        records = self.agent.evidence.records(machines, [rounds[0] for rounds in asked.values()])
        for machine, counts, sums, pulls in zip(machines, *records, strict=True):
            own = {
                "session": contacts[machine].session or 0,
                "rounds": asked[machine],
                "counts": counts,
                "sums": sums,
                "pulls": pulls,
                "memo": self._memos.get(machine),
            }
            yield blank.model_copy(update=own)

    def _close(self, header: BatchHeader, selected: dict[int, list[int]], now: float) -> None:
        new_memos: dict[int, str | None] = {}
        late = self._take_late_entries(header, new_memos)
        entries = [self._take_entry(m, rounds, new_memos) for m, rounds in selected.items()]
        batch = Batch(header, entries, self._excuse(entries), late)
        self.clock.close(now)
        self._observe(batch)
        self._journal.write_batch(batch, new_memos)
        self._journal.write_events([self._reworded(event) for event in self.agent.close(batch)])
        self._memos.update(new_memos)
        self._open_batch = None
        self._slow_machines.watch(batch, now)
        self._mixer.watch(batch)
        if events := self.dispatcher.take_events(self.agent.round):
            self._journal.write_events(events)

    def _take_entry(
        self, machine: int, rounds: list[int], new_memos: dict[int, str | None]
    ) -> MachineBatch:
        """The machine's reply, or else its silence. A changed memo is added to `new_memos`."""
        reply = self.dispatcher.answers.pop(machine, None)
        if not is_reply(reply):
            return MachineBatch(machine, rounds)
        if reply.memo != self._memos.get(machine):
            new_memos[machine] = reply.memo
        pulled = None if machine in self._devices else reply.pulled
        return MachineBatch(machine, rounds, reply.commands, reply.rewards, pulled)

    def _take_late_entries(
        self, header: BatchHeader, new_memos: dict[int, str | None]
    ) -> tuple[MachineBatch, ...]:
        """An entry for each overdue request that has now been answered or missed its deadline."""
        late = []
        for machine in header.busy:
            if machine in self._overdue and not self.dispatcher.awaits(machine):
                rounds = self._overdue.pop(machine)
                if not self.dispatcher.contacts[machine].slept_instead:
                    late.append(self._take_entry(machine, rounds, new_memos))
        return tuple(late)

    def _excuse(self, entries: list[MachineBatch]) -> tuple[int, ...]:
        """The silent machines that have not missed a deadline: they have time left, or fell asleep.

        The requests that have time left are added to the overdue ones.
        """
        excused = []
        for machine, rounds, commands, _, _ in entries:
            if commands is None and not self.agent.roster.unreachable[machine]:
                if self.dispatcher.awaits(machine):
                    self._overdue[machine] = rounds
                if machine in self._overdue or self.dispatcher.contacts[machine].slept_instead:
                    excused.append(machine)
        return tuple(excused)

    def _reworded(self, event: Event) -> Event:
        """Give the true cause of a silence. To the agent, it is only a missed deadline."""
        is_silence = isinstance(event, Unreachable) and not event.cause
        if is_silence and self.agent.numbers[event.machine or ""] in self.dispatcher.aside:
            return replace(event, text="it is set aside")
        if is_silence and self._skips_the_down and event.machine in self._order.down:
            return replace(event, text="it is down")
        return event


def _check_reply(request: Request, is_device: bool, reply: Answer) -> None:
    assert is_reply(reply)
    pulls, arms = len(request.rounds), len(request.counts)
    pulled = None if is_device else reply.pulled
    commands, rewards = reply.commands, reply.rewards
    for name, entries in ("commands", commands), ("rewards", rewards), ("pulled", pulled):
        if entries is not None and len(entries) != pulls:
            raise MessageError(f"{name}: {len(entries)} of them for {pulls} rounds")
    named = commands if pulled is None or pulled == commands else commands + pulled
    if (arm := max(set(named))) >= arms:
        raise MessageError(f"there is no arm {arm}; they count from 0 to {arms - 1}")
