import pytest

from banditfleet_core.protocol.messages import (
    End,
    Hello,
    Injection,
    MessageError,
    Policy,
    Presence,
    Request,
)
from banditfleet_machines.device.sensor import SensorBandit
from banditfleet_machines.machine import Bandit, Machine, ReplyBody


class Counter(Bandit):
    """A bandit that counts its pulls."""

    pulls = 0

    def join(self, hello):
        if hello.arms != 2:
            raise MessageError("it has two arms")
        self._arms, self._rounds = hello.arms, hello.rounds

    def play(self, request):
        self.pulls += len(request.rounds)
        return ReplyBody([0] * len(request.rounds), [1.0] * len(request.rounds))


def hello(run="a", arms=2):
    return Hello(
        run=run, arms=arms, rounds=100, policy=Policy(name="ct-ucb", exploration=1.0), seed="1"
    )


def request(number, **changes):
    fields = {"run": "a", "session": 11, "rounds": [number], "counts": [0, 0], "sums": [0.0, 0.0]}
    return Request(number=number, **fields | changes)


@pytest.fixture
def bandit():
    return Counter()


@pytest.fixture
def machine(bandit):
    machine = Machine(bandit, session=10)
    assert machine.receive(hello()) == Presence(run="a", session=11)
    return machine


def test_a_repeated_request_gets_the_cached_reply(machine, bandit):
    assert machine.receive(request(5)) == machine.receive(request(5))
    assert bandit.pulls == 1


def test_a_repeated_hello_keeps_the_cache(machine, bandit):
    machine.receive(request(5))
    assert machine.receive(hello()).session == 11
    machine.receive(request(5))
    assert bandit.pulls == 1


def test_an_overtaken_request_is_ignored(machine, bandit):
    machine.receive(request(5))
    assert machine.receive(request(4)) is None
    assert bandit.pulls == 1


@pytest.mark.parametrize("other", [{"run": "b"}, {"session": 10}])
def test_a_request_for_another_run_or_session_gets_a_presence(machine, bandit, other):
    assert machine.receive(request(5, **other)) == Presence(run="a", session=11)
    assert bandit.pulls == 0


def test_a_new_run_counts_from_the_start(machine, bandit):
    machine.receive(request(50))
    machine.receive(hello("b"))
    assert machine.receive(request(1, run="b", session=12)).number == 1
    assert bandit.pulls == 2


def test_a_run_that_does_not_fit_is_refused_with_the_reason(machine):
    presence = machine.receive(hello("b", arms=3))
    assert (presence.run, presence.error) == ("a", "it has two arms")


def test_a_number_beyond_the_run_does_not_block_later_requests(machine):
    with pytest.raises(MessageError, match="rounds"):
        machine.receive(request(101))
    assert machine.receive(request(1)).number == 1


def test_only_its_own_run_can_end(machine):
    assert machine.receive(End(run="b")) is None
    assert not machine.ended
    assert not machine.receive(End(run="a")).online
    assert machine.ended


def test_a_real_device_refuses_noise():
    machine = Machine(SensorBandit("x", lambda *_: 1.0, (0, 1)), session=10)
    machine.receive(hello())
    confirmation = machine.inject(Injection(token="t", run="a", noise={"kind": "honest"}))
    assert "real device" in confirmation.error
