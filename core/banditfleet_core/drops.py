"""Bad messages are counted in full and logged sparingly, so a flood cannot fill a disk."""

from collections import Counter

from banditfleet_core.link import Log

_LOGGED_IN_FULL = 20


class Drops:
    def __init__(self, log: Log) -> None:
        self.counts: Counter[str] = Counter()
        self._log = log

    def add(self, sender: str, reason: object) -> None:
        """Log each sender's first few, and then only its 100th, its 1,000th, and so on."""
        self.counts[sender] += 1
        count = self.counts[sender]
        if count <= _LOGGED_IN_FULL or str(count).rstrip("0") == "1":
            self._log.warning(
                "Dropped a message from %s (%d so far): %s", sender, count, printable(str(reason))
            )


def printable(text: str, most: int = 300) -> str:
    """A peer's text, made fit for one line of a log or a terminal."""
    return "".join(char if char.isprintable() else "?" for char in text[:most])
