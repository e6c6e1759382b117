"""Any number of emulated machines in one process, each with its own task and connection."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from banditfleet.endpoints import endpoint
from banditfleet.scenario import FleetPlan, Plan
from banditfleet.scenario.names import suggest
from banditfleet_core.endpoint import Endpoint
from banditfleet_core.errors import BanditfleetError, InputError, RunError
from banditfleet_core.impairment import Impairment
from banditfleet_core.topics import machine_user
from banditfleet_machines.gaussian import GaussianPlayer
from banditfleet_machines.machine import Player
from banditfleet_machines.player import BanditPlayer
from banditfleet_machines.service import MachineService


@dataclass(frozen=True)
class MachineSpec:
    """All that one machine is told. It can be pickled, and runs no user's code until started."""

    id: str
    make_player: Callable[[], Player]
    endpoint: Endpoint
    impairment: Impairment | None


def emulated_ids(plan: Plan) -> list[str]:
    devices = plan.agent.devices if isinstance(plan, FleetPlan) else frozenset()
    return [id for id in plan.machine_ids if id not in devices]


def machine_spec(plan: Plan, id: str, url: str, secret: str | None = None) -> MachineSpec:
    if id not in plan.machine_ids:
        raise InputError(f'The scenario has no machine "{id}"; {suggest(id, plan.machine_ids)}')
    way_in = endpoint(url, machine_user(id), secret)
    if not isinstance(plan, FleetPlan):
        return MachineSpec(id, partial(GaussianPlayer, plan.arms), way_in, None)
    machine = plan.machines[id]
    if machine.bandit is None:
        raise InputError(
            f'"{id}" is a real device. Start it on the device, with banditfleet.serve.'
        )
    make_player = partial(BanditPlayer.emulated, machine.bandit)
    return MachineSpec(id, make_player, way_in, machine.link)


def services(
    specs: Iterable[MachineSpec], fleet: str, patience_s: float
) -> dict[str, MachineService]:
    return {
        spec.id: MachineService(
            spec.id,
            spec.make_player(),
            spec.endpoint,
            fleet,
            patience_s=patience_s,
            impairment=spec.impairment,
        )
        for spec in specs
    }


async def serve_all(machines: Sequence[MachineService]) -> None:
    """Until the run ends, or until one of them fails."""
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
