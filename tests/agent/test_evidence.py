from banditfleet_agent.evidence import Evidence


def test_a_missed_pull_leaves_the_record_alone():
    evidence = Evidence(2, 3)
    evidence.record(1, [0, 2, 2, 1], [0.5, 1.0, 0.25, None])
    assert evidence.counts.tolist() == [[0, 0, 0], [1, 0, 2]]
    assert evidence.sums.tolist() == [[0, 0, 0], [0.5, 0, 1.25]]


def test_rewards_are_added_one_by_one_whatever_the_batches():
    evidence = Evidence(1, 1)
    evidence.record(0, [0], [0.1])
    evidence.record(0, [0, 0], [0.2, 0.3])
    assert evidence.sums[0, 0] == (0.1 + 0.2) + 0.3 != 0.1 + (0.2 + 0.3)
