"""Real devices that sleep, and one whose read outlasts a round."""

from contextlib import ExitStack

import pytest

import banditfleet
from banditfleet.runtime.launch import Launch
from banditfleet.scenario.loading import load
from tests.support.brokers import Broker
from tests.support.devices import SENSOR, board, pi, scenario

COUNTING = """
def read(arm):
    print("reading")
    return [0.9, 0.5, 0.1][arm]
"""
# As `machine.deepsleep` does, it starts the program again with nothing remembered.
DEEP = """
import time, banditfleet_device
class Reset(BaseException):
    pass
def deepsleep(ms):
    print("sleeping", ms)
    time.sleep_ms(ms)
    raise Reset
def boot(read, serve=banditfleet_device.serve, **options):
    while True:
        try:
            serve(read, sleep=deepsleep, **options)
        except Reset:
            pass
banditfleet_device.serve = boot
"""
SLOW = SENSOR + "import time\nread = lambda arm, read=read: time.sleep(0.12) or read(arm)"


@pytest.mark.mosquitto
@pytest.mark.parametrize("kind", ["pi", pytest.param("board", marks=pytest.mark.device)])
async def test_a_sleeper_reads_at_each_wake_and_a_slow_sensor_counts(kind, tmp_path):
    plan = load(scenario(["sleeper", "slow"], emulated=4, h=2, rounds=10**5, round_s=0.05))
    (tmp_path / "slow").mkdir()
    with ExitStack() as stack:
        broker = stack.enter_context(Broker("mosquitto", plan.machine_ids))
        stack.enter_context(pi(broker, "slow", tmp_path / "slow", SLOW))
        async with Launch(plan, broker=broker.url, out=tmp_path / "run") as launch:
            if kind == "pi":
                sensor = COUNTING.replace('"reading"', '"reading", flush=True')
                sleeper = pi(broker, "sleeper", tmp_path, sensor, sleep_s=0.2)
            else:
                sleeper = board(broker, "sleeper", tmp_path, COUNTING + DEEP, sleep_s=0.2)
            stack.enter_context(sleeper)
            rounds = 0
            while sleeper.output.count("reading") < 8 or rounds < 60:
                await launch.advance(rounds := rounds + 20)
                assert rounds < 2_000, sleeper.output
    wakes, readings = sleeper.output.count("Connected to"), sleeper.output.count("reading")
    assert readings >= wakes - 2  # the run may not have begun at the first, nor last to the last
    assert banditfleet.verify(tmp_path / "run")
    result = banditfleet.load(tmp_path / "run")
    assert readings - 2 <= result.summary.machines["sleeper"].pulls <= readings
    assert result.summary.machines["slow"].pulls > 0
    assert {event.kind for event in result.events} <= {"slow", "second-chance"}
    assert (result.columns["reward"] >= 0).sum() == result.summary.pulls
    assert kind == "pi" or "sleeping 200" in sleeper.output


@pytest.mark.parametrize("sleep_s", [0, -1, "60", float("nan"), 10**6])
def test_serve_refuses_a_sleep_that_it_cannot_announce(sleep_s):
    with pytest.raises(banditfleet.InputError, match=r"sleep_s: .* Leave it out"):
        banditfleet.serve(float, id="porch", broker="mqtt://127.0.0.1:1", sleep_s=sleep_s)
