from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.resuming import EarlierRules
from banditfleet_agent.agent import Agent
from banditfleet_agent.events import Suspected
from banditfleet_agent.journal import Batch, BatchHeader, MachineBatch
from tests.support.commands import small


def replayed(exclusion, earlier, rounds):
    """Two machines that are always selected, and always earn 1 with command 1."""
    scenario = small(rounds=100, machines=[{"id": "m", "count": 2}], exclusion=exclusion)
    agent = Agent(load(scenario).agent)
    for round in range(1, rounds + 1):
        entries = [MachineBatch(machine, [round], [1], [1.0]) for machine in range(2)]
        batch = Batch(BatchHeader(round, round), entries)
        if round <= earlier.until:
            earlier.replay(agent, batch)
        else:
            assert agent.replay(batch) == []
    return agent


def test_line_18_sees_no_change_of_leader_where_the_earlier_rounds_end():
    agent = replayed({"rules": "paper", "lines": [18]}, EarlierRules(60), 70)
    assert agent.roster.pool == [0, 1]


def test_only_the_recorded_verdicts_hold_in_the_earlier_rounds():
    """Today's rules would convict both as `wasteful`."""
    events = [Suspected(16, "m-2", "", "gone")]
    agent = replayed({"check_every": 16}, EarlierRules(40, events), 40)
    assert agent.verdicts == {1: (16, "gone")}
    assert [agent.roster.status(machine) for machine in range(2)] == ["active", "suspect"]
