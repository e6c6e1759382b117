"""Rebuilds a fleet's agent from its record: the snapshot, then the batches and changes since."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from banditfleet.record.connections import DamagedError
from banditfleet.record.database import Database
from banditfleet.record.snapshots import read_snapshot, size_of, write_snapshot
from banditfleet.record.tables import START
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.summary import Scorekeeper
from banditfleet_agent import roster
from banditfleet_agent.agent import Agent
from banditfleet_agent.events import Convicted, Event, Unreachable
from banditfleet_agent.evidence import start_period
from banditfleet_agent.journal import Batch
from banditfleet_agent.saving import Saved
from banditfleet_agent.settings import AgentSettings

# The work that a resume would have to repeat is counted in pulls. A snapshot is due after about
# 0.1 s of it. A large snapshot costs more to write, and so is due only after more work.
WORK_BETWEEN_SNAPSHOTS = 30_000
_WORK_OF_AN_ENTRY = 10
_BYTES_FOR_A_PULL = 10


class EarlierRules:
    """Replays the rounds up to `until`, which an earlier release judged by its own rules.

    There the agent decides nothing, and takes its verdicts from the recorded events. Those pulls
    are no evidence for today's rules, and their failed reads stay out of each policy's history.
    """

    def __init__(self, until: int = 0, events: Iterable[Event] = ()) -> None:
        self.until = until
        self._verdicts: dict[int, list[Event]] = defaultdict(list)
        self._lost: set[tuple[int, str | None]] = set()
        for event in events:
            if isinstance(event, Convicted):
                self._verdicts[event.round].append(event)
            elif isinstance(event, Unreachable):
                self._lost.add((event.round, event.machine))

    def replay(self, agent: Agent, batch: Batch) -> None:
        first, last = batch.header[:2]
        agent.apply_header(batch.header)
        agent.add_batch(batch)
        # Under those rules, failed reads could make a machine unreachable in any batch.
        for entry in batch.entries:
            lost = (first - 1, agent.settings.machines[entry.machine]) in self._lost
            if lost and not agent.roster.unreachable[entry.machine]:
                roster.mark_silent(agent.roster, entry.machine)
        if agent.check_is_due or last == self.until:
            agent.evidence.new_failures[:] = 0
            start_period(agent.evidence)
        if agent.check_is_due:
            agent.finish_check(self._verdicts.get(last, ()))
        if last == self.until:
            agent.rules.take_over()


class RebuiltAgent:
    """An agent and its scorekeeper, which are fed a run's batches and changes of scenario."""

    def __init__(
        self, plan: FleetPlan, earlier: EarlierRules, trials_after: int, last_round: int
    ) -> None:
        self.scorekeeper = Scorekeeper(plan)
        self._plan, self._earlier, self._last_round = plan, earlier, last_round
        self._trials_after = trials_after
        self._changes = 0  # how many of the plan's changes have been applied
        self.agent = Agent(self._settings())
        self._prepared: Agent | None = None

    def play(self, batch: Batch) -> list[Event]:
        """Returns the events that today's rules make of the batch."""
        self.take_changes()
        if self._prepared is not self.agent:
            self._prepared = self.agent
            self._prepare(self._last_round, live=False)
        self.scorekeeper.add(batch)
        if batch.header.last > self._earlier.until:
            return self.agent.replay(batch)
        self._earlier.replay(self.agent, batch)
        return []

    def _prepare(self, last_round: int, *, live: bool) -> None:
        rounds = last_round - self.agent.round
        self.agent.rules.prepare(rounds, live=live, binary=self._plan.may_be_binary)

    def take_changes(self, most: int | None = None) -> None:
        """Apply the changes of scenario that are due by now, up to `most` in the whole run."""
        changes = self._plan.changes[:most]
        while self._changes < len(changes) and changes[self._changes].round <= self.agent.round:
            self._changes += 1
            self.agent = self.agent.with_settings(self._settings())

    def save(self) -> Saved:
        saved = {"changes": self._changes, "agent": self.agent.save()}
        return saved | ({"pulled": self.scorekeeper.save()} if self._plan.has_truth else {})

    def restore(self, saved: Saved) -> None:
        if self._changes != saved["changes"]:
            self._changes = saved["changes"]
            self.agent = Agent(self._settings())
        self.agent.restore(saved["agent"])
        if self._plan.has_truth:
            self.scorekeeper.restore(saved["pulled"])

    def _settings(self) -> AgentSettings:
        """The settings that hold now, but with the user's modules from the latest plan.

        Only those modules have their data files beside them.
        """
        settings, latest = self._plan.history[self._changes][1].agent, self._plan.agent
        moved = {  # machines that share a policy must go on sharing it
            id(each): replace(each, own=replace(each.own, modules=latest.modules))
            for each in settings.policies.values()
            if each.own
        }
        policies = {name: moved.get(id(each), each) for name, each in settings.policies.items()}
        return replace(
            settings,
            trials_after=self._trials_after,
            recorded=latest.recorded,
            modules=latest.modules,
            policies=policies,
        )


class ResumedAgent(RebuiltAgent):
    """The agent as it was at the end of a record. As it plays on, this takes its snapshots."""

    def __init__(self, plan: FleetPlan, database: Database) -> None:
        self._database = database
        self._work = 0
        snapshot = read_snapshot(database)
        until = database.earlier_rules_until or 0
        events = database.events() if until and not snapshot else ()
        earlier = EarlierRules(until, events)
        super().__init__(plan, earlier, database.trials_after, database.last_round())
        if snapshot:
            try:
                self.restore(snapshot.saved)
            except (LookupError, ValueError, TypeError):
                raise DamagedError(database.path, "its snapshot does not fit its run") from None
        for batch in database.batches(snapshot.ends["batches"] if snapshot else START):
            self.play(batch)
            self._add_work(batch)
        self.take_changes()
        if plan.agent.recorded is None:
            self._prepare(plan.agent.rounds, live=True)
        self._work_due = max(WORK_BETWEEN_SNAPSHOTS, size_of(self.save()) // _BYTES_FOR_A_PULL)

    def observe(self, batch: Batch) -> None:
        """Count a newly played batch. The agent itself gets it from its coordinator."""
        self.scorekeeper.add(batch)
        self._add_work(batch)

    def snapshot_if_due(self) -> None:
        """Call it between two batches, once the first has been written with its events."""
        if self._work >= self._work_due:
            write_snapshot(self._database, self.save())
            self._work = 0

    def _add_work(self, batch: Batch) -> None:
        pulls = sum(len(entry.rounds) for entry in batch.entries)
        self._work += pulls + _WORK_OF_AN_ENTRY * (len(batch.entries) + 1)
