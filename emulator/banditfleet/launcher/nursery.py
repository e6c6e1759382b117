"""The launcher's hold on its child processes."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from banditfleet.launcher.channel import Channel
from banditfleet.launcher.child import Job


class Child:
    """`hear` gets each message from the process, and then None once the process is gone."""

    def __init__(
        self, name: str, channel: Channel, hear: Callable[["Child", Any], None], job: Job
    ) -> None:
        self.name, self.log = name, job.log
        self.pid: int | None = None  # known once the process has started
        self.gone = False
        self.send = channel.send
        self.send(job)
        self.listening = asyncio.create_task(self._listen(channel, hear))

    def signal(self, number: signal.Signals) -> None:
        if self.pid and not self.gone:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    async def _listen(self, channel: Channel, hear: Callable[["Child", Any], None]) -> None:
        try:
            async for message in channel:
                self.pid = self.pid or message
                hear(self, message)
            self.gone = True
            hear(self, None)
        finally:
            channel.close()


class Nursery:
    """No child outlives this context, nor the process that entered it."""

    def __init__(self, hear: Callable[[Child, Any], None]) -> None:
        self._hear = hear
        self._children: list[Child] = []

    async def __aenter__(self) -> Self:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._zygote = subprocess.Popen(
                [sys.executable, "-P", "-m", "banditfleet.launcher.zygote", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the launcher, which ends the run in order
                env={
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(
                        str(Path(entry).absolute()) for entry in sys.path
                    ),
                    "OPENBLAS_NUM_THREADS": "1",  # a process with threads cannot safely fork
                },
            )
        return self

    async def __aexit__(self, *_: object) -> None:
        self._control.close()
        for child in self._children:
            child.listening.cancel()
        await asyncio.to_thread(self._zygote.wait)

    async def start(self, name: str, job: Job) -> Child:
        ours, theirs = socket.socketpair()
        # If the zygote is gone, so is the other end, and the child is heard to be gone at once.
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._control, [b"+"], [theirs.fileno()])
        child = Child(name, await Channel.open(ours), self._hear, job)
        self._children.append(child)
        return child
