"""Finds the policies, noise models and rules, which are one file each, and calls them by number.

Compiled code cannot hold a list of functions, so it holds numbers, and a *switch* makes the call.
"""

import importlib
import inspect
import pkgutil
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any, ClassVar, NamedTuple

from pydantic import Field

from banditfleet_core.errors import InputError
from banditfleet_core.usercode.calling import guarded, read_only

USER_STEPS = (
    *("index", "choose", "update"),
    *("forced_command", "pulled_arm", "reported", "leaves_alone"),
    "holds",
)
"""The *steps*: those functions that are called at each pull or check, and so are compiled."""


class Setting(NamedTuple):
    """A scenario key that a policy or a noise model brings with it, in its `SETTINGS`."""

    type: Any  # as pydantic reads it
    example: Any  # for messages and the shared tests. For a policy it is also the default.
    description: str
    required: bool = True  # for a noise model. If not, it is 0 when it is left out.
    replaces: str | None = None  # a required setting that is not needed if this one is given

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
    """The settings of all these modules together. None may have a name that is `taken`.

    Where several modules have one setting, its description says what it means in each.
    """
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
    """The steps of a user's file. A switch calls one of them when it is given `number`.

    `checked` holds the steps, each wrapped in a check of its result. They are what is compiled.
    `plain` holds the same for plain Python: with read-only arguments, and errors in one line.

    `number` is the address of `addresses`, a table that `jit.linking` fills with the addresses of
    the steps' machine code. So a file is compiled by itself, apart from the code that calls it.
    """

    by_number: ClassVar[dict[int, "UserSteps"]] = {}

    def __init__(
        self, name: str, module: ModuleType, checked: Mapping[str, Callable[..., Any]]
    ) -> None:
        self.name, self.module, self.checked = name, module, checked
        self.plain = {
            step: guarded(f"{name}: {step}", _with_read_only_arguments(each))
            for step, each in checked.items()
        }
        for step, each in checked.items():
            _check_arguments(name, vars(module).get(step), list(inspect.signature(each).parameters))
        self.addresses = array("q", [0] * len(USER_STEPS))
        self.number = self.addresses.buffer_info()[0]
        self.by_number[self.number] = self


def _with_read_only_arguments(step: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: step(*map(read_only, arguments))


def _check_arguments(name: str, function: object, arguments: list[str]) -> None:
    if isinstance(function, FunctionType):
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError:
            raise InputError(
                f"{name}, line {function.__code__.co_firstlineno}: the arguments are wrong; "
                f"write def {function.__name__}({', '.join(arguments)})"
            ) from None


class Switch(NamedTuple):
    """What the compiler needs to know of a switch."""

    cases: tuple[Callable[..., Any], ...]
    slot: int  # the step's place in `UserSteps.addresses`
    returns: type


def switch(functions: Iterable[Callable[..., Any]], step: str, returns: type) -> Callable[..., Any]:
    """A function `call(number, *arguments)`, which calls the one of `functions` at that place.

    Given the number of a `UserSteps`, it calls that file's `step`. If the file has no such step,
    it calls the first of `functions`.
    """
    cases = tuple(functions)
    count, users = len(cases), UserSteps.by_number

    def call(number: int, *arguments: Any) -> Any:
        if number < count:
            return cases[number](*arguments)
        return (users[number].plain.get(step) or cases[0])(*arguments)

    vars(call)["switch"] = Switch(cases, USER_STEPS.index(step), returns)
    return call


def switch_of(function: Callable[..., Any]) -> Switch | None:
    """None unless `switch` made the function."""
    return vars(function).get("switch")
