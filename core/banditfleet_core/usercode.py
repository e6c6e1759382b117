"""Users' own code, named in a local scenario as `file.py` or as `module:Class`.

`outline` only reads a file. All else here runs it, so nothing that opens a record may call that.
"""

import ast
import ctypes
import dis
import importlib
import pickle
import random
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from threading import RLock
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, get_args

import numpy as np
from pydantic import TypeAdapter, ValidationError

from banditfleet_core.errors import InputError, RunError
from banditfleet_core.names import suggest

CLASS_NAME = re.compile(r"[^\W\d][\w-]*(\.[^\W\d]\w*)*:[^\W\d]\w*")
FILE_NAME = re.compile(r"(\w[\w-]*/)*\w[\w-]*\.py")

MAX_SETTINGS = 16  # the room that the simulator keeps for a file's numbers

T = TypeVar("T")

_importing_lock = RLock()  # a sweep's threads each load what they play
_made: dict[tuple[object, ...], tuple[dict[Path, bytes], Any]] = {}


class ResultError(Exception):
    """A user's function returned what it may not. The message goes on from its name."""


def outline(name: str, folder: Path) -> dict[str, Any]:
    """The names that a file defines, each with its value if that is a literal. It runs nothing."""
    try:
        return _outline((folder / name).read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read {name} in {folder}: {error.strerror}") from None
    except SyntaxError as error:
        raise ValueError(f"{name}, line {error.lineno}: {error.msg}") from None


@lru_cache(64)
def _outline(source: bytes) -> dict[str, Any]:
    names: dict[str, Any] = {}
    nodes: list[ast.AST] = [ast.parse(source)]
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names[node.name] = ...
        elif isinstance(node, ast.alias):
            names[node.asname or node.name] = ...
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.setdefault(node.id, ...)
        else:
            nodes += ast.iter_child_nodes(node)
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            with suppress(ValueError, TypeError):
                names[node.targets[0].id] = ast.literal_eval(node.value)
    return names


def load_file(name: str, folder: Path, make: Callable[[str, ModuleType], T]) -> T:
    """`make(name, module)`, made again once the file or a neighbour that it imports changes."""
    with _importing_lock:
        sources, made = _made.get((name, folder, make), ({}, None))
        if not sources or any(not p.is_file() or p.read_bytes() != s for p, s in sources.items()):
            with _importing(name, folder) as files:
                module = _execute(folder / name)
            sources = {path: path.read_bytes() for path in (folder / name, *files)}
            made = make(name, module)
            _made[name, folder, make] = sources, made
    return made  # type: ignore[no-any-return]


def load_class(name: str, folder: Path) -> type[Any]:
    """The class called `module:Class`. If it is from `folder`, each call gives a fresh copy."""
    module_name, _, class_name = name.partition(":")
    with _importing_lock, _importing(name, folder):
        if (file := folder / f"{module_name}.py").is_file():
            module = _execute(file)
        else:
            module = importlib.import_module(module_name)
    found = getattr(module, class_name, None)
    if not isinstance(found, type):
        defined = [
            key
            for key, value in vars(module).items()
            if isinstance(value, type) and value.__module__ == module.__name__
        ]
        raise InputError(
            f"{name}: {module_name} has no class {class_name}; "
            f"it defines {', '.join(defined) or 'none'}"
        )
    return found


@contextmanager
def _importing(name: str, folder: Path) -> Iterator[list[Path]]:
    """Lists the files imported from `folder`, and has Python forget them, so none is shared."""
    folder, before, files = folder.resolve(), set(sys.modules), list[Path]()
    # Last on the path, so that the user's files can import each other but shadow nothing.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
    try:
        yield files
    except (Exception, SystemExit) as error:
        module = name.partition(":")[0]
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if ":" in name and f"{module}.".startswith(f"{missing}."):
            raise InputError(
                f"{name}: there is no module {module}; "
                f"put {module.replace('.', '/')}.py in {folder}, or install its package"
            ) from None
        raise InputError(f"{name} could not be imported: {describe(error)}") from error
    finally:
        for new in sys.modules.keys() - before:
            file = getattr(sys.modules.get(new), "__dict__", {}).get("__file__")
            place = folder.joinpath(*new.split("."))
            if file in (f"{place}.py", str(place / "__init__.py")):
                files.append(Path(file))
                del sys.modules[new]


def _execute(file: Path) -> ModuleType:
    module = ModuleType(f"{file.stem}_of_the_user")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # a dataclass looks for its module there
    try:
        exec(_compile(file.read_bytes(), file), vars(module))
    finally:
        sys.modules.pop(module.__name__, None)
    return module


@lru_cache(64)
def _compile(source: bytes, file: Path) -> CodeType:
    return compile(source, file, "exec")


def settings(
    name: str, module: ModuleType, options: Mapping[str, Any], taken: Iterable[str]
) -> dict[str, Any]:
    """A file's `SETTINGS`, from `options`. One left out is its example, or if optional, 0."""
    declared = getattr(module, "SETTINGS", {})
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


def describe(error: BaseException) -> str:
    """The error in one line, with the line of the user's code that led to it."""
    return f"{type(error).__name__}: {error!s:.400}{_place(error)}"


def _place(error: BaseException) -> str:
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(("banditfleet", "importlib"))
    ]
    lines = [line for file, line in places if file == places[0][0]]
    return f" ({Path(places[0][0]).name}, line {lines[-1]})" if places else ""


