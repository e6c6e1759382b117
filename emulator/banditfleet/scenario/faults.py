"""The schedule of faults, checked so that each one can really happen."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from banditfleet.scenario.keys import FaultKeys, FleetKeys, Verb
from banditfleet.scenario.mistakes import ScenarioError
from banditfleet.scenario.names import suggest
from banditfleet_machines.noise import Noise

MAX_FAULTS = 100_000  # with a group's fault counted once for each member

SERVICES = ("broker", "agent")
UNDO = {"kill": "restart", "freeze": "thaw", "partition": "heal"}


@dataclass(frozen=True)
class Fault:
    """What happens to one target after round `at`. Only a service's fault has `for_s`."""

    at: int
    do: Verb
    target: str
    for_s: float | None = None
    noise: Noise | None = None


def schedule(
    keys: FleetKeys, named: Mapping[str, list[str]], devices: Set[str]
) -> tuple[Fault, ...]:
    """The faults in order. `named` gives the machines that each id or group stands for."""
    faults: list[Fault] = []
    down: dict[str, Fault] = {}
    for position, entry in sorted(enumerate(keys.faults), key=lambda pair: pair[1].at):
        key = f"faults.{position}"
        _check_entry(entry, key, keys.rounds)
        if entry.target in SERVICES:
            _check_service(entry, key, named)
            faults.append(Fault(entry.at, entry.do, entry.target, entry.for_s))
        else:
            for target in _machines(entry, key, named, devices):
                faults.append(Fault(entry.at, entry.do, target, noise=entry.noise))
                _follow(faults[-1], key, down)
        if len(faults) > MAX_FAULTS:
            raise ScenarioError("faults", f"a scenario has at most {MAX_FAULTS:,}; remove some")
    return tuple(faults)


def _check_entry(entry: FaultKeys, key: str, rounds: int) -> None:
    if entry.at >= rounds:
        raise ScenarioError(
            f"{key}.at", f"no round follows {entry.at:,}; lower it below rounds = {rounds:,}"
        )
    if entry.do == "set-noise" and entry.noise is None:
        raise ScenarioError(
            f"{key}.noise", 'is missing; add one, such as { kind = "defective", rate = 0.3 }'
        )
    if entry.do != "set-noise" and entry.noise is not None:
        raise ScenarioError(f"{key}.noise", 'goes only with do = "set-noise"; remove it')


def _check_service(entry: FaultKeys, key: str, named: Mapping[str, list[str]]) -> None:
    if entry.target in named:
        raise ScenarioError(
            f"{key}.target", f'"{entry.target}" is also the id of a machine; rename the machine'
        )
    if entry.do not in ("kill", "freeze"):
        raise ScenarioError(
            f"{key}.do", f'the {entry.target} takes "kill" or "freeze", and is back after for_s'
        )
    if entry.for_s is None:
        raise ScenarioError(
            f"{key}.for_s",
            f"is missing. No round is played while the {entry.target} is down, "
            "so say how many seconds that lasts",
        )


def _machines(
    entry: FaultKeys, key: str, named: Mapping[str, list[str]], devices: Set[str]
) -> list[str]:
    if entry.target not in named:
        fix = suggest(entry.target, [*SERVICES, *named])
        raise ScenarioError(f"{key}.target", f'there is no machine "{entry.target}"; {fix}')
    if not devices.isdisjoint(named[entry.target]):
        raise ScenarioError(
            f"{key}.target", f'"{entry.target}" is a real device; choose an emulated machine'
        )
    if entry.for_s is not None:
        raise ScenarioError(
            f"{key}.for_s",
            "is only for the broker and the agent; "
            "bring a machine back with restart, thaw or heal at a later round",
        )
    return named[entry.target]


def _follow(fault: Fault, key: str, down: dict[str, Fault]) -> None:
    """Keep track of who is `down`: a machine has one outage at a time, ended by its own verb."""
    if fault.do == "set-noise":
        return
    outage = down.pop(fault.target, None)
    if outage and fault.do != UNDO[outage.do]:
        raise ScenarioError(
            f"{key}.do",
            f'"{fault.target}" is still down from the {outage.do} at {outage.at:,}; '
            f"{UNDO[outage.do]} it first",
        )
    if fault.do in UNDO:
        down[fault.target] = fault
    elif not outage:
        cause = next(verb for verb, undo in UNDO.items() if undo == fault.do)
        raise ScenarioError(
            f"{key}.do", f'there is nothing to {fault.do}; {cause} "{fault.target}" first'
        )
