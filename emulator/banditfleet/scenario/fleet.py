"""From a fleet scenario's keys to its plan: the checks and defaults that span several keys."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

from banditfleet.files import expanded
from banditfleet.scenario.documents import Document
from banditfleet.scenario.faults import schedule
from banditfleet.scenario.keys import ExpectKeys, FleetKeys, PolicyKeys
from banditfleet.scenario.machines import (
    arm_names,
    entries_by_machine,
    machines_by_name,
    plan_machines,
)
from banditfleet.scenario.mistakes import ScenarioError
from banditfleet.scenario.names import suggest
from banditfleet.scenario.plans import Expect, FleetPlan
from banditfleet.scenario.trace import Trace, read_trace
from banditfleet_agent.settings import AgentSettings, Exclusion, Timing
from banditfleet_core.indices import POLICIES, c1, exploration
from banditfleet_core.messages import Policy
from banditfleet_machines.noise import CLASS_NAME, Noise

MAX_MACHINE_ARMS = 1_000_000  # machines times arms: the size of the agent's evidence


def plan_fleet(
    keys: FleetKeys, written: Document, seed: int, folder: Path, earlier: Trace | None
) -> FleetPlan:
    """`earlier` is a trace that has been read before, and is used again if it is the same."""
    trace = _trace(keys, folder, earlier)
    entries = entries_by_machine(keys, trace)
    arms = arm_names(keys, trace)
    _check_size(keys.h, len(entries), len(arms))
    devices = frozenset(id for id, entry in entries.items() if entry.device)
    named = machines_by_name(keys, entries)
    faults = schedule(keys, named, devices)
    own_policy = _custom_policy(keys.policy)
    attacks = _check_noises(keys, len(arms))
    resolved = _resolve(keys, devices=bool(devices))
    agent = _agent(resolved, seed, tuple(entries), devices, arms)
    folder = folder.resolve()
    return FleetPlan(
        seed=seed,
        fleet=keys.fleet,
        timing=agent.timing,
        folder=folder,
        written=written,
        resolved=resolved,
        trace=trace,
        classes=tuple(dict.fromkeys(filter(None, [own_policy, *attacks]))),
        agent=agent,
        machines=plan_machines(
            keys, entries, trace, faults, custom_policy=own_policy, folder=folder
        ),
        faults=faults,
        expect=_expect(keys.expect, named, devices=bool(devices)),
    )


def _trace(keys: FleetKeys, folder: Path, earlier: Trace | None) -> Trace | None:
    if keys.trace is None:
        if keys.omit:
            raise ScenarioError("omit", "leaves out machines of a trace, and there is no trace")
        return None
    if keys.arms is not None:
        raise ScenarioError("arms", "a trace brings its own arms; remove either arms or trace")
    if not keys.trace or not keys.trace.isprintable():
        raise ScenarioError("trace", f"{keys.trace!r} is not a path; write / between folders")
    path = folder / expanded(keys.trace)
    if earlier and (earlier.path, earlier.omitted) == (path.resolve(), tuple(keys.omit)):
        return earlier
    return read_trace(path, keys.omit)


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


def _custom_policy(policy: PolicyKeys) -> str | None:
    if CLASS_NAME.fullmatch(policy.name):
        return policy.name
    if policy.name not in POLICIES:
        fix = suggest(policy.name, POLICIES)
        raise ScenarioError(
            "policy.name", f'"{policy.name:.100}" is neither built in nor a "module:Class"; {fix}'
        )
    if policy.options:
        raise ScenarioError("policy.options", 'go only with your own "module:Class"; remove them')
    return None


def _check_noises(keys: FleetKeys, arms: int) -> list[str | None]:
    """Check that each noise fits the number of arms, and list users' own attacks."""
    noises: dict[str, Noise | None] = {f"machines.{m.id}.noise": m.noise for m in keys.machines}
    noises |= {f"faults.{n}.noise": fault.noise for n, fault in enumerate(keys.faults)}
    for key, noise in noises.items():
        try:
            if noise is not None:
                noise.check(arms)
        except ValueError as error:
            raise ScenarioError(key, str(error)) from None
    return [noise.attack for noise in noises.values() if noise and noise.is_custom]


def _resolve(keys: FleetKeys, *, devices: bool) -> Document:
    """The scenario with every default spelled out, those that depend on other keys too."""
    paper = keys.exclusion.rules == "paper"
    drift = devices or bool(keys.drift)
    given = keys.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude={"seed"})
    return {
        **given,
        "batch": keys.batch or (1 if keys.round_s else keys.exclusion.check_every),
        "round_s": keys.round_s,
        "read_s": keys.read_s,
        "deadline_s": keys.deadline_s,
        "start_timeout_s": keys.start_timeout_s or (600.0 if devices else Timing.start_timeout_s),
        "policy": {
            "name": keys.policy.name,
            "lambda": 2.0 if paper else 0.25,
            "alpha": 0.5 if paper else 0.0,
            **given.get("policy", {}),
        },
        "exclusion": {
            "tolerance": 0.05 if drift or keys.trace else 0.0,
            "allow_drift": drift,
            **keys.exclusion.model_dump(exclude_none=True),
        },
    }


def _agent(
    resolved: Document,
    seed: int,
    machines: tuple[str, ...],
    devices: frozenset[str],
    arms: tuple[str, ...],
) -> AgentSettings:
    policy = resolved["policy"]
    name = policy["name"] if policy["name"] in POLICIES else "custom"
    level = exploration(
        name,
        lambda_=policy["lambda"],
        alpha=policy["alpha"],
        rounds=resolved["rounds"],
        machines=len(machines),
        arms=len(arms),
        delta=resolved["exclusion"]["delta"],
    )
    return AgentSettings(
        seed=seed,
        rounds=resolved["rounds"],
        h=resolved["h"],
        machines=machines,
        devices=devices,
        arms=arms,
        policy=Policy.model_validate({"name": name, "exploration": level}),
        exclusion=Exclusion(**resolved["exclusion"], c1=c1(policy["lambda"])),
        batch=resolved["batch"],
        timing=Timing(**{field.name: resolved[field.name] for field in fields(Timing)}),
    )


def _expect(keys: ExpectKeys, named: Mapping[str, list[str]], *, devices: bool) -> Expect:
    for key, names in (("excluded", keys.excluded), ("caught_within", keys.caught_within)):
        for name in names or ():
            if name not in named:
                fix = suggest(name, named)
                raise ScenarioError(f"expect.{key}", f'there is no machine "{name}"; {fix}')
    if devices and keys.max_regret is not None:
        raise ScenarioError("expect.max_regret", "a fleet with devices has no regret; remove it")
    excluded = tuple(dict.fromkeys(id for name in keys.excluded or () for id in named[name]))
    within = {id: most for name, most in (keys.caught_within or {}).items() for id in named[name]}
    return Expect(
        excluded=None if keys.excluded is None else excluded,
        max_regret=keys.max_regret,
        max_missed=keys.max_missed,
        caught_within=within or None,
    )
