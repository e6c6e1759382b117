"""Decides when a user's device program has failed, and says why. No I/O but reading its log.

The agent says whom it is waiting for, and a program's relay says what the program is doing
meanwhile. Together they show a bug long before the run's result would.
"""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from banditfleet.runtime.flaws import Flaw, Line
from banditfleet.runtime.logs import last_lines, log_name
from banditfleet.runtime.relayed import Conduct
from banditfleet.scenario.faults import UNDOES, Fault
from banditfleet.scenario.plans import Plan
from banditfleet_agent.dispatcher import Holdup
from banditfleet_agent.events import Unreachable
from banditfleet_core.protocol import RETRY_S
from banditfleet_core.protocol.topics import machine_user

# What a sound program usually needs, at most. These only say how late one is, and fail none.
_USUAL_SUBSCRIBE_S = 0.5  # from its login
_USUAL_ANSWER_S = 1.5
_USUAL_BOOT_S = 5.0

_NOUNS = {"kill": "restart", "refuse": "refusals", "disconnect": "broken connection"}


@dataclass(frozen=True)
class Trouble:
    """A program keeps the run waiting. With a `lateness` of 1, it takes as long as is usual."""

    machine: str
    what: str
    flaw: Flaw | None = None
    lateness: float = math.inf

    @property
    def is_certain(self) -> bool:
        """Whether the program has had all the time that the scenario gives it."""
        return self.lateness == math.inf

    def __str__(self) -> str:
        return f"{self.what}: {self.flaw.finding}." if self.flaw else f"{self.what}."


