"""What an operator can do with a running fleet: `status`, `inject` and `readmit`.

These are MQTT clients. The agent's side of `status` and `readmit` is in `status_service.py`.
"""

import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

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
from banditfleet_core.protocol.status import STALE_AFTER_S, STATUS_EVERY_S, Status
from banditfleet_core.protocol.topics import (
    DEFAULT_FLEET,
    agent_topic,
    fleet_of,
    fleet_topic,
    machine_topic,
)
from banditfleet_core.service_log import printable
from banditfleet_machines.noise import Noise

T = TypeVar("T")

_TIMEOUT_S = 5.0
_LISTEN_FOR_AGENTS_S = 1.2  # every agent announces itself at least once a second
_LISTEN_FOR_STATUSES_S = 0.5  # for those that it has just asked for
_LATE_STATUS_S = 2.0  # how much later than `STATUS_EVERY_S` the next one may come
_RESEND_S = 0.25
_NEXT_PULL_S = 3.0  # how long `inject` waits for the machine's next pull
_decode: Decoder[Announcement | Confirmation] = Decoder.of(Announcement, Confirmation)
_decode_status: Decoder[Status] = Decoder.of(Status)
_decode_from_agent: Decoder[Status | Announcement] = Decoder.of(Status, Announcement)


class InjectionResult(NamedTuple):
    fleet: str
    warning: str | None  # why the guarantee no longer holds, or that this is not known yet


async def read_status(endpoint: Endpoint, fleet: str | None) -> Status:
    """With a fleet of None, that of the only fleet that is running, or else of the only one."""
    async with connected(endpoint, [fleet_topic(fleet, "status")], _TIMEOUT_S) as link:
        status = await (_status_of(link, fleet) if fleet else _only_status(link))
        age_s = (datetime.now(UTC) - status.time).total_seconds() if status.time else 0
        if status.agent != "running" or age_s < STALE_AFTER_S:
            return status
        # The status is old. Either the two clocks differ, and a new status will come soon, or the
        # agent died while the broker was down, so that its will was never published.
        give_up_at = time.monotonic() + 2 * STATUS_EVERY_S
        while (left_s := give_up_at - time.monotonic()) > 0:
            if newer := (await _receive_statuses(link, left_s)).get(status.fleet):
                return newer
        return status.model_copy(update={"agent": "gone"})


async def inject(
    endpoint: Endpoint, fleet: str | None, machine: str, noise: Noise, *, follow: bool = False
) -> InjectionResult:
    """Change a machine's noise, and wait until it confirms. A fleet of None is the only one.

    With `follow`, it also waits for the agent to say whether the guarantee still holds.
    """
    if noise.is_custom:
        raise InputError(
            "Only built-in noise models can be injected, since no message may make a machine "
            "run code. Name the class or the file in the scenario instead."
        )
    topics = [agent_topic(fleet), machine_topic(fleet, machine, "injected")]
    async with connected(endpoint, topics, _TIMEOUT_S) as link:
        fleet, before = await _find_run(link, fleet)
        settings = noise.model_dump(mode="json", exclude_defaults=True)
        injection = Injection(token=secrets.token_hex(8), run=before.run, noise=settings)
        confirmation = await _deliver(link, machine_topic(fleet, machine, "inject"), injection)
        if confirmation is None:
            raise RunError(
                f'"{machine}" in the fleet "{fleet}" did not confirm within {_TIMEOUT_S:g} s. '
                "Check the id, and that it is an emulated machine that is running."
            )
        if confirmation.error:
            raise RunError(f'"{machine}" refused the noise: {printable(confirmation.error)}')
        return InjectionResult(fleet, await _wait_for_premise(link, before) if follow else None)


async def readmit(endpoint: Endpoint, fleet: str | None, machine: str) -> str:
    """Put a machine back. Returns the fleet's name, once the agent has recorded the request."""
    topics = [agent_topic(fleet), fleet_topic(fleet, "readmitted")]
    async with connected(endpoint, topics, _TIMEOUT_S) as link:
        fleet, announcement = await _find_run(link, fleet)
        request = Readmission(token=secrets.token_hex(8), run=announcement.run, machine=machine)
        topic = fleet_topic(fleet, "readmit")
        if (confirmation := await _deliver(link, topic, request)) is None:
            raise RunError(
                f'The agent of the fleet "{fleet}" did not confirm within {_TIMEOUT_S:g} s. Check '
                f"that the broker lets this login write {topic}, and the agent read it."
            )
        if confirmation.error:
            raise InputError(f'Cannot readmit "{machine}": {printable(confirmation.error)}')
        return fleet


def _several_fleets(names: Iterable[str]) -> InputError:
    listed = printable(listing(sorted(names)))
    return InputError(f"The broker has several fleets: {listed}. Choose one with --fleet.")


async def _status_of(link: Link, fleet: str) -> Status:
    give_up_at = time.monotonic() + _TIMEOUT_S
    while (left_s := give_up_at - time.monotonic()) > 0:
        if status := (await _receive_statuses(link, left_s)).get(fleet):
            return status
    raise _no_status(link, fleet)


