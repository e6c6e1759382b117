"""Any number of emulated machines in one process, each with its own task and connection."""

import asyncio
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from banditfleet.runtime.children import Parent, allow_open_files
from banditfleet.runtime.faults import LinkFaults
from banditfleet.scenario.faults import Fault
from banditfleet.scenario.plans import Plan
from banditfleet_core.errors import BanditfleetError, InputError, RunError
from banditfleet_core.mqtt.endpoint import Endpoint, endpoint
from banditfleet_core.mqtt.impairment import Impairment
from banditfleet_core.mqtt.link import Link
from banditfleet_core.names import suggest
from banditfleet_core.protocol.messages import Decoder, End, Hello, Refusal, Request
from banditfleet_core.protocol.topics import machine_user
from banditfleet_machines.machine import Player
from banditfleet_machines.service import MachineService
from banditfleet_machines.telemetry import Telemetry

# A machine's decoder is cached. Building it on import lets the fork server do so for all machines.
Decoder.of(Hello, End, Refusal, Request)


@dataclass(frozen=True)
class MachineSpec:
    """Everything that one machine is told. Pickling or unpickling it runs no user's code."""

    id: str
    make_player: Callable[[], Player]
    endpoint: Endpoint
    impairment: Impairment | None
    telemetry: Telemetry | None


def machine_spec(plan: Plan, id: str, url: str, secret: str | None = None) -> MachineSpec:
    if id not in plan.machine_ids:
        raise InputError(f'The scenario has no machine "{id}"; {suggest(id, plan.machine_ids)}')
    if id in plan.programs:
        raise InputError(f'"{id}" is a program. Start its command yourself, or use `run`.')
    if id in plan.devices:
        raise InputError(
            f'"{id}" is a real device. Start it on the device, with banditfleet.serve.'
        )
    broker = endpoint(url, machine_user(id), secret)
    return MachineSpec(id, plan.player(id), broker, plan.link(id), plan.telemetry)


def machine_services(
    specs: Iterable[MachineSpec], fleet: str, *, timeout_s: float, retry_refusals: bool
) -> dict[str, MachineService]:
    return {
        spec.id: MachineService(
            spec.id,
            spec.make_player(),
            spec.endpoint,
            fleet,
            timeout_s=timeout_s,
            retry_refusals=retry_refusals,
            impairment=spec.impairment,
            telemetry=spec.telemetry,
        )
        for spec in specs
    }


class _OwnRoute:
    """An emulated machine's `Route`. It has no relay, so it just does not try to connect."""

    def __init__(self, link: Link) -> None:
        self.cut = self.stall = link.cut
        self.heal = link.heal

    def blackhole(self) -> None:
        self.cut(silently=True)

    def refuse(self, code: int | None = None) -> None:
        self.cut()


async def machines_job(
    specs: Sequence[MachineSpec], fleet: str, parent: Parent, *, retry_refusals: bool
) -> None:
    """Receives each `Fault` on a machine's link, and sends it back once it has taken effect."""
    # The machines never give up on the agent, since the supervisor decides when a run is over.
    hosted = machine_services(specs, fleet, timeout_s=math.inf, retry_refusals=retry_refusals)
    faults = {id: LinkFaults(each.wire, _OwnRoute(each.link)) for id, each in hosted.items()}
    shaped = {id for id, machine in hosted.items() if machine.wire.shapes_bytes}
    allow_open_files(len(hosted) + 2 * len(shaped))  # each of those has a socket pair too

    def apply(fault: Fault) -> None:
        for id in hosted if fault.on_service else [fault.target]:
            faults[id].apply(fault)
            if (machine := hosted[id]).wire.shapes_bytes:
                shaped.add(id)
                allow_open_files(len(hosted) + 2 * len(shaped))
                machine.link.run_over(machine.wire)
        parent.channel.send(fault)

    parent.on_command = apply
    await serve_all(list(hosted.values()))


async def serve_all(machines: Sequence[MachineService]) -> None:
    """Run the machines until the run ends, or until one of them fails."""
    tasks = [asyncio.create_task(_serve(machine)) for machine in machines]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _serve(machine: MachineService) -> None:
    try:
        await machine.run()
    except BanditfleetError as error:
        raise RunError(f"{machine.id}: {error}") from error
