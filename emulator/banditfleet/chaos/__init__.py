"""`chaos`: plays random schedules of faults, and shrinks the first that fails.

Most of a run's time is spent waiting out deadlines, so the search uses short ones. But a busy
computer can miss a short deadline. So a failure that this could explain is only *in doubt*, and
counts once it happens again with the scenario's own deadlines.
"""

import asyncio
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, cast

from banditfleet.chaos.schedules import Schedule, describe, draw, faults_of, last_round, shrink
from banditfleet.record.verify import verify
from banditfleet.result import Result
from banditfleet.runtime.launch import Launch
from banditfleet.runtime.supervisor import RunOverError
from banditfleet.scenario.faults import SERVICES, UNDOES, as_table
from banditfleet.scenario.loading import load
from banditfleet.scenario.plans import Plan
from banditfleet.updates import Notice, Update
from banditfleet_agent.events import Excluded
from banditfleet_core.errors import InputError
from banditfleet_core.names import listing

if TYPE_CHECKING:
    from banditfleet.tasks.fleet.scenario.plan import FleetPlan

FAILED_RUN = "run"

Deadlines = dict[str, float]  # the scenario's keys that say how long to wait

_SHORT = {"deadline_s": 0.5, "read_s": 0.005, "start_timeout_s": 6.0}
_READ_S = 0.1  # at a scenario's default, a silent program would hold up a batch for a minute


@dataclass(frozen=True)
class JudgedRun:
    """One schedule, played and judged."""

    schedule: Schedule
    problems: list[str]
    is_certain: bool  # it has a problem that the short deadlines cannot explain
    notices: list[str]
    seconds: float
    folder: Path  # kept only if there are problems


