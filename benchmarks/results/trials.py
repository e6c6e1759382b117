"""What trials gain when the best arm changes, and what they cost when it does not."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds
from banditfleet.tasks.fleet.summary import Summary
from banditfleet_machines.rewards import Bernoulli, Gaussian
from benchmarks.results.figures import table
from benchmarks.results.fleets import ARMS, DEVICE_RULES, Means, dimmed, fleet, in_turn

PRECISE_SD = 0.02
SENSORS = {
    "CT-UCB": ("ct-ucb", None),
    "CT-UCB, precise": ("ct-ucb", PRECISE_SD),
    "kl-ucb, precise": ("kl-ucb", PRECISE_SD),
}


@dataclass(frozen=True)
class World:
    means: Means
    rounds: int = 100_000

    def play(self, sensors: str, runs: int, *, trials: bool = True) -> list[Summary]:
        """The means go straight into the plan, since a scenario has at most 1,000 changes."""
        (policy, sd), rules = SENSORS[sensors], DEVICE_RULES | {"trials": trials}
        plan = load(fleet(self.rounds, {}, policy={"name": policy}, exclusion=rules))
        phases = [at + 1 for at in self.means], list(self.means.values())
        rewards = Gaussian(*phases, sd) if sd else Bernoulli(*phases)
        machines = {
            id: replace(machine, bandit=replace(machine.bandit, rewards=rewards))
            for id, machine in plan.machines.items()
        }
        return simulate_seeds(replace(plan, machines=machines), range(runs))

    def regret(self, sensors: str, runs: int, *, trials: bool = True) -> float:
        return fmean(run.regret for run in self.play(sensors, runs, trials=trials))


DARK_OPENING = World({0: dimmed(ARMS, 0), 10_000: ARMS[::-1]})
WORLDS = {
    "Steady": World({0: ARMS}),
    "Dark for 10,000 rounds, then the arms reversed": DARK_OPENING,
    "Arm 0 falls to 0.4 after 50,000": World({0: ARMS, 50_000: [0.4, *ARMS[1:]]}),
    "The same after 700,000, with n = 10⁶": World({0: ARMS, 700_000: [0.4, *ARMS[1:]]}, 10**6),
    "Arm 0 falls to 0 after 525,000, with n = 600,000": World(
        {0: ARMS, 525_000: [0.0, *ARMS[1:]]}, 600_000
    ),
    "0.6, 0.4, 0.3, 0.2, 0.1, and the last rises to 0.9 after 30,000": World(
        {0: [0.6, 0.4, 0.3, 0.2, 0.1], 30_000: [0.6, 0.4, 0.3, 0.2, 0.9]}
    ),
    "Nights of 720 rounds halve the means": World(in_turn(ARMS, dimmed(ARMS, 0.5), 720, 100_000)),
    "Dark nights of 32 rounds": World(in_turn(ARMS, dimmed(ARMS, 0), 32, 100_000)),
}


def section(folder: Path, quick: bool) -> str:
    runs = 1 if quick else 100

    def cell(world: World, sensors: str) -> str:
        both = (world.regret(sensors, runs, trials=each) for each in (False, True))
        return " → ".join(f"{float(f'{regret:.3g}'):,.0f}" for regret in both)

    def ends_right(sensors: str, *, trials: bool) -> int:
        played = DARK_OPENING.play(sensors, runs, trials=trials)
        return sum(run.best_arm == str(len(ARMS) - 1) for run in played)

    rows = [[name, *(cell(world, each) for each in SENSORS)] for name, world in WORLDS.items()]
    ends = (f"{ends_right(s, trials=False)} → {ends_right(s, trials=True)}" for s in SENSORS)
    rows.insert(2, ["The runs of that which end on the best arm", *ends])
    return f"""
## Following the best arm

The mean regret of {runs} runs without [trials](trials.md), and then with them. Each has five honest
machines, h = 3 and the rules of a fleet with devices. Unless a row says otherwise, n = 100,000 and
the arms are {", ".join(map(str, ARMS))}. "Precise" is `reward_sd` = {PRECISE_SD}.

{table(["World", *SENSORS], rows)}
"""
