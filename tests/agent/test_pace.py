"""Slow and flapping machines, on a clock that jumps."""

import pytest

from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.verify.invariants import check_run
from banditfleet_core.protocol.messages import Presence, Reply, Request
from banditfleet_machines.emulated import EmulatedBandit
from banditfleet_machines.machine import Machine
from tests.support.chaos import RUN, Weather, World, decode_request
from tests.support.commands import small

DEVICE = 4


class WithDevice(World):
    """Four emulated machines and a device. `delay_s(request)` is None for one that it ignores."""

    def __init__(self, path, delay_s, max_batch=None, **changes):
        machines = [{"id": "good", "count": 4}, {"id": "device", "device": True}]
        super().__init__(load(small(h=3, machines=machines, **changes)), Weather(), 0, path)
        twin = load(small(h=3, machines=[machines[0], {"id": "device"}], **changes))
        self.device = Machine(EmulatedBandit(twin.machines["device"].bandit), 0, max_batch)
        self.delay_s, self.sizes = delay_s, set()

    def _boot(self, machine):
        if machine != DEVICE:
            super()._boot(machine)

    def at_machine(self, machine, payload):
        if machine != DEVICE:
            return super().at_machine(machine, payload)
        message, delay_s = decode_request(payload), 0
        if isinstance(message, Request):
            self.sizes.add(len(message.rounds))
            delay_s = self.delay_s(message)
        if delay_s is not None and (response := self.device.receive(message)):
            self.later(delay_s, self.at_agent, machine, response.encode())
        return None


def story(history):
    assert check_run(history)
    assert {event.machine for event in history.events} <= {"device"}
    return [event.kind for event in history.events]


@pytest.mark.parametrize("most", [1, 5])
def test_a_limit_on_batches_holds_and_changes_no_result(most, tmp_path):
    limited = WithDevice(tmp_path / "a", lambda _: 0, most, rounds=256)
    assert (
        limited.play().summary == WithDevice(tmp_path / "b", lambda _: 0, rounds=256).play().summary
    )
    assert max(limited.sizes) == most


def test_the_limit_of_a_device_that_has_died_counts_no_more(tmp_path):
    world = WithDevice(tmp_path / "run.db", lambda _: setattr(world, "dead", True), 1, rounds=640)
    arrive = world.at_agent
    world.at_agent = lambda m, sent: (m == DEVICE and hasattr(world, "dead")) or arrive(m, sent)
    history = world.play()
    assert story(history) == ["unreachable"]
    assert len(list(history.batches())) == 11


def test_a_device_that_answers_just_in_time_is_named_and_set_aside(tmp_path):
    world = WithDevice(tmp_path / "run.db", lambda _: 10.5, 1)
    history = world.play()
    assert story(history) == ["slow", "dawdling", "unreachable"]
    assert "accepts only 1 in a request" in history.events[0].text
    assert world.now < 60


def test_a_slow_sensor_is_named_and_stays(tmp_path):
    world = WithDevice(tmp_path / "run.db", lambda request: 1.1 * len(request.rounds), rounds=640)
    history = world.play()
    assert (story(history), history.summary.missed) == (["slow"], 0)


def test_a_device_that_ignores_every_tenth_request_sits_out_ever_longer(tmp_path):
    numbers = {}

    def delay_s(request):
        return None if numbers.setdefault(request.number, len(numbers)) % 10 == 9 else 0

    one_request_a_check = {"trials": False}
    world = WithDevice(tmp_path / "run.db", delay_s, rounds=12_800, exclusion=one_request_a_check)
    history = world.play()
    assert story(history).count("unreachable") == 7
    rounds = [event.round for event in history.events]
    pauses = [back - away for away, back in zip(rounds[::2], rounds[1::2], strict=False)]
    assert all(pause >= 64 * 2**strike for strike, pause in enumerate(pauses))


class OneCore(World):
    """Machines compute one after another, at 0.2 ms for a pull among 1,000 arms."""

    free_at = 0.0

    def send(self, arrive, machine, message):
        if not isinstance(message, Reply):
            return super().send(arrive, machine, message)
        if self.sent.get(machine) != message.number:
            self.sent[machine] = message.number
            self.free_at = max(self.free_at, self.now) + 0.2e-3 * len(message.rewards)
        return self.later(self.free_at - self.now, arrive, machine, message.encode())


def test_a_healthy_emulated_machine_is_not_late_with_a_large_batch(tmp_path):
    large = {"h": 4, "arms": [0.5] * 1_000, "rounds": 512, "exclusion": {"check_every": 512}}
    plan = load(small(**large, deadline_s=0.1, machines=[{"id": "good", "count": 4}]))
    world = OneCore(plan, Weather(), 0, tmp_path / "run.db")
    world.sent = {}
    assert world.play().summary.missed == 0


def test_a_run_with_no_pull_is_not_completed(tmp_path):
    dead = {"id": "dead", "noise": {"kind": "dead-arm", "arm": 0}}
    plan = load(small(h=1, rounds=8, machines=[dead]))
    history = World(plan, Weather(), 0, tmp_path / "run.db").play()
    assert (history.summary.outcome, history.summary.succeeded) == ("no-pulls", False)
    assert check_run(history)


def test_a_device_that_is_still_awaited_at_a_stop_is_not_active(tmp_path):
    world = WithDevice(tmp_path / "run.db", lambda _: 0)
    world._start_agent()

    def statuses():
        return [machine.status for machine in world.task.summary("interrupted").machines.values()]

    assert statuses() == ["active"] * 4 + ["unreachable"]
    world.at_agent(DEVICE, Presence(run=RUN, session=1).encode())
    assert statuses() == ["active"] * 5
