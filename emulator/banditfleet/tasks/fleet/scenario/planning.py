"""From a fleet scenario's keys to its plan: the checks and defaults that span several keys."""

import math
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from pathlib import Path

from banditfleet.scenario.documents import Document
from banditfleet.scenario.errors import ScenarioError
from banditfleet.scenario.faults import Fault, FaultError, schedule
from banditfleet.scenario.plans import Plan, Program
from banditfleet.scenario.trace import Options, Trace, read_trace
from banditfleet.tasks.fleet.scenario.keys import (
    ExclusionKeys,
    ExpectKeys,
    FleetKeys,
    MachineKeys,
)
from banditfleet.tasks.fleet.scenario.machines import (
    arm_names,
    entries_by_machine,
    machines_by_name,
    plan_machines,
)
from banditfleet.tasks.fleet.scenario.plan import Expect, FleetPlan, MachinePlan
from banditfleet.tasks.fleet.scenario.policies import budget_defaults, outline_at, plan_policies
from banditfleet_agent.settings import AgentSettings, Exclusion, Timing
from banditfleet_core.files import expanded
from banditfleet_core.names import suggest
from banditfleet_core.policies import defaults
from banditfleet_core.policies.ct_ucb import c1
from banditfleet_core.protocol import MAX_ROUNDS
from banditfleet_core.protocol.messages import Policy
from banditfleet_core.usercode.loading import UserModules
from banditfleet_machines.noise import Noise

KEYS = FleetKeys
MAX_MACHINE_ARMS = 1_000_000  # machines times arms: the size of the agent's evidence


def make_plan(
    keys: FleetKeys, written: Document, seed: int, folder: Path, earlier: Plan | None
) -> FleetPlan:
    trace = _trace(keys, folder, earlier.trace if earlier else None)
    entries = entries_by_machine(keys, trace)
    endless = keys.rounds is None and not (trace and trace.course)
    rounds = keys.rounds or (trace.course.steps if trace and trace.course else MAX_ROUNDS)
    if endless:
        _check_endless(keys)
    keys = keys.model_copy(update={"rounds": rounds})
    arms = arm_names(keys, trace)
    _check_size(keys.h, len(entries), len(arms))
    devices = frozenset(id for id, entry in entries.items() if entry.is_device)
    folder = folder.resolve()
    programs = {id: _program(entry, folder) for id, entry in entries.items() if entry.is_program}
    hardware = devices.difference(programs)
    named = machines_by_name(keys, entries)
    try:
        listed = [Fault(**dict(fault)) for fault in keys.faults]
        faults = schedule(listed, rounds, named, devices, hardware)
    except FaultError as error:
        raise ScenarioError(*error.args) from None
    modules = earlier.modules.for_changed_scenario() if earlier else UserModules(folder)
    shared, policies = plan_policies(keys, entries, len(arms), modules)
    attacks = _check_noises(keys, len(arms), modules)
    machines = plan_machines(keys, entries, trace, faults, policies=policies, modules=modules)
    _check_paper_keys(keys.exclusion)
    _check_readmissions(keys)
    resolved = _resolve(keys, machines.values(), len(arms), folder, hardware=bool(hardware))
    agent = _agent(resolved, seed, tuple(entries), devices, arms, shared)
    if endless:
        del resolved["rounds"]
    readmissions = tuple((fault.at, fault.target) for fault in faults if fault.do == "readmit")
    code = dict.fromkeys(filter(None, attacks), "pull(self, command, history)")
    code |= {each.own.name: "command(self, history)" for each in policies.values() if each.own}
    agent = replace(
        agent,
        policies=policies,
        modules=modules,
        readmissions=readmissions,
        runs_user_code=bool(code),
    )
    files = [name for name in code if name.endswith(".py")] + _rule_files(keys.exclusion, modules)
    return FleetPlan(
        seed=seed,
        fleet=keys.fleet,
        timing=agent.timing,
        folder=folder,
        written=written,
        resolved=resolved,
        trace=trace,
        classes={name: method for name, method in code.items() if name not in files},
        files=tuple(dict.fromkeys(files)),
        modules=modules,
        agent=agent,
        machines=machines,
        faults=faults,
        devices=devices,
        programs=programs,
        expect=_expect(keys.expect, named, devices=bool(devices)),
    )


