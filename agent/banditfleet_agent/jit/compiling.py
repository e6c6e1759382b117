"""Compiling numeric functions with Numba: ours, which are kept on disk, and users' own.

Ours call a user's through its address, so editing a user's file never compiles ours again.
"""

import hashlib
import inspect
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload, register_jitable

from banditfleet_agent.comparison.pairs import Pairing
from banditfleet_agent.comparison.scores import Bets
from banditfleet_agent.comparison.state import State
from banditfleet_agent.evidence import Evidence, Log
from banditfleet_agent.jit import by_address, internals
from banditfleet_agent.roster import Roster
from banditfleet_core import streams
from banditfleet_core.errors import InputError
from banditfleet_core.registry import USER_STEPS, UserSteps
from banditfleet_core.usercode.calling import call_back, is_users

cgutils: Any = import_module("numba.core.cgutils")  # it has no annotations

F = TypeVar("F", bound=Callable[..., Any])

# The steps guard their own divisions, and a test for zero before each one costs time.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
# A user's code fails where plain Python would, and reaches no memory outside its arrays.
_USER_OPTIONS: dict[str, Any] = {**_OPTIONS, "error_model": "python", "boundscheck": True}
_TYPES = {int: types.int64, float: types.float64, bool: types.boolean}
_TAUGHT = streams.wrap, call_back, *internals.FUNCTIONS  # not compiled from their source
_PLAINER = {  # Numba's reasons
    r"Function\(<(?:built-in )?(?:function|class) '?([\w.]+)[^>]*>\)": r"\1",
    r"of type Module\(<module '([\w.]+)'.*": r"of \1",
    r"^'(\w+)'$": r"\1 is unknown here, or is a setting that is no number",
    r".*STORE_GLOBAL.*": "it changes a global",
    r".*OverloadSelector.*\((\w+?)(?:Type)?,\)": r"a global \1",
    r".*`@overload` has an unexpected type.*": "a call with arguments that it does not support",
}

_linked: dict[tuple[int, str], Any] = {}  # keeps the machine code alive

by_address.pass_by_address(State, Evidence, Log, Roster, Pairing, Bets)


def compiled(function: F, *, allocates: bool = True) -> F:
    """`function`, and every plain function that it calls, as machine code that releases the GIL.

    It is compiled when first called. Code that creates no array can say `allocates=False`, and is
    then spared all reference counting.
    """
    assert isinstance(function, FunctionType)
    # Numba watches only the entry point's own file. So its name, which names the cache, carries a
    # digest of all the code and constants that it reaches.
    compilers = sys.modules[__name__], by_address, internals
    digest = hashlib.sha256("".join(map(inspect.getsource, compilers)).encode())
    reached: list[FunctionType] = [function]
    for step in reached:
        code = step.__code__
        digest.update(code.co_code + repr((code.co_consts, code.co_names)).encode())
        for used in _uses(step):
            if isinstance(used, int | float | tuple):
                digest.update(repr(used).encode())
            elif isinstance(used, FunctionType) and used not in _TAUGHT:
                digest.update(f"{used.__module__}.{used.__name__}".encode())  # a switch's order
                _register(used)
                if used not in reached:
                    reached.append(used)
    entry = FunctionType(function.__code__, function.__globals__)
    entry.__qualname__ += "_" + digest.hexdigest()[:16]
    options: dict[str, Any] = {**_OPTIONS, "nogil": True, "_nrt": allocates}
    dispatcher = numba.njit(entry, **options)
    # Numba caches beside the source, or else in the user's cache folder. It raises if neither
    # is writable, and then each process compiles for itself.
    with suppress(RuntimeError):
        dispatcher.enable_caching()
    return cast(F, dispatcher)


def compiled_for(function: F, *arguments: object) -> F:
    """A function that allocates nothing, compiled or loaded right now for arguments like these.

    It takes no others: to look their types up at each call would cost more than most calls do.
    """
    dispatcher: Any = _once(function)
    signature = tuple(map(numba.typeof, arguments))
    if signature not in dispatcher.overloads and not _load(dispatcher, signature):
        _say_once()
        dispatcher.compile(signature)
    return cast(F, dispatcher.overloads[signature].entry_point)


@cache
def _say_once() -> None:
    log = logging.getLogger("banditfleet.compiling")
    log.info("Compiling the exclusion rules. Later runs load them from a cache.")


def _load(dispatcher: Any, signature: tuple[Any, ...]) -> bool:
    """Numba's own way first imports its whole compiler and SciPy, which takes ten times as long."""
    if dispatcher.stats.cache_path:
        with suppress(OSError):
            if result := dispatcher._cache._load_overload(signature, dispatcher.targetctx):
                dispatcher.add_overload(result)
    return signature in dispatcher.overloads


_once = cache(partial(compiled, allocates=False))


@global_compiler_lock  # type: ignore[untyped-decorator]  # so no thread sees a step half linked
def link(steps: UserSteps, **samples: tuple[object, ...]) -> None:
    """Compile those of these steps that the file has, for arguments like the ones passed to them.

    A record is passed by its address, so a step may see other fields in it than its caller does.
    """
    for step, arguments in samples.items():
        if step not in steps.checked:
            continue
        signature = tuple(map(numba.typeof, arguments))
        if linked := _linked.get((steps.number, step)):
            if linked.signature.args != signature:
                raise InputError(
                    f"{steps.name}: a setting is now of another type; give each only one"
                )
            continue
        reached = [cast(FunctionType, steps.checked[step])]
        for function in reached:
            for used in _uses(function):
                if not isinstance(used, FunctionType) or used in (*_TAUGHT, *reached):
                    continue
                if is_users(used) or used.__module__.startswith("banditfleet"):  # not NumPy's
                    _register(used)
                    reached.append(used)
        options: Any = {**_USER_OPTIONS, "no_cpython_wrapper": True}
        dispatcher: Any = numba.njit(reached[0], **options)
        try:
            dispatcher.compile(signature)
        except Exception as error:  # Numba raises many kinds
            raise InputError(
                _complaint(steps.name, error, list(filter(is_users, reached)))
            ) from None
        _linked[steps.number, step] = result = dispatcher.overloads[signature]
        address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
        steps.addresses[USER_STEPS.index(step)] = address


