"""`check-device`: runs the checks on one device, so that one flaw fails one check.

    conduct    that it follows the protocol
    limits     that it takes the largest and oddest messages
    transport  how it speaks MQTT
    recovery   how it fares under faults

The last two need a program that can be started here. The checks talk to the device through a
`probe`. A program runs on a `bench`, and each slow check gets a bench of its own, so that they all
wait side by side.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel

from banditfleet.conformance import conduct, limits, recovery, transport
from banditfleet.conformance.bench import Bench
from banditfleet.conformance.bench import Setup as Setup
from banditfleet.conformance.probe import (
    BlockedError,
    FlawError,
    Probe,
    SilenceError,
    silence_means,
    topics,
)
from banditfleet.runtime.flaws import Line
from banditfleet_agent.settings import Timing
from banditfleet_core.mqtt.endpoint import Endpoint
from banditfleet_core.mqtt.link import connected
from banditfleet_core.service_log import printable

_TIMEOUT_S = 3.0
_LISTEN_FOR_AGENT_S = 2.0  # an agent announces itself at least once a second
_APPEAR_S = 5.0  # a device that has lost its broker is back within 2 s

_ESSENTIAL = conduct.appears, conduct.session, conduct.answers
_BY_MESSAGES = (
    conduct.reads,
    conduct.policy,
    conduct.repeats,
    conduct.old_runs,
    conduct.new_runs,
    conduct.policies,
    conduct.endings,
    limits.fractions,
    limits.fields,
    limits.lengths,
    limits.many_requests,
    limits.numbers,
    limits.batch,
    conduct.garbage,
)
_QUICK_FAULTS = (
    transport.split_packets,
    transport.joined_packets,
    transport.acks,
    recovery.reboots,
    recovery.reconnects,
    recovery.resubscribes,
    recovery.torn_packet,
)
_FROM_THE_BOOT = transport.names, transport.retained, recovery.late_broker
_SLOW_FAULTS = (
    *_FROM_THE_BOOT,
    transport.endurance,
    recovery.many_reconnects,
    recovery.dead_link,
    recovery.pings,
    recovery.refusals,
    recovery.broker_restart,
    recovery.silent_broker,
)

_RECONNECTING = (
    "torn-packet",
    "many-reconnects",
    "dead-link",
    "silent-broker",
    "refusals",
    "broker-restart",
)
_NEEDED_BY = {
    "policy": ("new-runs", "policies", "fractions", "fields", "numbers", "batch"),
    "repeats": ("batch", "resubscribes", "endurance"),
    "new-runs": ("policies", "fractions", "lengths", "numbers", "batch"),
    "fields": ("lengths",),
    "joined-packets": ("acks", "retained", "endurance"),
    "numbers": ("batch",),
    "split-packets": ("torn-packet",),
    "reconnects": ("resubscribes", *_RECONNECTING),
    "resubscribes": _RECONNECTING,
    "dead-link": ("pings",),
}
"""The checks that are skipped if the key fails. If an essential check fails, all later ones are."""


class Check(BaseModel):
    name: str
    status: Literal["passed", "failed", "skipped"]
    finding: str
    fix: str | None = None
    protocol: str | None = None  # the line that a failure breaks
    log: list[str] = []  # the program's last lines at a failure

    def __str__(self) -> str:
        word = "FAILED" if self.status == "failed" else self.status
        lines = filter(None, [f"{word:8}{self.name:16}{self.finding}.", self.fix, self.protocol])
        return f"\n{'':24}".join(lines)


class Checkup(BaseModel):
    id: str
    passed: bool
    checks: list[Check]


class _Results:
    """Collects the checks in order, and knows which to skip. `show` gets each at once."""

    def __init__(self, show: Callable[[Check], None]) -> None:
        self.checks: list[Check] = []
        self.fatal: str | None = None  # the failed check that blocks all others
        self._show = show
        self._blockers: dict[str, str] = {}

    async def add(self, step: Callable[..., object], make: Callable[[], Awaitable[Check]]) -> bool:
        """Make the check, unless it is blocked. Returns whether it has failed."""
        name = _name(step)
        blocker = self.fatal or self._blockers.get(name)
        check = _skipped(name, blocker) if blocker else await make()
        self.checks.append(check)
        self._show(check)
        if has_failed := check.status == "failed":
            self._blockers |= dict.fromkeys(_NEEDED_BY.get(name, ()), name)
        return has_failed

    def checkup(self, id: str) -> Checkup:
        passed = all(check.status == "passed" for check in self.checks)
        return Checkup(id=id, passed=passed, checks=self.checks)


async def check_device(
    endpoint: Endpoint,
    fleet: str,
    id: str,
    arms: int,
    timing: Timing,
    show: Callable[[Check], None] = lambda check: None,
) -> Checkup:
    """Raises `RunError`, and sends nothing more, as soon as it hears an agent of this fleet."""
    results = _Results(show)
    async with connected(endpoint, topics(fleet, id), _TIMEOUT_S) as link:
        probe = Probe(link, fleet, id, arms, timing, _APPEAR_S)
        await probe.listen(_LISTEN_FOR_AGENT_S)
        await _check_essentials(results, probe)
        await _check_in_turn(results, _BY_MESSAGES, probe)
        await _review(results, [probe])
    return results.checkup(id)


async def check_program(
    setup: Setup,
    jobs: int | None = None,
    show: Callable[[Check], None] = lambda check: None,
    hint: Callable[[str], None] = lambda text: None,
) -> Checkup:
    """Run at most `jobs` copies of the program at a time. It closes `setup.processes`."""
    results, fleet, id = _Results(show), setup.fleet, setup.id
    jobs = jobs or 1 + len(_SLOW_FAULTS)
    slow: dict[object, asyncio.Task[Check]] = {}
    async with aclosing(setup.processes), AsyncExitStack() as stack:
        stack.push_async_callback(lambda: _cancel(*slow.values()))
        async with Bench(setup).running(fleet, id) as bench:
            began = time.monotonic()
            await bench.boot()
            await _check_essentials(results, bench.probe, bench)
            setup.boot_s = time.monotonic() - began
            bench.sessions.append(bench.probe.session)
            can_share = not results.fatal and jobs > 1 and await _second_copy_runs(setup)
            slots = asyncio.Semaphore(jobs - 1 if can_share else 0)
            if can_share:
                slow = {s: asyncio.create_task(_check_apart(s, setup, slots)) for s in _SLOW_FAULTS}
            await _check_in_turn(results, _BY_MESSAGES, bench.probe, bench)
            await _check_in_turn(results, _QUICK_FAULTS, bench.probe, bench)
            if not results.fatal and (wait_s := recovery.long_wait_s(bench)):
                hint(
                    f"With its keepalive, a dead link may take it {wait_s:.0f} s to notice. To be "
                    "quick, let it use BANDITFLEET_KEEPALIVE_S."
                )
        slots.release()  # for the first copy, which is gone now
        for step in _SLOW_FAULTS:
            await results.add(step, partial(_result_of, slow.get(step), step, setup, slots))
        await _cancel(*slow.values())  # those that were skipped
        await results.add(transport.login, partial(_check, transport.login, setup.benches))
        await _review(results, [each.probe for each in setup.benches])
    return results.checkup(id)


async def _check_essentials(results: _Results, probe: Probe, bench: Bench | None = None) -> None:
    for step in _ESSENTIAL:
        if await results.add(step, partial(_check, step, probe, bench)):
            results.fatal = _name(step)


async def _check_in_turn(
    results: _Results,
    steps: tuple[Callable[[Any], Awaitable[str]], ...],
    probe: Probe,
    bench: Bench | None = None,
) -> None:
    """No check inherits another's run, and after a failure a program is rebooted."""
    for step in steps:
        subject = bench if step in _QUICK_FAULTS else probe
        has_failed = await results.add(step, partial(_check, step, subject, bench))
        has_passed = results.checks[-1].status == "passed"
        if not (has_failed or (has_passed and step in _BY_MESSAGES)):
            continue
        try:
            if has_failed and bench:
                await bench.boot()
            probe.begin_run()
            if step in (limits.numbers, limits.batch):  # they have used up the numbers
                probe.number = 1
            await probe.join(probe.boot_s if has_failed else None)
        except SilenceError:
            results.fatal = _name(step) if has_failed else None


