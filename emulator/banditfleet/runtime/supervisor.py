"""Starts a broker, an agent and machines as children, listens to them, and applies faults to them.

It knows no plan. `Launch` uses it for a run, and `check-device` for one program and its broker.
"""

import asyncio
import signal
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from banditfleet.runtime.brokers import Listening, broker_job, local_url
from banditfleet.runtime.children import Backend, Child, Done, Job, Work
from banditfleet.runtime.faults import SIGNALS, ends_outage, is_link_setting, takes_off_network
from banditfleet.runtime.flaws import LONGEST_NOTICE_S
from banditfleet.runtime.logs import describe_exit, log_name
from banditfleet.runtime.programs import Exited
from banditfleet.runtime.readiness import Heard, Ready
from banditfleet.scenario.faults import VERBS, Fault
from banditfleet_broker.listeners import BrokerSettings, bind, hand_over
from banditfleet_core.errors import BanditfleetError, RunError
from banditfleet_core.mqtt.endpoint import split_url
from banditfleet_core.protocol.topics import CLIENT_USER_PREFIX, machine_user

T = TypeVar("T")

_BROKER_START_S = 120.0
_PORT_FREE_S, _PORT_TRIES = 2.0, 200

Role = Literal["broker", "agent", "machines", "program", "relay"]
"""A "program" is the host of a user's command, and a "relay" stands beside a user's container."""


class RunOverError(Exception):
    """What was being waited for will not come, since the run has ended or is being stopped."""


@dataclass(frozen=True)
class Died:
    """A machine's or a client's child has exited, and no fault ended it."""

    text: str  # for the user
    program: Exited | None  # if it was a user's program that exited
    is_client: bool = False


@dataclass
class _State:
    """What the supervisor keeps about one child."""

    role: Role
    ids: Sequence[str]  # of its machines
    log: Path
    start_again: Callable[[], Awaitable[object]]
    is_client: bool
    replies: list[object] = field(default_factory=list)
    is_frozen: bool = False
    may_exit: bool = False
    has_died: bool = False

    @property
    def name(self) -> str:
        if not self.ids:
            return f"the {self.role}"
        return self.ids[0] + (f" and {len(self.ids) - 1} more" if len(self.ids) > 1 else "")


