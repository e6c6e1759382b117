"""Sleepers with one period meet all their peers, at little cost in battery."""

from statistics import fmean

import pytest

from banditfleet.tasks.fleet.verify.invariants import check_run
from tests.support.greenhouse import Greenhouse, Sensor


def sleepers(folder, sleep_s, stuck=None, count=5, **keys):
    sensors = {f"s{number}": Sensor(sleep_s=sleep_s) for number in range(count)}
    if stuck:
        sensors[stuck].read = lambda arm, now: 0.0
    world = Greenhouse(folder / "run.db", sensors, **{"h": 3, "round_s": 1, "arms": 1} | keys)
    history = world.play()
    assert (verification := check_run(history)), verification.findings
    return world, history


@pytest.mark.parametrize("stuck", ["s0", "s4"])
@pytest.mark.parametrize(("rounds_asleep", "h"), [(2, 3), (5, 2), (12, 3)])
def test_one_that_is_stuck_is_excluded(rounds_asleep, h, stuck, tmp_path):
    _, history = sleepers(tmp_path, rounds_asleep - 0.2, stuck, h=h, rounds=260 * rounds_asleep)
    assert history.summary.excluded == [stuck]


def test_few_wakes_are_held_back_and_every_wake_gives_a_reading(tmp_path):
    world, history = sleepers(tmp_path, 4.8, rounds=1_000)
    assert history.events == []
    assert 0.2 < fmean(world.waits) < 0.35
    for id, machine in history.summary.machines.items():
        assert (machine.unjudged, machine.pulls >= world.wakes[id] - 2) == (None, True)


@pytest.mark.parametrize("keys", [{"h": 5}, {"exclusion": {"rules": "none"}}], ids=str)
def test_nobody_is_held_back_for_nothing(keys, tmp_path):
    world, _ = sleepers(tmp_path, 4.8, rounds=500, **keys)
    assert max(world.waits[15:]) < 0.25


def test_sleepers_that_cannot_meet_are_not_called_judged(tmp_path):
    _, history = sleepers(tmp_path, 4.8, "s0", h=1, rounds=256)
    assert {each.unjudged for each in history.summary.machines.values()} == {"few-peers-met"}


def test_sleepers_leave_a_dying_arm(tmp_path):
    def read(arm, now):
        return [0.9 if now < 6_000 else 0.1, 0.5][arm]

    sensors = {id: Sensor(sleep_s=2.8, read=read) for id in "abcde"}
    history = Greenhouse(tmp_path / "run.db", sensors, h=3, round_s=1, arms=2, rounds=7_500).play()
    assert check_run(history)
    assert sorted(event.machine for event in history.events if event.kind == "switched") == [
        *"abcde"
    ]
    assert (history.summary.best_arm, history.summary.excluded) == ("1", [])


def test_a_device_that_reads_too_seldom_for_a_trial_is_never_forced(tmp_path):
    sensors = {id: Sensor() for id in "abcd"} | {"rare": Sensor(sleep_s=40)}
    world = Greenhouse(tmp_path / "run.db", sensors, h=3, round_s=1, rounds=1_700)
    world.play()
    forced = world.task.coordinator.agent.evidence.forced_counts.any(axis=1)
    assert forced.tolist() == [True] * 4 + [False]
