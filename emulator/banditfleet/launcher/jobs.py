"""What each kind of child process does, and what it and the launcher say to each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from banditfleet.hosting.agent import AgentHost, Ending
from banditfleet.hosting.machines import MachineSpec, serve_all, services
from banditfleet.launcher.child import Parent
from banditfleet.news import CovertProgress, News, Progress
from banditfleet.record.folder import claim
from banditfleet.scenario import Plan
from banditfleet_agent.conductor import Order
from banditfleet_agent.journal import Event
from banditfleet_broker.serving import BrokerSettings, serve
from banditfleet_core.endpoint import Endpoint
from banditfleet_core.messages import Decoder, End, Hello, Request


@dataclass(frozen=True)
class Listening:
    """From the broker."""

    port: int


@dataclass(frozen=True)
class Held:
    """From the agent: it has carried out its order, and waits after this round for the next."""

    round: int


@dataclass(frozen=True)
class Stop:
    """To the agent."""

    problem: str | None


@dataclass(frozen=True)
class Partition:
    """To a machine's process, which sends it back once it holds."""

    machine: str
    cut: bool


def warm_up() -> None:
    """Do once, before forking, what each machine would otherwise do for itself."""
    import concurrent.futures.thread  # noqa: F401
    import encodings.idna  # noqa: F401

    Decoder.of(Hello, End, Request)


async def broker(settings: BrokerSettings, parent: Parent) -> None:
    await serve(settings, lambda port: parent.channel.send(Listening(port)))


async def machines(
    specs: Sequence[MachineSpec], fleet: str, patience_s: float, parent: Parent
) -> None:
    hosted = services(specs, fleet, patience_s)

    def partition(command: Partition) -> None:
        link = hosted[command.machine].link
        link.cut() if command.cut else link.heal()
        parent.channel.send(command)

    parent.on_command = partition
    await serve_all(list(hosted.values()))


async def agent(
    plan: Plan, folder: Path, endpoint: Endpoint, fleet: str, patience_s: float, parent: Parent
) -> Ending:
    def watch(news: News) -> None:
        if not (isinstance(news, Progress | CovertProgress) and parent.channel.congested):
            parent.channel.send(news)

    def take(command: Order | Event | Stop) -> None:
        if isinstance(command, Order):
            host.obey(command)
        elif isinstance(command, Event):
            host.note(command)
        else:
            host.stop(command.problem)

    with claim(folder, plan) as record:
        host = AgentHost(record, endpoint, fleet, watch, patience_s=patience_s)
        host.on_hold = lambda round: parent.channel.send(Held(round))
        parent.on_command, parent.on_stop = take, host.stop
        return await host.run()
