"""An emulated machine's pulls. Its policy picks a command, noise may change it, and an arm pays."""

import logging
import math
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count, groupby, repeat
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from banditfleet_core.arrays import Floats
from banditfleet_core.errors import RunError
from banditfleet_core.policies import commander
from banditfleet_core.protocol.messages import NO_ARM, Hello, MessageError, Request, Reward, Round
from banditfleet_core.service_log import printable
from banditfleet_core.streams import derive
from banditfleet_core.usercode import policies as userpolicy
from banditfleet_core.usercode.loading import UserModules
from banditfleet_core.usercode.policies import Turn, UserPolicy, turn_key
from banditfleet_machines.custom import UserObjects
from banditfleet_machines.machine import Bandit, ReplyBody
from banditfleet_machines.noise import Noise, forced_command, pulled_arm, reported, timeline
from banditfleet_machines.noise_types import UNLIMITED, NoiseParams, Pull
from banditfleet_machines.rewards import InOrder, Rewards, reward_draws

_DRAWS_AT_ONCE = 1_024


@dataclass(frozen=True)
class BanditSettings:
    rewards: Rewards
    noises: tuple[tuple[int, Noise], ...] = ((0, Noise()),)  # each holds after its round
    custom_policy: UserPolicy | None = None
    modules: UserModules = field(default_factory=UserModules)

    def create_objects(self, rounds: int, machine_seed: int) -> UserObjects:
        noises, arms = (noise for _, noise in self.noises), self.rewards.means.shape[1]
        keys = policy_key(machine_seed), stream_keys(machine_seed)[0]
        return UserObjects(self.custom_policy, noises, self.modules, arms, rounds, keys)


class _Memo(BaseModel):
    """All that a machine must remember besides its counts and sums. The agent keeps it for it."""

    model_config = ConfigDict(extra="forbid")

    spent: int = Field(0, ge=0)  # the pulls that a noise with a budget has changed
    spent_since: Round = 1  # the first round of that noise
    injected: tuple[Round, Noise] | None = None
    last: Reward | None = None  # kept only if a noise needs it, since the agent stores each change
    state: str | None = None  # of the user's policy and attacks
    unsaved: str | None = None  # in place of a state that could not be saved: when, and why

    def spent_on(self, noise: NoiseParams) -> int:
        return self.spent if self.spent_since == noise.first else 0

    @field_validator("injected")
    @classmethod
    def _refuse_code(cls, injected: tuple[int, Noise] | None) -> tuple[int, Noise] | None:
        if injected and injected[1].is_custom:
            raise ValueError("a message cannot name a class or a file")
        return injected


def injected_noise(memo: str | None) -> tuple[int, Noise] | None:
    """The noise last injected into the machine that wrote `memo`, and its first round."""
    try:
        return _Memo.model_validate_json(memo).injected if memo else None
    except ValidationError:
        return None


def stream_keys(machine_seed: int) -> tuple[int, int]:
    """The keys of a machine's noise and reward streams."""
    return derive(machine_seed, "noise"), derive(machine_seed, "rewards")


def policy_key(machine_seed: int) -> int:
    return derive(machine_seed, "policy")


def _as_memory(numbers: list[float]) -> "memoryview[float]":
    """`turn.memory`. As in compiled code, it holds only floats and keeps its length."""
    return memoryview(array("d", numbers))


@cache
def _warn_once(text: str) -> None:
    logging.getLogger("banditfleet.machine").warning("%s", text)


