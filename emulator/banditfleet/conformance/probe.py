"""What the checks act through: a stand-in for the agent, and a program that can be given faults.

The `Probe` talks to one device and keeps all that it hears. It reads reports leniently, and notes a
violation of the schema separately, so that a device with one flaw fails only one check.
"""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from banditfleet.runtime.children.processes import Processes
from banditfleet.runtime.programs import program_job, program_spec
from banditfleet.runtime.supervisor import Died, Supervisor
from banditfleet.scenario.faults import Fault
from banditfleet.scenario.plans import Program
from banditfleet_agent.settings import Timing
from banditfleet_broker.listeners import BrokerSettings
from banditfleet_core.errors import BanditfleetError, RunError
from banditfleet_core.mqtt.credentials import new_secret
from banditfleet_core.mqtt.endpoint import Endpoint, endpoint
from banditfleet_core.mqtt.impairment import Wire
from banditfleet_core.mqtt.link import Link
from banditfleet_core.protocol import MAX_ROUNDS
from banditfleet_core.protocol.messages import (
    Announcement,
    Decoder,
    Hello,
    MessageError,
    Policy,
    Presence,
    Reply,
)
from banditfleet_core.protocol.topics import AGENT_USER, agent_topic, machine_topic

EXPLORATION = 9.0

Fields = dict[str, Any]

_MOST_HEARD = 10_000
_HELLO_EVERY_S = 0.2  # a program that is still starting misses the first ones
_decode: Decoder[Presence | Reply] = Decoder.of(Presence, Reply)
_decode_announcement: Decoder[Announcement] = Decoder.of(Announcement)


class FlawError(Exception):
    def __init__(self, finding: str, fix: str) -> None:
        self.finding, self.fix = finding, fix


class SilenceError(Exception):
    """The device did not answer in time."""


def _new_run() -> str:
    return f"check-{secrets.token_hex(4)}"


