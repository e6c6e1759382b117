"""Plays one schedule of faults, and judges the run."""

import asyncio
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from banditfleet.chaos.schedules import Schedule, faults_of
from banditfleet.record.verify import verify
from banditfleet.result import Result
from banditfleet.runtime.children.processes import Processes
from banditfleet.runtime.launch import Launch
from banditfleet.runtime.logs import once_each
from banditfleet.runtime.watchdog import Trouble
from banditfleet.scenario.faults import UNDOES, as_table
from banditfleet.scenario.loading import load
from banditfleet.scenario.plans import Plan
from banditfleet.updates import Hint, Notice, Update

if TYPE_CHECKING:
    from banditfleet.tasks.fleet.scenario.plan import FleetPlan

_READ_S = 0.1  # at a scenario's default, a silent program would hold up a batch for a minute
_DOWN_S = 0.1  # a machine that is down gets a few copies of its request, and is not waited for


@dataclass(frozen=True)
class JudgedRun:
    """One schedule, played and judged."""

    schedule: Schedule  # without the incidents that a failure left unreached
    problems: list[str]  # each may have several lines
    notices: list[str]
    seconds: float
    folder: Path  # kept only if there are problems
    culprit: str | None = None  # the program that ended the run


class Play:
    """A run that is going on."""

    def __init__(self, schedule: Schedule, patience: float) -> None:
        self.schedule = schedule
        self.sign: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        """The first sign of a failure. None once the run has passed."""
        self.is_in_doubt = False  # whether that is a program's lateness, and the run goes on
        self.lateness = 0.0  # the most that a program has shown
        self.patience = patience  # the lateness that counts as a sign
        self.round = 0  # the last that was played when it failed, or else when the sign came
        self.judged: asyncio.Task[JudgedRun]

    @property
    def reached(self) -> Schedule:
        """The incidents that had begun by that round."""
        return tuple(each for each in self.schedule if each.fault.at <= self.round)

    @property
    def has_passed(self) -> bool:
        return self.judged.done() and not self.judged.result().problems

    def stop(self) -> None:
        if not self.judged.cancelling():  # a second time would cut its clean-up short
            self.judged.cancel()

    def doubt(self, sign: str, round: int) -> None:
        if not self.sign.done():
            self.round, self.is_in_doubt = round, True
            self.sign.set_result(sign)

    def end(self, problems: Sequence[str], round: int) -> None:
        self.round, self.is_in_doubt = round, False
        if not self.sign.done():
            self.sign.set_result(problems[0].splitlines()[0] if problems else None)


class Player:
    """Plays a scenario with one schedule after another. `say` gets each hint, once."""

    def __init__(
        self,
        plan: "FleetPlan",
        processes: Processes,
        say: Callable[[str], None],
        *,
        broker: str,
        compose: bool,
    ) -> None:
        self._plan, self._processes, self._say = plan, processes, say
        devices = plan.devices.intersection(plan.programs)
        self._launch = partial(
            Launch, broker=broker, compose=compose, tested=devices, down_s=_DOWN_S
        )
        self._launch(plan)  # only to raise now if the scenario cannot be started
        to_be_excluded = {*(plan.expect.excluded or ()), *(plan.expect.caught_within or ())}
        self._sound = [
            id for id, m in plan.machines.items() if not m.faulty and id not in to_be_excluded
        ]
        self._hints: set[str] = set()

    def scenario(self, schedule: Schedule, culprit: str | None = None) -> Plan:
        """The scenario with this schedule. Its `[expect]` makes `run` fail as chaos does."""
        plan, faults = self._plan, faults_of(schedule)
        kept = [f for f in plan.faults if not (f.verb.interrupts or f.do in UNDOES)]
        overrides = {
            "faults": [as_table(fault) for fault in (*kept, *faults)],
            "expect.active": list(dict.fromkeys([*(plan.expect.active or ()), *self._sound])),
            "read_s": plan.written.get("read_s", _READ_S),
        }
        # After a second outage, even a sound program has to sit out.
        if culprit and sum(f.target == culprit and f.do in UNDOES for f in faults) < 2:
            overrides["expect.back_within"] = (plan.expect.back_within or {}) | {culprit: 1}
        return load(plan, seed=plan.seed, overrides=overrides)

    async def play(self, play: Play, folder: Path) -> JudgedRun:
        began_at, notices = time.monotonic(), []

        def watch(update: Update) -> None:
            if isinstance(update, Hint):
                if update.text not in self._hints:
                    self._hints.add(update.text)
                    self._say(update.text)
            elif isinstance(update, Notice) and not update.text.startswith("Still waiting"):
                notices.append(update.text)

        def on_trouble(trouble: Trouble) -> None:
            if not trouble.is_certain:  # or else the run is about to end
                play.lateness = max(play.lateness, trouble.lateness)
                if trouble.lateness >= play.patience:
                    fix = f" {trouble.flaw.fix}" if trouble.flaw else ""
                    play.doubt(f"{trouble}{fix}", launch.round)

        plan, local = self.scenario(play.schedule), self._processes.branch()
        launch = self._launch(plan, out=folder, watch=watch, local=local)
        launch.on_trouble = on_trouble
        async with launch:
            result = await launch.finish()
        problems = _problems(result)
        verification = await asyncio.to_thread(verify, folder)
        problems += [f"verify: {name}: {each[0]}" for name, each in verification.violations.items()]
        play.end(problems, launch.round if result.problem else self._plan.agent.rounds)
        if not problems:
            shutil.rmtree(folder)
        seconds, notices = time.monotonic() - began_at, once_each(notices)
        return JudgedRun(play.reached, problems, notices, seconds, folder, launch.culprit)


def _problems(result: Result) -> list[str]:
    if result.problem or result.unmet:
        return [result.problem] if result.problem else result.unmet
    # A faulty machine must come back too, which is checked when `expect.active` is left out.
    unlisted = load(result.plan, overrides={"expect.active": None})
    return replace(result, plan=unlisted).unmet
