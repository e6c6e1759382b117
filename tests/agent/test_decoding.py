import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet_agent.decoding import is_reply, report_decoder
from banditfleet_core.protocol import MAX_BATCH, MAX_MEMO_CHARS, MAX_PAYLOAD_BYTES
from banditfleet_core.protocol.messages import Decoder, MessageError, Presence, Reply

quick, plain = report_decoder(Reply), Decoder.of(Presence, Reply)

REPLY = {"v": 1, "type": "reply", "run": "a", "session": 5, "number": 1}
REPLY |= {"commands": [0], "rewards": [0.5]}
NUMBERS = [-2, -1, 0, 1, 2, 999, 1_000, MAX_BATCH, MAX_BATCH + 1, 10**9, 10**9 + 1, 2**30, 2**70]
TEXTS = ["", "a", "A", "a\n", "presence", *("é" * n for n in (1_000, 1_001, MAX_MEMO_CHARS + 1))]
SCALARS = [
    *(json.dumps(each, ensure_ascii=False).encode() for each in [*NUMBERS, *TEXTS, None, True]),
    *b"-0 -0.0 1.0 1e0 1e-400 1e400 1.0000000000000002 0.1e1 01 .5 NaN {}".split(),
    *(b'"%b"' % text for text in (b"a" * 32, b"a" * 33, b"\xff", b"\\ud800", b"\\u0061", b"\t")),
]
LISTS = [b"[%b]" % each for each in (*SCALARS, b"", b"0,", b"[" * 5_000)]
LISTS += [json.dumps([0] * length).encode() for length in (MAX_BATCH, MAX_BATCH + 1)]


def outcome(decode, payload):
    try:
        message = decode(payload)
    except MessageError as error:
        return str(error)
    fields = Reply.model_fields if is_reply(message) else Presence.model_fields
    return repr([getattr(message, name) for name in fields])


def test_a_plain_reply_takes_the_shortcut():
    reply = quick(json.dumps(REPLY).encode())
    assert is_reply(reply)
    assert type(reply) is not Reply


@pytest.mark.parametrize("field", [*Reply.model_fields, "unknown"])
def test_the_shortcut_changes_no_verdict_and_no_value(field):
    others = json.dumps({name: value for name, value in REPLY.items() if name != field}).encode()
    payloads = [b'{"%b":%b,%b' % (field.encode(), value, others[1:]) for value in SCALARS + LISTS]
    for payload in others, others + b" " * MAX_PAYLOAD_BYTES, others + b"x", *payloads:
        assert outcome(quick, payload) == outcome(plain, payload), payload[:100]


@given(st.floats(0, 1), st.sampled_from(["r", ".30f", ".17e", ".3g"]))
def test_both_read_a_reward_to_the_same_last_bit(reward, style):
    text = repr(reward) if style == "r" else format(reward, style)
    payload = json.dumps(REPLY).replace("0.5", text).encode()
    assert outcome(quick, payload) == outcome(plain, payload)
