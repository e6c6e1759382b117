"""How much one machine may send. See "Rate limit" in docs/reference/protocol.md."""

MESSAGES_PER_S = 100
BYTES_PER_S = 256 * 1024
BURST_MESSAGES = 2_000
BURST_BYTES = 4 * 1024 * 1024

# A link that duplicates both ways turns one request into four replies, and a reply can be six
# times as large as its request.
MESSAGES_PER_ANSWER = 5
BYTES_PER_BYTE = 32


class Quota:
    """Two token buckets, one of messages and one of bytes. `scale` multiplies every limit.

    They fill with time, and also for each request that the machine is sent. That credit is added
    only when an answer comes, so a machine that was frozen can answer its whole backlog at once.
    """

    def __init__(self, scale: int = 1) -> None:
        self._scale = scale
        self._messages: float = BURST_MESSAGES
        self._bytes: float = BURST_BYTES
        self._filled_at = 0.0
        self._unanswered = self._largest = 0

    def ask(self, size: int) -> None:
        """Note that the machine is sent a message of this size, which it may answer."""
        if self._unanswered < BURST_MESSAGES:
            self._unanswered += 1
        if size > self._largest:
            self._largest = size

    def spend(self, size: int, now: float, messages: int = 1) -> float:
        """Charge what the machine sent. Returns the seconds until it is within its quota again."""
        elapsed_s, self._filled_at = now - self._filled_at, now
        self._messages += elapsed_s * MESSAGES_PER_S
        self._bytes += elapsed_s * BYTES_PER_S
        if self._unanswered:
            self._unanswered -= 1
            self._messages += MESSAGES_PER_ANSWER
            self._bytes += BYTES_PER_BYTE * self._largest
        # This runs for every message, and `min` and `max` would take half of its time.
        if self._messages > BURST_MESSAGES:
            self._messages = BURST_MESSAGES
        if self._bytes > BURST_BYTES:
            self._bytes = BURST_BYTES
        self._messages -= messages / self._scale
        self._bytes -= size / self._scale
        if self._messages >= 0 and self._bytes >= 0:
            return 0.0
        return max(-self._messages / MESSAGES_PER_S, -self._bytes / BYTES_PER_S)
