"""Compiles the functions of a user's file, and tells our compiled code where they are."""

import re
from collections.abc import Hashable
from pathlib import Path
from threading import Lock
from types import FunctionType, ModuleType
from typing import Any, cast

import numba
from numba.extending import register_jitable

from banditfleet_agent.jit import checked, internals
from banditfleet_agent.jit.compiling import register_with_callees
from banditfleet_agent.jit.sources import HAND_COMPILED
from banditfleet_agent.jit.translating import translate
from banditfleet_core import distributions, streams
from banditfleet_core.errors import InputError
from banditfleet_core.registry import USER_STEPS, UserSteps, switch_of
from banditfleet_core.usercode.calling import is_users, names_in, read_only

# The random draws check their own arguments, and their integers are meant to wrap around.
_COMPILED_UNCHECKED = streams.__name__, distributions.__name__

_PLAINER_REASONS = {  # patterns in Numba's reasons, and what to say instead
    r"Function\(<(?:built-in )?(?:function|class) '?([\w.]+)[^>]*>\)": r"\1",
    r"of type Module\(<module '([\w.]+)'.*": r"of \1",
    r"of type (readonly )?memoryview.*": "of a sequence, which has only len and indexing",
    r"^'(\w+)'$": r"\1 is unknown here, or is a setting that is no number",
    r".*STORE_GLOBAL.*": "it changes a global",
    r".*OverloadSelector.*\((\w+?)(?:Type)?,\)": r"a global \1",
    r".*`@overload` has an unexpected type.*": "a call with arguments that it does not support",
}

_lock = Lock()  # a sweep's threads each link what they play
_dispatchers: dict[tuple[int, str], Any] = {}  # they keep the machine code alive


def link(steps: UserSteps, **samples: tuple[object, ...]) -> None:
    """Compile each named step that the file has, for arguments like the samples.

    A sample may be of another type than what the caller passes, if it is laid out alike: a record
    with other fields, or a memoryview for an array. The step cannot write to an array.
    """
    with _lock:
        for step, arguments in samples.items():
            if step in steps.checked:
                _link_step(steps, step, tuple(map(numba.typeof, map(read_only, arguments))))


def _link_step(steps: UserSteps, step: str, signature: tuple[Any, ...]) -> None:
    if linked := _dispatchers.get((steps.number, step)):
        if linked.signatures != [signature]:
            raise InputError(f"{steps.name}: a setting is now of another type; give each only one")
        return
    copies = CheckedCopies(has_numpy_integers=step == "holds")
    try:
        options: Any = checked.OPTIONS | {"forceinline": False, "no_cpython_wrapper": True}
        dispatcher = numba.njit(copies.of(cast(FunctionType, steps.checked[step])), **options)
        dispatcher.compile(signature)
    except Exception as error:  # Numba raises many kinds
        users = [each for each in copies.made if is_users(each)]
        raise InputError(_explain(steps.name, error, users)) from None
    _dispatchers[steps.number, step] = dispatcher
    steps.addresses[USER_STEPS.index(step)] = internals.address_of(dispatcher, signature)


class CheckedCopies:
    """Translates a function and all that it calls, so that the copies call each other."""

    def __init__(self, *, has_numpy_integers: bool = False) -> None:
        self._has_numpy_integers = has_numpy_integers
        self.made: dict[FunctionType, FunctionType] = {}  # by original

    def of(self, function: FunctionType) -> FunctionType:
        if function not in self.made:
            self.made[function] = function  # for the message, if translating fails
            copy = translate(function, has_numpy_integers=self._has_numpy_integers)
            self.made[function] = register_jitable(**checked.OPTIONS)(copy)
            self._replace_in(copy.__globals__, set(names_in(copy)))
        return self.made[function]

    def _replace_in(self, namespace: dict[str, Any], names: set[str]) -> None:
        """Replace the functions of these names, also in the modules that the names lead to."""
        for name in sorted(names & namespace.keys()):
            value = namespace[name]
            if isinstance(value, ModuleType):
                namespace[name] = module = ModuleType(value.__name__)
                vars(module).update(vars(value))
                self._replace_in(vars(module), names - {name})
            elif isinstance(value, FunctionType):
                namespace[name] = self._callable_version(value)
            elif callable(value) and isinstance(value, Hashable) and not isinstance(value, type):
                namespace[name] = checked.VERSIONS.get(value, value)

    def _callable_version(self, function: FunctionType) -> FunctionType:
        is_ours = (function.__module__ or "").startswith("banditfleet")
        if function in HAND_COMPILED or function.__module__ == checked.__name__:
            return function
        if function.__module__ in _COMPILED_UNCHECKED or switch_of(function):
            register_with_callees(function)
            return function
        return self.of(function) if is_ours or is_users(function) else function


def _explain(name: str, error: Exception, users: list[FunctionType]) -> str:
    """Numba's pages of text as one line: the user's line that it stopped at, and its reason."""
    text = re.sub(r"\x1b\[\d*m", "", str(error))
    files = {Path(each.__code__.co_filename).name for each in users}
    places = re.finditer(r'([^/"\s]+\.py)(?:", line | \()(\d+)', text)
    found = next((place for place in places if place[1] in files), None)
    place = f"{name}, line {users[0].__code__.co_firstlineno}" if users else name
    if found:
        place, text = f"{found[1]}, line {found[2]}", text[: found.end()]
    elif users and isinstance(error, numba.TypingError):  # it is in our check of the result
        return f"{place}: {users[0].__name__} returns no number; end each path with one"
    reason = re.split(r"Failed in nopython mode pipeline.*\n", text)[-1].strip().splitlines()[0]
    for pattern, plainer in _PLAINER_REASONS.items():
        reason = re.sub(pattern, plainer, reason)
    return (
        f"{place}: Numba cannot compile this: {reason.rstrip('.: '):.200}. "
        "Keep to numbers, arrays and math, or write it as a module:Class"
    )
