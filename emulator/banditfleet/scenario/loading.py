"""Loads a scenario in any of its forms, with overrides, and gives a plan or one clear error."""

import os
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import reduce
from operator import or_
from pathlib import Path
from secrets import randbits
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from banditfleet.scenario.documents import (
    Document,
    NameClass,
    importable_name,
    merge,
    override,
    parse_value,
    plain,
    read_document,
    spelt_out,
)
from banditfleet.scenario.errors import ScenarioError, explain
from banditfleet.scenario.plans import Plan, planning_of
from banditfleet.tasks import DEFAULT_TASK, task_names
from banditfleet_core.errors import InputError
from banditfleet_core.files import expanded
from banditfleet_core.names import suggest
from banditfleet_machines.noise import Noise

DEFAULT_SCENARIO = Path(__file__).with_name("default.toml")
TELEMETRY_SCENARIO = Path(__file__).with_name("telemetry.toml")

Source = str | os.PathLike[str] | Mapping[str, Any] | Plan | None
"""A scenario's path, its keys, a plan, or None for the default scenario."""

_Model = TypeVar("_Model", bound=BaseModel)


def load(
    source: Source = None,
    *,
    seed: int | None = None,
    overrides: Mapping[str, Any] = {},
    merged: Mapping[str, Mapping[str, Any]] = {},
    recorded: bool = False,
    name_class: NameClass = importable_name,
) -> Plan:
    """Check a scenario and resolve it, or raise `InputError`. This runs none of the user's code.

    `overrides` maps dotted keys, such as "machines.flaky.noise.rate", to their new values.
    `merged` has tables that are first merged into the scenario's.
    `recorded` is for a stored run, which must open even if its trace would now be refused.
    """
    earlier = source if isinstance(source, Plan) else None
    if earlier and seed is None and not (overrides or merged):
        return earlier
    overrides = {**overrides, **({} if seed is None else {"seed": seed})}
    origin, given = _open(source)
    try:
        document = plain(given, name_class=name_class)
        if isinstance(source, Mapping):
            document = spelt_out(document)
        merge(document, merged, name_class)
        for key, value in overrides.items():
            override(document, key, value, name_class)
        plan = _plan(document, folder_of(source), earlier)
    except ScenarioError as error:
        at, changed = f"{error.key}.", (*merged, *overrides)
        if any(f"{key}.".startswith(at) or at.startswith(f"{key}.") for key in changed):
            origin += ", as overridden"
        raise InputError(f"{origin}: {error}") from None
    if plan.trace and plan.trace.doubt and not recorded:
        raise InputError(plan.trace.doubt)
    return plan


def load_beside(plan: Plan, document: Document) -> Plan:
    """Load another scenario from the same run folder as `plan`, with its trace and modules."""
    try:
        return _plan(document, plan.folder, plan)
    except ScenarioError as error:
        raise InputError(f"A scenario of the run in {plan.folder}: {error}") from None


def _open(source: Source) -> tuple[str, Mapping[str, Any]]:
    """What to call the scenario in a message, and its keys."""
    if source is None:
        return "the default scenario", read_document(DEFAULT_SCENARIO)
    if isinstance(source, Plan):
        return "the scenario", source.written
    if isinstance(source, Mapping):
        return "the scenario", source
    path = expanded(source)
    return str(path), read_document(path)


def folder_of(source: Source) -> Path:
    """The folder that the scenario's paths are relative to."""
    if isinstance(source, Plan):
        return source.folder
    return Path() if source is None or isinstance(source, Mapping) else expanded(source).parent


def _plan(document: Document, folder: Path, earlier: Plan | None) -> Plan:
    name, names = document.get("task", DEFAULT_TASK), task_names()
    if name not in names:
        raise ScenarioError("task", f"is unknown; {suggest(str(name), names)}")
    planning = planning_of(name)
    keys, written = _validate(planning.KEYS, document), plain(document)
    if written != document:  # a key that was removed must not count as given
        keys = _validate(planning.KEYS, written)
    seed = keys.seed
    if seed is None:
        seed = earlier.seed if earlier else randbits(53 if keys.needs_secret_seed else 31)
    return planning.make_plan(keys, written, seed, folder, earlier)


def _validate(model: type[_Model], document: object) -> _Model:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        # A key that an override removed is left in as None, so that a mistyped one is reported.
        # If none was mistyped, drop them and try again.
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


def check_own_code(plan: Plan, *, dry_runs: bool = True) -> None:
    """Import the user's classes and files and try them out, to find a mistake before a run starts.

    What they print goes to standard error, so that it cannot end up in the output of `--json`.
    """
    with redirect_stdout(sys.stderr):
        plan.import_own_code()
        if dry_runs:
            plan.check_repeatable()


class _ForToml(GenerateJsonSchema):
    """A schema for editors: without null, which TOML lacks, and in draft 7, which they read."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        if schema.get("default") is None:
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        result = super().tuple_schema(schema)
        if "prefixItems" in result:
            result["items"] = result.pop("prefixItems")
        return result

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    any_keys = reduce(or_, (planning_of(name).KEYS for name in task_names()))
    schema = TypeAdapter[Any](any_keys).json_schema(
        ref_template="#/definitions/{model}", schema_generator=_ForToml
    )
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "banditfleet scenario",
        "anyOf": schema["anyOf"],
        "definitions": schema["$defs"],
    }
