"""Read a fleet's status from its broker, as the viewer."""

import time
from contextlib import suppress
from datetime import UTC, datetime

from banditfleet.runtime.operating import TIMEOUT_S, several_fleets
from banditfleet_core.errors import RunError
from banditfleet_core.mqtt.endpoint import Endpoint
from banditfleet_core.mqtt.link import Link, connected
from banditfleet_core.protocol.messages import Decoder, MessageError
from banditfleet_core.protocol.status import STALE_AFTER_S, STATUS_EVERY_S, Status
from banditfleet_core.protocol.topics import fleet_topic

_LISTEN_FOR_OTHERS_S = 0.5
_decode: Decoder[Status] = Decoder.of(Status)


async def read_status(endpoint: Endpoint, fleet: str | None) -> Status:
    """A fleet of None means the only one that is running, or else the only one."""
    async with connected(endpoint, [fleet_topic(fleet, "status")], TIMEOUT_S) as link:
        status = await _find(link, fleet)
        age_s = (datetime.now(UTC) - status.time).total_seconds() if status.time else 0
        if status.agent != "running" or age_s < STALE_AFTER_S:
            return status
        # The agent died while the broker was down, so no will was sent. Or the clocks differ.
        give_up_at = time.monotonic() + 2 * STATUS_EVERY_S
        while (left_s := give_up_at - time.monotonic()) > 0:
            if newer := (await _receive(link, left_s)).get(status.fleet):
                return newer
        return status.model_copy(update={"agent": "gone"})


async def _find(link: Link, fleet: str | None) -> Status:
    found: dict[str, Status] = {}
    give_up_at = time.monotonic() + TIMEOUT_S
    while (left_s := give_up_at - time.monotonic()) > 0:
        found |= await _receive(link, left_s)
        if found:
            give_up_at = min(give_up_at, time.monotonic() + (0 if fleet else _LISTEN_FOR_OTHERS_S))
    if not found:
        which = f'the fleet "{fleet}"' if fleet else "any fleet"
        raise RunError(
            f"The broker at {link.endpoint.url} has no status of {which}. Start the run, and check "
            f"that the agent may write {fleet_topic(fleet, 'status')} and this login read it."
        )
    running = {name: status for name, status in found.items() if status.agent == "running"}
    if len(found := running or found) > 1:
        raise several_fleets(found)
    return found.popitem()[1]


async def _receive(link: Link, timeout_s: float) -> dict[str, Status]:
    found = {}
    for _, payload in await link.receive(timeout_s):
        with suppress(MessageError):
            status = _decode(payload)
            found[status.fleet] = status
    return found
