"""A wire's losses: their share, their bursts, and that the seed alone decides them."""

from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet_core.mqtt.impairment import Impairment, Wire


def message(number, run="a"):
    return f'{{"type": "request", "run": "{run}", "number": {number}}}'.encode()


@pytest.mark.parametrize(("burst", "mean_run"), [(None, 1 / 0.7), (1, 1), (5, 5)])
def test_the_share_lost_and_the_bursts_are_as_set(burst, mean_run):
    wire, lost = Wire(Impairment(loss=0.3, burst=burst), 1), []
    for number in range(10_000):  # each is repeated until it arrives, as the agent does
        while not wire.delays_s("to-machine", message(number)):
            lost.append(True)
        lost.append(False)
    runs = [len(list(run)) for is_lost, run in groupby(lost) if is_lost]
    assert sum(lost) / len(lost) == pytest.approx(0.3, abs=0.025)
    assert sum(runs) / len(runs) == pytest.approx(mean_run, rel=0.1)


@given(st.permutations([*range(5)] * 6), st.integers(0, 2**63 - 1))
def test_a_copys_fate_depends_on_the_seed_and_not_on_the_order(numbers, seed):
    def fates(numbers, run, seed):
        wire = Wire(Impairment(loss=0.3, burst=2, duplicate=0.5, delay_ms=(1, 9)), seed)
        drawn = [(number, wire.delays_s("to-agent", message(number, run))) for number in numbers]
        return sorted(drawn, key=lambda pair: pair[0])

    assert fates(numbers, "a", seed) == fates(sorted(numbers), "b", seed)
    assert fates(numbers, "a", seed) != fates(numbers, "a", seed ^ 1)


@pytest.mark.parametrize("burst", [None, 4])
def test_the_chance_of_silence_is_that_of_the_wire(burst):
    link = Impairment(loss=0.5, burst=burst)
    wire = Wire(link, 2)

    def is_answered(payload):
        return wire.delays_s("to-machine", payload) and wire.delays_s("to-agent", payload)

    silent = sum(not any(is_answered(message(n)) for _ in range(4)) for n in range(4_000))
    assert silent / 4_000 == pytest.approx(link.chance_of_silence(4), abs=0.025)


@pytest.mark.parametrize("keys", [{"burst": 3}, {"loss": 0.8, "burst": 3}])
def test_bursts_that_cannot_be_are_refused(keys):
    with pytest.raises(ValueError, match="loss"):
        Impairment(**keys)