class Supervisor:
    """Close it before the back ends, or it would report each child that they end as a failure.

    `on_message` gets what the children send, and what their jobs return. It also gets a `Died`, or
    the `BanditfleetError`, when a machine's child fails. If the broker or the agent fails, the
    supervisor stops. A child that does not confirm a fault within `patience_s` stops it too.
    """

    def __init__(self, logs: Path, on_message: Callable[[object], None], patience_s: float) -> None:
        self.url = ""  # the broker's
        self.secret: str | None = None  # of a broker that this supervisor started
        self.broker: Child | None = None
        self.agent: Child | None = None
        self.hosts: dict[str, Child] = {}  # the child that each machine is in
        self.relayed: set[str] = set()  # add each program that connects through a relay
        self.have_heard: set[str] = set()  # the clients that a reading has reached
        self.stopping = False
        self.problem: str | None = None  # why it is stopping
        self.agent_is_done = False
        self._logs, self._on_message, self._patience_s = logs, on_message, patience_s
        self._states: dict[Child, _State] = {}
        self._listeners: dict[Child, asyncio.Task[None]] = {}
        self._link_settings: dict[str, dict[str, Fault]] = {}  # the latest, by machine and verb
        self._changed = asyncio.Event()

    async def aclose(self) -> None:
        for listener in self._listeners.values():
            listener.cancel()

    def has_died(self, id: str) -> bool:
        """Whether a machine is down, though no fault took it down."""
        return id in self.hosts and self._states[self.hosts[id]].has_died

    # Waiting

    def stop(self, problem: str | None = None) -> None:
        """Make every wait raise `RunOverError`. The first call decides the problem."""
        if not self.stopping:
            self.stopping, self.problem = True, problem
            self._changed.set()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition, which is tested again after each message from a child."""
        while not condition():
            if self.stopping or self.agent_is_done:
                raise RunOverError
            self._changed.clear()
            await self._changed.wait()

    async def unless_stopped(self, slow: Coroutine[Any, Any, T]) -> T:
        """Await it, but cancel it and raise `RunOverError` if the run stops first."""
        task = asyncio.create_task(slow)
        task.add_done_callback(lambda _: self._changed.set())
        try:
            await self.until(task.done)
        finally:
            task.cancel()
            await asyncio.wait([task])
        return task.result()

    async def wait_for_exit(self, child: Child, within_s: float) -> None:
        """Unlike the other waits, this one works while the run is stopping."""
        await asyncio.wait([self._listeners[child]], timeout=within_s)

    # Starting

    async def start(
        self, backend: Backend, role: Role, work: Work, ids: Sequence[str] = (), user: str = ""
    ) -> Child:
        """Start the agent, or a child for these machines. The broker has `start_broker`.

        A client counts as a machine here, and `user` is its name at the broker.
        """
        name = user or (machine_user(ids[0]) if ids else role)
        log = self._logs / log_name(name if role in ("program", "relay") else role)
        logged_bytes = log.stat().st_size if log.exists() else 0
        child = await self.unless_stopped(backend.start(Job(name, work, log)))
        start_again = partial(self.start, backend, role, work, ids, user)
        self._states[child] = _State(
            role, ids, log, start_again, is_client=user.startswith(CLIENT_USER_PREFIX)
        )
        self._listeners[child] = asyncio.create_task(self._listen(child, logged_bytes))
        self.hosts.update(dict.fromkeys(ids, child))
        if role == "agent":
            self.agent = child
        return child

    async def start_broker(self, backend: Backend, settings: BrokerSettings, url: str = "") -> None:
        """Returns once it accepts logins. Give `url` if its port is published under another."""
        self.broker = await self.start(backend, "broker", partial(broker_job, settings))
        listening = await self._reply(self.broker, _BROKER_START_S)
        settings = replace(settings, port=listening.port)  # a restart keeps the port
        self._states[self.broker].start_again = partial(self.start_broker, backend, settings, url)
        self.url, self.secret = url or local_url(settings), settings.secret

    # Clients

    async def until_ready(self, id: str, otherwise: str) -> None:
        """Wait until a client is ready. If it takes too long, stop with that problem."""
        child = self.hosts[id]
        child.send(Ready())
        await self._reply(child, self._patience_s, f"{otherwise} See {self._states[child].log}.")

    async def end_client(self, id: str, within_s: float) -> None:
        """Send it SIGTERM, and give it time to exit."""
        self._states[child := self.hosts[id]].may_exit = True
        await child.signal(signal.SIGTERM)
        await self.wait_for_exit(child, within_s)

    # Faults

    async def apply(self, fault: Fault) -> None:
        """Returns once it has taken effect. One with `for_s` has by then been undone again."""
        await self._act(fault)
        if fault.for_s is None or not fault.verb.undone_by:
            return
        target = self.target_of(fault) if fault.stops_broker else None
        port = await self._reserve_port() if target and target.gone and target.pid else None
        with port or nullcontext():
            with suppress(TimeoutError):
                async with asyncio.timeout(fault.for_s):
                    await self.until(lambda: False)
            if port:
                hand_over(port)
            await self._act(replace(fault, do=fault.verb.undone_by))

    async def _reserve_port(self) -> socket.socket | None:
        """Keep a killed broker's port from other runs. It refuses connections all the same.

        Mosquitto may hold it a moment longer than the child that started it.
        """
        address = split_url(self.url)
        for _ in range(_PORT_TRIES):
            with suppress(RunError):
                return bind(address.host, address.port)
            await asyncio.sleep(_PORT_FREE_S / _PORT_TRIES)
        return None

    def target_of(self, fault: Fault) -> Child:
        if not fault.on_service:
            return self.hosts[fault.target]
        service = self.agent if fault.target == "agent" else self.broker
        assert service
        return service

    async def _act(self, fault: Fault) -> None:
        if fault.verb.acts_on == "link":
            if fault.on_service:
                await self._change_links(self.hosts, fault)
            else:
                await self._change_link(self.hosts[fault.target], fault)
            return
        # A relay refuses connections from before the broker is killed, until it is back.
        relayed = self.relayed if fault.stops_broker else ()
        if fault.do == "kill":
            await self._change_links(relayed, fault)
        await self._change_process(self.target_of(fault), fault)
        if fault.verb.boots:
            await self._change_links(relayed, fault)

    async def _change_process(self, child: Child, fault: Fault) -> None:
        if fault.verb.boots:
            if not child.gone:
                await self._signal(child, replace(fault, do="kill"))
            await self._states[child].start_again()
        else:
            await self._signal(child, fault)
        if fault.verb.boots or ends_outage(fault):
            # The machine is back, and has lost or missed the changes to its link.
            for setting in self._link_settings.get(fault.target, {}).values():
                await self._hand_over(setting, self.hosts[fault.target])

    async def _signal(self, child: Child, fault: Fault) -> None:
        state, number, undo = self._states[child], SIGNALS[fault.do], fault.verb.undone_by
        ends_it = undo is not None and VERBS[undo].boots
        state.may_exit |= ends_it
        state.is_frozen = number == signal.SIGSTOP
        if state.role == "program":  # its host passes the signal on, and must itself stay awake
            await self._hand_over(fault, child)
        else:
            await self.unless_stopped(child.signal(number))
        if ends_it:
            await self.until(lambda: child.gone)

    async def _change_link(self, child: Child, fault: Fault) -> None:
        state = self._states[child]
        if is_link_setting(fault):
            self._link_settings.setdefault(fault.target, {})[fault.do] = fault
        if ends_outage(fault):
            await child.set_network(connected=True)
        if not state.is_frozen:
            await self._hand_over(fault, child)
        # The network goes last, so that the broker still sees the connection break. A child with
        # several machines stays on it for the others.
        if takes_off_network(fault) and len(state.ids) == 1:
            await child.set_network(connected=False)

    async def _change_links(self, ids: Iterable[str], fault: Fault) -> None:
        """Apply a fault on the broker to these machines' links, all at once."""
        children = {self.hosts[id] for id in ids if id in self.hosts}
        await self._hand_over(fault, *(c for c in children if not self._states[c].is_frozen))

    async def _hand_over(self, fault: Fault, *children: Child) -> None:
        """Have the children apply the fault, and wait until each has, or is gone."""
        for child in children:
            child.send(fault)
        for child in children:
            # A program's child confirms a heal only once the program has had time to notice.
            has_program = self._states[child].role != "machines"
            slow_s = LONGEST_NOTICE_S if has_program and fault.do == "heal" else 0
            await self._reply(child, self._patience_s + slow_s)

    async def _reply(self, child: Child, within_s: float, problem: str = "") -> Any:
        """Wait for its reply. None if a machine's child has gone, since the run then goes on."""
        state = self._states[child]
        hung = f"The process of {state.name} has hung for {within_s:g} s; its log is {state.log}."
        timer = asyncio.get_running_loop().call_later(within_s, self.stop, problem or hung)
        try:
            await self.until(lambda: state.replies or (child.gone and not self.stopping))
        finally:
            timer.cancel()
        return state.replies.pop() if state.replies else None

    # Listening

    async def _listen(self, child: Child, logged_bytes: int) -> None:
        """Handle its messages and its exit. Its log had `logged_bytes` before it started."""
        state = self._states[child]
        while (message := await child.receive()) is not None:
            if isinstance(message, Listening | Fault | Ready):
                state.replies.append(message)
            elif isinstance(message, Heard):
                self.have_heard.update(state.ids)
            elif isinstance(message, Done):
                self._on_done(state, message.result)
            else:
                self._on_message(message)
            self._changed.set()
        if not state.may_exit:
            program = None
            if state.role == "relay":
                code = await child.exit_code()
                program = Exited(state.name, code, describe_exit(code, state.log, logged_bytes))
            self._on_death(state, program)
        self._changed.set()

    def _on_done(self, state: _State, result: object) -> None:
        was_ended, state.may_exit = state.may_exit, True
        if isinstance(result, Exited):
            if not was_ended:
                self._on_death(state, result)
        elif isinstance(result, BanditfleetError) and not state.ids:
            self.stop(str(result))
        else:
            self.agent_is_done |= state.role == "agent"
            self._on_message(result)

    def _on_death(self, state: _State, program: Exited | None) -> None:
        # Once the run has ended any child may exit, but a client may yet fail on the last readings.
        has_failed = state.is_client and not (program and program.code == 0)
        state.has_died = has_failed or not self.agent_is_done
        if not state.has_died:
            return
        text = f"The process of {state.name} has died; its log is {state.log}."
        if program:
            what = "client" if state.is_client else "program of"
            text = f"The {what} {state.name} {program.how}. See {state.log}."
        if state.ids:
            self._on_message(Died(text, program, state.is_client))
        else:
            self.stop(text)
