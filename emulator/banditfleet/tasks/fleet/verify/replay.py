"""The invariants on what a fleet's machines reported: its pulls, and its summary."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from banditfleet.record.closeness import differences
from banditfleet.summary import UNFINISHED
from banditfleet.tasks.fleet.regret import ideal_means
from banditfleet.tasks.fleet.scenario.plan import FleetPlan, MachinePlan
from banditfleet.tasks.fleet.summary import count_pulled
from banditfleet.tasks.fleet.verify.books import FleetState, Invariant, RecordedRun
from banditfleet_agent.coordinator import hello
from banditfleet_agent.events import Injected, RunResumed
from banditfleet_agent.journal import Batch, MachineBatch
from banditfleet_core.protocol.messages import NO_ARM, MessageError, Request
from banditfleet_machines.emulated import EmulatedBandit
from banditfleet_machines.noise import Noise, timeline

_RUN = "verified"


class PullsReplay(Invariant):
    """An emulated machine's pulls are those that its seed, its noise and its record produce.

    So a pull that was lost, repeated or altered shows, however consistent the totals. Devices
    cannot be replayed, and users' code is not, since checking a record must run none.
    """

    def __init__(self, run: RecordedRun, state: FleetState) -> None:
        super().__init__(run, state)
        self._bandits = {
            id: EmulatedBandit(settings)
            for id, machine in run.plan.machines.items()
            if (settings := machine.bandit)
            and not (settings.custom_policy or any(n.is_custom for _, n in settings.noises))
        }
        self._joined: FleetPlan | None = None
        self._memos: dict[str, str | None] = {}
        injections = (event for event in run.events if isinstance(event, Injected))
        self._injected = {(event.machine, event.round + 1): event.noise for event in injections}

    def opened(self, batch: Batch) -> Iterator[str]:
        if (plan := self.state.plan) is not self._joined:
            self._joined = plan
            for id, bandit in self._bandits.items():
                bandit.join(hello(plan.agent, _RUN, id))
        for entry in batch.entries:
            if (id := plan.machine_ids[entry.machine]) in self._bandits and entry.rewards:
                yield from self._replay(id, entry)

    def _replay(self, id: str, entry: MachineBatch) -> Iterator[str]:
        _, rounds, commands, rewards, pulled = entry
        bandit, own = self._bandits[id], self.state.reported[id]
        if commands is None or rewards is None or pulled is None:  # a device stands in for it
            del self._bandits[id]
            return
        request = Request(
            run=_RUN,
            session=0,
            number=rounds[0],
            rounds=rounds,
            counts=own.record_counts,
            sums=own.record_sums,
            pulls=sum(own.counts) + own.failures,
            memo=self._memos.get(id),
        )
        try:
            if (noise := self._injected.get((id, rounds[0]))) is not None:
                bandit.inject(Noise.model_validate(noise))
        except (ValueError, MessageError):
            yield f"Round {rounds[0]:,}: {id} cannot have taken the recorded noise."
        due = bandit.play(request)
        self._memos[id] = due.memo
        if due[:3] != (commands, rewards, pulled):
            del self._bandits[id]  # every later pull would differ too
            ours = zip(due.commands, due.rewards, due.pulled or (), strict=True)
            theirs = zip(commands, rewards, pulled, strict=True)
            yield next(
                f"Round {round:,}: {id} is recorded with (command, reward, arm) = "
                f"{recorded}, and the scenario's machine gives {replayed}."
                for round, replayed, recorded in zip(rounds, ours, theirs, strict=True)
                if replayed != recorded
            )


class SummaryAddsUp(Invariant):
    """The summary's figures are the record's, and pulls + missed = rounds·h."""

    def __init__(self, run: RecordedRun, state: FleetState) -> None:
        super().__init__(run, state)
        self._earnings = _Earnings(run.plan)
        self._due: dict[str, Any] | None = None

    def before(self, batch: Batch) -> tuple[()]:
        summary = self.run.summary
        # An unfinished run may have been resumed since, and got further.
        if summary and summary.outcome in UNFINISHED and batch.header.last > summary.rounds:
            self._due = self._due or _totals(self.run, self.state, self._earnings)
        elif summary:
            self._earnings.add(batch)
        return ()

    def at_the_end(self) -> Iterator[str]:
        run = self.run
        if (summary := run.summary) is None:
            return
        due, stated = self._due or _totals(run, self.state, self._earnings), summary.model_dump()
        if summary.outcome in UNFINISHED:
            due["outcome"] = summary.outcome if due["outcome"] == "unfinished" else due["outcome"]
            due["resumed_at"] = due["resumed_at"][: len(summary.resumed_at)]
            # A machine may have come or gone with the batch that was under way, and never recorded.
            for machine in *due["machines"].values(), *stated["machines"].values():
                machine["status"] = machine["status"].replace("unreachable", "active")
        if summary.rounds <= run.earlier_rounds:  # an earlier release did not count failed reads
            due["outcome"] = due["outcome"].replace("no-pulls", "completed")  # nor have this one
            for id, written in summary.machines.items():
                if id in due["machines"] and "failed" not in written.model_fields_set:
                    stated["machines"][id]["failed"] = due["machines"][id]["failed"]
        if summary.pulls + summary.missed != run.plan.pulls_due(summary.rounds):
            yield f"pulls + missed is {summary.pulls + summary.missed:,}, which is not rounds·h."
        yield from differences(due, stated)


class _Earnings:
    """The true means of the arms that were really pulled."""

    def __init__(self, plan: FleetPlan) -> None:
        self._plan = plan
        self._rewards = [m.bandit.rewards for m in plan.machines.values() if m.bandit]
        self._known = plan.has_truth
        self._pulls: Counter[tuple[int, int, int]] = Counter()  # by machine, phase and arm

    def add(self, batch: Batch) -> None:
        for entry in batch.entries if self._known else ():
            if entry.rewards is not None and entry.pulled is None:
                self._known = False
            elif entry.rewards is not None:
                for phase, arm, count in count_pulled(entry, self._rewards[entry.machine].starts):
                    self._pulls[entry.machine, phase, arm] += count

    def regret(self, rounds: int, *, earlier: bool) -> float | None:
        if not self._known:
            return None
        starts = self._rewards[0].starts
        ideals = ideal_means(self._plan, _has_noise) if earlier else ideal_means(self._plan)
        phases = zip(ideals, starts, [*starts[1:], rounds + 1], strict=True)
        terms = [
            self._plan.agent.h * ideal * max(min(end, rounds + 1) - start, 0)
            for ideal, start, end in phases
        ]
        for (machine, phase, arm), count in self._pulls.items():
            means = self._rewards[machine].means[phase]
            terms.append(-count * (means.min() if arm == NO_ARM else means[arm]))
        return math.fsum(terms)


def _has_noise(machine: MachinePlan) -> bool:
    """What an earlier release's regret took for faulty: any noise, even at rate 0."""
    stretches = timeline(machine.bandit.noises if machine.bandit else ())
    return any(noise.kind != "honest" for _, noise in stretches)


