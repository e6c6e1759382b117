"""How machines on a cluster's workers reach the run's broker."""

import asyncio
from dataclasses import replace

from banditfleet.runtime.children.cluster.addresses import is_this_computer, own_address_towards
from banditfleet_broker.listeners import BrokerSettings, reachable_host, tls_folder
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.mqtt.endpoint import Endpoint, Tls, endpoint, host_and_port, is_loopback
from banditfleet_core.protocol.topics import AGENT_USER

PRELOADED = "banditfleet.runtime.machines", "banditfleet_machines.emulated"
"""What a worker's fork server imports."""

_REACH_S = 5.0


class RemoteAccess:
    """The way from workers on these `hosts` to the `own` broker, or else to the user's at `url`.

    It raises `InputError` if there is none, or if a password would take it in the clear.
    """

    def __init__(
        self, hosts: list[str], own: BrokerSettings | None, url: str, *, no_tls: bool
    ) -> None:
        other = next((host for host in hosts if not is_this_computer(host)), None)
        self._own, self._tls = own, None
        if own:
            self._host = _listening_host((own.tls or own).host, other)
            self._tls = Tls(ca=_own_authority()) if own.tls else None
        else:
            broker = endpoint(url, AGENT_USER)
            self._host, self._tls = broker.host, _portable_tls(broker)
            if _is_of_this_account(broker):  # `endpoint` checks the others
                _refuse_the_clear(broker, no_tls=no_tls)
        if other and is_loopback(self._host):
            fix = "Add --listen 0.0.0.0:8883" if own else "Give --broker an address that they know"
            raise InputError(
                f"The broker is on loopback, where the workers on {other} cannot reach it. {fix}."
            )

    def from_worker(self, local: Endpoint) -> Endpoint:
        """`local` is how a process here connects. The result needs no secret or file of ours."""
        port = self._own.tls.port if self._own and self._own.tls else local.port
        login = local.find_login()
        return replace(
            local, host=self._host, port=port, login=login, tls=self._tls, local_user=None
        )


async def check_reachable(host: str, port: int) -> None:
    """For a worker to call. Without it, a firewall would show only as machines that never join."""
    try:
        async with asyncio.timeout(_REACH_S):
            _, connection = await asyncio.open_connection(host, port)
    except OSError as error:
        why = "it gets no answer" if isinstance(error, TimeoutError) else error.strerror or error
        raise RunError(
            f"it cannot reach the broker at {host_and_port(host, port)}: {why}. Open that port in "
            "the firewall, or name another address of the broker in --listen or --broker."
        ) from None
    connection.close()


def _listening_host(listening_on: str, other_computer: str | None) -> str:
    """For 0.0.0.0 or ::, the address on the network that leads to that computer."""
    if other_computer and listening_on in ("0.0.0.0", "::"):
        towards = own_address_towards(other_computer)
        if towards and (":" in towards) == (":" in listening_on):
            return towards
    return reachable_host(listening_on)


def _own_authority() -> str:
    from banditfleet_broker.certificates import CA_FILE  # a run on loopback never loads the library

    return (tls_folder() / CA_FILE).read_text(encoding="ascii")


def _portable_tls(broker: Endpoint) -> Tls | None:
    """With the authority's certificate in place of its file. A client's key stays in its file."""
    if not (tls := broker.tls):
        return None
    if tls.ca_file:
        return replace(tls, ca_file=None, ca=tls.ca_file.read_text("ascii", errors="ignore"))
    return replace(tls, ca=_own_authority()) if _is_of_this_account(broker) else tls


def _is_of_this_account(broker: Endpoint) -> bool:
    return bool(broker.local_user and broker.find_login())


def _refuse_the_clear(broker: Endpoint, *, no_tls: bool) -> None:
    if not (broker.tls or is_loopback(broker.host) or no_tls):
        raise InputError(
            f"{broker.url} is not encrypted, so the machines' passwords would cross the network in "
            "the clear. Write mqtts://, or on a network that you trust add --no-tls."
        )