def _complaint(name: str, error: Exception, theirs: list[FunctionType]) -> str:
    """Numba's pages of text as one line: the user's line that it stopped at, and its reason."""
    text = re.sub(r"\x1b\[\d*m", "", str(error))
    files = {Path(each.__code__.co_filename).name for each in theirs}
    places = re.finditer(r'([^/"\s]+\.py)(?:", line | \()(\d+)', text)
    found = next((place for place in places if place[1] in files), None)
    place = f"{name}, line {theirs[0].__code__.co_firstlineno}" if theirs else name
    if found:
        place, text = f"{found[1]}, line {found[2]}", text[: found.end()]
    elif theirs and isinstance(error, TypingError):  # in our check of its result
        return f"{place}: {theirs[0].__name__} returns no number; end each path with one"
    else:  # Numba itself failed, and only its frames know what it was typing
        for frame, _ in traceback.walk_tb(error.__traceback__):
            at = getattr(frame.f_locals.get("constraint"), "loc", None)
            if at and Path(at.filename).name in files:
                place = f"{Path(at.filename).name}, line {at.line}"
    reason = re.split(r"Failed in nopython mode pipeline.*\n", text)[-1].strip().splitlines()[0]
    for numbas, ours in _PLAINER.items():
        reason = re.sub(numbas, ours, reason)
    return (
        f"{place}: Numba cannot compile this: {reason.rstrip('.: '):.200}. "
        "Keep to numbers, arrays and math, or write it as a module:Class"
    )


def _uses(function: FunctionType) -> Iterator[object]:
    """The globals that a function names, directly or as `module.name`, or a switch's cases."""
    codes = [function.__code__]
    for code in codes:  # a comprehension's is nested
        codes += (each for each in code.co_consts if isinstance(each, CodeType))
    names = [name for code in codes for name in code.co_names]
    yield from vars(function).get("cases", ())
    if "cases" not in vars(function):
        yield from (cell.cell_contents for cell in function.__closure__ or ())
    for used in map(function.__globals__.get, names):
        yield from map(vars(used).get, names) if isinstance(used, ModuleType) else [used]


@cache
def _register(function: FunctionType) -> None:
    options: Any = {**(_USER_OPTIONS if is_users(function) else _OPTIONS), "forceinline": True}
    if (cases := vars(function).get("cases")) is None:
        register_jitable(**options)(function)
        return
    slot, call_at = vars(function)["slot"], _call_at(_TYPES[vars(function)["returns"]])
    lines = ["def call(number, *arguments):"]
    lines += [f"    if number >= {len(cases)} and address_at(number + {8 * slot}):"]
    lines += [f"        return call_at(address_at(number + {8 * slot}), arguments)"]
    lines += [f"    if number == {n}: return case_{n}(*arguments)" for n in range(1, len(cases))]
    lines += ["    return case_0(*arguments)" if cases else "    raise LookupError"]
    chain = {f"case_{n}": case for n, case in enumerate(cases)}
    chain |= {"__name__": __name__, "address_at": _address_at, "call_at": call_at}
    exec("\n".join(lines), chain)
    overload(function, jit_options=options)(lambda number, *arguments: chain["call"])


@intrinsic
def _address_at(typing: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], ir.IntType(64).as_pointer()))

    return types.int64(types.int64), generate


@cache
def _call_at(returns: Any) -> Any:
    """`call(address, arguments)`, for a function that Numba compiled. It passes exceptions on."""

    def call(typing: Any, address: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            convention, kinds = context.call_conv, tuple(signature.args[1])
            pointer = convention.get_function_type(returns, kinds).as_pointer()
            function = builder.inttoptr(values[0], pointer)
            given = cgutils.unpack_tuple(builder, values[1], len(kinds))
            status, result = convention.call_function(builder, function, returns, kinds, given)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return result

        return returns(types.int64, arguments), generate

    return intrinsic(call)


@intrinsic
def _call_python(typing: Any, address: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        python, kinds = context.get_python_api(builder), tuple(signature.args[1])
        lock = python.gil_ensure()
        given = cgutils.unpack_tuple(builder, values[1], len(kinds))
        boxed = [python.from_native_value(*each) for each in zip(kinds, given, strict=True)]
        result = python.call_function_objargs(builder.inttoptr(values[0], python.pyobj), boxed)
        for each in boxed:
            python.decref(each)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            python.gil_release(lock)
            context.call_conv.return_exc(builder)
        number = python.long_as_longlong(result)
        python.decref(result)
        python.gil_release(lock)
        return number

    return types.int64(types.int64, arguments), generate


def _call_back_compiled(address, arguments):  # type: ignore[no-untyped-def]
    return lambda address, arguments: _call_python(address, arguments)  # type: ignore[call-arg]


def _wrap_as_cast(number):  # type: ignore[no-untyped-def]  # Numba compares the two signatures
    return lambda number: numba.uint64(number)


overload(streams.wrap)(_wrap_as_cast)
overload(call_back, jit_options=cast(Any, _OPTIONS))(_call_back_compiled)
