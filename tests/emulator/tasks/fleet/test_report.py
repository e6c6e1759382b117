"""The numbers behind the pictures."""

import math
import tracemalloc
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import banditfleet
from banditfleet.display import charts
from banditfleet.display.charts import Chart, Curve, Mark
from banditfleet.display.report import network
from banditfleet.record.folder import claim, read
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet import hosting
from banditfleet.tasks.fleet.views import explanations, report
from banditfleet.tasks.fleet.views.explanations import Comparison, Scan
from banditfleet_agent.dispatcher import Health
from banditfleet_agent.events import (
    Back,
    Excluded,
    Injected,
    SecondChance,
    Suspected,
    read_event,
)
from banditfleet_agent.exclusion.calibrated import RULES
from tests.support.commands import small
from tests.support.records import recorded


def page(folder):
    with read(folder) as record:
        return report.page(record)


def with_noise(noise, **changes):
    return small(machines=[{"id": "good", "count": 3}, {"id": "evil", "noise": noise}], **changes)


@pytest.mark.parametrize(
    "scenario",
    [
        small(),
        small(drift=[{"at": 700, "arms": [0.2, 0.6, 0.1]}]),
        with_noise({"kind": "stuck-reward", "value": 1.0}),
        with_noise({"kind": "frozen", "after": 500}, reward_sd=0.3),
        with_noise({"kind": "dead-arm", "arm": 0}),
        small(machines=[{"id": "good", "count": 3}, {"id": "own", "arms": [0.2, 1.0, 0.4]}]),
    ],
)
def test_the_regret_curve_passes_through_the_summary_of_a_shorter_run(tmp_path, scenario):
    def silent(id, round):
        return id == "good-1" and 300 < round < 500

    [curve] = page(recorded(tmp_path / "whole", scenario, silent=silent))["course"].curves
    recorded(tmp_path / "half", scenario, until=1_000, silent=silent)
    regrets = dict(zip(curve.x, curve.y, strict=True))
    for name, round in ("half", 1_000), ("whole", 2_000):
        assert regrets[round] == pytest.approx(banditfleet.load(tmp_path / name).summary.regret)


def test_the_pictures_of_a_machine_that_turns(tmp_path):
    content = page(
        recorded(tmp_path, with_noise({"kind": "corrupted", "attack": "worst-arm", "after": 1_000}))
    )
    evil = content["summary"].machines["evil"]
    at = evil.excluded_at
    assert content["course"].marks == [
        (at, "excluded", "evil excluded"),
        (1_000, "fault", "evil turned"),
    ]
    assert content["timeline"][3].stretches == [("active", 0, at), ("excluded", at, 2_000)]
    assert content["answer"][-1] == "Every faulty machine was excluded, and no honest one."

    [case] = content["explanations"]
    assert case.summary == RULES[evil.rule].SUMMARY
    for chart in case.charts:
        peers, itself = chart.curves
        assert itself.y[-1] < 0.3 < 0.7 < peers.y[-1]
        assert min(itself.y[0], peers.y[0]) > 0.6
        estimated, true = chart.marks
        assert estimated.x == pytest.approx(true.x, abs=32)
        assert (true.x, chart.shade) == (1_000, (estimated.x, at))

    means, shares = content["heat_maps"]
    assert shares.rows[3] == ("evil", [round(100 * n / evil.pulls) for n in evil.commands])
    assert means.rows[0][1] == pytest.approx([90, 50, 10], abs=10)


def test_a_comparison_keeps_to_its_rounds_its_peers_and_its_command():
    rows = [(10, 0, 1, 1), (11, 0, 0, 1), (12, 0, 1, 0), (12, 1, 1, 1), (12, 3, 1, 0)]
    rows += [(13, 0, 1, 0.25), (14, 2, 0, 0), (15, 0, 1, 1)]
    peers = np.array([False, True, True, False])
    compared = Comparison(0, peers, command=1, after=10, last=14, bins=2)
    compared.add(hosting.Pulls(*map(np.array, zip(*rows, strict=True)), pulled=np.zeros(len(rows))))
    assert compared.rewards[0].middles == [11.5, 13.5]
    for sides, expected in (
        (compared.rewards, [[0.5, 0.25], [1, 0]]),
        (compared.command_rewards, [[0, 0.25], [1, np.nan]]),
        (compared.command_shares, [[0.5, 1], [1, 0]]),
    ):
        np.testing.assert_array_equal([side.means for side in sides], expected)


