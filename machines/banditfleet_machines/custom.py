"""Users' own policies and attacks, named as `module:Class` in a local scenario."""

import hashlib
import importlib
import operator
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from random import Random
from types import ModuleType
from typing import Any

from banditfleet_core.errors import InputError, RunError
from banditfleet_core.streams import bits


@dataclass(frozen=True)
class History:
    """All that a machine knows before a pull. It holds neither the noise nor the true means."""

    counts: tuple[int, ...]
    """T: how often each command was given."""
    sums: tuple[float, ...]
    """S: the rewards that each command has earned."""
    round: int = 1
    """The round that this pull is for."""
    rounds: int = 1
    """The run's length, n."""
    _key: int = field(default=0, repr=False)

    @property
    def arms(self) -> int:
        return len(self.counts)

    @property
    def pulls(self) -> int:
        return sum(self.counts)

    @property
    def means(self) -> tuple[float, ...]:
        """Each command's mean reward, 0 until it is tried."""
        return tuple(s / t if t else 0.0 for s, t in zip(self.sums, self.counts, strict=True))

    @cached_property
    def random(self) -> Random:
        """A generator that depends only on the seed, the machine and its number of pulls."""
        return Random(bits(self._key, self.pulls))


class UserObject:
    """An instance of a user's class, whose every failure becomes a `RunError` that names it."""

    def __init__(self, name: str, folder: Path, options: Mapping[str, Any], arms: int) -> None:
        self._name = name
        self._arms = arms
        user_class = load_class(name, folder)
        try:
            self._instance = user_class(**options)
        except (Exception, SystemExit) as error:
            raise RunError(f"{name} could not be created: {_describe(error)}") from error

    def ask(self, method: str, *arguments: object) -> int:
        """The arm that the method returns."""
        try:
            answer = getattr(self._instance, method)(*arguments)
        except (Exception, SystemExit) as error:
            raise RunError(f"{self._name}.{method} failed: {_describe(error)}") from error
        try:
            arm = int(operator.index(answer))
        except TypeError:
            arm = -1
        if not 0 <= arm < self._arms:
            raise RunError(
                f"{self._name}.{method} returned {answer!r:.60}; "
                f"it must return an arm's number, an integer from 0 to {self._arms - 1}"
            )
        return arm


def load_class(name: str, folder: Path) -> type[Any]:
    """The class called `module:Class`, from a file in `folder` or else an installed module."""
    module_name, _, class_name = name.partition(":")
    try:
        module = _import(module_name, folder.resolve())
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if f"{module_name}.".startswith(f"{missing}."):
            raise InputError(
                f"{name}: there is no module {module_name}; "
                f"put {module_name.replace('.', '/')}.py in {folder}, or install its package"
            ) from None
        raise InputError(f"{name} could not be imported: {_describe(error)}") from error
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


def _import(module_name: str, folder: Path) -> ModuleType:
    # Last on the path, so that the user's files can import each other but shadow nothing.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    file = folder / f"{module_name}.py"
    if not file.is_file():
        importlib.invalidate_caches()
        return importlib.import_module(module_name)
    # Named by place and content: one process may meet two files of one name, or an edited one.
    source = file.read_bytes()
    unique_name = f"{module_name}_{hashlib.sha256(bytes(file) + source).hexdigest()[:12]}"
    if unique_name not in sys.modules:
        module = sys.modules[unique_name] = ModuleType(unique_name)
        module.__file__ = str(file)
        try:
            exec(compile(source, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[unique_name]
            raise
    return sys.modules[unique_name]


def _describe(error: BaseException) -> str:
    """The error in one line, with the line of the user's code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if f.filename != __file__ and "importlib" not in f.filename]
    own_file = [frame for frame in theirs if frame.filename == theirs[0].filename]
    place = f" ({Path(own_file[-1].filename).name}, line {own_file[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}: {error!s:.400}{place}"
