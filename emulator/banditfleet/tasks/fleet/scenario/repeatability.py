"""Refusing users' code that would give one seed more than one result.

Such code either draws from a generator that the seed does not fix, or keeps state outside its
object. That state is lost when a machine restarts, and some ways of running share it between
machines. Both are found by behaviour: each policy and attack makes a few hundred pulls in a dry
run, twice, and the results must agree. A fault that no dry run reaches is not found.
"""

import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from banditfleet_agent.comparison.state import new_state, user_rules
from banditfleet_agent.evidence import new_evidence
from banditfleet_agent.roster import new_roster
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.protocol.messages import Hello, MessageError, Policy, Request
from banditfleet_core.usercode.loading import UserModules, digest
from banditfleet_machines import plaindata
from banditfleet_machines.custom import UserObject
from banditfleet_machines.emulated import BanditSettings, EmulatedBandit

_PULLS = 300  # in a dry run, besides one for each arm
_RESTARTS_AFTER = 1, 10, 40, 100, 200  # pulls
_CREATIONS, _CREATING_S = 20, 1.0  # a class is created so often, or for so long
_RULE_MACHINES = 5

_DRAW = "Draw from history.random in a class, and from the key in a file"
_KEEP = "Keep state in self in a class, and in turn.memory in a file"

_passed: set[tuple[object, ...]] = set()  # so that a sweep tries the same code out only once


class _Code(NamedTuple):
    role: str  # "policy", "attack" or "rule"
    name: str
    options: Mapping[str, Any]
    # One dry run, with restarts or without. It yields once it is set up, and then its results.
    play: Callable[[bool], Iterator[object]]


class _DryRun(NamedTuple):
    results: list[object]
    generators: list[str]  # the global ones that it used
    changed: list[str]  # globals, class attributes and default arguments


def check(agent: AgentSettings, bandits: Iterable[BanditSettings]) -> None:
    """Raise `InputError` for a policy, an attack or a rule that fails its dry runs."""
    modules, arms = agent.modules, len(agent.arms)
    with modules.importable():
        for code in _own_code(agent, bandits):
            key = modules.identity, code.role, code.name, repr(code.options), arms, agent.rounds
            if key not in _passed:
                _check_imports(code.name, modules)
                if not code.name.endswith(".py"):
                    _check_creation(code, modules, arms)
                _check_dry_runs(code, modules)
                _passed.add(key)


def _own_code(agent: AgentSettings, bandits: Iterable[BanditSettings]) -> Iterator[_Code]:
    """Each policy and attack gets a machine to itself, and an attack acts from the first pull."""
    for bandit in bandits:
        plain = BanditSettings(bandit.rewards, modules=bandit.modules)
        if policy := bandit.custom_policy:
            alone = replace(plain, custom_policy=policy)
            play = partial(_play_machine, alone, agent)
            yield _Code("policy", policy.name, policy.options, play)
        for _, noise in bandit.noises:
            if noise.attack and noise.is_custom:
                always = noise.model_copy(update={"after": 0, "budget": None})
                alone = replace(plain, noises=((0, always),))
                play = partial(_play_machine, alone, agent)
                yield _Code("attack", noise.attack, noise.options or {}, play)
    for name in agent.exclusion.extra_rules:
        yield _Code("rule", name, {}, partial(_play_rule, name, agent))


def _check_imports(name: str, modules: UserModules) -> None:
    first, second = modules.import_afresh(name), modules.import_afresh(name)
    if first != second and (differing := _differences(_shared_data(first), _shared_data(second))):
        raise InputError(
            f"{name} gives {differing[0]} another value each time it is imported, so a seed would "
            f"not fix the run. {_DRAW}"
        )


def _check_creation(code: _Code, modules: UserModules, arms: int) -> None:
    """Many times over, since two draws of a coin often agree."""
    give_up_at = time.monotonic() + _CREATING_S
    with suppress(RunError):  # the run itself reports that
        made = UserObject(code.name, modules, code.options, arms)
        first = digest(made.instance)
        for _ in range(_CREATIONS):
            made.start_afresh()
            if digest(made.instance) != first:
                raise InputError(
                    f"{code.name} is different each time it is created, so a seed would not fix "
                    "the run. Draw only from history.random. If an attribute such as a time "
                    "changes no result, leave it out in __getstate__"
                )
            if time.monotonic() > give_up_at:
                break


def _check_dry_runs(code: _Code, modules: UserModules) -> None:
    first = _dry_run(code, modules)
    # Another thread may happen to use a generator during one dry run, so it takes two.
    if first.generators and _dry_run(code, modules).generators:
        raise InputError(
            f"{code.name} draws from {first.generators[0]}, which no seed fixes. {_DRAW}"
        )
    if first.changed:
        raise InputError(
            f"{code.name} changes {first.changed[0]}, which a restart would lose and which "
            f"machines could share. {_KEEP}"
        )
    if first.results == _until_error(code.play(True)):
        return
    if first.results == _until_error(code.play(False)):
        raise InputError(f"{code.name} plays differently after its machine restarts. {_KEEP}")
    raise InputError(
        f"{code.name} gave two results for one seed. It may draw from a generator of its own, "
        f"read the clock, or keep state outside its object. {_DRAW}"
    )


