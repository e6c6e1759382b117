"""Who is in the fleet, and what each machine pulls."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import cast

from banditfleet.scenario.faults import SERVICES, Fault
from banditfleet.scenario.keys import FleetKeys, MachineKeys
from banditfleet.scenario.mistakes import ScenarioError
from banditfleet.scenario.names import check_name, members, suggest
from banditfleet.scenario.plans import MachinePlan
from banditfleet.scenario.trace import Trace
from banditfleet_core.limits import MAX_MACHINES
from banditfleet_machines.emulated import BanditSettings
from banditfleet_machines.noise import Noise
from banditfleet_machines.rewards import Bernoulli, Rewards


def entries_by_machine(keys: FleetKeys, trace: Trace | None) -> dict[str, MachineKeys]:
    """Every machine in order, with the entry that describes it. A trace's machines come first."""
    replayed = trace.rewards if trace else {}
    listed = {id: MachineKeys.model_construct(id=id) for id in replayed}
    taken: set[str] = set()
    for entry in keys.machines:
        key = f"machines.{entry.id}"
        ids = members(entry.id, entry.count)
        _check_entry(entry, key, longest=ids[-1])
        if twice := taken.intersection([entry.id, *ids]):
            raise ScenarioError(key, f'the id "{min(twice)}" is used twice; rename one of the two')
        taken.update(ids, [entry.id])
        for id in ids:
            if trace and id not in replayed and not entry.device:
                fix = "it is omitted" if id in trace.omitted else suggest(id, replayed)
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


def _check_entry(entry: MachineKeys, key: str, longest: str) -> None:
    try:
        check_name(longest)
    except ValueError as error:
        raise ScenarioError(key, str(error)) from None
    for name, value in (("noise", entry.noise), ("link", entry.link)):
        if entry.device and value is not None:
            raise ScenarioError(f"{key}.{name}", "cannot be emulated on a real device; remove it")


def arm_names(keys: FleetKeys, trace: Trace | None) -> tuple[str, ...]:
    if trace:
        return trace.arms
    if keys.arms is None:
        raise ScenarioError(
            "arms", 'is missing; add means such as arms = [0.9, 0.5], or trace = "file.csv"'
        )
    if not isinstance(keys.arms, int) and isinstance(keys.arms[0], float):
        return tuple(map(str, range(len(keys.arms))))
    if not all(entry.device for entry in keys.machines):
        raise ScenarioError(
            "arms",
            "emulated machines need means, such as [0.9, 0.5] with no quotes. "
            "A count or names will do only if every machine is a device",
        )
    names = [str(arm) for arm in (range(keys.arms) if isinstance(keys.arms, int) else keys.arms)]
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
    custom_policy: str | None,
    folder: Path,
) -> dict[str, MachinePlan]:
    emulated = [id for id, entry in entries.items() if not entry.device]
    if keys.drift and (trace or not emulated):
        raise ScenarioError("drift", "applies only to emulated machines with arms; remove it")
    rewards: Mapping[str, Rewards] = trace.rewards if trace else {}
    if emulated and not trace:
        rewards = dict.fromkeys(emulated, _bernoulli(keys))
    honest = Noise()
    changes: dict[str, dict[int, Noise]] = defaultdict(dict)
    for fault in faults:
        if fault.noise is not None:
            changes[fault.target][fault.at] = fault.noise
    bandits = {
        id: BanditSettings(
            rewards=rewards[id],
            noises=((0, entries[id].noise or honest), *changes[id].items()),
            custom_policy=custom_policy,
            policy_options=keys.policy.options,
            folder=folder,
        )
        for id in emulated
    }
    return {id: MachinePlan(id, bandits.get(id), entry.link) for id, entry in entries.items()}


def _bernoulli(keys: FleetKeys) -> Bernoulli:
    assert isinstance(keys.arms, list)
    starts = [1]
    for position, change in enumerate(keys.drift):
        if len(change.arms) != len(keys.arms):
            raise ScenarioError(
                f"drift.{position}.arms",
                f"lists {len(change.arms)} means; give one for each of the {len(keys.arms)} arms",
            )
        if change.at < starts[-1]:
            raise ScenarioError(
                f"drift.{position}.at", "must be later than the entry before; put them in order"
            )
        starts.append(change.at + 1)
    return Bernoulli(tuple(starts), [cast(list[float], keys.arms), *(c.arms for c in keys.drift)])
