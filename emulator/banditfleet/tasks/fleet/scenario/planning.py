"""Turns a fleet scenario's keys into its plan.

`keys.py` checks each key by itself. Here are the checks and the defaults that depend on several
keys. The user's files are read, but none of their code runs.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, cast

from banditfleet.scenario.documents import Document
from banditfleet.scenario.errors import ScenarioError
from banditfleet.scenario.faults import SERVICES, Fault, FaultError, Targets, schedule
from banditfleet.scenario.plans import CLIENT_PLACEHOLDERS, Plan, Program
from banditfleet.scenario.trace import Options, Trace, read_trace
from banditfleet.tasks.fleet.scenario.keys import (
    ClientKeys,
    ExclusionKeys,
    ExpectKeys,
    FleetKeys,
    MachineKeys,
    PolicyKeys,
)
from banditfleet.tasks.fleet.scenario.plan import Expect, FleetPlan, MachinePlan
from banditfleet.tasks.fleet.scenario.telemetry import (
    check_outside_protocol,
    plan_telemetry,
    with_defaults,
)
from banditfleet_agent.settings import AgentSettings, Exclusion, MachinePolicy, Scale, Timing
from banditfleet_core.files import expanded
from banditfleet_core.names import check_name, members, suggest
from banditfleet_core.policies import POLICIES, POLICY_SETTINGS, Run, defaults, exploration
from banditfleet_core.policies.ct_ucb import c1
from banditfleet_core.protocol import MAX_MACHINES, MAX_ROUNDS
from banditfleet_core.protocol.messages import Policy
from banditfleet_core.usercode.calling import CLASS_NAME, FILE_NAME
from banditfleet_core.usercode.loading import UserModules
from banditfleet_core.usercode.policies import UserPolicy
from banditfleet_machines.emulated import BanditSettings
from banditfleet_machines.noise import Noise
from banditfleet_machines.rewards import Bernoulli, Gaussian, InOrder, Rewards
from banditfleet_machines.telemetry import PLACEHOLDER

KEYS = FleetKeys
MAX_MACHINE_ARMS = 1_000_000  # machines times arms: the size of the agent's evidence
_NARROWEST_RANGE = 1e-100


def make_plan(
    keys: FleetKeys, written: Document, seed: int, folder: Path, earlier: Plan | None
) -> FleetPlan:
    scale = _scale(keys)
    trace = _trace(keys, folder, earlier.trace if earlier else None)
    entries = _entries_by_machine(keys, trace)
    endless = keys.rounds is None and not (trace and trace.course)
    rounds = keys.rounds or (trace.course.steps if trace and trace.course else MAX_ROUNDS)
    if endless:
        _check_endless(keys)
    keys = with_defaults(keys, len(entries)).model_copy(update={"rounds": rounds})
    arms = _arm_names(keys, trace)
    _check_size(keys.h, len(entries), len(arms))
    devices = frozenset(id for id, entry in entries.items() if entry.is_device)
    folder = folder.resolve()
    programs = {id: _program(entry, folder) for id, entry in entries.items() if entry.is_program}
    hardware = devices.difference(programs)
    named = _machines_by_name(keys, entries)
    clients = _clients(keys, named, folder)
    targets = Targets(named | {id: [id] for id in clients}, devices, hardware, clients)
    try:
        listed = [Fault(**dict(fault)) for fault in keys.faults]
        faults = schedule(listed, rounds, targets)
    except FaultError as error:
        raise ScenarioError(*error.args) from None
    modules = earlier.modules.for_changed_scenario() if earlier else UserModules(folder)
    shared, policies = _plan_policies(keys, entries, len(arms), modules)
    attacks = _read_noises(keys, len(arms), modules)
    machines = _plan_machines(keys, entries, trace, faults, policies=policies, modules=modules)
    _check_paper_keys(keys.exclusion)
    _check_readmissions(keys)
    resolved = _resolve(keys, machines.values(), len(arms), folder, hardware=bool(hardware))
    agent = _agent(resolved, seed, tuple(entries), devices, arms, shared)
    if endless:
        del resolved["rounds"]
    readmissions = tuple((fault.at, fault.target) for fault in faults if fault.do == "readmit")
    # Each file or class that a machine runs, with the method that it needs if it is a class.
    code = dict.fromkeys(filter(None, attacks), "pull(self, command, history)")
    code |= {each.own.name: "command(self, history)" for each in policies.values() if each.own}
    agent = replace(
        agent,
        policies=policies,
        modules=modules,
        readmissions=readmissions,
        runs_user_code=bool(code),
        telemetry=bool(keys.telemetry),
        scale=scale,
    )
    files = [name for name in code if name.endswith(".py")] + _rule_files(keys.exclusion, modules)
    time_of = trace.course.clock(rounds) if trace and trace.course else None
    telemetry = plan_telemetry(keys, [id for id in entries if id not in devices], arms, time_of)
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
        programs=programs | clients,
        client_links={entry.id: entry.link for entry in keys.clients},
        telemetry=telemetry,
        expect=_expect(keys.expect, named, devices=bool(devices)),
    )


# The fleet as a whole


def _scale(keys: FleetKeys) -> Scale | None:
    """The readings' range and unit. Telemetry's range serves for a unit that has no other."""
    key, limits = "reward_range", keys.reward_range
    if keys.unit and not limits and keys.telemetry:
        key, limits = "telemetry.range", keys.telemetry.range
    if not limits:
        if keys.unit:
            fix = "add the readings that count as 0 and as 1, such as reward_range = [-40, 125]"
            raise ScenarioError("unit", f"needs a range; {fix}")
        return None
    low, high = limits
    if not _NARROWEST_RANGE < high - low < math.inf:
        raise ScenarioError(key, "must rise, as [-40, 125] does")
    return Scale(low, high, keys.unit or "")


def _trace(keys: FleetKeys, folder: Path, earlier: Trace | None) -> Trace | None:
    if keys.trace is None:
        if keys.omit:
            raise ScenarioError("omit", "leaves out machines of a trace, and there is no trace")
        for key in "columns", "in_order":
            if getattr(keys, key):
                raise ScenarioError(key, 'goes with a trace; add trace = "file.csv", or remove it')
        return None
    if keys.arms is not None:
        raise ScenarioError("arms", "a trace brings its own arms; remove either arms or trace")
    if not keys.trace or not keys.trace.isprintable():
        raise ScenarioError("trace", f"{keys.trace!r} is not a path; write / between folders")
    path = folder / expanded(keys.trace)
    low, high = keys.reward_range or (0.0, 1.0)
    columns = keys.columns.model_dump(exclude_none=True) if keys.columns else {}
    limits = (low, high) if keys.reward_range else None
    options = Options(tuple(keys.omit), columns, limits, keys.in_order)
    if earlier and (earlier.path, earlier.options) == (path.resolve(), options):
        return earlier
    return read_trace(path, options)


def _check_endless(keys: FleetKeys) -> None:
    """Only a fleet with a device or paced telemetry may leave `rounds` out, if nothing needs it."""
    if not (any(entry.is_device for entry in keys.machines) or (keys.telemetry and keys.round_s)):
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


def _program(entry: MachineKeys | ClientKeys, folder: Path) -> Program:
    build = folder / expanded(entry.build) if entry.build else None
    return Program(
        tuple(entry.command or ()), folder / expanded(entry.cwd or "."), entry.image, build
    )


def _check_program(entry: MachineKeys | ClientKeys, key: str) -> None:
    if entry.image and entry.build:
        raise ScenarioError(f"{key}.build", "makes an image of its own; remove image or build")
    if entry.cwd is not None and (entry.image or entry.build):
        raise ScenarioError(f"{key}.cwd", "is not for a container; set WORKDIR in its image")
    if entry.cwd is not None and not entry.command:
        raise ScenarioError(f"{key}.cwd", "goes only with a command; remove it")


def _clients(keys: FleetKeys, machines: Collection[str], folder: Path) -> dict[str, Program]:
    clients: dict[str, Program] = {}
    for entry in keys.clients:
        key, program = f"clients.{entry.id}", _program(entry, folder)
        if entry.id in (*clients, *SERVICES) or entry.id in machines:
            raise ScenarioError(key, f'the id "{entry.id}" is taken; rename the client')
        if not (entry.command or program.is_container):
            raise ScenarioError(key, 'add a command, such as command = ["node", "backend.js"]')
        reads = bool(keys.telemetry and entry.telemetry)
        if not (reads or entry.topics):
            raise ScenarioError(key, "has nothing to read or write; give it telemetry, or topics")
        _check_program(entry, key)
        for topic in entry.topics:
            check_outside_protocol(f"{key}.topics", topic)
        for name, text in entry.env.items():
            if (whole := PLACEHOLDER.fullmatch(text)) and whole[1] not in CLIENT_PLACEHOLDERS:
                fix = suggest(text, (f"{{{each}}}" for each in CLIENT_PLACEHOLDERS))
                raise ScenarioError(f"{key}.env.{name}", f"there is no {text:.100}; {fix}")
        texts = *program.command, *entry.env.values()
        if program.is_container and any("{folder}" in text for text in texts):
            raise ScenarioError(key, "a container has no {folder}; name a path in its image")
        clients[entry.id] = replace(
            program,
            is_client=True,
            reads_telemetry=reads,
            topics=tuple(entry.topics),
            env=entry.env,
        )
    return clients


def _check_size(h: int | None, machines: int, arms: int) -> None:
    if h is None:
        raise ScenarioError("h", "is missing; add it. The machines selected each round.")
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
    if names and exclusion.rules == "paper":
        raise ScenarioError(key, 'do not go with Algorithm 2; set rules = "calibrated" or "none"')
    for name in names:
        if "holds" not in _read_code(key, name, modules):
            raise ScenarioError(key, f"{name} is no rule; add def holds(state, machine)")
    return names


def _read_noises(keys: FleetKeys, arms: int, modules: UserModules) -> list[str | None]:
    """Check that each noise fits the number of arms. Read the user's own attacks, and list them."""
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
    if places and keys.exclusion.rules != "calibrated" and not keys.exclusion.extra_rules:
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
    """The scenario with its defaults filled in, including those that depend on other keys."""
    devices = any(entry.is_device for entry in keys.machines)
    own_arms = any(entry.arms for entry in keys.machines)
    same_arms = keys.exclusion.same_arms
    if same_arms is None:
        same_arms = not (own_arms or (keys.trace and arms > 1))
    drift = keys.exclusion.allow_drift
    if drift is None:
        drift = devices or keys.in_order or bool(keys.drift)
    has_real_readings = devices or keys.in_order or bool(keys.trace and same_arms)
    given = keys.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude={"seed"})
    entries: list[MachineKeys | ClientKeys] = [*keys.machines, *keys.clients]
    tables = [*given.get("machines", ()), *given.get("clients", ())]
    for entry, table in zip(entries, tables, strict=True):
        program = _program(entry, folder)  # absolute, so that a copy of the scenario finds it too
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
            **_budget_defaults(keys),
            **defaults(keys.policy.name),
            **given.get("policy", {}),
        },
        "exclusion": {
            "honest": _default_honest(keys, machines, has_real_readings=has_real_readings),
            "same_arms": same_arms,
            "tolerance": 0.05 if devices or keys.trace else 0.0,
            "allow_drift": drift,
            **keys.exclusion.model_dump(exclude_none=True, exclude={"trials"}),
            **_trials(keys.exclusion, arms, drift=drift),
        },
    }