def _trace(keys: FleetKeys, folder: Path, earlier: Trace | None) -> Trace | None:
    if keys.trace is None:
        if keys.omit:
            raise ScenarioError("omit", "leaves out machines of a trace, and there is no trace")
        for key in "columns", "reward_range", "in_order":
            if getattr(keys, key):
                raise ScenarioError(key, 'goes with a trace; add trace = "file.csv", or remove it')
        return None
    if keys.arms is not None:
        raise ScenarioError("arms", "a trace brings its own arms; remove either arms or trace")
    if not keys.trace or not keys.trace.isprintable():
        raise ScenarioError("trace", f"{keys.trace!r} is not a path; write / between folders")
    path = folder / expanded(keys.trace)
    low, high = keys.reward_range or (0.0, 1.0)
    if not 0 < high - low < math.inf:
        raise ScenarioError("reward_range", "must rise, as [-40, 125] does")
    columns = keys.columns.model_dump(exclude_none=True) if keys.columns else {}
    limits = (low, high) if keys.reward_range else None
    options = Options(tuple(keys.omit), columns, limits, keys.in_order)
    if earlier and (earlier.path, earlier.options) == (path.resolve(), options):
        return earlier
    return read_trace(path, options)


def _check_endless(keys: FleetKeys) -> None:
    if not any(entry.is_device for entry in keys.machines):
        raise ScenarioError("rounds", "is missing; add it. The length of the run, n.")
    policies = [keys.policy, *(entry.policy for entry in keys.machines if entry.policy)]
    needs = {
        "Algorithm 2 needs": keys.exclusion.rules == "paper",
        "a policy with alpha above 0 needs": any(policy.alpha for policy in policies),
        "[expect] needs, to be judged at the end": bool(keys.expect.model_fields_set),
    }
    for what, holds in needs.items():
        if holds:
            raise ScenarioError("rounds", f"is missing, which {what}; add it")


def _program(entry: MachineKeys, folder: Path) -> Program:
    build = folder / expanded(entry.build) if entry.build else None
    return Program(
        tuple(entry.command or ()), folder / expanded(entry.cwd or "."), entry.image, build
    )


def _check_size(h: int, machines: int, arms: int) -> None:
    if h > machines:
        raise ScenarioError(
            "h", f"is {h:,}, above the number of machines, {machines:,}; lower it or add machines"
        )
    if machines * arms > MAX_MACHINE_ARMS:
        raise ScenarioError(
            "machines",
            f"{machines:,} machines times {arms:,} arms is above {MAX_MACHINE_ARMS:,}; use fewer",
        )


def _rule_files(exclusion: ExclusionKeys, modules: UserModules) -> list[str]:
    key, names = "exclusion.extra_rules", exclusion.extra_rules or []
    if names and exclusion.rules != "calibrated":
        raise ScenarioError(key, 'go only with rules = "calibrated"; remove one of the two')
    for name in names:
        if "holds" not in outline_at(key, name, modules):
            raise ScenarioError(key, f"{name} is no rule; add def holds(state, machine)")
    return names


def _check_noises(keys: FleetKeys, arms: int, modules: UserModules) -> list[str | None]:
    """Check that each noise fits the number of arms, and list users' own attacks."""
    noises: dict[str, Noise | None] = {f"machines.{m.id}.noise": m.noise for m in keys.machines}
    noises |= {f"faults.{n}.noise": fault.noise for n, fault in enumerate(keys.faults)}
    for key, noise in noises.items():
        try:
            if noise is not None:
                noise.check(arms)
                noise.locate(modules)
        except ValueError as error:
            raise ScenarioError(key, str(error)) from None
    return [noise.attack for noise in noises.values() if noise and noise.is_custom]


def _check_readmissions(keys: FleetKeys) -> None:
    places = [f"faults.{n}.do" for n, fault in enumerate(keys.faults) if fault.do == "readmit"]
    if keys.exclusion.readmit_after:
        places.append("exclusion.readmit_after")
    if places and keys.exclusion.rules != "calibrated":
        raise ScenarioError(
            places[0],
            f'only rules = "calibrated" can readmit, not "{keys.exclusion.rules}"; '
            "remove it or change exclusion.rules",
        )


def _check_paper_keys(exclusion: ExclusionKeys) -> None:
    for key in ("eta_factor", "zeta_factor", "lines"):
        if exclusion.rules != "paper" and getattr(exclusion, key) is not None:
            raise ScenarioError(
                f"exclusion.{key}",
                f'goes only with rules = "paper", not "{exclusion.rules}"; '
                "remove it or change exclusion.rules",
            )


