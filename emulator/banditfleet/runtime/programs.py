"""A user's program as a device or a client: what it is told, and the child that stands beside it.

For a command, that child is its *host*. The host starts the program, applies its faults, and in the
end kills it along with every process that it has started. For a container, it is only a relay.
"""

import asyncio
import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import psutil

from banditfleet.runtime.children import Parent, log
from banditfleet.runtime.clients import as_started
from banditfleet.runtime.faults import SIGNALS
from banditfleet.runtime.logs import describe_exit, log_name
from banditfleet.runtime.readiness import ClientTerms, Ready
from banditfleet.runtime.relay import SHORT_KEEPALIVE_S, Relay
from banditfleet.runtime.relayed import DeviceTerms, Relayed
from banditfleet.scenario.faults import Fault, fault_event
from banditfleet.scenario.plans import Plan, Program
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.mqtt.endpoint import (
    ANY_CLIENT_ID,
    Endpoint,
    Tls,
    endpoint,
    is_loopback,
)
from banditfleet_core.mqtt.impairment import Wire
from banditfleet_core.protocol.topics import AGENT_USER
from banditfleet_core.service_log import printable
from banditfleet_core.streams import machine_seed

RELAY_PORT = 1883  # in a container, where the relay has loopback to itself and its device
STAND_IN_PASSWORD = "the-relay-has-the-real-one"
"""What a container device is given. A Compose file can then set it, and still hold no secret."""

SHORT_KEEPALIVE = {"BANDITFLEET_KEEPALIVE_S": str(SHORT_KEEPALIVE_S)}

_GRACE_S = 1.0  # between SIGTERM and SIGKILL; less than the fork server gives the host
_POLL_S = 0.005
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36  # from prctl(2)


@dataclass(frozen=True)
class ProgramSpec:
    id: str
    program: Program
    environment: dict[str, str] = field(repr=False)
    broker: Endpoint
    wire: Wire | None  # without one, the program connects straight to the broker
    note: str | None = None  # for the user
    terms: DeviceTerms | ClientTerms | None = None  # needed with a wire

    def with_short_keepalive(self) -> Self:
        """For a program behind a relay. A keepalive that the user gave stays."""
        return replace(self, environment=SHORT_KEEPALIVE | self.environment)


@dataclass(frozen=True)
class Exited:
    """A program has ended, and no fault ended it."""

    machine: str
    code: int
    how: str  # such as "exited with code 1"


def check_command(place: str, program: Program) -> None:
    """Raise `InputError` if the command or its folder does not exist."""
    name = program.command[0]
    if not program.cwd.is_dir():
        raise InputError(f"{place}: there is no folder {program.cwd} to run in; correct cwd.")
    if not shutil.which(program.cwd / name if "/" in name else name, path=_search_path()):
        where = f"in {program.cwd}" if "/" in name else "on the PATH"
        raise InputError(
            f'{place}: there is no executable "{printable(name)}" {where}. Name the program first '
            "and then each argument separately, as in: python porch.py."
        )


def _search_path() -> str:
    """It ends with our own programs, so `banditfleet` is found in any virtual environment."""
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def wire_of(plan: Plan, id: str) -> Wire:
    return Wire(plan.link(id), machine_seed(plan.seed, id))


def program_spec(
    id: str, program: Program, fleet: str, url: str, secret: str | None, wire: Wire | None
) -> ProgramSpec:
    """The program inherits none of our own variables, since they may name the fleet's secrets."""
    broker = endpoint(url, program.user(id), secret).resolved()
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
        told["NO_TLS"] = "1"  # the user has allowed this, or `endpoint` would have raised
    if broker.client_id != ANY_CLIENT_ID:
        told["CLIENT_ID"] = broker.client_id
    if os.environ.get("BANDITFLEET_KEEPALIVE_S"):
        told["KEEPALIVE_S"] = str(broker.keepalive_s)
    if broker.tls:
        if broker.tls.ca_file and not wire:
            told["CA_FILE"] = str(broker.tls.ca_file)
        broker = replace(broker, tls=Tls(broker.tls.ca_file))  # without our client certificate
    environment = {
        "PYTHONUNBUFFERED": "1",  # or a kill would lose the end of its log
        **{name: text for name, text in os.environ.items() if not name.startswith("BANDITFLEET_")},
        **{f"BANDITFLEET_{name}": text for name, text in told.items()},
        "PATH": _search_path(),
    }
    return ProgramSpec(id, program, environment, broker, wire, note)


