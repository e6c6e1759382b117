"""The scores against docs/internals/comparisons.md written out one stake at a time."""

import math
import random
from collections import Counter, defaultdict
from statistics import median_low

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import hypergeom

from banditfleet_agent.agent import Agent
from banditfleet_agent.comparison.pairs import smallest
from banditfleet_agent.comparison.peers import ABOVE, BEATEN, BELOW
from banditfleet_agent.comparison.scores import new_bets, new_scores, next_deposit
from banditfleet_agent.comparison.state import panel_quorum
from banditfleet_agent.journal import Batch, BatchHeader, MachineBatch
from banditfleet_core.streams import derive, uniform
from tests.support.numerics import agent_settings


class PlainScores:
    def __init__(self, settings):
        self.settings, self.tolerance = settings, settings.exclusion.tolerance
        self.arms = range(len(settings.arms))
        self.stakes, self.checks = defaultdict(lambda: [0.0] * 9), Counter()
        self.earnings = defaultdict(float)

    def check(self, last, pulls):
        """`pulls` has each machine's (round, command, reward) for every selection."""
        leaders = {i: max(self.arms, key=lambda k: self.earnings[i, k]) for i in pulls}
        draw = uniform(derive(self.settings.seed, "pairing"), last)
        drift, self.opened = self.settings.exclusion.allow_drift, set()
        firsts = self.first_attempts(pulls, last, draw)
        for i, j in ((i, j) for i in pulls for j in pulls if i != j):
            for k, theirs in [(c, d) for c in self.arms for d in {c, leaders[j]}]:
                if drift:
                    pairs = self.by_slot(firsts, i, k, j, theirs)
                else:
                    pairs = self.in_order(pulls[i], k, pulls[j], theirs, draw)
                for x, y, margin in pairs:
                    if theirs == k:
                        self.bet((i, j, BELOW, k), x, y, margin)
                    if theirs == k and drift:
                        self.bet((i, j, BELOW, len(self.arms)), x, y, margin)
                    if theirs == leaders[j]:
                        self.bet((i, j, BEATEN, k), x, y, None)
                    if (k, theirs) == (leaders[i], leaders[j]) and k != theirs:
                        self.bet((i, j, BEATEN, len(self.arms)), x, y, None)
        for i, k in ((i, k) for i in pulls for k in self.arms):
            earned = sum(reward or 0 for _, command, reward in pulls[i] if command == k)
            self.earnings[i, k] = 0.75 * self.earnings[i, k] + earned

    def in_order(self, own, k, other, theirs, draw):
        if draw < 0.5:
            fewer = min(len(own), len(other))
            own, other = own[len(own) - fewer :], other[len(other) - fewer :]
        xs = [reward for _, command, reward in own if command == k and reward is not None]
        ys = [reward for _, command, reward in other if command == theirs and reward is not None]
        return [(x, y, None) for x, y in zip(xs, ys, strict=False)]

    def first_attempts(self, pulls, last, draw):
        length = math.floor(len(pulls) / self.settings.h + 0.5)
        start = last - self.settings.period + 1 - math.floor(draw * length)
        firsts = defaultdict(dict)
        for machine, own in pulls.items():
            for round, command, reward in own:
                attempt = (None, None) if reward is None else (command, reward)
                firsts[(round - start) // length].setdefault(machine, attempt)
        return firsts

    def by_slot(self, firsts, i, k, j, theirs):
        for slot in firsts.values():
            (command, x), (other, y) = slot.get(i, (None, None)), slot.get(j, (None, None))
            if (command, other) == (k, theirs):
                rewards = [reward for command, reward in slot.values() if command == k]
                spread = median_low(abs(reward - median_low(rewards)) for reward in rewards)
                yield x, y, self.tolerance + 5 * spread + 1e-9 if len(rewards) >= 3 else None

    def bet(self, score, x, y, margin):
        if score not in self.opened:
            self.opened.add(score)
            self.checks[score] = u = self.checks[score] + 1
            deposit = 1 / math.log(u + math.e - 1) - 1 / math.log(u + math.e)
            self.stakes[score] = [w + deposit for w in self.stakes[score]]
        stakes = self.stakes[score]
        for s in range(8):
            stakes[s] *= 1 + 0.85 / 2.5**s * (y - x - self.tolerance) / (1 + self.tolerance)
        if margin is not None:
            stakes[8] *= 1.5 if y - x > margin and {x, y}.isdisjoint({0, 1}) else 0.5


def play_at_random(agent, chance, rewards):
    """One check's batches, with random commands and failed reads."""
    pulls = {machine: [] for machine in range(len(agent.settings.machines))}
    end = agent.round + agent.settings.period
    while agent.round < end:
        header = BatchHeader(agent.round + 1, chance.randint(agent.round + 1, agent.batch_limit))
        entries = []
        for machine, rounds in agent.open(header).items():
            commands = [chance.randrange(len(agent.settings.arms)) for _ in rounds]
            readings = [None if chance.random() < 0.1 else rewards(machine) for _ in rounds]
            entries.append(MachineBatch(machine, rounds, commands, readings))
            pulls[machine] += zip(rounds, commands, readings, strict=True)
        agent.close(Batch(header, entries))
    return pulls


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**31),
    size=st.sampled_from([(2, 1), (3, 3), (5, 3), (7, 2), (66, 40)]),
    arms=st.integers(1, 3),
    check_every=st.sampled_from([1, 16, 150]),
    drift=st.booleans(),
    tolerance=st.sampled_from([0.0, 0.05]),
    precise=st.sampled_from([0, 1, 100]),
)
def test_every_stake_is_as_the_manual_has_it(
    seed, size, arms, check_every, drift, tolerance, precise
):
    machines, h = size
    if machines > 64:
        check_every = 1
    keys = {"check_every": check_every, "allow_drift": drift, "tolerance": tolerance}
    # So short a run is not compiled unless it is large, and so small a δ convicts nobody.
    settings = agent_settings(
        machines, arms, h, rounds=600, delta=1e-9 if machines > 64 else 1e-90, **keys
    )
    agent, plain, chance = Agent(settings), PlainScores(settings), random.Random(seed)

    def rewards(machine):
        if machine < precise:  # in sixty-fourths, so that sums tie exactly or not at all
            return chance.randint(28, 32) / 64 + (machine == 0) / 4
        return float(chance.random() < 0.5)

    for _ in range(3):
        pulls = play_at_random(agent, chance, rewards)
        plain.check(agent.round, pulls)
    state = agent.rules.state
    expected = np.zeros(state.scores["w"].shape)
    seats = {peer: seat for seat, peer in enumerate(state.peers.tolist())}
    for (i, j, kind, k), stakes in plain.stakes.items():
        if j in seats:
            expected[i, kind * (arms + 1) + k, seats[j]] = stakes
        if machines > 64 and i in seats and kind == BELOW:
            expected[j, ABOVE * (arms + 1) + k, seats[i]] = stakes
    assert expected.any()
    np.testing.assert_allclose(state.scores["w"], expected, rtol=1e-5)


def test_the_deposits_add_up_to_less_than_1():
    bets = new_bets(2_000.0, 0.0)
    (score,) = new_scores((1,), bets)
    paid = math.fsum(next_deposit(bets, score) for _ in range(3_000))
    assert paid == pytest.approx(1 - 1 / math.log(3_000 + math.e))


@pytest.mark.parametrize(("machines", "honest"), [(65, 33), (100, 90), (1_000, 800), (100, 100)])
def test_the_panels_quorum_is_the_hypergeometric_tail(machines, honest):
    reaches = hypergeom(machines, machines - honest, 32).sf
    q = panel_quorum(machines, honest, 0.01 / 4)
    assert reaches(q - 1) <= 0.01 / 4 < reaches(q - 2)


@given(st.lists(st.sampled_from([0.0, 1.0]) | st.floats(0, 1), min_size=1), st.data())
def test_smallest(sample, data):
    rank = data.draw(st.integers(1, len(sample)))
    assert smallest(np.array([*sample, -1.0]), len(sample), rank) == sorted(sample)[rank - 1]
