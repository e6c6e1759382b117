"""The covert task's machine: it pulls the arm that it is told to, and rewards are Gaussian."""

from collections.abc import Sequence
from typing import Any

from banditfleet_core.protocol.messages import Hello, MessageError, PullRequest, Reading
from banditfleet_core.streams import derive, normal


def reward_key(machine_seed: int) -> int:
    return derive(machine_seed, "rewards")


def gaussian_reward(mean: float, key: int, number: int) -> float:
    """The reward of the run's `number`-th pull: a draw from N(mean, 1)."""
    return mean + normal(key, number)


class GaussianPlayer:
    """Answers pull requests. A reward depends only on the request, so a restart loses nothing."""

    question = PullRequest

    def __init__(self, means: Sequence[float]) -> None:
        self._means = means
        self._key = self._max_pulls = 0

    def join(self, hello: Hello) -> None:
        if hello.policy.name != "custom":
            raise MessageError('its scenario has task = "covert", and the agent\'s has not')
        if hello.arms != len(self._means):
            raise MessageError(f"it has {len(self._means)} arms, and the agent has {hello.arms}")
        self._key, self._max_pulls = reward_key(int(hello.seed, 16)), hello.rounds

    def answer(self, request: PullRequest) -> Reading:
        if request.arm >= len(self._means):
            raise MessageError(f"arm: they count from 0 to {len(self._means) - 1}")
        if request.number > self._max_pulls:
            raise MessageError(f"number: the run has at most {self._max_pulls} pulls")
        reward = gaussian_reward(self._means[request.arm], self._key, request.number)
        return Reading(
            run=request.run, session=request.session, number=request.number, reward=reward
        )

    def inject(self, noise: dict[str, Any]) -> None:
        raise MessageError("the covert task has no noise models")
