"""Finding state and draws in a user's code that would give one seed several answers."""

import dis
import hashlib
import io
import pickle
import random
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from banditfleet_core.errors import InputError, RunError
from banditfleet_core.usercode.calling import is_users

BESIDE = "__beside_the_scenario__"  # among the globals of such a module


class SharedState:
    """Refuses code that lets one machine's pulls reach another's, or escape the seed.

    Machines share a process in some ways of running and not in others, so such code would give one
    seed several answers. Each machine has its own copy of the modules named in `copied`.
    """

    def __init__(self, name: str, owners: Iterable[Any], copied: Collection[str] = ()) -> None:
        self._name, self._looks = name, 0
        self._places: list[tuple[Mapping[str, Any], str]] = []
        functions = []
        for owner in owners:
            members = [getattr(each, "__func__", each) for each in vars(owner).values()]
            functions += [each for each in [owner, *members] if isinstance(each, FunctionType)]
            if isinstance(owner, type) and owner.__module__ not in copied:
                self._places += [(vars(owner), key) for key in vars(owner) if key[:2] != "__"]
        functions = list(filter(is_users, functions))
        for function in functions:
            if is_shared := function.__module__ not in copied:
                default = f"a default argument of {function.__name__}"
                given = function.__defaults__, function.__kwdefaults__
                self._places.append(({default: given}, default))
            for key, used, line in _globals(function.__code__, function.__globals__):
                self._refuse_global_draws(used, function, line)
                if is_shared:
                    self._places.append((function.__globals__, key))
                if isinstance(used, FunctionType) and used not in functions and is_users(used):
                    own_package = used.__module__.split(".")[0] == function.__module__.split(".")[0]
                    if own_package or BESIDE in used.__globals__:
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
        return [contents(names.get(key)) for names, key in self._places]

    def _refuse_global_draws(self, used: object, function: FunctionType, line: int) -> None:
        generator = getattr(used, "__self__", None)
        if isinstance(generator, random.Random | np.random.RandomState):
            raise InputError(
                f"{self._name} draws from a generator that all machines share and no seed fixes "
                f"({Path(function.__code__.co_filename).name}, line {line}). "
                "Draw from history.random in a class, and from the key in a file"
            )


def generators(instance: object) -> list[object]:
    """The states of the random generators that an object holds."""
    kinds = random.Random, np.random.RandomState, np.random.Generator
    held = getattr(instance, "__dict__", {}).values()
    return [contents(each) or object() for each in held if isinstance(each, kinds)]


def contents(value: object) -> bytes | None:
    return None if callable(value) else digest(value)


def digest(value: object) -> bytes:
    """A hash of the data that any object holds, to tell later whether that has changed."""
    file = io.BytesIO()
    with suppress(Exception):  # such as a structure that is too deep. Its start is hashed.
        _DataPickler(file).dump(value)
    return hashlib.sha256(file.getbuffer()).digest()


class _DataPickler(pickle.Pickler):
    """Writes only a name for code, and for what cannot be pickled, such as an open file."""

    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        if isinstance(value, type | FunctionType | MethodType):
            return str, (value.__qualname__,)
        try:
            parts = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        except Exception:
            return str, (type(value).__name__,)
        if isinstance(parts, str):
            return str, (parts,)
        return str, parts[:2], *parts[2:5]  # with `str`, pickle checks nothing about the class


def _globals(code: CodeType, names: Mapping[str, Any]) -> Iterator[tuple[str, object, int]]:
    """Each global or import that the code names, what `a.b.c` leads to, and the line."""
    key, used = "", None
    imported: dict[str, object] = {}  # by local name
    source = None
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            key, used = step.argval, names.get(step.argval)
        elif step.opname == "IMPORT_NAME":
            key, source = "", sys.modules.get(step.argval)
            used = sys.modules.get(step.argval.partition(".")[0])
        elif step.opname == "IMPORT_FROM":
            used = getattr(source, step.argval, None)
        elif "_FAST" in step.opname:  # from Python 3.13 on, one step may store and then load
            variables = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if step.opname.startswith("STORE") and not key:
                imported[variables[0]] = used
            key, used = "", imported.get(variables[-1]) if "LOAD" in step.opname else None
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(used, ModuleType):
            used = getattr(used, step.argval, None)
        else:
            used = None
            if isinstance(step.argval, CodeType):
                yield from _globals(step.argval, names)
            continue
        yield key, used, (step.positions and step.positions.lineno) or code.co_firstlineno
