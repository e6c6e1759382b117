"""The way in: any form of a scenario, with overrides, to a plan or to one clear error."""

import os
from collections.abc import Mapping
from pathlib import Path
from secrets import randbits
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from banditfleet.files import expanded
from banditfleet.scenario.covert import plan_covert
from banditfleet.scenario.documents import Document, plain, read_document
from banditfleet.scenario.fleet import plan_fleet
from banditfleet.scenario.keys import CovertKeys, FleetKeys
from banditfleet.scenario.mistakes import ScenarioError, explain
from banditfleet.scenario.names import suggest
from banditfleet.scenario.overrides import override, parse_value
from banditfleet.scenario.plans import CovertPlan, FleetPlan, Plan
from banditfleet_core.errors import InputError
from banditfleet_machines.custom import load_class
from banditfleet_machines.noise import Noise

DEFAULT_SCENARIO = Path(__file__).with_name("default.toml")

Source = str | os.PathLike[str] | Mapping[str, Any] | Plan | None
"""A scenario's path, its keys, a plan, or None for the default scenario."""

_Model = TypeVar("_Model", bound=BaseModel)


def load(
    source: Source = None, *, seed: int | None = None, overrides: Mapping[str, Any] = {}
) -> Plan:
    """Check a scenario and resolve it, or raise `InputError`. This runs none of the user's code.

    `overrides` maps dotted keys, such as "machines.flaky.noise.rate", to their new values.
    """
    earlier = source if isinstance(source, FleetPlan | CovertPlan) else None
    if earlier and seed is None and not overrides:
        return earlier
    overrides = {**overrides, **({} if seed is None else {"seed": seed})}
    origin, given, folder = _open(source)
    try:
        document = plain(given)
        for key, value in overrides.items():
            override(document, key, value)
        return _plan(document, folder, earlier)
    except ScenarioError as error:
        at = f"{error.key}."
        blamed = any(f"{key}.".startswith(at) or at.startswith(f"{key}.") for key in overrides)
        raise InputError(f"{origin}{', as overridden' if blamed else ''}: {error}") from None


def _open(source: Source) -> tuple[str, Mapping[str, Any], Path]:
    """What to call the scenario in a message, its keys, and the folder that it is relative to."""
    if source is None:
        return "the default scenario", read_document(DEFAULT_SCENARIO), Path()
    if isinstance(source, FleetPlan | CovertPlan):
        return "the scenario", source.written, source.folder
    if isinstance(source, Mapping):
        return "the scenario", source, Path()
    path = expanded(source)
    return str(path), read_document(path), path.parent


def _plan(document: Document, folder: Path, earlier: Plan | None) -> Plan:
    task = document.get("task", "fleet")
    if task not in ("fleet", "covert"):
        raise ScenarioError("task", f"is unknown; {suggest(str(task), ['fleet', 'covert'])}")
    keys = _validate(CovertKeys, document) if task == "covert" else _validate(FleetKeys, document)
    seed = keys.seed
    if seed is None:
        # A warden could try all 2³¹ short seeds.
        seed = earlier.seed if earlier else randbits(53 if task == "covert" else 31)
    if isinstance(keys, CovertKeys):
        return plan_covert(keys, plain(document), seed, folder)
    return plan_fleet(keys, plain(document), seed, folder, earlier.trace if earlier else None)


def _validate(model: type[_Model], document: object) -> _Model:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        # A key that an override removed is still there as None, in case it was mistyped.
        removed = [finding["type"] for finding in error.errors() if finding["input"] is None]
        if removed and "extra_forbidden" not in removed and document is not None:
            return _validate(model, plain(document))
        raise explain(error, model, document) from None


def parse_noise(text: str) -> Noise:
    """A noise model written as in a scenario: `{kind="defective", rate=0.3}`."""
    try:
        return _validate(Noise, parse_value(text, "noise"))
    except ScenarioError as error:
        raise InputError(f"noise: {error}") from None


def check_classes(plan: Plan) -> None:
    """Import the user's policy and attacks, so that a wrong name is found before any run starts."""
    for name in plan.classes:
        is_policy = name == plan.resolved["policy"]["name"]
        method, arguments = ("command", "history") if is_policy else ("pull", "command, history")
        if not hasattr(load_class(name, plan.folder), method):
            raise InputError(f"{name} lacks a method; add def {method}(self, {arguments})")