def call_back(address: int, arguments: tuple[float, ...]) -> int:
    """How compiled code calls the Python function with that `id`, which the caller keeps alive."""
    return int(ctypes.cast(int(address), ctypes.py_object).value(*arguments))


def is_users(function: FunctionType) -> bool:
    """False for a function of Python's, of a numeric library's, or of ours."""
    package = (function.__module__ or "").partition(".")[0]
    libraries = "numpy", "scipy", "numba", "pydantic"
    ours = package.startswith("banditfleet")
    return not (ours or package in libraries or package in sys.stdlib_module_names)


class SharedState:
    """Refuses code that lets one machine's pulls reach another's, or escape the seed.

    Machines share a process in some ways of running and not in others, so such code would give one
    seed several answers. With `copied`, each machine has its own copy of the scenario's modules.
    """

    def __init__(self, name: str, owners: Iterable[Any], *, copied: bool) -> None:
        self._name, self._looks = name, 0
        self._places: list[tuple[Mapping[str, Any], str]] = []
        functions = []
        for owner in owners:
            members = [getattr(each, "__func__", each) for each in vars(owner).values()]
            functions += [each for each in [owner, *members] if isinstance(each, FunctionType)]
            if isinstance(owner, type) and (not copied or owner.__module__ in sys.modules):
                self._places += [(vars(owner), key) for key in vars(owner) if key[:2] != "__"]
        functions = list(filter(is_users, functions))
        for function in functions:
            for key, used, line in _globals(function.__code__, function.__globals__):
                self._refuse_global_draws(used, function, line)
                if not copied or function.__module__ in sys.modules:
                    self._places.append((function.__globals__, key))
                if isinstance(used, FunctionType) and used not in functions and is_users(used):
                    own_package = used.__module__.split(".")[0] == function.__module__.split(".")[0]
                    if own_package or used.__module__ not in sys.modules:
                        functions.append(used)
        self._first = self._values()

    def check(self) -> None:
        """Raise `RunError` if any of it has changed. It looks ever more rarely."""
        self._looks += 1
        if self._looks.bit_count() == 1:
            for (_, key), then, now in zip(self._places, self._first, self._values(), strict=True):
                if then != now:
                    raise RunError(
                        f"{self._name} changes {key}, which all machines in a process share, so a "
                        "seed would not fix the run. Keep it in self, or a file's in turn.memory"
                    )

    def _values(self) -> list[bytes | None]:
        return [_contents(names.get(key)) for names, key in self._places]

    def _refuse_global_draws(self, used: object, function: FunctionType, line: int) -> None:
        generator = getattr(used, "__self__", None)
        if isinstance(generator, random.Random | np.random.RandomState):
            raise InputError(
                f"{self._name} draws from a generator that all machines share and no seed fixes "
                f"({Path(function.__code__.co_filename).name}, line {line}). "
                "Draw from history.random in a class, and from the key in a file"
            )


def _contents(value: object) -> bytes | None:
    with suppress(Exception):  # what cannot be pickled is not data
        return None if callable(value) else pickle.dumps(value)
    return None


def _globals(code: CodeType, names: Mapping[str, Any]) -> Iterator[tuple[str, object, int]]:
    """Each global that the code names, what `a.b.c` leads to through modules, and the line."""
    key, used = "", None
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            key, used = step.argval, names.get(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(used, ModuleType):
            used = getattr(used, step.argval, None)
        else:
            used = None
            if isinstance(step.argval, CodeType):
                yield from _globals(step.argval, names)
            continue
        yield key, used, (step.positions and step.positions.lineno) or code.co_firstlineno