class Watchdog:
    """The programs that are `tested` are held to the protocol at all times.

    Any other is judged only by whether it connects again after a fault.
    """

    def __init__(self, plan: Plan, logs: Path, tested: Collection[str]) -> None:
        self._plan, self._logs, self._tested = plan, logs, tested
        self._devices = plan.devices.intersection(plan.programs)
        self._links = {id: plan.link(id) for id in self._devices}
        self._faults: dict[str, Fault] = {}  # the latest that each had to come back from
        self._conducts = {id: Conduct(id) for id in self._devices}
        self._changed_at = dict.fromkeys(self._devices, 0.0)  # when its conduct last did
        self._first_login_at: dict[str, float] = {}
        self._first_boot_s: dict[str, float] = {}  # how long the agent waited for it
        self._sleepers: set[str] = set()
        self._holdups: dict[str, Holdup] = {}

    def follow(self, fault: Fault) -> None:
        """Call it before the fault is applied."""
        for id in self._devices if fault.on_service else self._devices & {fault.target}:
            if fault.link is not None:
                self._links[id] = fault.link
            elif fault.verb.boots:
                self.on_conduct(Conduct(id))
            elif fault.do not in UNDOES:
                self._faults[id] = fault

    def on_conduct(self, conduct: Conduct) -> None:
        id, now = conduct.machine, time.monotonic()
        if not self._conducts[id].has_logged_in:
            self._first_login_at[id] = now
        if conduct.sleeps:
            self._sleepers.add(id)
        self._conducts[id], self._changed_at[id] = conduct, now

    def on_holdup(self, holdup: Holdup) -> Trouble | None:
        id, conduct = holdup.machine, self._conducts[holdup.machine]
        self._holdups[id] = holdup
        if holdup.is_rejected:
            return self._no_reply(holdup) if id in self._tested else None
        link = self._links[id]
        if self._may_be_silent(id) or (link and link.loss and not conduct.flaw):
            return None  # only the agent's own timeouts allow for enough copies of a message
        if holdup.pulls and (conduct.has_recovered or not conduct.flaw):
            usual_s = _USUAL_ANSWER_S + 2 * holdup.last_took_s
            return self._no_reply(holdup, holdup.waited_s / usual_s)
        return self._not_back(holdup, conduct)

    def on_unreachable(self, event: Unreachable) -> Trouble | None:
        """For a machine that no fault holds down."""
        id = event.machine or ""
        if event.cause or id not in self._devices or self._may_be_silent(id):
            return None
        holdup = self._holdups.pop(id, None)
        if holdup and holdup.pulls and event.text == "it missed its deadline":
            return self._no_reply(holdup)
        what = f"{id} became unreachable at round {event.round:,}, as {event.text}"
        return Trouble(id, what, self._conducts[id].flaw)

    def on_exit(self, id: str, how: str) -> Trouble:
        after = f"After {self._last_fault(id)}, the" if id in self._faults else "The"
        return Trouble(id, f"{after} program of {id} {how}")

    def account(self, trouble: Trouble) -> str:
        """Several lines: the trouble, its likely cause, and the end of the program's log."""
        log = self._logs / log_name(machine_user(trouble.machine))
        advice = [trouble.flaw.fix, str(trouble.flaw.line)] if trouble.flaw else []
        lines = [f"  {line}" for line in last_lines(log)]
        return "\n".join([str(trouble), *advice, f"The last lines of {log}:", *lines])

    def _may_be_silent(self, id: str) -> bool:
        """A fault may have swallowed a sleeper's word that it sleeps."""
        link = self._links[id]
        return id in self._sleepers or bool(link and self._plan.is_risky(link))

    def _not_back(self, holdup: Holdup, conduct: Conduct) -> Trouble:
        """It has its deadline and two more tries, and if it was restarted, time to boot."""
        id, timing, now = holdup.machine, self._plan.timing, time.monotonic()
        is_tested = id in self._tested
        if conduct.has_subscribed or (conduct.has_logged_in and is_tested):
            up_for_s = min(holdup.waited_s, now - self._first_login_at[id])
        elif id in self._faults and is_tested:
            up_for_s = holdup.waited_s - 2 * timing.deadline_s - 3 * self._first_boot_s.get(id, 0)
        else:
            up_for_s, self._first_boot_s[id] = 0, holdup.waited_s
        lateness = holdup.waited_s / _USUAL_BOOT_S
        if conduct.has_subscribed:
            lateness = up_for_s / (RETRY_S + _USUAL_ANSWER_S)
        if conduct.is_logged_in and conduct.flaw:
            idle_s = min(holdup.waited_s, now - self._changed_at[id])
            lateness = max(lateness, idle_s / _USUAL_SUBSCRIBE_S)
        if up_for_s >= timing.deadline_s + timing.read_s * conduct.owed_pulls + 2 * RETRY_S:
            lateness = math.inf
        what = f"{id} did not join the run"
        if id in self._faults:
            what = f"{id} did not come back after {self._last_fault(id)}"
        return Trouble(id, what, conduct.flaw or _unanswered(holdup), lateness)

    def _no_reply(self, holdup: Holdup, lateness: float = math.inf) -> Trouble:
        id = holdup.machine
        what = f"{id} did not answer the request of round {holdup.number:,}"
        if id in self._faults:
            what += f", after {self._last_fault(id)}"
        flaw = None if holdup.dropped_for else self._conducts[id].flaw
        link = self._links[id]
        if not flaw and not holdup.dropped_for and link and (link.split or link.join):
            fix = "Collect the bytes in a buffer, and take out each packet once it is whole."
            flaw = Flaw("its link splits and joins packets", fix, Line.SEGMENTS)
        return Trouble(id, what, flaw or _unanswered(holdup), lateness)

    def _last_fault(self, id: str) -> str:
        fault = self._faults[id]
        whose = f"the {fault.target}'s" if fault.on_service else "its"
        return f"{whose} {_NOUNS.get(fault.do, fault.do)} at round {fault.at:,}"


def _unanswered(holdup: Holdup) -> Flaw:
    """For a program that the agent's messages do reach."""
    if holdup.dropped_for:
        return Flaw(
            f"the agent dropped its message ({holdup.dropped_for})",
            "Echo the request's run, session and number, and give one command and one reward for "
            "each round. If it has room for fewer rounds, say so in max_batch.",
            Line.MAX_BATCH if holdup.is_rejected else Line.REPLY,
        )
    if not holdup.pulls:
        fix = "Handle messages on each new connection, from an empty buffer."
        return Flaw("it is subscribed, and answers no hello", fix, Line.SAME_RUN)
    return Flaw(
        f"it is subscribed, and ignores a request for {holdup.pulls:,} of its rounds",
        "`banditfleet check-device` shows which size or number it cannot take. If it is only slow, "
        "raise read_s.",
        Line.DEADLINE,
    )
