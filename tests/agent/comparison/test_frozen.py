"""Sensors that stick together convict nobody, and one that sticks alone is still convicted."""

import math
import random

import pytest

from tests.support.scripted import Script, changing, paying

STICKS_AT = 640


def sensor(kind, seed):
    """It follows a signal that moves."""
    luck = random.Random(seed)

    def read(round, arm):
        level = 0.6 + 0.2 * math.sin(round / 200) - 0.3 * arm
        if kind == "yes or no":
            return float(luck.random() < level)
        reading = luck.gauss(level, 0.005)
        return reading if kind == "precise" else int(reading * 50) / 50

    return read


def fleet(*machines, arms=1, honest=3):
    return Script(*machines, arms=arms, h=3, honest=honest, allow_drift=True, tolerance=0.05)


def stuck(kind, seed, value, at=STICKS_AT):
    return changing(at, sensor(kind, seed), paying(value, value))


@pytest.mark.parametrize("arms", [1, 2])
@pytest.mark.parametrize(
    ("kind", "value", "at"),
    [
        ("precise", 0.0, STICKS_AT),
        ("precise", 0.6, STICKS_AT),
        ("precise", 1.0, STICKS_AT),
        ("precise", 0.0, 0),
        ("coarse", 0.0, STICKS_AT),
        ("yes or no", 0.0, STICKS_AT),
    ],
)
def test_three_of_five_that_stick_convict_nobody_and_that_is_said(kind, value, at, arms):
    frozen = [stuck(kind, seed, value, at) for seed in range(3)]
    script = fleet(*frozen, sensor(kind, 3), sensor(kind, 4), arms=arms).play(3_200)
    assert script.verdicts == {}
    doubts = script.agent.rules.doubts(script.agent.round)
    assert doubts.unjudged == dict.fromkeys(range(5), "peers-frozen")
    assert doubts.frozen == [0, 1, 2]


def test_they_convict_nobody_once_they_vary_again():
    back = [changing(2_000, stuck("precise", n, 0.0), sensor("precise", n)) for n in range(3)]
    script = fleet(*back, sensor("precise", 3), sensor("precise", 4)).play(3_200)
    assert script.verdicts == {}
    assert script.agent.rules.doubts(script.agent.round).unjudged == {}


@pytest.mark.parametrize("frozen", [3, 4])
def test_those_that_are_enough_only_for_trailing_convict_nobody_either(frozen):
    thawing = [changing(2_040, stuck("precise", n, 1.0), sensor("precise", n)) for n in range(7)]
    script = fleet(*thawing[:frozen], *(sensor("precise", n) for n in range(frozen, 7))).play(1_984)
    doubts = script.agent.rules.doubts(script.agent.round)
    assert doubts.unjudged == dict.fromkeys(range(7), "peers-frozen")
    assert script.play(3_200).verdicts == {}


def test_one_that_sticks_is_excluded_where_one_peer_is_a_quorum():
    sound = [sensor("precise", seed) for seed in range(4)]
    script = fleet(*sound, stuck("precise", 4, 0.0), honest=1).play(STICKS_AT + 512)
    assert script.verdicts.keys() == {"m4"}


def test_two_that_are_readmitted_together_make_no_quorum():
    sound = [sensor("precise", seed) for seed in range(3)]
    script = fleet(*sound, stuck("precise", 3, 0.1), stuck("precise", 4, 0.1)).play(1_280)
    assert script.agent.roster.excluded[3:].all()
    script.play(1_344, readmit=[3, 4]).play(1_600)
    assert script.agent.roster.excluded.tolist() == [False] * 3 + [True] * 2
    assert len(script.of_kind("readmitted")) == 2


@pytest.mark.parametrize("value", [0.0, 0.6])
def test_a_whole_fleet_that_stays_frozen_is_not_called_judged(value):
    script = fleet(*(stuck("precise", seed, value) for seed in range(5))).play(STICKS_AT + 1_152)
    doubts = script.agent.rules.doubts(script.agent.round)
    assert doubts.unjudged == dict.fromkeys(range(5), "peers-frozen")


def test_two_of_five_that_stick_are_excluded():
    sound = [sensor("precise", seed) for seed in range(3)]
    script = fleet(*sound, stuck("precise", 3, 0.0), stuck("precise", 4, 0.0)).play(STICKS_AT + 256)
    assert script.verdicts.keys() == {"m3", "m4"}


@pytest.mark.parametrize("at", [0, STICKS_AT])
def test_one_that_freezes_at_the_right_value_is_not_called_judged(at):
    luck = random.Random(0)
    steady = [lambda round, arm: luck.gauss(0.6, 0.005)] * 5
    script = fleet(*steady[:4], changing(at, steady[4], paying(0.6))).play(at + 128)
    assert script.verdicts == {}
    assert script.agent.rules.doubts(script.agent.round).unjudged == {4: "frozen"}


def at_night_0(read, night):
    return lambda round, arm: 0.0 if round // night % 2 else read(round, arm)


@pytest.mark.parametrize("night", [32, 64, 500])
def test_dark_nights_raise_no_doubt_and_hide_no_fault(night):
    script = fleet(*(at_night_0(sensor("precise", seed), night) for seed in range(5)))
    for check in range(1, 40):
        assert script.play(64 * check).agent.rules.doubts(64 * check).unjudged == {}
    script.machines[4] = paying(1.0)
    assert script.play(script.agent.round + 1_000).verdicts.keys() == {"m4"}


def test_links_that_never_lose_a_packet_still_convict():
    script = fleet(*[paying(1.0)] * 4, changing(STICKS_AT, paying(1.0), sensor("yes or no", 0)))
    assert script.play(1_280).verdicts.keys() == {"m4"}
