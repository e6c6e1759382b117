"""From `[[machines]]` and a trace to each machine's plan: its id, arms, rewards and noises."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import cast

from banditfleet.scenario.errors import ScenarioError
from banditfleet.scenario.faults import SERVICES, Fault
from banditfleet.scenario.trace import Trace
from banditfleet.tasks.fleet.scenario.keys import (
    FleetKeys,
    MachineKeys,
)
from banditfleet.tasks.fleet.scenario.plan import MachinePlan
from banditfleet_agent.settings import MachinePolicy
from banditfleet_core.names import check_name, members, suggest
from banditfleet_core.protocol import MAX_MACHINES
from banditfleet_core.usercode.loading import UserModules
from banditfleet_machines.emulated import BanditSettings
from banditfleet_machines.noise import Noise
from banditfleet_machines.rewards import Bernoulli, Gaussian, InOrder, Rewards


def entries_by_machine(keys: FleetKeys, trace: Trace | None) -> dict[str, MachineKeys]:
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


def machines_by_name(keys: FleetKeys, ids: Collection[str]) -> dict[str, list[str]]:
    """What a fault or an expectation may name: each machine, and `x` for x-1, x-2 and so on.

    Going by the names keeps a group whole when an override gives one member its own entry.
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
    if entry.image and entry.build:
        raise ScenarioError(f"{key}.build", "makes an image of its own; remove image or build")
    if entry.cwd is not None and (entry.image or entry.build):
        raise ScenarioError(f"{key}.cwd", "is not for a container; set WORKDIR in its image")
    if entry.cwd is not None and not entry.command:
        raise ScenarioError(f"{key}.cwd", "goes only with a command; remove it")
    if replayed and entry.arms:
        raise ScenarioError(f"{key}.arms", "a trace brings each machine's arms; remove them")


def arm_names(keys: FleetKeys, trace: Trace | None) -> tuple[str, ...]:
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


def plan_machines(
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
