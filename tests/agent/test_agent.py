import random

from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet_agent.agent import Agent
from banditfleet_agent.journal import Batch, BatchHeader, MachineBatch
from banditfleet_machines.emulated import EmulatedBandit
from tests.support.commands import small

FLAKY = {"id": "flaky", "noise": {"kind": "defective", "rate": 0.5}}


def play_with_truth(monkeypatch, change):
    honest_play = EmulatedBandit.play

    def play(bandit, request):
        pulls = honest_play(bandit, request)
        return pulls._replace(pulled=change(pulls.pulled))

    with monkeypatch.context() as patch:
        patch.setattr(EmulatedBandit, "play", play)
        return inprocess.play(load(small(machines=[*small()["machines"], FLAKY])))


def test_the_ground_truth_changes_no_decision(monkeypatch):
    chance = random.Random(1)
    told = play_with_truth(monkeypatch, lambda pulled: pulled)
    untold = play_with_truth(monkeypatch, lambda pulled: None)
    misled = play_with_truth(monkeypatch, lambda pulled: [chance.randrange(3) for _ in pulled])
    assert told.excluded == ["evil", "flaky"]
    assert untold == told.model_copy(update={"regret": None})
    assert misled.regret != told.regret
    assert misled == told.model_copy(update={"regret": misled.regret})


def close(agent, *entries):
    header = BatchHeader(agent.round + 1, agent.horizon)
    agent.open(header)
    return agent.close(Batch(header, list(entries)))


def test_it_says_once_that_fewer_than_h_answer():
    agent = Agent(load(small()).agent)
    events = close(agent, MachineBatch(0, [1]), MachineBatch(1, [1]), MachineBatch(2, [2])) + close(
        agent
    )
    assert [event.kind for event in events] == ["unreachable"] * 3 + ["short"]
    assert not agent.roster.excluded.any()
