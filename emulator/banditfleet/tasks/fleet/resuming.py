"""From a fleet's record back to its agent: the snapshot, and then the batches and changes since."""

from dataclasses import replace

from banditfleet.record.checksums import START
from banditfleet.record.connections import DamagedError
from banditfleet.record.database import Database
from banditfleet.record.legacy import EarlierRounds, earlier_rounds
from banditfleet.record.snapshots import read_snapshot, size_of, write_snapshot
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.summary import Scorekeeper
from banditfleet_agent.agent import Agent
from banditfleet_agent.events import Event
from banditfleet_agent.journal import Batch
from banditfleet_agent.saving import Saved
from banditfleet_agent.settings import AgentSettings

# The work of replaying is counted in pulls. A snapshot is due after about 0.1 s of it, or once that
# is many times what the snapshot costs.
WORK_BETWEEN_SNAPSHOTS = 30_000
_WORK_OF_AN_ENTRY = 10
_BYTES_FOR_A_PULL = 10


class Replay:
    """An agent and its scorekeeper, which follow a run's batches through each of its plans."""

    def __init__(self, plan: FleetPlan, earlier: EarlierRounds, last_round: int) -> None:
        self.scorekeeper = Scorekeeper(plan)
        self._plan, self._earlier, self._last_round = plan, earlier, last_round
        self._changes = 0  # how many of them the agent has had
        self.agent = Agent(self._settings())
        self._prepared: Agent | None = None

    def play(self, batch: Batch) -> list[Event]:
        self.take_changes()
        if self._prepared is not self.agent:
            self._prepared = self.agent
            self.agent.rules.prepare(self._last_round - self.agent.round)
        self.scorekeeper.add(batch)
        return self._earlier.replay(self.agent, batch)

    def take_changes(self, most: int | None = None) -> None:
        """Those that were made after the agent's last round, among the run's first `most`."""
        changes = self._plan.changes[:most]
        while self._changes < len(changes) and changes[self._changes].round <= self.agent.round:
            self._changes += 1
            self.agent = self.agent.changed(self._settings())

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
        """An earlier plan runs the latest one's modules, which have their data beside them."""
        settings, latest = self._plan.history[self._changes][1].agent, self._plan.agent
        moved = {  # machines that share a policy must go on sharing it
            id(each): replace(each, own=replace(each.own, modules=latest.modules))
            for each in settings.policies.values()
            if each.own
        }
        policies = {name: moved.get(id(each), each) for name, each in settings.policies.items()}
        return replace(
            settings, recorded=latest.recorded, modules=latest.modules, policies=policies
        )


class Resumed(Replay):
    """Where a record ends. It goes on to take the snapshots, as the agent plays further."""

    def __init__(self, plan: FleetPlan, database: Database) -> None:
        self._database = database
        self._work = 0
        snapshot = read_snapshot(database)
        last = earlier_rounds(database) or 0
        events = database.events() if last and not snapshot else ()
        super().__init__(plan, EarlierRounds(last, events), database.last_round())
        if snapshot:
            try:
                self.restore(snapshot.saved)
            except (LookupError, ValueError, TypeError):
                raise DamagedError(database.path, "its snapshot does not fit its run") from None
        for batch in database.batches(snapshot.ends["batches"] if snapshot else START):
            self.play(batch)
            self._add_work(batch)
        self.take_changes()
        self._work_due = max(WORK_BETWEEN_SNAPSHOTS, size_of(self.save()) // _BYTES_FOR_A_PULL)

    def observe(self, batch: Batch) -> None:
        """A new batch, which the agent gets from its coordinator."""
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
