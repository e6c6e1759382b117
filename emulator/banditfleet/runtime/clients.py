"""Telemetry's readers: what each user may do at the broker, and what a client is told."""

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from banditfleet.runtime.readiness import ClientTerms
from banditfleet.scenario.plans import CLIENT_PLACEHOLDERS, Plan, Program
from banditfleet_broker.access import Access
from banditfleet_core.mqtt.endpoint import split_url
from banditfleet_core.protocol.topics import VIEWER_USER, client_user, machine_user
from banditfleet_machines.telemetry import filled

FOLDERS = "clients"  # in a run's folder


def readings_of(plan: Plan, id: str) -> str | None:
    """The telemetry's filter, if this client is to read it."""
    return plan.telemetry.filter if plan.telemetry and plan.programs[id].reads_telemetry else None


def grants(plan: Plan) -> Mapping[str, Access]:
    """A machine writes only its own topics, so that no reading comes under a false name."""
    found = {}
    if telemetry := plan.telemetry:
        arms = telemetry.arms if "{arm}" in telemetry.topic else telemetry.arms[:1]
        found[VIEWER_USER] = Access(reads=(telemetry.filter,))
        for id in plan.emulated_ids:
            own = tuple(telemetry.topic_of(id, arm) for arm in arms)
            found[machine_user(id)] = Access(writes=own)
    for id in plan.clients:
        topics, readings = plan.programs[id].topics, readings_of(plan, id)
        found[client_user(id)] = Access((readings, *topics) if readings else topics, writes=topics)
    return found


def client_terms(plan: Plan, id: str, *, own_broker: bool) -> ClientTerms | None:
    """None for a device."""
    if not (program := plan.programs[id]).is_client:
        return None
    return ClientTerms(id, readings_of(plan, id), program.topics if own_broker else None)


def not_ready(plan: Plan, id: str, *, again: bool = False) -> str:
    """The problem with a client that is not ready in time."""
    late = f"{' again' * again} within {plan.timing.start_timeout_s:g} s (start_timeout_s)."
    if not (readings := readings_of(plan, id)):
        return f"The client {id} has not connected{late}"
    fix = "It must do so after each connection."
    if not again:
        fix = "If it is not meant to, give it telemetry = false."
    return f"The client {id} has not subscribed to {readings}{late} {fix}"


def client_variables(plan: Plan, id: str, run_folder: Path | None = None) -> dict[str, str]:
    """What a client is told besides a device's variables. A container has no `run_folder`."""
    told = {"BANDITFLEET_TOPIC": plan.telemetry.filter} if plan.telemetry else {}
    if run_folder:
        name = f"{quote(id, safe='').replace('.', '%2E'):.240}"
        told["BANDITFLEET_FOLDER"] = str(run_folder.resolve() / FOLDERS / name)
    return told


def as_started(
    program: Program, environment: Mapping[str, str]
) -> tuple[tuple[str, ...], dict[str, str]]:
    """Its command and its environment. A client's placeholders get what our variables say."""
    if not program.is_client:
        return program.command, dict(environment)
    texts = {
        name: environment.get(f"BANDITFLEET_{name.upper()}", "") for name in CLIENT_PLACEHOLDERS
    }
    address = split_url(texts["broker"])
    texts |= {"host": address.host, "port": str(address.port)}
    own = {name: filled(text, **texts) for name, text in program.env.items()}
    return tuple(filled(each, **texts) for each in program.command), {**environment, **own}
