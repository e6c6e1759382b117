"""The supervisor of `run --compose`: the same jobs as in processes, each in a container.

A job's channel is its container's standard input and output, so no container needs a way to
Docker or to the host. A device's container has no channel. It shares the network of a second
container, which holds its relay.
"""

import asyncio
import copyreg
import csv
import io
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path, PosixPath
from typing import Any, TypeVar

from banditfleet.record.folder import LOGS
from banditfleet.runtime.brokers import Listening, broker_job, local_url
from banditfleet.runtime.children import Channel, Child, Job, Parent, Work
from banditfleet.runtime.children.containers import Docker
from banditfleet.runtime.compose import MAX_CONTAINERS, write_image
from banditfleet.runtime.entrypoints import BROKER_URL, PORT
from banditfleet.runtime.machines import apply_to_link
from banditfleet.runtime.programs import Exited, describe_exit, log_name, program_spec
from banditfleet.runtime.relay import Relay
from banditfleet.runtime.supervisor import Supervisor
from banditfleet.scenario.faults import Fault
from banditfleet.scenario.plans import Plan
from banditfleet.updates import Notice, Observer
from banditfleet_broker.access import BrokerSettings
from banditfleet_core.errors import InputError
from banditfleet_core.files import expanded
from banditfleet_core.mqtt.credentials import shared_secret
from banditfleet_core.mqtt.endpoint import Endpoint
from banditfleet_core.mqtt.impairment import Wire

T = TypeVar("T")

_LOOPBACK = "127.0.0.1"
_START_S = 120.0
_SLOW_BUILD_S = 10.0
_CONFINED = "--cap-drop=ALL", "--security-opt=no-new-privileges"
_COMMANDS = {signal.SIGKILL: "kill", signal.SIGSTOP: "pause", signal.SIGCONT: "unpause"}

# Python 3.13 pickles a path as a class that the image's Python does not have.
copyreg.pickle(PosixPath, lambda path: (expanded, (str(path),)))  # type: ignore[arg-type,return-value]


def check_for_containers(plan: Plan, broker: BrokerSettings | None) -> None:
    if not broker:
        raise InputError("--compose starts its own broker. Give --broker embedded or mosquitto.")
    if broker.host != _LOOPBACK or broker.tls:
        raise InputError(
            f"With --compose the broker listens on {_LOOPBACK} alone. For devices on other "
            "computers, write a project with `banditfleet compose --publish`."
        )
    if len(plan.machine_ids) > MAX_CONTAINERS:
        raise InputError(
            f"A Docker network holds about {MAX_CONTAINERS:,} containers. Leave out --compose."
        )


class Container(Child):
    """A job in a container. A signal is given to `target`, as Docker's command for it."""

    def __init__(
        self,
        name: str,
        container: str,
        channel: Channel,
        on_message: Callable[[Child, Any], None],
        job: Job,
    ) -> None:
        super().__init__(name, channel, on_message, replace(job, log=Path("/dev/stderr")))
        self.log = job.log
        self.container = self.target = container
        self._paused = False

    def signal(self, number: signal.Signals) -> None:
        pause = number == signal.SIGSTOP
        if self.gone or (number != signal.SIGKILL and pause == self._paused):
            return
        self._paused = pause
        targets = [self.target] if number != signal.SIGKILL else {self.target: 0, self.container: 0}
        # It fails only for a container that has just exited, which its channel then reports.
        command = ["docker", _COMMANDS[number], *targets]
        subprocess.run(command, capture_output=True, check=False, start_new_session=True)