class EmulatedBandit(Bandit):
    """A `Bandit` whose pulls depend only on its settings, the hello and the request."""

    def __init__(self, settings: BanditSettings) -> None:
        self._settings = settings
        self._rewards = settings.rewards
        self._arms: int = settings.rewards.means.shape[1]
        self._best: list[int] = settings.rewards.means.argmax(axis=1).tolist()
        self._worst: list[int] = settings.rewards.means.argmin(axis=1).tolist()
        self._run: str | None = None
        self._pending: Noise | None = None
        self._offered: tuple[int, Noise] | None = None

    def join(self, hello: Hello) -> None:
        settings = self._settings
        if hello.arms != self._arms:
            raise MessageError(f"the agent has {hello.arms} arms and this machine {self._arms}")
        seed = int(hello.seed, 16)
        self._take_policy(hello)
        self._objects = settings.create_objects(hello.rounds, seed)
        self._saved: tuple[str | None, str | None] = None, None  # the last `state` and `unsaved`
        if hello.run != self._run:
            self._pending = None
        self._run, self._rounds = hello.run, hello.rounds
        self._noise_key, self._reward_key = stream_keys(seed)
        self._policy_key = policy_key(seed)
        self._drawn: tuple[int, Floats] = 0, np.zeros(0)  # from which pull on, and the draws
        self._schedule(None)

    def _take_policy(self, hello: Hello) -> None:
        own = self._settings.custom_policy
        self._chooser: userpolicy.LoadedPolicy | None = None
        self._memory = _as_memory([])
        self._commands: Callable[[list[int], list[float]], Iterator[int]] = lambda *_: iter(())
        if hello.policy.name != "custom":
            if own:
                raise MessageError(f"the agent expects {hello.policy.name}, and not {own.name}")
            self._commands = commander(hello.policy.name, hello.policy.exploration)
        elif own is None:
            raise MessageError("the agent expects a policy class, and this machine has none")
        elif own.is_file:
            if own.loaded.monotone:
                self._commands = commander(own.loaded.steps.number, own.loaded.params.exploration)
            else:
                self._chooser, self._memory = own.loaded, _as_memory([0.0] * own.loaded.memory)

    def inject(self, noise: Noise | dict[str, Any]) -> None:
        try:
            model = Noise.model_validate(noise)
        except ValidationError as error:
            raise MessageError(error.errors()[0]["msg"]) from None
        if model.is_custom:
            raise MessageError(
                "only built-in noise models can be injected, never a module:Class or file"
            )
        self._check_fit(model)
        self._pending, self._offered = model, None

    def play(self, request: Request) -> ReplyBody:
        memo = self._recall(request)
        if (memo.state, memo.unsaved) != self._saved:
            self._restore(memo)  # it has restarted, or its last reply was not counted
        counts, sums = list(request.counts), list(request.sums)
        reply = ReplyBody(commands=[], rewards=[], pulled=[])
        for stretch, phase, rounds in self._spans(request.rounds):
            first = request.first_pull + len(reply.commands)
            self._pull(stretch, phase, rounds, first, counts, sums, memo, reply)
        memo.state, memo.unsaved = self._saved = self._save(request.rounds[-1])
        kept = memo.spent or memo.injected or any(self._saved) or memo.last is not None
        text = memo.model_dump_json(exclude_defaults=True) if kept else None
        return reply._replace(memo=text)

    @property
    def can_restart(self) -> bool:
        """Whether its last reply held all of its state."""
        return self._saved[1] is None

    def _save(self, round: int) -> tuple[str | None, str | None]:
        """A memo's `state` and `unsaved`. A run goes on without the state until it needs it."""
        try:
            return self._objects.save(list(self._memory)), None
        except RunError as error:
            _warn_once(f"{error}. Otherwise a restart, a missed deadline or a resume ends the run.")
            return None, f"It cannot go on from round {round:,}. {error}"

    def _restore(self, memo: _Memo) -> None:
        if memo.unsaved:
            raise RunError(printable(memo.unsaved, most=1_000))
        memory = self._objects.restore(memo.state)
        self._memory = _as_memory(memory or [0.0] * len(self._memory))

    def _spans(self, rounds: list[int]) -> list[tuple[int, int, list[int]]]:
        """Split the rounds wherever the noise or the means change: (stretch, phase, rounds)."""
        if len(self._starts) == len(self._rewards.starts) == 1:
            return [(0, 0, rounds)]

        def place(round: int) -> tuple[int, int]:
            stretch = bisect_right(self._starts, round) - 1
            return stretch, bisect_right(self._rewards.starts, round) - 1

        if (first := place(min(rounds))) == place(max(rounds)):
            return [(*first, rounds)]
        return [(*shared, list(span)) for shared, span in groupby(rounds, place)]

    def _draws(self, first: int, pulls: int) -> list[float]:
        """The random draws for these pulls. They are made in blocks, which costs far less."""
        start, block = self._drawn
        if not start <= first <= start + len(block) - pulls:
            size = max(pulls, min(4 * first, _DRAWS_AT_ONCE))  # a short run needs few
            start, block = self._drawn = (
                first,
                reward_draws(self._rewards, self._reward_key, first, size),
            )
        draws: list[float] = block[first - start : first - start + pulls].tolist()
        return draws

    def _pull(
        self,
        stretch: int,
        phase: int,
        rounds: list[int],
        first: int,
        counts: list[int],
        sums: list[float],
        memo: _Memo,
        reply: ReplyBody,
    ) -> None:
        """Pull once in each round, and add the pulls to `counts`, `sums`, `memo` and `reply`."""
        commands, rewards, pulled = reply.commands, reply.rewards, reply.pulled
        assert pulled is not None
        noise, table, attack = self._stretches[stretch]
        best, worst, key = self._best[phase], self._worst[phase], self._noise_key
        read, budget, spent = self._rewards.reward, noise.budget, memo.spent_on(noise)
        learns = self._objects.learners or (self._chooser and "update" in self._chooser.steps.plain)
        last = math.nan if memo.last is None else memo.last
        picks = self._picks(noise, zip(count(first), rounds), counts, sums)
        in_order = isinstance(self._rewards, InOrder)  # then the round decides the reward
        draws: list[Any] = rounds if in_order else self._draws(first, len(rounds))
        for number, round, draw, command in zip(count(first), rounds, draws, picks):
            if spent >= budget:
                arm, reward = command, read(phase, command, draw)
            else:
                when = round if noise.needs_round else 0
                before = last if noise.needs_last else math.nan
                pull = Pull(command, best, worst, counts, sums, key, number, table, when, before)
                if attack:
                    arm = self._objects.pull(attack, command, counts, sums, round, number)
                else:
                    arm = pulled_arm(noise.model, noise, pull)
                reward = reading = read(phase, command if arm == NO_ARM else arm, draw)
                if not math.isnan(reading):  # NaN is a gap in a trace
                    reward = reported(noise.model, noise, pull, reading)
                    spent += arm != command or reward != reading
            commands.append(command)
            pulled.append(arm)
            if math.isnan(reward):
                rewards.append(None)
                continue
            if learns:
                self._learn(self._turn(counts, sums, number, round), command, reward)
            rewards.append(last := reward)
            counts[command] += 1
            sums[command] += reward
        if budget != UNLIMITED and spent > memo.spent_on(noise):
            memo.spent, memo.spent_since = spent, noise.first
        memo.last = last if stretch <= self._keep_last_through and not math.isnan(last) else None

    def _picks(
        self,
        noise: NoiseParams,
        turns: Iterator[tuple[int, int]],
        counts: list[int],
        sums: list[float],
    ) -> Iterator[int]:
        """A command for each of `turns`, which are (number, round).

        Each is picked only when it is taken, from `counts` and `sums` as they are by then.
        """
        if (forced := forced_command(noise.model, noise)) != NO_ARM:
            return repeat(forced)
        if own := self._chooser:
            choose = partial(userpolicy.choose, own.steps.number, own.params)
            return (choose(self._turn(counts, sums, *turn)) for turn in turns)
        if self._objects.policy:
            return (self._objects.command(counts, sums, round, number) for number, round in turns)
        return self._commands(counts, sums)

    def _turn(self, counts: list[int], sums: list[float], number: int, round: int) -> Turn:
        return Turn(counts, sums, turn_key(self._policy_key, number), number, round, self._memory)

    def _learn(self, turn: Turn, command: int, reward: float) -> None:
        if (own := self._chooser) and "update" in own.steps.plain:
            userpolicy.update(own.steps.number, own.params, turn, command, reward)
        self._objects.update(command, reward)

    def _recall(self, request: Request) -> _Memo:
        """The request's memo, with any newly injected noise added to it."""
        try:
            memo = _Memo.model_validate_json(request.memo or "{}")
        except ValidationError:
            raise MessageError("the memo was not written by an emulated machine") from None
        # A reply can be lost, so an injection goes into each memo until the agent sends it back.
        if self._offered and memo.injected == self._offered:
            self._pending = self._offered = None
        if self._pending:
            memo.injected = self._offered = (request.rounds[0], self._pending)
        if memo.injected != self._injected:
            self._schedule(memo.injected)
        return memo

    def _schedule(self, injected: tuple[int, Noise] | None) -> None:
        """Lay out the noises by round. An injected one holds until the scenario's next."""
        noises = list(self._settings.noises)
        if injected:
            self._check_fit(injected[1])
            noises.append((injected[0] - 1, injected[1]))
        stretches = timeline(sorted(noises, key=lambda entry: entry[0]))
        self._starts = [start for start, _ in stretches]
        self._stretches = [
            (*noise.resolve(at, self._arms, self._rounds), self._objects.attacks.get(noise))
            for at, noise in stretches
        ]
        needing = (place for place, (noise, *_) in enumerate(self._stretches) if noise.needs_last)
        self._keep_last_through = max(needing, default=-1)
        self._injected = injected

    def _check_fit(self, noise: Noise) -> None:
        try:
            noise.check(self._arms)
        except ValueError as error:
            raise MessageError(str(error)) from None
