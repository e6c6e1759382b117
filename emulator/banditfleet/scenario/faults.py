"""Faults: the table of verbs, and the validator that scenarios and the pytest fixture share.

A new verb is a row in `VERBS`, and its action in `runtime/faults.py`.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from banditfleet_agent.events import Event, FaultApplied
from banditfleet_core.errors import InputError
from banditfleet_core.mqtt.impairment import Direction, Impairment
from banditfleet_core.names import suggest
from banditfleet_machines.noise import Noise

MAX_FAULTS = 100_000  # with a group's fault counted once for each member
MAX_OUTAGE_S = 86_400

SERVICES = ("broker", "agent")


class Verb(NamedTuple):
    """What a fault's `do` means, for all code that checks, draws or follows faults."""

    acts_on: Literal["process", "link", "noise", "verdict"]
    """The supervisor applies a fault on a process or a link. A machine changes its own noise, and
    the agent lifts a verdict, since both read the schedule from the plan."""
    undone_by: str | None = None  # the verb that brings its target back, if it takes it down
    services: tuple[str, ...] = ()  # those that can be its target, for `for_s` seconds
    boots: bool = False  # the target starts afresh, with nothing in memory
    returns_at_once: bool = False  # the target drops out briefly, and the next round waits for it
    needs_timeout: bool = False  # it leaves a dead connection, which only a timeout reveals
    needs: str | None = None  # the key of its required argument
    takes: str | None = None  # the key of its optional argument

    @property
    def interrupts(self) -> bool:
        return self.undone_by is not None or self.returns_at_once


VERBS = {
    "kill": Verb("process", undone_by="restart", services=SERVICES),
    "restart": Verb("process", boots=True),
    "freeze": Verb("process", undone_by="thaw", services=SERVICES),
    "thaw": Verb("process"),
    "partition": Verb("link", undone_by="heal", takes="direction"),
    "blackhole": Verb("link", undone_by="heal", services=("broker",), needs_timeout=True),
    "refuse": Verb("link", undone_by="heal", services=("broker",), takes="code"),
    "stall": Verb("link", undone_by="heal", services=("broker",), needs_timeout=True),
    "heal": Verb("link"),
    "disconnect": Verb("link", returns_at_once=True),
    "set-link": Verb("link", needs="link"),
    "set-noise": Verb("noise", needs="noise"),
    "readmit": Verb("verdict"),
}
OUTAGES = {do: verb.undone_by for do, verb in VERBS.items() if verb.undone_by}
UNDOES = {undo: [do for do in OUTAGES if OUTAGES[do] == undo] for undo in OUTAGES.values()}

REFUSAL_CODES = range(1, 6)  # of a CONNACK, in MQTT 3.1.1

_ARGUMENTS = {  # each with an example
    "noise": '{ kind = "defective", rate = 0.3 }',
    "link": "{ loss = 0.1 }, or {} for a sound link",
    "direction": '"to-agent"',
    "code": "3",
}


@dataclass(frozen=True)
class Fault:
    """What happens to one target after round `at`."""

    at: int
    do: str
    target: str
    for_s: float | None = None
    noise: Noise | None = None
    link: Impairment | None = None
    direction: Direction | None = None
    code: int | None = None

    @property
    def verb(self) -> Verb:
        return VERBS[self.do]

    @property
    def on_service(self) -> bool:
        """Whether its target is the broker or the agent. `check` allows `for_s` only for those."""
        return self.for_s is not None

    @property
    def stops_broker(self) -> bool:
        return self.on_service and self.target == "broker" and self.verb.acts_on == "process"

    def touches_connection_of(self, id: str) -> bool:
        if self.on_service:
            return self.target == "broker"
        return self.target == id and self.verb.acts_on == "link"

    @property
    def needs_launcher(self) -> bool:
        return self.verb.acts_on not in ("noise", "verdict")

    @property
    def starts_or_ends_outage(self) -> bool:
        """Whether it takes a machine down or brings one back."""
        return not self.on_service and (self.do in UNDOES or self.verb.undone_by is not None)


class Outages:
    """Follows a schedule of faults.

    `down` has each machine that is down now, with the fault that did it. `started` has those that
    were just brought back, which the next round waits for.
    """

    def __init__(self, started: Iterable[str] = ()) -> None:
        self.down: dict[str, Fault] = {}
        self.started = set(started)

    def follow(self, fault: Fault) -> None:
        if fault.verb.returns_at_once:
            self.started.add(fault.target)
        if not fault.starts_or_ends_outage:
            return
        if fault.verb.undone_by:
            self.down[fault.target] = fault
            self.started.discard(fault.target)
        else:
            del self.down[fault.target]
            self.started.add(fault.target)


class FaultError(InputError):
    """A mistake in a fault. Its arguments are the key, and the problem with its fix."""

    def __str__(self) -> str:
        return ": ".join(self.args)


class Targets(NamedTuple):
    """What a fault can be aimed at, besides the services."""

    named: Mapping[str, list[str]]  # each id and group, with the ids that it stands for
    devices: Collection[str]
    hardware: Collection[str]  # the devices that the run does not start
    clients: Collection[str]


