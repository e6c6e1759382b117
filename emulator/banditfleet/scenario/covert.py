"""From a covert scenario's keys to its plan."""

from pathlib import Path

from banditfleet.scenario.documents import Document
from banditfleet.scenario.keys import CovertKeys
from banditfleet.scenario.mistakes import ScenarioError
from banditfleet.scenario.plans import CovertPlan
from banditfleet_agent.covert.settings import check_instance, check_mode
from banditfleet_agent.settings import Timing


def plan_covert(keys: CovertKeys, written: Document, seed: int, folder: Path) -> CovertPlan:
    try:
        check_instance(keys.arms, keys.warden, keys.eta)
        check_mode(keys.mode, keys.warden)
    except ValueError as error:
        raise ScenarioError(*str(error).split(": ", 1)) from None
    start_timeout_s = keys.start_timeout_s or Timing.start_timeout_s
    resolved = keys.model_dump(exclude={"seed"}, exclude_none=True)
    return CovertPlan(
        seed=seed,
        fleet=keys.fleet,
        timing=Timing(
            deadline_s=keys.deadline_s, round_s=keys.round_s, start_timeout_s=start_timeout_s
        ),
        folder=folder.resolve(),
        written=written,
        resolved={**resolved, "start_timeout_s": start_timeout_s},
        arms=tuple(keys.arms),
        warden=tuple(keys.warden),
        eta=keys.eta,
        delta=keys.delta,
        mode=keys.mode,
        max_steps=keys.max_steps,
        max_pulls=keys.max_pulls,
    )
