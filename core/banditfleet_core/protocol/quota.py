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
        self._unanswered = min(self._unanswered + 1, BURST_MESSAGES)
        self._largest = max(self._largest, size)

    def spend(self, size: int, now: float, messages: int = 1) -> float:
        """Charge what the machine sent. Returns the seconds until it is within its quota again."""
        elapsed_s, self._filled_at = now - self._filled_at, now
        self._messages += elapsed_s * MESSAGES_PER_S
        self._bytes += elapsed_s * BYTES_PER_S
        if self._unanswered:
            self._unanswered -= 1
            self._messages += MESSAGES_PER_ANSWER
            self._bytes += BYTES_PER_BYTE * self._largest
        self._messages = min(self._messages, BURST_MESSAGES) - messages / self._scale
        self._bytes = min(self._bytes, BURST_BYTES) - size / self._scale
        return max(0.0, -self._messages / MESSAGES_PER_S, -self._bytes / BYTES_PER_S)
