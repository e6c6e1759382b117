"""Finds the algorithms that are one file each, and calls one of them by its number."""

import importlib
import inspect
import pkgutil
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any, ClassVar, NamedTuple

from pydantic import Field

from banditfleet_core.errors import InputError
from banditfleet_core.usercode.calling import guarded

USER_STEPS = (
    *("index", "choose", "update"),
    *("forced_command", "pulled_arm", "reported", "leaves_alone"),
    "holds",
)


class Setting(NamedTuple):
    """A scenario key that a policy or a noise model brings with it, in its `SETTINGS`."""

    type: Any  # as pydantic reads it
    example: Any  # for messages and the shared tests. For a policy it is also the default.
    description: str
    required: bool = True  # of a noise model. One that is left out is 0.
    replaces: str | None = None  # a required setting that this one may be given in place of

    @property
    def field(self) -> tuple[Any, Any]:
        """For pydantic's `create_model`."""
        return self.type | None, Field(None, description=self.description)


def discover(package: ModuleType) -> dict[str, ModuleType]:
    """A package's modules by name, with `-` for `_`, sorted by their `ORDER` and then by name."""
    modules = {
        found.name.replace("_", "-"): importlib.import_module(f"{package.__name__}.{found.name}")
        for found in pkgutil.iter_modules(package.__path__)
    }
    return dict(sorted(modules.items(), key=lambda item: (getattr(item[1], "ORDER", 0), item[0])))


def settings_of(modules: Mapping[str, ModuleType], taken: Collection[str]) -> dict[str, Setting]:
    """The settings of all these modules, each described for every module that has it."""
    merged: dict[str, Setting] = {}
    for name, module in modules.items():
        for key, setting in getattr(module, "SETTINGS", {}).items():
            first = merged.get(key, setting._replace(description=""))
            if key in taken or first.type != setting.type:
                raise TypeError(f"{module.__file__}: {key} already has another meaning; rename it")
            description = f"{first.description} {name}: {setting.description}".lstrip()
            merged[key] = first._replace(description=description)
    return merged


class UserSteps:
    """The functions of a user's file, which every switch calls for the case `number`.

    That number is the address of a table, which `compiling.link` fills with the addresses of their
    machine code. So a new file is compiled on its own, and never with the code that calls it.
    """

    by_number: ClassVar[dict[int, "UserSteps"]] = {}

    def __init__(
        self, name: str, module: ModuleType, checked: Mapping[str, Callable[..., Any]]
    ) -> None:
        self.name, self.module, self.checked = name, module, checked
        self.plain = {step: guarded(f"{name}: {step}", each) for step, each in checked.items()}
        for step, each in checked.items():
            _check_arguments(name, vars(module).get(step), list(inspect.signature(each).parameters))
        self.addresses = array("q", [0] * len(USER_STEPS))
        self.number = self.addresses.buffer_info()[0]
        self.by_number[self.number] = self


def _check_arguments(name: str, function: object, arguments: list[str]) -> None:
    if isinstance(function, FunctionType):
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError:
            raise InputError(
                f"{name}, line {function.__code__.co_firstlineno}: the arguments are wrong; "
                f"write def {function.__name__}({', '.join(arguments)})"
            ) from None


def switch(functions: Iterable[Callable[..., Any]], step: str, returns: type) -> Callable[..., Any]:
    """`call(number, *arguments)`, which calls that function. Compiled, it is a chain of `if`s.

    For the number of a `UserSteps` it calls that one's `step`, or if it has none, the first case.
    """
    cases = tuple(functions)
    count, users = len(cases), UserSteps.by_number

    def call(number: int, *arguments: Any) -> Any:
        if number < count:
            return cases[number](*arguments)
        return (users[number].plain.get(step) or cases[0])(*arguments)

    vars(call).update(cases=cases, slot=USER_STEPS.index(step), returns=returns)
    return call
