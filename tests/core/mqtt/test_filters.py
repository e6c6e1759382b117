import re
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from paho.mqtt.client import topic_matches_sub

from banditfleet_core.mqtt.filters import as_pattern, check_filter, overlap

WORDS = "a", "b.", ""
TOPICS = ["/".join(each) for depth in range(1, 5) for each in product(WORDS, repeat=depth)]
filters = st.builds(
    lambda levels, rest: "/".join([*levels, *["#"] * rest]),
    st.lists(st.sampled_from([*WORDS, "+"]), max_size=3),
    st.booleans(),
).filter(bool)


def matched(topic_filter):
    return {topic for topic in TOPICS if topic_matches_sub(topic_filter, topic)}


@given(filters)
def test_a_pattern_matches_what_paho_says_its_filter_does(topic_filter):
    pattern = re.compile(as_pattern(check_filter(topic_filter)))
    assert {*filter(pattern.fullmatch, TOPICS)} == matched(topic_filter)


@given(filters, filters)
def test_two_filters_overlap_if_some_topic_matches_both(one, other):
    assert overlap(one, other) == bool(matched(one) & matched(other))


@pytest.mark.parametrize("text", ["", "a/#/b", "a+", "a/b#", "a\nb", " a", "a" * 1_001])
def test_a_filter_that_a_broker_would_hang_up_on_is_refused(text):
    with pytest.raises(ValueError, match=r"whole level|printable"):
        check_filter(text)
