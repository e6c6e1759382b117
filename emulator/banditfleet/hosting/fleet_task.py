"""The fleet's task as an agent's host sees it: a conductor, its journal and its score."""

from collections import deque

from banditfleet.news import Progress
from banditfleet.record.database import Database
from banditfleet.record.journal import SqliteJournal, describe_noise
from banditfleet.scenario import Fault, FleetPlan
from banditfleet.scoring import Scorekeeper
from banditfleet.summary import Outcome, Summary
from banditfleet_agent.conductor import Conductor
from banditfleet_agent.journal import Batch, Event


class FleetTask:
    """Made by going through the record so far, so it serves a read-only database too."""

    def __init__(self, plan: FleetPlan, database: Database) -> None:
        self._plan, self._database = plan, database
        self._scorekeeper = Scorekeeper(plan)
        self._faults = deque[Fault]()
        journal = SqliteJournal(database, plan.machine_ids)
        self.conductor = Conductor(plan.agent, database.get("run"), journal, self._observe)
        self._faults += (fault for fault in plan.faults if fault.at >= self.round)

    @property
    def round(self) -> int:
        return self.conductor.agent.round

    @property
    def missing(self) -> set[str]:
        """The machines that were unreachable when the record ended."""
        return {self._plan.machine_ids[m] for m in self.conductor.agent.roster.unreachable}

    def progress(self) -> Progress:
        agent = self.conductor.agent
        return Progress(
            agent.round,
            self._plan.agent.rounds,
            [agent.roster.status(machine) for machine in range(len(self._plan.machines))],
            agent.evidence.counts.sum(axis=1).tolist(),
            agent.rules.standings(agent.evidence, agent.roster.excluded),
        )

    def summary(self, unfinished: Outcome) -> Summary:
        resumed_at = self._database.resumed_at()
        return self._scorekeeper.summarize(self.conductor.agent, unfinished, resumed_at)

    def _observe(self, batch: Batch) -> None:
        self._scorekeeper.add(batch)
        # A scheduled fault is recorded with the first round that it touched, and so only once.
        while self._faults and self._faults[0].at < batch.opening.last:
            self._database.write_events([fault_event(self._faults.popleft())])


def fault_event(fault: Fault) -> Event:
    text = fault.do if fault.for_s is None else f"{fault.do} for {fault.for_s:g} s"
    if fault.noise is not None:
        text += f" to {describe_noise(fault.noise.model_dump(exclude_defaults=True))}"
    return Event(fault.at, "fault", fault.target, text, {"do": fault.do})
