"""Compiles plain functions with Numba, together with all that they call, and caches them on disk.

They call users' code through its address, so editing a user's file never compiles them again.
"""

import gc
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.extending import overload, register_jitable

from banditfleet_agent.jit import internals, views
from banditfleet_agent.jit.sources import call_kernel, digest_of, reached_from
from banditfleet_core import streams
from banditfleet_core.registry import Switch, switch_of
from banditfleet_core.usercode.calling import call_back

F = TypeVar("F", bound=Callable[..., Any])

# Our functions guard their own divisions, and a test for zero before each one would cost time.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
_CALLEE_OPTIONS: Any = _OPTIONS | {"pipeline_class": internals.CalleeCompiler}
_TYPES = {int: types.int64, float: types.float64, bool: types.boolean}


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
    entry.__qualname__ += "_" + digest_of(function)
    options: Any = _OPTIONS | {"nogil": True, "pipeline_class": internals.KernelCompiler}
    if not allocates:
        options |= internals.NO_REFERENCE_COUNTING
    dispatcher: Any = numba.njit(entry, **options)
    # Numba caches beside the source, or else in the user's cache folder. It raises if neither
    # is writable, and then each process compiles for itself.
    with suppress(RuntimeError):
        dispatcher.enable_caching()
    return cast(F, dispatcher)


def signature_of(arguments: tuple[object, ...], *, allocates: bool) -> tuple[Any, ...]:
    """Their types. Code that creates no array takes each named tuple by reference."""
    kinds = map(numba.typeof, arguments)
    return tuple(kinds if allocates else map(internals.by_reference, kinds))


def load(dispatcher: Any, signature: tuple[Any, ...]) -> bool:
    """Whether it has the code for this signature, if need be from the cache."""
    is_loaded = signature in dispatcher.signatures
    return is_loaded or bool(internals.load_from_cache(dispatcher, signature))


def compile_now(dispatcher: Any, signature: tuple[Any, ...]) -> None:
    """With the garbage collector held back, since most of the compiler's objects live long."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        dispatcher.compile(signature)
    finally:
        gc.set_threshold(*thresholds)


def register_with_callees(function: FunctionType) -> None:
    """Let compiled code call `function`, which stays a plain function for Python."""
    for each in reached_from(function):
        _register(each)


@cache
def _register(function: FunctionType) -> None:
    if switch := switch_of(function):
        code = _as_chain_of_ifs(switch)
        overload(function, jit_options=_CALLEE_OPTIONS)(lambda number, *arguments: code)
    else:
        register_jitable(**_CALLEE_OPTIONS)(function)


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
        "call_by_address": internals.caller_by_address(_TYPES[switch.returns], by_value=True),
        **{f"case_{n}": case for n, case in enumerate(switch.cases)},
    }
    exec("\n".join(lines), names)
    return names["call"]


# These have no annotations, since Numba compares their signatures with those of the lambdas.


def _compiled_call_back(address, arguments):  # type: ignore[no-untyped-def]
    return lambda address, arguments: internals.call_python(address, arguments)


def _compiled_call_kernel(address, arguments):  # type: ignore[no-untyped-def]
    call = internals.caller_by_address(types.int64, by_value=False)
    return lambda address, arguments: call(address, arguments)


def _compiled_numbers_of(array):  # type: ignore[no-untyped-def]
    return lambda array: array


def _compiled_wrap(number):  # type: ignore[no-untyped-def]
    """There is none for a float, which plain Python refuses too."""
    return None if isinstance(number, types.Float) else lambda number: numba.uint64(number)


overload(streams.wrap, jit_options=_CALLEE_OPTIONS)(_compiled_wrap)
overload(views.numbers_of, jit_options=_CALLEE_OPTIONS)(_compiled_numbers_of)
overload(call_kernel, jit_options=_CALLEE_OPTIONS)(_compiled_call_kernel)
overload(call_back, jit_options=_CALLEE_OPTIONS)(_compiled_call_back)
