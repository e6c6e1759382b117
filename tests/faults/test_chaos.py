"""Random fleets in random weather. BANDITFLEET_CHAOS_SEEDS=10000 tries more than CI does."""

import os
import random
from collections import Counter
from dataclasses import replace

import pytest

from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet import resuming
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet.tasks.fleet.verify.books import sits_out
from banditfleet.tasks.fleet.verify.invariants import check_run
from tests.support.chaos import Weather, World
from tests.support.commands import eventful, small

SEEDS = int(os.environ.get("BANDITFLEET_CHAOS_SEEDS", "300"))
CHUNK = 50

NOISES = [
    {"kind": "defective", "rate": 0.6},
    {"kind": "corrupted", "attack": "worst-arm"},
    {"kind": "corrupted", "attack": "worst-arm", "budget": 15, "after": 20},
    {"kind": "corrupted", "attack": "poison", "commands": 10},
    {"kind": "corrupted", "attack": "demote-leader"},
    {"kind": "stuck-reward", "value": 0.3},
    {"kind": "stuck-command", "arm": 1},
    {"kind": "corrupted", "attack": "shift"},
    {"kind": "dead-arm", "arm": 0},
    {"kind": "frozen", "after": 10},
    {"kind": "offset", "by": -0.4, "over": 30},
]


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    """So that an agent also dies while it writes one, and resumes from one."""
    monkeypatch.setattr(resuming, "WORK_BETWEEN_SNAPSHOTS", 1_000)
    monkeypatch.setattr(resuming, "_BYTES_FOR_A_PULL", 10**9)


