"""Users' own classes on one machine: what they are shown, and how their state is kept."""

import base64
import operator
import pickle
import zlib
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from types import MemberDescriptorType
from typing import Any

from banditfleet_core.errors import RunError
from banditfleet_core.protocol.messages import MessageError
from banditfleet_core.streams import bits
from banditfleet_core.usercode.calling import describe, failure
from banditfleet_core.usercode.loading import UserModules, digest
from banditfleet_core.usercode.policies import UserPolicy
from banditfleet_machines import plaindata
from banditfleet_machines.noise import Noise

MAX_STATE_BYTES = 24_000  # compressed. In base64, it leaves room for the memo's other fields.
_MAX_UNPACKED_BYTES = 1_032 * MAX_STATE_BYTES  # zlib compresses at most 1,032 to 1
_UNCHANGED = False  # saved in place of the state of an object that is as it was created


@dataclass(unsafe_hash=True)  # a frozen dataclass takes three times as long to create
class History:
    """All that a machine knows before a pull. It holds neither the noise nor the true means."""

    counts: tuple[int, ...]
    """T: how often each command was given."""
    sums: tuple[float, ...]
    """S: the rewards that each command has earned."""
    round: int = 1
    """The round that this pull is for."""
    rounds: int = 1
    """The run's length, n."""
    _key: int | None = field(default=None, repr=False)
    _number: int = field(default=0, repr=False)

    @property
    def arms(self) -> int:
        return len(self.counts)

    @property
    def pulls(self) -> int:
        return sum(self.counts)

    @property
    def means(self) -> tuple[float, ...]:
        """Each command's mean reward, 0 until it is tried."""
        return tuple(s / t if t else 0.0 for s, t in zip(self.sums, self.counts, strict=True))

    @cached_property
    def random(self) -> Random:
        """A generator that depends only on the seed, the machine and the pulls that it has made."""
        return Random(self.pulls if self._key is None else bits(self._key, self._number))


class UserObject:
    """An instance of a user's class, whose every failure becomes a `RunError` that names it."""

    def __init__(
        self, name: str, modules: UserModules, options: Mapping[str, Any], arms: int
    ) -> None:
        self.name, self._arms = name, arms
        self._class, self._options = modules.load_class(name), pickle.dumps(dict(options))
        self._has_getstate = any("__getstate__" in vars(c) for c in self._class.__mro__[:-1])
        self.learns = callable(getattr(self._class, "update", None))
        self.start_afresh()

    def start_afresh(self) -> None:
        """Replace the instance with a new one."""
        try:  # each instance gets its own copy of the options, which it may change
            self.instance = self._class(**pickle.loads(self._options))
        except (Exception, SystemExit) as error:
            raise RunError(f"{self.name} could not be created: {describe(error)}") from error
        # Most objects with no `update` never change, and then there is nothing to save.
        self._as_created = None if self.learns else digest(self.instance)
        # An attribute such as a function or a large table cannot be saved. That does no harm as
        # long as it stays as it is, since the next instance creates it again.
        attributes = {} if self._has_getstate else getattr(self.instance, "__dict__", {})
        self._constants = {
            key: digest(value) for key, value in attributes.items() if not _can_be_saved(value)
        }

    def state(self) -> object:
        """What a new instance needs in order to go on from here."""
        if self._as_created and self._as_created == digest(self.instance):
            return _UNCHANGED
        self._as_created = None
        state = self.instance.__getstate__()
        if hasattr(self._class, "__setstate__"):
            return state
        if self._has_getstate and not isinstance(state, dict | None):
            raise TypeError("its __getstate__ returns no dict, and it has no __setstate__")
        if isinstance(self.instance, dict | list | set | deque):
            raise TypeError("it is itself a container, and only its attributes are kept")
        if isinstance(state, dict) and self._constants:
            return {
                key: value
                for key, value in state.items()
                if key not in self._constants or digest(value) != self._constants[key]
            }
        return state

    def set_state(self, state: Any) -> None:
        """Put a `state()` into a new instance, which keeps the attributes that were left out."""
        if state is _UNCHANGED:
            return
        if hasattr(self._class, "__setstate__"):
            self.instance.__setstate__(state)
            return
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if not self._has_getstate:  # the saved instance may have deleted some
            for key in getattr(self.instance, "__dict__", {}).keys() - self._constants.keys():
                del vars(self.instance)[key]
        if attributes:
            vars(self.instance).update(attributes)
        for key, value in slots.items():
            if isinstance(getattr(self._class, key), MemberDescriptorType):
                setattr(self.instance, key, value)

    def ask(self, method: str, *arguments: object) -> int:
        """The arm that the method returns."""
        try:
            answer = getattr(self.instance, method)(*arguments)
        except (Exception, SystemExit) as error:
            raise failure(f"{self.name}.{method}", error) from error
        try:
            arm = operator.index(answer)
        except TypeError:
            arm = -1
        if not 0 <= arm < self._arms:
            raise RunError(
                f"{self.name}.{method} returned {answer!r:.60}; "
                f"it must return an arm's number, an integer from 0 to {self._arms - 1}"
            )
        return int(arm)


