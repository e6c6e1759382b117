"""Tells a machine's log when it is excluded, readmitted, or not in the fleet: once each time."""

from banditfleet_core.protocol.messages import Answer, Hello, Refusal
from banditfleet_core.service_log import Log, printable


class Standing:
    def __init__(self, log: Log, fleet: str) -> None:
        self._log, self._fleet = log, fleet
        self._excluded_from: str | None = None  # a run
        self._refused_by: str | None = None
        self._last_answer: Answer | None = None

    def greeted(self, hello: Hello) -> None:
        self._refused_by = None
        if hello.excluded is None:
            self._take_part(hello.run)
        elif self._excluded_from != hello.run:
            self._excluded_from = hello.run
            self._log.warning(
                "Excluded from the fleet: %s. Once it is repaired, run `banditfleet readmit`.",
                printable(hello.excluded),
            )

    def asked(self, answer: Answer) -> None:
        """A new request says as much as a hello, which may have been lost."""
        if answer is not self._last_answer:
            self._last_answer = answer
            self._take_part(answer.run)

    def refused(self, refusal: Refusal) -> None:
        if self._refused_by != refusal.run:
            self._refused_by = refusal.run
            self._log.warning(
                'Not in the fleet "%s". Check this id, or add it to the scenario.', self._fleet
            )

    def _take_part(self, run: str) -> None:
        if self._excluded_from == run:
            self._log.info("Readmitted, with a clean record.")
        self._excluded_from = None
