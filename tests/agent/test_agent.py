import random

from banditfleet import socketless
from banditfleet.scenario import load
from banditfleet_agent.agent import Agent
from banditfleet_agent.journal import Batch, Opening, Share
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
        return socketless.play(load(small(machines=[*small()["machines"], FLAKY])))


def test_the_ground_truth_changes_no_decision(monkeypatch):
    chance = random.Random(1)
    told = play_with_truth(monkeypatch, lambda pulled: pulled)
    untold = play_with_truth(monkeypatch, lambda pulled: None)
    misled = play_with_truth(monkeypatch, lambda pulled: [chance.randrange(3) for _ in pulled])
    assert told.excluded == ["evil", "flaky"]
    assert untold == told.model_copy(update={"regret": None})
    assert misled.regret != told.regret
    assert misled == told.model_copy(update={"regret": misled.regret})


def close(agent, *shares):
    opening = Opening(agent.round + 1, agent.horizon)
    agent.open(opening)
    return agent.close(Batch(opening, list(shares)))


def test_ten_nulls_in_a_row_make_a_machine_unreachable_and_name_the_arm():
    agent = Agent(load(small()).agent)
    assert not close(agent, Share(0, list(range(1, 11)), [2] * 10, [1.0] + [None] * 9))
    [event] = close(agent, Share(0, [65], [2], [None]))
    assert (event.kind, event.machine) == ("unreachable", "good-1")
    assert "arm 2" in event.text
    assert agent.evidence.counts[0].tolist() == [0, 0, 1]


def test_it_says_once_that_fewer_than_h_answer():
    agent = Agent(load(small()).agent)
    events = close(agent, Share(0, [1]), Share(1, [1]), Share(2, [2])) + close(agent)
    assert [event.kind for event in events] == ["unreachable"] * 3 + ["short"]
    assert not agent.roster.excluded