class UserObjects:
    """The objects of one machine's policy class and attack classes, in a run or a simulation."""

    def __init__(
        self,
        policy: UserPolicy | None,
        noises: Iterable[Noise],
        modules: UserModules,
        arms: int,
        rounds: int,
        keys: tuple[int, int],
    ) -> None:
        self._rounds, (self._policy_key, self._noise_key) = rounds, keys
        self.policy = None
        if policy and not policy.is_file:
            self.policy = UserObject(policy.name, modules, policy.options, arms)
        self._attacks: dict[str, UserObject] = {}
        self.attacks = {
            noise: self._attack(noise, modules, arms) for noise in noises if noise.is_class
        }
        objects = [*filter(None, [self.policy]), *self._attacks.values()]
        self.learners = [each for each in objects if each.learns]  # those that have `update`
        self._all = self.learners + [each for each in objects if not each.learns]  # as saved

    def command(self, counts: Sequence[int], sums: Sequence[float], round: int, number: int) -> int:
        policy = self.policy
        assert policy
        if policy.learns and number and not any(counts):  # a second chance has cleared the record
            policy.start_afresh()
        history = History(tuple(counts), tuple(sums), round, self._rounds, self._policy_key, number)
        return policy.ask("command", history)

    def pull(
        self,
        attack: UserObject,
        command: int,
        counts: Sequence[int],
        sums: Sequence[float],
        round: int,
        number: int,
    ) -> int:
        history = History(tuple(counts), tuple(sums), round, self._rounds, self._noise_key, number)
        return attack.ask("pull", command, history)

    def update(self, command: int, reward: float) -> int:
        for learner in self.learners:
            try:
                learner.instance.update(command, reward)
            except (Exception, SystemExit) as error:
                raise failure(f"{learner.name}.update", error) from error
        return 0

    def save(self, memory: list[float]) -> str | None:
        """The objects' states and a policy file's memory, as text. None if there is nothing.

        Raises `RunError` if a state is too large, or is not plain data.
        """
        if not (self._all or memory):
            return None
        names = " and ".join(each.name for each in self._all) or "the policy"
        try:
            states = [each.state() for each in self._all]
            while states and states[-1] is _UNCHANGED:
                states.pop()
            if not (states or memory):
                return None
            packed = _pack([memory, *states])
        except Exception as error:
            raise RunError(
                f"The state of {names} cannot be saved: {error!s:.200}. Keep numbers, text, NumPy "
                "arrays and containers of them, or leave the rest out in __getstate__"
            ) from None
        if len(packed) > MAX_STATE_BYTES:
            raise RunError(
                f"The state of {names} has outgrown the {MAX_STATE_BYTES:,} compressed bytes that "
                "a run keeps. Keep totals or a window, or leave some of it out in __getstate__"
            )
        return base64.b64encode(packed).decode()

    def restore(self, state: str | None) -> list[float] | None:
        """Go back to what `save` gave, and return the memory."""
        for each in self._all:
            each.start_afresh()
        if state is None:
            return None
        try:
            data = zlib.decompressobj().decompress(base64.b64decode(state), _MAX_UNPACKED_BYTES)
            memory, *states = plaindata.loads(data)
            for place, saved in enumerate(states):
                self._all[place].set_state(saved)
            return list(map(float, memory))
        except Exception:
            raise MessageError("the memo does not hold this machine's state") from None

    def _attack(self, noise: Noise, modules: UserModules, arms: int) -> UserObject:
        """Noises with one class and the same options share an object."""
        if (key := f"{noise.attack} {noise.options}") not in self._attacks:
            self._attacks[key] = UserObject(noise.attack or "", modules, noise.options or {}, arms)
        return self._attacks[key]


def _pack(data: object) -> bytes:
    return zlib.compress(plaindata.dumps(data), 1)


def _can_be_saved(value: object) -> bool:
    try:
        return len(_pack(value)) <= MAX_STATE_BYTES
    except (TypeError, RecursionError):
        return False
