import numpy as np
import pandas as pd
import pytest

import banditfleet
from banditfleet.display.text import named
from banditfleet.tasks.fleet import hosting
from banditfleet.tasks.fleet.views.display import answer
from banditfleet_agent.events import Undecided
from tests.support import covert
from tests.support.commands import small
from tests.support.records import AWKWARD_NAMES, recorded


def test_the_columns_add_up_to_the_summary(tmp_path, monkeypatch):
    monkeypatch.setattr(hosting, "_ROWS_IN_A_PIECE", 500)
    result = banditfleet.load(
        recorded(tmp_path, small(), silent=lambda id, round: id == "good-2" and 600 < round < 900)
    )
    summary, columns = result.summary, result.columns
    round, machine, arm, reward, pulled = columns.values()
    made = ~np.isnan(reward)

    assert list(columns) == ["round", "machine", "arm", "reward", "pulled"]
    assert round.tolist() == [each for each in range(1, 2_001) for _ in range(2)]
    assert (machine[::2] < machine[1::2]).all()
    assert (~made).sum() == summary.missed > 0
    assert {*arm[~made], *pulled[~made]} == {-2}
    for number, id in enumerate(result.machines):
        own = made & (machine == number)
        assert np.bincount(arm[own], minlength=3).tolist() == summary.machines[id].commands
        assert reward[own].sum() == summary.machines[id].reward
        assert (pulled[own] == (2 if id == "evil" else arm[own])).all()
    earned = np.array([0.9, 0.5, 0.1])[pulled[made]].sum()
    assert 0.9 * len(round) - earned == pytest.approx(summary.regret)
    assert pd.DataFrame(columns).shape == (4_000, 5)


def test_a_run_with_no_round_has_empty_columns(tmp_path):
    result = banditfleet.load(recorded(tmp_path, small(), until=0))
    assert [len(column) for column in result.columns.values()] == [0] * 5
    assert result.answer == ["The run is unfinished at round 0 of 2,000, with nobody excluded."]
    assert not result.finished


def test_a_covert_run_has_columns_a_table_and_a_report(tmp_path):
    result = banditfleet.run(covert.scenario("A", delta=0.01), out=tmp_path)
    summary, columns = result.summary, result.columns
    assert np.bincount(columns["arm"]).tolist() == summary.counts
    assert (columns["step"][-1], columns["spent"][-1]) == (summary.steps, summary.spent)
    assert np.flatnonzero(columns["evidence"] > columns["threshold"]) == [summary.pulls - 1]
    assert result.arms == ("0", "1")
    assert f"<td>0</td><td>{summary.counts[0]:,}</td>" in result._repr_html_()
    assert "named arm 0 the best" in banditfleet.write_report(tmp_path).read_text(encoding="utf-8")


def test_a_notebook_gets_a_table_in_which_names_stay_text(tmp_path):
    machines = [{"id": name} for name in AWKWARD_NAMES]
    machines[0]["noise"] = {"kind": "corrupted", "attack": "worst-arm"}
    html = banditfleet.load(recorded(tmp_path, small(machines=machines)))._repr_html_()
    assert "The agent excluded &lt;script&gt;alert(1)&lt;/script&gt;." in html
    assert html.count("<tr>") == 6
    assert "<script" not in html
    assert "<img" not in html


def test_a_large_fleets_table_puts_the_excluded_first_and_counts_the_rest(tmp_path):
    evil = {"id": "evil", "noise": {"kind": "stuck-command", "arm": 2}}
    scenario = small(rounds=200, h=20, machines=[{"id": "good", "count": 39}, evil])
    html = banditfleet.load(recorded(tmp_path, scenario))._repr_html_()
    assert "</tr><tr><td>evil</td>" in html.partition("good-")[0]
    assert "and 10 more: 10 active" in html


def test_the_answer_names_suspects_and_the_silent(tmp_path):
    folder = recorded(
        tmp_path, small(h=4), silent=lambda id, round: id == "good-1" and round > 1_900
    )
    words = banditfleet.load(folder).answer
    assert words[:4] == [
        "The agent excluded nobody.",
        "The agent suspects evil, but must keep h = 4 in play.",
        "At the end good-1 did not answer, and no fault explains it. "
        "The silence began after round 1,920.",
        "The agent could not judge good-2 and good-3, since too few peers answer for a verdict.",
    ]
    assert words[5] == "It missed 80 pulls."


def test_a_machine_that_sits_out_for_its_failed_reads_did_answer(tmp_path):
    deaf = {"id": "deaf", "noise": {"kind": "dead-arm", "arm": 0}}
    scenario = small(arms=[0.9], machines=[{"id": "good", "count": 3}, deaf])
    result = banditfleet.load(recorded(tmp_path, scenario))
    failed = result.summary.machines["deaf"].failed
    assert result.answer[1] == "At the end deaf sat out, after too many failed reads."
    assert result.answer[4:] == [f"It missed {failed:,} pulls, all through failed reads."]
    assert f"<td>{failed:,}</td></tr>" in result._repr_html_()


def test_the_answer_tells_of_a_dispute_until_a_verdict_settles_it(tmp_path):
    low = {"id": "low", "noise": {"kind": "offset", "by": -0.3}}
    pair = small(h=1, reward_sd=0.01, exclusion={"honest": 2}, machines=[{"id": "good"}, low])
    result = banditfleet.load(recorded(tmp_path / "pair", pair))
    [event] = (event for event in result.events if event.kind == "undecided")
    assert result.answer[1] == f"Undecided since round {event.round:,}: {event.text}"
    assert result.answer[1] in banditfleet.write_report(result.folder).read_text(encoding="utf-8")

    settled = banditfleet.load(recorded(tmp_path / "four", small()))
    dispute = Undecided(64, None, "They differ.", ["evil", "good-1"])
    assert answer(settled.plan, settled.summary, [dispute, *settled.events]) == settled.answer


def test_a_few_machines_are_named_and_many_are_counted():
    lists = [], ["a"], ["a", "b"], ["a", "b", "c"], list("abcdefg")
    assert list(map(named, lists)) == ["nobody", "a", "a and b", "a, b and c", "7 machines"]
