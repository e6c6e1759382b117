"""What a test may do to a fleet, and what to tell it when it asks for something else."""

import math
from typing import Any

from pydantic import ValidationError

from banditfleet.launcher.launch import Launch
from banditfleet.scenario import Fault, FleetPlan
from banditfleet.scenario.faults import SERVICES, UNDO
from banditfleet.scenario.mistakes import explain
from banditfleet.scenario.names import suggest
from banditfleet_core.errors import InputError
from banditfleet_machines.noise import Noise

__tracebackhide__ = True


def check_machine(plan: FleetPlan, id: str, *, emulated: bool = True) -> None:
    if id not in plan.machines:
        raise InputError(f'There is no machine "{id}"; {suggest(str(id), plan.machine_ids)}')
    if emulated and id in plan.agent.devices:
        raise InputError(f'"{id}" is a real device. Only an emulated machine takes faults.')


def check_noise(plan: FleetPlan, keys: dict[str, Any]) -> Noise:
    try:
        noise = Noise.model_validate(keys)
        noise.check(len(plan.agent.arms))
    except ValidationError as error:
        raise InputError(f"noise: {explain(error, Noise, keys)}") from None
    except ValueError as error:
        raise InputError(f"noise: {error}") from None
    return noise


def check_fault(launch: Launch, plan: FleetPlan, fault: Fault, *, mid_batch: bool) -> None:
    if is_service(plan, fault.target):
        _check_service(launch, fault)
        return
    id, verb = fault.target, fault.do
    check_machine(plan, id)
    if fault.for_s is not None or mid_batch:
        raise InputError(
            "for_s and mid_batch are for the broker and the agent. "
            f'Advance some rounds, and then {UNDO[verb]} "{id}".'
        )
    if any(f.target == id and f.at > fault.at and f.do != "set-noise" for f in plan.faults):
        raise InputError(
            f'The scenario still has faults for "{id}". Advance past them, or take them out of it.'
        )
    if (outage := launch.down.get(id)) and verb != UNDO[outage]:
        raise InputError(f'"{id}" is still down from a {outage}; {UNDO[outage]} it first.')
    if not outage and verb not in UNDO:
        raise InputError(f'"{id}" is up, so there is nothing to {verb}.')


def is_service(plan: FleetPlan, target: str) -> bool:
    return target in SERVICES and target not in plan.machines


def _check_service(launch: Launch, fault: Fault) -> None:
    if fault.do not in ("kill", "freeze"):
        raise InputError(f"The {fault.target} takes kill or freeze, and is back after for_s.")
    if fault.for_s is None or not 0 <= fault.for_s < math.inf:
        raise InputError(
            f"No round is played while the {fault.target} is down, so say how many seconds that "
            f'lasts: {fault.do}("{fault.target}", for_s=0.5).'
        )
    if fault.target == "broker" and not launch.crew.broker:
        raise InputError(
            'A test harms only a broker that it started. Use broker="embedded" or "mosquitto".'
        )
