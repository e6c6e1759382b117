"""A machine's side of the protocol: a message in, a message out, and no I/O."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

from banditfleet_core.protocol.messages import (
    SESSIONS,
    Answer,
    Confirmation,
    End,
    Hello,
    Injection,
    MessageError,
    Presence,
    Question,
    Reply,
    Request,
)


class ReplyBody(NamedTuple):
    commands: list[int]
    rewards: list[float | None]
    pulled: list[int] | None = None
    memo: str | None = None
    clamped: int | None = None
    error: str | None = None


class Player(Protocol):
    """What a machine does for a task. Each method raises `MessageError` to refuse."""

    @property
    def question(self) -> type[Question]:
        """The kind of question that it answers."""

    def join(self, hello: Hello) -> None:
        """Adopt a new run's settings."""

    def answer(self, question: Any) -> Answer: ...

    def inject(self, noise: dict[str, Any]) -> None:
        """Use this noise from the next request on."""


class Bandit(ABC):
    """The fleet task's `Player`: requests become pulls, and pulls become replies."""

    question = Request
    _arms: int  # both are known once it has joined a run
    _rounds: int

    @abstractmethod
    def play(self, request: Request) -> ReplyBody:
        """Pull once for each of the request's rounds, starting from the record in the request.

        Raises `MessageError` if the record is unusable, and `RunError` if a user's class fails.
        """

    def answer(self, request: Request) -> Reply:
        if len(request.counts) != self._arms:
            raise MessageError(f"counts: {len(request.counts)} of them for {self._arms} arms")
        # If it accepted a request with too high a number, every later one would look stale.
        if not request.number <= min(request.rounds) <= max(request.rounds) <= self._rounds:
            raise MessageError("rounds: they must lie between the number and the run's end")
        pulls = self.play(request)
        return Reply(
            run=request.run, session=request.session, number=request.number, **pulls._asdict()
        )


class Machine:
    """Makes each pull happen once, even if its request is repeated or arrives out of order."""

    def __init__(self, player: Player, session: int, max_batch: int | None = None) -> None:
        self.player = player
        self.run: str | None = None
        self.ended = False
        self._session = session
        self._max_batch = max_batch
        self._last_answer: Answer | None = None
        self._last_injection: str | None = None

    def presence(self, *, online: bool = True, error: str | None = None) -> Presence:
        return Presence(
            run=self.run,
            session=self._session,
            online=online,
            max_batch=self._max_batch,
            error=error,
        )

    def receive(self, message: Hello | Question | End) -> Presence | Answer | None:
        if isinstance(message, Hello):
            return self._join(message)
        if isinstance(message, Question):
            return self._answer(message)
        if message.run != self.run:
            return None
        self.ended = True
        return self.presence(online=False)

    def inject(self, injection: Injection) -> Confirmation:
        try:
            if injection.run != self.run:
                raise MessageError("it has not joined this run")
            if injection.token != self._last_injection:
                self.player.inject(injection.noise)
                self._last_injection = injection.token
        except MessageError as error:
            return Confirmation(token=injection.token, error=f"{error!s:.1000}")
        return Confirmation(token=injection.token)

    def _join(self, hello: Hello) -> Presence:
        if hello.run != self.run:
            try:
                self.player.join(hello)
            except MessageError as error:
                return self.presence(error=f"{error!s:.1000}")
            # A new session, so that no request from before this moment can cause a pull.
            self.run, self._session = hello.run, (self._session + 1) % SESSIONS
            self._last_answer, self.ended = None, False
        return self.presence()

    def _answer(self, question: Question) -> Presence | Answer | None:
        if (question.run, question.session) != (self.run, self._session):
            return self.presence()
        last = self._last_answer
        if last and question.number <= last.number:
            return last if question.number == last.number else None
        self._last_answer = self.player.answer(question)
        return self._last_answer
