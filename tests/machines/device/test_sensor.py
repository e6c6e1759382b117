import asyncio
import math
import threading
import time
from contextlib import closing
from decimal import Decimal
from itertools import cycle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet_core.protocol.messages import Hello, MessageError, Policy, Request
from banditfleet_machines.device.sensor import MAX_HUNG_READS, ReadError, SensorBandit, SensorReader


def play(read, pulls=1, reward_range=(0, 1), policy="ct-ucb", **timing):
    bandit = SensorBandit("porch", read, reward_range)
    policy = Policy(name=policy, exploration=1.0)
    bandit.join(Hello(run="r", arms=2, rounds=99, policy=policy, seed="0", **timing))
    rounds = list(range(1, pulls + 1))
    record = {"counts": [0, 0], "sums": [0.0, 0.0]}
    return bandit.play(Request(run="r", session=0, number=1, rounds=rounds, **record))


@pytest.mark.parametrize("reading", [True, 1, np.float32(1), np.True_, Decimal(1), np.array(1.0)])
def test_any_kind_of_number_is_a_reward(reading):
    (reward,) = play(lambda *_: reading).rewards
    assert (reward, type(reward)) == (1, float)


@pytest.mark.parametrize(
    ("reading", "words"),
    [
        (math.nan, "nan, which is not a finite number"),
        (None, "None, which is not a finite number"),
        ("0.5", "'0.5', which is not a finite number"),
        (np.ones(2), "which is not a finite number"),
        (10**400, "which is not a finite number"),
        (math.inf, "inf, which is not a finite number"),
        (-math.inf, "-inf, which is not a finite number"),
    ],
    ids=range(7),
)
def test_a_bad_reading_is_a_missed_pull_with_a_log_line(reading, words, caplog):
    assert play(lambda *_: reading).rewards == [None]
    (line,) = caplog.messages
    assert line.startswith("porch: Missed round 1: read(0) returned")
    assert words in line


def test_a_reading_outside_the_range_is_clamped_and_counted(caplog):
    readings = [-101, -60, -29.5, -90, -1.7e308]
    pulls = play(lambda *_: readings.pop(0), 5, (-90, -30))
    assert (pulls.rewards, pulls.clamped) == ([0, 0.5, 1, 0, 0], 3)
    assert caplog.messages[0] == (
        "porch: Clamped round 1: read(0) returned -101.0, outside reward_range=(-90, -30) "
        "(1 so far)."
    )


def test_a_broken_sensor_does_not_flood_the_log(caplog):
    readings = cycle([None, 7])
    assert play(lambda *_: next(readings), 2_000).clamped == 1_000
    assert len(caplog.messages) == 2 * 22
    assert all(line.endswith("(1000 so far).") for line in caplog.messages[-2:])


@given(st.lists(st.floats(-1e300, 1e300), min_size=3, max_size=3, unique=True).map(sorted))
def test_the_range_maps_onto_0_to_1(numbers):
    lo, _, hi = numbers
    low, middle, high = play(lambda *_: numbers.pop(0), 3, (lo, hi)).rewards
    assert 0 == low <= middle <= high == 1


def test_a_missed_pull_leaves_the_statistics_alone():
    readings = [None, -60, -90, -30]
    pulls = play(lambda *_: readings.pop(0), 4, (-90, -30))
    assert pulls[:5] == ([0, 0, 1, 0], [None, 0.5, 0, 1], None, None, None)
    assert pulls.error == "read(0) returned None, which is not a finite number"


def test_a_custom_policy_is_refused_with_the_fix():
    with pytest.raises(MessageError, match=r'Set policy\.name to "ct-ucb"'):
        play(None, policy="custom")


def test_a_sensor_that_is_too_slow_still_replies_before_its_deadline(monkeypatch, caplog):
    now = [0.0]

    def read(arm, timeout_s):
        now[0] += min(timeout_s, 4)
        if timeout_s < 4:
            raise ReadError("took too long")
        return 1

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    assert play(read, 10, deadline_s=10, read_s=1).rewards == [1] * 4 + [None] * 6
    assert now[0] < 10 + 10 * 1
    assert "raise read_s" in caplog.messages[-1]


async def outcome(reader, arm=0, timeout_s=60):
    try:
        return await asyncio.to_thread(reader, arm, timeout_s)
    except ReadError as error:
        return str(error)


async def test_a_plain_read_keeps_to_one_thread_and_an_async_one_to_the_loop():
    async def current_loop(arm):
        return asyncio.get_running_loop()

    with closing(SensorReader(lambda arm: threading.current_thread())) as reader:
        assert await outcome(reader) is await outcome(reader) is not threading.current_thread()
    with closing(SensorReader(lambda arm: current_loop(arm))) as reader:
        assert await outcome(reader) is asyncio.get_running_loop()


async def test_a_read_that_raises_is_named():
    async def failing(arm):
        raise TimeoutError("no ACK on the bus")

    with closing(SensorReader(lambda arm: 1 / arm)) as reader:
        assert await outcome(reader) == "raised ZeroDivisionError('division by zero')"
    with closing(SensorReader(failing)) as reader:
        assert await outcome(reader) == "raised TimeoutError('no ACK on the bus')"


async def test_hung_reads_are_left_behind_up_to_a_limit():
    release = threading.Event()
    with closing(SensorReader(lambda arm: release.wait() if arm else "quick")) as reader:
        for _ in range(MAX_HUNG_READS):
            assert await outcome(reader) == "quick"
            assert "did not return within 0.01 s" in await outcome(reader, 1, 0.01)
        assert "8 earlier calls still hang" in await outcome(reader)
        release.set()
        async with asyncio.timeout(60):
            while (result := await outcome(reader)) != "quick":
                assert "still hang" in result


async def test_a_hung_async_read_is_cancelled():
    cancelled = asyncio.Event()

    async def read(arm):
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    with closing(SensorReader(read)) as reader:
        assert "did not return" in await outcome(reader, 0, 0.5)
        await asyncio.wait_for(cancelled.wait(), 60)
