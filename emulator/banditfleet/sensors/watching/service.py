"""Puts `watch` on MQTT: it logs each reading at once, and judges the log beside that."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from banditfleet.display.text import counted
from banditfleet.sensors.judging.judgement import Options
from banditfleet.sensors.watching.alerts import ENOUGH_READINGS, Alert, Alerts, has_settled
from banditfleet.sensors.watching.intake import Intake
from banditfleet.sensors.watching.logbook import ALL, Logbook, local_time
from banditfleet.sensors.watching.outlets import Notifier, Screen, log, status_of
from banditfleet.sensors.watching.payloads import Payloads
from banditfleet.sensors.watching.verdicts import Verdicts, verdicts_on
from banditfleet_core.mqtt.endpoint import Endpoint
from banditfleet_core.mqtt.link import Link
from banditfleet_core.names import listing

_BACKLOG = 100_000  # messages; far more than one read of the socket holds
_TICK_S = 0.1
_JUDGING_SHARE = 0.05  # of the time, at most
_LONGEST_REST_S = 60.0  # between two judgements, if the share allows
_EXPLAIN_EVERY_S = 5.0
_NOTHING_AFTER_S = 60.0
_LAST_NOTIFICATIONS_S = 5.0


@dataclass(frozen=True)
class Settings:
    """The command's arguments."""

    broker: Endpoint
    filters: Sequence[str]
    keys: Sequence[str]
    out: Path
    only: Sequence[str]
    options: Options
    publish: str | None
    notify: Sequence[str]
    as_json: bool


