"""A fleet follows its best arm for as long as it runs, and no machine can abuse the trials."""

import pytest

import banditfleet
from banditfleet import InputError
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds
from benchmarks.results.fleets import ARMS, DEVICE_RULES
from benchmarks.results.trials import DARK_OPENING, SENSORS, WORLDS, World
from tests.support.records import forge, recorded

FLEET = {"h": 3, "seed": 1, "arms": ARMS, "machines": [{"id": "good", "count": 5}]}
FLEET |= {"rounds": 4_000, "exclusion": DEVICE_RULES}
DYING = FLEET | {"arms": [0.9, 0.3, 0.1], "drift": [{"at": 2_400, "arms": [0.5, 0.9, 0.1]}]}
DYING |= {"policy": {"exploration": 1}}  # it is as slow to try an arm again as a far older fleet

# `ties` pulls the best arm whenever it is forced. `wins` is honest while its peers are still in the
# trial, and spoils as few pulls as it can, so that no rule ever convicts it.
FAKER = """
class Faker:
    def __init__(self, *_, fakes, **__):
        self.fakes, self.owed, self.forced, self.last = fakes, 0, 0, 0

    def pull(self, command, history):
        if min(history.counts) >= 10**6:
            self.forced = 1 if history.round > self.last + 100 else self.forced + 1
            self.last, self.owed = history.round, self.owed + 1
            return 0 if self.fakes == "ties" or self.forced > 3 else command
        if self.fakes == "wins" and self.owed and command == 0:
            self.owed -= 1
            return 4 if self.forced <= 3 else 1
        return command
"""


@pytest.mark.parametrize("sensors", SENSORS)
def test_after_a_dark_opening_every_run_ends_on_the_best_arm_and_names_it(sensors):
    runs = World(DARK_OPENING.means, 30_000).play(sensors, 30)
    assert {run.best_arm for run in runs} == {"4"}
    assert max(run.regret for run in runs) < 0.2 * 3 * 20_000  # which the second best would cost


@pytest.mark.parametrize("sensors", SENSORS)
def test_in_a_steady_world_trials_cost_under_a_hundredth_of_a_reward_a_pull(sensors):
    with_, without = (WORLDS["Steady"].regret(sensors, 4, trials=each) for each in (True, False))
    assert 0 < with_ - without < 0.01 * 300_000


@pytest.mark.parametrize("age", [20_000, 525_000])
def test_a_fleet_of_any_age_leaves_a_dead_arm(age):
    world = World({0: ARMS, age: [0.0, *ARMS[1:]]}, age + 6_000)
    assert {run.best_arm for run in world.play("CT-UCB, precise", 4)} == {"1"}


@pytest.mark.parametrize("policy", ["ct-ucb", "kl-ucb"])
@pytest.mark.parametrize("arm", [0, 1], ids=["incumbent", "challenger"])
def test_an_arm_whose_reads_fail_gets_under_2_percent_of_the_pulls(arm, policy):
    dies = {"at": 50_000, "do": "set-noise", "target": "good"}
    faults = [dies | {"noise": {"kind": "dead-arm", "arm": arm}}]
    plan = load(FLEET | {"rounds": 150_000, "faults": faults, "policy": {"name": policy}})
    for run in simulate_seeds(plan, range(4)):
        assert 0 < run.missed < 0.02 * 3 * 100_000
        assert {machine.status for machine in run.machines.values()} == {"active"}


@pytest.mark.parametrize("same_arms", [True, False])
@pytest.mark.parametrize("fakes", ["wins", "ties"])
def test_a_machine_that_fakes_its_trials_adds_no_steady_regret(fakes, same_arms, tmp_path):
    (tmp_path / "faker.py").write_text(FAKER)
    noise = {"kind": "corrupted", "attack": "faker:Faker", "options": {"fakes": fakes}}
    machines = [{"id": "good", "count": 4}, {"id": "bad", "noise": noise}]
    keys = {"machines": machines, "reward_sd": 0.02, "exclusion.same_arms": same_arms}
    path = tmp_path / "fleet.toml"
    path.write_text(load(FLEET).text(as_written=True))
    early, late = (
        simulate_seeds(load(path, overrides=keys | {"rounds": rounds}), [1])[0].regret
        for rounds in (300_000, 900_000)
    )
    assert (late - early) / (3 * 600_000) < 0.005  # an honest fleet's trials cost 0.003


@pytest.mark.parametrize("batch", [1, 64])
def test_a_stopped_run_goes_on_in_the_middle_of_a_trial(batch, tmp_path):
    scenario = DYING | {"batch": batch}
    for until in 1_025, 2_563, 2_700, 4_000:
        result = banditfleet.load(recorded(tmp_path, scenario, until))
    assert result.summary == inprocess.play(load(DYING))
    assert (verification := banditfleet.verify(tmp_path)), verification
    assert result.summary.best_arm == "1"
    assert any(line.startswith("Trials made good-") for line in result.answer)


def test_verify_notices_a_switch_that_is_missing_or_wrong(tmp_path):
    for number, statement in enumerate(
        ["DELETE FROM events", """UPDATE events SET detail = '{"old": 0, "new": 7}'"""]
    ):
        folder = recorded(tmp_path / str(number), DYING)
        forge(folder, f"{statement} WHERE kind = 'switched'")
        assert banditfleet.verify(folder).findings["verdicts follow from the evidence"]


@pytest.mark.parametrize(("round", "has_switched"), [(1_025, False), (2_826, True)])
def test_trials_can_be_turned_off_for_the_rest_of_a_run(tmp_path, round, has_switched):
    recorded(tmp_path, DYING, round)
    off = DYING | {"exclusion": DEVICE_RULES | {"trials": False}}
    result = banditfleet.load(recorded(tmp_path, off))
    switches = {event.round for event in result.events if event.kind == "switched"}
    assert switches == ({2_816} if has_switched else set())
    assert (verification := banditfleet.verify(tmp_path)), verification


@pytest.mark.parametrize(
    ("change", "need"),
    [
        ({"exclusion.allow_drift": False}, "allow_drift = true"),
        ({"exclusion.rules": "none"}, 'rules = "calibrated"'),
        ({"arms": [0.5]}, "two or more arms"),
    ],
)
def test_trials_are_on_only_where_they_can_be(change, need):
    assert load(FLEET).agent.exclusion.trials
    assert not load(FLEET, overrides=change).agent.exclusion.trials
    with pytest.raises(InputError, match=f"exclusion.trials: need {need}"):
        load(FLEET, overrides=change | {"exclusion.trials": True})
