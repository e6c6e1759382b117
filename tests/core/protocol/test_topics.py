from hypothesis import given
from hypothesis import strategies as st

from banditfleet_core.protocol.topics import fleet_of, machine_of, machine_topic

names = st.text(st.characters(codec="utf-8"), min_size=1)


@given(names, names)
def test_any_name_is_one_level_of_a_topic_and_no_wildcard(fleet, machine):
    topic = machine_topic(fleet, machine, "report")
    assert topic.count("/") == 3
    assert not set(topic) & set("+#\0 ")
    assert (fleet_of(topic), machine_of(topic)) == (fleet, machine)


def test_none_is_the_wildcard():
    assert machine_topic("lab", None, "report") == "banditfleet/lab/+/report"
