"""The back end for containers, which it drives from the host with the `docker` command.

A job's channel is its container's standard input and output. So no container needs Docker's socket,
or any route to the host.
"""

import asyncio
import copyreg
import csv
import io
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
from asyncio.subprocess import Process
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PosixPath

from banditfleet.runtime.children import Channel, Child, DirectChild, Done, Job, run_child
from banditfleet_core.errors import RunError
from banditfleet_core.files import expanded

LABEL = "banditfleet.run"

INTERNAL_NETWORK = "fleet"  # every container is on it, and it leads nowhere else
OUTSIDE_NETWORK = "outside"  # Docker publishes no port of an internal network

CONFINEMENT = {"cap_drop": "ALL", "security_opt": "no-new-privileges:true"}
"""For every container of our own image, under the names that Compose has for these options."""

_RUN_JOB = ("banditfleet", "container", "job")  # it calls `run_child_in_container`
_CHECK_S = 30
_READY_S = 120
_POLL_S = 0.05
_LAST_LINES = 12
_CHUNK_BYTES = 65_536

# This script waits until its standard input closes, which happens however the run ends, `kill -9`
# included. It then removes everything that has the run's label.
_CLEAN_UP = """
read -r _
docker rm --force --volumes $(docker ps --all --quiet --filter "label=$1")
docker network rm $(docker network ls --quiet --filter "label=$1")
"""

# Python 3.13 pickles a path as a class that the image's older Python does not have.
copyreg.pickle(PosixPath, lambda path: (expanded, (str(path),)))  # type: ignore[arg-type,return-value]


@dataclass(frozen=True)
class UserContainer:
    """A container of a user's image. It shares the network interface of one of ours."""

    name: str
    image: str | Path  # or the folder to build it from
    command: tuple[str, ...]  # if empty, the image's own
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Container:
    """A container of our own image."""

    name: str  # also its host name on the internal network
    ports: tuple[str, ...] = ()  # the published ones, as `docker run --publish` takes them
    folder: Path | None = None  # a folder of the host that it writes to
    companion: UserContainer | None = None

    @property
    def networks(self) -> list[str]:
        return [INTERNAL_NETWORK, OUTSIDE_NETWORK] if self.ports else [INTERNAL_NETWORK]


def check_docker() -> None:
    if not shutil.which("docker"):
        raise RunError("Containers need Docker. Install it, or leave out --compose.")
    try:
        subprocess.run(["docker", "version"], capture_output=True, check=True, timeout=_CHECK_S)
    except subprocess.SubprocessError:
        raise RunError(
            "Docker does not answer. Start it, and check that `docker version` works for you."
        ) from None


