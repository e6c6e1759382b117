"""`check-device`: runs the checks on one device, in an order in which one flaw fails one check.

The checks are in `checks.py`, and talk to the device through `probe.py`.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from banditfleet.conformance import checks
from banditfleet.conformance.probe import FlawError, Probe, ProgramUnderTest, SilenceError
from banditfleet.scenario.plans import Program
from banditfleet_agent.settings import Timing
from banditfleet_core.mqtt.endpoint import Endpoint
from banditfleet_core.mqtt.link import connected
from banditfleet_core.protocol.topics import agent_topic, machine_topic
from banditfleet_core.service_log import printable

_TIMEOUT_S = 3.0
_LISTEN_FOR_AGENT_S = 2.0  # an agent announces itself at least once a second

_Step = Callable[[Probe], Awaitable[str]]

_ESSENTIAL: tuple[_Step, ...] = (checks.appears, checks.session, checks.answers)
_CONDUCT: tuple[_Step, ...] = (
    checks.reads,
    checks.policy,
    checks.repeats,
    checks.old_runs,
    checks.garbage,  # last, since it may crash the device
)
_RECOVERY = (checks.reboots, checks.reconnects, checks.resubscribes, checks.broker_restart)
_REVIEW: tuple[_Step, ...] = (checks.schema, checks.speed)  # of all that the others have heard

# The checks that are skipped if the key fails. If an essential check fails, all later ones are.
_NEEDED_BY = {"reconnects": ("resubscribes", "broker-restart"), "resubscribes": ("broker-restart",)}


class Check(BaseModel):
    name: str
    status: Literal["passed", "failed", "skipped"]
    finding: str
    fix: str | None = None

    def __str__(self) -> str:
        word = "FAILED" if self.status == "failed" else self.status
        return f"{word:8}{self.name:16}{self.finding}. {self.fix or ''}".rstrip()


class Checkup(BaseModel):
    id: str
    passed: bool
    checks: list[Check]


async def check_device(
    endpoint: Endpoint, fleet: str, id: str, arms: int, timing: Timing
) -> Checkup:
    """Raises `RunError`, and sends nothing more, as soon as it hears an agent of this fleet."""
    async with connected(endpoint, _topics(fleet, id), _TIMEOUT_S) as link:
        probe = Probe(link, fleet, id, arms, timing, checks.APPEAR_S)
        await probe.listen(_LISTEN_FOR_AGENT_S)
        return await _run_checks(probe, {})


async def check_program(
    program: Program, fleet: str, id: str, arms: int, timing: Timing, folder: Path
) -> Checkup:
    """Start it on a broker of its own. Its log goes to `folder`."""
    timeout_s = timing.start_timeout_s
    async with aclosing(ProgramUnderTest(program, folder, timeout_s)) as tested:
        as_agent = await tested.start_broker(id)
        async with connected(as_agent, _topics(fleet, id), timeout_s) as link:
            probe = Probe(link, fleet, id, arms, timing, timeout_s)
            await tested.boot(probe)
            further = {_name(step): partial(step, tested) for step in _RECOVERY}
            return await _run_checks(probe, further)


def _topics(fleet: str, id: str) -> list[str]:
    return [agent_topic(fleet), machine_topic(fleet, id, "report")]


def _name(step: Callable[..., object]) -> str:
    return step.__name__.replace("_", "-")


async def _run_checks(probe: Probe, further: Mapping[str, _Step]) -> Checkup:
    steps = {_name(step): step for step in _ESSENTIAL + _CONDUCT}
    steps |= {**further, **{_name(step): step for step in _REVIEW}}
    results: list[Check] = []
    obstacles: dict[str, str] = {}
    for name, step in steps.items():
        if name in obstacles:
            results.append(Check(name=name, status="skipped", finding=obstacles[name]))
            continue
        results.append(await _run_check(name, step, probe))
        if results[-1].status == "failed":
            blocked = steps if step in _ESSENTIAL else _NEEDED_BY.get(name, ())
            obstacles |= dict.fromkeys(blocked, f"it needs `{name}` to pass")
    return Checkup(id=probe.id, passed=all(r.status == "passed" for r in results), checks=results)


async def _run_check(name: str, step: _Step, probe: Probe) -> Check:
    try:
        return Check(name=name, status="passed", finding=await step(probe))
    except checks.UnreadableError:
        return Check(name=name, status="skipped", finding="it needs `schema` to pass")
    except FlawError as flaw:
        finding, fix = printable(flaw.finding).rstrip("."), flaw.fix
    except SilenceError as silence:
        finding, fix = str(silence), "It has stopped answering. See the device's log."
    return Check(name=name, status="failed", finding=finding, fix=fix)