class Watch:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._notifiers = [Notifier(url, settings.out.stem) for url in settings.notify]
        self._screen = Screen(as_json=settings.as_json)
        self._logbook = Logbook(settings.out, lambda name: self._intake.is_wanted(name))
        known = self._logbook.sensors
        payloads = Payloads(settings.filters, settings.keys, known)
        self._intake: Intake = Intake(payloads, settings.only, known, self._say_once)
        self._alerts = Alerts(self._logbook.alerts)
        topic = settings.publish
        self._link = Link(
            settings.broker,
            settings.filters,
            log=log,
            backlog=_BACKLOG,
            will=(lambda: (topic, _encoded({"watch": "gone"}))) if topic else None,
            qos=0,  # its session ends with each connection, so QoS 1 would save no reading
            retained=lambda each: each == topic,
        )
        self._verdicts = Verdicts({})
        self._published: tuple[int, dict[str, Any]] | None = None  # on which connection, and what
        self._said: set[object] = set()
        self._stopping = asyncio.Event()
        self._has_news = False  # readings that are not yet judged
        self._is_current = False  # the verdicts have a reading from since it started
        self._read_at = self._began_at = self._explain_at = time.monotonic()
        self._has_message = False

    def stop(self) -> None:
        self._stopping.set()
        self._link.wake()

    async def run(self) -> None:
        """Until `stop`. Raises `RunError` if the broker refuses it, or the log takes no more."""
        with self._logbook, self._screen.showing():
            self._introduce()
            async with self._link:
                jobs = [asyncio.create_task(each) for each in (self._listen(), self._review())]
                senders = [asyncio.create_task(each.run()) for each in self._notifiers]
                try:
                    await asyncio.gather(*jobs)
                    await self._finish()
                finally:
                    for task in *jobs, *senders:
                        task.cancel()
                    self._publish({"watch": "stopped"})

    def _introduce(self) -> None:
        settings, logbook = self._settings, self._logbook
        text = f"Watching {listing(settings.filters)}, and writing to {settings.out}."
        if len(logbook):
            text += f" It has readings of {counted(len(logbook.sensors), 'sensor')}"
            text += f", and {counted(len(logbook.alerts), 'standing alert')}."
        if rows := logbook.unreadable_rows:
            text += f" Passed over {counted(rows, 'row')} with no ISO 8601 time or no number."
        log.info("%s", text)

    async def _finish(self) -> None:
        if self._has_news:
            await self._judge()
        self._logbook.follow_rotation(_now_ms())
        try:
            async with asyncio.timeout(_LAST_NOTIFICATIONS_S):
                for notifier in self._notifiers:
                    await notifier.is_done.wait()
        except TimeoutError:
            log.warning("Some notifications were not sent. The alerts are in the log.")

    async def _listen(self) -> None:
        own_topic = self._settings.publish
        while not self._stopping.is_set():
            messages = await self._link.receive(_NOTHING_AFTER_S)
            if own_topic:
                messages = [each for each in messages if each[0] != own_topic]
            self._has_message |= bool(messages)
            if readings := self._intake.readings(messages):
                self._logbook.add_readings(_now_ms(), readings)
                self._read_at, self._has_news = time.monotonic(), True

    # Judging

    async def _review(self) -> None:
        judge_at = 0.0
        if len(self._logbook):  # for the table. An alert waits for new readings.
            self._verdicts = await self._verdicts_now()
        self._show()
        while not self._stopping.is_set():
            self._logbook.follow_rotation(_now_ms())
            if self._has_news and (now := time.monotonic()) >= judge_at:
                await self._judge()
                judge_at = now + max((time.monotonic() - now) / _JUDGING_SHARE, self._rest_s())
            lull_s = time.monotonic() - self._read_at
            if alerts := self._alerts.after_lull(lull_s, self._verdicts, connected=self._link.up):
                self._raise(alerts)
            if self._published and self._published[0] != self._link.connections:
                self._publish(self._published[1])
            self._explain_no_readings()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), _TICK_S)

    def _rest_s(self) -> float:
        """Within half a step, no verdict can change much."""
        judgement = self._verdicts.judgement
        return min(judgement.step.total_seconds() / 2, _LONGEST_REST_S) if judgement else 0.0

    async def _verdicts_now(self) -> Verdicts:
        """On a thread, so that each reading still gets the time at which it came."""
        settings, latest = self._settings, self._logbook.latest()
        return await asyncio.to_thread(
            verdicts_on, latest, settings.out.name, settings.options, all_chosen=bool(settings.only)
        )

    async def _judge(self) -> None:
        self._has_news = False
        self._verdicts, self._is_current = await self._verdicts_now(), True
        self._raise(self._alerts.after(self._verdicts))
        self._name_the_unjudged()

    def _raise(self, alerts: list[Alert]) -> None:
        """The log comes first, so that no crash can make it repeat an alert."""
        if alerts:
            self._logbook.add_alerts(now_ms := _now_ms(), (alert[:2] for alert in alerts))
            for alert in alerts:
                self._screen.alert(local_time(now_ms), alert)
            for notifier in self._notifiers:
                notifier.add(alerts)
        self._show()

    def _show(self) -> None:
        standing = self._logbook.alerts
        usual = "watching" if self._verdicts.judgement else "undecided"
        state = standing.get(ALL, usual if self._is_current else "waiting")
        self._screen.table(self._verdicts, standing, state)
        if self._settings.publish:
            self._publish(status_of(self._verdicts, standing, state))

    def _publish(self, status: dict[str, Any]) -> None:
        """Only if it has changed, or the broker may have lost it."""
        topic, current = self._settings.publish, (self._link.connections, status)
        if topic and current != self._published:
            self._published = current
            when = local_time(_now_ms()).isoformat(timespec="seconds")
            self._link.post(topic, _encoded({"time": when, **status}))

    # Saying what is not being checked

    def _name_the_unjudged(self) -> None:
        assessment = self._verdicts.assessment
        if not assessment or not has_settled(assessment) or ALL in self._logbook.alerts:
            return
        for name, readings in self._verdicts.readings.items():
            sensor = assessment.sensors.get(name)
            if sensor:
                readings = sensor.readings * (sensor.status == "undecided")
            if readings >= ENOUGH_READINGS:
                why = sensor.remark if sensor else "seems to measure something else. See --only"
                self._say_once(("unjudged", name), f"{name} cannot be judged, since it {why}.")

    def _explain_no_readings(self) -> None:
        now = time.monotonic()
        if now >= self._explain_at:
            self._explain_at = now + _EXPLAIN_EVERY_S
            self._intake.explain()
        if self._link.up and not self._has_message and now >= self._began_at + _NOTHING_AFTER_S:
            self._say_once(
                "nothing",
                "No message has come yet, and retained ones do not count. If the sensors have "
                "reported, check the topic, and that the broker lets this login read it.",
            )

    def _say_once(self, about: object, text: str) -> None:
        if about not in self._said:
            self._said.add(about)
            log.warning("%s", text)


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


def _encoded(status: dict[str, Any]) -> bytes:
    return json.dumps(status, ensure_ascii=False).encode()
