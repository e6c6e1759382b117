"""Every noise model, on arms whose best is 1 and whose worst is 2."""

from collections import Counter

import pytest

from banditfleet_core.protocol.messages import NO_ARM
from banditfleet_machines.noise import ATTACKS, Noise, timeline
from banditfleet_machines.rewards import Bernoulli, Gaussian
from tests.support.numerics import NOISES, Player

BEST, WORST = 1, 2


def pairs(pulls=1_000, **noise):
    """(command, arm really pulled) for each pull."""
    played = Player(noise=noise).play(pulls)
    return list(zip(played.commands, played.pulled, strict=True))


def attacked(attack, pulls=1_000, **settings):
    return pairs(pulls, kind="corrupted", attack=attack, **settings)


def law_of_w(pairs):
    shifts = Counter((arm - command) % 3 for command, arm in pairs)
    return [shifts[shift] / len(pairs) for shift in range(3)]


def test_an_honest_machine_obeys():
    assert set(pairs()) == {(0, 0), (1, 1), (2, 2)}


def test_a_defect_pulls_a_uniformly_drawn_other_arm():
    law = law_of_w(pairs(8_000, kind="defective", rate=0.3))
    assert law == pytest.approx([0.7, 0.15, 0.15], abs=0.015)


@pytest.mark.parametrize("pmf", [(0.5, 0.1, 0.4), (0.0, 0.0, 1.0), (1.0, 0.0, 0.0)])
def test_a_pmf_is_the_law_of_w(pmf):
    assert law_of_w(pairs(8_000, kind="defective", pmf=pmf)) == pytest.approx(pmf, abs=0.015)


def test_worst_arm():
    assert {arm for _, arm in attacked("worst-arm")} == {WORST}


def test_shift():
    assert set(attacked("shift")) == {(0, 1), (1, 2), (2, 0)}


def test_suppress_best():
    assert set(attacked("suppress-best")) == {(0, 0), (BEST, WORST), (2, 2)}


def test_mimic():
    arms = [
        (command, arm) for command, arm in attacked("mimic", 8_000, rate=0.9) if command != BEST
    ]
    assert all(arm in (command, BEST) for command, arm in arms)
    assert sum(arm == BEST for _, arm in arms) / len(arms) == pytest.approx(0.9, abs=0.03)


def test_poison_spoils_the_first_commands_of_the_best():
    played = attacked("poison", commands=5)
    arms = [arm for command, arm in played if command == BEST]
    assert arms[:7] == [WORST] * 5 + [BEST] * 2
    assert sum(command != arm for command, arm in played) == 5


def test_stealth_is_defective_at_a_rate_set_by_the_horizon():
    law = law_of_w(attacked("stealth", 8_000, beta=0.75))  # 10,000^−¼ = 0.1
    assert law == pytest.approx([0.9, 0.05, 0.05], abs=0.01)


def test_demote_leader():
    played = Player(noise=NOISES["demote-leader"]).play(500)
    earned = {}
    for command, arm, reward in zip(played.commands, played.pulled, played.rewards, strict=True):
        means = {tried: sum(rewards) / len(rewards) for tried, rewards in earned.items()}
        leads = command in means and means[command] == max(means.values())
        assert arm == (WORST if leads else command)
        earned.setdefault(command, []).append(reward)


def test_a_stuck_reward_comes_from_no_arm():
    played = Player(noise={"kind": "stuck-reward", "value": 0.7}).play(50)
    assert (set(played.rewards), set(played.pulled)) == ({0.7}, {NO_ARM})


def test_a_stuck_command_overrides_the_policy():
    assert set(pairs(kind="stuck-command", arm=2)) == {(2, 2)}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"by": 0.25}, [0.75] * 5),
        ({"by": 0.75}, [1] * 5),
        ({"by": -0.75, "after": 2}, [0.5, 0.5, 0, 0, 0]),
        ({"by": -0.25, "after": 1, "over": 2}, [0.5, 0.375, 0.25, 0.25, 0.25]),
    ],
)
def test_an_offset_is_added_to_each_reading(settings, expected):
    player = Player(rewards=Gaussian([1], [[0.5]], 0), noise={"kind": "offset", **settings})
    assert player.play(5)[1:3] == (expected, [0] * 5)


