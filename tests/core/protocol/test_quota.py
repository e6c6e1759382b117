from hypothesis import given
from hypothesis import strategies as st

from banditfleet_core.protocol.quota import BURST_MESSAGES, Quota


@given(st.lists(st.tuples(st.integers(1, 500), st.integers(150, 60_000)), max_size=20))
def test_any_backlog_may_be_answered_at_once_with_every_message_duplicated(backlogs):
    quota = Quota()
    for requests, size in backlogs:
        for _ in range(requests):
            quota.ask(size)
        # The copies of one answer are spent before the next answer is credited.
        assert not any(quota.spend(4 * 6 * size, 0, messages=4) for _ in range(requests))


def test_a_hundred_unasked_messages_a_second_pass_and_more_do_not():
    steady, hasty = Quota(), Quota()
    assert not any(steady.spend(100, n / 100) for n in range(20_000))
    over = next(n for n in range(20_000) if hasty.spend(100, n / 200))
    assert abs(over - 2 * BURST_MESSAGES) <= 2


def test_large_messages_run_out_of_bytes():
    quota = Quota()
    assert [bool(quota.spend(480_000, 0)) for _ in range(9)] == [False] * 8 + [True]
