"""One run's containers and networks, driven from the host with the `docker` command."""

import asyncio
import os
import secrets
import shutil
import socket
import subprocess
from asyncio.subprocess import Process
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

from banditfleet_core.errors import RunError

LABEL = "banditfleet.run"

_CHECK_S = 30
_LAST_LINES = 12

# It waits until its standard input closes, which it does however the run ends, `kill -9` included.
_SWEEP = """
read -r _
docker rm --force --volumes $(docker ps --all --quiet --filter "label=$1")
docker network rm $(docker network ls --quiet --filter "label=$1")
"""


def check_docker() -> None:
    if not shutil.which("docker"):
        raise RunError("Containers need Docker. Install it, or leave out --compose.")
    try:
        subprocess.run(["docker", "version"], capture_output=True, check=True, timeout=_CHECK_S)
    except subprocess.SubprocessError:
        raise RunError(
            "Docker does not answer. Start it, and check that `docker version` works for you."
        ) from None


class Docker:
    """No container or network outlives this context, nor the process that entered it."""

    def __init__(self) -> None:
        self.name = f"banditfleet-{secrets.token_hex(4)}"
        self._label = f"{LABEL}={self.name}"
        self._numbers = count(1)
        self._attached: list[Process] = []

    async def __aenter__(self) -> Self:
        self._sweeper = subprocess.Popen(
            ["/bin/sh", "-c", _SWEEP, "sh", self._label],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._sweeper.stdin
        self._tether = self._sweeper.stdin
        return self

    async def __aexit__(self, *_: object) -> None:
        self._tether.close()
        await asyncio.to_thread(self._sweeper.wait)
        for process in self._attached:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def build(self, folder: Path) -> str:
        """The image's id. It has no tag, and so is kept only as Docker's build cache."""
        arguments = "build", "--quiet", "--force-rm", "--", str(folder.absolute())
        return (await self._run(arguments, {}, holds_sweep=False)).split()[-1]

    async def network(self, name: str, *, internal: bool) -> str:
        name = f"{self.name}-{name}"
        await self.call(
            "network", "create", f"--label={self._label}", f"--internal={internal}", name
        )
        return name

    async def create(
        self, name: str, arguments: Sequence[str], environment: Mapping[str, str] = {}
    ) -> str:
        """The container's name. Its environment stays off the command line, which all can see."""
        name = f"{self.name}-{name}-{next(self._numbers)}"
        options = f"--name={name}", f"--label={self._label}", "--init", "--interactive"
        variables = (f"--env={key}" for key in environment)
        await self._run(["create", *options, *variables, *arguments], environment, holds_sweep=True)
        return name

    async def attach(self, container: str, end: socket.socket | None, log: Path) -> Process:
        """Start it. The process that is returned carries its streams, and exits when it does."""
        with log.open("ab") as file:
            process = await asyncio.create_subprocess_exec(
                *("docker", "start", "--attach", "--interactive", container),
                stdin=end.fileno() if end else subprocess.DEVNULL,
                stdout=end.fileno() if end else file,
                stderr=file,
                start_new_session=True,
            )
        self._attached.append(process)
        return process

    async def has_started(self, container: str) -> bool:
        return await self.call("inspect", "--format={{.State.Status}}", container) != "created"

    async def call(self, *arguments: str) -> str:
        return await self._run(arguments, {}, holds_sweep=True)

    async def _run(
        self, arguments: Sequence[str], environment: Mapping[str, str], *, holds_sweep: bool
    ) -> str:
        """The sweep waits for a command that holds it, and so finds whatever that made."""
        process = await asyncio.create_subprocess_exec(
            "docker",
            *arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **environment},
            pass_fds=[self._tether.fileno()] if holds_sweep else [],
            start_new_session=True,  # Ctrl-C is for the launcher, which ends the run in order
        )
        try:
            output, errors = await process.communicate()
        except asyncio.CancelledError:
            if not holds_sweep:
                process.terminate()
            await process.wait()
            raise
        if process.returncode:
            lines = errors.decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
            raise RunError("\n".join([f"`docker {arguments[0]}` failed:", *lines]))
        return output.decode().strip()
