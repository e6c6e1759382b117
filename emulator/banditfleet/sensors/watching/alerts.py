"""Decides which changes of status are worth an alert. No I/O.

A log that has just begun spans little of its quantity's range, so small differences look large in
it. And a status near a limit can come and go. The rules here keep both from raising alerts.
"""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from banditfleet.sensors.judging import wording
from banditfleet.sensors.judging.assessment import Assessment, Sensor
from banditfleet.sensors.judging.scale import BRIEF, LASTING
from banditfleet.sensors.judging.units import roughly
from banditfleet.sensors.reading.quantities import MIN_SENSORS
from banditfleet.sensors.watching.logbook import ALL, MAX_READINGS
from banditfleet.sensors.watching.verdicts import Verdicts

STEPS_TO_CLEAR = 16
ENOUGH_READINGS = 2 * LASTING  # by then, a sensor that reads beside the others has a status

_SOUND = {  # the statuses that end an alert of a fault
    "ok": "agrees with the others again",
    "recovered": "agrees with the others again",
    "suspect": "is no longer faulty, but still suspect",
}
_DAY = timedelta(days=1)
_LEAST_LULL_S, _FIRST_LULL_S = 60.0, 3_600.0


class Alert(NamedTuple):
    sensor: str  # or ALL
    status: str
    text: str  # a whole sentence


class Alerts:
    """`standing` has each alert's status, by sensor. The caller keeps it up to date."""

    def __init__(self, standing: Mapping[str, str]) -> None:
        self._standing = standing
        self._clear_since: dict[str, datetime] = {}  # since when an alert's cause has been gone
        self._gone_since: dict[str, datetime] = {}  # since when a sensor is not in the latest part

    def after(self, verdicts: Verdicts) -> list[Alert]:
        """The alerts that new readings raise or end."""
        found = [*self._about_all(verdicts)]
        if assessment := verdicts.assessment:
            is_young = assessment.steps * assessment.step < _DAY
            is_young &= sum(verdicts.readings.values()) < MAX_READINGS
            silent = assessment.silent
            for name, sensor in wording.worst_first(assessment):
                status = sensor.status
                is_new_fault = status == "faulty" != self._standing.get(name)
                if is_new_fault and is_young and _began_early(sensor, assessment):
                    status = "silent" if name in silent else "undecided"
                found += self._about(name, sensor, status, assessment)
            found += self._about_the_gone(verdicts, assessment)
        return found

    def after_lull(self, seconds: float, verdicts: Verdicts, *, connected: bool) -> list[Alert]:
        """With no reading at all, no sensor is silent. But nor is anything being checked."""
        if seconds < _LEAST_LULL_S or self._standing.get(ALL) == "no-data":
            return []
        if seconds < _longest_lull_s(verdicts, connected=connected):
            return []
        why = "" if connected else ", and there is no connection to the broker"
        return [Alert(ALL, "no-data", f"No sensor has read for {roughly(seconds)}{why}.")]

    def _about_all(self, verdicts: Verdicts) -> Iterator[Alert]:
        standing, assessment = self._standing.get(ALL), verdicts.assessment
        if why := _why_nobody_is_judged(verdicts):
            self._clear_since.pop(ALL, None)
            if standing != "undecided":
                yield Alert(ALL, "undecided", why)
        elif standing == "no-data":
            yield Alert(ALL, "watching", "Readings are coming again.")
        elif standing and assessment and self._has_stayed_clear(ALL, assessment):
            yield Alert(ALL, "watching", "The sensors can be judged again.")

    def _about(
        self, name: str, sensor: Sensor, status: str, assessment: Assessment
    ) -> Iterator[Alert]:
        standing = self._standing.get(name)
        if status not in _SOUND:
            self._clear_since.pop(name, None)
        if status == standing:
            return
        if status == "faulty":
            yield Alert(name, status, f"{name} {wording.why_faulty(sensor)}.")
        elif status == "silent" and _has_shown_its_pace(sensor, assessment):
            yield Alert(name, status, f"{name} {sensor.remark}.")
        elif standing == "silent" and _is_back(sensor, assessment):
            yield Alert(name, status if status in _SOUND else "back", f"{name} is reading again.")
        elif standing == "faulty" and status in _SOUND and self._has_stayed_clear(name, assessment):
            yield Alert(name, status, f"{name} {_SOUND[status]}.")

    def _about_the_gone(self, verdicts: Verdicts, assessment: Assessment) -> Iterator[Alert]:
        """A slow sensor among fast ones can leave the latest part before it counts as silent."""
        for name in self._gone_since.keys() - verdicts.gone:
            del self._gone_since[name]
            if self._standing.get(name) == "silent" and name not in assessment.sensors:
                yield Alert(name, "back", f"{name} is reading again.")
        for name in verdicts.gone:
            since = self._gone_since.setdefault(name, assessment.end)
            if name not in self._standing and assessment.end - since >= _DAY:
                yield Alert(name, "silent", f"{name} has had no reading for over a day.")

    def _has_stayed_clear(self, name: str, assessment: Assessment) -> bool:
        """Call it whenever the cause of an alert is not seen."""
        since = self._clear_since.setdefault(name, assessment.end)
        return assessment.steps_since(since) >= STEPS_TO_CLEAR


