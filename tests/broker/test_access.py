from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from paho.mqtt.client import topic_matches_sub

from banditfleet_broker.access import Access, access
from banditfleet_broker.embedded import _filters_for
from banditfleet_core.protocol.topics import fleet_topic, machine_topic, machine_user

names = st.text("ab/+#%2F.é ", min_size=1, max_size=4) | st.sampled_from(["agent", "report"])


@given(names, names, names)
def test_a_machine_has_rights_to_its_own_topics_alone(fleet, owner, user):
    rights = access(machine_user(user))
    assert rights.may_publish(machine_topic(fleet, owner, "report")) == (user == owner)
    assert rights.may_subscribe(machine_topic(fleet, owner, "request")) == (user == owner)
    assert not rights.may_subscribe(machine_topic(fleet, None, "request"))


def test_other_spellings_of_a_username_have_no_rights():
    for username in "", "good", "machine.+", "machine.%67ood", "machine.a/b", "Agent":
        assert access(username) == Access()


@pytest.mark.parametrize("machine", ["a", "agent"])
def test_the_short_list_of_filters_misses_none_that_can_be_granted(machine):
    levels = ["banditfleet", "f", "a", "+", "#", "", "agent", "report", "request"]
    filters = ["/".join(f) for depth in (1, 2, 3, 4) for f in product(levels, repeat=depth)]
    readers = [access("agent"), access("operator"), access(machine_user(machine))]
    granted = {f for f in filters if any(rights.may_subscribe(f) for rights in readers)}
    for topic in machine_topic("f", machine, "report"), "banditfleet/f/agent":
        matching = {f for f in granted if topic_matches_sub(f, topic)}
        assert granted.intersection(_filters_for(topic)) == matching


@given(names, names)
def test_only_the_operator_readmits_and_the_viewer_only_reads(fleet, id):
    users = "agent", "operator", "viewer", machine_user(id)
    for channel, writer in ("readmit", "operator"), ("readmitted", "agent"), ("status", "agent"):
        assert [u for u in users if access(u).may_publish(fleet_topic(fleet, channel))] == [writer]
    assert access("viewer") == Access(reads=("banditfleet/+/status", "banditfleet/+/agent"))
