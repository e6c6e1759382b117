"""What a run is for: one folder for each task. A scenario's `task` is the folder's name.

A task has six parts, each a module. What a part must provide is a protocol, which stands beside
the shared code that calls it:

    planning    the scenario's keys, and the plan that they make    scenario/plans.py
    hosting     a run on the agent's side, and its pulls            record/folder.py
    invariants  what `verify` checks                                record/verify.py
    display     a run in words, and its live board                  result.py, display/view.py
    report      the run's HTML page                                 display/report.py
    sweep       how simulated runs are played, scored and shown     simulation/grid.py

A part is imported on first use, so that a machine's process loads no report and a run no
simulator. In the protocols, an argument typed `Any` is the task's own kind of that thing.
"""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, Literal

DEFAULT_TASK = "fleet"

Part = Literal["planning", "hosting", "invariants", "display", "report", "sweep"]


@cache
def task_names() -> tuple[str, ...]:
    """The default first."""
    names = (module.name for module in iter_modules(__path__) if module.ispkg)
    return tuple(sorted(names, key=lambda name: name != DEFAULT_TASK))


def task_part(task: str, part: Part) -> Any:
    """The module that the task's `PARTS` names for this part."""
    package = f"{__name__}.{task}"
    return import_module(f"{package}.{import_module(package).PARTS[part]}")