async def _only_status(link: Link) -> Status:
    """That of the only fleet that is running, or else of the only one.

    AWS IoT sends a retained message only to a subscription that names its topic. So this also asks
    by name for each fleet whose agent it hears. A login may lack the right to hear them. If nothing
    comes, it therefore asks for the default fleet, and waits for any agent's next status.
    """
    found: dict[str, Status] = {}
    asked: set[str] = set()

    def ask_for(fleet: str) -> None:
        if fleet not in asked:
            asked.add(fleet)
            link.subscribe(fleet_topic(fleet, "status"))

    async def listen(for_s: float, *, until_one_runs: bool = False) -> None:
        give_up_at = time.monotonic() + for_s
        while (left_s := give_up_at - time.monotonic()) > 0:
            for topic, message in await _receive(link, _decode_from_agent, left_s):
                if isinstance(message, Announcement):
                    ask_for(fleet_of(topic))
                else:
                    found[message.fleet] = message
            if until_one_runs and _running(found):
                return

    link.subscribe(agent_topic(None))
    await listen(_LISTEN_FOR_AGENTS_S)
    if not found:
        while not link.up:  # some brokers hang up at a subscription that they deny
            await listen(_RESEND_S)
        ask_for(DEFAULT_FLEET)
        await listen(STATUS_EVERY_S + _LATE_STATUS_S, until_one_runs=True)
    if asked - found.keys():
        await listen(_LISTEN_FOR_STATUSES_S)
    if not found:
        raise _no_status(link, None)
    if len(candidates := _running(found) or found) > 1:
        raise _several_fleets(candidates)
    return candidates.popitem()[1]


def _running(statuses: dict[str, Status]) -> dict[str, Status]:
    return {name: status for name, status in statuses.items() if status.agent == "running"}


def _no_status(link: Link, fleet: str | None) -> RunError:
    which = f'the fleet "{fleet}"' if fleet else "any fleet"
    by_name = "" if fleet else " Some brokers give a stopped run's status only with --fleet."
    return RunError(
        f"The broker at {link.endpoint.url} has no status of {which}. Start the run, and check "
        f"that the agent may write {fleet_topic(fleet, 'status')} and this login read it.{by_name}"
    )


async def _find_run(link: Link, fleet: str | None) -> tuple[str, Announcement]:
    """The name of the running fleet, and its agent's latest announcement."""
    runs: dict[str, Announcement] = {}
    began = time.monotonic()
    enough_s = 0 if fleet else _LISTEN_FOR_AGENTS_S
    while (left_s := began + (enough_s if runs else _TIMEOUT_S) - time.monotonic()) > 0:
        for topic, message in await _receive(link, _decode, left_s):
            if isinstance(message, Announcement) and not message.ended:
                runs[fleet_of(topic)] = message
    if not runs:
        which = f'the fleet "{fleet}"' if fleet else "a fleet"
        raise RunError(
            f"No agent is running {which} at {link.endpoint.url}. Start the run first, and log "
            "in as the operator."
        )
    if len(runs) > 1:
        raise _several_fleets(runs)
    return runs.popitem()


async def _deliver(link: Link, topic: str, request: Injection | Readmission) -> Confirmation | None:
    """Repeat the request until it is confirmed. Returns None if the time runs out first."""
    give_up_at, send_at = time.monotonic() + _TIMEOUT_S, 0.0
    while (now := time.monotonic()) < give_up_at:
        if now >= send_at:
            link.post(topic, request.encode())
            send_at = now + _RESEND_S
        for _, message in await _receive(link, _decode, send_at - now):
            if isinstance(message, Confirmation) and message.token == request.token:
                return message
    return None


async def _wait_for_premise(link: Link, before: Announcement) -> str | None:
    """The warning for `InjectionResult`.

    The agent learns of an injection from the machine's next pull, and then announces whether the
    guarantee's premise still holds.
    """
    if before.injections is None:
        return None
    give_up_at = time.monotonic() + _NEXT_PULL_S
    while (left_s := give_up_at - time.monotonic()) > 0:
        for _, message in await _receive(link, _decode, left_s):
            if not isinstance(message, Announcement) or message.run != before.run:
                continue
            if (message.injections or 0) > before.injections:
                return message.premise and printable(message.premise)
    return "It has not pulled yet. Once it does, the run will say if this breaks the guarantee."


async def _receive_statuses(link: Link, timeout_s: float) -> dict[str, Status]:
    """The statuses that arrive, by fleet."""
    return {status.fleet: status for _, status in await _receive(link, _decode_status, timeout_s)}


async def _receive(
    link: Link, decode: Callable[[bytes], T], timeout_s: float
) -> list[tuple[str, T]]:
    """The valid messages that arrive, each with its topic."""
    messages = []
    for topic, payload in await link.receive(timeout_s):
        with suppress(MessageError):
            messages.append((topic, decode(payload)))
    return messages
