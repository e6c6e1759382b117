import subprocess
import sys
from typing import get_args

import pytest

from banditfleet.scenario.loading import load
from banditfleet.tasks import Part, task_names, task_part
from banditfleet_core.errors import InputError


def test_the_tasks_are_the_folders_with_the_default_first():
    assert task_names() == ("fleet", "covert")


@pytest.mark.parametrize("name", task_names())
def test_a_task_has_every_part(name):
    for part in get_args(Part):
        assert task_part(name, part).__name__.startswith(f"banditfleet.tasks.{name}.")
    assert task_part(name, "report").TEMPLATE.is_file()


def test_loading_a_scenario_imports_no_other_part_or_task():
    code = "import sys, banditfleet.scenario.loading as s; s.load(); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    parts = {task_part(name, part).__name__ for name in task_names() for part in get_args(Part)}
    assert parts & modules == {"banditfleet.tasks.fleet.scenario.planning"}


@pytest.mark.parametrize("task", ["protocol", "fleet.keys", "", 1, ["fleet"]])
def test_a_scenario_can_name_nothing_but_a_task(task):
    with pytest.raises(InputError, match="task: is unknown"):
        load({"task": task})
