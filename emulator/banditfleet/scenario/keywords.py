"""A scenario as a Python call gives it: in keywords, and with class objects in place of names."""

import sys
import traceback
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from banditfleet.scenario.documents import NameClass, importable_name
from banditfleet.scenario.loading import Source, folder_of, load
from banditfleet.scenario.plans import Plan
from banditfleet_core.errors import InputError
from banditfleet_core.usercode.fingerprint import fingerprint, own_modules
from banditfleet_core.usercode.loading import UserModules

# Their settings are independent. Those of any other table belong together, as a policy's do.
_MERGED_TABLES = "exclusion", "expect", "telemetry", "columns"


def load_keywords(
    scenario: Source,
    keys: Mapping[str, Any],
    *,
    seed: int | None = None,
    overrides: Mapping[str, Any] = {},
    name_class: NameClass | None = None,
) -> Plan:
    """`keys` change the scenario's keys or, without one, are the scenario. `overrides` follow.

    A table of independent settings is merged into the scenario's. Any other value replaces.
    """
    name_class = name_class or partial(_name_unless_changed, folder_of(scenario).resolve())
    if scenario is not None or not keys:
        merged = {key: keys[key] for key in _MERGED_TABLES if isinstance(keys.get(key), Mapping)}
        replaced = {key: value for key, value in keys.items() if key not in merged} | {**overrides}
        return load(scenario, seed=seed, overrides=replaced, merged=merged, name_class=name_class)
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

    def fingerprints(self) -> dict[str, str]:
        """Of each held class, by name. They are the same in any process."""
        held = self.held.items()
        return {name: fingerprint(cls, plain_data_only=True).hex()[:16] for name, cls in held}

    def keep_names(self, earlier: Mapping[str, str]) -> bool:
        """Give each held class the name that it has among these earlier `fingerprints`.

        The others take the names that are left. Returns whether any name has changed.
        """
        before, unclaimed, kept = dict(self.held), dict(earlier), {}
        for name, mark in self.fingerprints().items():
            if old := next((old for old in unclaimed if unclaimed[old] == mark), None):
                kept[old] = before[name]
                del unclaimed[old]
        self.held = kept
        for cls in before.values():
            if cls not in kept.values():
                self._hold(cls)
        self._names |= {cls: name for name, cls in self.held.items()}
        return self.held != before

    def _hold(self, cls: type) -> str:
        """Classes of one name, as a function makes them, are numbered from the second on."""
        stem = cls.__name__ if cls.__name__.isidentifier() else "Class"
        names = (f"__main__:{stem}{f'_{n}' if n > 1 else ''}" for n in count(1))
        name = next(name for name in names if name not in self.held)
        self.held[name] = cls
        return name


def _name_beside(cls: type, folder: Path) -> str | None:
    """The class's own name, if another process would get the very same class by it.

    That is not known if it uses a module of the user's that lies elsewhere, since there is no fresh
    copy of that to compare with.
    """
    match _from_file(cls, folder, plain_data_only=False):
        case (True, modules) if own_modules(cls) <= modules.paths.keys():
            return importable_name(cls)
    return None


def _name_unless_changed(folder: Path, cls: type) -> str:
    """For a real run, whose processes can only import the class."""
    name = importable_name(cls)
    match _from_file(cls, folder, plain_data_only=True):
        case (False, _):
            raise ValueError(
                f"{cls.__name__}, or something that it uses, differs from its file, which is what "
                f'a run would play. Pass the change in options, or write "{name}" to play the file'
            )
    return name


def _from_file(
    cls: type, folder: Path, *, plain_data_only: bool
) -> tuple[bool, UserModules] | None:
    """Whether importing it afresh from `folder` gives the same class, and the modules for that.

    None if it is not from there. Also if it needs a module that is making this call, since
    importing that again might repeat the call.
    """
    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file and Path(file).resolve() == folder / f"{cls.__module__}.py":
        with suppress(ValueError, InputError), redirect_stdout(sys.stderr):
            name, modules = importable_name(cls), UserModules(folder)
            modules.read(name)
            if cls.__module__ in modules.paths and callers.isdisjoint(modules.paths):
                mark = partial(fingerprint, plain_data_only=plain_data_only)
                with modules.importable():
                    fresh = mark(modules.load_class(name))
                return fresh == mark(cls), modules
    return None
