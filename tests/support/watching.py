"""Feeds a log to `watch`'s parts as if it were growing, with no broker and no clock."""

import numpy as np
import pandas as pd

from banditfleet.sensors.judging.judgement import Options
from banditfleet.sensors.watching.alerts import Alerts
from banditfleet.sensors.watching.logbook import Logbook
from banditfleet.sensors.watching.verdicts import verdicts_on
from tests.support.sensor_logs import START


def as_rows(table):
    """A wide table's readings in the order of time."""
    rows = table.melt("time", var_name="sensor").dropna()
    return rows.sort_values("time", kind="stable")


def replay(rows, path, *, every="40min", restarts=()):
    """Each alert, as (time, sensor, status). It starts afresh from its file at `restarts`."""
    found, bounds = [], [rows.time.min(), *restarts, rows.time.max() + pd.Timedelta("1s")]
    for start, stop in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
        with Logbook(path) as logbook:
            alerts = Alerts(logbook.alerts)
            own = rows[(rows.time >= start) & (rows.time < stop)]
            for _, piece in own.groupby(own.time.dt.floor(every)):
                for time, name, value in piece[["time", "sensor", "value"]].itertuples(index=False):
                    logbook.add_readings(time_ms := time.value // 10**6, [(name, float(value))])
                new = alerts.after(verdicts_of(logbook))
                logbook.add_alerts(time_ms, (alert[:2] for alert in new))
                found += [(time, alert.sensor, alert.status) for alert in new]
    return found


def verdicts_of(logbook):
    return verdicts_on(logbook.latest(), logbook.path.name, Options(), all_chosen=False)


def zigbee(sensors=6, days=4, *, seed=0, burst=3, change=0.3):
    """Battery sensors as Zigbee2MQTT shows them.

    Each reports when it has moved by `change`, and at least hourly. A report comes as a burst of
    messages, one for each quantity, and all of them have the temperature.
    """
    random, minutes = np.random.default_rng(seed), np.arange(days * 1_440)
    weather = pd.Series(random.normal(size=len(minutes))).ewm(span=600).mean().to_numpy() * 15
    truth = 20 + 4 * np.sin(minutes * 2 * np.pi / 1_440) + weather * (minutes > 300)
    rows = []
    for sensor in range(sensors):
        own = (truth + random.normal(0, 0.15) + random.normal(0, 0.03, len(truth))).round(2)
        last, due, phase = np.inf, 0, random.uniform(0, 60)
        for minute, value in enumerate(own):
            if abs(value - last) >= change or minute >= due:
                last, due = value, minute + random.integers(50, 61)
                seconds = 60 * minute + phase + np.cumsum(random.uniform(0.005, 0.04, burst))
                rows += [(START + pd.Timedelta(seconds=s), f"s{sensor}", value) for s in seconds]
    return pd.DataFrame(rows, columns=["time", "sensor", "value"]).sort_values("time")
