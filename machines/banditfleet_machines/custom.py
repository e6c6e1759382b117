"""Users' own classes on one machine: what they are shown, and how their state is kept."""

import base64
import io
import operator
import pickle
import pickletools
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from banditfleet_core.errors import RunError
from banditfleet_core.protocol.messages import MessageError
from banditfleet_core.streams import bits
from banditfleet_core.usercode import SharedState, describe, failure, load_class
from banditfleet_core.userpolicy import UserPolicy
from banditfleet_machines.noise import Noise

MAX_STATE_BYTES = 24_000  # compressed. As text, that leaves a memo room for the rest.
_MAX_UNPACKED_BYTES = 1_032 * MAX_STATE_BYTES  # the most that zlib can make of them


@dataclass(unsafe_hash=True)  # a frozen one takes three times as long to make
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

    def __init__(self, name: str, folder: Path, options: Mapping[str, Any], arms: int) -> None:
        self.name, self._arms = name, arms
        self._class, self._options = load_class(name, folder), pickle.dumps(dict(options))
        self.shared = SharedState(name, self._class.__mro__[:-1], copied=True)
        self.learns = callable(getattr(self._class, "update", None))
        self.start_afresh()

    def start_afresh(self) -> None:
        try:  # each instance gets its own copy of the options, which it may change
            self.instance = self._class(**pickle.loads(self._options))
        except (Exception, SystemExit) as error:
            raise RunError(f"{self.name} could not be created: {describe(error)}") from error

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
    """One machine's policy and attacks, as far as they are classes. The simulator calls it too."""

    def __init__(
        self,
        policy: UserPolicy | None,
        noises: Iterable[Noise],
        folder: Path,
        arms: int,
        rounds: int,
        keys: tuple[int, int],
    ) -> None:
        self._rounds, (self._policy_key, self._noise_key) = rounds, keys
        self.policy = None
        if policy and not policy.is_file:
            self.policy = UserObject(policy.name, folder, policy.options, arms)
        self._attacks: dict[str, UserObject] = {}
        self.attacks = {
            noise: self._attack(noise, folder, arms) for noise in noises if noise.is_class
        }
        self._all = [*filter(None, [self.policy]), *self._attacks.values()]
        self.learners = [each for each in self._all if each.learns]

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

    def check_shared(self) -> None:
        for each in self._all:
            each.shared.check()

    def save(self, memory: list[float]) -> str:
        """The attributes of each object that has `update`, and a file's memory, as text."""
        names, file = " and ".join(each.name for each in self.learners), io.BytesIO()
        try:
            _Pickler(file).dump([memory, *(each.instance.__getstate__() for each in self.learners)])
        except Exception as error:
            raise RunError(
                f"The state of {names} cannot be saved: {error!s:.200}. Keep numbers, text, NumPy "
                "arrays and containers of them, or leave the rest out in __getstate__"
            ) from None
        if len(packed := zlib.compress(file.getvalue(), 1)) > MAX_STATE_BYTES:
            raise RunError(
                f"The state of {names or 'the policy'} has outgrown the {MAX_STATE_BYTES:,} "
                "compressed bytes that a run keeps. Keep totals or a window, or use simulate"
            )
        return base64.b64encode(packed).decode()

    def restore(self, state: str | None) -> list[float] | None:
        """Go back to what `save` gave, and return the memory. None is the start of the run."""
        for learner in self.learners:
            learner.start_afresh()
        if state is None:
            return None
        try:
            data = zlib.decompressobj().decompress(base64.b64decode(state), _MAX_UNPACKED_BYTES)
            if any(opcode.name == "BUILD" for opcode, *_ in pickletools.genops(data)):
                raise pickle.UnpicklingError  # it could set an attribute of one of the makers
            memory, *saved = _Unpickler(io.BytesIO(data)).load()
            for learner, attributes in zip(self.learners, saved, strict=True):
                vars(learner.instance).update(attributes or {})
            return list(map(float, memory))
        except Exception:
            raise MessageError("the memo does not hold this machine's state") from None

    def _attack(self, noise: Noise, folder: Path, arms: int) -> UserObject:
        """Noises with one class and the same options share an object."""
        if (key := f"{noise.attack} {noise.options}") not in self._attacks:
            self._attacks[key] = UserObject(noise.attack or "", folder, noise.options or {}, arms)
        return self._attacks[key]


def _array(dtype: str, shape: tuple[int, ...], data: bytes, scalar: bool) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return array[()] if scalar else array


_CONTAINERS = deque, defaultdict, Counter, OrderedDict, list, dict, set, int, float, complex
_MAKERS: dict[tuple[str, str], Callable[..., Any]] = {
    (each.__module__, each.__name__): each for each in (*_CONTAINERS, _array)
}
"""All that a saved state can call. It comes back in a message, which must never run other code."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            scalar = isinstance(value, np.generic)
            return _array, (value.dtype.str, value.shape, value.tobytes(), scalar)
        if type(value) in _CONTAINERS or any(value is each for each in _MAKERS.values()):
            return NotImplemented
        raise TypeError(f"it holds a {type(value).__name__}")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _MAKERS[module, name]
