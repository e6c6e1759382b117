"""Whatever arrives, the only thing that decoding or a state machine may raise is `MessageError`."""

import json
import tempfile
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet.tasks.fleet.verify.invariants import check_run
from banditfleet_agent.coordinator import hello
from banditfleet_agent.events import Convicted
from banditfleet_core.protocol.messages import (
    Announcement,
    Confirmation,
    Decoder,
    End,
    Injection,
    MessageError,
    Presence,
    PullRequest,
    Reading,
    Reply,
    Request,
)
from banditfleet_machines.emulated import EmulatedBandit
from banditfleet_machines.machine import Machine
from tests.support.chaos import RUN, Weather, World, decode_request
from tests.support.commands import small

PLAN = load(small(rounds=48, exclusion={"check_every": 4}))
EVIL = 3
HELLO = hello(PLAN.agent, RUN, "evil")
ASKED = {"run": RUN, "session": 1, "number": 1}
REQUEST = Request(**ASKED, rounds=[1, 2, 3], counts=[4, 2, 1], sums=[3.0, 1.0, 0.0])
MESSAGES = [
    HELLO,
    REQUEST,
    End(run=RUN),
    Injection(token="t", run=RUN, noise={"kind": "defective", "rate": 0.5}),
    Reply(**ASKED, commands=[0, 1], rewards=[1.0, None], pulled=[0, -1], memo="{}"),
    Presence(run=RUN, session=1, max_batch=4),
    Announcement(run=RUN, session=1),
    Confirmation(token="t", error="no"),
    PullRequest(**ASKED, arm=1),
    Reading(**ASKED, reward=-2.5),
]
decode = Decoder.of(*map(type, MESSAGES))

edges = st.sampled_from([0, 1, -1, 2, 3, 999, 10**9, 2**30, 2**64, 0.5, 1e308, 5e-324, -0.0])
shares = st.floats(0, 1) | st.sampled_from([0.0, 1.0, 5e-324, 1e-17, 1 - 2**-53])
anything = st.recursive(
    st.none() | st.booleans() | edges | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=5,
)
noises = st.one_of(
    st.fixed_dictionaries({"kind": st.just("defective"), "pmf": st.lists(shares, max_size=4)}),
    st.fixed_dictionaries({"kind": st.just("stuck-command"), "arm": edges, "after": edges}),
    st.fixed_dictionaries({"kind": st.just("stuck-reward"), "value": shares}),
    st.fixed_dictionaries(
        {"kind": st.just("corrupted"), "attack": st.sampled_from(["shift", "stealth", "os:abort"])},
        optional={"beta": shares, "budget": edges},
    ),
)
memos = (
    st.none()
    | st.text(max_size=5)
    | st.builds(
        json.dumps,
        st.fixed_dictionaries(
            {},
            optional={"spent": edges, "spent_since": edges, "injected": st.tuples(edges, noises)},
        ),
    )
)


@st.composite
def damaged(draw, message):
    """The message's JSON, with one value somewhere in it replaced or taken out."""
    document = holder = json.loads(message.encode())
    while True:
        key = draw(
            st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder)))
        )
        if not (isinstance(holder[key], dict | list) and holder[key] and draw(st.booleans())):
            break
        holder = holder[key]
    if draw(st.integers(0, 9)):
        holder[key] = draw(edges | anything)
    else:
        del holder[key]
    return json.dumps(document).encode()


@st.composite
def spliced(draw):
    payload = draw(st.sampled_from(MESSAGES)).encode()
    at = draw(st.integers(0, len(payload)))
    return payload[:at] + draw(st.binary(max_size=4)) + payload[at + draw(st.integers(0, 4)) :]


@settings(max_examples=500)
@given(st.binary() | spliced() | st.sampled_from(MESSAGES).flatmap(damaged))
def test_a_payload_is_refused_in_a_few_words_or_else_survives_a_round_trip(payload):
    try:
        message = decode(payload)
    except MessageError as error:
        assert 0 < len(str(error)) < 200  # noqa: PT017
    else:
        assert type(decode(message.encode())) is type(message)
        assert isinstance(message, Injection) or decode(message.encode()) == message


@pytest.mark.parametrize(
    "payload",
    [
        b"[" * 200_000,
        b'{"v":1,"type":"injection","token":"t","run":"r","noise":' + b'{"a":' * 50_000,
        b'{"v":1,"type":"presence","session":' + b"9" * 400_000 + b"}",
        b'{"v":1,"type":"presence","session":1,"error":"\\ud800"}',
        b'{"v":1,"type":"presence","session":1}' + b" " * 10_000_000,
    ],
    ids=["deep list", "deep table", "long number", "lone surrogate", "10 MB"],
)
def test_a_payload_made_to_hurt_the_parser_is_refused(payload):
    with pytest.raises(MessageError):
        decode(payload)