def _dry_run(code: _Code, modules: UserModules) -> _DryRun:
    """Without restarts. Setting up is not watched, since a module may seed a global generator."""
    steps = code.play(False)
    results, watched = _until_error(islice(steps, 1)), modules.in_use(code.name)
    generators, data = _global_generators(), _shared_data(watched)
    results += _until_error(steps)
    used = _differences(generators, _global_generators())
    return _DryRun(results, used, _differences(data, _shared_data(watched)))


def _until_error(steps: Iterator[object]) -> list[object]:
    """An error is only a result here. The real run reports it, if it meets it too."""
    results = []
    try:
        for step in steps:
            results.append(step)
    except (RunError, MessageError) as error:
        results.append(str(error))
    return results


def _play_machine(
    settings: BanditSettings, agent: AgentSettings, restarts: bool
) -> Iterator[object]:
    """Play the agent's part for one machine. With `restarts`, a new one answers each request."""
    if own := settings.custom_policy:  # a copy calls the file's `exploration` and `memory` again
        settings = replace(settings, custom_policy=replace(own))
    arms, policy = len(agent.arms), Policy(name="custom" if own else "ct-ucb", exploration=2.0)
    hello = Hello(run="dry", arms=arms, rounds=agent.rounds, policy=policy, seed="1")
    bandit = EmulatedBandit(settings)
    bandit.join(hello)
    yield None
    rounds = _some_rounds(agent.rounds, _PULLS + arms)
    cuts = [0, *(pulls for pulls in _RESTARTS_AFTER if pulls < len(rounds)), len(rounds)]
    counts, sums, memo = [0] * arms, [0.0] * arms, None
    for start, end in pairwise(cuts):
        if restarts and start:
            bandit = EmulatedBandit(settings)
            bandit.join(hello)
        request = Request(
            run=hello.run,
            session=0,
            number=1,
            rounds=rounds[start:end],
            counts=counts,
            sums=sums,
            pulls=start,
            memo=memo,
        )
        reply = bandit.play(request)
        yield reply.commands, reply.pulled, reply.rewards
        memo = reply.memo
        for command, reward in zip(reply.commands, reply.rewards, strict=True):
            if reward is not None:
                counts[command] += 1
                sums[command] += reward


def _some_rounds(rounds: int, pulls: int) -> list[int]:
    """The run's first rounds, and then as many spread over the rest, for code that acts late."""
    if rounds <= pulls:
        return list(range(1, rounds + 1))
    early = pulls // 2
    late = np.linspace(early + 1, rounds, pulls - early, dtype=int)
    return [*range(1, early + 1), *late.tolist()]


def _play_rule(name: str, agent: AgentSettings, restarts: bool) -> Iterator[object]:
    """Ask a rule about a few machines with ever longer records. A rule has nothing to restart."""
    machines = agent.machines[:_RULE_MACHINES]
    exclusion = replace(agent.exclusion, extra_rules=[name], honest=1)
    small = replace(agent, machines=machines, h=1, exclusion=exclusion, policies={})
    state = new_state(small, new_evidence(small), new_roster(len(machines)))
    [rule], means = user_rules(small), np.linspace(0, 1, len(machines))[:, np.newaxis]
    yield None
    for pulls in np.geomspace(1, agent.rounds, _PULLS // len(machines), dtype=int):
        state.evidence.counts[:] = state.evidence.record_counts[:] = pulls
        state.evidence.sums[:] = state.evidence.record_sums[:] = pulls * means
        yield [rule.plain["holds"](state, machine) for machine in range(len(machines))]


def _global_generators() -> dict[str, bytes]:
    return {
        "Python's random module": digest(random.getstate()),
        "numpy.random": digest(np.random.get_state()),
    }


def _shared_data(modules: Iterable[ModuleType]) -> dict[str, bytes]:
    """The plain data in the modules' globals, class attributes and default arguments."""
    found = {}
    for module in modules:
        for name, value in _named_values(module, module.__name__, module.__name__):
            with suppress(TypeError, RecursionError):
                found[name] = digest(plaindata.dumps(value))
    return found


def _named_values(owner: object, name: str, module: str) -> Iterator[tuple[str, object]]:
    for key, member in list(vars(owner).items()):
        value = member.__func__ if isinstance(member, classmethod | staticmethod) else member
        if isinstance(value, FunctionType):
            yield f"a default argument of {name}.{key}", (value.__defaults__, value.__kwdefaults__)
        elif isinstance(value, type) and isinstance(owner, ModuleType):
            if value.__module__ == module:
                yield from _named_values(value, f"{name}.{key}", module)
        elif not key.startswith("__"):
            yield f"{name}.{key}", value


def _differences(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> list[str]:
    return [name for name in {**before, **after} if before.get(name) != after.get(name)]
