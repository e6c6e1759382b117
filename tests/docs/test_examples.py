"""The manual's examples run."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command

from banditfleet.cli import app
from banditfleet.scenario.loading import load

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: .+ -->\n+)?^```(\w+)\n((?s:.*?))^```", re.MULTILINE)


def blocks(language):
    return [
        pytest.param(
            match[3], id=f"{page.relative_to(ROOT)}:{text[: match.start(3)].count(chr(10))}"
        )
        for page in PAGES
        for text in [page.read_text(encoding="utf-8")]
        for match in BLOCK.finditer(text)
        if match[2] == language and not match[1]
    ]


@pytest.mark.parametrize("text", blocks("toml"))
def test_a_toml_block_parses_and_a_whole_scenario_loads(text, tmp_path):
    keys = tomllib.loads(text)
    assert keys
    if {"rounds", "task"} & keys.keys():
        shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
        (tmp_path / "block.toml").write_text(text, encoding="utf-8")
        assert load(tmp_path / "block.toml").machine_ids


@pytest.mark.parametrize("text", blocks("python"))
def test_a_python_block_runs(text, tmp_path):
    (tmp_path / "test_block.py").write_text(text, encoding="utf-8")
    runner = ["-m", "pytest"] if "def test_" in text else []
    environment = {key: value for key, value in os.environ.items() if "PYTEST" not in key}
    command = [sys.executable, *runner, "test_block.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("text", blocks("sh"))
def test_a_shell_block_names_only_commands_options_and_examples_that_exist(text):
    commands = get_command(app).commands
    for line in re.findall(r"(?m)^\S*banditfleet (.*)", text.replace("\\\n", " ")):
        name, *words = shlex.split(line, comments=True)
        options = {option for parameter in commands[name].params for option in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= options, line
    for path in re.findall(r"examples/[\w./]+", text):
        assert (ROOT / path).exists()


def test_the_reference_lists_every_command():
    page = (ROOT / "docs/reference/commands.md").read_text(encoding="utf-8")
    commands = {name for name, each in get_command(app).commands.items() if not each.hidden}
    assert commands <= set(re.findall(r"(?m)^\| `([\w-]+)", page))