def _trials(exclusion: ExclusionKeys, arms: int, *, drift: bool) -> dict[str, bool]:
    """The key `trials`, or nothing where there can be none."""
    needs = {
        "allow_drift = true": drift,
        'rules = "calibrated"': exclusion.rules == "calibrated",
        "two or more arms": arms > 1,
    }
    for what, holds in needs.items():
        if not holds:
            if exclusion.trials:
                raise ScenarioError("exclusion.trials", f"need {what}; remove trials, or add that")
            return {}
    return {"trials": exclusion.trials is not False}


def _default_honest(
    keys: FleetKeys, machines: Collection[MachinePlan], *, has_real_readings: bool
) -> int:
    """The default of `exclusion.honest`.

    It is h, or a majority where rewards may be false, since h machines that lie could otherwise
    get honest ones excluded.
    """
    if (keys.exclusion.honest or 0) > len(machines):
        raise ScenarioError(
            "exclusion.honest", f"is above the number of machines, {len(machines):,}; lower it"
        )
    assert keys.h
    majority = len(machines) // 2 + 1
    bandits = [machine.bandit for machine in machines if machine.bandit]
    may_lie = has_real_readings or any(
        noise.falsifies for bandit in bandits for _, noise in bandit.noises
    )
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


# Its machines: their ids, arms, rewards and noises


