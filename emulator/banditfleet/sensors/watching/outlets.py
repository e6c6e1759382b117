"""Where alerts go: the terminal, a retained status, and notifications."""

import asyncio
import json
import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import islice
from typing import Any

from rich.console import Group
from rich.live import Live
from rich.text import Text

from banditfleet.display.terminal import Terminal
from banditfleet.display.text import counted
from banditfleet.sensors.judging import wording
from banditfleet.sensors.watching.alerts import Alert
from banditfleet.sensors.watching.logbook import ALL
from banditfleet.sensors.watching.verdicts import Verdicts
from banditfleet_core.errors import InputError, escaped

log = logging.getLogger("banditfleet.watch")

_STYLES = wording.STATUSES | {"no-data": "bold yellow"}
_NOT_JUDGED = "is not judged: it has too few readings, or measures something else"
_GONE = "has no reading in the latest part of the log"
_WHY_STALE = {"no-data": "No readings are coming. ", "waiting": "Waiting for a reading. "}

_MOST_PENDING = 1_000  # alerts that wait to be sent
_MOST_IN_A_NOTIFICATION = 20
_LONGEST_RETRY_S = 300.0


class Screen(logging.Handler):
    """Alerts go to standard output, and the log's notices to standard error."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._out, self._errors = Terminal(stderr=False), Terminal(stderr=True)
        self._live: Live | None = None

    @contextmanager
    def showing(self) -> Iterator[None]:
        log.addHandler(self)
        log.setLevel(logging.INFO)
        if self._out.redraws and not self._as_json:
            self._live = Live(
                console=self._out, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
            )
            self._live.start()
        try:
            yield
        finally:
            log.removeHandler(self)
            if self._live:
                self._live.stop()

    def emit(self, record: logging.LogRecord) -> None:
        # Above the table, if both would be on one terminal.
        terminal = self._out if self._live and self._errors.redraws else self._errors
        terminal.line_of(record.getMessage())

    def alert(self, time: datetime, alert: Alert) -> None:
        if self._as_json:
            fields = {"time": time.isoformat(timespec="seconds"), **alert._asdict()}
            self._out.out(json.dumps(fields | {"sensor": alert.sensor or None}))
        else:
            status = alert.status.ljust(max(map(len, _STYLES))), _STYLES.get(alert.status, "")
            when = f"{time:%Y-%m-%d %H:%M:%S}  ", "dim"
            self._out.line_of(Text.assemble(when, status, "  ", escaped(alert.text)))

    def table(self, verdicts: Verdicts, standing: Mapping[str, str], state: str) -> None:
        """The sensors, worst first, as far as they fit."""
        if not self._live:
            return
        lines = [Text()]
        summary = verdicts.obstacle
        if assessment := verdicts.assessment:
            rows = wording.table(assessment)
            for name in _left_out(verdicts, standing):
                row = [name, standing.get(name, "undecided"), *[""] * (len(wording.HEADINGS) - 2)]
                rows.insert(0, row)
            room = max(self._out.height - 6, 3)
            lines += islice(wording.table_lines(rows), room)
            if (more := len(rows) + 1 - room) > 0:
                lines.append(Text(f"and {more:,} more", "dim"))
            for line in lines:
                line.no_wrap, line.overflow = True, "ellipsis"
            lines.append(Text())
            summary = f"As of {assessment.clock(assessment.end)}: "
            summary += " ".join(wording.answer(assessment))
        summary = f"{_WHY_STALE.get(state, '')}{summary}"
        self._live.update(Group(*lines, Text(escaped(summary), "bold")), refresh=True)


def status_of(verdicts: Verdicts, standing: Mapping[str, str], state: str) -> dict[str, Any]:
    """What `--publish` keeps, less its time. A sensor's `status` is `judge`'s."""
    judged = verdicts.judgement.machines if verdicts.judgement else {}
    found: dict[str, tuple[str, str]] = {
        name: (each.status, "; ".join(wording.findings(each))) for name, each in judged.items()
    }
    for name in _left_out(verdicts, standing):
        found[name] = (
            standing.get(name, "undecided"),
            _NOT_JUDGED if name in verdicts.readings else _GONE,
        )
    sensors = {
        name: {"status": status, "alert": standing.get(name), "text": text}
        for name, (status, text) in sorted(found.items())
    }
    return {"watch": state, "alerts": len(standing), "sensors": sensors}


def _left_out(verdicts: Verdicts, standing: Mapping[str, str]) -> list[str]:
    """The sensors that are known, and have no place in the judgement."""
    judged = verdicts.judgement.machines if verdicts.judgement else {}
    return sorted({*verdicts.readings, *verdicts.gone, *standing} - {*judged, ALL})


class Notifier:
    """Sends alerts to one of Apprise's URLs, and keeps trying while the service is down."""

    def __init__(self, url: str, source: str) -> None:
        try:
            import apprise
        except ModuleNotFoundError:
            raise InputError(
                "--notify needs Apprise. Run `pip install 'banditfleet[notify]'`."
            ) from None
        self._apprise, self._source = apprise.Apprise(), source
        self._service = f"{url.partition(':')[0]:.20}://"  # the rest may hold a token
        if not self._apprise.add(url):
            raise InputError(
                "--notify: Apprise cannot use that URL. It takes the likes of ntfy://TOPIC and "
                "mailto://USER:PASSWORD@HOST, which `apprise --details` lists."
            )
        self._pending = deque[Alert](maxlen=_MOST_PENDING)
        self._has_work = asyncio.Event()
        self.is_done = asyncio.Event()
        self.is_done.set()

    def add(self, alerts: Sequence[Alert]) -> None:
        self._pending += alerts
        self._has_work.set()
        self.is_done.clear()

    async def run(self) -> None:
        """Alerts that come together go in one notification."""
        while await self._has_work.wait():
            self._has_work.clear()
            alerts, retry_s = list[Alert](), 1.0
            while True:
                alerts = [*alerts, *self._pending][-_MOST_PENDING:]
                self._pending.clear()
                if not alerts or await asyncio.to_thread(self._send, alerts):
                    break
                if retry_s == 1.0:
                    log.warning("Cannot notify %s. Trying again until it works.", self._service)
                await asyncio.sleep(retry_s)
                retry_s = min(2 * retry_s, _LONGEST_RETRY_S)
            if not self._pending:
                self.is_done.set()

    def _send(self, alerts: Sequence[Alert]) -> bool:
        first, lines = alerts[0], [alert.text for alert in alerts[:_MOST_IN_A_NOTIFICATION]]
        if more := len(alerts) - len(lines):
            lines.append(f"And {more:,} more.")
        about = f"{first.sensor} {first.status}".strip()
        title = f"{self._source}: {about if len(alerts) == 1 else counted(len(alerts), 'change')}"
        # As text, so that a service that takes HTML gets a sensor's name escaped.
        return bool(self._apprise.notify("\n".join(lines), title, body_format="text"))
