"""The agent's journal, kept in the run's database."""

import zlib
from collections.abc import Iterator, Sequence

from pydantic_core import from_json, to_json

from banditfleet.record.database import Database
from banditfleet_agent.journal import Batch, Event, Opening, Share
from banditfleet_core.errors import InputError
from banditfleet_machines.emulated import injected_noise


class SqliteJournal:
    """A batch is one row of compressed JSON: `[absent, returned, shares]`."""

    def __init__(self, database: Database, machines: Sequence[str]) -> None:
        self._database = database
        self._machines = machines
        self._injected = {machine: injected_noise(memo) for machine, memo in self.memos().items()}

    def batches(self) -> Iterator[Batch]:
        for first, last, data in self._database.rows("SELECT * FROM batches ORDER BY first"):
            try:
                absent, returned, shares = from_json(zlib.decompress(data))
                opening = Opening(first, last, tuple(absent), tuple(returned))
                batch = Batch(opening, [Share(*share) for share in shares])
            except (zlib.error, ValueError, TypeError):
                raise InputError(
                    f"{self._database.path} is damaged: rounds {first} to {last} cannot be read."
                ) from None
            yield batch

    def memos(self) -> dict[int, str | None]:
        return dict(self._database.rows("SELECT machine, memo FROM memos"))

    def unfinished(self) -> Opening | None:
        if (opening := self._database.get("opening")) is None:
            return None
        first, last, absent, returned = opening
        if list(self._database.rows("SELECT 1 FROM batches WHERE first = ?", first)):
            return None
        return Opening(first, last, tuple(absent), tuple(returned))

    def write_opening(self, opening: Opening) -> None:
        self._database.set("opening", opening)

    def write_batch(self, batch: Batch, memos: dict[int, str | None]) -> None:
        first, last, absent, returned = batch.opening
        data = zlib.compress(to_json([absent, returned, [list(s) for s in batch.shares]]), level=1)
        self._database.execute("INSERT INTO batches VALUES (?, ?, ?)", first, last, data)
        for machine, memo in memos.items():
            self._database.execute("REPLACE INTO memos VALUES (?, ?)", machine, memo)
            self._note_injection(machine, memo, batch.opening)

    def write_events(self, events: Sequence[Event]) -> None:
        self._database.write_events(events)

    def commit(self) -> None:
        self._database.commit()

    def _note_injection(self, machine: int, memo: str | None, opening: Opening) -> None:
        """An injection goes past the agent, but the machine's memo shows when it took effect."""
        injected = injected_noise(memo)
        if injected and injected != self._injected.get(machine) and injected[0] >= opening.first:
            noise = injected[1].model_dump(exclude_defaults=True, mode="json")
            text = f"its noise is now {describe_noise(noise):.200}"
            event = Event(injected[0] - 1, "injected", self._machines[machine], text, noise)
            self.write_events([event])
        self._injected[machine] = injected


def describe_noise(noise: dict[str, object]) -> str:
    settings = [f"{key} = {value}" for key, value in noise.items() if key != "kind"]
    return ", ".join([str(noise.get("kind", "honest")), *settings])
