import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet.sensors.watching.payloads import Payloads

FILTERS = ["zigbee2mqtt/+", "tele/+/SENSOR", "+/sensor/+/state", "garden/#", "attic"]
TASMOTA = {"Time": "2027-01-02T10:00:00", "ESP32": {"Temperature": 48.9}, "TempUnit": "C"}


def read(topic, payload, keys=("temperature",), known=()):
    text = payload if isinstance(payload, str) else json.dumps(payload)
    return Payloads(FILTERS, keys, known).readings(topic, text.encode())


@pytest.mark.parametrize(
    ("topic", "payload", "name"),
    [
        ("zigbee2mqtt/Küche 1", {"device_temperature": 31, "temperature": 21.5}, "Küche 1"),
        ("zigbee2mqtt/porch", {"temperature": "21.5", "out": {"temperature": 3}}, "porch"),
        ("tele/pool/SENSOR", TASMOTA | {"AM2301": {"Temperature": 21.5, "DewPoint": 9}}, "pool"),
        ("shed/sensor/air/state", "21.5", "shed/air"),
        ("garden/bed/2", ' "21.5"\n', "bed/2"),
        ("attic", "+2.15e1", "attic"),
    ],
)
def test_each_make_works_as_it_comes(topic, payload, name):
    assert read(topic, payload) == [(name, 21.5)]


@pytest.mark.parametrize(
    "payload",
    ["nan", "unavailable", "", "true", "{", "[" * 10_000, '{"temperature": 1e999}']
    + [{"temperature": value} for value in (None, True, "", [21], 10**400)],
)
def test_what_is_no_number_is_no_reading(payload):
    assert read("zigbee2mqtt/porch", payload) == []


def test_the_first_key_that_a_payload_has_is_used():
    keys = "air.0.t", "temp"
    assert read("attic", {"temp": 1, "air": [{"t": 2}]}, keys) == [("attic", 2)]
    assert read("attic", {"temp": 1}, keys) == [("attic", 1)]


def test_each_probe_keeps_its_name_when_another_drops_out():
    one, two = ({"Id": f"0316A{n}", "Temperature": n} for n in (1, 2))
    payload = {"AM2301": {"Temperature": 0}, "DS18B20-1": one, "DS18B20-2": two}
    every = read("tele/pool/SENSOR", payload)
    assert every == [("pool AM2301", 0), ("pool 0316A1", 1), ("pool 0316A2", 2)]
    assert read("tele/pool/SENSOR", {"DS18B20": two}, known=dict(every)) == every[2:]


def test_two_devices_never_share_a_name_even_after_a_restart():
    topics, known = ["zigbee2mqtt/porch", "tele/porch/SENSOR"], {}
    for order in topics, topics[::-1]:
        payloads = Payloads(FILTERS, [], known)
        names = {topic: payloads.readings(topic, b"1")[0][0] for topic in order}
        assert [names[topic] for topic in topics] == ["porch", "tele/porch/SENSOR"]
        known |= dict.fromkeys(names.values())


def test_a_filter_with_no_reading_is_explained_until_it_has_one():
    payloads = Payloads(FILTERS, ["temprature"], {})
    payloads.readings("zigbee2mqtt/porch", b'{"state": "ON", "battery": 9, "temperature": 2}')
    payloads.readings("attic", b"on\x1b[2J")
    problems = dict(payloads.problems())
    assert "battery, temperature, state." in problems["zigbee2mqtt/+"]
    assert problems["zigbee2mqtt/+"].endswith("--value temperature")
    assert '"on?[2J"' in problems["attic"]
    payloads.readings("attic", b"3")
    assert [*dict(payloads.problems())] == ["zigbee2mqtt/+"]


trees = st.recursive(
    st.none() | st.floats() | st.integers() | st.text() | st.booleans(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["t", "T", "a.t", ""]), inner),
)


@given(st.binary() | trees.map(lambda tree: json.dumps(tree).encode()))
def test_any_payload_gives_only_finite_readings(payload):
    payloads = Payloads(["+"], ["t"], {})
    for name, value in payloads.readings("porch", payload):
        assert name.startswith("porch")
        assert abs(value) < float("inf")
    assert all(text.isprintable() for _, text in payloads.problems())
