"""A machine's side of the protocol: a message in, a message out, and no I/O."""

from typing import Any, Protocol

from banditfleet_core.messages import (
    SESSIONS,
    Answer,
    Confirmation,
    End,
    Hello,
    Injection,
    MessageError,
    Presence,
    Question,
)


class Player(Protocol):
    """What a machine does for a task. Each method raises `MessageError` to refuse."""

    @property
    def question(self) -> type[Question]:
        """The kind of question that it answers."""

    def join(self, hello: Hello) -> None: ...

    def answer(self, question: Any) -> Answer: ...

    def inject(self, noise: dict[str, Any]) -> None: ...


class Machine:
    """Makes each pull happen once, however often and in whatever order it is asked for."""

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
