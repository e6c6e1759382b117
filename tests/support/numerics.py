"""Settings and statistics built by hand, for the tests of the numeric steps."""

import numpy as np

from banditfleet_agent.evidence import Evidence
from banditfleet_agent.settings import AgentSettings, Exclusion, Timing
from banditfleet_core.messages import Hello, Policy, Request
from banditfleet_machines.emulated import BanditSettings, EmulatedBandit
from banditfleet_machines.noise import ATTACKS, Noise
from banditfleet_machines.rewards import Bernoulli

CUSTOM = Policy(name="custom", exploration=0.0)
UCB = Policy(name="ct-ucb", exploration=2.0)


def agent_settings(machines, arms, h, *, rounds=100_000, policy=CUSTOM, **exclusion):
    defaults = {"rules": "calibrated", "delta": 0.01, "check_every": 64, "tolerance": 0.0}
    return AgentSettings(
        seed=1,
        rounds=rounds,
        h=h,
        machines=tuple(f"m{number}" for number in range(machines)),
        devices=frozenset(),
        arms=tuple(map(str, range(arms))),
        policy=policy,
        exclusion=Exclusion(**defaults | {"allow_drift": False, "c1": 4} | exclusion),
        batch=64,
        timing=Timing(),
    )


def evidence_of(*machines):
    """Each machine is a list of (S, T), one for each command."""
    cells = np.array(machines, dtype=float)
    evidence = Evidence(*cells.shape[:2])
    evidence.sums[:], evidence.counts[:] = cells[..., 0], cells[..., 1]
    return evidence


class Player:
    """An emulated bandit, with the record that an agent would keep of it."""

    def __init__(self, means=(0.5, 0.9, 0.1), *, policy=UCB, seed=1, rounds=10_000, **settings):
        if "noise" in settings:
            settings["noises"] = ((0, Noise(**settings.pop("noise"))),)
        self.settings = BanditSettings(**{"rewards": Bernoulli([1], [means])} | settings)
        arms = self.settings.rewards.means.shape[1]
        self.hello = Hello(run="r", arms=arms, rounds=rounds, policy=policy, seed=f"{seed:x}")
        self.record, self.round, self.memo = Evidence(1, arms), 0, None
        self.reboot()

    def reboot(self):
        self.bandit = EmulatedBandit(self.settings)
        self.bandit.join(self.hello)

    def request(self, pulls):
        return Request(
            run="r",
            session=0,
            number=1,
            rounds=list(range(self.round + 1, self.round + pulls + 1)),
            counts=self.record.counts[0].tolist(),
            sums=self.record.sums[0].tolist(),
            memo=self.memo,
        )

    def play(self, pulls):
        played = self.bandit.play(self.request(pulls))
        self.record.record(0, played.commands, played.rewards)
        self.round, self.memo = self.round + pulls, played.memo
        return played


SETTINGS = {"rate": 0.3, "commands": 20, "beta": 0.8}
"""A value for each setting that an attack may need."""

NOISES = {
    "defective": {"kind": "defective", "rate": 0.3},
    "stuck-reward": {"kind": "stuck-reward", "value": 0.7},
    "stuck-command": {"kind": "stuck-command", "arm": 0},
    **{
        attack: {"kind": "corrupted", "attack": attack, **{key: SETTINGS[key] for key in keys}}
        for attack, keys in ATTACKS.items()
    },
}
"""One of each built-in noise model. A new attack joins by being in `ATTACKS`."""