class ContainerSupervisor(Supervisor):
    def __init__(self, plan: Plan, folder: Path, fleet: str, watch: Observer) -> None:
        super().__init__(plan, folder.resolve(), fleet, watch)
        self._docker = Docker()
        self._images: dict[Path, str] = {}  # by the folder that a device's was built from
        self._disconnected: set[str] = set()
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def inner_url(self) -> str:
        return BROKER_URL

    async def open(self, stack: AsyncExitStack) -> None:
        self._stack = await stack.enter_async_context(AsyncExitStack())
        if not all(program.is_container for program in self._plan.programs.values()):
            await super().open(stack)
        await stack.enter_async_context(self._docker)
        stack.callback(self._stop_listening)  # or each container's removal would be news
        await self._unless_stopped(self._build())
        self._inside = await self._docker.network("fleet", internal=True)
        self._outside = await self._docker.network("host", internal=False)

    async def start_broker(self, settings: BrokerSettings) -> None:
        if not self._broker_settings:
            settings = replace(settings, port=settings.port or _free_port())
            self._stack.enter_context(shared_secret(_LOOPBACK, settings.port, settings.secret))
        options = [f"--network={self._outside}", f"--publish={_LOOPBACK}:{settings.port}:{PORT}"]
        container = await self._create("broker", options)
        await self._docker.call("network", "connect", "--alias=broker", self._inside, container)
        work = partial(broker_job, replace(settings, host="0.0.0.0", port=PORT))
        self.broker = await self._attach("the broker", container, "broker.log", work)
        await self._reply(self.broker, _START_S)
        self._broker_settings = settings
        self.url, self.secret = local_url(settings), settings.secret

    async def apply_to_link(self, fault: Fault) -> None:
        """The connection is cut while the broker can still hear of it, and then the network."""
        child = self.hosts[fault.target]
        if not isinstance(child, Container) or child.gone:
            await super().apply_to_link(fault)
            return
        if fault.do == "heal" and child.container in self._disconnected:
            self._disconnected.remove(child.container)
            await self._docker.call("network", "connect", self._inside, child.container)
        await super().apply_to_link(fault)
        # A container that hosts several machines stays on the network for the others.
        is_alone = list(self.hosts.values()).count(child) == 1
        if fault.do == "partition" and not fault.direction and is_alone:
            self._disconnected.add(child.container)
            await self._docker.call("network", "disconnect", self._inside, child.container)

    async def _start_agent(self, work: Work) -> Child:
        container = await self._create("agent", [f"--network={self._inside}", _mount(self._folder)])
        return await self._attach("the agent", container, "agent.log", work)

    async def _start_host(self, name: str, work: Work) -> Child:
        container = await self._create("machine", [f"--network={self._inside}"])
        return await self._attach(name, container, "machines.log", work)

    async def _start_program(self, id: str) -> None:
        log, program = log_name(id), self._plan.programs[id]
        if not program.is_container:
            await super()._start_program(id)
            return
        wire = self._wire(id)
        spec = program_spec(id, program, self._fleet, BROKER_URL, self.secret, wire)
        container = await self._create("relay", [f"--network={self._inside}"])
        relay = await self._attach(id, container, log, partial(relay_job, spec.broker, wire))
        self.hosts[id] = relay
        if not (listening := await self._reply(relay, _START_S)):
            return
        told = {
            key: text for key, text in spec.environment.items() if key.startswith("BANDITFLEET_")
        }
        told |= {"BANDITFLEET_BROKER": f"mqtt://{_LOOPBACK}:{listening.port}"}
        image = self._images[program.build] if program.build else str(program.image)
        arguments = [f"--network=container:{container}", "--", image, *program.command]
        relay.target = await self._unless_stopped(
            self._docker.create("device", arguments, {"PYTHONUNBUFFERED": "1", **told})
        )
        logged = relay.log.stat().st_size
        process = await self._docker.attach(relay.target, None, relay.log)
        self._tasks.append(asyncio.create_task(self._watch_device(relay, process, logged)))
        while process.returncode is None and not await self._docker.has_started(relay.target):
            await self.pause(0.05)

    async def _watch_device(
        self, relay: Container, process: asyncio.subprocess.Process, logged: int
    ) -> None:
        code = await process.wait()
        if relay not in self._expected_exits and not self.ending:
            self._expected_exits.add(relay)
            relay.signal(signal.SIGKILL)
            self._on_exit(relay, Exited(relay.name, describe_exit(code, relay.log, logged)))
            self._changed.set()

    async def _create(self, role: str, options: Sequence[str]) -> str:
        """Files are shared with a container only if it runs as their owner."""
        if any(option.startswith("--mount") for option in options):
            user = f"--user={os.getuid()}:{os.getgid()}"
            options = [*options, user, "--env=HOME=/tmp", "--security-opt=label=disable"]
        arguments = [*_CONFINED, *options, self._image, "banditfleet", "container", "job"]
        return await self._docker.create(role, arguments)

    async def _attach(self, name: str, container: str, log: str, work: Work) -> Container:
        job = Job(work, self._folder / LOGS / log)
        ours, theirs = socket.socketpair()
        with theirs:
            await self._docker.attach(container, theirs, job.log)
        child = Container(name, container, await Channel.open(ours), self._on_message, job)
        self._tasks.append(child.listening)
        return child

    async def _build(self) -> None:
        slow = Notice("Building the images. The first time, that takes some minutes.")
        timer = asyncio.get_running_loop().call_later(_SLOW_BUILD_S, self._notify, slow)
        try:
            with tempfile.TemporaryDirectory(prefix="banditfleet-") as folder:
                write_image(self._plan, Path(folder))
                self._image = await self._docker.build(Path(folder))
            for build in {program.build for program in self._plan.programs.values()}:
                if build:
                    self._images[build] = await self._docker.build(build)
        finally:
            timer.cancel()

    async def _unless_stopped(self, slow: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(slow)
        task.add_done_callback(lambda _: self._changed.set())
        try:
            await self.until(task.done)
        finally:
            task.cancel()
            await asyncio.wait([task])
        return task.result()

    def _stop_listening(self) -> None:
        for task in self._tasks:
            task.cancel()


async def relay_job(broker: Endpoint, wire: Wire, parent: Parent) -> None:
    """It takes each `Fault` of a device's link, and sends it back once it has taken effect."""
    async with Relay(broker, wire) as relay:

        def apply(fault: Fault) -> None:
            apply_to_link(fault, wire, relay)
            parent.channel.send(fault)

        parent.on_command = apply
        parent.channel.send(Listening(int(relay.url.rpartition(":")[2])))
        await asyncio.Event().wait()


def _mount(path: Path) -> str:
    """At its own path, so that a plan means the same inside. Docker reads the option as CSV."""
    line = io.StringIO()
    csv.writer(line).writerow(["type=bind", f"source={path}", f"target={path}"])
    return f"--mount={line.getvalue().rstrip()}"


def _free_port() -> int:
    """Docker could choose one, but not the same again for a broker that is restarted."""
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])