@pytest.mark.parametrize("message", [REQUEST, MESSAGES[4]], ids=["request", "reply"])
def test_a_list_full_of_bad_entries_is_refused_at_its_first(message):
    """Describing them all would take many times as long as accepting a good message."""
    document = json.loads(message.encode())
    lists = {key: [-9] * 1_000 for key, value in document.items() if isinstance(value, list)}
    with pytest.raises(ValidationError) as refusal:
        type(message).model_validate_json(json.dumps(document | lists))
    assert refusal.value.error_count() == len(lists) == 3


@st.composite
def extreme_requests(draw):
    counts = draw(st.lists(st.sampled_from([0, 1, 2, 50, 10**9]), min_size=3, max_size=3))
    changes = {
        "number": draw(st.integers(1, 3)),
        "rounds": draw(st.lists(st.integers(3, 48), min_size=1, max_size=6)),
        "counts": counts,
        "sums": [count * draw(shares) for count in counts],
        "memo": draw(memos),
    }
    return REQUEST.model_copy(update=changes).encode()


@settings(max_examples=300)
@given(
    policy=st.sampled_from(["ct-ucb", "kl-ucb"]),
    exploration=st.floats(0, 1e308) | shares,
    arrivals=st.lists(
        st.one_of(*map(damaged, MESSAGES[:3]), extreme_requests(), noises), min_size=1, max_size=4
    ),
)
def test_a_machine_survives_anything_and_then_plays_a_new_run_as_if_fresh(
    policy, exploration, arrivals
):
    machine, fresh = (
        Machine(EmulatedBandit(PLAN.machines["evil"].bandit), session=0) for _ in range(2)
    )
    policy = HELLO.policy.model_copy(update={"name": policy, "exploration": exploration})
    machine.receive(HELLO.model_copy(update={"policy": policy}))
    for arrival in arrivals:
        with suppress(MessageError):
            if isinstance(arrival, dict):
                response = machine.inject(Injection(token="t", run=RUN, noise=arrival))
            else:
                response = machine.receive(decode_request(arrival))
            assert response is None or response.encode()

    def first_pulls(machine):
        session = machine.receive(HELLO.model_copy(update={"run": "next"})).session
        reply = machine.receive(REQUEST.model_copy(update={"run": "next", "session": session}))
        return reply.model_dump(exclude={"session"})

    assert first_pulls(machine) == first_pulls(fresh)


class Tampered(World):
    """`tamper` gets each of the evil machine's messages, and returns the payloads to send."""

    def at_agent(self, machine, payload):
        for sent in self.tamper(decode(payload)) if machine == EVIL else [payload]:
            super().at_agent(machine, sent)


def play_tampered(plan, tamper):
    with tempfile.TemporaryDirectory() as folder:
        world = Tampered(plan, Weather(), 0, Path(folder) / "run.db")
        world.tamper = tamper
        return world.play()


@settings(max_examples=40)
@given(st.data())
def test_broken_messages_between_true_ones_change_nothing(data):
    def tamper(message):
        broken = data.draw(damaged(message))
        with suppress(MessageError):
            lie = decode(broken)
            if isinstance(lie, Reply) and len(lie.commands) == len(message.commands):
                return [message.encode(), broken]  # a lie that fits the request, if it came first
        return [broken, message.encode()]

    assert play_tampered(PLAN, tamper).summary == inprocess.play(PLAN)


@settings(max_examples=40)
@given(st.data(), st.sampled_from(["ct-ucb", "kl-ucb"]), st.sampled_from(["calibrated", "paper"]))
def test_well_formed_lies_get_a_sound_record_and_no_honest_machine_convicted(data, policy, rules):
    def tamper(message):
        if isinstance(message, Reply):
            size = {"min_size": len(message.commands), "max_size": len(message.commands)}
            lies = {
                "commands": data.draw(st.lists(st.integers(0, 2), **size)),
                "rewards": data.draw(st.lists(st.none() | shares, **size)),
                "pulled": data.draw(st.none() | st.lists(st.integers(-1, 2), **size)),
                "memo": data.draw(memos),
            }
            message = message.model_copy(update=lies)
        return [message.encode()]

    plan = load(PLAN, overrides={"policy.name": policy, "exclusion.rules": rules})
    history = play_tampered(plan, tamper)
    assert set(check_run(history).violations) <= {"emulated pulls can be replayed"}
    if rules == "calibrated":
        assert history.summary.outcome == "completed"
        assert {e.machine for e in history.events if isinstance(e, Convicted)} <= {"evil"}


def test_a_machine_that_returns_only_to_miss_its_deadline_sits_out_ever_longer():
    plan = load(small(rounds=2_000, exclusion={"check_every": 8}))
    history = play_tampered(plan, lambda sent: [] if isinstance(sent, Reply) else [sent.encode()])
    returns = [event.round // 8 for event in history.events if event.kind == "back"]
    assert check_run(history)
    assert history.summary.machines["evil"].status == "unreachable"
    waits = [later - earlier for earlier, later in pairwise(returns)]
    assert len(waits) == 6  # so it costs 8 deadlines in 250 checks
    assert all(wait >= 2**strike for strike, wait in enumerate(waits, 1))
