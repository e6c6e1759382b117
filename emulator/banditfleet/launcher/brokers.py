"""Which broker a run uses: one that it starts, or the user's."""

import logging
import secrets
from urllib.parse import urlsplit

from banditfleet.endpoints import account_secret, endpoint
from banditfleet.hosting.machines import emulated_ids
from banditfleet.scenario import FleetPlan, Plan
from banditfleet_broker.credentials import new_secret
from banditfleet_broker.serving import BrokerSettings, listening_address
from banditfleet_core.errors import InputError
from banditfleet_core.link import Link
from banditfleet_core.topics import AGENT_USER, DEFAULT_FLEET, agent_topic

_KNOCK_S = 3.0


def own_broker(plan: Plan, broker: str, listen: str | None) -> BrokerSettings | None:
    """The settings of the broker to start, or None if `broker` is the URL of the user's own."""
    if broker in ("embedded", "mosquitto"):
        host, port = _split(listen) if listen else ("127.0.0.1", 0)
        # A device keeps its password from run to run. Emulated machines need none that lasts.
        secret = account_secret()[0] if _has_devices(plan) else new_secret()
        return BrokerSettings(
            kind="embedded" if broker == "embedded" else "mosquitto",
            host=host,
            port=port,
            secret=secret,
            machines=plan.machine_ids,
        )
    if "://" not in broker:
        raise InputError(
            f'There is no broker "{broker}". Write embedded, mosquitto or mqtt://HOST:PORT.'
        )
    endpoint(broker, AGENT_USER)
    if listen:
        raise InputError("--listen is for a broker that the run starts. Drop it, or drop the URL.")
    if isinstance(plan, FleetPlan) and any(fault.target == "broker" for fault in plan.faults):
        raise InputError(
            "The scenario has a fault on the broker, and a run harms only a broker that it "
            "started. Use --broker embedded or --broker mosquitto."
        )
    return None


def local_url(settings: BrokerSettings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return f"mqtt://[{host}]:{settings.port}" if ":" in host else f"mqtt://{host}:{settings.port}"


def fleet_name(plan: Plan, *, shared_broker: bool) -> str:
    """On a shared broker, a fleet that no outsider must find gets a name of its own."""
    if shared_broker and not _has_devices(plan):
        return plan.fleet or f"run-{secrets.token_hex(4)}"
    return plan.fleet or DEFAULT_FLEET


async def knock(url: str, fleet: str) -> None:
    """Raise `RunError` within seconds if the agent could not use this broker."""
    quiet = logging.Logger("knock", logging.ERROR)
    agent = endpoint(url, AGENT_USER)
    async with Link(agent, [agent_topic(fleet)], log=quiet, patience_s=_KNOCK_S) as link:
        while not link.up:
            await link.receive(_KNOCK_S)


def _has_devices(plan: Plan) -> bool:
    return len(emulated_ids(plan)) < len(plan.machine_ids)


def _split(listen: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//:{listen}" if listen.isdigit() else f"//{listen}")
        if parts.port is not None:
            return listening_address(parts.hostname or "127.0.0.1"), parts.port
    except ValueError:
        pass
    raise InputError(f'--listen "{listen}": write PORT or ADDRESS:PORT, such as 0.0.0.0:1883.')
