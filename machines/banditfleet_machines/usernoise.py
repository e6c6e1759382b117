"""Checks each result of a user's noise model, which is a file like those in `noise/`."""

import math
from types import ModuleType
from typing import Any

from banditfleet_core.protocol.messages import NO_ARM
from banditfleet_core.registry import UserSteps
from banditfleet_core.usercode.calling import ResultError
from banditfleet_machines.noise_types import NoiseParams, Pull

STEPS = "forced_command", "pulled_arm", "reported"


def checked_steps(name: str, module: ModuleType) -> UserSteps:
    """The steps that the file has. For the others, a switch falls back on `honest`.

    A file's `leaves_alone` is never used. It only saves time in the simulator, so a wrong one would
    make `simulate` differ from `run`.
    """
    own_command, own_arm, own_report = (vars(module).get(step, ...) for step in STEPS)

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
