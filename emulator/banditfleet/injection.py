"""Change a running machine's noise, as the operator."""

import logging
import secrets
import time
from contextlib import suppress

from banditfleet_core.drops import printable
from banditfleet_core.endpoint import Endpoint
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.link import Link
from banditfleet_core.messages import Announcement, Confirmation, Decoder, Injection, MessageError
from banditfleet_core.topics import agent_topic, fleet_of, machine_topic
from banditfleet_machines.noise import Noise

_PATIENCE_S = 5.0
_ROLL_CALL_S = 1.2  # every agent announces itself at least once a second
_RESEND_S = 0.25
_decode: Decoder[Announcement | Confirmation] = Decoder.of(Announcement, Confirmation)


async def inject(endpoint: Endpoint, fleet: str | None, machine: str, noise: Noise) -> str:
    """Returns the fleet's name once the machine confirms. None means the only fleet running."""
    if noise.is_custom:
        raise InputError(
            "Only built-in noise models can be injected, since no message may make a machine "
            "run code. Name the class in the scenario instead."
        )
    topics = [agent_topic(fleet), machine_topic(fleet, machine, "injected")]
    quiet = logging.Logger("operator", logging.ERROR)
    async with Link(endpoint, topics, log=quiet, patience_s=_PATIENCE_S) as link:
        while not link.up:
            await link.receive(_PATIENCE_S)
        fleet, run = await _find_run(link, fleet)
        settings = noise.model_dump(mode="json", exclude_defaults=True)
        injection = Injection(token=secrets.token_hex(8), run=run, noise=settings)
        confirmation = await _deliver(link, machine_topic(fleet, machine, "inject"), injection)
    if confirmation is None:
        raise RunError(
            f'"{machine}" in the fleet "{fleet}" did not confirm within {_PATIENCE_S:g} s. '
            "Check the id, and that it is an emulated machine that is running."
        )
    if confirmation.error:
        raise RunError(f'"{machine}" refused the noise: {printable(confirmation.error)}')
    return fleet


async def _find_run(link: Link, fleet: str | None) -> tuple[str, str]:
    runs: dict[str, str] = {}
    began = time.monotonic()
    enough_s = 0 if fleet else _ROLL_CALL_S
    while (left_s := began + (enough_s if runs else _PATIENCE_S) - time.monotonic()) > 0:
        for topic, message in await _receive(link, left_s):
            if isinstance(message, Announcement) and not message.ended:
                runs[fleet_of(topic)] = message.run
    if not runs:
        which = f'the fleet "{fleet}"' if fleet else "a fleet"
        raise RunError(f"No agent is running {which} at {link.endpoint.url}. Start the run first.")
    if len(runs) > 1:
        names = printable(", ".join(sorted(runs)))
        raise InputError(f"Several fleets are running: {names}. Choose one with --fleet.")
    return runs.popitem()


async def _deliver(link: Link, topic: str, injection: Injection) -> Confirmation | None:
    give_up_at, send_at = time.monotonic() + _PATIENCE_S, 0.0
    while (now := time.monotonic()) < give_up_at:
        if now >= send_at:
            link.post(topic, injection.encode())
            send_at = now + _RESEND_S
        for _, message in await _receive(link, send_at - now):
            if isinstance(message, Confirmation) and message.token == injection.token:
                return message
    return None


async def _receive(link: Link, timeout_s: float) -> list[tuple[str, Announcement | Confirmation]]:
    messages = []
    for topic, payload in await link.receive(timeout_s):
        with suppress(MessageError):
            messages.append((topic, _decode(payload)))
    return messages
