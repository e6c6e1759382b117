"""A user's program as a device: what it is told, and the process that hosts it.

The host starts the program, applies its faults, and ends it with all that it has started.
"""

import asyncio
import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from banditfleet.runtime.children import Parent, log
from banditfleet.runtime.machines import apply_to_link
from banditfleet.runtime.relay import Relay
from banditfleet.scenario.faults import Fault, fault_event
from banditfleet.scenario.plans import Program
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.mqtt.endpoint import (
    ANY_CLIENT_ID,
    KEEPALIVE_S,
    Endpoint,
    Tls,
    endpoint,
    is_loopback,
)
from banditfleet_core.mqtt.impairment import Wire
from banditfleet_core.protocol.topics import AGENT_USER, machine_user
from banditfleet_core.service_log import printable

_GRACE_S = 1.0  # between SIGTERM and SIGKILL; less than the fork server gives the host
_POLL_S = 0.005
_LAST_WORDS_BYTES = 300
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36  # from prctl(2)


@dataclass(frozen=True)
class ProgramSpec:
    id: str
    program: Program
    environment: dict[str, str] = field(repr=False)
    broker: Endpoint
    wire: Wire | None  # without one, the program connects straight to the broker
    note: str | None = None  # for the user


@dataclass(frozen=True)
class Exited:
    """From the host: the program has ended, and no fault ended it."""

    machine: str
    how: str


def check_command(place: str, program: Program) -> None:
    """Raise `InputError` if it plainly cannot be started."""
    if program.build and not (program.build / "Dockerfile").is_file():
        raise InputError(f"{place}: there is no Dockerfile in {program.build}; correct build.")
    if program.is_container:
        return
    name = program.command[0]
    if not program.cwd.is_dir():
        raise InputError(f"{place}: there is no folder {program.cwd} to run in; correct cwd.")
    if not shutil.which(program.cwd / name if "/" in name else name):
        where = f"in {program.cwd}" if "/" in name else "on the PATH"
        raise InputError(
            f'{place}: there is no executable "{printable(name)}" {where}. Name the program first '
            "and then each argument apart, as in: python porch.py."
        )


def program_spec(
    id: str, program: Program, fleet: str, url: str, secret: str | None, wire: Wire | None
) -> ProgramSpec:
    """The program inherits none of our own variables, since they may name the fleet's secrets."""
    broker = endpoint(url, machine_user(id), secret).resolved()
    told = {"ID": id, "FLEET": fleet, "BROKER": broker.url}
    login, note = broker.find_login(), None
    if login and login.password != _agents_password(url, secret):
        told |= {"USERNAME": login.username, "PASSWORD": login.password}
    elif login:
        note = (
            f"The program of {id} is not given the login in the environment, which is the agent's "
            "too. Let it bring its own, or set BANDITFLEET_SECRET_FILE."
        )
    if not (broker.tls or is_loopback(broker.host)):
        told["NO_TLS"] = "1"  # or `endpoint` would have refused the password
    if broker.client_id != ANY_CLIENT_ID:
        told["CLIENT_ID"] = broker.client_id
    if broker.keepalive_s != KEEPALIVE_S:
        told["KEEPALIVE_S"] = str(broker.keepalive_s)
    if broker.tls:
        broker = replace(broker, tls=Tls(broker.tls.ca_file))
        if broker.tls and broker.tls.ca_file and not wire:
            told["CA_FILE"] = str(broker.tls.ca_file)
    environment = {
        "PYTHONUNBUFFERED": "1",  # or a kill would take the end of its log with it
        **{name: text for name, text in os.environ.items() if not name.startswith("BANDITFLEET_")},
        **{f"BANDITFLEET_{name}": text for name, text in told.items()},
    }
    return ProgramSpec(id, program, environment, broker, wire, note)


def _agents_password(url: str, secret: str | None) -> str | None:
    login = endpoint(url, AGENT_USER, secret).find_login()
    return login.password if login else None


def log_name(id: str) -> str:
    return f"{machine_user(id):.240}.log"


async def program_job(spec: ProgramSpec, log_file: Path, parent: Parent) -> Exited | None:
    """It takes each `Fault` of the program, and sends it back once it has taken effect."""

    def note(text: str) -> int:
        log.info("%s", text)
        return log_file.stat().st_size

    # None says to stop, and a number is the program's exit code.
    inbox: asyncio.Queue[Fault | int | None] = asyncio.Queue()
    parent.on_command, parent.on_stop = inbox.put_nowait, lambda: inbox.put_nowait(None)
    async with AsyncExitStack() as stack:
        environment, relay = spec.environment, None
        if spec.wire:
            relay = await stack.enter_async_context(Relay(spec.broker, spec.wire))
            environment = environment | {"BANDITFLEET_BROKER": relay.url}
        stack.push_async_callback(_signal_until_gone, signal.SIGKILL)
        noted_at = note(f"Starting {shlex.join(spec.program.command)}")
        _start(spec, environment, inbox.put_nowait)
        while isinstance(message := await inbox.get(), Fault):
            noted_at = note(f"Fault: {fault_event(message).text}.")
            if message.do == "kill":
                return None
            if message.verb.acts_on == "process":
                _signal(signal.SIGSTOP if message.do == "freeze" else signal.SIGCONT)
            else:
                assert spec.wire
                assert relay
                apply_to_link(message, spec.wire, relay)
            parent.channel.send(message)
        if message is not None:
            return Exited(spec.id, describe_exit(message, log_file, noted_at))
        _signal(signal.SIGTERM, but_group=os.getpgrp())  # the fork server tells that one
        await _signal_until_gone(signal.SIGCONT)
        return None


def _start(spec: ProgramSpec, environment: dict[str, str], on_exit: Callable[[int], None]) -> None:
    def reap() -> None:
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == process.pid:
                    process.returncode = os.waitstatus_to_exitcode(child[1])
                    on_exit(process.returncode)

    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # even a daemon that it starts stays a descendant of ours
    asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, reap)
    try:
        process = subprocess.Popen(
            spec.program.command,
            cwd=spec.program.cwd,
            env=environment,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        raise RunError(
            f"Cannot start the command of {spec.id}: {error.strerror}. "
            "If it is a script, name its interpreter first."
        ) from None


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def _signal(number: signal.Signals, but_group: int | None = None) -> bool:
    """Signal the program and all that it has started. False if none of them is left."""
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) != but_group:
                process.send_signal(number)
    return bool(descendants)


async def _signal_until_gone(number: signal.Signals) -> None:
    give_up_at = time.monotonic() + _GRACE_S
    while _signal(number) and time.monotonic() < give_up_at:
        await asyncio.sleep(_POLL_S)


def describe_exit(code: int, log_file: Path, noted_at: int) -> str:
    """With the last line that the program has written since the host last did."""
    how = f"exited with code {code}" if code >= 0 else f"died of signal {-code}"
    lines = tail(log_file, min(log_file.stat().st_size - noted_at, _LAST_WORDS_BYTES))
    return f'{how}, and its log ends with "{lines[-1]}"' if lines else how


def tail(log_file: Path, size: int) -> list[str]:
    """The lines in its last `size` bytes, made safe for a terminal."""
    with log_file.open("rb") as file:
        file.seek(max(log_file.stat().st_size - size, 0))
        return [*map(printable, file.read(size).decode(errors="replace").strip().splitlines())]
