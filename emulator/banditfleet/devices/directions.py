"""What `run` and `agent` say about connecting the devices that they wait for."""

import json
import shlex
import socket
from ipaddress import ip_address

from banditfleet.scenario import FleetPlan, Plan
from banditfleet.scenario.names import listing
from banditfleet_core.topics import DEFAULT_FLEET, machine_user

_SPELLED_OUT = 8


def directions(plan: Plan, url: str, listening_on: str | None = None) -> list[str]:
    """`listening_on` is the address of the broker at `url`, if the run itself started that."""
    if not isinstance(plan, FleetPlan) or not plan.agent.devices:
        return []
    address = ip_address(listening_on) if listening_on else None
    if address and address.is_unspecified:
        url = f"mqtt://{socket.gethostname()}:{url.rpartition(':')[2]}"
    ids = [id for id in plan.machine_ids if id in plan.agent.devices]
    lines = [
        f"Waiting up to {plan.timing.start_timeout_s:g} s for {listing(ids, _SPELLED_OUT)}. "
        "On each device, set BANDITFLEET_PASSWORD and call:"
    ]
    for id in ids[:_SPELLED_OUT]:
        word = f"-- {shlex.quote(id)}" if id.startswith("-") else shlex.quote(id)
        lines += [
            f"  {_call(id, url, plan.fleet or DEFAULT_FLEET)}",
            f"    It logs in as {machine_user(id)}. For its password: banditfleet password {word}",
        ]
    if address is None:
        lines.append("If the broker has logins of its own, use one, and set BANDITFLEET_USERNAME.")
    elif address.is_loopback:
        lines.append("Only this computer can reach the broker. For others: --listen 0.0.0.0:1883")
    return lines


def _call(id: str, url: str, fleet: str) -> str:
    arguments = {"id": id, "broker": url} | ({} if fleet == DEFAULT_FLEET else {"fleet": fleet})
    text = ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items())
    return f"banditfleet.serve(read, {text})"