def random_scenario(luck):
    honest, rounds = luck.randint(1, 4), luck.randint(20, 150)
    arms = [0.95, 0.05, 0.4][: luck.randint(2, 3)]
    faulty = [{"id": f"bad{n}", "noise": luck.choice(NOISES)} for n in range(luck.randint(0, 2))]
    check_every = luck.choice([2, 8, 16, 40])
    turn = {"at": rounds // 2, "do": "set-noise", "target": "good-1", "noise": luck.choice(NOISES)}
    return {
        "seed": luck.randrange(2**31),
        "rounds": rounds,
        "h": luck.randint(1, honest),
        "arms": arms,
        "batch": luck.choice([1, 3, check_every, check_every]),
        "start_timeout_s": 15,
        "machines": [{"id": "good", "count": honest}, *faulty],
        "policy": {"name": luck.choice(["ct-ucb", "kl-ucb"])},
        "exclusion": {
            "rules": luck.choice(["calibrated"] * 6 + ["paper", "none"]),
            "honest": honest,
            "same_arms": luck.choice([True, True, False]),
            "check_every": check_every,
            "delta": 0.2,
        },
        "drift": luck.choice([[], [], [{"at": rounds // 3, "arms": arms[::-1]}]]),
        "faults": luck.choice([[], [], [turn]]),
    }


def rough(luck):
    """Much goes wrong, but nothing for so long that a deadline should be missed."""
    return Weather(
        loss=luck.uniform(0, 0.2),
        duplicate=luck.uniform(0, 0.3),
        delay_s=luck.choice([0.001, 0.05, 0.3]),
        straggle=luck.uniform(0, 0.1),
        reboot=luck.uniform(0, 0.01),
        freeze=luck.uniform(0, 0.01),
        outage_s=1.0,
        crash=luck.uniform(0, 0.01),
    )


def stormy(luck):
    return Weather(
        loss=luck.uniform(0, 0.7),
        duplicate=luck.uniform(0, 0.5),
        delay_s=luck.choice([0.001, 0.3, 6.0]),
        straggle=luck.uniform(0, 0.2),
        reboot=luck.uniform(0, 0.03),
        freeze=luck.uniform(0, 0.03),
        outage_s=luck.choice([1.0, 15.0, 40.0]),
        inject=luck.choice([0, 0.02]),
        crash=luck.uniform(0, 0.02),
    )


def assert_each_pull_happened_once(world, history):
    """No boot of a machine pulls twice for a round, and what is on record was really pulled."""
    really_pulled = []
    for machine, players in enumerate(world.players):
        for player in players:
            rounds = [round for rounds, _ in player.replies for round in rounds]
            assert len(rounds) == len(set(rounds))
            really_pulled += [(machine, r, x.commands, x.rewards) for r, x in player.replies]
    really_pulled = set(map(repr, really_pulled))
    for batch in history.batches():
        for entry in batch.entries:
            assert entry.rewards is None or repr(entry[:4]) in really_pulled


def assert_as_in_calm_weather(history, folder):
    """One summary and the same events, with nothing amiss and batches of another size."""
    plan = load(history.plan, overrides={"batch": 7})
    calm = World(plan, Weather(), 0, folder / "calm.db").play()
    (folder / "calm.db").unlink()
    assert history.summary.model_copy(update={"resumed_at": []}) == calm.summary
    assert calm.summary == inprocess.play(history.plan)
    timed = "resumed", "slow"  # these tell of the weather itself
    told = [[e for e in each.events if e.kind not in timed] for each in (history, calm)]
    assert told[0] == told[1]


def live_through(climate, first_seed, folder):
    """Each seed's history. It has been judged, and a failure names the seed."""
    happened = Counter()
    for seed in range(first_seed, first_seed + CHUNK):
        print("seed", seed)
        luck = random.Random(seed)
        world = World(load(random_scenario(luck)), climate(luck), seed, folder / "run.db")
        history = world.play()
        (folder / "run.db").unlink()
        assert (verification := check_run(history)), str(verification)
        assert_each_pull_happened_once(world, history)
        assert not world.happened["refused"]
        happened += world.happened + Counter(event.kind for event in history.events)
        yield history
    mishaps = [
        "loss",
        "duplicate",
        "straggle",
        "reboot",
        "freeze",
        "crash",
        "excluded",
        "second-chance",
    ]
    if climate is stormy:
        mishaps += ["unreachable", "back", "short", "injected"]
    assert all(happened[mishap] for mishap in mishaps), happened


@pytest.mark.parametrize("first_seed", range(0, SEEDS, 2 * CHUNK))
def test_rough_weather_leaves_the_summary_unchanged(first_seed, tmp_path):
    for history in live_through(rough, first_seed, tmp_path):
        assert_as_in_calm_weather(history, tmp_path)


@pytest.mark.parametrize("first_seed", range(CHUNK, SEEDS, 2 * CHUNK))
def test_a_storm_changes_the_summary_only_by_missed_deadlines(first_seed, tmp_path):
    for history in live_through(stormy, first_seed, tmp_path):
        silence = [e for e in history.events if e.kind == "unreachable" and not sits_out(e)]
        if not (silence or any(event.kind == "injected" for event in history.events)):
            assert_as_in_calm_weather(history, tmp_path)


@pytest.mark.parametrize(
    ("check_every", "allow_drift", "batch"), [(2, False, 2), (4, True, 3), (16, True, 16)]
)
def test_second_chances_and_sitting_out_come_alike_in_rough_weather(
    check_every, allow_drift, batch, tmp_path
):
    """The first two pair the pulls of several checks at a time."""
    exclusion = {"check_every": check_every, "allow_drift": allow_drift}
    plan = load(eventful(seed=5, batch=batch, exclusion=exclusion))
    weather = replace(rough(random.Random(batch)), crash=0.001 * batch)
    world = World(plan, weather, batch, tmp_path / "run.db")
    history = world.play()
    assert {"second-chance", "unreachable", "back", "resumed"} <= {e.kind for e in history.events}
    assert (verification := check_run(history)), str(verification)
    assert_each_pull_happened_once(world, history)
    assert_as_in_calm_weather(history, tmp_path)


@pytest.mark.parametrize("allow_drift", [False, True])
def test_a_record_that_is_cleared_whole_stays_so_in_rough_weather(allow_drift, tmp_path):
    dazzled = {"id": "dazzled", "noise": {"kind": "corrupted", "attack": "poison", "commands": 30}}
    scenario = small(rounds=240, h=3, arms=[0.95, 0.5, 0.0], policy={"name": "kl-ucb"})
    scenario["machines"][1] = dazzled
    plan = load(scenario | {"exclusion": {"check_every": 4, "allow_drift": allow_drift}})
    weather = replace(rough(random.Random(1)), crash=0.02)
    history = World(plan, weather, 1, tmp_path / "run.db").play()
    assert {e.detail["command"] for e in history.events if e.kind == "second-chance"} == {0, None}
    assert (verification := check_run(history)), str(verification)
    assert_as_in_calm_weather(history, tmp_path)


def test_a_short_start_timeout_has_room_for_twenty_hellos(tmp_path):
    class Deaf(World):
        hellos = 0

        def at_machine(self, machine, payload):
            self.hellos += machine == 0
            if machine or self.hellos >= 20:
                super().at_machine(machine, payload)

    plan = load(small(rounds=64, start_timeout_s=5))
    assert Deaf(plan, Weather(), 0, tmp_path / "run.db").play().summary == inprocess.play(plan)
