import asyncio
import time
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet_core.mqtt.impairment import Impairment, Wire
from banditfleet_core.mqtt.segments import Segments


def segments_of(packets, seed=0, **link):
    written = []
    writer = SimpleNamespace(write=written.append, is_closing=lambda: False, close=lambda: None)

    async def send():
        segments = Segments(Wire(Impairment(**link), seed), writer)
        for packet in packets:
            segments.write(packet)
            await asyncio.sleep(0)
        await segments.close()

    asyncio.run(send())
    return written


@settings(max_examples=20)
@given(st.lists(st.binary(min_size=1), max_size=5), st.integers(0, 99), *[st.floats(0, 1)] * 2)
def test_every_byte_arrives_once_and_in_order(packets, seed, split, join):
    written = segments_of(packets, seed, split=split, join=join, bytes_per_s=1e6)
    assert b"".join(written) == b"".join(packets)
    assert all(written)


def test_a_packet_is_split_in_its_header_and_joined_with_the_next():
    assert len(segments_of([bytes(100)], split=1)[0]) <= 3
    assert segments_of([b"one", b"two"], join=1) == [b"onetwo"]
    assert segments_of([b"one", b"two"]) == [b"one", b"two"]


def test_a_slow_link_takes_its_time():
    began = time.monotonic()
    assert [*map(len, segments_of([bytes(500)], bytes_per_s=5_000))] == [100] * 5
    assert time.monotonic() - began >= 0.099
