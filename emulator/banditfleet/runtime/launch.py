"""One run of a plan over real processes or containers, from its start to its result."""

import asyncio
import math
import signal
from collections import Counter, deque
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from banditfleet.record.folder import LOGS, claim, new_folder
from banditfleet.result import Result, load
from banditfleet.runtime import PRELOADED, brokers, remote, services
from banditfleet.runtime.agent import Ending, Excuse, Held, Lose, Stop, agent_job
from banditfleet.runtime.capacity import check_capacity
from banditfleet.runtime.children import Backend, Child, Job, Parent, allow_open_files
from banditfleet.runtime.children.cluster import Away, Cluster, WorkerLost
from banditfleet.runtime.children.containers import Containers, check_docker
from banditfleet.runtime.children.processes import Processes
from banditfleet.runtime.clients import client_terms, client_variables, not_ready
from banditfleet.runtime.faults import is_link_setting
from banditfleet.runtime.machines import machine_spec, machines_job
from banditfleet.runtime.programs import (
    check_command,
    needs_relay,
    needs_timeouts,
    program_job,
    program_spec,
    relay_job,
    wire_of,
)
from banditfleet.runtime.relayed import Conduct, DeviceTerms
from banditfleet.runtime.supervisor import Died, RunOverError, Supervisor
from banditfleet.runtime.watchdog import Trouble, Watchdog
from banditfleet.scenario.faults import Fault, Outages, fault_event
from banditfleet.scenario.loading import check_own_code
from banditfleet.scenario.plans import Plan
from banditfleet.updates import Notice, Observer, Update, ignore
from banditfleet_agent.coordinator import RunUntil
from banditfleet_agent.dispatcher import Holdup
from banditfleet_agent.events import Back, FaultApplied, Unreachable
from banditfleet_broker import serving
from banditfleet_broker.listeners import BrokerSettings
from banditfleet_core.errors import BanditfleetError, InputError, RunError
from banditfleet_core.files import expanded
from banditfleet_core.mqtt.credentials import shared_secret
from banditfleet_core.mqtt.endpoint import endpoint
from banditfleet_core.names import listing
from banditfleet_core.protocol.topics import AGENT_USER, machine_topic

_AGENT_STOP_S = 10.0
_SLOW_BUILD_S = 10.0
_USUAL_CLIENT_S = 5.0
_LAST_READINGS_S = 1.0  # for the clients to deal with them
_CLIENT_STOP_S = 3.0


