import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet_agent.events import (
    EVENT_TYPES,
    Back,
    Condition,
    Drifted,
    Excluded,
    Injected,
    Readmitted,
    SecondChance,
    Suspected,
    Unreachable,
    read_event,
)

PLAIN = st.dictionaries(st.text(max_size=5), st.integers(), max_size=3)
OTHER_FIELDS = {"evidence": PLAIN, "noise": PLAIN, "keys": st.just({"rounds": [1, 2]})}


def events_of(event_type):
    own = {key: each for key, each in OTHER_FIELDS.items() if key in event_type.__match_args__}
    return st.builds(event_type, **own)


@given(st.sampled_from(list(EVENT_TYPES.values())).flatmap(events_of))
def test_every_event_is_read_back_as_it_was_stored(event):
    detail = json.loads(json.dumps(event.detail))
    assert read_event(event.round, event.kind, event.machine, event.text, detail) == event


@pytest.mark.parametrize(
    ("event", "detail"),
    [
        (
            Excluded(1, "a", "", "trailing", {"gap": 1}),
            {"rule": "trailing", "evidence": {"gap": 1}},
        ),
        (Unreachable(1, "a", ""), {}),
        (Unreachable(1, "a", "", "failed reads"), {"cause": "failed reads"}),
        (SecondChance(1, "a", "", None), {"command": None}),
        (Injected(1, "a", "", {"kind": "frozen"}), {"kind": "frozen"}),
    ],
)
def test_the_detail_has_the_documented_keys(event, detail):
    assert event.detail == detail
    assert replace(event, time="noon").detail == detail | {"time": "noon"}


@pytest.mark.parametrize(
    ("kind", "detail", "problem"),
    [("gone", {}, "unknown"), ("excluded", {}, "rule"), ("back", [], "no JSON object")],
)
def test_values_that_are_no_event_are_refused(kind, detail, problem):
    with pytest.raises(ValueError, match=problem):
        read_event(1, kind, "a", "", detail)


def test_a_verdict_hides_an_absence_until_it_is_lifted():
    steps = [
        (Suspected(1, "a", "", "outvoted"), "suspect"),
        (Unreachable(2, "a", ""), "suspect"),
        (Excluded(3, "a", "", "outvoted"), "excluded"),
        (Readmitted(4, "a", ""), "unreachable"),
        (Back(5, "a", ""), "active"),
    ]
    condition = Condition()
    for event, status in steps:
        condition = condition.after(event)
        assert condition.status == status


def test_the_manual_lists_every_kind_that_is_recorded():
    page = (Path(__file__).parents[2] / "docs/reference/runs.md").read_text()
    section = page.partition("## Events")[2].partition("\n#")[0]
    first_cells = " ".join(re.findall(r"^\|(.*?)\|", section, re.MULTILINE))
    assert set(re.findall("`(.+?)`", first_cells)) == EVENT_TYPES.keys() - {Drifted.kind}