@pytest.mark.parametrize("by", [0.15, -0.15])
@pytest.mark.parametrize("after", [0, 1_000, 1_040])
def test_the_sentence_and_the_chart_tell_the_true_start_and_size_of_an_offset(tmp_path, by, after):
    arms, night = [0.7, 0.5, 0.3], [0.4, 0.3, 0.2]
    scenario = with_noise(
        {"kind": "offset", "by": by, "after": after},
        arms=arms,
        reward_sd=0.01,
        drift=[{"at": 1_120, "arms": night}, {"at": 1_600, "arms": arms}],
    )
    [case] = page(recorded(tmp_path, scenario))["explanations"]
    found = case.event.detail["evidence"]
    assert found["span"][0] == pytest.approx(after + 1, abs=10)
    assert case.event.text.startswith("since about round" if after else "from the start")
    assert (found["command"], found["gap"]) == (0, pytest.approx(by, abs=0.02))
    peers, itself = case.charts[0].curves
    gaps = np.subtract(itself.y, peers.y)
    assert np.nanmedian(gaps[np.array(itself.x) > after]) == pytest.approx(by, abs=0.02)


def test_a_new_rule_needs_only_a_summary_a_span_and_a_command(tmp_path, monkeypatch):
    scenario = small(machines=[{"id": "good", "count": 3}])
    with claim(recorded(tmp_path, scenario, until=500), load(scenario)) as record:
        detail = {"rule": "novel", "evidence": {"span": [400, 400], "command": 1}}
        record.database.write_events([Suspected(400, "good-2", "it is odd", **detail)])
        record.database.commit()
    monkeypatch.setitem(RULES, "novel", SimpleNamespace(SUMMARY="It is unlike the others."))
    html = banditfleet.write_report(tmp_path).read_text(encoding="utf-8")
    for words in "It is odd.", "It is unlike the others.", "share of command 1", "the others<":
        assert words in html


