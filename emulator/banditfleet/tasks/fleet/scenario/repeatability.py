"""Refusing users' code that would give one seed more than one result.

Such code either draws from a generator that the seed does not fix, or keeps state outside its
object. That state is lost when a machine restarts, and some ways of running share it between
machines. Both are found by behaviour: each policy and attack makes a few hundred pulls in a dry
run, twice, and the results must agree.

Some signs are only a *doubt*: a global that changes may be a counter, or only a cache. Code that
raises a doubt gets more and longer dry runs. If any differ, it is refused, and the doubt says why.

A rule is also refused if it names a part of the `State` that the seed does not fix.
"""

import dis
import logging
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from banditfleet_agent.comparison.state import NOT_FOR_RULES, new_state, user_rules
from banditfleet_agent.evidence import new_evidence
from banditfleet_agent.roster import new_roster
from banditfleet_agent.settings import AgentSettings
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.protocol.messages import Hello, MessageError, Policy, Request
from banditfleet_core.registry import USER_STEPS
from banditfleet_core.usercode.calling import code_objects, names_in
from banditfleet_core.usercode.loading import UserModules, digest
from banditfleet_machines import plaindata
from banditfleet_machines.custom import UserObject
from banditfleet_machines.emulated import BanditSettings, EmulatedBandit

T = TypeVar("T")

_PULLS = 300  # in a dry run, besides one for each arm
_PULLS_IN_DOUBT = 20_000
_RESTARTS_AFTER = 1, 10, 40, 100, 200, *range(1_000, _PULLS_IN_DOUBT, 1_000)  # pulls
_REPEATS = 20  # of what may be the toss of a coin, since two tosses often agree
_CREATING_S = 1.0  # the longest time to spend on creating a class again and again
_RULE_MACHINES = 5
_CALLED_ONCE = "exploration", "memory", "prepare"  # a file's functions besides its steps

_GENERATORS = random.Random, np.random.RandomState, np.random.Generator
_MAKE_GENERATORS = random.Random, np.random.RandomState, np.random.default_rng

_DRAW = "Draw from history.random in a class, and from the key in a file"
_KEEP = "Keep state in self in a class, and in turn.memory in a file"

_passed: set[tuple[object, ...]] = set()  # so that a sweep tries the same code out only once


class _Code(NamedTuple):
    role: str  # "policy", "attack" or "rule"
    name: str
    options: Mapping[str, Any]
    play: Callable[[int, bool], Iterator[object]]
    """A dry run of so many pulls, with restarts or without. It yields once when it is set up."""

    @property
    def is_file(self) -> bool:
        return self.name.endswith(".py")

    def results(self, pulls: int = _PULLS, *, restarts: bool = False) -> list[object]:
        return _until_error(self.play(pulls, restarts))


class _DryRun(NamedTuple):
    results: list[object]
    generators: list[str]  # the global ones that it used
    changed: list[str]  # globals, class attributes and default arguments in the machine's own copy
    changed_for_all: list[str]  # the same, in a module that all machines of a process share


def check(agent: AgentSettings, bandits: Iterable[BanditSettings]) -> None:
    """Raise `InputError` for a policy, an attack or a rule that fails its dry runs."""
    modules, arms = agent.modules, len(agent.arms)
    with modules.importable():
        for code in _own_code(agent, bandits):
            # A file is tried with only one of its settings. With the others it must still compile,
            # and compiled code can neither read the clock nor change a global.
            setting = None if code.is_file else (repr(code.options), arms, agent.rounds)
            if (key := (modules.identity, code.role, code.name, setting)) not in _passed:
                if code.role == "rule":
                    user_rules(agent)  # loads it
                    _check_fields_read(code, modules)
                _check_code(code, modules, arms)
                _passed.add(key)


def play_watched(modules: UserModules, setting: str, play: Callable[[], list[T]]) -> list[T]:
    """Play whole runs, and refuse them if they depend on a global generator.

    This finds what the dry runs cannot: a library that draws only after many pulls. Another thread
    may have used the generator, so the runs are refused only if they differ when played again.
    Once they have agreed, no later runs of that `setting` are played twice.
    """
    before = _global_generators()
    runs = play()
    used = _differences(before, _global_generators())
    if used and (key := (modules.identity, setting)) not in _passed:
        if any(first != second for first, second in zip(runs, play(), strict=False)):
            raise InputError(
                f"One of your classes, or a library that it calls, draws from {used[0]}, which no "
                f"seed fixes. {_DRAW}"
            )
        _passed.add(key)
    return runs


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


