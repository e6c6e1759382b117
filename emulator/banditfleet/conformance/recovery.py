"""`check-device --command`: a program on a broker of its own, and how it recovers from faults."""

import asyncio
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from banditfleet.conformance.probe import Fields, FlawError, Probe, SilenceError
from banditfleet.runtime.brokers import Listening, broker_job, local_url
from banditfleet.runtime.children import Child, Done, Job, ProcessGroup, Work
from banditfleet.runtime.programs import Exited, program_job, program_spec
from banditfleet.scenario.faults import Fault
from banditfleet.scenario.plans import Program
from banditfleet_broker.access import BrokerSettings
from banditfleet_core.errors import BanditfleetError, RunError
from banditfleet_core.mqtt.credentials import new_secret
from banditfleet_core.mqtt.endpoint import Endpoint, endpoint
from banditfleet_core.mqtt.impairment import Wire
from banditfleet_core.mqtt.link import MAX_BACKOFF_S
from banditfleet_core.protocol.topics import AGENT_USER

_OUTAGE_S = 1.25 * MAX_BACKOFF_S  # so that at least one of the program's attempts is refused


class Bench:
    """The program and its broker. Each method returns once it has taken effect."""

    def __init__(self, id: str, fleet: str, program: Program, log: Path) -> None:
        self._on_exit: Callable[[str], None] = lambda how: None
        self._id, self._fleet, self._program, self._log = id, fleet, program, log
        self._settings = BrokerSettings(secret=new_secret(), machines=(id,))
        self._group = ProcessGroup(self._on_message)
        self._replies: dict[Child, asyncio.Queue[object]] = {}
        self._host: Child | None = None

    @property
    def endpoint(self) -> Endpoint:
        return endpoint(local_url(self._settings), AGENT_USER, self._settings.secret)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._group:
            await self._start_broker()
            yield

    async def boot(self, probe: Probe, *, relayed: bool = False) -> None:
        """Start the program afresh. Only a relayed one can be disconnected."""
        await self.apply("kill")
        url, secret, wire = local_url(self._settings), self._settings.secret, Wire(None)
        spec = program_spec(
            self._id, self._program, self._fleet, url, secret, wire if relayed else None
        )
        probe.exited, self._on_exit = None, probe.note_exit
        self._host = await self._start(partial(program_job, spec, self._log), self._log)

    async def apply(self, do: str) -> None:
        if self._host and not self._host.gone:
            self._host.send(Fault(0, do, self._id))
            await self._replies[self._host].get()

    async def restart_broker(self) -> None:
        self._broker.signal(signal.SIGKILL)
        await self._replies[self._broker].get()
        await asyncio.sleep(_OUTAGE_S)
        await self._start_broker()

    async def _start_broker(self) -> None:
        log = self._log.with_name("broker.log")
        self._broker = await self._start(partial(broker_job, self._settings), log)
        if not isinstance(reply := await self._replies[self._broker].get(), Listening):
            raise reply if isinstance(reply, BanditfleetError) else RunError("The broker has died.")
        self._settings = replace(self._settings, port=reply.port)

    async def _start(self, work: Work, log: Path) -> Child:
        child = await self._group.start(log.stem, Job(work, log))
        self._replies[child] = asyncio.Queue()
        return child

    def _on_message(self, child: Child, message: object) -> None:
        match message:
            case Done(Exited(how=how)):
                self._on_exit(f"it {how}")
            case Done(BanditfleetError() as error) if child is self._host:
                self._on_exit(str(error))
            case Done(BanditfleetError() as reply) | (Listening() | Fault() | None as reply):
                self._replies[child].put_nowait(reply)


async def reboots(bench: Bench, probe: Probe) -> str:
    before = probe.session
    await _boot_and_join(bench, probe, relayed=True)
    if probe.session == before:
        raise FlawError(
            f"it has the session {before} after each boot, so a request could be pulled twice",
            "Draw the session at boot, from a source that differs each time, such as os.urandom.",
        )
    return "it has a new session after a reboot"


async def reconnects(bench: Bench, probe: Probe) -> str:
    await probe.ask(probe.first_request(), timed=False)  # no earlier presence is still on its way
    await bench.apply("disconnect")
    if not await probe.listen(probe.timing.deadline_s, _is_online):
        raise FlawError(
            f"no presence in {probe.timing.deadline_s:g} s after its connection was broken",
            "Reconnect for ever, at least every 2 s, and send a presence after each connect.",
        )
    return "it connects again when its connection breaks"


async def resubscribes(bench: Bench, probe: Probe) -> str:
    try:
        probe.session = (await probe.greet(probe.timing.deadline_s)).get("session")
        await probe.ask(probe.first_request(), timed=False)
    except SilenceError:
        raise FlawError(
            "it has connected again, and answers nothing",
            "Subscribe after each connect, since a clean session has no subscriptions.",
        ) from None
    return "it answers over the new connection"


async def broker_restart(bench: Bench, probe: Probe) -> str:
    await _boot_and_join(bench, probe, relayed=False)  # a relay would accept every attempt
    await bench.restart_broker()
    try:
        probe.session = (await probe.greet(2 * probe.timing.deadline_s)).get("session")
        await probe.ask(probe.first_request(), timed=False)
    except SilenceError as silence:
        raise FlawError(
            f"{silence} after the broker was down for {_OUTAGE_S:g} s",
            "When an attempt to connect fails, try again, for ever and at least every 2 s.",
        ) from None
    return "it comes back after the broker's restart"


async def _boot_and_join(bench: Bench, probe: Probe, *, relayed: bool) -> None:
    await bench.boot(probe, relayed=relayed)
    probe.begin_run()  # so that no last word of the killed program is taken for an answer
    probe.session = (await probe.greet(probe.boot_s)).get("session")


def _is_online(report: Fields) -> bool:
    return report.get("type") == "presence" and report.get("online") is not False