def test_a_ramp_goes_by_rounds_and_not_by_pulls():
    ramp = {"kind": "offset", "by": 1, "over": 100}
    player = Player(rewards=Gaussian([1], [[0.0]], 0), noise=ramp)
    player.round = 49
    assert player.play(2).rewards == [0.5, 0.51]


@pytest.mark.parametrize(("after", "kept"), [(20, 19), (0, 0)])
def test_a_frozen_machine_repeats_its_last_reading_or_else_its_first(after, kept):
    scattered = Gaussian([1], [[0.4, 0.6]], 0.1)
    honest = Player(rewards=scattered).play(50).rewards
    played = Player(rewards=scattered, noise={"kind": "frozen", "after": after}).play(50)
    assert played.rewards == honest[:kept] + [honest[kept]] * (50 - kept)
    assert set(played.pulled[after:]) == {NO_ARM}


def test_a_dead_arm_fails_and_leaves_the_record_of_the_request_alone():
    played = Player([1.0, 1.0], noise={"kind": "dead-arm", "arm": 1}).play(4)
    assert (played.commands, played.rewards) == ([0, 1, 1, 1], [1, None, None, None])


def test_best_and_worst_follow_the_drift():
    drifting = Bernoulli((1, 3), [[0.9, 0.1], [0.1, 0.9]])
    assert Player(rewards=drifting, noise=NOISES["worst-arm"]).play(4).pulled == [1, 1, 0, 0]


@pytest.mark.parametrize("name", NOISES)
def test_every_model_is_honest_through_its_round_after(name):
    close = 0.5, 0.55, 0.45  # so that every command keeps being given
    players = Player(close), Player(close, noise=NOISES[name] | {"after": 100})
    honest, faulty = ([*zip(*player.play(600)[:3], strict=True)] for player in players)
    assert faulty[:100] == honest[:100]
    assert faulty[100:] != honest[100:]


@pytest.mark.parametrize("name", NOISES)
def test_every_model_copes_with_a_single_arm(name):
    assert set(Player([0.5], noise=NOISES[name]).play(50).pulled) <= {0, NO_ARM}


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("budget", [0, 3])
def test_every_attack_stops_at_its_budget(attack, budget):
    played = pairs(**NOISES[attack], budget=budget)
    assert sum(command != arm for command, arm in played) == budget


def test_each_noise_of_a_schedule_has_a_budget_of_its_own():
    shift = Noise(**NOISES["shift"], budget=2)
    played = Player(noises=((0, shift), (5, shift))).play(10)
    changed = [i + 1 for i in range(10) if played.commands[i] != played.pulled[i]]
    assert changed == [1, 2, 6, 7]


def test_a_later_noise_replaces_one_that_is_still_waiting():
    late, early = Noise(**NOISES["shift"], after=50), Noise(**NOISES["mimic"], after=30)
    assert timeline([(0, late), (20, early)])[-3:] == [(1, Noise()), (21, Noise()), (31, early)]


@pytest.mark.parametrize("name", NOISES)
def test_every_model_is_faulty(name):
    assert Noise(**NOISES[name]).faulty


@pytest.mark.parametrize(
    "noise",
    [
        {},
        {"kind": "defective", "rate": 0},
        {"kind": "defective", "pmf": [1, 0, 0]},
        {"kind": "offset", "by": 0},
        NOISES["mimic"] | {"rate": 0},
        NOISES["poison"] | {"commands": 0},
        NOISES["shift"] | {"budget": 0},
    ],
)
def test_a_noise_that_never_changes_a_pull_is_not_faulty(noise):
    assert Player(noise=noise).play(200) == Player().play(200)
    assert not Noise(**noise).faulty
    assert not Noise(**noise).falsifies


def test_a_class_is_taken_to_be_faulty():
    assert Noise(kind="corrupted", attack="mine:Attack").faulty
