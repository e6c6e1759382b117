from itertools import groupby

from hypothesis import given
from hypothesis import strategies as st

from banditfleet_agent.evidence import new_evidence, start_period
from banditfleet_agent.journal import MachineBatch
from banditfleet_agent.saving import arrays
from tests.support.numerics import agent_settings
from tests.support.scripted import pulls_of

REWARDS = st.sampled_from([None, 0.0, 1.0])


def test_a_failed_read_joins_the_record_only_after_the_check_and_never_the_totals():
    evidence = new_evidence(agent_settings(2, 3, 2))
    evidence.add([MachineBatch(1, [1, 2, 3, 4], [0, 2, 2, 1], [0.5, 1.0, 0.25, None])])
    assert evidence.record_counts.tolist() == [[0, 0, 0], [1, 0, 2]]
    start_period(evidence)
    assert evidence.record_counts.tolist() == [[0, 0, 0], [1, 1, 2]]
    assert evidence.counts.tolist() == [[0, 0, 0], [1, 0, 2]]
    assert evidence.sums.tolist() == evidence.record_sums.tolist() == [[0, 0, 0], [0.5, 0, 1.25]]
    assert (evidence.failures.tolist(), pulls_of(evidence, 1)) == ([0, 1], 4)


def test_rewards_are_added_one_by_one_whatever_the_batches():
    evidence = new_evidence(agent_settings(1, 1, 1))
    evidence.add([MachineBatch(0, [1], [0], [0.1])])
    evidence.add([MachineBatch(0, [2, 3], [0, 0], [0.2, 0.3])])
    assert evidence.sums[0, 0] == (0.1 + 0.2) + 0.3 != 0.1 + (0.2 + 0.3)


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 1), REWARDS), min_size=1, max_size=8), max_size=4)
)
def test_the_log_keeps_each_pull_and_equal_rewards_are_counted_across_batches(batches):
    evidence = new_evidence(agent_settings(1, 2, 1))
    for batch in batches:
        evidence.add([MachineBatch(0, range(1, len(batch) + 1), *zip(*batch, strict=True))])
    pulls = [pull for batch in batches for pull in batch]
    streaks = evidence.log.streaks[: evidence.log.size[0]]
    assert streaks["command"].repeat(streaks["length"]).tolist() == [c for c, _ in pulls]
    earned = groupby(reward for _, reward in pulls if reward is not None)
    repeats = [[0, 0], *([reward, len([*equal])] for reward, equal in earned)]
    assert evidence.repeats[0].tolist() == repeats[-1]


PULLS = st.lists(st.tuples(st.integers(0, 1), REWARDS), min_size=1, max_size=5)


@given(st.lists(st.dictionaries(st.integers(0, 3), st.none() | PULLS), max_size=3))
def test_each_machine_in_a_batch_is_counted_as_if_it_were_alone(batches):
    settings = agent_settings(4, 2, 4)
    together, alone = new_evidence(settings), new_evidence(settings)
    failed_in_a_row = [0] * 4
    for batch in batches:
        entries = [
            MachineBatch(m, [*range(1, len(pulls) + 1)], *zip(*pulls, strict=True))
            if pulls
            else MachineBatch(m, [1, 2])
            for m, pulls in batch.items()
        ]
        together.add(entries)
        for entry in entries:
            alone.add([entry])
            for reward in entry.rewards or ():
                so_far = failed_in_a_row[entry.machine]
                failed_in_a_row[entry.machine] = so_far + 1 if reward is None else 0
    assert together.failures_in_a_row.tolist() == failed_in_a_row
    for ours, theirs in (together, alone), (together.log, alone.log):
        for name, array in arrays(ours).items():
            assert array.tobytes() == getattr(theirs, name).tobytes(), name
