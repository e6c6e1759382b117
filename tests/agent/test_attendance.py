"""Paced rounds, sleep and the longest pause, on a clock that jumps."""

import random

import pytest

from banditfleet.tasks.fleet.verify.invariants import check_run
from banditfleet_agent.journal import place_late_entries
from tests.support.chaos import Weather
from tests.support.devices import ARMS
from tests.support.greenhouse import Greenhouse, Sensor

SOUND = ("a", "b", "c", "d")


def play(folder, sensors, sound=SOUND, **changes):
    sensors = {id: Sensor() for id in sound} | sensors
    changes = {"h": 3, "rounds": 256, "round_s": 1} | changes
    world = Greenhouse(folder / "run.db", sensors, **changes)
    history = world.play()
    verification = check_run(history)
    assert verification, verification.findings
    return world, history


def story(history, id):
    return [e.kind for e in history.events if e.machine == id and e.kind != "second-chance"]


def test_rounds_keep_to_the_clock_beside_a_sleeper_a_slow_reader_and_a_dead_device(tmp_path):
    odd = {"sleeper": Sensor(sleep_s=4.5), "slow": Sensor(read_s=7.5), "dead": Sensor(dies_at=20)}
    world, history = play(tmp_path, odd)
    assert 255 <= world.now <= 256.1
    assert {id: story(history, id) for id in odd} == {
        "sleeper": [],
        "slow": ["slow"],
        "dead": ["unreachable"],
    }
    machines = history.summary.machines
    assert machines["sleeper"].pulls >= world.wakes["sleeper"] - 2 > 45  # the first, and the last
    assert max(world.waits[1:]) <= 1.01
    assert machines["slow"].pulls > 256 / 12
    assert history.summary.missed < 32  # the dead one's, up to the next check


def test_a_late_reading_is_listed_under_the_round_that_asked_for_it(tmp_path):
    _, history = play(tmp_path, {"slow": Sensor(read_s=2.5)}, rounds=64)
    late = [entry for batch in history.batches() for entry in batch.late]
    batches = list(place_late_entries(history.batches()))
    assert [batch.header.first for batch in batches] == list(range(1, 65))
    assert len(late) > 10
    assert all(entry in batches[entry.rounds[0] - 1].entries for entry in late)


def test_a_read_that_outlasts_every_check_still_teaches_the_policy(tmp_path):
    _, history = play(
        tmp_path, {"slow": Sensor(read_s=9.5)}, rounds=900, exclusion={"check_every": 8}
    )
    slow = history.summary.machines["slow"]
    assert (slow.status, story(history, "slow")) == ("active", ["slow"])
    assert slow.commands[0] > slow.commands[2] > 0


@pytest.mark.parametrize("habit", [{"sleep_s": 3.5}, {"read_s": 2.5}], ids=str)
def test_a_broken_device_is_excluded_though_it_sleeps_or_is_slow(habit, tmp_path):
    broken = Sensor(read=lambda arm, _: ARMS[arm] / 2, **habit)
    _, history = play(tmp_path, {"broken": broken}, h=4, rounds=768)
    assert history.summary.excluded == ["broken"]


def test_a_sleeper_that_always_wakes_in_the_dark_is_not_convicted(tmp_path):
    """Its peers' readings from the rounds just before and after its own are all brighter."""

    def read(_, now):
        return noise.gauss(0.2 if round(now) % 4 in dark else 0.8, 0.01)

    def read_on_waking(arm, now):
        dark.add(round(now) % 4)
        return read(arm, now)

    noise, dark = random.Random(0), set()
    sensors = {id: Sensor(read=read) for id in "abcdefg"}
    sensors["sleeper"] = Sensor(read=read_on_waking, sleep_s=3.5)
    world = Greenhouse(tmp_path / "run.db", sensors, h=2, rounds=1_024, round_s=1, arms=1)
    sleeper = world.play().summary.machines["sleeper"]
    assert sleeper.pulls > 200
    assert len(dark) == 1
    assert sleeper.rule is None


@pytest.mark.parametrize("round_s", [0, 1])
def test_a_fleet_of_sleepers_reads_at_every_wake(round_s, tmp_path):
    sleepers = {id: Sensor(sleep_s=100) for id in "xyz"}
    changes = {"h": 1, "round_s": round_s, "rounds": 600 if round_s else 60, "batch": 1}
    world, history = play(tmp_path, sleepers, sound=(), start_timeout_s=5, **changes)
    assert history.events == []
    for id, machine in history.summary.machines.items():
        assert machine.pulls >= world.wakes[id] - 2 > 2


def test_a_device_that_naps_cannot_take_every_round(tmp_path):
    _, history = play(tmp_path, {id: Sensor(sleep_s=0.1) for id in "xy"}, h=1, rounds=128)
    assert sum(history.summary.machines[id].pulls for id in SOUND) > 128 / 4