async def _second_copy_runs(setup: Setup) -> bool:
    """It does not if the program needs something to itself, such as a serial port."""
    async with Bench(setup).running(setup.fleet, setup.id) as bench:
        with suppress(SilenceError):
            await bench.boot_and_join(3 * setup.boot_s + setup.timing.deadline_s)
    return bool(bench.sessions)


async def _result_of(
    started: Awaitable[Check] | None,
    step: Callable[[Bench], Awaitable[str]],
    setup: Setup,
    slots: asyncio.Semaphore,
) -> Check:
    return await (started or _check_apart(step, setup, slots))


async def _check_apart(
    step: Callable[[Bench], Awaitable[str]], setup: Setup, slots: asyncio.Semaphore
) -> Check:
    async def from_the_boot(bench: Bench) -> str:
        if step not in _FROM_THE_BOOT:
            fix = "If two copies of it cannot run at once, give --jobs 1."
            with silence_means("when it was started again", fix, Line.SUBSCRIBE):
                await bench.boot_and_join()
        return await step(bench)

    is_odd = step is transport.names
    names = (transport.ODD_FLEET, transport.ODD_ID) if is_odd else (setup.fleet, setup.id)
    async with slots, Bench(setup).running(*names) as bench:
        check = await _check(from_the_boot, bench, bench)
    return check.model_copy(update={"name": _name(step)})


async def _review(results: _Results, probes: list[Probe]) -> None:
    await results.add(conduct.schema, partial(_check, conduct.schema, probes))
    await results.add(conduct.speed, partial(_check, conduct.speed, probes[0]))


async def _check(
    step: Callable[[Any], Awaitable[str]], subject: object, bench: Bench | None = None
) -> Check:
    name = _name(step)
    try:
        with silence_means("on an ordinary message", "See the device's log.", Line.REPLY):
            return Check(name=name, status="passed", finding=await step(subject))
    except BlockedError as blocked:
        return _skipped(name, str(blocked))
    except FlawError as error:
        finding, fix, line = error.flaw
        return Check(
            name=name,
            status="failed",
            finding=printable(finding, 500).rstrip("."),
            fix=fix,
            protocol=str(line),
            log=bench.log_lines if bench else [],
        )


def _skipped(name: str, blocker: str) -> Check:
    return Check(name=name, status="skipped", finding=f"it needs `{blocker}` to pass")


def _name(step: Callable[..., object]) -> str:
    return step.__name__.replace("_", "-")


async def _cancel(*tasks: asyncio.Task[Check]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
