"""Waits for machines to show up or wake, and finds out which are absent and which may return."""

import math
from collections.abc import Set

from banditfleet_agent.agent import Agent
from banditfleet_agent.dispatcher import Dispatcher, log
from banditfleet_agent.roster import flagged, may_return
from banditfleet_core.errors import RunError
from banditfleet_core.protocol import MAX_ROUNDS

LONGEST_PAUSE_S = 3_600.0  # a device is tried again after this, whatever the roster says
_REMIND_AFTER_S = 10.0
_STILL_ARRIVING = 1_000  # if so many machines showed up during a wait, it begins again
_MOST_NAMES = 10  # in one message


class Attendance:
    """The part of a machine's presence that depends on the clock.

    None of this state is recorded. The coordinator puts the results of `take_absent`,
    `take_returned` and `choose_woken` into the next batch's header, which is how the agent and the
    record learn of them.
    """

    def __init__(self, agent: Agent, dispatcher: Dispatcher, devices: Set[int]) -> None:
        self.awaited: list[int] = []  # the machines that must show up before the next batch
        self._agent, self._dispatcher, self._devices = agent, dispatcher, devices
        self._absent: list[int] = []  # no longer waited for, and not yet in a header
        self._waiting_since: float | None = None
        self._awaited_at_first = 0  # how many, when the present wait began
        self._remind_at = math.inf
        # When each paused device's pause began. That is not recorded, so a resume ends all pauses.
        self._paused_at = {m: -math.inf for m in devices if agent.roster.unreachable[m]}
        # After a resume, a device that has ever slept counts as asleep until it is heard from.
        self._presumed_asleep = flagged(agent.roster.sleeps)
        self._resumed_at_round = agent.round or None
        self._woken_filled_last_batch = False

    def expect(self, machines: list[int]) -> None:
        """Wait for these machines to show up before the next batch."""
        self.awaited, self._waiting_since = machines, None
        for machine in machines:
            self._dispatcher.drop_session(machine, self._agent.settings.timing.start_timeout_s)

    def stop_expecting(self, machine: int) -> None:
        """Go on without it. It is taken in again if it shows up."""
        if machine in self.awaited:
            self.awaited.remove(machine)
            self._absent.append(machine)

    def waited_s(self, machine: int, now: float) -> float | None:
        """For how long the next batch has waited for this machine, if it does."""
        if self._waiting_since is None or machine not in self.awaited:
            return None
        return None if self._is_accounted_for(machine, now) else now - self._waiting_since

    def update(self, now: float) -> None:
        """Catch up with the dispatcher and the roster. Call this before planning each batch."""
        dispatcher = self._dispatcher
        while self._presumed_asleep:
            dispatcher.presume_asleep(self._presumed_asleep.pop(), now + LONGEST_PAUSE_S)
        if self._devices:
            paused = self._devices & {*flagged(self._agent.roster.unreachable), *dispatcher.aside}
            self._paused_at = {machine: self._paused_at.get(machine, now) for machine in paused}
        # This runs after every message, so it stops at the first machine that is still missing.
        while self.awaited:
            machine = self.awaited[-1]
            if machine in dispatcher.aside:
                self._absent.append(machine)
            elif not self._is_accounted_for(machine, now):
                break
            self.awaited.pop()

    def wait_until(self, now: float, *, need_an_answer: bool) -> float | None:
        """The time until which the next batch must wait for machines, or None if it need not wait.

        It always waits for the `awaited` machines. With `need_an_answer` it also waits for as long
        as no machine answers at all. Raises `RunError` if the wait runs out and nobody is there.
        """
        if not self.awaited and not (need_an_answer and self._nobody_answers(now)):
            self._waiting_since = None
            return None
        if not self.awaited and (wake_by := self._next_wake_by(now)) is not None:
            self._waiting_since = None  # a sleeper may take longer than any timeout
            return wake_by
        if self._waiting_since is None:
            self._waiting_since, self._remind_at = now, now + _REMIND_AFTER_S
            self._awaited_at_first = len(self._missing(now)) if self.awaited else 0
        timeout_s, _ = self._timeout(now)
        if now >= self._waiting_since + timeout_s:
            if self._awaited_at_first - len(self._missing(now)) >= _STILL_ARRIVING:
                self._waiting_since = None
            else:
                self._give_up_waiting(now)
            return self.wait_until(now, need_an_answer=need_an_answer)
        if now >= self._remind_at:
            self._remind_at = math.inf
            log.warning("Still waiting for %s. %s", self._names(self._missing(now)), self._advice())
        return self._waiting_since + timeout_s

    def take_absent(self, now: float) -> list[int]:
        """The machines that have failed to show up, or to wake, since the last call."""
        candidates, self._absent = sorted({*self._absent, *self._dispatcher.asleep}), []
        already_out = self._agent.roster.unreachable | self._agent.roster.excluded
        return [m for m in candidates if not (already_out[m] or self._is_accounted_for(m, now))]

    def take_returned(
        self, readmitted: list[int], down: Set[str], next_batch_at: float
    ) -> list[int]:
        """The unreachable machines that can be selected again from this batch on.

        A device's pause ends now if it would be over `LONGEST_PAUSE_S` old at `next_batch_at`.
        """
        agent, returned = self._agent, []
        for machine in flagged(agent.roster.unreachable):
            # One that sits out for failed reads never stopped answering. If it had to be present
            # just now, a lost message could change the round in which it returns.
            answers = machine in agent.sitting_out or self._dispatcher.is_present(machine)
            if not answers or agent.settings.machines[machine] in down:
                continue
            paused_at = self._paused_at.get(machine, math.inf)
            paused_too_long = paused_at <= next_batch_at - LONGEST_PAUSE_S
            if (
                machine in readmitted
                or may_return(agent.roster, machine)
                or (paused_too_long and not agent.roster.excluded[machine])
            ):
                returned.append(machine)
                self._paused_at.pop(machine, None)
        return returned

    def choose_woken(self, ready: Set[int]) -> list[int]:
        """The woken devices that get the batch's first round: at most h, the earliest to wake.

        If such devices took all h places last time, one place is now kept for the other machines.
        """
        h = self._agent.settings.h
        waiting = [machine for machine in self._dispatcher.woken if machine in ready]
        others_are_ready = len(ready) > len(waiting)
        places = h - 1 if self._woken_filled_last_batch and others_are_ready else h
        chosen = waiting[:places]
        self._woken_filled_last_batch = len(chosen) == h
        return sorted(chosen)

    def _is_accounted_for(self, machine: int, now: float) -> bool:
        """Whether it is present, or asleep and not yet overdue."""
        return self._dispatcher.is_present(machine) or self._dispatcher.is_asleep(machine, now)

    def _anyone_is_accounted_for(self, now: float) -> bool:
        return any(self._is_accounted_for(machine, now) for machine in self._not_excluded())

    def _nobody_answers(self, now: float) -> bool:
        """Whether every selectable machine is asleep, and no unreachable one has come back."""
        roster, dispatcher = self._agent.roster, self._dispatcher
        if any(not dispatcher.is_asleep(machine, now) for machine in roster.pool):
            return False
        return not any(map(dispatcher.is_present, roster.missing))

    def _next_wake_by(self, now: float) -> float | None:
        """The earliest time by which some sleeping device must have woken."""
        excluded, asleep = self._agent.roster.excluded, self._dispatcher.asleep
        return min((at for m, at in asleep.items() if at > now and not excluded[m]), default=None)

    def _timeout(self, now: float) -> tuple[float, str]:
        """How long to wait for missing machines, and the scenario key that sets that time.

        A paced run that has just resumed waits for devices only as long as for any reply, so that
        one dead device does not hold up the others' rounds at every restart.
        """
        timing = self._agent.settings.timing
        if (
            timing.round_s
            and timing.deadline_s < timing.start_timeout_s
            and self._agent.round == self._resumed_at_round
            and self._devices >= set(self._missing(now))
            and self._anyone_is_accounted_for(now)
        ):
            return timing.deadline_s, "deadline_s"
        return timing.start_timeout_s, "start_timeout_s"

    def _not_excluded(self) -> list[int]:
        return flagged(~self._agent.roster.excluded)

    def _missing(self, now: float) -> list[int]:
        wanted = self.awaited or self._not_excluded()
        return [machine for machine in wanted if not self._is_accounted_for(machine, now)]

    def _names(self, machines: list[int]) -> str:
        names = ", ".join(self._agent.settings.machines[m] for m in machines[:_MOST_NAMES])
        return names + (", …" if len(machines) > _MOST_NAMES else "")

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
        """Go on without the missing machines, or raise `RunError` if that leaves none.

        A run with no end that has once begun outlasts any outage, as after a power cut.
        """
        missing, (timeout_s, key) = self._missing(now), self._timeout(now)
        problem = f"No word from {self._names(missing)} in {timeout_s:g} s ({key})."
        outlasts = self._agent.settings.rounds == MAX_ROUNDS and self._agent.round > 0
        if not (outlasts or self._anyone_is_accounted_for(now)):
            for contact in self._dispatcher.contacts:
                if contact.join_error:
                    raise RunError(f"{contact.name} cannot take part: {contact.join_error}")
            raise RunError(f"{problem} {self._advice()}")
        log.warning("%s The run goes on, and takes in each one that shows up.", problem)
        for machine in missing:
            self._dispatcher.drop_session(machine)  # back to the usual interval between hellos
        self._absent, self.awaited = sorted({*self._absent, *missing}), []
        self._waiting_since = None
