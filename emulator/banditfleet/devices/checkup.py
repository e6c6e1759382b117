"""`check-device`: every check on one device, in an order that keeps one flaw to one failure."""

import logging
from collections.abc import Awaitable, Callable
from typing import Literal

from pydantic import BaseModel

from banditfleet.devices import checks
from banditfleet.devices.probe import Probe, SilenceError
from banditfleet_agent.settings import Timing
from banditfleet_core.drops import printable
from banditfleet_core.endpoint import Endpoint
from banditfleet_core.link import Link
from banditfleet_core.topics import agent_topic, machine_topic

_PATIENCE_S = 3.0
_ROLL_CALL_S = 2.0  # an agent announces itself at least once a second

_Step = Callable[[Probe], Awaitable[str]]

_ESSENTIAL: tuple[_Step, ...] = (checks.appears, checks.session, checks.answers)
_FURTHER: tuple[_Step, ...] = (
    checks.reads,
    checks.policy,
    checks.repeats,
    checks.old_runs,
    checks.garbage,  # the last that talks to the device, which may not survive it
    checks.schema,
    checks.speed,
)


class Check(BaseModel):
    name: str
    status: Literal["passed", "failed", "skipped"]
    finding: str
    fix: str | None = None

    def __str__(self) -> str:
        word = "FAILED" if self.status == "failed" else self.status
        return f"{word:8}{self.name:9}{self.finding}. {self.fix or ''}".rstrip()


class Checkup(BaseModel):
    id: str
    passed: bool
    checks: list[Check]


async def check_device(
    endpoint: Endpoint, fleet: str, id: str, arms: int, timing: Timing
) -> Checkup:
    """Raises `RunError`, and sends nothing more, as soon as it hears an agent of this fleet."""
    topics = [agent_topic(fleet), machine_topic(fleet, id, "report")]
    quiet = logging.Logger("check-device", logging.ERROR)
    async with Link(endpoint, topics, log=quiet, patience_s=_PATIENCE_S) as link:
        while not link.up:
            await link.receive(_PATIENCE_S)
        probe = Probe(link, fleet, id, arms, timing)
        await probe.listen(_ROLL_CALL_S)
        results: list[Check] = []
        obstacle = None
        for step in _ESSENTIAL + _FURTHER:
            name = step.__name__.replace("_", "-")
            if obstacle:
                results.append(Check(name=name, status="skipped", finding=obstacle))
                continue
            results.append(await _judge(name, step, probe))
            if step in _ESSENTIAL and results[-1].status == "failed":
                obstacle = f"it needs `{name}` to pass"
    return Checkup(id=id, passed=all(r.status == "passed" for r in results), checks=results)


async def _judge(name: str, step: _Step, probe: Probe) -> Check:
    try:
        return Check(name=name, status="passed", finding=await step(probe))
    except checks.UnreadableError:
        return Check(name=name, status="skipped", finding="it needs `schema` to pass")
    except checks.FlawError as flaw:
        finding, fix = printable(flaw.finding).rstrip("."), flaw.fix
    except SilenceError as silence:
        finding, fix = str(silence), "It has stopped answering. See the device's log."
    return Check(name=name, status="failed", finding=finding, fix=fix)
