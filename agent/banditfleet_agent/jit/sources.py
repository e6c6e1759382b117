"""Finds all the source that a function is compiled from. It does not import Numba."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType

from banditfleet_agent.jit import lanes, views
from banditfleet_core import streams
from banditfleet_core.registry import switch_of
from banditfleet_core.usercode.calling import call_back, names_in


def call_kernel(address: int, arguments: tuple[object, ...]) -> int:
    """In compiled code, call the kernel at `Kernel.address`, which is compiled by itself."""
    raise TypeError("only compiled code can call an address")


HAND_COMPILED = (
    *(streams.wrap, call_back, call_kernel, views.numbers_of),
    *(lanes.load, lanes.store, lanes.at_most, lanes.any_reaches),
)
"""The functions that have a compiled version of their own, and are not compiled from source."""


def reached_from(function: FunctionType) -> list[FunctionType]:
    """`function` and all that it calls, directly or not, as far as Numba compiles their source."""
    reached, seen = [function], {function, *HAND_COMPILED}
    for each in reached:
        for used in _values_used_by(each):
            if isinstance(used, FunctionType) and used not in seen:
                reached.append(used)
                seen.add(used)
    return reached


def digest_of(function: FunctionType) -> str:
    """Of all the code and the constants that `function` reaches, and of how we compile them."""
    digest = hashlib.sha256()
    for name in "compiling.py", "internals.py":
        digest.update(Path(__file__).with_name(name).read_bytes())
    for each in reached_from(function):
        code = each.__code__
        digest.update(code.co_code + repr((code.co_consts, code.co_names)).encode())
        for used in _values_used_by(each):
            if isinstance(used, int | float | tuple):
                digest.update(repr(used).encode())
            elif isinstance(used, FunctionType):  # the order of a switch's cases matters
                digest.update(f"{used.__module__}.{used.__name__}".encode())
    return digest.hexdigest()[:16]


def _values_used_by(function: FunctionType) -> Iterator[object]:
    """The globals that a function names, directly or as `module.name`. For a switch, its cases."""
    if switch := switch_of(function):
        yield from switch.cases
        return
    names = names_in(function)
    for used in map(function.__globals__.get, names):
        yield from map(vars(used).get, names) if isinstance(used, ModuleType) else [used]
