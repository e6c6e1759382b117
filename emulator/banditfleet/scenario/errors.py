"""What is wrong with a scenario, in the user's terms: the key, the cause and the fix."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from banditfleet.scenario.keys import ARM_FORMS, TaskKeys
from banditfleet.tasks import DEFAULT_TASK, task_names, task_part
from banditfleet_core.names import nearest, suggest
from banditfleet_machines.noise import ATTACKS, Noise

_WANTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "string_type": "text in quotes",
    "bool_type": "true or false",
    "list_type": "a list in [ ]",
    "tuple_type": "a list in [ ]",
    "dict_type": "a table, such as {{ key = value }}",
    "model_type": "a table, such as {{ key = value }}",
    "greater_than": "above {gt:,.15g}",
    "greater_than_equal": "at least {ge:,.15g}",
    "less_than": "below {lt:,.15g}",
    "less_than_equal": "at most {le:,.15g}",
}


class ScenarioError(Exception):
    """A mistake at one key. `load` catches it, and adds the name of the scenario's file."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.key = key


def explain(error: ValidationError, model: type[BaseModel], document: object) -> ScenarioError:
    """Pydantic lists every error. Pick the one that most likely caused the others, and word it."""
    # A mistyped key also shows up as a missing one.
    finding = min(error.errors(include_url=False), key=lambda f: f["type"] != "extra_forbidden")
    path = [part for part in finding["loc"] if part not in (*ARM_FORMS, "[key]")]
    return ScenarioError(_dotted(path, document), _problem(finding, path, model))


def _dotted(path: list[int | str], document: Any) -> str:
    """The key as `--set` takes it: a machine or a client by its id, and others by position."""
    match path:
        case ["machines" | "clients" as table, int(position), _, *_]:
            id = document[table][position].get("id")
            if isinstance(id, str) and path[2] != "id":
                path = [table, id, *path[2:]]
    return ".".join(f"{part!s:.100}" for part in path)


def _problem(finding: Mapping[str, Any], path: list[int | str], top: type[BaseModel]) -> str:
    kind, given, context = finding["type"], finding["input"], finding.get("ctx", {})
    tables = top.tables if issubclass(top, TaskKeys) else {}
    table = next((tables[part][0] for part in reversed(path[:-1]) if part in tables), top)
    if kind == "extra_forbidden":
        return _unknown_key(str(path[-1]), table, top)
    if kind == "missing":
        field = table.model_fields.get(str(path[-1]))
        return f"is missing; add it. {field.description if field else ''}".strip()
    if kind == "value_error":
        return str(context["error"])
    if kind == "literal_error" and table is Noise and str(given) in ATTACKS:
        return f'"{given}" is an attack; write kind = "corrupted", attack = "{given}"'
    if kind == "literal_error":
        choices = re.findall("'(.*?)'", context["expected"])
        if not choices:  # they are numbers
            return f"must be {context['expected']}, not {_shown(given)}"
        return f"{_shown(given)} is unknown; {suggest(str(given), choices)}"
    if kind == "too_short":
        return f"needs at least {context['min_length']}, but lists {len(given)}"
    if kind == "too_long":
        return f"takes at most {context['max_length']:,}, but lists {len(given):,}"
    if kind == "list_type" and path[-1] in tables:
        return f"write [[{path[-1]}]], in double brackets, above each entry"
    if kind in _WANTED:
        problem = f"must be {_WANTED[kind].format(**context)}, not {_shown(given)}"
        if kind in ("int_type", "float_type") and isinstance(given, str):
            problem += "; write it like 20_000 or 0.25, with no quotes, commas or units"
        return problem
    return f"{finding['msg'].replace('Input should', 'must')}, not {_shown(given)}"


def _unknown_key(key: str, table: type[BaseModel], top: type[BaseModel]) -> str:
    if table is not top and key in _keys_of(top):
        return "belongs at the top of the file; move it above the first [table]"
    unknown = f"unknown key; {suggest(key, _keys_of(table))}"
    if not issubclass(top, TaskKeys):
        return unknown
    if homes := [home for model, home in top.tables.values() if key in _keys_of(model)]:
        if nearest(key, _keys_of(table)):
            return f"{unknown} As spelled, it belongs {homes[0]}"
        return f"is in the wrong place; it belongs {homes[0]}"
    return (table is top and _of_another_task(key, top)) or unknown


def _of_another_task(key: str, top: type[TaskKeys]) -> str | None:
    tasks = {task_part(name, "planning").KEYS: name for name in task_names()}
    owner = next((name for model, name in tasks.items() if key in _keys_of(model)), None)
    if owner and tasks[top] == DEFAULT_TASK:
        return f'belongs to a {owner} scenario; add task = "{owner}"'
    return owner and f'does not apply when task = "{tasks[top]}"; remove it'


def _keys_of(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def _shown(given: object) -> str:
    if isinstance(given, bool):
        return str(given).lower()
    return (
        f'"{given:.60}"' if isinstance(given, str) and given.isprintable() else reprlib.repr(given)
    )