def _totals(run: RecordedRun, state: FleetState, earnings: _Earnings) -> dict[str, Any]:
    settings, reported = state.plan.agent, state.reported
    kept = [id for id in settings.machines if id not in state.excluded]
    counts = (reported[id].counts for id in kept or settings.machines)
    commands = [sum(column) for column in zip(*counts, strict=True)]
    machines = {}
    for id, own in reported.items():
        status = "unreachable" if id in state.unreachable else "active"
        if id in state.rules:
            status = "excluded" if id in state.excluded else "suspect"
        machines[id] = {
            "status": status if id in state.plan.machines else "removed",
            "excluded_at": state.excluded.get(id),
            "rule": state.rules.get(id),
            "pulls": sum(own.counts),
            "failed": own.failures,
            "readmissions": state.readmissions[id],
            "reward": math.fsum(own.sums),
            "commands": list(own.counts),
        }
    pulls = sum(sum(own.counts) for own in reported.values())
    ended = "completed" if pulls else "no-pulls"
    played = ended if state.round == settings.rounds else "unfinished"
    return {
        "outcome": played if kept else "all-excluded",
        "seed": settings.seed,
        "rounds": state.round,
        "pulls": pulls,
        "missed": run.plan.pulls_due(state.round) - pulls,
        "reward": math.fsum(total for own in reported.values() for total in own.sums),
        "regret": earnings.regret(
            state.round if kept else settings.rounds, earlier=state.round <= run.earlier_rounds
        ),
        "best_arm": settings.arms[commands.index(max(commands))] if any(commands) else None,
        "machines": machines,
        "resumed_at": [event.round for event in run.events if isinstance(event, RunResumed)],
    }
