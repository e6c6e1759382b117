"""One format for every service's log, and a limit on what a flood can write to it."""

import logging
from collections import Counter

Log = logging.Logger | logging.LoggerAdapter[logging.Logger]

_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
_LOGGED_IN_FULL = 20


def log_to(handler: logging.Handler) -> None:
    logging.raiseExceptions = False  # a full disk must not bury its own error in tracebacks
    handler.setFormatter(_FORMAT)
    logger = logging.getLogger("banditfleet")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def log_line(text: str) -> str:
    """For a process that writes to the log of another."""
    return _FORMAT.format(logging.makeLogRecord({"msg": text, "levelname": "INFO"}))


class Drops:
    """Bad messages, counted in full and logged sparingly."""

    def __init__(self, log: Log) -> None:
        self.counts: Counter[str] = Counter()
        self._log = log

    def add(self, sender: str, reason: object) -> None:
        self.counts[sender] += 1
        count = self.counts[sender]
        if worth_logging(count):
            self._log.warning(
                "Dropped a message from %s (%d so far): %s", sender, count, printable(str(reason))
            )


def worth_logging(count: int) -> bool:
    """True for the first few of a kind, and then only for the 100th, the 1,000th, and so on."""
    return count <= _LOGGED_IN_FULL or str(count).rstrip("0") == "1"


def printable(text: str, most: int = 300) -> str:
    """A peer's text, made fit for one line of a log or a terminal."""
    return "".join(char if char.isprintable() else "?" for char in text[:most])
