"""One copy of the program under test, with a broker, a relay and a probe of its own."""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

from pydantic_core import to_json

from banditfleet.conformance.probe import Fields, Probe, topics
from banditfleet.runtime.children.processes import Processes
from banditfleet.runtime.logs import last_lines, log_name
from banditfleet.runtime.programs import program_job, program_spec
from banditfleet.runtime.relay import Relay
from banditfleet.runtime.supervisor import Died, Supervisor
from banditfleet.runtime.traffic import Traffic
from banditfleet.scenario.faults import Fault
from banditfleet.scenario.plans import Program
from banditfleet_agent.settings import Timing
from banditfleet_broker.listeners import BrokerSettings
from banditfleet_core.errors import BanditfleetError, RunError
from banditfleet_core.mqtt.credentials import new_secret
from banditfleet_core.mqtt.endpoint import endpoint
from banditfleet_core.mqtt.impairment import Impairment, Wire
from banditfleet_core.mqtt.link import connected
from banditfleet_core.protocol.topics import AGENT_USER, machine_user

SLOW_LINK = Impairment(bytes_per_s=250)  # a hello takes most of a second


@dataclass
class Setup:
    """What all benches of one checkup share."""

    program: Program
    fleet: str
    id: str
    arms: int
    timing: Timing
    folder: Path  # for the logs
    processes: Processes
    benches: list["Bench"] = field(default_factory=list)  # every one so far
    boot_s: float = 0.0  # the longest that a copy has taken to join a run


class Bench:
    """The checks apply faults straight to its `relay`."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.logs = Path(mkdtemp(dir=setup.folder))
        self.is_booting = False
        self.sessions: list[object] = []  # the first of each boot
        self._processes = setup.processes.branch()
        self._supervisor = Supervisor(self.logs, self._on_message, setup.timing.start_timeout_s)

    @asynccontextmanager
    async def running(self, fleet: str, id: str) -> AsyncIterator[Self]:
        """Start all but the program. Raises `RunError` if the broker fails."""
        setup, supervisor = self.setup, self._supervisor
        timeout_s = setup.timing.start_timeout_s
        try:
            async with AsyncExitStack() as stack:
                stack.push_async_callback(self._processes.aclose)
                stack.push_async_callback(supervisor.aclose)
                settings = BrokerSettings(secret=new_secret(), machines=(id,))
                await supervisor.start_broker(self._processes, settings)
                login = partial(endpoint, supervisor.url, secret=settings.secret)
                self.relay = Relay(login(machine_user(id)), Wire(None))
                await stack.enter_async_context(self.relay)
                self._as_agent = login(AGENT_USER)
                connecting = connected(self._as_agent, topics(fleet, id), timeout_s)
                link = await stack.enter_async_context(connecting)
                self.probe = Probe(link, fleet, id, setup.arms, setup.timing, timeout_s)
                setup.benches.append(self)
                yield self
        finally:
            if supervisor.problem:
                raise RunError(supervisor.problem) from None

    @property
    def connection(self) -> Traffic:
        """The program's latest that the broker has accepted, if the relay still remembers one."""
        accepted = [each for each in self.relay.connections if each.code == 0]
        return (accepted or self.relay.connections)[-1]

    @property
    def log_lines(self) -> list[str]:
        return last_lines(self.logs / log_name(machine_user(self.probe.id)))

    @contextmanager
    def over(self, link: Impairment) -> Iterator[None]:
        self.relay.wire.impairment = link
        try:
            yield
        finally:
            self.relay.wire.impairment = None

    async def boot(self) -> None:
        """Start the program afresh."""
        probe, supervisor = self.probe, self._supervisor
        if supervisor.hosts:
            await supervisor.apply(Fault(0, "kill", probe.id))
        probe.exited, probe.number = None, 1
        probe.begin_run()  # so that no late message of a killed program is taken for an answer
        spec = program_spec(
            probe.id, self.setup.program, probe.fleet, self.relay.url, supervisor.secret, None
        )
        work = partial(program_job, spec.with_short_keepalive(), self.logs)
        await supervisor.start(self._processes, "program", work, [probe.id])

    async def boot_and_join(self, timeout_s: float | None = None) -> None:
        began, self.is_booting = time.monotonic(), True
        try:
            await self.boot()
            await self.probe.join(timeout_s or self.probe.boot_s)
        finally:
            self.is_booting = False
        self.setup.boot_s = max(self.setup.boot_s, time.monotonic() - began)
        self.sessions.append(self.probe.session)

    async def retain(self, message: Fields) -> None:
        """Have the broker give this to each later subscriber of the program's requests."""
        timeout_s = self.setup.timing.start_timeout_s
        async with connected(self._as_agent, [], timeout_s, retained=lambda _: True) as link:
            link.post_all([(self.probe.requests, to_json(message))], watched=True)

    async def restart_broker(self, after_s: float) -> None:
        """Kill it, and start it again. The relay's port is closed meanwhile, as the broker's is."""
        self.relay.refuse()
        await self.probe.listen(after_s)
        await self._supervisor.apply(Fault(0, "kill", "broker", for_s=0))
        self.relay.heal()

    def _on_message(self, message: object) -> None:
        if isinstance(message, Died):
            self.probe.note_exit(f"it {message.program.how}" if message.program else message.text)
        elif isinstance(message, BanditfleetError):
            self.probe.note_exit(str(message))
