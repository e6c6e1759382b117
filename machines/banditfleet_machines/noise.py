"""A machine's noise as a scenario spells it. `faults` has what each model does to a pull."""

import math
import re
from difflib import get_close_matches
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Strict, model_validator

from banditfleet_core.limits import MAX_ARMS, MAX_ROUNDS

CLASS_NAME = re.compile(r"[^\W\d][\w-]*(\.[^\W\d]\w*)*:[^\W\d]\w*")

ATTACKS: dict[str, tuple[str, ...]] = {
    "worst-arm": (),
    "shift": (),
    "suppress-best": (),
    "mimic": ("rate",),
    "poison": ("commands",),
    "stealth": ("beta",),
    "demote-leader": (),
}
"""The built-in attacks, each with the settings that it needs."""

_EXAMPLES = {
    "attack": '"worst-arm"',
    "rate": "0.3",
    "commands": "200",
    "beta": "0.4",
    "value": "1.0",
    "arm": "0",
}


def _whole(number: object) -> object:
    """TOML reads 2e4 as a float."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


Share = Annotated[float, Strict(), Field(ge=0, le=1)]
Count = Annotated[int, Strict(), Field(ge=0, le=MAX_ROUNDS), BeforeValidator(_whole)]


class Noise(BaseModel):
    """What goes wrong between a machine's command and its reward."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    kind: Literal["honest", "defective", "corrupted", "stuck-reward", "stuck-command"] = "honest"
    rate: Share | None = Field(
        None, description="defective: the chance of another arm. mimic: the chance of the best."
    )
    pmf: tuple[Share, ...] | None = Field(
        None, max_length=MAX_ARMS, description="defective: the chances that W is 0, 1, ... K−1."
    )
    attack: str | None = Field(
        None, description=f"corrupted: {', '.join(ATTACKS)}, or your own module:Class."
    )
    commands: Count | None = Field(None, description="poison: how many commands it spoils.")
    beta: Share | None = Field(None, description="stealth: it is defective at rate n^(β−1).")
    value: Share | None = Field(None, description="stuck-reward: the reward that it reports.")
    arm: Count | None = Field(None, description="stuck-command: the arm's number, from 0.")
    after: Count = Field(0, description="The machine is honest through this round.")
    budget: Count | None = Field(None, description="corrupted: the most pulls that it may change.")

    @property
    def honest(self) -> bool:
        return self.kind == "honest"

    @property
    def harmless(self) -> bool:
        """Honest, or set so low that it never changes a pull."""
        never_slips = self.pmf is not None and not any(self.pmf[1:])
        return self.honest or never_slips or 0 in (self.rate, self.commands, self.budget)

    @property
    def is_custom(self) -> bool:
        return self.attack is not None and self.attack not in ATTACKS

    def check(self, arms: int) -> None:
        """Raise `ValueError` unless this noise fits a machine with so many arms."""
        if self.pmf is not None and len(self.pmf) != arms:
            raise ValueError(f"pmf has {len(self.pmf)} chances; give one for each of {arms} arms")
        if self.arm is not None and self.arm >= arms:
            raise ValueError(f"there is no arm {self.arm}; the arms are numbered 0 to {arms - 1}")

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if self.is_custom and not CLASS_NAME.fullmatch(self.attack or ""):
            near = get_close_matches(self.attack or "", ATTACKS, n=1)
            hint = f'did you mean "{near[0]}"? ' if near else ""
            raise ValueError(
                f"unknown attack {self.attack!r:.100}; {hint}"
                f"use {', '.join(ATTACKS)}, or your own module:Class"
            )
        given = [key for key, value in self if value is not None and key not in ("kind", "after")]
        needed = self._needed()
        what = f'kind = "{self.kind}"'
        if self.kind == "corrupted" and self.attack:
            what = f'attack = "{self.attack}"'
        for key in needed:
            if key not in given:
                raise ValueError(f"{what} needs {key}, such as {key} = {_EXAMPLES[key]}")
        for key in given:
            if key not in needed and (key, self.kind) != ("budget", "corrupted"):
                if key == "rate" and "pmf" in needed:
                    raise ValueError("give rate or pmf, not both")
                raise ValueError(f"{what} takes no {key}; remove it, or change the kind")
        if self.pmf is not None and not math.isclose(math.fsum(self.pmf), 1.0, abs_tol=1e-6):
            raise ValueError(f"pmf adds up to {math.fsum(self.pmf):.7g}; make it add up to 1")
        return self

    def _needed(self) -> tuple[str, ...]:
        return {
            "honest": (),
            "defective": ("rate",) if self.pmf is None else ("pmf",),
            "corrupted": ("attack", *ATTACKS.get(self.attack or "", ())),
            "stuck-reward": ("value",),
            "stuck-command": ("arm",),
        }[self.kind]
