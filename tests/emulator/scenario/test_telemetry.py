import pytest

from banditfleet import InputError, simulate
from banditfleet.scenario.loading import load
from tests.support.commands import small
from tests.support.telemetry import backend, greenhouse


def test_every_machine_reads_in_every_round_and_none_is_excluded():
    plan = load(greenhouse())
    assert (plan.agent.h, plan.agent.exclusion.rules, plan.agent.batch) == (3, "none", 1)
    assert plan.telemetry.value(0.123456) == "-3.83"


@pytest.mark.parametrize(
    "keys", [{"exclusion": {"delta": 0.1}}, {"expect": {"excluded": ["bench"]}}]
)
def test_the_agent_judges_too_if_the_scenario_says_so(keys):
    with pytest.raises(InputError, match="h: is missing, and the agent judges"):
        load(greenhouse(**keys))  # with all in play, it could exclude none
    exclusion = load(greenhouse(h=2, **keys)).agent.exclusion
    assert (exclusion.rules, exclusion.check_every) == ("calibrated", 64)


def test_the_saved_scenario_is_the_same_plan(tmp_path):
    plan = load(greenhouse(rounds=None, round_s=1), overrides={"clients.backend.topics": ["a/#"]})
    again = load(plan.save(tmp_path))
    assert (again, again.telemetry, again.is_endless) == (plan, plan.telemetry, True)
    assert again.programs["backend"].topics == ("a/#",)
    with pytest.raises(InputError, match="no end cannot be simulated"):
        simulate(plan)


def test_h_is_needed_without_telemetry():
    with pytest.raises(InputError, match="h: is missing"):
        load(small(h=None))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("telemetry.payload", "{vaule}", r"payload: .*did you mean \"\{value\}\""),
        ("telemetry.payload", '{"t": 1}', "payload: has no reading"),
        ("telemetry.payload", '{"t": {value}, "at": {time}}', "payload: .*not JSON"),
        ("telemetry.payload", '{"t": {value}, "id": {id}}', "payload: .*not JSON"),
        ("telemetry", {"topic": "all"}, "topic: does not tell the machines apart"),
        ("telemetry.topic", "a/{value}", r"topic: cannot have \{value\}"),
        ("telemetry.topic", "a/+/{id}", "topic: a sensor cannot publish"),
        ("telemetry.topic", "banditfleet/x/{id}", "topic: .*keeps for itself"),
        ("telemetry.topic", "{id}/{id}/{id}/report", "topic: .*keeps for itself"),
        ("telemetry.payload", '{{"t": {value}}}', "payload: needs no doubled braces"),
        ("clients.backend.env", {"URL": "{brokr}"}, r'env.URL: .*did you mean "\{broker\}"'),
        ("telemetry.range", [40, -10], "range: must rise"),
        ("telemetry", None, "clients.backend: has nothing to read"),
        ("clients.backend.topics", ["#"], "backend.topics: .*keeps for itself"),
        ("clients.backend.topics", ["a/#/b"], "backend.topics: .*whole level"),
        ("clients.backend.command", None, "clients.backend: add a command"),
        ("clients.backend.id", "bench", 'the id "bench" is taken'),
        ("clients.backend.env", {"A=B": "c"}, "backend.env.*letters"),
        ("clients", [backend(image="x", env={"A": "{folder}"})], "a container has no"),
        ("faults", [{"at": 1, "do": "readmit", "target": "backend"}], "is a client"),
        ("expect.active", ["backend"], 'no machine "backend"'),
        ("rounds", None, "rounds: is missing"),
    ],
)
def test_a_mistake_gets_its_key_and_its_fix(key, value, message):
    with pytest.raises(InputError, match=message):
        load(greenhouse(h=3), overrides={key: value})