def _entries_by_machine(keys: FleetKeys, trace: Trace | None) -> dict[str, MachineKeys]:
    """Every machine in order, with the entry that describes it. A trace's machines come first."""
    replayed = trace.rewards if trace else {}
    listed = {id: MachineKeys.model_construct(id=id) for id in replayed}
    taken: set[str] = set()
    for entry in keys.machines:
        key = f"machines.{entry.id}"
        ids = members(entry.id, entry.count)
        _check_entry(entry, key, longest=ids[-1], replayed=trace is not None)
        if twice := taken.intersection([entry.id, *ids]):
            raise ScenarioError(key, f'the id "{min(twice)}" is used twice; rename one of the two')
        taken.update(ids, [entry.id])
        for id in ids:
            if trace and id not in replayed and not entry.is_device:
                fix = "it is omitted" if id in keys.omit else suggest(id, replayed)
                raise ScenarioError(key, f'the trace has no machine "{id}"; {fix}')
            listed[id] = entry
        if len(listed) > MAX_MACHINES:
            raise ScenarioError("machines", f"a fleet has at most {MAX_MACHINES:,}; remove some")
    if not listed:
        raise ScenarioError("machines", 'there are none; add [[machines]] with id = "a-name"')
    return listed


def _machines_by_name(keys: FleetKeys, ids: Collection[str]) -> dict[str, list[str]]:
    """The names that a fault or an expectation may use, each with the machines that it means.

    Those are each machine's id, and `x` for the group x-1, x-2 and so on. A group is found from
    the ids, so that it stays whole when an override gives one member its own entry.
    """
    groups = defaultdict(list)
    for entry in keys.machines:
        for id in members(entry.id, entry.count):
            group, _, number = id.rpartition("-")
            if number.isdigit() and group not in ("", *SERVICES):
                groups[group].append(id)
    return {**groups, **{id: [id] for id in ids}}


