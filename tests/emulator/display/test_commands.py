"""The view of real runs, in a real pseudo-terminal and in pipes."""

import json
import re
import shlex
import signal

import banditfleet
from tests.support.commands import banditfleet as command
from tests.support.commands import small, started, wait_until, write
from tests.support.terminal import environment, terminal

ENDLESS = 100_000_000


def test_a_terminal_shows_the_board_and_ctrl_c_leaves_the_way_to_resume(tmp_path):
    write(tmp_path, small(rounds=ENDLESS))
    with terminal() as screen:
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), screen.end)
        with started("run", "fleet.toml", cwd=tmp_path, env=environment(), **ends) as process:
            board = wait_until(lambda: screen.showing(" left", "excluded  evil:", "earned"))
            process.send_signal(signal.SIGINT)
            assert process.wait(100) == 130

    assert re.search(r"^Seed 7, broker mqtt://127\.0\.0\.1:\d+, recording to runs/", board, re.M)
    assert re.search(r"^good-1 +active +[\d,]+ +0 +0\.\d\d  [━╸]*·+│ +\d+%$", board, re.M)
    assert re.search(r"^evil +excluded .* ━+┫ (trailing|outvoted)$", board, re.M)
    assert board.index("towards a verdict") < board.index("excluded  evil:")

    [folder] = (tmp_path / "runs").iterdir()
    rounds = banditfleet.load(folder).summary.rounds
    assert "┫" not in screen.text
    assert screen.text.count("excluded  evil:") == 1
    assert f"unfinished at round {rounds:,} of 100,000,000, with evil excluded." in screen.text
    assert screen.text.splitlines()[-2:] == [
        f"To resume: banditfleet run fleet.toml --out runs/{folder.name}",
        f"For the report: banditfleet report runs/{folder.name}",
    ]
    assert not screen.cells.cursor.hidden


def test_a_pipe_gets_plain_lines_that_end_with_a_command_that_works(tmp_path):
    scenario = write(tmp_path, small(expect={"excluded": ["good-1"]}))
    done = command("run", scenario, "--out", "my run", "--json", cwd=tmp_path, env=environment())
    lines = done.stderr.splitlines()

    at = json.loads(done.stdout)["machines"]["evil"]["excluded_at"]
    assert done.returncode == 1
    assert "\x1b" not in done.stderr
    assert lines[0].startswith("Seed 7, broker ")
    assert re.search(
        rf"^Round {at}  excluded  evil: .* its command 0 .* less than", done.stderr, re.M
    )
    assert "The agent excluded evil." in lines
    assert "Unmet expectation, excluded: expected good-1, but got evil." in lines
    assert "To resume" not in done.stderr

    _, *arguments = shlex.split(lines[-1].removeprefix("For the report: "))
    assert command(*arguments, cwd=tmp_path).stdout == "my run/report.html\n"
    assert "expected good-1" in (tmp_path / "my run/report.html").read_text(encoding="utf-8")


def test_a_closed_pipe_does_not_harm_the_run(tmp_path):
    with started("run", write(tmp_path, small()), "--out", "run", cwd=tmp_path) as process:
        process.stdout.close()
        assert process.stderr.read() == ""
        assert process.wait(100) == 0
    assert banditfleet.load(tmp_path / "run").summary.outcome == "completed"
