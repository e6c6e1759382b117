"""An emulated bandit: a policy, then noise, then a reward."""

from bisect import bisect_right
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from banditfleet_core.messages import NO_ARM, Hello, MessageError, Request, Round
from banditfleet_core.streams import derive, uniform
from banditfleet_machines.bandit import Pulls
from banditfleet_machines.custom import History, UserObject
from banditfleet_machines.faults import STUCK_COMMAND, UNLIMITED, pulled_arm, resolve, timeline
from banditfleet_machines.noise import Noise
from banditfleet_machines.policies import chooser
from banditfleet_machines.rewards import Rewards


@dataclass(frozen=True)
class BanditSettings:
    rewards: Rewards
    noises: tuple[tuple[int, Noise], ...] = ((0, Noise()),)  # each holds after its round
    custom_policy: str | None = None
    policy_options: dict[str, Any] = field(default_factory=dict)
    folder: Path = Path()  # where module:Class is looked up


class _Memo(BaseModel):
    """All that a machine must remember besides its counts and sums."""

    model_config = ConfigDict(extra="forbid")

    spent: int = Field(0, ge=0)
    spent_since: Round = 1  # the first round of the noise whose budget that is
    injected: tuple[Round, Noise] | None = None

    @field_validator("injected")
    @classmethod
    def _refuse_code(cls, injected: tuple[int, Noise] | None) -> tuple[int, Noise] | None:
        if injected and injected[1].is_custom:
            raise ValueError("a message cannot name a class")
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


class EmulatedBandit:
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
        if hello.policy.name != "custom":
            self._choose, self._policy = chooser(hello.policy), None
        elif settings.custom_policy:
            self._policy = self._create(settings.custom_policy, settings.policy_options)
        else:
            raise MessageError("the agent expects a policy class, and this machine has none")
        self._attacks = {
            noise.attack: self._create(noise.attack, {})
            for _, noise in settings.noises
            if noise.attack and noise.is_custom
        }
        if hello.run != self._run:
            self._pending = None
        self._run, self._rounds = hello.run, hello.rounds
        seed = int(hello.seed, 16)
        self._noise_key, self._reward_key = stream_keys(seed)
        self._policy_key = derive(seed, "policy")
        self._schedule(None)

    def inject(self, noise: Noise) -> None:
        """Take this noise from the next request on, or raise `MessageError` to say why not."""
        if noise.is_custom:
            raise MessageError("only built-in noise can be injected, never a module:Class")
        self._check_fit(noise)
        self._pending, self._offered = noise, None

    def play(self, request: Request) -> Pulls:
        if len(request.counts) != self._arms:
            raise MessageError(f"the record has {len(request.counts)} arms, not {self._arms}")
        memo = self._recall(request)
        counts, sums = list(request.counts), list(request.sums)
        commands: list[int] = []
        rewards: list[float | None] = []
        pulled: list[int] = []
        for pull, round in enumerate(request.rounds, start=sum(counts)):
            command, arm, reward = self._pull(round, pull, counts, sums, memo)
            counts[command] += 1
            sums[command] += reward
            commands.append(command)
            rewards.append(reward)
            pulled.append(arm)
        text = memo.model_dump_json(exclude_defaults=True) if memo.spent or memo.injected else None
        return Pulls(commands, rewards, pulled, text)

    def _pull(
        self, round: int, pull: int, counts: list[int], sums: list[float], memo: _Memo
    ) -> tuple[int, int, float]:
        """The command, the arm really pulled and the reward."""
        stretch = bisect_right(self._starts, round) - 1
        fault, law, attack = self._faults[stretch]
        phase = bisect_right(self._rewards.starts, round) - 1

        if fault.model == STUCK_COMMAND:
            command = fault.arm
        elif self._policy:
            history = History(tuple(counts), tuple(sums), round, self._rounds, self._policy_key)
            command = self._policy.ask("command", history)
        else:
            command = self._choose(counts, sums)

        spent = memo.spent if memo.spent_since == self._starts[stretch] else 0
        if spent >= fault.budget:
            arm = command
        elif attack:
            history = History(tuple(counts), tuple(sums), round, self._rounds, self._noise_key)
            arm = attack.ask("pull", command, history)
        else:
            best, worst = self._best[phase], self._worst[phase]
            arm = pulled_arm(fault, law, command, best, worst, counts, sums, self._noise_key, pull)
        if arm != command and fault.budget != UNLIMITED:
            memo.spent, memo.spent_since = spent + 1, self._starts[stretch]

        if arm == NO_ARM:
            return command, arm, fault.value
        return command, arm, self._rewards.reward(phase, arm, uniform(self._reward_key, pull))

    def _recall(self, request: Request) -> _Memo:
        try:
            memo = _Memo.model_validate_json(request.memo or "{}")
        except ValidationError:
            raise MessageError("the memo was not written by an emulated machine") from None
        # A reply can be lost, so an injection is offered until it comes back in the record.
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
        self._faults = [
            (*resolve(noise, self._arms, self._rounds), self._attacks.get(noise.attack or ""))
            for _, noise in stretches
        ]
        self._injected = injected

    def _check_fit(self, noise: Noise) -> None:
        try:
            noise.check(self._arms)
        except ValueError as error:
            raise MessageError(str(error)) from None

    def _create(self, name: str, options: dict[str, Any]) -> UserObject:
        return UserObject(name, self._settings.folder, options, self._arms)
