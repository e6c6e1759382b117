import io
import os
import re
import sys
from contextlib import contextmanager, redirect_stdout
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import banditfleet
from banditfleet.display.terminal import Countdown, duration
from banditfleet.display.view import View
from banditfleet.scenario.loading import load
from banditfleet.tasks.covert.hosting import CovertProgress
from banditfleet.tasks.fleet.hosting import FleetProgress
from banditfleet.tasks.fleet.views.display import draw_board
from banditfleet.updates import Notice
from banditfleet_agent.events import Back, Excluded, RunResumed, SecondChance, Unreachable
from banditfleet_agent.exclusion import Standings
from tests.support import covert
from tests.support.commands import small, wait_until
from tests.support.records import AWKWARD_NAMES, recorded
from tests.support.terminal import environment, terminal

COLOUR = re.compile(rb"\x1b\[(\d+;)*(3\d|9\d)[;m]")
OPENING = "Seed 7, broker mqtt://here:1, recording to run"


@pytest.fixture(autouse=True)
def _a_second_a_glance(monkeypatch):
    """The view never has to wait for its turn to draw."""
    clock = mock.Mock(monotonic=count().__next__, thread_time=lambda: 0.0)
    monkeypatch.setattr("banditfleet.display.view.time", clock)


@contextmanager
def on_screen(plan, columns=80, lines=24, **variables):
    variables = environment(COLUMNS=str(columns), LINES=str(lines), **variables)
    with (
        terminal(columns, lines) as screen,
        mock.patch.dict(os.environ, variables, clear=True),
        redirect_stdout(screen.end),
    ):
        yield View(plan, to_stderr=False), screen


def showing(view, plan):
    return view.showing(plan, Path("run"), "mqtt://here:1")


def progress(means, statuses=None, round=1_000, nearness=None):
    standings = Standings([0] * len(means), means, nearness or [0.0] * len(means))
    statuses = statuses or ["active"] * len(means)
    return FleetProgress(round, 2_000, statuses, [500] * len(means), standings)


@pytest.mark.parametrize("group", ["greenhouse-thermometer", "温室の温度計と湿度計"])
def test_long_names_of_one_group_stay_apart(group):
    plan = load(small(machines=[{"id": group, "count": 3}]))
    rows = draw_board(plan, progress([0.9] * 3), {}, None, 80, 20)[3:6]
    assert [row.plain.split()[0][-2:] for row in rows] == ["-1", "-2", "-3"]
    assert len({row[: row.plain.index("│")].cell_len for row in rows}) == 1


def test_a_thousand_machines_show_as_counts_and_the_most_suspicious():
    plan = load(small(machines=[{"id": "m", "count": 1_000}]))
    means, statuses = [0.9] * 1_000, ["active"] * 1_000
    means[776], statuses[499], statuses[:40] = 0.4, "suspect", ["excluded"] * 40
    nearness = [0.3 * (machine == 899) for machine in range(1_000)]
    with on_screen(plan) as (view, screen), showing(view, plan):
        for machine in range(1, 41):
            view(Excluded(64, f"m-{machine}", "its best command earns too little", "trailing"))
        view(progress(means, statuses, nearness=nearness))
        board = wait_until(lambda: screen.showing("m-40: its best"))
        assert not screen.has_scrolled

    assert "959 active, 1 suspect, 40 excluded. The most suspicious:" in board
    assert re.findall(r"^m-\d+", board, re.M)[:3] == ["m-500", "m-900", "m-777"]
    assert b"10 earlier events" in screen.sent


