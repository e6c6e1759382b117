"""The fleet's task, as a machine plays it: requests become pulls, and pulls become replies."""

from typing import Any

from pydantic import ValidationError

from banditfleet_core.messages import Hello, MessageError, Reply, Request
from banditfleet_machines.bandit import Bandit
from banditfleet_machines.emulated import BanditSettings, EmulatedBandit
from banditfleet_machines.noise import Noise


class BanditPlayer:
    question = Request

    def __init__(self, bandit: Bandit) -> None:
        self._bandit = bandit
        self._arms = self._rounds = 0

    @classmethod
    def emulated(cls, settings: BanditSettings) -> "BanditPlayer":
        return cls(EmulatedBandit(settings))

    def join(self, hello: Hello) -> None:
        self._bandit.join(hello)
        self._arms, self._rounds = hello.arms, hello.rounds

    def answer(self, request: Request) -> Reply:
        if len(request.counts) != self._arms:
            raise MessageError(f"counts: {len(request.counts)} of them for {self._arms} arms")
        # Taking a number from the future would make every later request look stale.
        if not request.number <= min(request.rounds) <= max(request.rounds) <= self._rounds:
            raise MessageError("rounds: they must lie between the number and the run's end")
        pulls = self._bandit.play(request)
        return Reply(
            run=request.run, session=request.session, number=request.number, **pulls._asdict()
        )

    def inject(self, noise: dict[str, Any]) -> None:
        if not isinstance(self._bandit, EmulatedBandit):
            raise MessageError("it is a real device, and only an emulated machine takes noise")
        try:
            model = Noise.model_validate(noise)
            model.check(self._arms)
        except ValidationError as error:
            raise MessageError(error.errors()[0]["msg"]) from None
        except ValueError as error:
            raise MessageError(str(error)) from None
        if model.is_custom:
            raise MessageError("only built-in noise models can be injected")
        self._bandit.inject(model)
