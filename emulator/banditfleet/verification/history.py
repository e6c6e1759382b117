"""What a fleet's run left behind, and the checker's own books on it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from banditfleet.scenario import FleetPlan
from banditfleet.summary import Summary
from banditfleet_agent.agent import MOST_NULLS_IN_A_ROW
from banditfleet_agent.evidence import Evidence
from banditfleet_agent.journal import Batch, Event, Share
from banditfleet_agent.rules import make_rules


@dataclass(frozen=True)
class History:
    """`batches` is called for each pass, so that a long run is never in memory all at once."""

    plan: FleetPlan
    batches: Callable[[], Iterable[Batch]]
    events: Sequence[Event]
    summary: Summary | None = None

    @property
    def verdicts(self) -> list[Event]:
        return [event for event in self.events if event.kind in ("excluded", "suspect")]


class Books:
    """Who could be selected, and what each machine reported, worked out from the record alone.

    This owes nothing to the agent's roster. Exclusions are taken from the recorded events.
    """

    def __init__(self, history: History) -> None:
        settings = history.plan.agent
        self.round = 0
        self.at_check = False
        self.evidence = Evidence(len(settings.machines), len(settings.arms))
        self.pool = set(range(len(settings.machines)))
        self.excluded: dict[int, int] = {}  # and after which round
        self.unreachable: set[int] = set()
        self.lost: list[int] = []  # those that the last batch made unreachable
        self._next_check = make_rules(settings).next_check
        self._nulls = [0] * len(settings.machines)
        self._exclusions: dict[int, list[int]] = defaultdict(list)
        numbers = {id: machine for machine, id in enumerate(settings.machines)}
        for event in history.verdicts:
            if event.kind == "excluded" and event.machine in numbers:
                self._exclusions[event.round].append(numbers[event.machine])

    def follow(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Each batch, at the moment when the agent had opened it and heard nothing yet."""
        for batch in batches:
            self.open(batch)
            yield batch
            self.count(batch)
            self.sentence()

    def open(self, batch: Batch) -> None:
        _, _, absent, returned = batch.opening
        self.unreachable.update(absent)
        self.unreachable.difference_update(returned)
        self.pool.update(returned)
        self.pool.difference_update(absent)

    def count(self, batch: Batch) -> None:
        """Afterwards the books hold what the rules saw, if a check follows this batch."""
        silent = [share.machine for share in batch.shares if not self._answered(share)]
        self.lost = [machine for machine in silent if machine not in self.unreachable]
        self.unreachable.update(self.lost)
        self.at_check = batch.opening.last == self._next_check(self.round)
        self.round = batch.opening.last

    def sentence(self) -> None:
        for machine in self._exclusions.get(self.round, ()):
            self.excluded.setdefault(machine, self.round)
        if self.at_check:
            self.pool.difference_update(self.excluded, self.unreachable)

    def _answered(self, share: Share) -> bool:
        if share.commands is None or share.rewards is None:
            return False
        self.evidence.record(share.machine, share.commands, share.rewards)
        answered, nulls = True, self._nulls[share.machine]
        for reward in share.rewards:
            nulls = nulls + 1 if reward is None else 0
            if nulls == MOST_NULLS_IN_A_ROW:
                answered, nulls = False, 0
        self._nulls[share.machine] = nulls
        return answered
