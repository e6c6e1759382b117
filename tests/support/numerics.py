"""Settings and statistics built by hand, for the tests of the numeric steps."""

import numpy as np

from banditfleet_agent.evidence import new_evidence
from banditfleet_agent.journal import MachineBatch
from banditfleet_agent.settings import AgentSettings, Exclusion, Timing
from banditfleet_core.protocol.messages import Hello, Policy, Request
from banditfleet_machines.emulated import BanditSettings, EmulatedBandit
from banditfleet_machines.noise import ATTACKS, MODELS, Noise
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
        exclusion=Exclusion(
            **defaults | {"allow_drift": False, "c1": 4, "honest": h, "same_arms": True} | exclusion
        ),
        batch=64,
        timing=Timing(),
    )


def set_totals(agent, *machines):
    """Each machine is a list of (S, T), one for each command."""
    cells = np.array(machines, dtype=float)
    agent.evidence.sums[:], agent.evidence.counts[:] = cells[..., 0], cells[..., 1]


class Player:
    """An emulated bandit, with the record that an agent would keep of it."""

    def __init__(self, means=(0.5, 0.9, 0.1), *, policy=UCB, seed=1, rounds=10_000, **settings):
        if "noise" in settings:
            settings["noises"] = ((0, Noise(**settings.pop("noise"))),)
        self.settings = BanditSettings(**{"rewards": Bernoulli([1], [means])} | settings)
        arms = self.settings.rewards.means.shape[1]
        self.hello = Hello(run="r", arms=arms, rounds=rounds, policy=policy, seed=f"{seed:x}")
        self.record = new_evidence(agent_settings(1, arms, 1, rounds=10**6, check_every=10**6))
        self.round, self.memo = 0, None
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
            pulls=int(self.record.counts[0].sum() + self.record.failures[0]),
            memo=self.memo,
        )

    def play(self, pulls):
        request = self.request(pulls)
        played = self.bandit.play(request)
        self.record.add([MachineBatch(0, request.rounds, played.commands, played.rewards)])
        self.round, self.memo = self.round + pulls, played.memo
        return played


def example(name):
    """A noise model as a scenario spells it, with the examples of the settings that it needs."""
    settings = getattr(MODELS[name], "SETTINGS", {})
    needed = {key: setting.example for key, setting in settings.items() if setting.required}
    return ({"kind": "corrupted", "attack": name} if name in ATTACKS else {"kind": name}) | needed


NOISES = {name: example(name) for name in MODELS if name != "honest"}
"""One of each noise model. A new file joins by itself."""

# Values that show in a short run.
NOISES["poison"]["commands"] = 20
NOISES["stealth"]["beta"] = 0.8
NOISES["stuck-reward"]["value"] = 0.7
NOISES["offset"]["by"] = -0.3
NOISES["ramp"] = {"kind": "offset", "by": 0.3, "over": 150}
