"""The life of a child process: take a job from the launcher, do it, and say how it went."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from banditfleet.hosting.logs import log_to
from banditfleet.launcher.channel import Channel
from banditfleet_core.errors import BanditfleetError, RunError

log = logging.getLogger("banditfleet")


class Parent:
    """A job's view of the launcher. A job sets the callbacks that it wants."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.on_command: Callable[[Any], None] = lambda command: None
        self.on_stop: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class Job:
    work: Callable[[Parent], Awaitable[object]]
    log: Path


@dataclass(frozen=True)
class Done:
    """A child's last word: what its job returned, or the error that ended it."""

    result: object


def main(end: socket.socket) -> None:
    asyncio.run(_live(end))


async def _live(end: socket.socket) -> None:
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