class Search:
    def __init__(
        self, plan: Plan, say: Callable[[str], None], *, broker: str, compose: bool
    ) -> None:
        if plan.task_name != "fleet":
            raise InputError("A covert run has no faults to inject. Give a fleet's scenario.")
        fleet = cast("FleetPlan", plan)
        if by_hand := sorted(plan.hardware):
            raise InputError(
                f"chaos cannot start or stop {listing(by_hand)}. "
                'Give each device a command, such as command = ["python", "porch.py"].'
            )
        if fleet.is_endless:
            raise InputError("chaos needs runs that end. Give the scenario rounds.")
        if named := set(SERVICES) & set(plan.machine_ids):
            raise InputError(f"A fault cannot tell the {min(named)} from a machine. Rename it.")
        if broker not in ("embedded", "mosquitto"):
            raise InputError("chaos stops its broker. Give --broker embedded or mosquitto.")
        self._plan, self._say = fleet, say
        self._launch = partial(Launch, broker=broker, compose=compose)
        self._launch(plan)  # only to raise now if the scenario cannot be started
        self._last = last_round(fleet.agent.rounds, fleet.agent.exclusion.check_every)
        self._own = {key: getattr(plan.timing, key) for key in _SHORT}
        self._own["read_s"] = plan.written.get("read_s", _READ_S)
        to_be_excluded = {*(fleet.expect.excluded or ()), *(fleet.expect.caught_within or ())}
        self._sound = [
            id for id, m in fleet.machines.items() if not m.faulty and id not in to_be_excluded
        ]
        self._stretch = 4 if compose else 1  # of the short deadlines: containers start slowly
        self._numbers = count(1)
        self.judged_runs: list[JudgedRun] = []
        """One for each run so far. The last may be a failure, shrunk."""
        self.cleared = 0
        """How many of them were in doubt, and then passed."""

    def schedule(self, run: int) -> Schedule:
        plan = self._plan
        random = Random(f"chaos {plan.seed} {run}")
        return draw(random, plan.machine_ids, list(plan.programs), self._last)

    async def run(self, runs: int, folder: Path, jobs: int) -> JudgedRun | None:
        """The first failure, shrunk. Its scenario and its run are then all that `folder` holds."""
        self._folder = folder / "playing"
        plays: list[asyncio.Task[JudgedRun]] = []
        try:
            for run in range(1, runs + 1):
                judged = await self._wait_for(run, plays, runs, jobs)
                line = f"Run {run} of {runs}: {describe(judged.schedule)}"
                if judged.problems:
                    self._say(f"{line}: {'fails' if judged.is_certain else 'in doubt'}")
                    await asyncio.wait(plays)
                    judged = await self._investigate(judged)
                    self.cleared += not judged.problems
                self.judged_runs.append(judged)
                if judged.problems:
                    self._scenario(judged.schedule, self._own).save(folder)
                    return replace(judged, folder=judged.folder.rename(folder / FAILED_RUN))
                self._say(f"{line}: ok")
            return None
        finally:
            for play in plays:
                play.cancel()
            await asyncio.gather(*plays, return_exceptions=True)
            shutil.rmtree(self._folder, ignore_errors=True)

    async def _wait_for(
        self, run: int, plays: list[asyncio.Task[JudgedRun]], runs: int, jobs: int
    ) -> JudgedRun:
        """Wait for this run to be judged, and meanwhile keep `jobs` runs going."""
        while len(plays) < run or not plays[run - 1].done():
            going = [play for play in plays[run - 1 :] if not play.done()]
            if len(going) < jobs and len(plays) < runs:
                schedule = self.schedule(len(plays) + 1)
                plays.append(asyncio.create_task(self._play(schedule, self._short)))
            else:
                await asyncio.wait(going, return_when=asyncio.FIRST_COMPLETED)
        return plays[run - 1].result()

    async def _investigate(self, first: JudgedRun) -> JudgedRun:
        """Shrink and confirm a failure. If it does not hold, return the run that passed."""
        shrunk = await self._shrink(first, self._short)
        if shrunk.is_certain:
            return shrunk
        smallest = shrunk.schedule
        self._say("  Playing it again with the scenario's own deadlines")
        if (judged := await self._play(smallest, self._own)).problems:
            return judged
        self._stretch *= 2  # the short deadlines were too short for this computer
        if smallest != first.schedule:
            judged = await self._play(first.schedule, self._own)
        return await self._shrink(judged, self._own) if judged.problems else judged

    async def _shrink(self, failure: JudgedRun, deadlines: Deadlines) -> JudgedRun:
        failures = {failure.schedule: failure}

        async def fails(schedule: Schedule) -> bool:
            judged = failures[schedule] = await self._play(schedule, deadlines)
            recurs = judged.is_certain if failure.is_certain else bool(judged.problems)
            self._say(f"  Shrinking to {describe(schedule)}: {'fails' if recurs else 'ok'}")
            return recurs

        return failures[await shrink(failure.schedule, fails)]

    @property
    def _short(self) -> Deadlines:
        return {key: min(self._own[key], self._stretch * s) for key, s in _SHORT.items()}

    async def _play(self, schedule: Schedule, deadlines: Deadlines) -> JudgedRun:
        plan, began_at = self._scenario(schedule, deadlines), time.monotonic()
        folder = self._folder / str(next(self._numbers))
        notices = []

        def watch(update: Update) -> None:
            if isinstance(update, Notice):
                notices.append(update.text.replace(str(folder), FAILED_RUN))

        async with self._launch(plan, out=folder, watch=watch) as launch:
            with suppress(RunOverError):
                await launch.advance(self._plan.agent.rounds - 1)
            exited = launch.exited  # taken now, since a program may exit once the run has ended
            result = await launch.finish()
        verification = await asyncio.to_thread(verify, folder)
        unsound = [f"verify: {name}: {found[0]}" for name, found in verification.violations.items()]
        problems = [text.replace(str(folder), FAILED_RUN) for text in self._judge(result)] + unsound
        if not problems:
            shutil.rmtree(folder)
        is_certain = bool(problems and (unsound or exited or deadlines == self._own))
        seconds = time.monotonic() - began_at
        return JudgedRun(schedule, problems, is_certain, notices, seconds, folder)

    def _judge(self, result: Result) -> list[str]:
        if result.problem or result.unmet:
            return [result.problem] if result.problem else result.unmet
        # `expect.active` does not cover two things. A faulty machine must come back too, which
        # is checked when that key is left out. And a sound one must never be excluded, even if it
        # is readmitted later.
        unlisted = load(result.plan, overrides={"expect.active": None})
        judged = replace(result, plan=unlisted).expectations
        return [str(each) for each in judged if not each.held] + [
            f"{event.machine} is sound, and was excluded at round {event.round:,}."
            for event in result.events
            if isinstance(event, Excluded) and event.machine in self._sound
        ]

    def _scenario(self, schedule: Schedule, deadlines: Deadlines) -> Plan:
        """The scenario with this schedule. Its `expect.active` makes `run` fail as chaos does."""
        plan = self._plan
        kept = [f for f in plan.faults if not (f.verb.interrupts or f.do in UNDOES)]
        overrides = {
            "faults": [as_table(fault) for fault in (*kept, *faults_of(schedule))],
            "expect.active": list(dict.fromkeys([*(plan.expect.active or ()), *self._sound])),
            **deadlines,
        }
        return load(plan, seed=plan.seed, overrides=overrides)
