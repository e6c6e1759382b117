"""Which broker a run uses, its process, and how devices reach it."""

import json
import secrets
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from banditfleet.runtime.children import Parent
from banditfleet.runtime.clients import grants
from banditfleet.scenario.plans import Plan
from banditfleet_broker.listeners import BrokerSettings, device_url, parse_listen, secured
from banditfleet_broker.serving import serve
from banditfleet_core.errors import InputError
from banditfleet_core.mqtt import credentials
from banditfleet_core.mqtt.credentials import StoredSecret, new_secret, password
from banditfleet_core.mqtt.endpoint import (
    DeviceFile,
    account_secret,
    device_file_name,
    endpoint,
    host_and_port,
    is_loopback,
    refuse_one_client_id,
    split_url,
)
from banditfleet_core.mqtt.link import connected
from banditfleet_core.names import checked_name, listing
from banditfleet_core.protocol.topics import AGENT_USER, DEFAULT_FLEET, agent_topic, machine_user

COMPOSE_ENROLL = ("docker", "compose", "run", "--rm", "enroll")

_REACH_TIMEOUT_S = 3.0
_MOST_LISTED = 8


def own_broker(
    plan: Plan, broker: str, listen: str | None, *, no_tls: bool = False, on_cluster: bool = False
) -> BrokerSettings | None:
    """The settings of the broker to start, or None if `broker` is the URL of the user's own."""
    if broker in ("embedded", "mosquitto"):
        host, port = parse_listen(listen) if listen else ("127.0.0.1", 0)
        # A real device keeps its password from run to run, and so does a reader of telemetry that
        # is given the port. Without either, each run has a new secret.
        secret = account_secret()[0] if plan.hardware or (plan.telemetry and port) else new_secret()
        settings = BrokerSettings(
            kind="embedded" if broker == "embedded" else "mosquitto",
            host=host,
            port=port,
            secret=secret,
            machines=plan.machine_ids,
            grants=grants(plan),
        )
        return settings if no_tls else secured(settings)
    if "://" not in broker:
        raise InputError(
            f'There is no broker "{broker}". Write embedded, mosquitto or mqtt://HOST:PORT.'
        )
    if no_tls and not on_cluster:
        raise InputError(
            "--no-tls is for a broker that the run starts. For your own, set BANDITFLEET_NO_TLS=1."
        )
    endpoint(broker, AGENT_USER)
    if plan.emulated_ids or plan.programs:
        refuse_one_client_id()
    if listen:
        raise InputError("--listen is for a broker that the run starts. Drop it, or drop the URL.")
    if any(fault.stops_broker for fault in plan.faults):
        raise InputError(
            "The scenario has a fault on the broker, and a run can stop only a broker that it "
            "started. Use --broker embedded or --broker mosquitto."
        )
    return None


@dataclass(frozen=True)
class Listening:
    """From the broker's process, once it accepts logins."""

    port: int


async def broker_job(settings: BrokerSettings, parent: Parent) -> None:
    await serve(settings, lambda port: parent.channel.send(Listening(port)))


