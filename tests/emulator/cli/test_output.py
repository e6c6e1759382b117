"""What the commands print is right in any locale, and no user's text drives the terminal."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet import cli, load
from banditfleet.display.text import ascii_json
from banditfleet_core.errors import InputError
from tests.support.commands import banditfleet, small, write

NAMES = ["Küche", "北", "南"]


def in_latin_1(*arguments, cwd):
    environment = {**os.environ, "PYTHONIOENCODING": "latin-1"}
    done = banditfleet(*arguments, cwd=cwd, env=environment, encoding="latin-1")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_json_keeps_every_name_and_a_table_prints_under_latin_1(tmp_path):
    scenario = write(tmp_path, small(rounds=64, machines=[{"id": id} for id in NAMES]))
    summary = json.loads(in_latin_1("run", scenario, "--json", cwd=tmp_path))
    assert list(summary["machines"]) == NAMES
    sweep = "simulate", scenario, "--runs=2"
    assert json.loads(in_latin_1(*sweep, "--json", cwd=tmp_path))["runs"][0] == summary
    assert "regret" in in_latin_1(*sweep, cwd=tmp_path)


@given(st.dictionaries(st.text(), st.text()))
def test_json_means_the_same_in_ascii(value):
    text = ascii_json(json.dumps(value, ensure_ascii=False, indent=2))
    assert text.isascii()
    assert json.loads(text) == value


@pytest.mark.parametrize("code", ["\x1b]0;owned\x07", "\x9b2J", "\r", "\u202e"])
def test_an_error_spells_out_what_a_terminal_would_obey(code):
    assert str(InputError(f"北 {code}\nnext")) == f"北 {ascii(code)[1:-1]}\nnext"


def test_running_out_of_memory_is_one_line(monkeypatch):
    monkeypatch.setattr(cli, "app", lambda *_, **__: bytearray(2**62))
    with pytest.raises(SystemExit, match="Error: Out of memory"):
        cli.main([])


def test_an_unknown_key_is_shown_as_text(tmp_path):
    done = banditfleet("run", write(tmp_path, small() | {"\x1b]0;owned\x07": 1}), cwd=tmp_path)
    assert done.returncode == 2
    assert r"\x1b]0;owned\x07" in done.stderr


def onto_a_full_disk(*arguments, redirection, cwd):
    shell = "sh", "-c", f'exec "$@" {redirection}', "sh"
    return banditfleet(*arguments, cwd=cwd, prefix=shell)


@pytest.mark.parametrize(("redirection", "notes"), [(">/dev/full", 1), (">/dev/full 2>&1", 0)])
def test_a_run_goes_on_when_its_output_cannot_be_written(tmp_path, redirection, notes):
    scenario = write(tmp_path, small(rounds=64))
    done = onto_a_full_disk("run", scenario, "--out=run", redirection=redirection, cwd=tmp_path)
    assert (done.returncode, load(tmp_path / "run").summary.outcome) == (0, "completed")
    assert done.stderr.count("No space left on device") == len(done.stderr.splitlines()) == notes


def test_a_summary_that_was_asked_for_and_cannot_be_printed_is_an_error(tmp_path):
    arguments = "run", write(tmp_path, small(rounds=64)), "--json", "--out=run"
    done = onto_a_full_disk(*arguments, redirection=">/dev/full", cwd=tmp_path)
    assert (done.returncode, load(tmp_path / "run").summary.outcome) == (1, "completed")
    assert "Error: Cannot print the summary: No space left on device" in done.stderr


@pytest.mark.parametrize("command", [["--version"], ["simulate", "--set=rounds=64", "--json"]])
def test_any_other_command_ends_with_one_error_on_a_full_disk(tmp_path, command):
    done = onto_a_full_disk(*command, redirection=">/dev/full", cwd=tmp_path)
    assert done.returncode == 1
    [error] = done.stderr.splitlines()
    assert error.startswith("Error: Cannot write the output: No space left on device.")
