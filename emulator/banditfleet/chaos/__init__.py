"""`chaos`: plays random schedules of faults, and shrinks the first that fails.

Only the scenario's own deadlines fail a program, but waiting them out takes long. So as soon as a
program is much later than is usual, the search reports that and begins to shrink. The run goes on
meanwhile, and in the end either bears the sign out or shows that the computer was only busy.
"""

import asyncio
import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, count, islice
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, cast

from banditfleet.chaos.playing import JudgedRun, Play, Player
from banditfleet.chaos.schedules import Schedule, deal, describe, shrink
from banditfleet.runtime.children.processes import Processes
from banditfleet.scenario.faults import SERVICES
from banditfleet.scenario.plans import Plan
from banditfleet_core.errors import InputError
from banditfleet_core.names import listing

if TYPE_CHECKING:
    from banditfleet.tasks.fleet.scenario.plan import FleetPlan

FAILED_RUN = "run"

_FEWEST_JOBS, _MOST_JOBS = 2, 6  # by default. Runs mostly wait, for outages to end.
_MACHINES_AT_ONCE = 48
_PATIENCE_WITH_CONTAINERS = 4.0  # they start slowly


class Search:
    """Each run gets a branch of `processes`, which `run` closes."""

    def __init__(
        self,
        plan: Plan,
        processes: Processes,
        say: Callable[[str], None],
        *,
        broker: str,
        compose: bool,
        jobs: int | None = None,
    ) -> None:
        self._plan, self._say = _checked(plan, broker), say
        self._processes = processes
        self._player = Player(self._plan, processes, say, broker=broker, compose=compose)
        fitting = 0 if compose else _MACHINES_AT_ONCE // len(plan.machine_ids)
        self._jobs = jobs or min(max(fitting, _FEWEST_JOBS), _MOST_JOBS)
        self._slots = asyncio.Semaphore(
            jobs or 2 * self._jobs
        )  # by default, shrinking gets its own
        self._patience = _PATIENCE_WITH_CONTAINERS if compose else 1.0
        self._numbers = count(1)
        self._plays: set[Play] = set()  # those that are going on
        self.runs_in_a_deck = len(self._deck(1))
        """How many runs it takes to try every kind of fault."""
        self.judged_runs: dict[int, JudgedRun] = {}
        """By the run's number. The last to be added may be a failure, shrunk."""

    def schedules(self) -> Iterator[Schedule]:
        return chain.from_iterable(map(self._deck, count(1)))

    async def run(self, runs: int, folder: Path) -> JudgedRun | None:
        """The first failure, shrunk. Its scenario and its run are then all that `folder` holds."""
        self._folder = folder / "playing"
        try:
            if not (run := await self._first_failure(runs)):
                return None
            self.judged_runs[run] = failure = _moved(self.judged_runs[run], folder / FAILED_RUN)
            self._player.scenario(failure.schedule, failure.culprit).save(folder)
            return failure
        finally:
            for play in self._plays:
                play.stop()
            await asyncio.gather(*(play.judged for play in self._plays), return_exceptions=True)
            await self._processes.aclose()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _deck(self, number: int) -> list[Schedule]:
        return deal(Random(f"chaos {self._plan.seed} {number}"), self._plan)

    async def _first_failure(self, runs: int) -> int | None:
        unplayed = enumerate(islice(self.schedules(), runs), 1)
        going: dict[int, Play] = {}
        while True:
            for run, schedule in islice(unplayed, self._jobs - len(going)):
                going[run] = self._start(schedule, self._patience)
            if not going:
                return None
            await asyncio.wait(
                [p.sign for p in going.values()], return_when=asyncio.FIRST_COMPLETED
            )
            run = next(run for run, play in going.items() if play.sign.done())
            play = going.pop(run)
            line = f"Run {run} of {runs}: {describe(play.schedule)}"
            if play.has_passed or not (sign := play.sign.result()):
                self.judged_runs[run] = await play.judged
                self._say(f"{line}: ok")
                continue
            self._say(f"{line}: {'in doubt' if play.is_in_doubt else 'fails'}\n  {sign}")
            self.judged_runs[run] = judged = await self._investigate(play)
            if judged.problems:
                return run
            self._say(f"  It was only late, and met its deadline. Run {run} is ok.")

    async def _investigate(self, first: Play) -> JudgedRun:
        """Shrink a run that shows a sign of failure. If the sign was false, return that run."""
        suspects, shrinking = [first], asyncio.create_task(self._shrink(first, self._patience))
        try:
            await asyncio.wait([shrinking, first.judged], return_when=asyncio.FIRST_COMPLETED)
            if not first.has_passed:
                schedule, shrunk = await shrinking
                if (judged := await shrunk.judged).problems and judged.schedule == schedule:
                    return judged
                suspects.insert(0, shrunk)
        finally:
            shrinking.cancel()
            await asyncio.wait([shrinking])
        # Some sign was false. A run may have failed all the same, at a later fault.
        self._patience *= 2
        for play in suspects:
            if (await play.judged).problems:
                _, shrunk = await self._shrink(play, math.inf)
                return await shrunk.judged
        self._patience = max(self._patience, 2 * first.lateness)
        return await first.judged

    async def _shrink(self, first: Play, patience: float) -> tuple[Schedule, Play]:
        """The smallest schedule that shows a sign of failure, and its run, which may go on."""
        plays = {(reached := first.reached): first}

        async def fails(schedule: Schedule) -> bool:
            plays[schedule] = play = self._start(schedule, patience)
            try:
                return bool(await asyncio.shield(play.sign) or (await play.judged).problems)
            finally:
                if not play.sign.done():
                    play.stop()

        kept = first
        try:
            kept = plays[smallest := await shrink(reached, fails)]
            said = " Waiting for its deadline, to be sure." if kept.is_in_doubt else ""
            self._say(f"  Shrunk to: {describe(smallest)}.{said}")
            return smallest, kept
        finally:
            for play in set(plays.values()) - {first, kept}:
                play.stop()

    def _start(self, schedule: Schedule, patience: float) -> Play:
        async def in_turn() -> JudgedRun:
            async with self._slots:
                return await self._player.play(play, self._folder / str(next(self._numbers)))

        def on_end(judged: asyncio.Task[JudgedRun]) -> None:
            self._plays.discard(play)
            if not judged.cancelled() and judged.exception():
                play.end([], 0)  # whoever waits for the sign then gets the error

        self._plays.add(play := Play(schedule, patience))
        play.judged = asyncio.create_task(in_turn())
        play.judged.add_done_callback(on_end)
        return play


def _checked(plan: Plan, broker: str) -> "FleetPlan":
    if plan.task_name != "fleet":
        raise InputError("A covert run has no faults to inject. Give a fleet's scenario.")
    if by_hand := sorted(plan.hardware):
        raise InputError(
            f"chaos cannot start or stop {listing(by_hand)}. "
            'Give each device a command, such as command = ["python", "porch.py"].'
        )
    if plan.is_endless:
        raise InputError("chaos needs runs that end. Give the scenario rounds.")
    if named := set(SERVICES) & set(plan.machine_ids):
        raise InputError(f"A fault cannot tell the {min(named)} from a machine. Rename it.")
    if broker not in ("embedded", "mosquitto"):
        raise InputError("chaos stops its broker. Give --broker embedded or mosquitto.")
    return cast("FleetPlan", plan)


def _moved(judged: JudgedRun, folder: Path) -> JudgedRun:
    """Move its folder, and have its messages name the new one."""
    problems, notices = (
        [text.replace(str(judged.folder), str(folder)) for text in texts]
        for texts in (judged.problems, judged.notices)
    )
    return replace(judged, problems=problems, notices=notices, folder=judged.folder.rename(folder))
