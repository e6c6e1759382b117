"""Made-up logs of sensors that measure one thing, to break in tests and benchmarks."""

import numpy as np
import pandas as pd

START, STEP = pd.Timestamp("2026-03-02"), pd.Timedelta("10min")


def sound(sensors=6, steps=2_000, *, seed=0, level=20.0, swing=5.0, noise=0.1, bias=0.15, digits=2):
    """A daily cycle and slow weather. Each sensor has its own small bias, and noise."""
    random, day = np.random.default_rng(seed), np.arange(steps) * 2 * np.pi / 144
    truth = level + swing * (np.sin(day) + 0.4 * np.sin(day / 5.3))
    readings = random.normal(random.uniform(-bias, bias, sensors), noise, (steps, sensors))
    readings += truth[:, None]
    table = pd.DataFrame(readings.round(digits), columns=[f"s{n}" for n in range(sensors)])
    table.insert(0, "time", pd.date_range(START, periods=steps, freq=STEP))
    return table


def step_of(moment):
    return round((moment - START) / STEP)


def on_change(table):
    """The same log, long, with a row only where a sensor's reading changed."""
    rows = table.melt("time", var_name="sensor").dropna()
    return rows[rows.groupby("sensor")["value"].diff() != 0]
