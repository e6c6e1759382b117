"""Child processes: the launcher's side, the child's side, and the channel between them.

A channel is a socket pair that nobody else can reach, which is why it may carry pickles. When it
closes, each side knows that the other has exited, even after `kill -9`.
"""

import asyncio
import gc
import logging
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from banditfleet_core.errors import BanditfleetError, RunError
from banditfleet_core.service_log import log_to

NO_THREADS = {"OPENBLAS_NUM_THREADS": "1"}
"""The environment in which NumPy starts no thread. A process with threads cannot safely fork."""

_BACKLOG_BYTES = 1_000_000
_CHUNK_BYTES = 65_536
_SPARE_FILES = 100
_OBJECTS_BETWEEN_COLLECTIONS = 20_000

log = logging.getLogger("banditfleet")


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    @property
    def congested(self) -> bool:
        return self._writer.transport.get_write_buffer_size() > _BACKLOG_BYTES

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(8) + data)

    async def __aiter__(self) -> AsyncIterator[Any]:
        """Each message, until the other side is gone."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(8))
                yield pickle.loads(await self._reader.readexactly(size))

    async def flush(self) -> None:
        self._writer.transport.set_write_buffer_limits(0)
        with suppress(ConnectionError):
            await self._writer.drain()

    def close(self) -> None:
        self._writer.transport.abort()


class Parent:
    """A job's view of the launcher. A job sets the callbacks that it wants."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.on_command: Callable[[Any], None] = lambda command: None
        self.on_stop: Callable[[], object] = lambda: None


Work = Callable[[Parent], Awaitable[object]]


@dataclass(frozen=True)
class Job:
    work: Work
    log: Path


@dataclass(frozen=True)
class Done:
    """A child's last message: what its job returned, or the error that ended it."""

    result: object


def main(end: socket.socket) -> None:
    collect_rarely()
    asyncio.run(_run_child(end))


def main_on_standard_streams() -> None:
    """For a child in a container, whose channel is its standard input and output."""
    ours, theirs = socket.socketpair()
    output = os.dup(sys.stdout.fileno())  # the job will point the original at its log

    def pass_in() -> None:
        with suppress(OSError):
            while data := os.read(sys.stdin.fileno(), _CHUNK_BYTES):
                ours.sendall(data)
            ours.shutdown(socket.SHUT_WR)

    def pass_out() -> None:
        with suppress(OSError), os.fdopen(output, "wb") as file:
            while data := ours.recv(_CHUNK_BYTES):
                file.write(data)
                file.flush()

    threading.Thread(target=pass_in, daemon=True).start()
    threading.Thread(target=pass_out).start()
    with theirs:
        main(theirs)


async def _run_child(end: socket.socket) -> None:
    channel = await Channel.open(end)
    channel.send(os.getpid())
    messages = aiter(channel)
    if (job := await anext(messages, None)) is None:
        return
    parent = Parent(channel)
    work = asyncio.create_task(_work(job, parent))
    parent.on_stop = work.cancel
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: parent.on_stop())
    listening = asyncio.create_task(_listen(messages, parent))
    await asyncio.wait([work])
    if not work.cancelled():
        channel.send(Done(work.result()))
    await channel.flush()
    listening.cancel()
    sys.stdout.flush()


async def _listen(messages: AsyncIterator[Any], parent: Parent) -> None:
    async for command in messages:
        parent.on_command(command)
    parent.on_stop()


async def _work(job: Job, parent: Parent) -> object:
    try:
        with job.log.open("ab") as file:
            os.dup2(file.fileno(), sys.stdout.fileno())
            os.dup2(file.fileno(), sys.stderr.fileno())
        log_to(logging.StreamHandler())
        return await job.work(parent)
    except BanditfleetError as error:
        log.error("%s", error, exc_info=error.__cause__)
        return error
    except Exception as error:
        log.exception("Crashed.")
        return RunError(f"A process crashed with {error!r}. The details are in {job.log}.")


class Child:
    """`on_message` gets each message from the process, and then None once the process is gone."""

    def __init__(
        self, name: str, channel: Channel, on_message: Callable[["Child", Any], None], job: Job
    ) -> None:
        self.name, self.log = name, job.log
        self.pid: int | None = None  # known once the process has started
        self.gone = False
        self.send = channel.send
        self.send(job)
        self.listening = asyncio.create_task(self._listen(channel, on_message))

    def signal(self, number: signal.Signals) -> None:
        if self.pid and not self.gone:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    async def _listen(self, channel: Channel, on_message: Callable[["Child", Any], None]) -> None:
        try:
            async for message in channel:
                self.pid = self.pid or message
                on_message(self, message)
            self.gone = True
            on_message(self, None)
        finally:
            channel.close()


class ForkServer(NamedTuple):
    """The launcher's hold on the process that forks all others."""

    control: socket.socket
    wait: Callable[[], object]


def spawn_fork_server() -> ForkServer:
    """In a fresh interpreter, which suits any launcher."""
    control, theirs = socket.socketpair()
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.processes", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the launcher, which ends the run in order
            env={**os.environ, "PYTHONPATH": path, **NO_THREADS},
        )
    return ForkServer(control, process.wait)


class ProcessGroup:
    """No child outlives this context, nor the process that entered it."""

    def __init__(self, on_message: Callable[[Child, Any], None]) -> None:
        self.fork_server: ForkServer | None = None  # unless given one, it spawns one on entry
        self._on_message = on_message
        self._children: list[Child] = []
        self._passing = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._control, self._wait = self.fork_server or spawn_fork_server()
        self._control.setblocking(False)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._control.close()
        for child in self._children:
            child.listening.cancel()
        await asyncio.to_thread(self._wait)

    async def start(self, name: str, job: Job) -> Child:
        ours, theirs = socket.socketpair()
        # If the fork server is gone, so is the other end, and the child is reported gone at once.
        with theirs, suppress(ConnectionError):
            async with self._passing:
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
                # macOS breaks a socket that its sender closes before it has been received.
                await asyncio.get_running_loop().sock_recv(self._control, 1)
        child = Child(name, await Channel.open(ours), self._on_message, job)
        self._children.append(child)
        return child


def collect_rarely() -> None:
    """At Python's default, a large fleet's processes spend seconds at a time looking for cycles."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def allow_open_files(machines: int) -> None:
    """Raise this process's limit, which its children inherit, or say why that cannot be done."""
    needed = machines + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    except (ValueError, OSError):
        raise RunError(
            f"{machines:,} machines need {needed:,} open files, and the hard limit is {hard:,}. "
            f"Raise it with `ulimit -n {needed}` as root, or in /etc/security/limits.conf."
        ) from None
