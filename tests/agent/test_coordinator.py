"""What the agent says while it waits for machines, on a clock that jumps."""

import pytest

from banditfleet.record.folder import claim
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.hosting import FleetRun
from banditfleet_agent.coordinator import RunUntil
from banditfleet_core.errors import RunError
from banditfleet_core.protocol.messages import Presence
from tests.support.commands import small
from tests.support.records import recorded


def wait_a_hundred_seconds(coordinator):
    for second in range(100):
        coordinator.dispatcher.tick(second)
        coordinator.step(second)


@pytest.mark.parametrize(
    ("showed_up", "advice"), [(False, "access list"), (True, "class of your own hangs")]
)
def test_a_silent_fleet_gets_one_reminder_and_then_an_error(showed_up, advice, tmp_path, caplog):
    with claim(tmp_path, load(small())) as record:
        coordinator = FleetRun(record.plan, record.database).coordinator
        coordinator.run_until(RunUntil(started=set(record.plan.machine_ids)))
        presence = Presence(run=coordinator.dispatcher.run, session=1)
        for machine in range(4 if showed_up else 0):
            coordinator.dispatcher.receive(machine, presence, 0)
        with pytest.raises(RunError, match=f"No word from good-1, .* in 60 s.*{advice}"):
            wait_a_hundred_seconds(coordinator)
    [reminder] = caplog.messages
    assert reminder.startswith("Still waiting for good-1, good-2, good-3, evil.")
    assert advice in reminder


def test_an_order_to_stop_at_an_exclusion_holds_after_a_readmission(tmp_path):
    recorded(tmp_path, small(), until=1_500)
    with claim(tmp_path, load(small())) as record:
        coordinator = FleetRun(record.plan, record.database).coordinator
        coordinator.run_until(RunUntil(until_excluded="evil"))
        coordinator.step(0)
        assert coordinator.holding
        coordinator.readmitting.add(coordinator.agent.numbers["evil"])
        assert coordinator.holding


def first_batch(folder, deadline_s=4, **own):
    """Its last round, in a fleet so large that computing bounds it."""
    machines = [{"id": "good", "count": 999}, {"id": "other", **own}]
    plan = load(small(h=1_000, rounds=64, deadline_s=deadline_s, machines=machines))
    with claim(folder, plan) as record:
        coordinator = FleetRun(record.plan, record.database).coordinator
        coordinator.run_until(RunUntil())
        coordinator.step(0)
        return record.database.unfinished().last


def test_batches_are_shorter_if_one_machine_may_be_slow_to_compute(tmp_path):
    attack = {"kind": "corrupted", "attack": "attacks:Own"}
    assert first_batch(tmp_path / "plain") == 64
    assert first_batch(tmp_path / "attack", noise=attack) == 48
    assert first_batch(tmp_path / "policy", policy={"name": "kl-ucb"}) == 16


def test_a_request_that_is_quick_to_answer_is_not_split(tmp_path):
    assert first_batch(tmp_path / "plain", deadline_s=0.1) == 64
    assert first_batch(tmp_path / "policy", deadline_s=0.1, policy={"name": "kl-ucb"}) == 8


@pytest.mark.parametrize(("early", "waits_s"), [(999, 60), (1_000, 120)])
def test_a_large_fleet_is_waited_for_while_it_still_arrives(early, waits_s, tmp_path):
    with claim(tmp_path, load(small(machines=[{"id": "node", "count": 1_001}]))) as record:
        coordinator = FleetRun(record.plan, record.database).coordinator
        coordinator.run_until(RunUntil(started=set(record.plan.machine_ids)))
        now = coordinator.step(0)
        for machine in range(early):
            presence = Presence(run=coordinator.dispatcher.run, session=1)
            coordinator.dispatcher.receive(machine, presence, 1)
        while (wake_at := coordinator.step(now)) and not record.database.unfinished():
            now = wake_at
        assert now == waits_s
        assert record.database.unfinished().absent == tuple(range(early, 1_001))