def _check_entry(entry: MachineKeys, key: str, *, longest: str, replayed: bool) -> None:
    try:
        check_name(longest)
    except ValueError as error:
        raise ScenarioError(key, str(error)) from None
    for name in ("arms", "noise") if entry.is_program else ("arms", "noise", "link"):
        if entry.is_device and getattr(entry, name) is not None:
            raise ScenarioError(f"{key}.{name}", "cannot be emulated on a real device; remove it")
    _check_program(entry, key)
    if replayed and entry.arms:
        raise ScenarioError(f"{key}.arms", "a trace brings each machine's arms; remove them")


def _arm_names(keys: FleetKeys, trace: Trace | None) -> tuple[str, ...]:
    if trace:
        return trace.arms
    own = {entry.id: entry.arms for entry in keys.machines if entry.arms}
    lacking = [entry.id for entry in keys.machines if not (entry.is_device or entry.arms)]
    if keys.arms is None and own and lacking:
        raise ScenarioError(
            "arms",
            f'is missing, and "{lacking[0]}" has none of its own as "{next(iter(own))}" has; '
            "give it some, or put arms at the top of the file, above the first [table]",
        )
    arms = keys.arms or next(iter(own.values()), None)
    if arms is None:
        raise ScenarioError(
            "arms", 'is missing; add means such as arms = [0.9, 0.5], or trace = "file.csv"'
        )
    count = arms if isinstance(arms, int) else len(arms)
    for id, means in own.items():
        _check_length(f"machines.{id}.arms", means, count)
    if not isinstance(arms, int) and isinstance(arms[0], float):
        return tuple(map(str, range(count)))
    if lacking:
        raise ScenarioError(
            "arms",
            "emulated machines need means, such as [0.9, 0.5] with no quotes. "
            "A count or names will do only if every machine is a device or has its own arms",
        )
    names = [str(arm) for arm in (range(arms) if isinstance(arms, int) else arms)]
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise ScenarioError("arms", f'"{name}" is listed twice; give each arm its own name')
    return tuple(names)


