"""The time that deadlines run on."""


class BrokerClock:
    """It runs only while the broker has lately been seen to carry a message.

    So when the broker dies or freezes, or the agent itself does, no machine takes the blame.
    """

    def __init__(self, trust_s: float) -> None:
        self.proven_at: float | None = None
        self._trust_s = trust_s
        self._now = 0.0
        self._read_at = 0.0

    def prove(self, real: float) -> None:
        self.read(real)
        self.proven_at = real

    def is_running(self, real: float) -> bool:
        return self.proven_at is not None and real < self.proven_at + self._trust_s

    def read(self, real: float) -> float:
        if self.proven_at is not None:
            self._now += max(min(real, self.proven_at + self._trust_s) - self._read_at, 0)
        self._read_at = real
        return self._now
