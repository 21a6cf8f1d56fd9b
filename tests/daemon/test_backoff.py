from hypothesis import given
from hypothesis import strategies as st

from profiler_daemon.backoff import Backoff


@given(st.integers(1, 10**9), st.integers(1, 10**11))
def test_delays_double_up_to_the_longest_and_begin_again_after_a_reset(first, longest):
    backoff = Backoff(first, longest)
    for _ in range(2):
        assert [backoff.next_delay() for _ in range(50)] == [min(first << n, longest) for n in range(50)]
        backoff.reset()


def test_delays_double_from_a_floor():
    backoff = Backoff(1, 60)
    assert [backoff.next_delay(at_least) for at_least in (0, 15, 15, 0, 100)] == [1, 15, 30, 60, 60]