def _plan_machines(
    keys: FleetKeys,
    entries: Mapping[str, MachineKeys],
    trace: Trace | None,
    faults: Iterable[Fault],
    *,
    policies: Mapping[str, MachinePolicy],
    modules: UserModules,
) -> dict[str, MachinePlan]:
    emulated = [id for id, entry in entries.items() if not entry.is_device]
    for key, given in ("drift", bool(keys.drift)), ("reward_sd", keys.reward_sd is not None):
        if given and (trace or not emulated):
            raise ScenarioError(key, "applies only to emulated machines with arms; remove it")
    rewards: Mapping[str, Rewards] = trace.rewards if trace else _rewards_by_machine(keys)
    if trace and trace.course:
        steps, rounds = trace.course.rewards, cast(int, keys.rounds)
        rewards = {id: InOrder(steps[id], each.means, rounds) for id, each in trace.rewards.items()}
    honest = Noise()
    changes: dict[str, dict[int, Noise]] = defaultdict(dict)
    for fault in faults:
        if fault.noise is not None:
            changes[fault.target][fault.at] = fault.noise
    bandits = {
        id: BanditSettings(
            rewards=rewards[id],
            noises=((0, entries[id].noise or honest), *changes[id].items()),
            custom_policy=policies[id].own if id in policies else None,
            modules=modules,
        )
        for id in emulated
    }
    return {id: MachinePlan(id, bandits.get(id), entry.link) for id, entry in entries.items()}


def _rewards_by_machine(keys: FleetKeys) -> dict[str, Rewards]:
    """Machines with the same means share one object, and so one table in the simulator."""
    sources: dict[tuple[float, ...], Rewards] = {}
    rewards: dict[str, Rewards] = {}
    for entry in keys.machines:
        if entry.arms and keys.drift:
            raise ScenarioError(
                f"machines.{entry.id}.arms",
                "[[drift]] sets every machine's means, and would replace these; remove one of the "
                'two. Under drift, noise = { kind = "offset", by = 0.02 } sets a machine apart',
            )
        if not entry.is_device:
            means = tuple(entry.arms or cast(list[float], keys.arms))
            if means not in sources:
                sources[means] = _rewards(keys, means)
            rewards |= dict.fromkeys(members(entry.id, entry.count), sources[means])
    return rewards


def _rewards(keys: FleetKeys, first_means: Sequence[float]) -> Rewards:
    starts = [1]
    for position, change in enumerate(keys.drift):
        _check_length(f"drift.{position}.arms", change.arms, len(first_means))
        if change.at < starts[-1]:
            raise ScenarioError(
                f"drift.{position}.at", "must be later than the entry before; put them in order"
            )
        starts.append(change.at + 1)
    means = [first_means, *(change.arms for change in keys.drift)]
    if keys.reward_sd is None:
        return Bernoulli(starts, means)
    return Gaussian(starts, means, keys.reward_sd)


def _check_length(key: str, means: Sequence[float], arms: int) -> None:
    if len(means) != arms:
        raise ScenarioError(key, f"lists {len(means)} means; give one for each of the {arms} arms")


# Their policies


def _budget_defaults(keys: FleetKeys) -> dict[str, float]:
    """λ and α of ct-ucb's corruption budget."""
    paper = keys.exclusion.rules == "paper"
    return {"lambda": 2.0 if paper else 0.25, "alpha": 0.5 if paper else 0.0}


def _plan_policies(
    keys: FleetKeys, entries: Mapping[str, MachineKeys], arms: int, modules: UserModules
) -> tuple[Policy, dict[str, MachinePolicy]]:
    """The fleet's policy, and by machine, each policy that differs from it or is the user's own."""
    made: dict[str, MachinePolicy] = {}

    def plan(key: str, policy: PolicyKeys) -> MachinePolicy:
        given = _budget_defaults(keys) | defaults(policy.name)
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
    return shared.in_hello, policies


def _read_code(key: str, name: str, modules: UserModules) -> dict[str, Any]:
    """Read the code that this key names. For a file, return the names that it defines."""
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
    names = _read_code(f"{key}.name", name, modules)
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
