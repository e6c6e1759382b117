"""An agent whose machines are functions, so that a test can say exactly what each reports."""

from banditfleet_agent.agent import Agent
from banditfleet_agent.journal import Batch, BatchHeader, MachineBatch
from banditfleet_agent.roster import may_return
from banditfleet_core.policies import chooser
from banditfleet_core.protocol.messages import Policy
from tests.support.numerics import agent_settings

UCB = Policy(name="ct-ucb", exploration=62.0)  # as by default for 20,000 rounds


def paying(*rewards):
    """A machine whose arms always give these rewards. None is a failed read."""
    return lambda round, arm: rewards[arm]


def changing(at, before, after):
    return lambda round, arm: (before if round <= at else after)(round, arm)


def record_of(evidence, machine, round):
    """The counts and sums for a request that begins with this round."""
    [counts], [sums], _ = evidence.records([machine], [round])
    return counts, sums


def pulls_of(evidence, machine):
    return evidence.records([machine], [1])[2][0]


class Script:
    """A machine is `read(round, arm)`, or None if silent. Each follows the protocol's page."""

    def __init__(self, *machines, arms=2, h=2, policy=UCB, commands=None, **exclusion):
        self.agent = Agent(
            agent_settings(len(machines), arms, h, rounds=20_000, policy=policy, **exclusion)
        )
        self.machines, self.events = list(machines), []
        self.choosers = dict.fromkeys(
            range(len(machines)), chooser(**dict(UCB if policy.name == "custom" else policy))
        ) | (commands or {})

    def play(self, rounds, readmit=()):
        agent = self.agent
        while agent.round < rounds:
            back = [
                m for m, read in enumerate(self.machines) if read and may_return(agent.roster, m)
            ]
            header = BatchHeader(agent.round + 1, agent.batch_limit, returned=tuple(back))
            header, readmit = header._replace(readmitted=tuple(readmit)), ()
            entries = [self._answer(*selected) for selected in agent.open(header).items()]
            self.events += agent.close(Batch(header, entries))
        return self

    def of_kind(self, *kinds):
        return [event for event in self.events if event.kind in kinds]

    @property
    def verdicts(self):
        return {e.machine: (e.detail["rule"], e.kind) for e in self.of_kind("excluded", "suspect")}

    def _answer(self, machine, rounds):
        if (read := self.machines[machine]) is None:
            return MachineBatch(machine, rounds)
        counts, sums = record_of(self.agent.evidence, machine, rounds[0])
        entry = MachineBatch(machine, rounds, [], [])
        for round in rounds:
            entry.commands.append(arm := self.choosers[machine](counts, sums))
            entry.rewards.append(reward := read(round, arm))
            if reward is not None:
                counts[arm] += 1
                sums[arm] += reward
        return entry