def has_settled(assessment: Assessment) -> bool:
    """Whether the log is long enough that being undecided has another cause."""
    readings = sorted(sensor.readings for sensor in assessment.sensors.values())
    return min(assessment.steps, readings[len(readings) // 2]) >= ENOUGH_READINGS


def _began_early(sensor: Sensor, assessment: Assessment) -> bool:
    """Whether its fault dates from the log's first steps, so that no change was seen."""
    starts = [each.start for each in sensor.episodes if each.grade == "faulty"]
    return bool(starts) and assessment.steps - assessment.steps_since(starts[-1]) <= LASTING


def _has_shown_its_pace(sensor: Sensor, assessment: Assessment) -> bool:
    """A few readings do not tell how long a sensor usually waits."""
    return sensor.readings >= LASTING or assessment.end - sensor.last_reading >= _DAY


def _is_back(sensor: Sensor, assessment: Assessment) -> bool:
    """It takes two readings. Zigbee2MQTT repeats a dead sensor's last one whenever it starts."""
    has_two = not sensor.gaps or sensor.gaps[-1].end < sensor.last_reading
    return has_two and assessment.steps_since(sensor.last_reading) <= LASTING


def _why_nobody_is_judged(verdicts: Verdicts) -> str:
    """Or "", also while the log is too short to tell."""
    if not (assessment := verdicts.assessment):
        counts = sorted(verdicts.readings.values()) or [0]
        if len(counts) < MIN_SENSORS:
            return verdicts.obstacle if counts[-1] >= BRIEF else ""
        # With few readings, some sensors may seem to measure something else.
        return verdicts.obstacle if counts[0] >= LASTING or counts[-1] >= 16 * LASTING else ""
    present = [
        (name, sensor)
        for name, sensor in assessment.sensors.items()
        if sensor.status not in ("faulty", "silent")
    ]
    if not has_settled(assessment) or any(each.status != "undecided" for _, each in present):
        return ""
    example = [f" {name} {sensor.remark}." for name, sensor in present[:1]]
    return f"No sensor can be judged.{''.join(example)}"


def _longest_lull_s(verdicts: Verdicts, *, connected: bool) -> float:
    """How long all sensors may be quiet. A gap that keeps recurring is usual, as a night is."""
    if not verdicts.assessment:
        return _FIRST_LULL_S
    step_s = verdicts.assessment.step.total_seconds()
    usual = verdicts.recurring_gap if connected else 0
    return max(min(max(LASTING, 2 * usual) * step_s, _DAY.total_seconds()), 3 * step_s)