def test_a_sleeper_that_never_wakes_becomes_unreachable(tmp_path):
    _, history = play(tmp_path, {"flat": Sensor(sleep_s=10, dies_at=30)})
    [event] = history.events
    assert (event.kind, event.text) == ("unreachable", "it has not woken")
    assert history.summary.missed == 0


def test_a_resumed_run_does_not_wait_for_a_sleeper(tmp_path):
    sleeper = {"sleeper": Sensor(sleep_s=40)}
    world, history = play(tmp_path, sleeper, weather=Weather(crash=0.002))
    assert world.happened["crash"] >= 3
    assert world.now < 256 + 3 * world.happened["crash"]
    assert story(history, "sleeper") == []


def test_a_sleeper_that_died_before_a_resume_is_not_called_judged(tmp_path):
    sensors = {id: Sensor() for id in SOUND}
    sensors |= {"flat": Sensor(sleep_s=10, dies_at=30), "sleeper": Sensor(sleep_s=10)}
    world = Greenhouse(tmp_path / "run.db", sensors, h=3, rounds=256, round_s=1)
    world.later(40, world.restart_agent)
    history = world.play()
    reasons = {id: machine.unjudged for id, machine in history.summary.machines.items()}
    assert (reasons["flat"], reasons["sleeper"]) == ("not-heard", None)
    assert (verification := check_run(history)), verification


def test_the_summary_tells_of_a_device_whose_reads_have_begun_to_fail(tmp_path):
    _, history = play(tmp_path, {"deaf": Sensor(read=lambda _, now: 0.5 if now < 200 else None)})
    assert history.summary.machines["deaf"].unjudged == "reads-fail"


def test_a_resumed_run_waits_only_a_deadline_for_a_device_that_died_meanwhile(tmp_path):
    world = Greenhouse(tmp_path / "run.db", {id: Sensor() for id in SOUND}, rounds=64, round_s=1)
    world.sensors[0].dies_at = 20.5
    world.later(20.5, world.restart_agent)
    history = world.play()
    assert (story(history, "a"), history.summary.missed) == (["unreachable"], 0)
    assert world.now < 64 + world.plan.timing.deadline_s + 1


@pytest.mark.parametrize("seed", range(6))
def test_the_record_verifies_in_any_weather(seed, tmp_path):
    odd = {"sleeper": Sensor(sleep_s=3), "slow": Sensor(read_s=4), "dead": Sensor(dies_at=50)}
    weather = Weather(loss=0.1, duplicate=0.1, delay_s=0.4, straggle=0.02, crash=0.003)
    changes = {"batch": 1 + seed % 3, "round_s": seed % 2, "exclusion": {"check_every": 16}}
    _, history = play(tmp_path, odd, weather=weather, seed=seed, rounds=160, **changes)
    assert {machine.rule for machine in history.summary.machines.values()} == {None}


@pytest.mark.parametrize("round_s", [0, 30])
@pytest.mark.parametrize("mute", [False, True], ids=["failing", "mute"])
def test_no_pause_of_a_device_lasts_over_an_hour(mute, round_s, tmp_path):
    asked, lost = [], []
    sensors = {id: Sensor(read_s=0 if round_s else 30) for id in "ab"}
    sensors["x"] = Sensor(read=lambda *_: None, ignores=lambda _: asked.append(world.now) or mute)
    changes = {"rounds": 900, "round_s": round_s, "batch": 1, "read_s": 30}
    world = Greenhouse(tmp_path / "run.db", sensors, h=3, **changes)
    world.database.on_event = lambda event: event.kind == "unreachable" and lost.append(world.now)
    assert check_run(world.play())
    pauses = [min(t for t in asked if t > at) - at for at in lost if at < asked[-1]]
    assert 3_500 < pauses[-1] <= max(pauses) < 3_600 + 2 * world.weather.delay_s


@pytest.mark.parametrize("round_s", [0, 1])
def test_a_run_with_no_end_outlasts_a_time_in_which_no_device_answers(round_s, tmp_path):
    class RunIsLongEnoughError(Exception):
        pass

    def read(arm, now):
        if now > 500:
            raise RunIsLongEnoughError
        return 0.5

    def power_cut():
        world.machines[:] = None, None
        world.later(30, world.restart_agent)
        for machine in 0, 1:
            world.later(600, world._boot, machine)

    sensors = {id: Sensor(read=read, read_s=0.1) for id in "ab"}
    keys = {"rounds": None, "round_s": round_s, "start_timeout_s": 20, "batch": 1}
    world = Greenhouse(tmp_path / "run.db", sensors, **keys)
    world.later(10, power_cut)
    with pytest.raises(RunIsLongEnoughError):
        world.play()
    world.database.close()
    assert not world.happened["gave up"]
