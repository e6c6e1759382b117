"""The `start_fleet` fixture's value. See docs/testing.md."""

import asyncio
import shlex
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from banditfleet.runtime.launch import Launch
from banditfleet.scenario.loading import Source, load
from banditfleet.testing.fleet import REPLAY_FILE, Fleet, LoopThread
from banditfleet_core.errors import InputError

__tracebackhide__ = True


class StartFleet:
    """Starts any number of fleets for one test, and stops them all at its end."""

    def __init__(self, folder: Path, seed: int | None) -> None:
        self.fleets: list[Fleet] = []
        self._folder, self._seed = folder, seed
        self._loop_thread = LoopThread()

    def __call__(
        self,
        scenario: Source = None,
        *,
        broker: str = "embedded",
        out: str | Path | None = None,
        listen: str | None = None,
        no_tls: bool = False,
        compose: bool = False,
        **keys: Any,
    ) -> Coroutine[Any, Any, Fleet]:
        """A fleet that holds before its first round. The named options are those of `run`.

        `keys` change the scenario's keys or, without one, are the scenario. `machines=4` is short
        for four honest machines, node-1 to node-4.
        """
        if isinstance(count := keys.get("machines"), int):
            keys["machines"] = [{"id": "node", "count": count}]
        plan = load(keys) if scenario is None and keys else load(scenario, overrides=keys)
        if plan.task_name != "fleet":
            raise InputError(
                "A covert run has no faults to inject. Test it with banditfleet.run_async."
            )
        if self._seed is not None and not plan.seed_given:
            plan = plan.with_seed(self._seed)
        folder = self._folder / str(len(self.fleets) + 1) if out is None else Path(out)
        launch = Launch(
            plan,
            broker=broker,
            out=folder,
            listen=listen,
            no_tls=no_tls,
            compose=compose,
            by_hand=True,
        )
        self.fleets.append(fleet := Fleet(launch, folder, self._loop_thread))
        return self._loop_thread.call("start_fleet", fleet._start)

    def describe(self) -> str:
        """For a failed test: where each run's folder is, and how to repeat the run."""
        lines = []
        for fleet in self.fleets:
            again = "" if fleet.plan.seed_given else f" (repeat with --fleet-seed={fleet.seed})"
            lines += [f"seed: {fleet.seed}{again}", f"run folder: {fleet.folder}"]
            if fleet._applied:
                command = shlex.join(["banditfleet", "run", str(fleet.folder / REPLAY_FILE)])
                lines.append(f"replay: {command}")
        return "\n".join(lines)

    def close(self) -> list[str]:
        """Stop every fleet, and return the problems that the test has not seen."""
        try:
            problems = self._loop_thread.wait_for(self._close_fleets)
        finally:
            forgotten = self._loop_thread.close()
        return [f"{name}() did nothing. Put `await` before it." for name in forgotten] + problems

    async def _close_fleets(self) -> list[str]:
        closed = await asyncio.gather(*(f._close() for f in self.fleets), return_exceptions=True)
        return [str(problem) for problem in closed if problem]
