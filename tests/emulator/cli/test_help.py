import shlex
from importlib.metadata import version

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from banditfleet.cli import app

COMMANDS = {name: each for name, each in get_command(app).commands.items() if not each.hidden}


def output(*arguments, **options):
    done = CliRunner().invoke(app, arguments, prog_name="banditfleet", terminal_width=78, **options)
    assert done.exit_code == 0, done.output
    return done.output


def test_each_command_has_a_whole_summary_on_one_line():
    summaries = output("--help").partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in summaries] == list(COMMANDS)
    assert [line for line in summaries if line.endswith("...")] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_that_fits_and_can_be_copied(name):
    example = output(name, "--help").partition("Example:\n")[2].partition("\n\n")[0]
    assert max(map(len, example.splitlines())) <= 80
    [line] = example.replace("\\\n", "").splitlines()
    program, command, *arguments = shlex.split(line)
    assert (program, command) == ("banditfleet", name)
    COMMANDS[name].make_context(name, arguments)


def test_the_version():
    assert output("--version") == f"banditfleet {version('banditfleet')}\n"


def test_the_shell_completes_a_command():
    asked = {"_BANDITFLEET_COMPLETE": "complete_bash", "COMP_WORDS": "banditfleet che"}
    assert output(env=asked | {"COMP_CWORD": "1"}).split() == ["check-device"]