class Containers:
    """A `Backend` that runs each job in the container given for its name. Call `prepare` first.

    If that container has a companion, the companion starts once the job has sent any message, to
    say that it is ready. From then on the two are one child: signals and the exit code are the
    companion's, and when either exits the other is killed.
    """

    def __init__(self, containers: Mapping[str, Container]) -> None:
        self._containers = containers
        self._run_name = f"banditfleet-{secrets.token_hex(4)}"
        self._label = f"{LABEL}={self._run_name}"
        self._numbers = count(1)
        self._built: dict[Path, str] = {}  # the companions' images, by their folders
        self._channels: list[Channel] = []
        self._attached: dict[str, Process] = {}  # by container: `docker start`, which exits with it
        self._watchers: list[asyncio.Task[None]] = []
        waited_on, self._keep_open = os.pipe()
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEAN_UP, "sh", self._label],
            stdin=waited_on,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(waited_on)

    async def prepare(self, folder: Path) -> None:
        """Build our own image from `folder`, and the companions' images, and make the networks."""
        self._image = await _build(folder)
        for container in self._containers.values():
            source = container.companion and container.companion.image
            if isinstance(source, Path) and source not in self._built:
                self._built[source] = await _build(source)
        for name in INTERNAL_NETWORK, OUTSIDE_NETWORK:
            options = f"--label={self._label}", f"--internal={name == INTERNAL_NETWORK}"
            await self._make("network", "create", *options, self._full_name(name))

    async def start(self, job: Job) -> Child:
        container = self._containers[job.name]
        network, *other_networks = map(self._full_name, container.networks)
        options = [
            f"--network={network}",
            f"--network-alias={container.name}",
            *(f"--{key.replace('_', '-')}={value}" for key, value in CONFINEMENT.items()),
            *(f"--publish={ports}" for ports in container.ports),
            *(_options_to_share(container.folder) if container.folder else ()),
        ]
        name = await self._create(container.name, options, self._image, _RUN_JOB)
        for other in other_networks:
            await self._make("network", "connect", other, name)
        ours, theirs = socket.socketpair()
        with theirs:
            self._channels.append(channel := await Channel.open(ours))
            await self._attach(name, theirs, job.log)
        # The log is on the host, and `docker start` copies the container's standard error to it.
        inside = job.writing_to(Path("/dev/stderr"))
        child = _ContainerChild(channel, inside, name, network, self._attached)
        if container.companion and await _is_ready(child, name):
            child.signalled = await self._start_companion(container.companion, name, job.log)
        return child

    async def aclose(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        for channel in self._channels:
            channel.close()
        os.close(self._keep_open)
        await asyncio.to_thread(self._cleaner.wait)
        for process in self._attached.values():
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _start_companion(self, companion: UserContainer, ours: str, log: Path | None) -> str:
        variables = (f"--env={key}={value}" for key, value in companion.environment.items())
        source = companion.image
        image = self._built[source] if isinstance(source, Path) else source
        options = f"--network=container:{ours}", *variables
        name = await self._create(companion.name, options, image, companion.command)
        await self._attach(name, None, log)
        self._watchers.append(asyncio.create_task(self._end_together(ours, name)))
        # A signal would be lost on a container that Docker has not started yet.
        status = "inspect", "--format={{.State.Status}}", name
        while self._attached[name].returncode is None and await _docker(*status) == "created":
            await asyncio.sleep(_POLL_S)
        return name

    async def _end_together(self, *names: str) -> None:
        exits = [asyncio.create_task(self._attached[name].wait()) for name in names]
        await asyncio.wait(exits, return_when=asyncio.FIRST_COMPLETED)
        with suppress(RunError):  # Docker complains of the one that has exited
            await _docker("kill", *names)

    async def _create(
        self, name: str, options: Sequence[str], image: str, command: Sequence[str]
    ) -> str:
        """The container's full name. It is numbered, since a restart makes a new container."""
        name = self._full_name(f"{name}-{next(self._numbers)}")
        always = f"--name={name}", f"--label={self._label}", "--init", "--interactive"
        await self._make("create", *always, *options, "--", image, *command)
        return name

    async def _attach(self, name: str, end: socket.socket | None, log: Path | None) -> None:
        """Start a container. Its output goes to `end` if there is one, and the rest to the log."""
        with log.open("ab") if log else nullcontext(sys.stderr) as file:
            self._attached[name] = await asyncio.create_subprocess_exec(
                *("docker", "start", "--attach", "--interactive", name),
                stdin=end.fileno() if end else subprocess.DEVNULL,
                stdout=end.fileno() if end else file,
                stderr=file,
                start_new_session=True,
            )

    async def _make(self, *arguments: str) -> None:
        """Run a `docker` command that makes a container or a network, or joins the two.

        The command inherits the clean-up's pipe. So even if this process is killed meanwhile, the
        clean-up starts only after the command has finished, and finds what it made.
        """
        await _docker(*arguments, holding=[self._keep_open])

    def _full_name(self, name: str) -> str:
        return f"{self._run_name}-{name}"


class _ContainerChild(DirectChild):
    def __init__(
        self, channel: Channel, job: Job, name: str, network: str, attached: Mapping[str, Process]
    ) -> None:
        super().__init__(channel, job)
        self.signalled = name  # or its companion
        self._name, self._network, self._attached = name, network, attached
        self._connected = True

    async def signal(self, number: signal.Signals) -> None:
        # A signal would reach only the container's first process, and pausing stops them all.
        pausing = {signal.SIGSTOP: ["pause"], signal.SIGCONT: ["unpause"]}
        command = pausing.get(number, ["kill", f"--signal={number.name}"])
        # It fails if the container has exited, or is already paused or running as asked.
        with suppress(RunError):
            await _docker(*command, self.signalled)

    async def exit_code(self) -> int:
        return await self._attached[self.signalled].wait()

    async def set_network(self, *, connected: bool) -> None:
        if connected != self._connected and not self.gone:
            self._connected = connected
            command = "connect" if connected else "disconnect"
            await _docker("network", command, self._network, self._name)


async def _is_ready(child: Child, name: str) -> bool:
    """Wait for its first message. False if it exits instead."""
    try:
        async with asyncio.timeout(_READY_S):
            message = await child.receive()
    except TimeoutError:
        raise RunError(f"The container {name} has hung for {_READY_S} s at its start.") from None
    if isinstance(message, Done):  # its job has failed
        raise RunError(str(message.result))
    return message is not None


async def _build(folder: Path) -> str:
    """The image's id. It has no tag, and so is kept only as Docker's build cache."""
    output = await _docker("build", "--quiet", "--force-rm", "--", str(folder.absolute()))
    return output.split()[-1]


async def _docker(*arguments: str, holding: Sequence[int] = ()) -> str:
    """The command's output. If it is `holding` files open, cancelling waits for it to finish."""
    process = await asyncio.create_subprocess_exec(
        "docker",
        *arguments,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=holding,
        start_new_session=True,  # Ctrl-C is for this process, which then stops in order
    )
    try:
        output, errors = await process.communicate()
    except asyncio.CancelledError:
        if not holding:
            with suppress(ProcessLookupError):
                process.terminate()
        await process.wait()
        raise
    if process.returncode:
        lines = errors.decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
        raise RunError("\n".join([f"`docker {arguments[0]}` failed:", *lines]))
    return output.decode().strip()


def _options_to_share(folder: Path) -> list[str]:
    """Mount the folder at its own path, so that paths hold inside too, and run as its owner."""
    mount = io.StringIO()  # Docker reads this option as a line of CSV
    csv.writer(mount).writerow(["type=bind", f"source={folder}", f"target={folder}"])
    return [
        f"--mount={mount.getvalue().rstrip()}",
        f"--user={os.getuid()}:{os.getgid()}",
        "--env=HOME=/tmp",
        "--security-opt=label=disable",
    ]


def run_child_in_container() -> None:
    """The child's side. Two threads copy between its channel and its standard input and output."""
    ours, theirs = socket.socketpair()
    output = os.dup(sys.stdout.fileno())  # the job will point the original at its log

    def copy_in() -> None:
        with suppress(OSError):
            while data := os.read(sys.stdin.fileno(), _CHUNK_BYTES):
                ours.sendall(data)
            ours.shutdown(socket.SHUT_WR)

    def copy_out() -> None:
        with suppress(OSError), os.fdopen(output, "wb") as file:
            while data := ours.recv(_CHUNK_BYTES):
                file.write(data)
                file.flush()

    threading.Thread(target=copy_in, daemon=True).start()
    threading.Thread(target=copy_out).start()
    with theirs:
        run_child(theirs)
