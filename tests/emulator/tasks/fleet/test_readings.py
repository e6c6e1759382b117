"""A scenario's `unit` and `reward_range`, which change words and no decision."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import banditfleet
from banditfleet import InputError
from banditfleet.display.report import write_report
from banditfleet.runtime.brokers import directions
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.views.display import opening_notes, summary_table
from banditfleet_agent.settings import Scale
from banditfleet_broker.listeners import BrokerSettings
from tests.support import devices
from tests.support.records import recorded

OFFSET = {"kind": "offset", "by": 0.2, "after": 300}
FLEET = {
    "rounds": 1_000,
    "h": 3,
    "seed": 1,
    "arms": [0.6, 0.2],
    "reward_sd": 0.001,
    "exclusion": {"allow_drift": True, "tolerance": 0.05},
    "machines": [{"id": "good", "count": 4}, {"id": "porch", "noise": OFFSET}],
}
DEGREES = {"unit": "°C", "reward_range": [-10, 40]}


def test_they_change_the_words_and_not_the_summary(tmp_path):
    plain, result = (
        banditfleet.load(recorded(tmp_path / str(len(keys)), FLEET | keys))
        for keys in ({}, DEGREES)
    )
    assert result.summary == plain.summary
    (verdict,), (in_rewards,) = (each.events for each in (result, plain))
    assert verdict.detail == in_rewards.detail
    said = r"porch has read 10 °C above all 4 others on arm 0 since about round (29|30)\d"
    assert re.fullmatch(said, verdict.text)
    assert re.search(r"favoured arm 0 and read 1\d\.\d °C on average", " ".join(result.answer))
    (headings, first, *_), _ = summary_table(result.plan, result.summary)
    assert (headings[-1], first[-1][-3:]) == ("mean reading", " °C")
    assert opening_notes(result.plan) == [
        "Sound machines may differ by 2.5 °C (exclusion.tolerance)."
    ]
    page = write_report(result.folder).read_text()
    assert ">20.0</td>" in page
    assert "mean reading of command 0, °C" in page


def test_a_unit_stays_text(tmp_path):
    folder = recorded(tmp_path, FLEET | DEGREES | {"unit": "<b>[red]%d{x}"})
    assert "10 <b>[red]%d{x} above" in banditfleet.load(folder).events[0].text
    assert "<b>[red]" not in write_report(folder).read_text()


def test_a_stopped_run_can_be_given_them(tmp_path):
    recorded(tmp_path, FLEET, until=200)
    result = banditfleet.load(recorded(tmp_path, FLEET | DEGREES))
    assert result.events[-1].text.startswith("porch has read 10 °C above")
    assert (verification := banditfleet.verify(tmp_path)), verification


def test_a_stopped_run_keeps_its_range(tmp_path):
    recorded(tmp_path, FLEET | DEGREES, until=200)
    with pytest.raises(InputError, match=r"reward_range \(the recorded rewards stand for"):
        recorded(tmp_path, FLEET | DEGREES | {"reward_range": [-40, 125]})


@pytest.mark.parametrize("host", ["127.0.0.1", "192.0.2.1"])
def test_the_call_that_a_run_suggests_has_the_range(host):
    plan = load(devices.scenario(["porch"], emulated=3) | DEGREES)
    lines = directions(plan, f"mqtt://{host}:1884", BrokerSettings(host=host, port=1884, secret=""))
    assert "reward_range=[-10.0, 40.0])" in "".join(lines)


def test_the_range_of_telemetry_serves_for_a_unit():
    plan = load(FLEET | {"unit": "%", "telemetry": {"range": [0, 100]}})
    assert plan.agent.scale == Scale(0, 100, "%")


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"unit": "°C"}, "unit: needs a range; add"),
        ({"reward_range": [40, -10]}, "reward_range: must rise"),
        ({"reward_range": [0, 1e-320]}, "reward_range: must rise"),
        (DEGREES | {"unit": "x" * 21}, "unit: "),
        (DEGREES | {"unit": "a\nb"}, "unit: "),
    ],
)
def test_bad_keys(keys, error):
    with pytest.raises(InputError, match=error):
        load(FLEET | keys)


@given(st.floats(-1e6, 1e6), st.floats(1e-3, 1e9), st.floats(0, 1))
def test_a_figure_is_near_its_true_value(low, span, reward):
    scale = Scale(low, low + span)
    level, gap = (float(text(reward).replace(",", "")) for text in (scale.level, scale.difference))
    assert level == pytest.approx(scale.reading(reward), abs=span / 900)
    assert gap == pytest.approx(reward * (scale.high - low), rel=0.06, abs=span * 1e-6)
