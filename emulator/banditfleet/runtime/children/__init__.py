"""Children: jobs that run outside this process. Nothing in this folder knows of plans or faults.

A `Backend` starts a `Job` and returns a `Child`, which can be signalled and exchanges messages with
its job. The back ends are `processes.Processes`, `containers.Containers` and `cluster.Cluster`.

The two sides talk over a `Channel`. No other process can reach it, so it may carry pickles. When it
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
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

from banditfleet_core.errors import BanditfleetError, RunError
from banditfleet_core.service_log import log_to

_BACKLOG_BYTES = 1_000_000
_SPARE_FILES = 100
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_OBJECTS_FOR_A_MACHINE = 50

log = logging.getLogger("banditfleet")


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    @property
    def congested(self) -> bool:
        """Whether the other side has fallen far behind in reading."""
        return self._writer.transport.get_write_buffer_size() > _BACKLOG_BYTES

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(8) + data)

    async def receive(self) -> Any:
        """The next message, or None once the other side is gone."""
        try:
            size = int.from_bytes(await self._reader.readexactly(8))
            data = await self._reader.readexactly(size)
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return pickle.loads(data)

    async def flush(self) -> None:
        self._writer.transport.set_write_buffer_limits(0)
        with suppress(ConnectionError):
            await self._writer.drain()

    def close(self) -> None:
        self._writer.transport.abort()


class Parent:
    """What a job sees of the process that started it. The job sets the callbacks that it needs."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.on_command: Callable[[Any], None] = lambda command: None
        """Called with each message from the parent."""
        self.on_stop: Callable[[], object] = lambda: None
        """Called on SIGTERM, and when the parent is gone. By default it cancels the job."""


Work = Callable[[Parent], Awaitable[object]]


@dataclass(frozen=True)
class Job:
    name: str  # a back end may choose by this where the job runs
    work: Work  # it must pickle
    log: Path | None = None  # without one, the job's output goes to the parent's standard error
    output: Path | None = None  # where the child writes, if its back end must carry that to `log`
    backlog: tuple[object, ...] = ()  # messages that it gets as soon as it first awaits

    def writing_to(self, output: Path) -> Self:
        return replace(self, output=output)


@dataclass(frozen=True)
class Done:
    """A child's last message: what its job returned, or the error that ended it."""

    result: object


class Child(ABC):
    """A job that has been started."""

    pid: int | None = None
    """Its process id, if it is a process on this computer."""

    gone = False
    """Whether `receive` has found that it has exited."""

    @abstractmethod
    def send(self, message: object) -> None: ...

    @abstractmethod
    async def receive(self) -> Any:
        """Its next message, or None once it has exited."""

    @abstractmethod
    async def signal(self, number: signal.Signals) -> None:
        """Does nothing to a child that has exited."""

    @abstractmethod
    async def exit_code(self) -> int:
        """Ask at most once, and only when it is gone."""

    async def set_network(self, *, connected: bool) -> None:  # noqa: B027
        """Take it off the network or put it back, if it has a network interface of its own."""


class DirectChild(Child):
    """A child whose channel leads straight to this process."""

    def __init__(self, channel: Channel, job: Job) -> None:
        self._channel = channel
        self.send(job)

    def send(self, message: object) -> None:
        self._channel.send(message)

    async def receive(self) -> Any:
        if (message := await self._channel.receive()) is None:
            self.gone = True
            self._channel.close()
        return message


class Backend(Protocol):
    """No child outlives `aclose`, nor the process that started it, even if that is killed."""

    async def start(self, job: Job) -> Child: ...
    async def aclose(self) -> None: ...


def run_child(end: socket.socket) -> None:
    """The child's side: receive a job over this end of the channel, and run it."""
    collect_rarely()
    asyncio.run(_run_job(end))


async def _run_job(end: socket.socket) -> None:
    channel = await Channel.open(end)
    if (job := await channel.receive()) is None:
        return
    parent = Parent(channel)
    work = asyncio.create_task(_work(job, parent))
    parent.on_stop = work.cancel
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: parent.on_stop())
    listening = asyncio.create_task(_listen(job, parent, work))
    await asyncio.wait([work])
    if not work.cancelled():
        channel.send(Done(work.result()))
    await channel.flush()
    listening.cancel()
    sys.stdout.flush()
    # Python prints a traceback for a signal that comes while the loop is closing.
    asyncio.get_running_loop().remove_signal_handler(signal.SIGTERM)


async def _listen(job: Job, parent: Parent, work: asyncio.Task[object]) -> None:
    try:
        for command in job.backlog:
            parent.on_command(command)
        while (command := await parent.channel.receive()) is not None:
            parent.on_command(command)
        parent.on_stop()
    except Exception as error:  # the job would go on, and the parent would wait for its answer
        parent.channel.send(Done(_log_failure(job, error)))
        work.cancel()


async def _work(job: Job, parent: Parent) -> object:
    try:
        if output := job.output or job.log:
            with output.open("ab") as file:
                os.dup2(file.fileno(), sys.stderr.fileno())
            log_to(logging.StreamHandler())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        return await job.work(parent)
    except Exception as error:
        return _log_failure(job, error)


def _log_failure(job: Job, error: Exception) -> BanditfleetError:
    """Returns the error to send to the parent."""
    if isinstance(error, BanditfleetError):
        log.error("%s", error, exc_info=error.__cause__)
        return error
    log.error("Crashed.", exc_info=error)
    where = f"in {job.log}" if job.log else "above"
    return RunError(f"A process crashed with {error!r}. The details are {where}.")


def collect_rarely(machines: int = 0) -> None:
    """Run the garbage collector less often. By default it stalls a large fleet for seconds.

    It then does not run for the messages of one batch with this many machines, which all go again.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS + _OBJECTS_FOR_A_MACHINE * machines)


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
