"""Compiling the services' own numeric functions with Numba, and keeping the result on disk."""

import dis
import hashlib
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numba
from numba.extending import overload, register_jitable

from banditfleet_core import limits, messages, streams

F = TypeVar("F", bound=Callable[..., Any])

# The steps guard their own divisions, and a test for zero before each one costs time.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: F, *modules: ModuleType, allocates: bool = True) -> F:
    """`function` as machine code that releases the GIL. It is compiled when first called.

    It may call the plain functions of its own module, of `streams` and of `modules`. Code that
    creates no array can say `allocates=False`, and is then spared all reference counting.
    """
    used = [streams, sys.modules[function.__module__], *modules]
    for module in used:
        _register(module)
    # Numba watches only the entry point's own file. So its name, which names the cache, carries a
    # digest of all the others and of the modules that they take constants from.
    sources = (inspect.getsource(each) for each in [*used, limits, messages, sys.modules[__name__]])
    entry = FunctionType(function.__code__, function.__globals__)
    entry.__qualname__ += "_" + hashlib.sha256("".join(sources).encode()).hexdigest()[:16]
    options: dict[str, Any] = {**_OPTIONS, "nogil": True, "_nrt": allocates}
    dispatcher = numba.njit(entry, **options)
    # Numba caches beside the source, or else in the user's cache folder. It raises if neither
    # is writable, and then each process compiles for itself.
    with suppress(RuntimeError):
        dispatcher.enable_caching()
    return cast(F, dispatcher)


@cache
def _register(module: ModuleType) -> None:
    for _, function in inspect.getmembers(module, inspect.isfunction):
        if function.__module__ == module.__name__ and function is not streams.wrap:
            register_jitable(forceinline=not _has_loop(function), **_OPTIONS)(function)


def _has_loop(function: FunctionType) -> bool:
    """Inlining the loop-free steps halves a run's time. Inlining all doubles the compiler's."""
    return any("BACKWARD" in instruction.opname for instruction in dis.get_instructions(function))


def _wrap_as_cast(number):  # type: ignore[no-untyped-def]  # Numba compares the two signatures
    return lambda number: numba.uint64(number)


overload(streams.wrap)(_wrap_as_cast)