class Launch:
    """An async context manager. Inside it, rounds are played only by `advance` and `finish`.

    Each fault lands on an exact round: the agent holds while it is applied, and the next round
    waits for each machine and client that was brought back.

    Set `by_hand` if `apply` will be called. Every program then gets a relay, since any of them may
    get a fault on its link. `local` is the back end for the children that are processes here.
    With a `scheduler`, the emulated machines are on the workers of that Dask cluster.

    The run fails as soon as a device program among those `tested` does. `down_s` is the most that
    it waits for the reply of a machine that a fault holds down.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        broker: str = "embedded",
        out: Path | None = None,
        processes: int | None = None,
        listen: str | None = None,
        no_tls: bool = False,
        watch: Observer = ignore,
        by_hand: bool = False,
        compose: bool = False,
        scheduler: str | None = None,
        local: Processes | None = None,
        tested: Collection[str] = (),
        down_s: float = math.inf,
    ) -> None:
        if processes is not None and processes < 1:
            raise InputError(f"processes is {processes}. Give 1 or more.")
        if compose and scheduler is not None:
            raise InputError("The machines can be in containers or on a cluster. Drop one of them.")
        check_own_code(plan, dry_runs=False)
        for id, program in plan.programs.items():
            if not program.is_container:
                check_command(f"{program.key(id)}.command", program)
            elif not compose:
                raise InputError(
                    f'"{id}" is a container. Add --compose, or in Python compose=True.'
                )
        self.plan = plan
        self._cluster: Cluster | None = None
        self._access: remote.RemoteAccess | None = None  # from its workers to the broker
        if scheduler is not None:
            notice_s = plan.timing.deadline_s / 2
            self._cluster = Cluster(
                scheduler, remote.PRELOADED, self._on_message, notice_s=notice_s, no_tls=no_tls
            )
        self.own_broker = brokers.own_broker(
            plan, broker, listen, no_tls=no_tls, on_cluster=bool(self._cluster)
        )
        self.fleet = brokers.fleet_name(plan, shared_broker=self.own_broker is None)
        if compose:
            services.check_broker(self.own_broker)
            services.check_plan(plan)
        self.outages = Outages(started=(*plan.machine_ids, *plan.clients))
        self.before_start: Callable[[], None] = lambda: None
        """Called once there is a `supervisor`, before any child starts."""
        self.on_trouble: Callable[[Trouble], None] = lambda trouble: None
        """Called several times a second while a program keeps the run waiting."""
        self._fatal_loss: Lose | None = None  # the first failure of a program that is tested
        self._tested, self._down_s = tested, down_s
        self._hurried = [id for id in plan.programs if by_hand or needs_timeouts(plan, id)]
        self._lost: set[str] = set()  # the programs whose present silence has been reported
        self._shown: Counter[tuple[int, str | None, str]] = Counter()  # see `_show_now`
        self._broker, self._out, self._processes, self._watch = broker, out, processes, watch
        self._by_hand, self._compose, self._no_tls = by_hand, compose, no_tls
        self._local = local or Processes(PRELOADED)
        self._backend: Backend = self._local  # for all but the programs
        self._inner_url = broker  # where that back end's children find the broker
        self._schedule = deque(fault for fault in plan.faults if fault.needs_launcher)
        self.round = 0
        """The last round after which the agent has held."""
        self._is_held = False
        self._broker_has_fault = False
        self._ending: Ending | None = None
        self._client_problem: str | None = None
        self._were_ready: set[str] = set()  # the clients that have been, at some time
        self._has_played = False  # whether the agent has been told to play any round
        self._watch_error: Exception | None = None

    async def __aenter__(self) -> Self:
        self._make_room()
        async with AsyncExitStack() as stack:
            # The back ends close last. One for containers is added once it exists.
            backends = await stack.enter_async_context(AsyncExitStack())
            backends.push_async_callback(self._local.aclose)
            # These come first, so that a run that cannot start leaves no folder.
            await self._check_broker()
            await self._dry_run_own_code()
            if self._cluster:
                backends.push_async_callback(self._cluster.aclose)
                await self._join_cluster(self._cluster)
            self._claim_folder()
            timeout_s = self.plan.timing.start_timeout_s
            self.supervisor = Supervisor(self._logs, self._on_message, timeout_s)
            self._watchdog = Watchdog(self.plan, self._logs, self._tested)
            self.before_start()
            stack.push_async_callback(self.supervisor.aclose)
            with suppress(RunOverError):
                await self._start(backends)
            if self.supervisor.problem and not self.supervisor.agent:
                raise RunError(self.supervisor.problem)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    @property
    def culprit(self) -> str | None:
        """The tested program whose failure has ended the run."""
        loss, ending = self._fatal_loss, self._ending
        return loss.machine if loss and ending and ending.problem == loss.why else None

    @property
    def exited(self) -> set[str]:
        """The programs that are down, though no fault took them down."""
        return set(filter(self.supervisor.has_died, self.plan.programs))

    async def advance(self, until: float = math.inf, until_excluded: str | None = None) -> None:
        """Play up to a round or an exclusion, and apply the scenario's faults on the way.

        Raises `RunOverError` if the run ends first.
        """
        while True:
            next_fault_at = self._schedule[0].at if self._schedule else math.inf
            await self._run_until(min(until, next_fault_at), until_excluded)
            if self.round < next_fault_at:
                return
            while self._schedule and self._schedule[0].at == next_fault_at:
                self._show_now(self._schedule[0])
                await self._apply(self._schedule.popleft())

    async def apply(self, fault: Fault) -> None:
        """Apply a fault that is not in the scenario, and wait for any machine that is back."""
        await self._apply(fault)
        self._tell_agent(fault_event(fault))
        await self._run_until(self.round)

    async def finish(self) -> Result:
        """Play to the end, or until `supervisor.stop`. The result says so if the run failed."""
        with suppress(RunOverError):
            await self.advance()
        await self._stop_agent()
        await self._stop_clients()
        await self._stack.aclose()
        if self._watch_error:
            raise self._watch_error
        if self._ending:
            problem = self._ending.problem or self._client_problem
            return Result(self.folder, self.plan, self._ending.summary, problem)
        result = load(self.folder)  # the agent did not live to give a result
        if self.supervisor.problem and result.summary.outcome == "interrupted":
            failed = result.summary.model_copy(update={"outcome": "failed"})
            result = Result(self.folder, result.plan, failed, self.supervisor.problem)
        with suppress(BanditfleetError), claim(self.folder, self.plan) as record:
            record.write_summary(result.summary, final=result.finished)
        return result

    # Starting

    def _make_room(self) -> None:
        """Our own broker has an open file for each machine, and we have one for each child."""
        sizes = [] if self._cluster else [len(group) for group in self._groups()]
        check_capacity(machines=sum(sizes), processes=len(sizes))
        at_broker = len(self.plan.machine_ids) if self.own_broker else 0
        allow_open_files(max(at_broker, len(sizes) + len(self.plan.programs), *sizes))

    async def _check_broker(self) -> None:
        if not self.own_broker:
            await brokers.check_reachable(self._broker, self.fleet)
        elif self._compose:
            check_docker()
            serving.check(replace(self.own_broker, kind="embedded"))  # the image has Mosquitto
        else:
            serving.check(self.own_broker)

    async def _dry_run_own_code(self) -> None:
        """In a child, since the code may crash or hang. The run itself then reports that."""
        if not (self.plan.classes or self.plan.files):
            return
        child = await self._local.start(Job("dry-runs", partial(_dry_runs_job, self.plan)))
        limit_s = self.plan.timing.start_timeout_s
        try:
            done = await asyncio.wait_for(child.receive(), limit_s)
        except TimeoutError:
            await child.signal(signal.SIGKILL)
            text = (
                f"The dry runs of your own code took over {limit_s:g} s (start_timeout_s). The run "
                "goes on, but it was not checked that the seed fixes its result."
            )
            self._watch(Notice(text))
        else:
            if done and isinstance(done.result, InputError):
                raise done.result

    async def _join_cluster(self, cluster: Cluster) -> None:
        hosts = await cluster.connect(self._watch)
        self._access = remote.RemoteAccess(
            hosts, self.own_broker, self._broker, no_tls=self._no_tls
        )

    def _claim_folder(self) -> None:
        self.folder = expanded(self._out) if self._out else new_folder()
        with claim(self.folder, self.plan) as record:
            self.plan = record.plan
        # A container has another working folder, and mounts this one at its absolute path.
        self._children_folder = self.folder.resolve() if self._compose else self.folder
        self._logs = self._children_folder / LOGS

    async def _start(self, backends: AsyncExitStack) -> None:
        if not self.own_broker:
            self.supervisor.url = self._broker
        elif self._compose:
            await self._start_broker_in_container(self.own_broker, backends)
        else:
            await self.supervisor.start_broker(self._backend, self.own_broker)
            self._inner_url = self.supervisor.url
        if self._cluster and self._access:
            near = endpoint(self._inner_url, AGENT_USER, self.supervisor.secret)
            far = self._access.from_worker(near)
            check = partial(remote.check_reachable, far.host, far.port)
            await self.supervisor.unless_stopped(self._cluster.prepare(check))
        await self._start_agent()
        for id in self.plan.programs:
            await self._start_program(id)
        for ids in self._groups():
            await self._start_machines(ids)
        await self._until_held()
        await self._restore_faults()

    async def _start_broker_in_container(
        self, settings: BrokerSettings, backends: AsyncExitStack
    ) -> None:
        """Build the images first. From here on, `_backend` is the containers."""
        on_host = services.with_fixed_port(settings)
        ports = f"{on_host.host}:{on_host.port}:{services.PORT}"
        described = services.describe(self.plan, self._children_folder, ports, self._hurried)
        self._backend = containers = Containers(described)
        self._inner_url = services.BROKER_URL
        backends.push_async_callback(containers.aclose)
        slow = Notice("Building the images. The first time, that takes some minutes.")
        timer = asyncio.get_running_loop().call_later(_SLOW_BUILD_S, self._notify, slow)
        try:
            with TemporaryDirectory(prefix="banditfleet-") as folder:
                services.write_image(self.plan, Path(folder))
                await self.supervisor.unless_stopped(containers.prepare(Path(folder)))
        finally:
            timer.cancel()
        # Commands such as `inject` look for the secret on the host, under the published port.
        backends.enter_context(shared_secret(on_host.host, on_host.port, on_host.secret))
        inside = replace(on_host, host="0.0.0.0", port=services.PORT)
        await self.supervisor.start_broker(containers, inside, brokers.local_url(on_host))

    async def _start_agent(self) -> None:
        plan = self.plan
        as_agent = endpoint(self._inner_url, AGENT_USER, self.supervisor.secret)
        outage_s = sum(fault.for_s or 0 for fault in plan.faults)
        timeout_s = max(plan.timing.start_timeout_s, 10) + outage_s
        work = partial(agent_job, plan, self._children_folder, as_agent, self.fleet, timeout_s)
        await self.supervisor.start(self._backend, "agent", work)

    async def _start_program(self, id: str) -> None:
        supervisor, program, wire = self.supervisor, self.plan.programs[id], wire_of(self.plan, id)
        user, secret = program.user(id), supervisor.secret
        client = client_terms(self.plan, id, own_broker=bool(self.own_broker))
        terms = client or DeviceTerms(id, machine_topic(self.fleet, id, "request"))
        if program.is_container or self._by_hand or self._tested or needs_relay(self.plan, id):
            supervisor.relayed.add(id)
        if program.is_container:
            relaying = partial(relay_job, endpoint(self._inner_url, user, secret), wire, terms)
            await supervisor.start(self._backend, "relay", relaying, [id], user)
            return
        relayed = wire if id in supervisor.relayed else None
        spec = program_spec(id, program, self.fleet, supervisor.url, secret, relayed)
        told = client_variables(self.plan, id, self.folder) if client else {}
        spec = replace(spec, environment=spec.environment | told, terms=terms)
        if id in self._hurried:
            spec = spec.with_short_keepalive()
        if spec.note:
            self._notify(Notice(spec.note))
        hosting = partial(program_job, spec, self._logs)
        await supervisor.start(self._local, "program", hosting, [id], user)

    async def _start_machines(self, ids: list[str]) -> None:
        secret = self.supervisor.secret
        specs = [machine_spec(self.plan, id, self._inner_url, secret) for id in ids]
        if access := self._access:
            specs = [replace(spec, endpoint=access.from_worker(spec.endpoint)) for spec in specs]
        # Our own broker refuses a login only while it restarts. A user's broker would do it again.
        work = partial(machines_job, specs, self.fleet, retry_refusals=secret is not None)
        await self.supervisor.start(self._cluster or self._backend, "machines", work, ids)

    def _groups(self) -> list[list[str]]:
        """The emulated machines of each child. One that a fault will signal has its own."""
        ids = self.plan.emulated_ids
        signalled = {fault.target for fault in self._schedule if fault.verb.acts_on == "process"}
        shared = [id for id in ids if id not in signalled]
        count = min(self._processes or len(shared), len(shared))
        return [[id] for id in ids if id in signalled] + [shared[i::count] for i in range(count)]

    async def _restore_faults(self) -> None:
        """In a resumed run, skip the faults that are past, and apply those that still hold."""
        outages: dict[str, Fault] = {}  # each machine's latest, or the end of it
        settings: dict[tuple[str, str], Fault] = {}
        while self.round and self._schedule and self._schedule[0].at <= self.round:
            fault = self._schedule.popleft()
            if fault.starts_or_ends_outage:
                outages[fault.target] = fault
            elif is_link_setting(fault):
                settings[fault.target, fault.do] = fault
        for fault in *settings.values(), *(f for f in outages.values() if f.verb.undone_by):
            await self._apply(fault)

    # Playing

    async def _run_until(self, until: float, until_excluded: str | None = None) -> None:
        await self.supervisor.until(lambda: self._is_held and not self.supervisor.stopping)
        down = frozenset({*self.outages.down, *self.exited})
        started = frozenset(self.outages.started - down)
        self.outages.started.clear()
        clients = self.plan.clients
        await self._until_ready([id for id in clients if id in started])
        self._has_played |= until > self.round
        self._is_held = False
        machines = started.difference(clients), down.difference(clients)
        self._lost -= started
        if self._cluster:  # from the first of these on, the agent notices if they stop
            self._tell_agent(Excuse(frozenset()))
        self._tell_agent(RunUntil(until, until_excluded, *machines, self._down_s))
        await self._until_held()

    async def _until_ready(self, clients: list[str]) -> None:
        """No reading is published before they have subscribed."""
        for id in clients:
            waiting = asyncio.create_task(self._tell_of_slow_client(id))
            problem = not_ready(self.plan, id, again=id in self._were_ready)
            try:
                await self.supervisor.until_ready(id, problem)
            finally:
                waiting.cancel()
            self._were_ready.add(id)

    async def _tell_of_slow_client(self, id: str) -> None:
        what = f"The client {id} has not subscribed{' again' * (id in self._were_ready)}"
        for lateness in count(1):
            await asyncio.sleep(_USUAL_CLIENT_S)
            self.on_trouble(Trouble(id, what, lateness=lateness))
            if lateness == 2:
                self._notify(Notice(f"Still waiting for the client {id} to subscribe."))

    async def _until_held(self) -> None:
        await self.supervisor.until(lambda: self._is_held)

    async def _apply(self, fault: Fault) -> None:
        agent = self.supervisor.agent
        self._broker_has_fault = fault.stops_broker
        self._watchdog.follow(fault)
        await self.supervisor.apply(fault)
        self._broker_has_fault = False
        if self.supervisor.agent is not agent:  # it has just been restarted
            self._is_held = False
            if self._fatal_loss:  # its predecessor may have died before it heard of that
                self._tell_agent(self._fatal_loss)
            await self._until_held()
        self.outages.follow(fault)
        if fault.on_service:
            # The machines may have to reconnect, and none may miss a deadline for that.
            self.outages.started = set(self.supervisor.hosts) - set(self.outages.down)

    async def _stop_agent(self) -> None:
        """Have the agent write the summary so far, if it is still running."""
        if (agent := self.supervisor.agent) and not agent.gone and not self._ending:
            await agent.signal(signal.SIGCONT)
            agent.send(Stop(self.supervisor.problem))
            await self.supervisor.wait_for_exit(agent, _AGENT_STOP_S)

    async def _stop_clients(self) -> None:
        supervisor = self.supervisor
        started = (id for id in self.plan.clients if id in supervisor.hosts)
        up = [id for id in started if id not in self.outages.down]
        if up and self._has_played and not supervisor.problem:
            await asyncio.sleep(_LAST_READINGS_S)
            self._check_readers(up)
        await asyncio.gather(*(supervisor.end_client(id, _CLIENT_STOP_S) for id in up))

    def _check_readers(self, clients: list[str]) -> None:
        """A client that no reading has reached was not tested."""
        readers = (id for id in clients if self.plan.programs[id].reads_telemetry)
        unheard = [id for id in readers if id not in self.supervisor.have_heard]
        if unheard and self.plan.telemetry and not self._client_problem:
            self._client_problem = (
                f"No reading reached the client {listing(unheard)}. Check its filter against "
                f"{self.plan.telemetry.filter}, and that the broker allows those topics."
            )

    def _tell_agent(self, message: object) -> None:
        assert self.supervisor.agent
        self.supervisor.agent.send(message)

    # Listening

    def _on_message(self, message: object) -> None:
        match message:
            case Held(round):
                self.round, self._is_held = round, True
            case Ending():
                self._ending = message
            case BanditfleetError():
                self.supervisor.stop(str(message))
            case Died(text, is_client=True):  # it is what the run tests
                self._client_problem = self._client_problem or text
                self.supervisor.stop(text)
            case Died(program=program) if program and program.machine in self._tested:
                self._on_trouble(self._watchdog.on_exit(program.machine, program.how))
            case Died(text) if all(map(self.supervisor.has_died, self.plan.machine_ids)):
                self.supervisor.stop(f"{text} No machine is left.")
            case Died(text, program) if program:
                self._tell_agent(Lose(program.machine, text, has_exited=True))
            case Died(text):
                self._notify(Notice(text))
            case Away(children) if self.supervisor.agent:
                self._tell_agent(Excuse(frozenset(self._machines_in(children))))
            case WorkerLost(address, children):
                moving = listing(self._machines_in(children), most=5)
                self._notify(Notice(f"The worker {address} is lost. Starting {moving} on another."))
            case Conduct():
                self._watchdog.on_conduct(message)
            case Holdup():
                self._on_trouble(self._watchdog.on_holdup(message), ends_wait=True)
            case Unreachable(machine=id) if id not in (*self.outages.down, *self.exited):
                self._notify(message)
                self._on_trouble(self._watchdog.on_unreachable(message))
            case Back(machine=id):
                self._lost.discard(id or "")
                self._notify(message)
            case FaultApplied(round, target, text) if self._shown[round, target, text]:
                self._shown[round, target, text] -= 1
            case Notice(text) if self._broker_has_fault and self._inner_url in text:
                pass  # the agent does not know that this is meant, and advises starting the broker
            case _ if isinstance(message, Update):
                self._notify(message)

    def _machines_in(self, children: Collection[Child]) -> list[str]:
        hosts = self.supervisor.hosts if children else {}
        return [id for id, child in hosts.items() if child in children]

    def _on_trouble(self, trouble: Trouble | None, *, ends_wait: bool = False) -> None:
        if not trouble or self._fatal_loss:
            return
        self.on_trouble(trouble)
        id = trouble.machine
        if not trouble.is_certain or id in self._lost:
            return
        self._lost.add(id)
        if id in self._tested:
            self._fatal_loss = Lose(id, self._watchdog.account(trouble), fails_run=True)
            self._tell_agent(self._fatal_loss)
        elif trouble.flaw:
            text = f"{trouble} {trouble.flaw.fix}"
            if ends_wait:
                self._tell_agent(Lose(id, text))
            else:
                self._notify(Notice(text))

    def _show_now(self, fault: Fault) -> None:
        """The agent records a scheduled fault with the next batch, which may take a deadline."""
        event = fault_event(fault)
        self._shown[event.round, event.machine, event.text] += 1
        self._notify(event)

    def _notify(self, update: Update) -> None:
        try:
            self._watch(update)
        except Exception as error:
            self._watch_error = self._watch_error or error
            self.supervisor.stop()


async def _dry_runs_job(plan: Plan, parent: Parent) -> InputError | None:
    """Returns the refusal, since one that is raised would be logged as well."""
    try:
        check_own_code(plan)
    except InputError as refusal:
        return refusal
    return None
