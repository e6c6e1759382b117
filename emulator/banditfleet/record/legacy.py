"""What it takes to open and resume the run folders of earlier releases. See docs/runs.md.

Formats 1 and 2 have no checksums, and were written under other exclusion rules, so their
verdicts are taken as recorded, up to `earlier_rounds`.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from banditfleet.record.connections import DamagedError
from banditfleet.scenario.loading import load
from banditfleet.scenario.plans import Plan
from banditfleet_agent import roster
from banditfleet_agent.events import Convicted, Event, Unreachable
from banditfleet_agent.evidence import start_check
from banditfleet_agent.journal import Batch

if TYPE_CHECKING:
    from banditfleet.record.database import Database
    from banditfleet_agent.agent import Agent

FORMAT = 3


def check_earlier_format(database: "Database") -> None:
    """Formats 1 and 2 have no checksums. This finds the damage that shows without them."""
    database.check_pages()
    path, due = database.path, 1
    for batch in database.batches():
        if batch.header.first != due:
            raise DamagedError(path, f"rounds {due} to {batch.header.first - 1} are missing")
        due = batch.header.last + 1
    if (opening := database.get("opening")) and opening[0] > due:
        raise DamagedError(path, f"rounds {due} to {opening[0] - 1} are missing")
    # An agent switched to the log just before it wrote `begun`, so that went into the log.
    with path.open("rb") as file:
        has_log = file.read(19).endswith(b"\2")
    if has_log and due == 1 and not database.get("begun") and not Path(f"{path}-wal").exists():
        raise DamagedError(path, f"its pulls are in {path.name}-wal, which is not beside it")


def earlier_rounds(database: "Database") -> int | None:
    """The last round played under the rules of formats 1 and 2. None if the run began later."""
    if database.format < 3:
        [(last,)] = database.query("SELECT coalesce(max(last), 0) FROM batches")
    elif (last := database.get("earlier_rounds")) is None:
        return None
    if not isinstance(last, int):
        raise DamagedError(database.path, f"{last!r:.20} is not a round")
    return last


def with_earlier_defaults(plan: Plan, recorded: Plan, database: "Database") -> Plan:
    """A default may have changed since an earlier release wrote it into the folder's scenario."""
    if earlier_rounds(database) is None or plan.task_name != recorded.task_name:
        return plan
    then, given = recorded.written.get("exclusion", {}), plan.written.get("exclusion", {})
    left_out = {"tolerance", "allow_drift"} & (then.keys() - given.keys())
    return load(plan, overrides={f"exclusion.{key}": then[key] for key in left_out})


def add_failed_reads(summary: dict[str, Any], plan: Plan, database: "Database") -> None:
    """A stored summary of format 1 or 2 did not count each machine's failed reads."""
    if database.format < 3 and summary.get("missed"):
        failed = [0] * len(plan.machine_ids)
        for batch in database.batches():
            for entry in batch.entries:
                failed[entry.machine] += (entry.rewards or []).count(None)
        for id, count in zip(plan.machine_ids, failed, strict=True):
            summary["machines"][id]["failed"] = count


class EarlierRounds:
    """Takes an agent through a record. Up to round `last`, it decides nothing: the events do.

    In those rounds a policy's record was the totals, to which a failed read added nothing. They
    are no evidence for today's rules, whose first check sees only the pulls after `last`.
    """

    def __init__(self, last: int = 0, events: Iterable[Event] = ()) -> None:
        self._last = last
        self._verdicts: dict[int, list[Event]] = defaultdict(list)
        self._lost: set[tuple[int, str | None]] = set()
        for event in events:
            if isinstance(event, Convicted):
                self._verdicts[event.round].append(event)
            elif isinstance(event, Unreachable):
                self._lost.add((event.round, event.machine))

    def replay(self, agent: "Agent", batch: Batch) -> list[Event]:
        """What today's rules make of the batch, which is nothing if it was judged before."""
        first, last = batch.header[:2]
        if last > self._last:
            return agent.replay(batch)
        agent.admit(batch.header)
        agent.count(batch)
        for entry in batch.entries:  # failed reads, too, could make a machine unreachable at once
            lost = (first - 1, agent.settings.machines[entry.machine]) in self._lost
            if lost and not agent.roster.unreachable[entry.machine]:
                roster.lose(agent.roster, entry.machine)
        if agent.check_is_due or last == self._last:
            agent.evidence.new_failures[:] = 0
            start_check(agent.evidence)
        if agent.check_is_due:
            agent.pass_check(self._verdicts.get(last, ()))
        if last == self._last:
            agent.rules.take_over()
        return []
