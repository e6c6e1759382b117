"""The noise models, one file each, and `Noise`, which is one of them with its settings.

A file's name is the model's name. It has one or more of the steps in `honest.py`, which the
simulator compiles: `forced_command`, `pulled_arm` and `reported`. All else is optional:

ATTACK                                  True for an attack of kind = "corrupted", with a `budget`
SETTINGS                                its own keys, each a `Setting`
NEEDS_ROUND, NEEDS_LAST                 True if it reads `pull.round`, or `pull.last`. A user's
                                        file always gets both.
FALSIFIES                               False if it has `reported` and makes up no reward
check(noise, arms)                      raises `ValueError` if the settings do not fit the arms
harmless(noise)                         whether these settings never change a pull
prepare(noise, table, rounds)           adjusts `noise` and fills `pull.table`, before any pull
leaves_alone(noise, key, first, pulls)  True only if so many pulls from number `first` on all stay
                                        honest. The simulator then draws their rewards at once.
                                        It is ignored in a user's file.
"""

import math
import sys
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, create_model, model_validator

from banditfleet_core.arrays import Floats
from banditfleet_core.protocol.messages import NO_ARM
from banditfleet_core.registry import Setting, UserSteps, discover, settings_of, switch
from banditfleet_core.usercode import calling as usercode
from banditfleet_core.usercode.calling import CLASS_NAME, FILE_NAME, ResultError, guarded
from banditfleet_core.usercode.loading import UserModules
from banditfleet_machines.noise import honest
from banditfleet_machines.noise_types import UNLIMITED, Count, NoiseParams, Pull

MODELS = discover(sys.modules[__name__])
ATTACKS = [name for name, model in MODELS.items() if getattr(model, "ATTACK", False)]
_STEPS = "forced_command", "pulled_arm", "reported"
_KINDS = [*(name for name in MODELS if name not in ATTACKS), "corrupted"]
_TAKEN = ["kind", "attack", "after", "last", "options", "arms", *NoiseParams.__annotations__]
_SETTINGS = settings_of(MODELS, _TAKEN)

_TYPES = {key: (get_args(each.type) or [each.type])[0] for key, each in _SETTINGS.items()}
SETTING_KEYS = _TYPES.keys()
PARAM_TYPES = NoiseParams.__annotations__ | {
    key: each for key, each in _TYPES.items() if each in (int, float, bool)
}
"""The attributes of `NoiseParams` that compiled code sees."""


def _never(noise: NoiseParams, key: int, first: int, pulls: int) -> bool:
    return False


def _by_model(step: str, default: Callable[..., Any], returns: type) -> Callable[..., Any]:
    """`call(noise.model, noise, ...)`, which calls that model's step."""
    return switch((getattr(model, step, default) for model in MODELS.values()), step, returns)


forced_command: Callable[..., int] = _by_model("forced_command", honest.forced_command, int)
pulled_arm: Callable[..., int] = _by_model("pulled_arm", honest.pulled_arm, int)
reported: Callable[..., float] = _by_model("reported", honest.reported, float)
leaves_alone: Callable[..., bool] = _by_model("leaves_alone", _never, bool)

if TYPE_CHECKING:

    class _ModelKeys(BaseModel):
        kind: str = "honest"
        attack: str | None = None

else:
    _ATTACK_HELP = f"corrupted: {', '.join(ATTACKS)}, or your own file.py or module:Class."
    _ModelKeys = create_model(
        "_ModelKeys",
        kind=(Literal[*_KINDS], "honest"),
        attack=(str | None, Field(None, description=_ATTACK_HELP)),
        **{key: setting.field for key, setting in _SETTINGS.items()},
    )


