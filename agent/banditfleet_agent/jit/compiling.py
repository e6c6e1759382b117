"""Compiles plain functions with Numba, together with all that they call, and caches them on disk.

They call users' code through its address, so editing a user's file never compiles them again.
"""

import hashlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.extending import overload, register_jitable

from banditfleet_agent.jit import internals
from banditfleet_core import streams
from banditfleet_core.registry import Switch, switch_of
from banditfleet_core.usercode.calling import call_back, names_in

F = TypeVar("F", bound=Callable[..., Any])

# Our functions guard their own divisions, and a test for zero before each one would cost time.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
_TYPES = {int: types.int64, float: types.float64, bool: types.boolean}

HAND_COMPILED = streams.wrap, call_back, *internals.LANE_FUNCTIONS
"""The functions that have a compiled version of their own, and are not compiled from source."""


def compiled(function: F, *, allocates: bool = True) -> F:
    """`function`, and every plain function that it calls, as machine code that releases the GIL.

    It is compiled when first called. Code that creates no array can say `allocates=False`, and is
    then spared all reference counting.
    """
    assert isinstance(function, FunctionType)
    register_with_callees(function)
    # Numba renews its cache only when the file of the function itself changes. The cache is named
    # after the function, so we add a digest of all the code that it reaches to that name.
    entry = FunctionType(function.__code__, function.__globals__)
    entry.__qualname__ += "_" + _digest(function)
    options: Any = _OPTIONS | {"nogil": True}
    if not allocates:
        options |= internals.NO_REFERENCE_COUNTING
    dispatcher: Any = numba.njit(entry, **options)
    # Numba caches beside the source, or else in the user's cache folder. It raises if neither
    # is writable, and then each process compiles for itself.
    with suppress(RuntimeError):
        dispatcher.enable_caching()
    return cast(F, dispatcher)


def compiled_for(function: F, *arguments: object) -> F:
    """A function that creates no array, compiled or loaded right now for arguments like these.

    Pass it no other types. It does not check them, since that would cost more than most calls do.
    """
    dispatcher: Any = _compiled_once(function)
    signature = tuple(map(numba.typeof, arguments))
    if not (signature in dispatcher.signatures or internals.load_from_cache(dispatcher, signature)):
        _announce_compiling()
    return cast(F, dispatcher.compile(signature))


_compiled_once = cache(partial(compiled, allocates=False))


@cache
def _announce_compiling() -> None:
    log = logging.getLogger("banditfleet.compiling")
    log.info("Compiling the exclusion rules. Later runs load them from a cache.")


def register_with_callees(function: FunctionType) -> None:
    """Let compiled code call `function`, which stays a plain function for Python."""
    for each in _reached_from(function):
        _register(each)


def _values_used_by(function: FunctionType) -> Iterator[object]:
    """The globals that a function names, directly or as `module.name`. For a switch, its cases."""
    if switch := switch_of(function):
        yield from switch.cases
        return
    names = names_in(function)
    for used in map(function.__globals__.get, names):
        yield from map(vars(used).get, names) if isinstance(used, ModuleType) else [used]


def _reached_from(function: FunctionType) -> list[FunctionType]:
    """`function` and all that it calls, directly or not, as far as Numba compiles their source."""
    reached = [function]
    for each in reached:
        for used in _values_used_by(each):
            if isinstance(used, FunctionType) and used not in (
                *reached,
                *HAND_COMPILED,
            ):
                reached.append(used)
    return reached


def _digest(function: FunctionType) -> str:
    """Of all the code and the constants that `function` reaches, and of how we compile them."""
    digest = hashlib.sha256()
    for module in sys.modules[__name__], internals:
        digest.update(inspect.getsource(module).encode())
    for each in _reached_from(function):
        code = each.__code__
        digest.update(code.co_code + repr((code.co_consts, code.co_names)).encode())
        for used in _values_used_by(each):
            if isinstance(used, int | float | tuple):
                digest.update(repr(used).encode())
            elif isinstance(used, FunctionType):  # the order of a switch's cases matters
                digest.update(f"{used.__module__}.{used.__name__}".encode())
    return digest.hexdigest()[:16]


@cache
def _register(function: FunctionType) -> None:
    options: Any = _OPTIONS | {"forceinline": True}
    if switch := switch_of(function):
        code = _as_chain_of_ifs(switch)
        overload(function, jit_options=options)(lambda number, *arguments: code)
    else:
        register_jitable(**options)(function)


def _as_chain_of_ifs(switch: Switch) -> Any:
    """Numba cannot index a tuple of functions, so this writes out one `if` for each case.

    A number beyond the cases is the address of a `UserSteps`' table of addresses.
    """
    cases, place = len(switch.cases), f"number + {8 * switch.slot}"
    lines = [
        "def call(number, *arguments):",
        f"    if number >= {cases} and read_address({place}):",
        f"        return call_by_address(read_address({place}), arguments)",
        *(f"    if number == {n}: return case_{n}(*arguments)" for n in range(1, cases)),
        "    return case_0(*arguments)" if cases else "    raise LookupError",
    ]
    names = {
        "__name__": __name__,
        "read_address": internals.read_address,
        "call_by_address": internals.caller_by_address(_TYPES[switch.returns]),
        **{f"case_{n}": case for n, case in enumerate(switch.cases)},
    }
    exec("\n".join(lines), names)
    return names["call"]


# These two have no annotations, since Numba compares their signatures with those of the lambdas.


def _compiled_call_back(address, arguments):  # type: ignore[no-untyped-def]
    return lambda address, arguments: internals.call_python(address, arguments)


def _compiled_wrap(number):  # type: ignore[no-untyped-def]
    """There is none for a float, which plain Python refuses too."""
    return None if isinstance(number, types.Float) else lambda number: numba.uint64(number)


overload(streams.wrap)(_compiled_wrap)
overload(call_back, jit_options=cast(Any, _OPTIONS))(_compiled_call_back)
