"""Who is there: the waits for machines to show up or wake, and when a paused one may return."""

import math
from collections.abc import Set

from banditfleet_agent.agent import Agent
from banditfleet_agent.dispatcher import Dispatcher, log
from banditfleet_agent.roster import listed, may_return
from banditfleet_core.errors import RunError

LONGEST_PAUSE_S = 3_600.0
_REMIND_S = 10.0


class Attendance:
    """Nothing here is recorded. Its findings reach the agent through each batch's header."""

    def __init__(self, agent: Agent, dispatcher: Dispatcher, devices: Set[int]) -> None:
        self.awaited: list[int] = []
        self._agent, self._dispatcher, self._devices = agent, dispatcher, devices
        self._absent: list[int] = []
        self._waiting_since: float | None = None
        self._remind_at = math.inf
        # When a pause began is not on record, so a resume ends it.
        self._paused_at = {m: -math.inf for m in devices if agent.roster.unreachable[m]}
        self._presumed_asleep = listed(agent.roster.sleeps)
        self._resumed_at = agent.round or None
        self._crowded = False  # whether those that had woken took all of the last batch's places

    def expect(self, machines: list[int]) -> None:
        self.awaited, self._waiting_since = machines, None
        for machine in machines:  # a short wait needs its share of hellos too
            self._dispatcher.forget(machine, self._agent.settings.timing.start_timeout_s)

    def note(self, now: float) -> None:
        """Call it before each batch is planned."""
        dispatcher, unreachable = self._dispatcher, self._agent.roster.unreachable
        while self._presumed_asleep:  # after a resume, until it is heard
            if not dispatcher.is_present(machine := self._presumed_asleep.pop()):
                dispatcher.asleep.setdefault(machine, now + LONGEST_PAUSE_S)
        if self._devices:
            paused = self._devices & {*listed(unreachable), *dispatcher.aside}
            self._paused_at = {machine: self._paused_at.get(machine, now) for machine in paused}
        while self.awaited and (
            self.is_there(last := self.awaited[-1], now) or last in dispatcher.aside
        ):
            if self.awaited.pop() in dispatcher.aside:
                self._absent.append(last)

    def is_there(self, machine: int, now: float) -> bool:
        return self._dispatcher.is_present(machine) or self._dispatcher.is_asleep(machine, now)

    def wait(self, now: float, *, for_anyone: bool) -> float | None:
        """Until when to wait, if at all. `for_anyone` waits as well while nobody answers.

        Without a pace, going on then would only race through missed rounds.
        """
        if not self.awaited and not (for_anyone and self._nobody_answers(now)):
            self._waiting_since = None
            return None
        excluded = self._agent.roster.excluded
        due = [at for m, at in self._dispatcher.asleep.items() if at > now and not excluded[m]]
        if due and not self.awaited:
            self._waiting_since = None
            return min(due)
        if self._waiting_since is None:
            self._waiting_since, self._remind_at = now, now + _REMIND_S
        if now < (limit := self._waiting_since + self._patience(now)[0]):
            if now >= self._remind_at:
                self._remind_at = math.inf
                names = self._names(self._missing(now))
                log.warning("Still waiting for %s. %s", names, self._advice())
            return limit
        self._give_up_waiting(now)
        return self.wait(now, for_anyone=for_anyone)

    def absent(self, now: float) -> list[int]:
        """Those that have just turned out not to show up, or not to wake."""
        roster = self._agent.roster
        gone, self._absent = sorted({*self._absent, *self._dispatcher.asleep}), []
        out = roster.unreachable | roster.excluded
        return [machine for machine in gone if not (out[machine] or self.is_there(machine, now))]

    def returned(self, readmitted: list[int], down: Set[str], next_chance_at: float) -> list[int]:
        """A device does not wait for `next_chance_at` if its pause would be too long by then."""
        agent, long_ago = self._agent, next_chance_at - LONGEST_PAUSE_S
        served = {m for m, since in self._paused_at.items() if since <= long_ago}
        # One that sits out has answered all along, so only the hour lets timing decide for it.
        returned = [
            machine
            for machine in listed(agent.roster.unreachable)
            if (machine in agent.sitting_out or self._dispatcher.is_present(machine))
            and (
                machine in readmitted
                or may_return(agent.roster, machine)
                or (machine in served and not agent.roster.excluded[machine])
            )
            and agent.settings.machines[machine] not in down
        ]
        for machine in returned:
            self._paused_at.pop(machine, None)
        return returned

    def woken(self, ready: Set[int]) -> list[int]:
        """Those to select first. They never shut the others out of two batches in a row."""
        h = self._agent.settings.h
        waiting = [machine for machine in self._dispatcher.woken if machine in ready]
        chosen = waiting[: h - (self._crowded and len(ready) > len(waiting))]
        self._crowded = len(chosen) == h
        return sorted(chosen)

    def _nobody_answers(self, now: float) -> bool:
        roster, dispatcher = self._agent.roster, self._dispatcher
        if any(not dispatcher.is_asleep(machine, now) for machine in roster.pool):
            return False
        return not any(map(dispatcher.is_present, roster.missing))

    def _patience(self, now: float) -> tuple[float, str]:
        """How long to wait, and the key that says so. A paced run resumes without a dead device."""
        timing = self._agent.settings.timing
        if (
            timing.round_s
            and timing.deadline_s < timing.start_timeout_s
            and self._agent.round == self._resumed_at
            and self._devices >= set(self._missing(now))
            and any(self.is_there(machine, now) for machine in self._remaining())
        ):
            return timing.deadline_s, "deadline_s"
        return timing.start_timeout_s, "start_timeout_s"

    def _remaining(self) -> list[int]:
        return listed(~self._agent.roster.excluded)

    def _missing(self, now: float) -> list[int]:
        return [m for m in self.awaited or self._remaining() if not self.is_there(m, now)]

    def _names(self, machines: list[int]) -> str:
        names = ", ".join(self._agent.settings.machines[m] for m in machines[:10])
        return names + (", …" if len(machines) > 10 else "")

    def _advice(self) -> str:
        if aside := sorted(self._dispatcher.aside):
            return f"Set aside for flooding or dawdling: {self._names(aside)}. See the events."
        if self.awaited:
            return (
                "Start each machine with this broker and fleet name, and check that the broker's "
                "access list lets it and the agent use its request and report topics."
            )
        return (
            "Every machine has stopped answering. Check that they still run and reach the broker, "
            "and that no policy or attack class of your own hangs."
        )

    def _give_up_waiting(self, now: float) -> None:
        missing, (seconds, key) = self._missing(now), self._patience(now)
        problem = f"No word from {self._names(missing)} in {seconds:g} s ({key})."
        if not any(self.is_there(machine, now) for machine in self._remaining()):
            for peer in self._dispatcher.peers:
                if peer.complaint:
                    raise RunError(f"{peer.name} cannot take part: {peer.complaint}")
            raise RunError(f"{problem} {self._advice()}")
        log.warning("%s The run goes on, and takes in each one that shows up.", problem)
        for machine in missing:
            self._dispatcher.forget(machine)
        self._absent, self.awaited = sorted({*self._absent, *missing}), []