@pytest.mark.parametrize("width", [44, 60, 80, 110])
def test_the_gauge_fills_as_a_verdict_nears_and_only_a_verdict_fills_it(width):
    now = progress([0.9] * 4, ["active"] * 3 + ["excluded"], nearness=[0, 0.5, 1, 1])
    lines = draw_board(load(small()), now, {"evil": "trailing"}, 90, width, 20)
    heading, far, halfway, near, evil = (line.plain for line in lines[2:7])
    cells = far.count("·")
    assert lines[0].plain.rstrip().endswith("50%  90 s left")
    assert heading.index("towards a verdict") == far.index("·")
    assert cells >= 9
    assert (halfway.count("━"), evil.count("━")) == (cells // 2, cells)
    assert near.count("━") < cells
    assert [row[far.index("│") :] for row in (far, halfway, near, evil)] == [
        *("│  0%", "│ 50%", "│ 99%", "┫ trailing")
    ]


def test_rules_with_no_measure_of_nearness_have_no_gauge():
    now = FleetProgress(1, 2, ["active"] * 4, [1] * 4, Standings([0] * 4, [0.9] * 4, None))
    heading, row, *_ = draw_board(load(small()), now, {}, None, 80, 20)[2:]
    assert (heading.plain.split()[-1], row.plain.split()[-1]) == ("mean", "0.90")


def swamp(view):
    view(Excluded(64, "evil", "it turned", "outvoted"))
    for round in range(2_000):
        view(SecondChance(round, "good-2", "it tries afresh", None))
    view(progress([0.9] * 4, ["active"] * 3 + ["excluded"]))


def test_second_chances_share_one_line_of_a_terminal():
    plan = load(small())
    with on_screen(plan) as (view, screen), showing(view, plan):
        swamp(view)
        board = wait_until(lambda: screen.showing("chances, last at round 1,999 for good-2"))
    assert "┫ outvoted" in board
    assert "evil: it turned\n2,000 second chances" in board
    assert b"afresh" not in screen.sent


def test_a_pipe_gets_only_the_number_of_second_chances(capsys):
    plan = load(small())
    view = View(plan, to_stderr=False)
    with showing(view, plan):
        swamp(view)
    assert capsys.readouterr().out.splitlines()[1:] == [
        "Round 64  excluded  evil: it turned",
        "Round 1,000 of 2,000: 3 active, 1 excluded; 2,000 second chances",
    ]


def test_machines_that_go_or_return_together_share_a_line(capsys):
    plan = load(small())
    view = View(plan, to_stderr=False)
    with showing(view, plan):
        for id in "good-1", "good-2", "evil":
            view(Unreachable(64, id, "it missed its deadline"))
        view(Excluded(64, "evil", "it turned", "trailing"))
        view(Back(128, "good-1", "it answers again"))
        view(Back(192, "good-2", "it answers again"))
    assert capsys.readouterr().out.splitlines()[1:] == [
        "Round 64  unreachable  each of good-1, good-2 and evil: it missed its deadline",
        "Round 64  excluded  evil: it turned",
        "Round 128  back  good-1: it answers again",
        "Round 192  back  good-2: it answers again",
    ]


def test_the_closing_table_has_failed_reads_only_if_there_were_some(tmp_path):
    machines = [{"id": "good", "count": 3}, {"id": "deaf", "noise": {"kind": "dead-arm", "arm": 0}}]
    for name, scenario in ("none", small()), ("some", small(machines=machines)):
        result = banditfleet.load(recorded(tmp_path / name, scenario))
        with on_screen(result.plan) as (view, screen):
            view.conclude(result)
        assert ("mean reward  failed reads\n" in screen.text) == (name == "some")
    assert re.search(rf"^deaf .* {result.summary.machines['deaf'].failed:,}$", screen.text, re.M)


@given(
    means=st.lists(st.floats(0, 1), min_size=5, max_size=5),
    width=st.integers(54, 110),
    height=st.integers(7, 30),
)
def test_the_board_fits_whatever_the_names(means, width, height):
    names = ["温" * 100, "x" * 100, *AWKWARD_NAMES[:3]]
    plan = load(small(machines=[{"id": name} for name in names]))
    lines = draw_board(plan, progress(means, nearness=means), {}, 1e7, width, height)
    assert len(lines) <= height
    assert max(line.cell_len for line in lines) <= width


def test_names_stay_text_on_the_board_in_events_and_in_the_table(tmp_path):
    names = ["[bold]:smile:", "[/red]", "$x_1$"]
    result = banditfleet.load(recorded(tmp_path, small(machines=[{"id": id} for id in names])))
    with on_screen(result.plan) as (view, screen):
        with showing(view, result.plan):
            view(Back(5, "[/red]", "[link=x]it[/link]"))
            view(progress([0.9] * 3))
            wait_until(lambda: screen.showing(*(f"\n{id} " for id in names), "[link=x]it[/link]"))
        view.conclude(result)
    assert screen.showing(*(f"\n{id} " for id in names), "back  [/red]: [link=x]it[/link]")


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_no_color_keeps_the_board_and_drops_the_colours(variables, coloured):
    plan = load(small())
    with on_screen(plan, **variables) as (view, screen), showing(view, plan):
        view(progress([0.9] * 4))
        wait_until(lambda: screen.showing("towards a verdict", "evil"))
    assert bool(COLOUR.search(screen.sent)) == coloured


def test_a_dumb_terminal_gets_plain_lines():
    plan = load(small())
    with on_screen(plan, TERM="dumb") as (view, screen), showing(view, plan):
        view(progress([0.9] * 4))
        view(progress([0.9] * 4))
    assert screen.sent.decode().splitlines() == [OPENING, "Round 1,000 of 2,000: 4 active"]


def test_a_tiny_terminal_is_not_scrolled_by_the_board():
    plan = load(small())
    with on_screen(plan, columns=50, lines=10) as (view, screen), showing(view, plan):
        for round in range(1, 20):
            view(progress([0.9] * 4, round=round))
        assert wait_until(lambda: screen.showing("19 of 2,000", "good-1")).startswith("Seed 7")


def test_a_covert_run_shows_its_evidence_and_its_budget():
    plan = load(covert.scenario())
    with on_screen(plan) as (view, screen), showing(view, plan):
        view(CovertProgress(9_000, 60, [30, 20, 10], 3.0, 12.0, 0.025))
        board = wait_until(lambda: screen.showing("pulls by arm: 30, 20, 10"))
    assert "Step 9,000, 60 pulls" in board
    evidence, spent = re.findall(r"(━+)(─+)  (?:3 of 12|0.025 of 0.05) ", board)
    shares = [len(full) / len(full + empty) for full, empty in (evidence, spent)]
    assert shares == pytest.approx([0.25, 0.5], abs=0.03)


def test_an_early_event_waits_for_the_opening_line_and_a_notice_does_not(capsys):
    plan = load(small())
    view = View(plan, to_stderr=True)
    view(RunResumed(640, None, "The run resumes."))
    view(Notice("Plug it in."))
    with showing(view, plan):
        pass
    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines() == ["Plug it in.", OPENING, "Round 640  resumed  The run resumes."]


def test_a_log_of_a_long_run_gets_about_a_line_a_minute(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    plan = load(small())
    view = View(plan, to_stderr=False)
    with showing(view, plan):
        for round in range(1, 1_801):  # an hour by this clock
            view(progress([0.9] * 4, round=round))
    out = capsys.readouterr().out
    assert 60 < out.count("\nRound") < 100
    assert "│" not in out


def test_all_excluded_says_why_even_in_ascii(tmp_path, monkeypatch):
    result = banditfleet.load(recorded(tmp_path, small(exclusion={"rules": "paper"})))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    View(result.plan, to_stderr=False).conclude(result)
    out = sys.stdout.buffer.getvalue().decode()
    assert f"excluded every machine by round {result.summary.rounds}.\nAlgorithm 2 as" in out


def test_the_pace_ignores_the_wait_for_machines_and_the_rounds_before_a_resume():
    pace = Countdown()
    assert [pace.seconds_left(now, 500, 1_000) for now in (0, 50)] == [None, None]
    assert pace.seconds_left(60, 510, 1_000) is None
    assert pace.seconds_left(62, 530, 1_000) == 47
    assert pace.seconds_left(99, 1_000, 1_000) is None
    assert [duration(s) for s in (0, 119, 600, 9e3, 1e6)] == [
        *("1 s", "119 s", "10 min", "2 h", "12 days")
    ]