def _check_code(code: _Code, modules: UserModules, arms: int) -> None:
    doubts = [*_compare_imports(code, modules), *_compare_creations(code, modules, arms)]
    first = _dry_run(code, modules)
    # Another thread may happen to use a generator during one dry run, so it takes two.
    if first.generators and _dry_run(code, modules).generators:
        raise InputError(
            f"{code.name} draws from {first.generators[0]}, which no seed fixes. {_DRAW}"
        )
    if first.changed_for_all:
        raise InputError(
            f"{code.name} changes {first.changed_for_all[0]}, which a restart would lose and which "
            f"machines could share. {_KEEP}"
        )
    doubts += (f"changes {name}, which a restart would lose. {_KEEP}" for name in first.changed)
    doubts += _find_draws(code, modules)
    if doubts and not _always_plays_alike(code, first.results):
        raise InputError(f"{code.name} {doubts[0]}")
    if first.results != code.results(restarts=True):
        if first.results == code.results():
            raise InputError(f"{code.name} plays differently after its machine restarts. {_KEEP}")
        raise InputError(
            f"{code.name} gave two results for one seed. It may draw from a generator of its own, "
            f"read the clock, or keep state outside its object. {_DRAW}"
        )
    if first.changed:
        logging.getLogger("banditfleet").warning(
            "%s changes %s, which a restart would lose. That made no difference in a dry run, but "
            "keep it in self unless it is only a cache or a log.",
            code.name,
            first.changed[0],
        )


def _always_plays_alike(code: _Code, first: list[object]) -> bool:
    if any(code.results() != first for _ in range(_REPEATS)):
        return False
    return code.results(_PULLS_IN_DOUBT) == code.results(_PULLS_IN_DOUBT, restarts=True)


def _compare_imports(code: _Code, modules: UserModules) -> Iterator[str]:
    """Yields a doubt for each global that differs between two imports."""
    first, second = modules.import_afresh(code.name), modules.import_afresh(code.name)
    for name in _differences(_module_data(first), _module_data(second)) if first != second else ():
        doubt = f"gives {name} another value each time it is imported. {_DRAW}"
        if code.is_file:  # all its dry runs would use one import
            raise InputError(f"{code.name} {doubt}")
        yield doubt


def _compare_creations(code: _Code, modules: UserModules, arms: int) -> Iterator[str]:
    """Yields a doubt if new objects of a class differ, and refuses it if their generators do."""
    if code.is_file:
        return
    doubt = f"is different each time it is created, so a seed would not fix the run. {_DRAW}"
    give_up_at = time.monotonic() + _CREATING_S
    with suppress(RunError):  # the run itself reports that
        made = UserObject(code.name, modules, code.options, arms)
        first, generators = digest(made.instance), _own_generators(made.instance)
        for _ in range(_REPEATS):
            made.start_afresh()
            if _own_generators(made.instance) != generators:
                raise InputError(f"{code.name} {doubt}")
            if digest(made.instance) != first:
                yield doubt
            if time.monotonic() > give_up_at:
                break


def _dry_run(code: _Code, modules: UserModules) -> _DryRun:
    """Without restarts. Setting up is not watched, since a module may seed a global generator."""
    steps = code.play(_PULLS, False)
    results, watched = _until_error(islice(steps, 1)), modules.in_use(code.name)
    if code.name.startswith("__main__:"):
        watched = [_part_of_notebook(watched[0], _functions(code, modules)), *watched[1:]]
        if held := modules.held.get(code.name):  # one from inside a function is no global
            setattr(watched[0], held.__name__, held)
    # Each machine has its own copy of a class's modules, if they lie beside the scenario.
    own = [each for each in watched if not code.is_file and each.__name__ in modules.paths]
    shared = [each for each in watched if each not in own]

    def look() -> tuple[dict[str, bytes], ...]:
        return _global_generators(), _module_data(own), _module_data(shared)

    before = look()
    results += _until_error(steps)
    return _DryRun(results, *map(_differences, before, look()))


def _part_of_notebook(notebook: ModuleType, functions: list[FunctionType]) -> ModuleType:
    """Its classes, and the globals that these functions name. The rest may be large, or in use."""
    named = {name for each in functions for name in names_in(each)}
    part = ModuleType(notebook.__name__)
    for name, value in list(vars(notebook).items()):
        if name in named or isinstance(value, type):
            setattr(part, name, value)
    return part


def _find_draws(code: _Code, modules: UserModules) -> Iterator[str]:
    """Refuse a draw from a global generator even in a branch that no dry run takes.

    Yields a doubt where the text cannot tell, as for a generator with no seed that is a default.
    """
    for function in _functions(code, modules):
        for step, used in _instructions(function):
            place = _place(function, step)
            if isinstance(getattr(used, "__self__", None), random.Random | np.random.RandomState):
                raise InputError(
                    f"{code.name} draws from a global generator ({place}), which no seed fixes. "
                    f"{_DRAW}"
                )
            if step.opname == "CALL" and any(used is each for each in _MAKE_GENERATORS):
                yield f"makes a generator with no seed ({place}). {_DRAW}"
            if step.opname == "IMPORT_NAME" and step.argval.startswith(("random", "numpy")):
                yield f"gave two results for one seed, and imports {step.argval} ({place}). {_DRAW}"


