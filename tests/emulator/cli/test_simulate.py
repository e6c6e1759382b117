import os
import pty
import re
from contextlib import suppress

import pytest

from banditfleet import read_sweep, simulate
from tests.support.commands import banditfleet, small, started, summary_of, write


def test_json_holds_every_run_and_the_figures(tmp_path):
    options = "--runs", 2, "--seed", 1, "--set", "h=1", "--vary", "exclusion.rules=paper,none"
    done = banditfleet("simulate", write(tmp_path, small()), *options, "--json", cwd=tmp_path)
    expected = simulate(small(seed=1, h=1), runs=2, vary={"exclusion.rules": ["paper", "none"]})
    assert summary_of(done) == {
        "runs": [run.model_dump() for run in expected.runs],
        **expected.overview(),
    }
    assert (expected.runs[0].outcome, done.returncode) == ("all-excluded", 0)
    assert [path.name for path in tmp_path.iterdir()] == ["fleet.toml"]


def test_a_terminal_gets_a_bar_and_a_table_that_fits(tmp_path):
    ours, theirs = pty.openpty()
    options = "--vary", "machines.evil.noise.after=0,50", "--vary", "fleet='[red]a'", "--runs", 6
    terminal = {
        "stdout": theirs,
        "stderr": theirs,
        "env": os.environ | {"COLUMNS": "80", "TERM": "xterm"},
    }
    with started("simulate", write(tmp_path, small()), *options, cwd=tmp_path, **terminal):
        os.close(theirs)
        output = b""
        with (
            os.fdopen(ours, "rb", buffering=0) as screen,
            suppress(OSError),
        ):  # at the end, on Linux
            while chunk := screen.read(4096):
                output += chunk
    text = re.sub(r"\x1b\[[\d;?]*\w", "", output.decode())
    assert "12/12" in text
    regrets, shares = r"[\d,]+ +[\d,]+", r"100\.0% +100\.0%"
    assert re.search(rf"\n50 +\[red\]a +{regrets} +{shares} +\d+\r\n.* 54\.1%–100\.0%", text)
    assert re.search(r"\n50 +\[red\]a +0\.0%\r\n +0\.0%–45\.9%", text)  # in a second table
    assert max(map(len, text.splitlines())) <= 80


def test_a_covert_task_is_shown_beside_its_bound_and_its_warden(tmp_path):
    scenario = {"task": "covert", "arms": [1, 0], "warden": [0.3, 1], "eta": 0.1, "delta": 0.01}
    options = "--runs", 5, "--vary", "mode=open", "--warden", "--out", "out"
    done = banditfleet("simulate", write(tmp_path, scenario), *options, cwd=tmp_path)
    assert "γ* = 0.0798024" in done.stdout
    error = read_sweep(tmp_path / "out").cells[0].warden["open"]["error"]
    assert error < 0.2
    assert re.search(rf"open +2,000 +{error:.3f}", done.stdout)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--vary", "h"], "write KEY=V1,V2"),
        (["--vary", "h=1", "--vary", "h=2"], "--vary h is given twice"),
    ],
)
def test_bad_options_exit_with_2(options, expected, tmp_path):
    done = banditfleet("simulate", *options, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert expected in done.stderr
