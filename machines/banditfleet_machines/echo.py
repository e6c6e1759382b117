"""A publish that a broker denies looks like success, so a new machine listens for its own."""

import time

from banditfleet_core.link import Link

RETRY_S = 1.0
_TRIES = 8


class Echo:
    """Until `settle`, it sends a message on `topic` each second and expects it back.

    Each try waits for the broker to catch up, so a slow one is neither blamed nor given more work.
    """

    def __init__(self, link: Link, topic: str) -> None:
        self.settled = False
        self._link, self._topic = link, topic
        self._connection = self._tries = 0
        self._try_at = 0.0

    def settle(self) -> None:
        if not self.settled:
            self.settled = True
            self._link.unsubscribe(self._topic)

    def is_denied(self, payload: bytes) -> bool:
        """Try again if it is time. True, once, when one connection has had all of its tries."""
        if not self._link.caught_up:
            return False
        if self._connection != self._link.connections:
            self._connection, self._tries, self._try_at = self._link.connections, 0, 0.0
        if (now := time.monotonic()) >= self._try_at:
            if self._tries == _TRIES:
                self.settle()
                return True
            self._tries, self._try_at = self._tries + 1, now + RETRY_S
            self._link.subscribe(self._topic)
            self._link.post(self._topic, payload)
        return False
