from collections import Counter, defaultdict
from math import comb

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet_agent.selection import position_of, select
from banditfleet_core.protocol import MAX_MACHINES, MAX_ROUNDS

pools = st.lists(st.integers(0, 99), unique=True, max_size=12)
keys = st.integers(0, 2**63 - 1)


def by_round(selection):
    rounds = defaultdict(list)
    for machine, own in selection.items():
        for round in own:
            rounds[round].append(machine)
    return rounds


@given(keys, pools, st.integers(1, 12), st.integers(1, 10**9 - 100))
def test_each_round_selects_h_machines_or_else_the_whole_pool(key, pool, h, first):
    selection = select(key, first, first + 70, pool, h)
    assert set(selection) <= set(pool)
    assert all(own and own == sorted(set(own)) for own in selection.values())
    sizes = {round: len(machines) for round, machines in by_round(selection).items()}
    assert sizes == (dict.fromkeys(range(first, first + 71), min(h, len(pool))) if pool else {})


@given(keys, pools, st.integers(1, 12), st.integers(1, 99))
def test_neither_the_batch_nor_the_pools_order_changes_a_round(key, pool, h, cut):
    parts = by_round(select(key, 1, cut, pool, h)) | by_round(select(key, cut + 1, 100, pool, h))
    assert parts == by_round(select(key, 1, 100, pool[::-1], h))


@pytest.mark.parametrize(("size", "h"), [(5, 1), (5, 2), (5, 3), (6, 3)])
def test_every_set_of_h_machines_is_as_likely(size, h):
    rounds, sets = 20_000, comb(size, h)
    seen = Counter(map(tuple, by_round(select(7, 1, rounds, range(size), h)).values()))
    assert len(seen) == sets
    chi_square = sum((times - rounds / sets) ** 2 / (rounds / sets) for times in seen.values())
    assert chi_square < sets + 4 * (2 * sets) ** 0.5


def test_numpy_makes_the_same_picks_as_the_loop_that_the_simulator_compiles(monkeypatch):
    def selections():
        fleets = (300, 7), (300, 240), (20_100, 10_050)  # the last needs a second page of draws
        return [select(2**62, 10**9 - 34, 10**9, range(size), h) for size, h in fleets]

    with_numpy = selections()
    monkeypatch.setattr("banditfleet_agent.selection._FEWEST_PICKS_FOR_NUMPY", 10**9)
    assert selections() == with_numpy


def test_no_two_draws_share_a_position_and_those_of_stored_runs_keep_theirs():
    rounds = 1, 2, 3, MAX_ROUNDS
    positions = {position_of(round, n) for round in rounds for n in range(MAX_MACHINES)}
    assert len(positions) == len(rounds) * MAX_MACHINES
    assert position_of(MAX_ROUNDS, 9_999) < position_of(1, 10_000)
    assert position_of(7, 9_999) == 79_999