class Probe:
    """`link` must be subscribed to the device's reports and to the agent's topic.

    The device has `boot_s` to answer its first hello.
    """

    def __init__(
        self, link: Link, fleet: str, id: str, arms: int, timing: Timing, boot_s: float
    ) -> None:
        self.id, self.fleet, self.arms, self.timing = id, fleet, arms, timing
        self.boot_s = boot_s
        self.exited: str | None = None  # if the device is a program that has exited, how it did
        self.hello = Hello(
            run=_new_run(),
            arms=arms,
            rounds=MAX_ROUNDS,
            policy=Policy(name="ct-ucb", exploration=EXPLORATION),
            seed="0",
            deadline_s=timing.deadline_s,
            read_s=timing.read_s,
        )
        self.session: Any = None
        self.max_batch: int | None = None
        self.heard: list[Fields] = []
        self.invalid: str | None = None  # what was wrong with the first invalid message
        self.pull_times_s: list[float] = []
        self._link = link
        self._requests = machine_topic(fleet, id, "request")
        self._number = 1

    def begin_run(self) -> None:
        self.hello = self.hello.model_copy(update={"run": _new_run()})

    def note_exit(self, how: str) -> None:
        self.exited = how
        self._link.wake()

    def request(self, counts: list[int], sums: list[float], pulls: int = 1) -> Fields:
        """The next request. It skips a number, so that a check can send an older one."""
        number = self._number + 1
        self._number = number + pulls
        return {
            "v": 1,
            "type": "request",
            "run": self.hello.run,
            "session": self.session,
            "number": number,
            "rounds": list(range(number, number + pulls)),
            "counts": list(counts),
            "sums": list(sums),
        }

    def first_request(self) -> Fields:
        """The next request, for one pull by a machine with nothing on record."""
        return self.request([0] * self.arms, [0.0] * self.arms)

    def send(self, message: Fields | bytes) -> None:
        self._link.post(self._requests, message if isinstance(message, bytes) else to_json(message))

    async def greet(self, timeout_s: float) -> Fields:
        """The presence with which the device joins the run, or refuses to."""

        def is_answer(report: Fields) -> bool:
            joined = report.get("run") == self.hello.run and report.get("online") is not False
            return report.get("type") == "presence" and bool(joined or report.get("error"))

        return await self._exchange(self.hello.model_dump(), is_answer, timeout_s)

    async def ask(self, request: Fields, *, timed: bool = True) -> Fields:
        """The reply that echoes this request's run, session and number."""

        def is_answer(report: Fields) -> bool:
            echoes = all(report.get(key) == request[key] for key in ("run", "session", "number"))
            return report.get("type") == "reply" and echoes

        pulls, began = len(request["rounds"]), time.monotonic()
        timeout_s = self.timing.deadline_s + self.timing.read_s * pulls
        reply = await self._exchange(request, is_answer, timeout_s)
        if timed:
            self.pull_times_s.append((time.monotonic() - began) / pulls)
        self._check_fit(reply, pulls)
        return reply

    async def replies_to(self, *messages: Fields | bytes) -> list[Fields]:
        """Send these, and then a good request, whose reply shows that they have been handled."""
        start = len(self.heard)
        for message in messages:
            self.send(message)
        await self.ask(self.first_request(), timed=False)
        return [report for report in self.heard[start:] if report.get("type") == "reply"]

    async def listen(self, seconds: float, until: Callable[[Fields], bool] | None = None) -> Fields:
        """The first new report that `until` accepts, or else an empty one."""
        stop_at = time.monotonic() + seconds
        while (left_s := stop_at - time.monotonic()) > 0:
            if self.exited:
                raise FlawError(self.exited, "Keep it running, whatever comes or breaks.")
            start = len(self.heard)
            for topic, payload in await self._link.receive(left_s):
                if topic == agent_topic(self.fleet):
                    self._refuse_running_fleet(payload)
                else:
                    self._note(payload)
            if until and (report := next(filter(until, self.heard[start:]), None)):
                return report
        return {}

    async def _exchange(
        self, message: Fields, is_answer: Callable[[Fields], bool], timeout_s: float
    ) -> Fields:
        sends = max(8, round(timeout_s / _HELLO_EVERY_S)) if message["type"] == "hello" else 8
        for _ in range(sends):
            self.send(message)
            if answer := await self.listen(timeout_s / sends, is_answer):
                return answer
        raise SilenceError(f"no answer to a {message['type']} in {timeout_s:g} s")

    def _refuse_running_fleet(self, payload: bytes) -> None:
        with suppress(MessageError):
            if not _decode_announcement(payload).ended:
                raise RunError(
                    f'An agent is running the fleet "{self.fleet}", and a check would take the '
                    "device out of its run. Wait for its end, or start the device with another "
                    "fleet name and give that to --fleet."
                )

    def _note(self, payload: bytes) -> None:
        try:
            _decode(payload)
        except MessageError as error:
            self.invalid = self.invalid or str(error)
        with suppress(ValueError):
            if isinstance(report := from_json(payload), dict):
                self.heard.append(report)
        if len(self.heard) > _MOST_HEARD:
            raise RunError(f'"{self.id}" sent {_MOST_HEARD:,} messages. Send only answers.')

    def _check_fit(self, reply: Fields, pulls: int) -> None:
        """Check that the reply fits its request, which the schema alone cannot do."""
        if self.invalid:
            return
        if (len(reply["commands"]), len(reply["rewards"])) != (pulls, pulls):
            self.invalid = f"a reply needs one command and one reward for each of {pulls} rounds"
        elif (arm := max(reply["commands"])) >= self.arms:
            self.invalid = f"commands: there is no arm {arm}; they count from 0 to {self.arms - 1}"


class ProgramUnderTest:
    """A program that the checks can reboot and disconnect, on a broker of its own."""

    def __init__(self, program: Program, logs: Path, patience_s: float) -> None:
        self._program, self._logs = program, logs
        self._processes = Processes(["banditfleet.runtime.supervisor"])
        self.supervisor = Supervisor(logs, self._on_message, patience_s)

    async def start_broker(self, id: str) -> Endpoint:
        """Returns the agent's endpoint on it."""
        settings = BrokerSettings(secret=new_secret(), machines=(id,))
        await self.supervisor.start_broker(self._processes, settings)
        return endpoint(self.supervisor.url, AGENT_USER, settings.secret)

    async def boot(self, probe: Probe, *, relayed: bool = False) -> None:
        """Start the program afresh. It can be disconnected only if it is relayed."""
        supervisor, wire = self.supervisor, Wire(None) if relayed else None
        if supervisor.hosts:
            await supervisor.apply(Fault(0, "kill", probe.id))
        self._probe, probe.exited = probe, None
        spec = program_spec(
            probe.id, self._program, probe.fleet, supervisor.url, supervisor.secret, wire
        )
        work = partial(program_job, spec, self._logs)
        await supervisor.start(self._processes, "program", work, [probe.id])

    async def aclose(self) -> None:
        """Raises `RunError` if the broker has failed, since the checks then say nothing."""
        await self.supervisor.aclose()
        await self._processes.aclose()
        if self.supervisor.problem:
            raise RunError(self.supervisor.problem) from None

    def _on_message(self, message: object) -> None:
        if isinstance(message, Died):
            self._probe.note_exit(f"it {message.program.how}" if message.program else message.text)
        elif isinstance(message, BanditfleetError):
            self._probe.note_exit(str(message))