def local_url(settings: BrokerSettings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return f"mqtt://{host_and_port(host, settings.port)}"


def fleet_name(plan: Plan, *, shared_broker: bool) -> str:
    """On a shared broker the default name is random, unless real devices need to know it."""
    if shared_broker and not plan.hardware:
        return plan.fleet or f"run-{secrets.token_hex(4)}"
    return plan.fleet or DEFAULT_FLEET


async def check_reachable(url: str, fleet: str) -> None:
    """Raise `RunError` within seconds if the agent could not use this broker."""
    async with connected(endpoint(url, AGENT_USER), [agent_topic(fleet)], _REACH_TIMEOUT_S):
        pass


def device_file(id: str, fleet: str, url: str, secret: str) -> DeviceFile:
    """A device's file, to which the caller adds the authority's certificate."""
    id, fleet, address = checked_name("ID", id), checked_name("--fleet", fleet), split_url(url)
    if address.websocket_path or address.host in ("0.0.0.0", "::"):
        raise InputError(
            f"--broker {url}: write mqtts://HOST:PORT, with the name or address by which the "
            "device reaches this computer."
        )
    return DeviceFile(
        id=id,
        fleet=fleet,
        host=address.host,
        port=address.port,
        password=password(secret, machine_user(id)),
        no_tls=address.scheme == "mqtt",
    )


def write_device_file(device: DeviceFile, path: Path, secret: StoredSecret, *, renew: bool) -> None:
    device.write(path)  # first, so that a path that cannot be written locks nobody out
    if renew:
        renewed = password(credentials.renew(secret, device.id), machine_user(device.id))
        device.model_copy(update={"password": renewed}).write(path)


def directions(
    plan: Plan, url: str, own: BrokerSettings | None = None, started: Collection[str] = ()
) -> list[str]:
    """Lines that tell the user how to connect devices and readers, except those it has `started`.

    `own` has the settings of the broker at `url`, if the run started that broker.
    """
    return [*_for_devices(plan, url, own, started), *_for_readers(plan, url, own, started)]


def _for_devices(
    plan: Plan, url: str, own: BrokerSettings | None, started: Iterable[str]
) -> list[str]:
    fleet = {} if plan.fleet in (None, DEFAULT_FLEET) else {"fleet": plan.fleet}
    if own and (own.tls or not is_loopback(own.host)):
        url = device_url(replace(own, port=split_url(url).port))
        options = [f"--{key}={value}" for key, value in {"broker": url, **fleet}.items()]
        return enrolling(plan, url, ["banditfleet", "enroll", *options], started)
    if not (ids := _devices(plan, started)):
        return []
    lines = [f"{_waiting(plan, ids)}. On each device, set BANDITFLEET_PASSWORD and call:"]
    for id in ids[:_MOST_LISTED]:
        command = _with_id(["banditfleet", "password"], id)
        lines += [
            f"  {_call(plan, id=id, broker=url, **fleet)}",
            f"    It logs in as {machine_user(id)}. For its password: {command}",
        ]
    if own:
        lines.append("Only this computer can reach the broker. For others: --listen 0.0.0.0:8883")
    else:
        lines += [
            "If the broker has logins of its own, use one, and set BANDITFLEET_USERNAME.",
            "If it is `banditfleet broker --host`, use a device file: banditfleet enroll ID",
        ]
    return lines


def _for_readers(
    plan: Plan, url: str, own: BrokerSettings | None, started: Iterable[str]
) -> list[str]:
    lines = []
    if plan.telemetry:
        lines.append(f"The machines publish to {plan.telemetry.filter}.")
        if own:
            command = shlex.join(["banditfleet", "password", "--user=viewer", f"--broker={url}"])
            lines[0] += f" To read along, log in as viewer. For its password: {command}"
    if others := sorted(set(plan.clients).difference(started)):
        command = shlex.join(["banditfleet", "password", f"--client={others[0]}"])
        lines.append(
            f"Only `run` starts clients, so start {listing(others)} yourself. Password: {command}"
        )
    return lines


def enrolling(
    plan: Plan, url: str, command: Sequence[str], started: Iterable[str] = ()
) -> list[str]:
    """`directions` for devices on other computers. `command`, given an id, writes a device file."""
    if not (ids := _devices(plan, started)):
        return []
    call = _call(plan, device_file=device_file_name(ids[0]))
    return [
        f"{_waiting(plan, ids)} at {url}. For a new device, write its file here:",
        *(f"  {_with_id(command, id)}" for id in ids[:_MOST_LISTED]),
        f"Copy the file to the device, and there call: {call}",
    ]


def _devices(plan: Plan, started: Iterable[str]) -> list[str]:
    awaited = plan.devices.difference(started)
    return [id for id in plan.machine_ids if id in awaited]


def _waiting(plan: Plan, ids: list[str]) -> str:
    return f"Waiting up to {plan.timing.start_timeout_s:g} s for {listing(ids, _MOST_LISTED)}"


def _with_id(command: Sequence[str], id: str) -> str:
    # An id that starts with a dash would be read as an option. Compose's `enroll` puts --id first.
    is_option = id.startswith("-") and command != COMPOSE_ENROLL
    return shlex.join([*command, *(["--"] if is_option else []), id])


def _call(plan: Plan, **arguments: object) -> str:
    if limits := plan.resolved.get("reward_range"):
        arguments["reward_range"] = limits
    text = ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items())
    return f"banditfleet.serve(read, {text})"