def _resolve(
    keys: FleetKeys, machines: Collection[MachinePlan], arms: int, folder: Path, *, hardware: bool
) -> Document:
    """The scenario with every default spelled out, those that depend on other keys too."""
    devices = any(entry.is_device for entry in keys.machines)
    own_arms = any(entry.arms for entry in keys.machines)
    same_arms = keys.exclusion.same_arms
    if same_arms is None:
        same_arms = not (own_arms or (keys.trace and arms > 1))
    real = devices or keys.in_order or bool(keys.trace and same_arms)
    given = keys.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude={"seed"})
    for entry, table in zip(keys.machines, given.get("machines", ()), strict=True):
        program = _program(entry, folder)  # the run folder's copy of the scenario must find it too
        if program.build:
            table["build"] = str(program.build)
        elif program.command and not program.image:
            table["cwd"] = str(program.cwd)
    return {
        **given,
        "batch": keys.batch or (1 if keys.round_s else keys.exclusion.check_every),
        "round_s": keys.round_s,
        "read_s": keys.read_s,
        "deadline_s": keys.deadline_s,
        "start_timeout_s": keys.start_timeout_s or (600.0 if hardware else Timing.start_timeout_s),
        "policy": {
            "name": keys.policy.name,
            **budget_defaults(keys),
            **defaults(keys.policy.name),
            **given.get("policy", {}),
        },
        "exclusion": {
            "honest": _honest(keys, machines, real=real),
            "same_arms": same_arms,
            "tolerance": 0.05 if devices or keys.trace else 0.0,
            "allow_drift": devices or keys.in_order or bool(keys.drift),
            **keys.exclusion.model_dump(exclude_none=True),
        },
    }


def _honest(keys: FleetKeys, machines: Collection[MachinePlan], *, real: bool) -> int:
    """h, or a majority where rewards may be false, since h liars could exclude honest machines."""
    if (keys.exclusion.honest or 0) > len(machines):
        raise ScenarioError(
            "exclusion.honest", f"is above the number of machines, {len(machines):,}; lower it"
        )
    majority = len(machines) // 2 + 1
    bandits = [machine.bandit for machine in machines if machine.bandit]
    may_lie = real or any(noise.falsifies for bandit in bandits for _, noise in bandit.noises)
    if may_lie and sum(not machine.faulty for machine in machines) >= majority:
        return max(keys.h, majority)
    return keys.h


def _agent(
    resolved: Document,
    seed: int,
    machines: tuple[str, ...],
    devices: frozenset[str],
    arms: tuple[str, ...],
    policy: Policy,
) -> AgentSettings:
    return AgentSettings(
        seed=seed,
        rounds=resolved["rounds"],
        h=resolved["h"],
        machines=machines,
        devices=devices,
        arms=arms,
        policy=policy,
        exclusion=Exclusion(**resolved["exclusion"], c1=c1(resolved["policy"]["lambda"])),
        batch=resolved["batch"],
        timing=Timing(**{field.name: resolved[field.name] for field in fields(Timing)}),
    )


def _expect(keys: ExpectKeys, named: Mapping[str, list[str]], *, devices: bool) -> Expect:
    for key in "excluded", "active", "caught_within", "back_within":
        for name in getattr(keys, key) or ():
            if name not in named:
                fix = suggest(name, named)
                raise ScenarioError(f"expect.{key}", f'there is no machine "{name}"; {fix}')
    if devices and keys.max_regret is not None:
        raise ScenarioError("expect.max_regret", "a fleet with devices has no regret; remove it")

    def ids(names: list[str] | None) -> tuple[str, ...] | None:
        return None if names is None else tuple({id: 0 for name in names for id in named[name]})

    def by_id(limits: dict[str, int] | None) -> dict[str, int] | None:
        return {id: most for name, most in (limits or {}).items() for id in named[name]} or None

    excluded, active = ids(keys.excluded), ids(keys.active)
    if both := set(excluded or ()) & set(active or ()):
        raise ScenarioError("expect.active", f'"{min(both)}" is also in excluded; remove one')
    return Expect(
        excluded=excluded,
        active=active,
        max_regret=keys.max_regret,
        max_missed=keys.max_missed,
        caught_within=by_id(keys.caught_within),
        back_within=by_id(keys.back_within),
    )
