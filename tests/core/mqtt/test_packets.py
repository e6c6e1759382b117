import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet_core.mqtt.packets import PacketError, Packets, frame, parse_publish, publish

SIZES = st.sampled_from([0, 1, 120, 127, 128, 16_383, 16_384])
IDS = st.sampled_from([b"", b"\0\1", b"\xff\xff"])


@pytest.mark.parametrize(
    ("length", "digits"),
    [(0, "00"), (127, "7f"), (128, "8001"), (16_383, "ff7f"), (2_097_152, "80808001")],
)
def test_lengths_are_as_in_table_2_4_of_the_standard(length, digits):
    assert frame(0x30, bytes(length)) == bytes.fromhex("30" + digits) + bytes(length)


def test_a_publish_is_as_in_figure_3_11_of_the_standard():
    assert publish("a/b", b"!", b"\0\x0a", retain=True) == b"\x33\x08\0\3a/b\0\x0a!"


@given(st.lists(st.tuples(st.text(), IDS, SIZES.map(bytes))), st.sampled_from([1, 7, 5_000]))
def test_a_stream_gives_the_same_messages_however_it_is_cut(messages, step):
    data = b"".join(publish(topic, payload, id) for topic, id, payload in messages[:3])
    stream, heard = Packets(), []
    for start in range(0, len(data), step):
        stream.feed(data[start : start + step])
        heard += (parse_publish(*packet) for packet in iter(stream.take, None))
    assert heard == messages[:3]


@pytest.mark.parametrize("header", [frame(0x30, bytes(201))[:3], b"\x30\x80\x80\x80\x80"])
def test_a_packet_that_is_too_large_is_refused_before_its_body_comes(header):
    stream = Packets(max_bytes=200)
    stream.feed(frame(0x30, bytes(200)) + header)
    assert stream.take() == (0x30, bytes(200))
    with pytest.raises(PacketError, match="too large"):
        stream.take()


@pytest.mark.parametrize(
    ("first", "body"),
    [(0x30, b""), (0x30, b"\0\2a"), (0x32, b"\0\1a\0"), (0x36, b"\0\1a\0\1"), (0x30, b"\0\1\xff")],
    ids=["empty", "short topic", "short id", "qos 3", "not utf-8"],
)
def test_a_malformed_publish_is_refused(first, body):
    with pytest.raises(PacketError):
        parse_publish(first, body)
