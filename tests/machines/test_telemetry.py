import json
from urllib.parse import unquote

from hypothesis import given
from hypothesis import strategies as st

from banditfleet_core.protocol.messages import Reply, Request
from banditfleet_machines.telemetry import Telemetry

names = st.text(min_size=1) | st.sampled_from(["{value}", '", "t": 0, "x": "', "a/+/#", "$SYS"])


def telemetry(topic="home/{id}/state", payload="{value}"):
    return Telemetry(topic, payload, -10, 40, 1, ["north", "south"])


@given(names)
def test_an_id_stays_one_level_of_a_topic(id):
    root, level, end = telemetry().topic_of(id, "north").split("/")
    assert (root, unquote(level), end) == ("home", id, "state")
    assert level.isprintable()
    assert not {*"+#$"} & {*level}


@given(names)
def test_an_id_stays_text_in_a_payload(id):
    as_json = telemetry(payload='{"id": "{id}", "t": {value}}').payload_of(id, "north", 1, 0.5)
    assert json.loads(as_json) == {"id": id, "t": 15.0}
    as_line = telemetry(payload="air,id={id} t={value}").payload_of(id, "north", 1, 0.5)
    tags, field = as_line.split(" ")
    assert (unquote(tags.split(",")[1].split("=")[1]), field) == (id, "t=15.0")


def test_each_reading_is_a_message_and_a_failed_read_is_none():
    head = {"run": "a", "session": 0, "number": 4}
    request = Request(**head, rounds=[4, 5, 7], counts=[0, 0], sums=[0.0, 0.0])
    reply = Reply(**head, commands=[0, 1, 1], rewards=[0.1999, None, 1.0], pulled=[1, 0, 0])
    messages = telemetry("{id}/{arm}", "{round}:{value}").messages("porch", request, reply)
    assert [*messages] == [("porch/north", b"4:0.0"), ("porch/south", b"7:40.0")]