class Noise(_ModelKeys):
    """What goes wrong between a machine's command and its reward."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    after: Count = Field(0, description="The machine is honest through this round.")
    budget: Count | None = Field(None, description="corrupted: the most pulls that it may change.")
    options: dict[str, Any] | None = Field(
        None, description="Your own file's settings, or your class's keyword arguments."
    )
    _modules: UserModules | None = PrivateAttr(None)  # where a user's file is
    _outline: dict[str, Any] = PrivateAttr({})  # the names that the file defines

    def __hash__(self) -> int:
        return hash(repr(vars(self)))

    @property
    def is_custom(self) -> bool:
        return self.attack is not None and self.attack not in ATTACKS

    @property
    def is_file(self) -> bool:
        return self.attack is not None and self.attack.endswith(".py")

    @property
    def is_class(self) -> bool:
        return self.is_custom and not self.is_file

    def locate(self, modules: UserModules) -> None:
        """Read a user's code without running it. Raise `ValueError` if it is no noise model."""
        if self.attack and self.is_custom:
            self._modules, self._outline = modules, modules.outline(self.attack)
            if self.is_file and self._outline.keys().isdisjoint(_STEPS):
                raise ValueError(f"{self.attack} has no step; add def pulled_arm(noise, pull)")

    @property
    def faulty(self) -> bool:
        """False if it is honest, or set so low that it can never change a pull."""
        params, harmless = self._params(), getattr(self._model, "harmless", None)
        return params.budget > 0 and not (harmless and harmless(params))

    @property
    def falsifies(self) -> bool:
        """Whether it reports rewards that no arm gave."""
        if self.is_file:
            return self.faulty and bool(self._outline.get("FALSIFIES", "reported" in self._outline))
        reports = getattr(self._model, "reported", honest.reported) is not honest.reported
        return self.faulty and getattr(self._model, "FALSIFIES", reports)

    def check(self, arms: int) -> None:
        """Raise `ValueError` unless this noise fits a machine with so many arms."""
        if hasattr(self._model, "check"):
            self._model.check(self._params(), arms)

    def resolve(self, first: int, arms: int, rounds: int) -> tuple[NoiseParams, Floats]:
        """Its parameters and its table, for a stretch that starts in round `first`."""
        params, table = self._params(first), np.zeros(arms)
        if self.attack and self.is_file:
            self._prepare_file(self.attack, params, table, rounds)
        if hasattr(self._model, "prepare"):
            self._model.prepare(params, table, rounds)
        return params, table

    def _prepare_file(self, name: str, params: NoiseParams, table: Floats, rounds: int) -> None:
        assert self._modules
        steps: UserSteps = self._modules.load_file(name, _checked_steps)
        names = vars(steps.module)
        vars(params).update(usercode.settings(name, steps.module, self.options or {}, _TAKEN))
        params.model, params.arms = steps.number, len(table)
        params.needs_round = params.needs_last = True
        for step, arguments in ("check", (len(table),)), ("prepare", (table, rounds)):
            if step in names:
                guarded(f"{name}: {step}", names[step])(params, *arguments)

    @property
    def _model(self) -> ModuleType:
        """The built-in model. For a user's code it is `honest`, so that asking runs none of it."""
        return MODELS.get((self.attack or "") if self.kind == "corrupted" else self.kind, honest)

    def _params(self, first: int = 1) -> NoiseParams:
        budget = 0 if self.kind == "honest" else self.budget
        return NoiseParams(
            **{key: getattr(self, key) or zero() for key, zero in _TYPES.items()},
            model=list(MODELS.values()).index(self._model),
            budget=UNLIMITED if budget is None else budget,
            first=first,
            needs_round=getattr(self._model, "NEEDS_ROUND", False),
            needs_last=getattr(self._model, "NEEDS_LAST", False),
        )

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if self.is_custom and not (FILE_NAME if self.is_file else CLASS_NAME).fullmatch(
            self.attack or ""
        ):
            near = get_close_matches(self.attack or "", ATTACKS, n=1)
            hint = f'did you mean "{near[0]}"? ' if near else ""
            raise ValueError(
                f"unknown attack {self.attack!r:.100}; {hint}"
                f"use {', '.join(ATTACKS)}, or your own file.py or module:Class"
            )
        what, common = f'kind = "{self.kind}"', ["kind", "after"]
        if self.kind == "corrupted":
            if not self.attack:
                raise ValueError(f'{what} needs attack, such as attack = "worst-arm"')
            what, common = f'attack = "{self.attack}"', [*common, "attack", "budget"]
            common += ["options"] if self.is_custom else []
        settings: dict[str, Setting] = getattr(self._model, "SETTINGS", {})
        given = [key for key, value in self if value is not None and key not in common]
        replaced = {settings[key].replaces: key for key in given if key in settings}
        for key, setting in settings.items():
            if key in replaced and key in given:
                raise ValueError(f"give {key} or {replaced[key]}, not both")
            if setting.required and key not in replaced and key not in given:
                raise ValueError(f"{what} needs {key}, such as {key} = {setting.example}")
        for key in given:
            if key not in settings:
                fix = (
                    "put it in options = { … }"
                    if self.is_custom
                    else "remove it, or change the kind"
                )
                raise ValueError(f"{what} takes no {key}; {fix}")
        return self


def timeline(noises: Sequence[tuple[int, Noise]]) -> list[tuple[int, Noise]]:
    """A machine's noises in order, each with its first round.

    Where a noise has not yet begun, because of its `after`, an honest one is put in.
    """
    stretches = [(1, Noise())]
    for at, noise in noises:
        while stretches and stretches[-1][0] > at:
            stretches.pop()
        if noise.after > at:
            stretches.append((at + 1, Noise()))
        stretches.append((max(at, noise.after) + 1, noise))
    return stretches


def _checked_steps(name: str, module: ModuleType) -> UserSteps:
    """The steps of a user's file, each with a check of its result. `honest` supplies the others.

    A file's `leaves_alone` is never used. It only saves time in the simulator, so a wrong one would
    make `simulate` differ from `run`.
    """
    own_command, own_arm, own_report = (vars(module).get(step, ...) for step in _STEPS)

    def forced_command(noise: NoiseParams) -> int:
        return _arm(own_command(noise), noise.arms)

    def pulled_arm(noise: NoiseParams, pull: Pull) -> int:
        return _arm(own_arm(noise, pull), noise.arms)

    def reported(noise: NoiseParams, pull: Pull, reading: float) -> float:
        reward = float(own_report(noise, pull, reading))
        if not (0.0 <= reward <= 1.0 or math.isnan(reward)):
            raise ResultError("returned no reward; it must return a number in [0, 1], or NaN")
        return reward

    steps: list[Any] = [forced_command, pulled_arm, reported]
    return UserSteps(name, module, {f.__name__: f for f in steps if f.__name__ in vars(module)})


def _arm(arm: float, arms: int) -> int:
    if not (NO_ARM <= arm < arms and arm == int(arm)):
        raise ResultError("returned no arm; it must return an integer from 0 to K − 1, or NO_ARM")
    return int(arm)