def _agents_password(url: str, secret: str | None) -> str | None:
    login = endpoint(url, AGENT_USER, secret).find_login()
    return login.password if login else None


def needs_relay(plan: Plan, id: str) -> bool:
    """Whether the scenario does anything to a program's connection, or has to follow it."""
    has_faults = any(fault.touches_connection_of(id) for fault in plan.faults)
    return bool(has_faults or plan.link(id) or plan.programs[id].is_client)


def needs_timeouts(plan: Plan, id: str) -> bool:
    """Whether the scenario leaves a program on a dead connection."""
    return any(f.verb.needs_timeout and f.touches_connection_of(id) for f in plan.faults)


def container_relay(broker: Endpoint, wire: Wire) -> Relay:
    return Relay(broker, wire, port=RELAY_PORT, stand_in=STAND_IN_PASSWORD)


async def relay_job(
    broker: Endpoint, wire: Wire, terms: DeviceTerms | ClientTerms, parent: Parent
) -> None:
    """Receives each `Fault` on a container's link, and sends it back once it has taken effect."""
    relayed = Relayed(container_relay(broker, wire), terms, parent.channel.send)
    async with relayed.running():
        parent.on_command = relayed.handle
        parent.channel.send("listening")  # the back end then starts the user's container
        await asyncio.Event().wait()


async def program_job(spec: ProgramSpec, logs: Path, parent: Parent) -> Exited | None:
    """The host. It receives each `Fault`, and sends it back once it has taken effect."""
    log_file = logs / log_name(spec.program.user(spec.id))

    def note(text: str) -> int:
        """Log a line, and return where the program's own output goes on."""
        log.info("%s", text)
        return log_file.stat().st_size

    # None says to stop, and a number is the program's exit code.
    inbox: asyncio.Queue[Fault | Ready | int | None] = asyncio.Queue()
    parent.on_command, parent.on_stop = inbox.put_nowait, lambda: inbox.put_nowait(None)
    async with AsyncExitStack() as stack:
        environment, relayed = spec.environment, None
        if spec.wire and spec.terms:
            relay = Relay(spec.broker, spec.wire)
            relayed = Relayed(relay, spec.terms, parent.channel.send)
            await stack.enter_async_context(relayed.running())
            environment = environment | {"BANDITFLEET_BROKER": relay.url}
        stack.push_async_callback(_signal_until_gone, signal.SIGKILL)
        noted_at = note(f"Starting {shlex.join(spec.program.command)}")
        _start(spec, environment, inbox.put_nowait)
        while isinstance(message := await inbox.get(), Fault | Ready):
            if isinstance(message, Fault):
                text = f"{message.do} broker" if message.on_service else fault_event(message).text
                noted_at = note(f"Fault: {text}.")
            if isinstance(message, Ready) or message.touches_connection_of(spec.id):
                assert relayed
                relayed.handle(message)
            elif SIGNALS[message.do] == signal.SIGKILL:
                return None  # leaving the stack kills them all
            else:
                _signal(SIGNALS[message.do])
                parent.channel.send(message)
        if message is not None:
            return Exited(spec.id, message, describe_exit(message, log_file, noted_at))
        # The fork server sends SIGTERM to our own process group, and nobody should get it twice.
        _signal(signal.SIGTERM, but_group=os.getpgrp())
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
    command, environment = as_started(spec.program, environment)
    try:
        if folder := environment.get("BANDITFLEET_FOLDER"):
            Path(folder).mkdir(parents=True, exist_ok=True)
        process = subprocess.Popen(
            command,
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
