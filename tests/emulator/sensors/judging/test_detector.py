"""The detector against itself at one check at a time, and against the agent's comparisons."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from banditfleet.sensors.judging import detector
from banditfleet.sensors.judging.survey import middle_of, survey
from banditfleet_agent.comparison import pairs, scores
from tests.support.sensor_logs import sound

FAULTS = st.tuples(
    st.integers(0, 5), st.integers(0, 600), st.integers(1, 300), st.sampled_from([-9, 0, 2, 4])
)


def detected(values):
    return detector.Detector(values, survey(values, ~np.isnan(values), None))


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(FAULTS, max_size=6), st.sampled_from([0, 0.2]))
@example([(0, 368, 72, -9), (1, 315, 64, -9)], 0.2)
def test_it_finds_what_it_would_one_check_at_a_time(faults, gaps):
    values = sound(steps=701).iloc[:, 1:].to_numpy().copy()
    for sensor, start, length, offset in faults:
        part = values[start : start + length, sensor]
        part[:] = part + offset if offset else part[0]
    values[np.random.default_rng(0).random(values.shape) < gaps] = np.nan
    at_once, cells = detected(values), detector.BLOCK_CELLS
    try:
        detector.BLOCK_CELLS = 1
        one_by_one = detected(values)
    finally:
        detector.BLOCK_CELLS = cells
    assert at_once.episodes == one_by_one.episodes
    assert np.array_equal(at_once.median, one_by_one.median, equal_nan=True)
    assert np.array_equal(at_once.compared, one_by_one.compared)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 1), min_size=2, max_size=9))
def test_the_margin_is_the_agents(readings):
    spread = middle_of(np.array([[np.nan, *readings]])).spread[0]
    assert pairs.margin_of(spread, 0.1) == pairs.margin(np.array(readings), len(readings), 0.1)


def test_the_verdict_comes_at_the_check_where_the_agents_precise_stake_reaches_the_threshold():
    bets = scores.new_bets(6 * 5 / 0.01, 0.0)
    score, steps = scores.new_scores((1,), bets)[0], 0
    while score["w"][scores.PRECISE] < bets.threshold:
        gain = scores.precise_factor(steps >= 400) ** 8
        scores.pay(bets, score, scores.no_gains(bets), gain, scores.next_deposit(bets, score))
        steps += 8
    values = sound().iloc[:, 1:].to_numpy().copy()
    values[400:, 0] += 9
    assert not detected(values[: steps - 8]).faulty.any()
    assert detected(values[:steps]).faulty.tolist() == [True] + [False] * 5
