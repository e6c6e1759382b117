"""From `[policy]`, and machines' own, to the policy that each machine runs. No user's code runs."""

from collections.abc import Mapping
from typing import Any

from banditfleet.scenario.errors import ScenarioError
from banditfleet.tasks.fleet.scenario.keys import FleetKeys, MachineKeys, PolicyKeys
from banditfleet_agent.settings import MachinePolicy
from banditfleet_core.names import suggest
from banditfleet_core.policies import POLICIES, POLICY_SETTINGS, Run, defaults, exploration
from banditfleet_core.protocol.messages import Policy
from banditfleet_core.usercode.calling import CLASS_NAME, FILE_NAME
from banditfleet_core.usercode.loading import UserModules
from banditfleet_core.usercode.policies import UserPolicy


def budget_defaults(keys: FleetKeys) -> dict[str, float]:
    paper = keys.exclusion.rules == "paper"
    return {"lambda": 2.0 if paper else 0.25, "alpha": 0.5 if paper else 0.0}


def plan_policies(
    keys: FleetKeys, entries: Mapping[str, MachineKeys], arms: int, modules: UserModules
) -> tuple[Policy, dict[str, MachinePolicy]]:
    """The fleet's policy, and that of each machine that runs another one or a user's."""
    made: dict[str, MachinePolicy] = {}

    def plan(key: str, policy: PolicyKeys) -> MachinePolicy:
        given = budget_defaults(keys) | defaults(policy.name)
        given |= policy.model_dump(by_alias=True, exclude_none=True)
        if (same := repr(sorted(given.items()))) not in made:
            run = Run(
                lambda_=given["lambda"],
                alpha=given["alpha"],
                rounds=keys.rounds,
                machines=len(entries),
                arms=arms,
                delta=keys.exclusion.delta,
                **{setting: given[setting] for setting in defaults(policy.name)},
            )
            made[same] = _policy(key, policy, run, modules)
        return made[same]

    shared, policies = plan("policy", keys.policy), {}
    for id, entry in entries.items():
        key = f"machines.{entry.id}.policy"
        policy = plan(key, entry.policy) if entry.policy else shared
        if policy is not shared and keys.exclusion.rules == "paper":
            raise ScenarioError(
                key,
                "Algorithm 2 needs one policy for all; remove it, or change the rules",
            )
        if entry.is_device and entry.policy and policy.own:
            raise ScenarioError(f"{key}.name", "a device runs only the built-in policies; name one")
        if policy is not shared or policy.own:
            policies[id] = policy
    return shared.told, policies


def outline_at(key: str, name: str, modules: UserModules) -> dict[str, Any]:
    """Read the code that this key names, and give a file's outline."""
    if not (FILE_NAME.fullmatch(name) or CLASS_NAME.fullmatch(name)):
        raise ScenarioError(key, f'{name!r:.100} is not a file beside the scenario, like "mine.py"')
    try:
        return modules.outline(name)
    except ValueError as error:
        raise ScenarioError(key, str(error)) from None


def _policy(key: str, policy: PolicyKeys, run: Run, modules: UserModules) -> MachinePolicy:
    name, given = policy.name, policy.exploration
    is_file, is_class = name.endswith(".py"), CLASS_NAME.fullmatch(name)
    if not (is_file or is_class or name in POLICIES):
        raise ScenarioError(
            f"{key}.name",
            f'"{name:.100}" is neither built in nor a "module:Class" or a "file.py"; '
            + suggest(name, POLICIES),
        )
    for setting in POLICY_SETTINGS:
        if getattr(policy, setting) is not None and setting not in defaults(name):
            raise ScenarioError(f"{key}.{setting}", f'"{name}" takes no {setting}; remove it')
    if name in POLICIES:
        if policy.options:
            raise ScenarioError(
                f"{key}.options", 'go only with your own "module:Class" or file; remove them'
            )
        return MachinePolicy(
            Policy(name=name, exploration=exploration(name, run) if given is None else given)
        )
    if is_class and given is not None:
        raise ScenarioError(f"{key}.exploration", "does not reach a class; put it in options")
    names = outline_at(f"{key}.name", name, modules)
    if is_file and names.keys().isdisjoint(["index", "choose"]):
        raise ScenarioError(
            f"{key}.name",
            f"{name} is no policy; add def index(total, count, exploration), or "
            f'def choose(policy, turn). A class is named as "{name[:-3]}:Class"',
        )
    has_index = "index" in names and "choose" not in names
    if has_index and "update" in names:
        raise ScenarioError(
            f"{key}.name", f"{name}: update goes only with choose, not with index; rename it"
        )
    own = UserPolicy(name, modules, policy.options, run, given, has_index)
    return MachinePolicy(Policy(name="custom", exploration=0.0), own)
