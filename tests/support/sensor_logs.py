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


def troubles(found):
    return {name: each.status for name, each in found.machines.items() if each.status != "ok"}


def spans(found, name):
    episodes = found.machines[name].episodes
    return [(step_of(each.start), each.end and step_of(each.end)) for each in episodes]


def solar(sensors=6, days=14, *, seed=0):
    """Inverters, with 144 steps a day. They read 0 at night, and the log ends at midnight."""
    random = np.random.default_rng(seed)
    sun = -np.cos(np.arange(144 * days) * 2 * np.pi / 144)
    light = 1_000 * sun.clip(0) * np.repeat(random.uniform(0.6, 1, days), 144)
    gains = random.normal(1, 0.004, sensors) + random.normal(0, 0.01, (len(sun), sensors))
    table = sound(sensors, len(sun))
    table.iloc[:, 1:] = (light[:, None] * gains).round()
    return table


def on_change(table):
    """The same log, long, with a row only where a sensor's reading changed."""
    rows = table.melt("time", var_name="sensor").dropna()
    return rows[rows.groupby("sensor")["value"].diff() != 0]


WORLDS = "offsets", "gains", "nights", "clipping", "still"


def varied(world, sensors, seed):
    """A sound log whose length, weather, noise and last digit are drawn from the seed.

    The sensors differ as real ones of one make do, by normal offsets and gains.
    """
    random = np.random.default_rng([WORLDS.index(world), sensors, seed])
    steps, day = int(random.integers(300, 3_000)), random.choice([48, 96, 144, 288])
    sun = np.sin(2 * np.pi * (np.arange(steps) / day + random.random()))
    gusts = pd.Series(random.normal(size=day + steps))
    weather = gusts.ewm(span=day).mean().to_numpy()[day:] * day**0.5
    offsets, gains = random.normal(0, 1, (2, sensors)) * random.uniform(0.2, 1)
    noise = random.normal(0, 1, (steps, sensors)) * random.uniform(0.2, 1)
    digit = random.choice([0.01, 0.1, 0.5])
    if world == "offsets":
        readings = (20 + 5 * sun + weather)[:, None] + 0.4 * offsets + 0.3 * noise
    elif world == "gains":
        dust = 12 * np.exp(0.3 * sun + 0.6 * weather)
        readings = dust[:, None] * (1 + 0.06 * gains + 0.05 * noise)
    elif world == "nights":
        light = 800 * sun.clip(0) * (0.7 + 0.2 * weather).clip(0.15, 1)
        readings = light[:, None] * (1 + 0.03 * gains + 0.03 * noise)
    elif world == "clipping":
        readings = ((88 + 15 * sun + 4 * weather)[:, None] + 1.5 * offsets + noise).clip(max=100)
    else:
        readings = 4 + 0.2 * offsets + 0.1 * noise
    table = pd.DataFrame((readings / digit).round() * digit).add_prefix("s").round(2)
    table.insert(0, "time", pd.date_range(START, periods=steps, freq=STEP))
    return table
