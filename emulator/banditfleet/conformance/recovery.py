"""The checks of `check-device --command`: how a program that we start recovers from faults."""

from pathlib import Path

from banditfleet.conformance.probe import Fields, FlawError, Probe, SilenceError
from banditfleet.runtime.children.processes import Processes
from banditfleet.runtime.programs import program_spec
from banditfleet.runtime.supervisor import Died, Supervisor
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


class ProgramUnderTest:
    """A program that the checks can reboot and disconnect, on a broker of its own."""

    def __init__(self, program: Program, logs: Path, patience_s: float) -> None:
        self._program = program
        self._processes = Processes(["banditfleet.runtime.supervisor"])
        self._supervisor = Supervisor(logs, self._on_message, patience_s)

    async def start_broker(self, id: str) -> Endpoint:
        """Returns the agent's way to it."""
        settings = BrokerSettings(secret=new_secret(), machines=(id,))
        await self._supervisor.start_broker(self._processes, settings)
        return endpoint(self._supervisor.url, AGENT_USER, settings.secret)

    async def boot(self, probe: Probe, *, relayed: bool = False) -> None:
        """Start the program afresh. It can be disconnected only if it is relayed."""
        supervisor, wire = self._supervisor, Wire(None) if relayed else None
        if supervisor.hosts:
            await self.apply(Fault(0, "kill", probe.id))
        self._probe, probe.exited = probe, None
        spec = program_spec(
            probe.id, self._program, probe.fleet, supervisor.url, supervisor.secret, wire
        )
        await supervisor.start_program(self._processes, spec)

    async def apply(self, fault: Fault) -> None:
        await self._supervisor.apply(fault)

    async def aclose(self) -> None:
        await self._supervisor.aclose()
        await self._processes.aclose()
        if self._supervisor.problem:
            raise RunError(self._supervisor.problem) from None

    def _on_message(self, message: object) -> None:
        if isinstance(message, Died):
            self._probe.note_exit(f"it {message.program.how}" if message.program else message.text)
        elif isinstance(message, BanditfleetError):
            self._probe.note_exit(str(message))


async def reboots(program: ProgramUnderTest, probe: Probe) -> str:
    before = probe.session
    await _boot_and_join(program, probe, relayed=True)
    if probe.session == before:
        raise FlawError(
            f"it has the session {before} after each boot, so a request could be pulled twice",
            "Draw the session at boot, from a source that differs each time, such as os.urandom.",
        )
    return "it has a new session after a reboot"


async def reconnects(program: ProgramUnderTest, probe: Probe) -> str:
    await probe.ask(probe.first_request(), timed=False)  # so that no old presence is on its way
    await program.apply(Fault(0, "disconnect", probe.id))
    if not await probe.listen(probe.timing.deadline_s, _is_online):
        raise FlawError(
            f"no presence in {probe.timing.deadline_s:g} s after its connection was broken",
            "Reconnect for ever, at least every 2 s, and send a presence after each connect.",
        )
    return "it connects again when its connection breaks"


async def resubscribes(program: ProgramUnderTest, probe: Probe) -> str:
    try:
        probe.session = (await probe.greet(probe.timing.deadline_s)).get("session")
        await probe.ask(probe.first_request(), timed=False)
    except SilenceError:
        raise FlawError(
            "it has connected again, and answers nothing",
            "Subscribe after each connect, since a clean session has no subscriptions.",
        ) from None
    return "it answers over the new connection"


async def broker_restart(program: ProgramUnderTest, probe: Probe) -> str:
    await _boot_and_join(program, probe, relayed=False)  # a relay would accept every attempt
    await program.apply(Fault(0, "kill", "broker", for_s=_OUTAGE_S))
    try:
        probe.session = (await probe.greet(2 * probe.timing.deadline_s)).get("session")
        await probe.ask(probe.first_request(), timed=False)
    except SilenceError as silence:
        raise FlawError(
            f"{silence} after the broker was down for {_OUTAGE_S:g} s",
            "When an attempt to connect fails, try again, for ever and at least every 2 s.",
        ) from None
    return "it comes back after the broker's restart"


async def _boot_and_join(program: ProgramUnderTest, probe: Probe, *, relayed: bool) -> None:
    await program.boot(probe, relayed=relayed)
    probe.begin_run()  # so that no late message of the killed program is taken for an answer
    probe.session = (await probe.greet(probe.boot_s)).get("session")


def _is_online(report: Fields) -> bool:
    return report.get("type") == "presence" and report.get("online") is not False
