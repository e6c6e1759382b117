"""Takes a fleet through its run: messages and time in, messages and journal entries out."""

import math
from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import partial

from banditfleet_agent.agent import Agent
from banditfleet_agent.dispatcher import Dispatcher, log
from banditfleet_agent.journal import Batch, Journal, Opening, Share
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.errors import RunError
from banditfleet_core.messages import Answer, Hello, MessageError, Reply, Request
from banditfleet_core.streams import derive

_REMIND_S = 10.0


@dataclass(frozen=True)
class Order:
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
        policy=settings.policy,
        seed=f"{derive(settings.seed, 'machine', machine):x}",
        deadline_s=settings.timing.deadline_s,
        read_s=settings.timing.read_s,
    )


class Conductor:
    """Goes on from where the journal ends, and holds there until it gets an `Order`.

    Each batch is committed before the next is sent, and so is the next one's opening. After a
    crash the very same requests go out again, and the machines answer from their caches.
    `observe` sees every batch of the run once, the journal's first.
    """

    answer = Reply

    def __init__(
        self, settings: AgentSettings, run: str, journal: Journal, observe: Callable[[Batch], None]
    ) -> None:
        self.agent = Agent(settings)
        self.dispatcher = Dispatcher(
            run, {id: hello(settings, run, id) for id in settings.machines}
        )
        self._settings = settings
        self._journal = journal
        self._observe = observe
        self._numbers = {id: machine for machine, id in enumerate(settings.machines)}
        self._devices = {self._numbers[id] for id in settings.devices}
        for batch in journal.batches():
            self.agent.replay(batch)
            observe(batch)
        self._memos = journal.memos()
        self._unfinished = journal.unfinished()
        self._in_flight: tuple[Opening, dict[int, list[int]]] | None = None
        self._order = Order(until=0)
        self._awaited: list[int] = []
        self._absent: list[int] = []
        self._waiting_since: float | None = None
        self._remind_at = math.inf
        self._next_round_at = -math.inf

    @property
    def finished(self) -> bool:
        return self.agent.outcome is not None

    @property
    def holding(self) -> bool:
        if self._in_flight or self._awaited:
            return False
        wanted = self._numbers.get(self._order.until_excluded or "")
        return self.agent.round >= self._order.until or wanted in self.agent.roster.excluded

    def obey(self, order: Order) -> None:
        self._order = order
        for id in order.started | order.down:
            self.dispatcher.forget(self._numbers[id])
        started = {self._numbers[id] for id in order.started}
        self._awaited = sorted(started - self.agent.roster.excluded)
        for machine in self._awaited:  # a short wait needs its share of hellos too
            self.dispatcher.forget(machine, self._settings.timing.start_timeout_s)
        self._waiting_since = None

    def step(self, now: float) -> float:
        """Do what can be done now, and say when to call again if no message comes."""
        if self.dispatcher.busy:
            return math.inf
        if self._in_flight:
            self._close(*self._in_flight)
        wake_at = math.inf
        try:
            if not self.finished:
                wake_at = self._wait(now)
                if wake_at <= now:
                    self._open(now)
                    wake_at = math.inf if self.dispatcher.busy else now
        finally:
            self._journal.commit()
        return wake_at

    def _wait(self, now: float) -> float:
        """When the next batch may open."""
        timing, present = self._settings.timing, self.dispatcher.is_present
        while self._awaited and present(self._awaited[-1]):
            self._awaited.pop()
        if self.holding:
            return math.inf
        if not self._awaited and not self._deserted():
            self._waiting_since = None
            return self._next_round_at
        if self._waiting_since is None:
            self._waiting_since, self._remind_at = now, now + _REMIND_S
        if now < (limit := self._waiting_since + timing.start_timeout_s):
            if now >= self._remind_at:
                self._remind_at = math.inf
                names = self._names(self._missing())
                log.warning("Still waiting for %s. %s", names, self._advice())
            return limit
        self._give_up_waiting()
        return self._wait(now)

    def _deserted(self) -> bool:
        """Whether nobody answers, so that going on would only race through missed rounds."""
        roster = self.agent.roster
        if roster.pool or self._settings.timing.round_s or self._order.down:
            return False
        return not any(map(self.dispatcher.is_present, roster.unreachable - roster.excluded))

    def _playing(self) -> list[int]:
        return [m for m in self._numbers.values() if m not in self.agent.roster.excluded]

    def _missing(self) -> list[int]:
        return [m for m in self._awaited or self._playing() if not self.dispatcher.is_present(m)]

    def _names(self, machines: list[int]) -> str:
        names = ", ".join(self._settings.machines[m] for m in machines[:10])
        return names + (", …" if len(machines) > 10 else "")

    def _advice(self) -> str:
        if self._awaited:
            return (
                "Start each machine with this broker and fleet name, and check that the broker's "
                "access list lets it and the agent use its request and report topics."
            )
        return (
            "Every machine has stopped answering. Check that they still run and reach the broker, "
            "and that no policy or attack class of your own hangs."
        )

    def _give_up_waiting(self) -> None:
        missing, seconds = self._missing(), self._settings.timing.start_timeout_s
        problem = f"No word from {self._names(missing)} in {seconds:g} s (start_timeout_s)."
        if not any(map(self.dispatcher.is_present, self._playing())):
            for peer in self.dispatcher.peers:
                if peer.complaint:
                    raise RunError(f"{peer.name} cannot take part: {peer.complaint}")
            raise RunError(f"{problem} {self._advice()}")
        log.warning("%s The run goes on, and takes in each one that shows up.", problem)
        for machine in missing:
            self.dispatcher.forget(machine)
        self._absent, self._awaited = missing, []

    def _plan(self) -> Opening:
        roster, ids = self.agent.roster, self._settings.machines
        returned = sorted(
            machine
            for machine in roster.unreachable
            if self.dispatcher.is_present(machine)
            and roster.may_return(machine)
            and ids[machine] not in self._order.down
        )
        last = min(self.agent.horizon, self._order.until)
        for machine in self._devices - roster.excluded:
            last = min(last, self.agent.round + (self.dispatcher.peers[machine].max_batch or last))
        out = roster.unreachable | roster.excluded
        absent = [m for m in self._absent if m not in out and not self.dispatcher.is_present(m)]
        self._absent = []
        return Opening(self.agent.round + 1, int(last), tuple(absent), tuple(returned))

    def _open(self, now: float) -> None:
        opening, self._unfinished = self._unfinished or self._plan(), None
        self._journal.write_opening(opening)
        selected = self.agent.open(opening)
        self._in_flight = opening, selected
        timing, evidence = self._settings.timing, self.agent.evidence
        if timing.round_s:
            # Small delays are made up for, so that the pace holds, but a long stall is not.
            start = max(self._next_round_at, now - timing.round_s / 10)
            self._next_round_at = start + timing.round_s * (opening.last - opening.first + 1)
        for machine, rounds in selected.items():
            if machine in self.agent.roster.unreachable:
                continue
            request = Request(
                run=self.dispatcher.run,
                session=self.dispatcher.peers[machine].session or 0,
                number=opening.first,
                rounds=rounds,
                counts=evidence.counts[machine].tolist(),
                sums=evidence.sums[machine].tolist(),
                memo=self._memos.get(machine),
            )
            reading_s = timing.read_s * len(rounds) if machine in self._devices else 0
            check = partial(_check_reply, request)
            self.dispatcher.ask(machine, request, check, timing.deadline_s + reading_s, now)

    def _close(self, opening: Opening, selected: dict[int, list[int]]) -> None:
        shares, memos = [], {}
        for machine, rounds in selected.items():
            reply = self.dispatcher.answers.pop(machine, None)
            if isinstance(reply, Reply):
                shares.append(Share(machine, rounds, reply.commands, reply.rewards, reply.pulled))
                if reply.memo != self._memos.get(machine):
                    memos[machine] = reply.memo
            else:
                shares.append(Share(machine, rounds))
        batch = Batch(opening, shares)
        self._observe(batch)
        self._journal.write_batch(batch, memos)
        self._journal.write_events(self.agent.close(batch))
        self._memos.update(memos)
        self._in_flight = None


def _check_reply(request: Request, reply: Answer) -> None:
    assert isinstance(reply, Reply)
    pulls, arms = len(request.rounds), len(request.counts)
    for name in "commands", "rewards", "pulled":
        entries = getattr(reply, name)
        if entries is not None and len(entries) != pulls:
            raise MessageError(f"{name}: {len(entries)} of them for {pulls} rounds")
    if (arm := max(reply.commands + (reply.pulled or []))) >= arms:
        raise MessageError(f"there is no arm {arm}; they count from 0 to {arms - 1}")
