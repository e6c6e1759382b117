"""A scenario as a Python call gives it: in keywords, and with class objects in place of names."""

import sys
import traceback
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from itertools import count
from pathlib import Path
from typing import Any

from banditfleet.scenario.documents import NameClass, importable_name
from banditfleet.scenario.loading import Source, folder_of, load
from banditfleet.scenario.plans import Plan
from banditfleet_core.errors import InputError
from banditfleet_core.usercode.fingerprint import fingerprint
from banditfleet_core.usercode.loading import UserModules


def load_keywords(
    scenario: Source,
    keys: Mapping[str, Any],
    *,
    seed: int | None = None,
    overrides: Mapping[str, Any] = {},
    name_class: NameClass = importable_name,
) -> Plan:
    """`keys` change the scenario's keys or, without one, are the scenario. `overrides` follow."""
    if scenario is not None or not keys:
        return load(scenario, seed=seed, overrides={**keys, **overrides}, name_class=name_class)
    try:
        return load(keys, seed=seed, overrides=overrides, name_class=name_class)
    except InputError as error:
        if keys.keys() & {"machines", "trace", "task"}:
            raise
        raise InputError(
            f"{error}\nWith no scenario before them, the keywords are the whole scenario, such as "
            "rounds=500, h=2, arms=[0.9, 0.1], machines=3."
        ) from None


class HeldClasses:
    """Names class objects for the simulator, which can play one that no other process can import.

    A class from a file beside the scenario goes by its own name, so that every core can play it,
    provided that the file still gives that very class. Any other is held, as `__main__:Class`.
    """

    def __init__(self, scenario: Source) -> None:
        self.held: dict[str, type] = {}
        self._folder = folder_of(scenario).resolve()
        self._names: dict[type, str] = {}

    def name(self, cls: type) -> str:
        if cls not in self._names:
            self._names[cls] = _name_beside(cls, self._folder) or self._hold(cls)
        return self._names[cls]

    def _hold(self, cls: type) -> str:
        """Classes of one name, as a function makes them, are numbered from the second on."""
        stem = cls.__name__ if cls.__name__.isidentifier() else "Class"
        names = (f"__main__:{stem}{f'_{n}' if n > 1 else ''}" for n in count(1))
        name = next(name for name in names if name not in self.held)
        self.held[name] = cls
        return name


def _name_beside(cls: type, folder: Path) -> str | None:
    """None for a module that is making this call, since importing it again might repeat that."""
    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_beside = file and Path(file).resolve() == folder / f"{cls.__module__}.py"
    if is_beside and cls.__module__ not in callers:
        with suppress(ValueError, InputError), redirect_stdout(sys.stderr):
            name, modules = importable_name(cls), UserModules(folder)
            modules.read(name)
            if name.partition(":")[0] in modules.paths:
                return name if fingerprint(modules.load_class(name)) == fingerprint(cls) else None
    return None
