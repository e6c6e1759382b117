"""What must change no status, and how seldom a sound log gets a verdict."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet import InputError, judge
from tests.support.sensor_logs import WORLDS, sound, varied

FAULTS = {
    "offset": lambda x, size: x + size,
    "gain": lambda x, size: x * 0.6,
    "stuck": lambda x, size: 0 * x + x.iloc[0],
    "noise": lambda x, size: x + np.random.default_rng(0).normal(0, size, len(x)),
    "silent": lambda x, size: x * np.nan,
}


@st.composite
def logs(draw):
    sensors = draw(st.sampled_from([3, 4, 5, 12]))
    log = varied(draw(st.sampled_from(WORLDS)), sensors, draw(st.integers(0, 999)))
    size = 6 * log["s0"].std()
    for sensor in range(draw(st.integers(0, 2))):
        start = len(log) * draw(st.integers(2, 8)) // 10
        steps = slice(start, start + len(log) * draw(st.integers(1, 10)) // 10)
        fault = FAULTS[draw(st.sampled_from(list(FAULTS)))]
        log.loc[steps, f"s{sensor}"] = fault(log.loc[steps, f"s{sensor}"], size)
    return log


def statuses(log):
    return {name: each.status for name, each in judge(log).machines.items()}


def lengths(log):
    machines = judge(log).machines.values()
    return [(m.status, [e.end and e.end - e.start for e in m.episodes]) for m in machines]


NAMES = [
    "table",
    "index",
    "status",
    "northpark",
    "lat",
    "id",
    "value",
    "power",
    "rain",
    "light_2",
    "7",
    "b",
    "a",
    "ü",
]


@settings(max_examples=40)
@given(logs(), st.permutations(NAMES), st.randoms())
def test_renaming_and_reordering_sensors(log, names, random):
    renamed = dict(zip(log.columns[1:], names, strict=False))
    order = random.sample(list(log.columns), len(log.columns))
    expected = {renamed[name]: status for name, status in statuses(log).items()}
    assert statuses(log[order].rename(columns=renamed)) == expected


@settings(max_examples=40)
@given(logs(), st.integers(-(10**9), 10**9))
def test_moving_the_origin_of_time(log, seconds):
    assert lengths(log.assign(time=log["time"] + pd.Timedelta(seconds=seconds))) == lengths(log)


@settings(max_examples=60)
@given(
    logs(), st.sampled_from([1e-9, 0.1, 1, 1.8, 1e6, -1]), st.sampled_from([0, -20, 273.15, 1e5])
)
def test_scaling_and_shifting_all_readings(log, scale, shift):
    changed = log.copy()
    changed.iloc[:, 1:] = (log.iloc[:, 1:] + shift) * scale
    assert statuses(changed) == statuses(log)


@settings(max_examples=60)
@given(
    logs(),
    st.lists(st.floats(0, 0.999), min_size=1, max_size=5),
    st.sampled_from([0, 85, -9_999, 3.4e38, [31_337, 65_535, 40_000]]),
)
def test_a_few_wild_rows_that_all_sensors_share(log, places, reading):
    wild = log.iloc[[int(place * len(log)) for place in places]].copy()
    wild.iloc[:, 1:] = wild.iloc[:, 1:] * 0 + np.resize(reading, log.shape[1] - 1)
    assert statuses(pd.concat([log.drop(wild.index), wild]).sort_index()) == statuses(log)


@pytest.mark.parametrize("sensors", [3, 5, 12, 50])
def test_at_most_2_percent_of_sound_logs_have_a_faulty_sensor(sensors):
    found = [judge(varied(world, sensors, seed)) for world in WORLDS for seed in range(40)]
    assert sum(bool(each.faulty) for each in found) <= 0.02 * len(found)


DAMAGE = st.tuples(
    st.lists(st.integers(1, 3), min_size=1, unique=True),
    st.floats(0, 1),
    st.floats(0, 1),
    st.sampled_from([1, 2, 9]),
    st.sampled_from([0, 85, np.nan, -np.finfo(float).max]),
)


@settings(max_examples=150)
@given(
    st.sampled_from([1, 2, 7, 9, 33, 200]),
    st.sampled_from([0, 1]),
    st.lists(DAMAGE, max_size=4),
    st.sampled_from([{}, {"tolerance": 0}, {"tolerance": "5%"}, {"wrap": 360}, {"step": "1D"}]),
)
def test_any_damage_gives_an_answer_or_a_refusal(steps, moves, damage, options):
    log = sound(3, steps, swing=5 * moves, noise=0.1 * moves, bias=0)
    for columns, start, stop, every, reading in damage:
        log.iloc[int(start * steps) : int(stop * steps) : every, columns] = reading
    with warnings.catch_warnings(action="error"):
        try:
            found = judge(log, **options)
        except InputError as error:
            assert log.count().min() == 0, error  # noqa: PT017
            return
        json.dumps(found.to_dict(), allow_nan=False)
        assert "nan" not in str(found)
        assert len(found.flags) == log.iloc[:, 1:].count().sum()
