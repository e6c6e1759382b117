"""What the agent says while it waits for machines, on a clock that jumps."""

import pytest

from banditfleet.hosting.fleet_task import FleetTask
from banditfleet.record.folder import claim
from banditfleet.scenario import load
from banditfleet_agent.conductor import Order
from banditfleet_core.errors import RunError
from banditfleet_core.messages import Presence
from tests.support.commands import small


def wait_a_hundred_seconds(conductor):
    for second in range(100):
        conductor.dispatcher.tick(second)
        conductor.step(second)


@pytest.mark.parametrize(
    ("showed_up", "advice"), [(False, "access list"), (True, "class of your own hangs")]
)
def test_a_silent_fleet_gets_one_reminder_and_then_an_error(showed_up, advice, tmp_path, caplog):
    with claim(tmp_path, load(small())) as record:
        conductor = FleetTask(record.plan, record.database).conductor
        conductor.obey(Order(started=set(record.plan.machine_ids)))
        presence = Presence(run=conductor.dispatcher.run, session=1)
        for machine in range(4 if showed_up else 0):
            conductor.dispatcher.receive(machine, presence, 0)
        with pytest.raises(RunError, match=f"No word from good-1, .* in 60 s.*{advice}"):
            wait_a_hundred_seconds(conductor)
    [reminder] = caplog.messages
    assert reminder.startswith("Still waiting for good-1, good-2, good-3, evil.")
    assert advice in reminder
