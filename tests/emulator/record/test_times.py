"""Which rounds of a paced run get a time, given when their requests were answered."""

from types import SimpleNamespace

import pytest

from banditfleet.record import times
from banditfleet.record.folder import claim
from banditfleet.record.times import PaceWriter, round_times
from banditfleet.scenario.loading import load
from banditfleet_agent.journal import Batch, BatchHeader, MachineBatch
from tests.support.devices import scenario

ROUND_S = 2.0


@pytest.fixture
def times_of(tmp_path, monkeypatch):
    clock = SimpleNamespace(time=lambda: clock.now)
    monkeypatch.setattr(times, "time", clock)

    def times_of(began, *, stood_s={}, late_until=None):  # noqa: B006
        """With `late_until`, the reply to round 2 is recorded only with that round."""
        with claim(tmp_path / "run", load(scenario(["porch"], round_s=ROUND_S))) as record:
            database, rounds = record.database, range(1, len(began) + 1)
            writer = PaceWriter(database, ROUND_S)
            for round, clock.now in zip(rounds, began, strict=True):
                writer.open()
                clock.now += 1 + stood_s.get(round, 0)
                writer.close(round, lasted_s=1)
                excused = (0,) if late_until and round == 2 else ()
                late = (MachineBatch(0, [2], [0], [0.5]),) if round == late_until else ()
                database.write_batch(Batch(BatchHeader(round, round), [], excused, late))
            database.commit()
            return list(map(round_times(database), rounds))

    return times_of


def test_a_standstill_between_rounds_moves_the_later_ones(times_of):
    assert times_of([100, 102, 144, 146]) == [100, 102, 144, 146]


def test_a_round_that_was_open_during_a_standstill_has_no_time(times_of):
    assert times_of([100, 102, 144, 146], stood_s={2: 40}) == [100, None, 144, 146]


def test_a_reply_that_is_merely_late_keeps_its_rounds_time(times_of):
    assert times_of([100, 102, 104.75, 106.75], late_until=4) == [100, 102, 104.75, 106.75]


def test_a_late_reply_from_beyond_a_standstill_does_not(times_of):
    assert times_of([100, 102, 104, 146], late_until=4) == [100, None, 104, 146]


def test_nor_does_one_that_came_in_the_very_round_that_stood_still(times_of):
    found = times_of([100, 102, 104, 146], stood_s={3: 40}, late_until=3)
    assert found == [100, None, None, 146]
