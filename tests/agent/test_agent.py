import random

from banditfleet.scenario.loading import load
from banditfleet_agent.agent import Agent
from banditfleet_agent.journal import Batch, BatchHeader, MachineBatch
from banditfleet_core.protocol.messages import Reply
from tests.support.chaos import Weather, World
from tests.support.commands import small

FLAKY = {"id": "flaky", "noise": {"kind": "defective", "rate": 0.5}}


class Misreporting(World):
    """Each reply's list of the arms really pulled goes through `change` on its way to the agent."""

    def __init__(self, path, change):
        plan = load(small(machines=[*small()["machines"], FLAKY]))
        super().__init__(plan, Weather(), 0, path)
        self.change = change

    def send(self, arrive, machine, message):
        if isinstance(message, Reply):
            message = message.model_copy(update={"pulled": self.change(message.pulled)})
        super().send(arrive, machine, message)


def test_the_ground_truth_changes_no_decision(tmp_path):
    def summary(name, change):
        return Misreporting(tmp_path / name, change).play().summary

    chance = random.Random(1)
    told = summary("told", lambda pulled: pulled)
    untold = summary("untold", lambda pulled: None)
    misled = summary("misled", lambda pulled: [chance.randrange(3) for _ in pulled])
    assert told.excluded == ["evil", "flaky"]
    assert untold == told.model_copy(update={"regret": None})
    assert misled.regret != told.regret
    assert misled == told.model_copy(update={"regret": misled.regret})


def close(agent, *entries):
    header = BatchHeader(agent.round + 1, agent.batch_limit)
    agent.open(header)
    return agent.close(Batch(header, list(entries)))


def test_it_says_once_that_fewer_than_h_answer():
    agent = Agent(load(small()).agent)
    events = close(agent, MachineBatch(0, [1]), MachineBatch(1, [1]), MachineBatch(2, [2]))
    events += close(agent)
    assert [event.kind for event in events] == ["unreachable"] * 3 + ["short"]
    assert not agent.roster.excluded.any()
