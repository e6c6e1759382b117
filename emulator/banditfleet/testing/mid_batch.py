"""A fault on the broker or the agent that strikes while requests are under way."""

import asyncio
import signal
from contextlib import closing

from banditfleet.launcher.launch import Launch
from banditfleet.record.database import Database
from banditfleet.record.folder import DATABASE_FILE
from banditfleet.scenario import Fault, FleetPlan
from banditfleet_agent.rules import make_rules

_POLL_S = 0.01


async def strike_mid_batch(launch: Launch, plan: FleetPlan, fault: Fault) -> None:
    """Play one batch, with the fault between its requests and their replies.

    The machines are held still until the batch is open, and the target from then on. So the moment
    is the same in every run.
    """
    crew, settings = launch.crew, plan.agent
    barriers = [scheduled.at for scheduled in plan.faults if scheduled.at > fault.at]
    last = min(fault.at + settings.batch, make_rules(settings).next_check(fault.at), *barriers)
    hosts = [host for id, host in crew.hosts.items() if id not in launch.down]
    target = crew.agent if fault.target == "agent" else crew.broker
    assert target
    await launch.advance(fault.at)  # every machine that was brought back has been heard
    for host in hosts:
        await crew.signal(host, signal.SIGSTOP)
    playing = asyncio.create_task(launch.advance(last))
    while not playing.done() and _last_opened(launch) <= fault.at:
        await asyncio.sleep(_POLL_S)
    playing.cancel()
    await asyncio.gather(playing, return_exceptions=True)
    await crew.signal(target, signal.SIGSTOP)
    for host in hosts:
        await crew.signal(host, signal.SIGCONT)
    await launch.apply(fault)
    await launch.advance(last)


def _last_opened(launch: Launch) -> int:
    with closing(Database(launch.folder / DATABASE_FILE, writable=False)) as database:
        return int((database.get("opening") or [0])[0])
