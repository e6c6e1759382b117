import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet_core.policies import POLICIES
from banditfleet_core.protocol import MAX_ARMS, MAX_MEMO_CHARS
from banditfleet_core.protocol.messages import MessageError, Policy
from banditfleet_machines.emulated import injected_noise
from banditfleet_machines.noise import Noise
from banditfleet_machines.rewards import Gaussian
from tests.support.numerics import CUSTOM, NOISES, Player

WORST_ARM = Noise(**NOISES["worst-arm"])
SCATTERED = Gaussian([1], [[0.5, 0.7, 0.3]], 0.1)
FOREIGN_MEMOS = [
    "calibration 7",
    "[]",
    '{"last": 7}',
    '{"spent": -1}',
    "[" * 10_000,
    json.dumps({"injected": [1, {"kind": "corrupted", "attack": "this:Class"}]}),
]


@given(
    st.sampled_from([*NOISES.values()]),
    st.sampled_from([{}, {"rewards": SCATTERED}]),
    st.lists(st.integers(1, 40), min_size=1, max_size=6),
)
def test_neither_batch_sizes_nor_reboots_change_a_pull(noise, source, batches):
    noise = noise | {"after": 5} | ({"budget": 15} if "attack" in noise else {})
    whole = Player(noise=noise, **source).play(sum(batches))
    player, pulled, rewards = Player(noise=noise, **source), [], []
    for size in batches:
        player.reboot()
        played = player.play(size)
        pulled += played.pulled
        rewards += played.rewards
    assert (pulled, rewards, player.memo) == (whole.pulled, whole.rewards, whole.memo)


def test_a_reply_that_was_not_counted_leaves_no_trace():
    player = Player(noise=NOISES["poison"])
    assert player.bandit.play(player.request(100)) == player.play(100)


def test_clearing_the_record_does_not_repeat_the_draws():
    stuck = {"rewards": SCATTERED, "noise": NOISES["stuck-command"]}
    player = Player(**stuck)
    player.play(10)
    cleared = player.request(10).model_copy(update={"counts": [0] * 3, "sums": [0.0] * 3})
    assert player.bandit.play(cleared).rewards == Player(**stuck).play(20).rewards[10:]


def test_a_reading_is_in_the_memo_only_until_the_last_freeze_ends():
    noises = (0, Noise()), (10, Noise(kind="frozen")), (20, Noise())
    player = Player(rewards=SCATTERED, noises=noises)
    before, frozen, thawed = (player.play(10) for _ in range(3))
    assert set(frozen.rewards) == {before.rewards[-1]}
    assert (frozen.memo, thawed.memo) == (before.memo, None)


def test_an_injected_freeze_keeps_its_next_reading_through_a_reboot():
    player = Player(rewards=SCATTERED)
    player.play(10)
    player.bandit.inject(Noise(kind="frozen"))
    rewards = player.play(5).rewards
    player.reboot()
    assert rewards + player.play(5).rewards == Player(rewards=SCATTERED).play(11).rewards[10:] * 10


def test_an_injected_ramp_starts_with_the_next_request():
    player = Player(rewards=Gaussian([1], [[0.0]], 0))
    player.play(10)
    player.bandit.inject(Noise(kind="offset", by=1, over=4))
    assert player.play(5).rewards == [0.25, 0.5, 0.75, 1, 1]


def test_seeds_differ():
    assert Player(seed=1).play(100).rewards != Player(seed=2).play(100).rewards


def test_an_injection_holds_from_the_next_request_and_survives_a_reboot():
    player = Player()
    assert player.play(10).memo is None
    player.bandit.inject(WORST_ARM)
    assert set(player.play(10).pulled) == {2}
    assert set(player.play(10).pulled) == {2}
    player.reboot()
    assert set(player.play(10).pulled) == {2}
    assert injected_noise(player.memo) == (11, WORST_ARM)


def test_an_injection_outlives_a_lost_reply():
    player = Player()
    player.bandit.inject(WORST_ARM)
    player.bandit.play(player.request(10))
    player.round = 64
    assert injected_noise(player.play(10).memo) == (65, WORST_ARM)


def test_an_injection_gives_way_to_the_scenarios_next_noise():
    player = Player(noises=((0, Noise()), (5, Noise(**NOISES["stuck-command"]))))
    player.bandit.inject(WORST_ARM)
    assert player.play(8).pulled == [2] * 5 + [0] * 3


def test_an_injection_does_not_reach_the_next_run():
    player = Player()
    player.bandit.inject(WORST_ARM)
    player.bandit.join(player.hello.model_copy(update={"run": "next"}))
    assert player.play(3).pulled == [0, 1, 2]


def test_the_longest_injection_fits_in_a_memo():
    player = Player([0.5] * MAX_ARMS)
    player.bandit.inject(Noise(kind="defective", pmf=[1, *[1.2345678901234567e-100] * 999]))
    assert len(player.play(1).memo) <= MAX_MEMO_CHARS


@pytest.mark.parametrize(
    ("noise", "complaint"),
    [
        (Noise(kind="corrupted", attack="this:Class"), "only built-in noise"),
        (Noise(kind="stuck-command", arm=3), "no arm 3"),
    ],
)
def test_a_bad_injection_is_refused(noise, complaint):
    with pytest.raises(MessageError, match=complaint):
        Player().bandit.inject(noise)


@pytest.mark.parametrize("memo", FOREIGN_MEMOS, ids=lambda memo: memo[:15])
def test_a_foreign_memo_is_refused(memo):
    player = Player()
    player.memo = memo
    assert injected_noise(memo) is None
    with pytest.raises(MessageError, match="memo"):
        player.play(1)


def test_settings_that_do_not_fit_are_refused():
    player = Player()
    with pytest.raises(MessageError, match="the agent has 4 arms and this machine 3"):
        player.bandit.join(player.hello.model_copy(update={"arms": 4}))
    with pytest.raises(MessageError, match="counts: 2 of them for 3 arms"):
        player.bandit.answer(Player([0.1, 0.2]).request(1))
    with pytest.raises(MessageError, match="expects a policy class"):
        Player(policy=CUSTOM)


@pytest.mark.parametrize("name", POLICIES)
def test_every_policy_tries_each_arm_in_turn_and_settles_on_the_best(name):
    commands = Player(policy=Policy(name=name, exploration=4.0)).play(2_000).commands
    assert commands[:3] == [0, 1, 2]
    assert commands.count(1) > 1_800
