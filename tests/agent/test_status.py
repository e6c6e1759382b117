import json
from dataclasses import replace

import jsonschema
import pytest

from banditfleet_agent.agent import Agent
from banditfleet_agent.coordinator import hello
from banditfleet_agent.dispatcher import Dispatcher
from banditfleet_agent.events import Excluded, Slow, Suspected, Unreachable
from banditfleet_agent.status import StatusBoard
from banditfleet_core.protocol import MAX_MACHINES
from banditfleet_core.protocol.status import MAX_STATUS_BYTES, Status
from tests.support.protocol_schemas import published
from tests.support.scripted import Script, changing, paying

HEADING = Status(fleet="f", run="r", agent="running")
GOOD = paying(0.2, 0.6)


def board_of(agent, begun=0):
    hellos = {id: hello(agent.settings, "r", id) for id in agent.settings.machines}
    return StatusBoard(agent, Dispatcher("r", hellos), begun)


def follow(script, board, rounds, readmit=()):
    while script.agent.round < rounds:
        script.play(script.agent.round + 1, readmit)
        board.recent.advance()
        readmit = ()
    return board.recent.best()


def test_the_best_arm_is_the_present_one():
    script = Script(*[changing(640, paying(0.0, 1.0), paying(0.8, 0.0))] * 3, allow_drift=True)
    board = board_of(script.agent)
    assert board.recent.best() == (None, None)
    assert follow(script, board, 640) == (script.agent.settings.arms[1], 1.0)
    arm, reward = follow(script, board, 960)
    assert (arm, reward) == (script.agent.settings.arms[0], pytest.approx(0.8, abs=0.1))


def test_a_liar_has_no_say_from_its_verdict_to_the_end_of_its_probation():
    script = Script(*[paying(0.0, 0.3)] * 3, paying(1.0, 1.0), honest=3)
    board = board_of(script.agent)
    while not script.verdicts:
        follow(script, board, script.agent.round + 1)
    honest = script.agent.settings.arms[1], pytest.approx(0.3, abs=0.12)
    assert board.recent.best() == honest
    script.machines[3] = paying(0.0, 0.3)
    assert follow(script, board, script.agent.round + 1, readmit=[3]) == honest


def test_since_and_why_come_from_the_event_that_set_the_status():
    board = board_of(Script(GOOD, GOOD, GOOD).play(64).agent, begun=5)
    board.note(Suspected(1, "m0", "it lies", "outvoted"), 10)
    board.note(Unreachable(2, "m0", "it missed its deadline"), 20)
    board.note(Unreachable(3, "m1", "it missed its deadline"), 30)
    board.note(Slow(4, "m1", "it sets the pace"), 40)
    board.note(Excluded(4, "removed since", "it lies", "outvoted"), 40)
    assert board.update(["suspect", "unreachable", "active"], 50)
    assert not board.update(["suspect", "unreachable", "active"], 60)
    rows = board.describe(HEADING, [None] * 3, 60).machines
    assert [(row.since.timestamp(), row.reason) for row in rows] == [
        (10, "it lies"),
        (30, "it missed its deadline"),
        (5, None),
    ]


@pytest.mark.parametrize("stem", ["node-", "🌡" * 95])
def test_the_largest_fleet_fits_with_its_troubles_first(stem):
    ids = tuple(f"{stem}{number}" for number in range(MAX_MACHINES))
    settings = Script(GOOD, GOOD).agent.settings
    exclusion = replace(settings.exclusion, rules="none")
    agent = Agent(replace(settings, machines=ids, devices={ids[5_000]}, exclusion=exclusion))
    board = board_of(agent)
    board.update(["active"] * (MAX_MACHINES - 2) + ["unreachable", "excluded"], 1)
    payload = board.describe(HEADING, [1.0] * MAX_MACHINES, 2).encode()
    assert MAX_STATUS_BYTES - 1_000 < len(payload) <= MAX_STATUS_BYTES
    status = json.loads(payload)
    assert [row["id"] for row in status["machines"][:4]] == [ids[n] for n in (-1, -2, 5_000, 0)]
    assert (
        len(status["machines"]) + status["unlisted"] == sum(status["counts"].values()) == len(ids)
    )
    jsonschema.validate(status | {"machines": status["machines"][:4]}, published("status"))
