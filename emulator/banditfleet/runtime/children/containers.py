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
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path, PosixPath

from banditfleet.runtime.children import Channel, Child, Job, run_child
from banditfleet_core.errors import RunError
from banditfleet_core.files import expanded

LABEL = "banditfleet.run"

INTERNAL_NETWORK = "fleet"  # every container is on it, and it leads nowhere else
OUTSIDE_NETWORK = "outside"  # Docker publishes no port of an internal network

CONFINEMENT = {"cap_drop": "ALL", "security_opt": "no-new-privileges:true"}
"""For every container of our own image, under the names that Compose has for these options."""

_RUN_JOB = ("banditfleet", "container", "job")  # it calls `run_child_in_container`
_CHECK_S = 30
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

# Python 3.13 pickles a path as a class that the image's Python does not have.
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
        self._docker = _Docker()
        self._built: dict[Path, str] = {}  # the companions' images, by their folders
        self._channels: list[Channel] = []
        self._watchers: list[asyncio.Task[None]] = []

    async def prepare(self, folder: Path) -> None:
        """Build our own image from `folder`, and the companions' images, and make the networks."""
        self._image = await self._docker.build(folder)
        for container in self._containers.values():
            source = container.companion and container.companion.image
            if isinstance(source, Path) and source not in self._built:
                self._built[source] = await self._docker.build(source)
        await self._docker.create_network(INTERNAL_NETWORK, internal=True)
        await self._docker.create_network(OUTSIDE_NETWORK, internal=False)

    async def start(self, job: Job) -> Child:
        container = self._containers[job.name]
        name = await self._create(container)
        ours, theirs = socket.socketpair()
        with theirs:
            attached = await self._docker.start(name, theirs, job.log)
        self._channels.append(channel := await Channel.open(ours))
        # The log is on the host, and `docker start` copies the container's standard error to it.
        inside = replace(job, log=Path("/dev/stderr"))
        child = _ContainerChild(channel, inside, self._docker, name, attached)
        if container.companion and await child.receive() is not None:
            await self._start_companion(container.companion, child, job.log)
        return child

    async def aclose(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        for channel in self._channels:
            channel.close()
        await self._docker.aclose()

    async def _create(self, container: Container) -> str:
        first_network, *other_networks = map(self._docker.full_name, container.networks)
        options = [
            "--interactive",
            f"--network={first_network}",
            f"--network-alias={container.name}",
            *(f"--{key.replace('_', '-')}={value}" for key, value in CONFINEMENT.items()),
            *(f"--publish={ports}" for ports in container.ports),
            *(_options_to_share(container.folder) if container.folder else ()),
        ]
        name = await self._docker.create(container.name, options, self._image, _RUN_JOB)
        for network in other_networks:
            await self._docker.call("network", "connect", network, name)
        return name

    async def _start_companion(
        self, companion: UserContainer, child: "_ContainerChild", log: Path | None
    ) -> None:
        options = [
            "--interactive",
            f"--network=container:{child.name}",
            *(f"--env={key}={value}" for key, value in companion.environment.items()),
        ]
        source = companion.image
        image = self._built[source] if isinstance(source, Path) else source
        name = await self._docker.create(companion.name, options, image, companion.command)
        attached = await self._docker.start(name, None, log)
        together = {child.name: child.attached, name: attached}
        self._watchers.append(asyncio.create_task(self._end_together(together)))
        child.signalled, child.attached = name, attached
        # A signal would be lost on a container that Docker has not started yet.
        while attached.returncode is None and not await self._docker.has_started(name):
            await asyncio.sleep(_POLL_S)

    async def _end_together(self, containers: Mapping[str, Process]) -> None:
        exits = [asyncio.create_task(attached.wait()) for attached in containers.values()]
        await asyncio.wait(exits, return_when=asyncio.FIRST_COMPLETED)
        with suppress(RunError):  # Docker reports the one that has exited
            await self._docker.call("kill", *containers)


class _ContainerChild(Child):
    def __init__(
        self, channel: Channel, job: Job, docker: "_Docker", name: str, attached: Process
    ) -> None:
        super().__init__(channel, job)
        self.name = name
        # A companion takes over both of these.
        self.signalled = name
        self.attached = attached
        self._docker = docker
        self._connected = True

    async def signal(self, number: signal.Signals) -> None:
        # A signal would reach only the container's first process, and pausing stops them all.
        pausing = {signal.SIGSTOP: ["pause"], signal.SIGCONT: ["unpause"]}
        command = pausing.get(number, ["kill", f"--signal={number.name}"])
        # It fails if the container has exited, or is already paused or running as asked.
        with suppress(RunError):
            await self._docker.call(*command, self.signalled)

    async def exit_code(self) -> int:
        return await self.attached.wait()

    async def set_network(self, *, connected: bool) -> None:
        if connected != self._connected and not self.gone:
            self._connected = connected
            command = "connect" if connected else "disconnect"
            network = self._docker.full_name(INTERNAL_NETWORK)
            await self._docker.call("network", command, network, self.name)


class _Docker:
    """Runs `docker`, and labels what it makes so that `_CLEAN_UP` finds it."""

    def __init__(self) -> None:
        self._run_name = f"banditfleet-{secrets.token_hex(4)}"
        self._label = f"{LABEL}={self._run_name}"
        self._numbers = count(1)
        self._attached: list[Process] = []
        waited_on, self._keep_open = os.pipe()
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEAN_UP, "sh", self._label],
            stdin=waited_on,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(waited_on)

    async def aclose(self) -> None:
        os.close(self._keep_open)
        await asyncio.to_thread(self._cleaner.wait)
        for process in self._attached:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    def full_name(self, name: str) -> str:
        return f"{self._run_name}-{name}"

    async def build(self, folder: Path) -> str:
        """The image's id. It has no tag, and so is kept only as Docker's build cache."""
        arguments = "build", "--quiet", "--force-rm", "--", str(folder.absolute())
        return (await self.call(*arguments, may_be_cut_short=True)).split()[-1]

    async def create_network(self, name: str, *, internal: bool) -> None:
        options = f"--label={self._label}", f"--internal={internal}"
        await self.call("network", "create", *options, self.full_name(name))

    async def create(
        self, name: str, options: Sequence[str], image: str, command: Sequence[str]
    ) -> str:
        """The container's full name. It is numbered, since a restart makes a new container."""
        name = self.full_name(f"{name}-{next(self._numbers)}")
        ours = f"--name={name}", f"--label={self._label}", "--init"
        await self.call("create", *ours, *options, "--", image, *command)
        return name

    async def start(self, name: str, end: socket.socket | None, log: Path | None) -> Process:
        """The process that is returned carries the container's streams, and exits when it does."""
        with log.open("ab") if log else nullcontext(sys.stderr) as file:
            process = await asyncio.create_subprocess_exec(
                *("docker", "start", "--attach", "--interactive", name),
                stdin=end.fileno() if end else subprocess.DEVNULL,
                stdout=end.fileno() if end else file,
                stderr=file,
                start_new_session=True,
            )
        self._attached.append(process)
        return process

    async def has_started(self, name: str) -> bool:
        return await self.call("inspect", "--format={{.State.Status}}", name) != "created"

    async def call(self, *arguments: str, may_be_cut_short: bool = False) -> str:
        """The command's output.

        Unless it may be cut short, the command holds the clean-up's pipe open too. So the clean-up
        waits for it, and finds whatever it has made.
        """
        process = await asyncio.create_subprocess_exec(
            "docker",
            *arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[] if may_be_cut_short else [self._keep_open],
            start_new_session=True,  # Ctrl-C is for this process, which then stops in order
        )
        try:
            output, errors = await process.communicate()
        except asyncio.CancelledError:
            if may_be_cut_short:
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