def test_second_chances_crowd_out_no_other_event_and_do_not_swell_the_page(tmp_path):
    with claim(recorded(tmp_path, small(), until=1_900), load(small())) as record:
        chances = [SecondChance(n // 10, "good-1", "afresh", None) for n in range(19_000)]
        record.database.write_events([*chances, Back(1_900, "good-2", "the last word")])
        record.database.commit()
    html = banditfleet.write_report(tmp_path).read_text(encoding="utf-8")
    assert "the last word" in html
    assert "<summary>19,000 second chances</summary>" in html
    assert 100 < html.count('title="second chance at round') < 200
    assert len(html) < 300_000


def test_a_large_fleets_heat_map_opens_with_the_active_machines_together(tmp_path):
    machines = [
        {"id": "good", "count": 40},
        {"id": "evil", "noise": {"kind": "stuck-command", "arm": 2}},
    ]
    content = page(recorded(tmp_path, small(rounds=200, h=20, machines=machines)))
    (label, means), (gravest, _), *others = content["heat_maps"][0].rows
    assert (label, gravest, len(others)) == ("all active", "evil", 40)
    assert means == pytest.approx([90, 50, 10], abs=5)


def test_a_fault_by_hand_is_marked_and_counts_as_one(tmp_path):
    scenario = small(machines=[{"id": "good", "count": 3}])
    with claim(recorded(tmp_path, scenario, until=500), load(scenario)) as record:
        noise = {"kind": "defective", "rate": 0.01}
        record.database.write_events([Injected(400, "good-2", "its noise is now", noise)])
        later = Injected(400, "good-3", "its noise is now", noise | {"after": 5_000})
        record.database.write_events([later])
        record.database.commit()
    content = page(recorded(tmp_path, scenario))
    assert content["by_hand"]
    assert content["course"].marks == [(400, "fault", "2 injected")]
    assert content["machines"][2][-1] == "injected: defective, rate = 0.01"
    assert content["answer"][-1] == "Faulty and not excluded: good-2."


def test_the_answer_tells_when_the_rules_were_wrong(tmp_path):
    late = with_noise({"kind": "defective", "rate": 0.3, "after": 1_900})
    paper = page(recorded(tmp_path / "paper", late | {"exclusion": {"rules": "paper"}}))
    assert paper["answer"][-1] == "Excluded while honest: good-1, good-2, good-3 and evil."
    assert page(recorded(tmp_path / "late", late))["answer"][-1] == "Faulty and not excluded: evil."


@pytest.mark.parametrize(
    ("rule", "numbers", "texts"),
    [
        ("trailing", {"interval": [0.3, 0.7281], "reference": 0.7284}, ["0.7281", "least 0.7284"]),
        ("outvoted", {"interval": [0.45, 0.9], "reference": 0.4}, ["0.45 to", "at most 0.40"]),
        ("wasteful", {"index": 0.7, "rival": 1.2}, ["at most 0.700", "at least 1.200"]),
        ("wasteful", {"index": 0.7, "rival": None}, ["at most 0.700", "infinite"]),
        ("line-12", {"value": 0.6, "threshold": 0.5}, ["0.600", "0.500"]),
        ("line-13", {"value": 471, "threshold": 1271.2}, ["471", "1,271"]),
        ("line-15", {"value": 0.2, "threshold": 5.69}, ["0.200", "5.690"]),
        ("line-18", {"value": 1, "threshold": 0}, ["0.500", "0.750"]),
    ],
)
def test_every_rule_has_its_picture_and_its_words(rule, numbers, texts):
    plan = load(small())
    scan = Scan(plan, 64, has_truth=False)
    scan.counts[3], scan.sums[3] = [4, 4, 0], [2, 3, 0]
    found = {"span": [1, 64], "command": 1, "count": 30, "mean": 0.5} | numbers
    event = Excluded(64, "evil", "why", rule, found)
    case = explanations.explain(
        plan, plan.time_of, event, scan, explanations.comparison(plan, event), None
    )
    gauge = case.gauge
    for span, text in zip(gauge.spans, texts, strict=True):
        assert text in span.text
        assert gauge.axis.at(span.low) < gauge.axis.at(span.high)
    assert case.summary.endswith(".")


def happening(round, kind, machine):
    return read_event(round, kind, machine, "", {"rule": "trailing", "do": "kill"})


@given(st.lists(st.sampled_from(["unreachable", "back", "suspect", "fault"]), max_size=400))
def test_a_timeline_has_no_gap_and_is_bounded_however_a_machine_flaps(kinds):
    events = [happening(2 * round, kind, "m-0") for round, kind in enumerate(kinds)]
    ids = [f"m-{number}" for number in range(1_000)]
    row = report.timeline_rows(ids, events, 1_000, charts.exact("round", 0, 1_000))[0]
    assert (row.stretches[0].after, row.stretches[-1].last) == (0, 1_000)
    assert all(one.last == other.after for one, other in pairwise(row.stretches))
    assert (row.stretches[-1].status == "suspect") == ("suspect" in kinds)
    assert len(row.stretches) + len(row.faults) <= 10


def test_the_census_counts_the_machines_in_each_kind_of_trouble():
    happenings = [(1, "unreachable", "a"), (2, "unreachable", "b"), (3, "back", "a")]
    happenings += [(3, "fault", "broker"), (4, "excluded", "b")]
    events = [happening(*each) for each in happenings]
    axis = charts.exact("round", 0, 6)
    assert {curve.label: curve.y for curve in report.inactive_chart(events, 6, axis).curves} == {
        "unreachable": [0, 0, 1, 2, 1, 0, 0],
        "excluded": [0, 0, 0, 0, 0, 1, 1],
    }
    assert report.inactive_chart([], 6, axis) is None


@given(st.lists(st.floats(-1e19, 1e19) | st.just(math.nan), max_size=4))
def test_an_axis_holds_its_values_with_a_few_distinct_ticks(values):
    axis = charts.around("", values)
    slack = 1e-8 * (axis.high - axis.low)
    assert all(axis.low - slack <= v <= axis.high + slack for v in values if not math.isnan(v))
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 8


def test_a_gap_breaks_a_line_and_crowded_marks_lose_only_their_labels():
    scale = charts.exact("", 0, 100)
    marks = [Mark(50 + n / 100, "fault", "kill a machine") for n in range(1_000)]
    chart = Chart(scale, scale, [], marks)
    assert chart.line(Curve("", [0, 10, 20, 30], [0, 50, math.nan, 100])) == "M0,100h0L10,50M30,0h0"
    assert sorted(flag.lane for flag in chart.flags if flag.label) == [1, 2, 3, 4, 5]
    assert len(chart.flags) == 5 + 11


def test_the_network_shows_quantiles_and_the_worst_link_first():
    good, bad = Health(requests=98), Health(requests=2, resends=5, repeats=1)
    for health, seconds in [(good, 0.0105)] * 98 + [(bad, 2.1)] * 2:
        health.add_round_trip(seconds)
    shown = network({"good": good, "bad": bad, "": Health(dropped=3)})
    assert [tile.value for tile in shown.tiles] == ["11 ms", "2.2 s", "100", "5", "1", "3.8%", "3"]
    assert [row[0] for row in shown.table[1:]] == ["(outside the fleet)", "bad", "good"]


def test_the_network_shows_clamped_readings_only_where_there_are_some():
    assert "clamped" not in network({"a": Health(), "b": Health()}).table[0]
    shown = network({"a": Health(resends=9), "b": Health(clamped=1_200)})
    assert [(row[0], row[-1]) for row in shown.table[1:]] == [("b", "1,200"), ("a", "0")]
    assert (shown.table[0][-1], shown.tiles[-1].value) == ("clamped", "1,200")


def test_memory_does_not_grow_with_the_rounds(tmp_path, monkeypatch):
    monkeypatch.setattr(hosting, "_ROWS_IN_A_PIECE", 2_000)
    peaks = []
    for rounds in 3_000, 3_000, 30_000:  # the first only warms up
        scenario = small(rounds=rounds, exclusion={"check_every": 500})
        folder = recorded(tmp_path / str(len(peaks)), scenario)
        tracemalloc.start()
        page(folder)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
