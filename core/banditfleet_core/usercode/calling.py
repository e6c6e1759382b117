"""Calling users' own code, named in a local scenario as `file.py` or as `module:Class`."""

import ctypes
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NoReturn, TypeVar, get_args

import numpy as np
from pydantic import TypeAdapter, ValidationError

from banditfleet_core.errors import InputError, RunError
from banditfleet_core.names import suggest

CLASS_NAME = re.compile(r"[^\W\d][\w-]*(\.[^\W\d]\w*)*:[^\W\d]\w*")
FILE_NAME = re.compile(r"(\w[\w-]*/)*\w[\w-]*\.py")

MAX_SETTINGS = 16  # the room that the simulator keeps for a file's numbers

T = TypeVar("T")


class ResultError(Exception):
    """A user's function returned what it may not. The message follows the function's name."""


class NeedsPython(Exception):  # noqa: N818 (plain Python may find nothing wrong)
    """Compiled code cannot be sure to give what plain Python gives. The message says why."""


def settings(
    name: str, module: ModuleType, options: Mapping[str, Any], taken: Iterable[str]
) -> dict[str, Any]:
    """The values of a file's `SETTINGS`, taken from `options`.

    A setting that is left out has its default. One that is not `required` is then 0.
    """
    declared = getattr(module, "SETTINGS", {})
    if not isinstance(declared, dict):
        raise InputError(f'{name}: write SETTINGS as {{"key": Setting(type, default, text)}}')
    if len(declared) > MAX_SETTINGS:
        raise InputError(f"{name} has more than {MAX_SETTINGS} SETTINGS; make some constants")
    for key in declared.keys() & taken:
        raise InputError(f"{name}: the setting {key} already has another meaning; rename it")
    for key in options.keys() - declared.keys():
        fix = suggest(key, declared) if declared else "add it there, or remove the option"
        raise InputError(f"{name} has no {key} in its SETTINGS; {fix}")
    values = {}
    for key, setting in declared.items():
        try:
            if key not in options and not setting.required:
                values[key] = (get_args(setting.type) or [setting.type])[0]()
                continue
            values[key] = TypeAdapter(setting.type).validate_python(
                options.get(key, setting.example)
            )
        except ValidationError as error:
            raise InputError(f"{name}: options.{key}: {error.errors()[0]['msg']}") from None
        except AttributeError:
            raise InputError(f"{name}: write {key} as Setting(type, default, text)") from None
    return values


def failure(name: str, error: BaseException) -> RunError:
    """What to raise in place of an error in the user's function of that name."""
    if isinstance(error, ResultError):
        return RunError(f"{name} {error}")
    if isinstance(error, TypeError) and "NoneType" in str(error) and not _place(error):
        return RunError(f"{name} returned None; end each path through it with a return")
    return RunError(f"{name} failed: {describe(error)}")


def guarded(name: str, function: Callable[..., T]) -> Callable[..., T]:
    """`function`, whose every failure becomes a `RunError` that names it and the line."""

    def call(*arguments: object) -> T:
        try:
            return function(*arguments)
        except (Exception, SystemExit) as error:
            raise failure(name, error) from error

    return call


def read_only(value: Any) -> Any:
    """An argument for a user's function, in a form that the function cannot change.

    A memoryview stays as it is: that is `turn.memory`, which the function owns. A NumPy number
    becomes Python's, since the two differ in what they raise.
    """
    kind = type(value)
    if kind is int or kind is float:
        return value
    if kind is list:
        return _ReadOnlyNumbers(value)
    if hasattr(kind, "_fields"):  # a named tuple
        return kind(*map(read_only, value))
    if isinstance(value, SimpleNamespace):
        return _ReadOnlySettings(**vars(value))
    if kind is np.ndarray:
        value = value.view()
        value.flags.writeable = False
    return value.item() if isinstance(value, np.number) else value


class _ReadOnlyNumbers(tuple[float, ...]):
    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError("counts and sums are read-only; only turn.memory can be changed")


class _ReadOnlySettings(SimpleNamespace):
    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise TypeError(f"the setting {name} is read-only; only turn.memory can be changed")


def describe(error: BaseException) -> str:
    """The error in one line, with the line of the user's code that led to it."""
    return f"{type(error).__name__}: {error!s:.400}{_place(error)}"


def _place(error: BaseException) -> str:
    """The first of the user's files in the traceback, and the last line that was run in it."""
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(("banditfleet", "importlib"))
    ]
    lines = [line for file, line in places if file == places[0][0]]
    return f" ({Path(places[0][0]).name}, line {lines[-1]})" if places else ""


def call_back(address: int, arguments: tuple[float, ...]) -> int:
    """Call the Python function whose `id` is `address`. It is for compiled code to use.

    Whoever took the `id` must keep the function alive.
    """
    return int(ctypes.cast(int(address), ctypes.py_object).value(*arguments))


def code_objects(function: FunctionType) -> list[CodeType]:
    """Its code, and that of the lambdas, comprehensions and functions inside it."""
    codes = [function.__code__]
    for code in codes:
        codes += (each for each in code.co_consts if isinstance(each, CodeType))
    return codes


def names_in(function: FunctionType) -> list[str]:
    """The names of all globals and attributes that a function uses."""
    return [name for code in code_objects(function) for name in code.co_names]


def is_users(function: FunctionType | type) -> bool:
    """Whether it belongs to none of Python, a numeric library and banditfleet."""
    return not is_library(function.__module__ or "")


def is_library(module: str) -> bool:
    package = module.partition(".")[0]
    libraries = "numpy", "scipy", "numba", "pydantic"
    ours = package.startswith("banditfleet")
    return ours or package in libraries or package in sys.stdlib_module_names
