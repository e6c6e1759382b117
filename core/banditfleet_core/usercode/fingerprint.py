"""Telling whether two class objects do the same thing, without their source."""

import dis
import hashlib
import importlib
import inspect
import pickle
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from banditfleet_core.usercode.calling import code_objects, is_library
from banditfleet_core.usercode.loading import closed_over

_SIMPLE = str, bytes, int, float, complex, bool, type(None)
# Besides the user's own objects, these hold nothing that differs from one process to the next.
_PLAIN = list, tuple, dict, set, range, partial, SimpleNamespace, np.ndarray, np.generic
# Code that uses one of these can reach an attribute without naming it.
_INDIRECT = {"getattr", "vars", "__dict__", "attrgetter", "eval"}


def fingerprint(cls: type, *, plain_data_only: bool = False) -> bytes:
    """A hash of a class's code and data, and of all that it names in the user's own modules.

    With `plain_data_only` it is the same in every process. It then leaves out what a library's
    objects hold, and attributes that the code does not name.
    """
    return _Walk(cls, plain_data_only=plain_data_only).hash.digest()


def own_modules(cls: type) -> set[str]:
    """The names of the user's modules that the class draws on."""
    return _Walk(cls, plain_data_only=False).homes & sys.modules.keys()


class _Walk:
    """Visits all that a class can reach, and hashes the numbers and texts that it comes to."""

    def __init__(self, cls: type, *, plain_data_only: bool) -> None:
        self.hash = hashlib.sha256()
        self.homes: set[str] = set()
        self._root, self._plain_data_only = cls, plain_data_only
        self._names: set[str] = set()  # all that the code so far could use as an attribute's name
        self._unvisited: list[dict[str, Any]] = []  # the attributes that are left in each module
        self._seen: dict[int, tuple[int, object]] = {}  # by id, which the object itself keeps taken
        found: list[object] = [cls]
        while found:
            for each in found:
                found += self._visit(each)
            found = list(self._named_attributes())

    def _visit(self, value: object) -> list[object]:
        """Hash it, and return its parts."""
        if type(value) in _SIMPLE:
            self.hash.update(pickle.dumps(value))
            return []
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        if type(value) not in (tuple, frozenset):  # Python may or may not share equal ones
            self._seen[id(value)] = len(self._seen), value
        parts = list(self._parts(value))
        return [type(value).__name__, len(parts), *parts]

    def _parts(self, value: Any) -> Iterable[object]:
        if type(value) in (list, tuple):
            return list(value)
        if type(value) is dict:
            return value.items()
        if type(value) in (set, frozenset):
            return sorted(value, key=lambda each: getattr(each, "__qualname__", None) or repr(each))
        if isinstance(value, ModuleType):
            if _is_own(value.__name__):
                self.homes.add(value.__name__)
                self._unvisited.append(dict(vars(value)))
            return [value.__name__]
        if isinstance(value, type | FunctionType):
            return self._code(value)
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property):
            return value.fget, value.fset
        with suppress(Exception):
            if (inner := inspect.unwrap(value)) is not value:  # as of a static or cached function
                return [inner, *self._data(value)]
        return self._data(value)

    def _code(self, code: type | FunctionType) -> Iterable[object]:
        home = code.__module__ or ""
        if _is_own(home):
            self.homes.add(home)
        elif code is not self._root and (is_library(home) or "<locals>" not in code.__qualname__):
            # A library's wrapper may have the user's function inside.
            return home, code.__qualname__, getattr(code, "__wrapped__", None)
        return _members(code) if isinstance(code, type) else self._used_by(code)

    def _data(self, value: Any) -> Iterator[object]:
        """What pickle would save of it. That is nothing for such things as an open file."""
        is_plain = isinstance(value, _PLAIN + _SIMPLE) or _is_own(type(value).__module__)
        with suppress(Exception):
            saved = value.__reduce_ex__(4)
            if isinstance(saved, str):  # the name of a library's function
                yield saved
            elif is_plain or not self._plain_data_only:
                yield from saved[:3]
                yield from (list(items) for items in saved[3:5] if items)

    def _used_by(self, function: FunctionType) -> Iterator[object]:
        for code in code_objects(function):
            constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
            self._names.update(code.co_names, _texts(constants))
            yield from (code.co_code, code.co_names, tuple(constants))
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for place, step in enumerate(steps):
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    yield function.__globals__.get(step.argval)
                elif step.opname == "IMPORT_NAME":
                    level, names = (each.argval for each in steps[place - 2 : place])
                    yield _imported(function, step.argval, names, level)
            if {"globals", "eval"} & set(code.co_names):
                self._names.add("vars")
                self._unvisited.append(dict(function.__globals__))
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        yield from closed_over(function)

    def _named_attributes(self) -> Iterator[object]:
        """A module can be handed around, so a name counts wherever in the code it stands."""
        takes_all = self._names & _INDIRECT and not self._plain_data_only
        for attributes in self._unvisited:
            for name in sorted(attributes if takes_all else attributes.keys() & self._names):
                if not name.startswith("__"):
                    yield name, attributes.pop(name)


def _members(cls: type) -> Iterator[object]:
    yield from (cls.__name__, cls.__bases__)
    for name, member in vars(cls).items():
        if isinstance(getattr(member, "__func__", member), FunctionType) or name[:2] != "__":
            yield name, member


def _texts(constants: Iterable[object]) -> Iterator[str]:
    for each in constants:
        if isinstance(each, str):
            yield each
        elif isinstance(each, tuple):
            yield from _texts(each)


def _imported(function: FunctionType, name: str, names: Any, level: int) -> ModuleType | None:
    """What an `import` inside the function gives, if that is one of the user's modules."""
    with suppress(Exception, SystemExit):  # it is reported if the function ever gets that far
        if level or _is_own(name.partition(".")[0], may_be_unimported=True):
            return importlib.__import__(name, function.__globals__, None, names or (), level)
    return None


def _is_own(module: str, *, may_be_unimported: bool = False) -> bool:
    """Whether it is neither Python's, nor banditfleet's, nor an installed library's."""
    if is_library(module):
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    if may_be_unimported and module not in sys.modules:
        file = getattr(find_spec(module), "origin", None)
    is_installed = {"site-packages", "dist-packages"} & set(Path(file or "").parts)
    return module == "__main__" or not is_installed