def schedule(entries: Sequence[Fault], rounds: int, targets: Targets) -> tuple[Fault, ...]:
    """A scenario's faults in order, with a group's once for each member."""
    named = targets.named
    faults: list[Fault] = []
    outages = Outages()
    for position, entry in sorted(enumerate(entries), key=lambda pair: pair[1].at):
        try:
            if entry.at >= rounds:
                problem = f"no round follows {entry.at:,}; lower it below rounds = {rounds:,}"
                raise FaultError("at", problem)
            if entry.target in SERVICES and entry.target in named:
                problem = f'"{entry.target}" is also the id of a machine; rename the machine'
                raise FaultError("target", problem)
            for target in named.get(entry.target, [entry.target]):
                faults.append(fault := replace(entry, target=target))
                check(fault, targets, outages)
                outages.follow(fault)
        except FaultError as error:
            key, problem = error.args
            raise FaultError(f"faults.{position}.{key}", problem) from None
        if len(faults) > MAX_FAULTS:
            raise FaultError("faults", f"a scenario has at most {MAX_FAULTS:,}; remove some")
    return tuple(faults)


def check(fault: Fault, targets: Targets, outages: Outages) -> None:
    """Raise `FaultError` unless the fault can happen next."""
    for key, example in _ARGUMENTS.items():
        given = getattr(fault, key) is not None
        if key == fault.verb.needs and not given:
            raise FaultError(key, f"is missing; add one, such as {example}")
        if given and key not in (fault.verb.needs, fault.verb.takes):
            verbs = _either(do for do, verb in VERBS.items() if key in (verb.needs, verb.takes))
            raise FaultError(key, f"goes only with do = {verbs}; remove it")
    if fault.code is not None and not (type(fault.code) is int and fault.code in REFUSAL_CODES):
        raise FaultError("code", f"must be one of MQTT's, from 1 to 5, not {fault.code!r:.20}")
    if fault.target in targets.named:
        _check_machine(fault, targets, outages.down.get(fault.target))
    elif fault.target in SERVICES:
        _check_service(fault, targets)
    else:
        fix = suggest(str(fault.target), [*SERVICES, *targets.named])
        raise FaultError("target", f'there is no machine "{fault.target}"; {fix}')


def _check_machine(fault: Fault, targets: Targets, outage: Fault | None) -> None:
    """A machine has one outage at a time. Only the matching verb ends it, as thaw ends freeze."""
    id = fault.target
    if id in targets.clients and not fault.needs_launcher:
        raise FaultError("target", f'"{id}" is a client, which makes no readings; choose a machine')
    if id in targets.devices and fault.verb.acts_on == "noise":
        raise FaultError("target", f'"{id}" is a real device; choose an emulated machine')
    if id in targets.hardware and fault.verb.acts_on != "verdict":
        raise FaultError(
            "target", f'"{id}" is a real device; give it a command, or choose an emulated machine'
        )
    if fault.for_s is not None:
        raise FaultError(
            "for_s",
            "is only for the broker and the agent; "
            f"bring a machine back with {_either(UNDOES)} at a later round",
        )
    if (
        outage
        and (fault.starts_or_ends_outage or fault.verb.returns_at_once)
        and fault.do != outage.verb.undone_by
    ):
        raise FaultError(
            "do",
            f'"{id}" is still down from the {outage.do} at {outage.at:,}; '
            f"{outage.verb.undone_by} it first",
        )
    if not outage and fault.do in UNDOES:
        first = " or ".join(UNDOES[fault.do])
        raise FaultError("do", f'there is nothing to {fault.do}; {first} "{id}" first')


def _check_service(fault: Fault, targets: Targets) -> None:
    if fault.target not in fault.verb.services:
        verbs = _either(do for do, verb in VERBS.items() if fault.target in verb.services)
        raise FaultError("do", f"the {fault.target} takes {verbs}, and is back after for_s")
    if fault.verb.acts_on == "link" and targets.hardware:
        raise FaultError(
            "do",
            f'{fault.do} cannot reach the real device "{min(targets.hardware)}"; '
            'give it a command, or use "kill" or "freeze"',
        )
    if fault.for_s is None:
        raise FaultError(
            "for_s",
            f"is missing. No round is played while the {fault.target} is down, "
            "so say how many seconds that lasts, such as for_s = 0.5",
        )
    if not 0 <= fault.for_s <= MAX_OUTAGE_S:
        raise FaultError("for_s", f"must be from 0 to {MAX_OUTAGE_S:,}, not {fault.for_s:g}")


def _either(verbs: Iterable[str]) -> str:
    return " or ".join(f'"{verb}"' for verb in verbs)


def as_table(fault: Fault) -> dict[str, Any]:
    """As it is written under `[[faults]]`."""
    return {
        key: value.model_dump(mode="json", exclude_defaults=True)
        if isinstance(value, BaseModel)
        else value
        for key, value in vars(fault).items()
        if value is not None
    }


def fault_event(fault: Fault) -> Event:
    text = fault.do if fault.for_s is None else f"{fault.do} for {fault.for_s:g} s"
    if fault.noise is not None:
        text += f" to {describe_noise(fault.noise.model_dump(exclude_defaults=True))}"
    link = fault.link.model_dump(mode="json", exclude_defaults=True) if fault.link else None
    if link is not None:
        text += f" to {', '.join(f'{key} = {link[key]}' for key in link) or 'a sound one'}"
    if fault.direction:
        text += f", {fault.direction} only"
    if fault.code:
        text += f", with code {fault.code}"
    return FaultApplied(fault.at, fault.target, text, fault.do, link)


def describe_noise(noise: dict[str, object]) -> str:
    settings = [f"{key} = {value}" for key, value in noise.items() if key != "kind"]
    return ", ".join([str(noise.get("kind", "honest")), *settings])
