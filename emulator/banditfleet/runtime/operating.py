"""What the operator can do to a running fleet: change a machine's noise, and readmit one."""

import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from banditfleet_core.errors import InputError, RunError
from banditfleet_core.mqtt.endpoint import Endpoint
from banditfleet_core.mqtt.link import Link, connected
from banditfleet_core.names import listing
from banditfleet_core.protocol.messages import (
    Announcement,
    Confirmation,
    Decoder,
    Injection,
    MessageError,
    Readmission,
)
from banditfleet_core.protocol.topics import agent_topic, fleet_of, fleet_topic, machine_topic
from banditfleet_core.service_log import printable
from banditfleet_machines.noise import Noise

TIMEOUT_S = 5.0
_LISTEN_FOR_AGENTS_S = 1.2  # every agent announces itself at least once a second
_RESEND_S = 0.25
_PULL_S = 3.0
_decode: Decoder[Announcement | Confirmation] = Decoder.of(Announcement, Confirmation)


class Injected(NamedTuple):
    fleet: str
    warning: str | None  # what it means for the guarantee


async def inject(
    endpoint: Endpoint, fleet: str | None, machine: str, noise: Noise, *, follow: bool = False
) -> Injected:
    """Returns once the machine confirms. A fleet of None means the only one running.

    With `follow`, it also waits for the agent to say whether the guarantee still holds.
    """
    if noise.is_custom:
        raise InputError(
            "Only built-in noise models can be injected, since no message may make a machine "
            "run code. Name the class or the file in the scenario instead."
        )
    topics = [agent_topic(fleet), machine_topic(fleet, machine, "injected")]
    async with connected(endpoint, topics, TIMEOUT_S) as link:
        fleet, before = await _find_run(link, fleet)
        settings = noise.model_dump(mode="json", exclude_defaults=True)
        injection = Injection(token=secrets.token_hex(8), run=before.run, noise=settings)
        confirmation = await _deliver(link, machine_topic(fleet, machine, "inject"), injection)
        if confirmation is None:
            raise RunError(
                f'"{machine}" in the fleet "{fleet}" did not confirm within {TIMEOUT_S:g} s. '
                "Check the id, and that it is an emulated machine that is running."
            )
        if confirmation.error:
            raise RunError(f'"{machine}" refused the noise: {printable(confirmation.error)}')
        return Injected(fleet, await _follow(link, before) if follow else None)


async def readmit(endpoint: Endpoint, fleet: str | None, machine: str) -> str:
    """Returns the fleet's name, once the agent has the request on record."""
    topics = [agent_topic(fleet), fleet_topic(fleet, "readmitted")]
    async with connected(endpoint, topics, TIMEOUT_S) as link:
        fleet, announcement = await _find_run(link, fleet)
        request = Readmission(token=secrets.token_hex(8), run=announcement.run, machine=machine)
        topic = fleet_topic(fleet, "readmit")
        if (confirmation := await _deliver(link, topic, request)) is None:
            raise RunError(
                f'The agent of the fleet "{fleet}" did not confirm within {TIMEOUT_S:g} s. Check '
                f"that the broker lets this login write {topic}, and the agent read it."
            )
        if confirmation.error:
            raise InputError(f'Cannot readmit "{machine}": {printable(confirmation.error)}')
        return fleet


def several_fleets(names: Iterable[str]) -> InputError:
    listed = printable(listing(sorted(names)))
    return InputError(f"The broker has several fleets: {listed}. Choose one with --fleet.")


async def _find_run(link: Link, fleet: str | None) -> tuple[str, Announcement]:
    runs: dict[str, Announcement] = {}
    began = time.monotonic()
    enough_s = 0 if fleet else _LISTEN_FOR_AGENTS_S
    while (left_s := began + (enough_s if runs else TIMEOUT_S) - time.monotonic()) > 0:
        for topic, message in await _receive(link, left_s):
            if isinstance(message, Announcement) and not message.ended:
                runs[fleet_of(topic)] = message
    if not runs:
        which = f'the fleet "{fleet}"' if fleet else "a fleet"
        raise RunError(
            f"No agent is running {which} at {link.endpoint.url}. Start the run first, and log "
            "in as the operator."
        )
    if len(runs) > 1:
        raise several_fleets(runs)
    return runs.popitem()


async def _deliver(link: Link, topic: str, request: Injection | Readmission) -> Confirmation | None:
    give_up_at, send_at = time.monotonic() + TIMEOUT_S, 0.0
    while (now := time.monotonic()) < give_up_at:
        if now >= send_at:
            link.post(topic, request.encode())
            send_at = now + _RESEND_S
        for _, message in await _receive(link, send_at - now):
            if isinstance(message, Confirmation) and message.token == request.token:
                return message
    return None


async def _follow(link: Link, before: Announcement) -> str | None:
    """The agent learns of an injection with the machine's next pull, and announces it at once."""
    if before.injections is None:
        return None
    give_up_at = time.monotonic() + _PULL_S
    while (left_s := give_up_at - time.monotonic()) > 0:
        for _, message in await _receive(link, left_s):
            if not isinstance(message, Announcement) or message.run != before.run:
                continue
            if (message.injections or 0) > before.injections:
                return message.premise and printable(message.premise)
    return "It has not pulled yet. Once it does, the run will say if this breaks the guarantee."


async def _receive(link: Link, timeout_s: float) -> list[tuple[str, Announcement | Confirmation]]:
    messages = []
    for topic, payload in await link.receive(timeout_s):
        with suppress(MessageError):
            messages.append((topic, _decode(payload)))
    return messages