def _check_fields_read(code: _Code, modules: UserModules) -> None:
    """Refuse a rule that names a field of `NOT_FOR_RULES`, in any branch.

    A method, or an attribute of a global, is no field of the state: `math.log` is allowed.
    """
    for function in _functions(code, modules):
        has_getattr = "getattr" in names_in(function)
        for (_, owner), (step, _) in pairwise(_instructions(function)):
            is_method = "NULL|self" in step.argrepr  # before Python 3.12, it is a LOAD_METHOD
            is_field = step.opname == "LOAD_ATTR" and owner is None and not is_method
            is_text = step.opname == "LOAD_CONST" and isinstance(step.argval, str)
            if (is_field or (is_text and has_getattr)) and step.argval in NOT_FOR_RULES:
                raise InputError(
                    f"{code.name} reads state.{NOT_FOR_RULES[step.argval]} "
                    f"({_place(function, step)}), which can differ between two runs of one seed. "
                    "Judge by other fields, such as the counts, sums and repeats of state.evidence"
                )


def _place(function: FunctionType, step: dis.Instruction) -> str:
    line = step.positions and step.positions.lineno
    return f"{Path(function.__code__.co_filename).name}, line {line}"


def _functions(code: _Code, modules: UserModules) -> list[FunctionType]:
    """A file's steps or a class's methods, and the functions of its modules that they name."""
    in_use = modules.in_use(code.name)
    if code.is_file:
        members = [vars(in_use[0]).get(name) for name in (*USER_STEPS, *_CALLED_ONCE)]
    else:
        cls = modules.held.get(code.name) or getattr(in_use[0], code.name.partition(":")[2])
        bases = cls.__mro__
        members = [getattr(each, "__func__", each) for b in bases for each in vars(b).values()]
    functions = [each for each in members if isinstance(each, FunctionType)]
    packages = {module.__name__.partition(".")[0] for module in in_use}
    for function in functions:
        for _, used in _instructions(function):
            is_new = isinstance(used, FunctionType) and used not in functions
            if is_new and (used.__module__ or "").partition(".")[0] in packages:
                functions.append(used)
    return functions


def _instructions(function: FunctionType) -> Iterator[tuple[dis.Instruction, Any]]:
    """Each instruction, and the global that it loads or that it calls with no arguments.

    For `np.random.rand`, that is the function and not only the module `np`.
    """
    used = None
    for code in code_objects(function):
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_GLOBAL":
                used = function.__globals__.get(step.argval)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(used, ModuleType):
                used = getattr(used, step.argval, None)
            elif step.opname not in ("PUSH_NULL", "PRECALL", "CALL") or step.arg:
                used = None
            yield step, used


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
    settings: BanditSettings, agent: AgentSettings, pulls: int, restarts: bool
) -> Iterator[object]:
    """Play the agent's part for one machine. With `restarts`, a new one answers each request."""
    if own := settings.custom_policy:  # a copy calls the file's `exploration` and `memory` again
        settings = replace(settings, custom_policy=replace(own))
    arms, policy = len(agent.arms), Policy(name="custom" if own else "ct-ucb", exploration=2.0)
    hello = Hello(run="dry", arms=arms, rounds=agent.rounds, policy=policy, seed="1")
    bandit = EmulatedBandit(settings)
    bandit.join(hello)
    yield None
    rounds = _some_rounds(agent.rounds, pulls + arms)
    cuts = [0, *(cut for cut in _RESTARTS_AFTER if cut < len(rounds)), len(rounds)]
    counts, sums, memo = [0] * arms, [0.0] * arms, None
    for start, end in pairwise(cuts):
        if restarts and start and bandit.can_restart:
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


def _play_rule(name: str, agent: AgentSettings, pulls: int, restarts: bool) -> Iterator[object]:
    """Ask a rule about a few machines with ever longer records. A rule has nothing to restart."""
    machines = agent.machines[:_RULE_MACHINES]
    exclusion = replace(agent.exclusion, extra_rules=[name], honest=1)
    small = replace(agent, machines=machines, h=1, exclusion=exclusion, policies={})
    state = new_state(small, new_evidence(small), new_roster(len(machines)))
    [rule], means = user_rules(small), np.linspace(0, 1, len(machines))[:, np.newaxis]
    yield None
    for count in np.geomspace(1, agent.rounds, pulls // len(machines), dtype=int):
        state.evidence.counts[:] = state.evidence.record_counts[:] = count
        state.evidence.sums[:] = state.evidence.record_sums[:] = count * means
        yield [rule.plain["holds"](state, machine) for machine in range(len(machines))]


def _global_generators() -> dict[str, bytes]:
    return {
        "Python's random module": digest(random.getstate()),
        "numpy.random": digest(np.random.get_state()),
    }


def _own_generators(instance: object) -> bytes:
    attributes = getattr(instance, "__dict__", {}).values()
    return digest([each for each in attributes if isinstance(each, _GENERATORS)])


def _module_data(modules: Iterable[ModuleType]) -> dict[str, bytes]:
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
