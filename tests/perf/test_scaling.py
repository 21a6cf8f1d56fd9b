"""The arithmetic of multiplexing, on readings whose truth is known."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler_daemon.collectors.perf import abi
from profiler_daemon.collectors.perf.counters import Tally
from profiler_daemon.collectors.perf.encoding import Encoding

CYCLES = Encoding("cycles", abi.Attr(0, 0), "cpu")
nanoseconds = st.just(0) | st.integers(0, 10**12)


@given(st.integers(0, 5), st.lists(st.tuples(nanoseconds, nanoseconds), max_size=20))
def test_a_steady_rate_is_recovered_or_absent(rate, intervals):
    tally = Tally([(CYCLES,)], one_thread=True)
    enabled = running = 0
    is_known = True
    for on, off in intervals:
        enabled, running = enabled + on + off, running + on
        is_known = on > 0 or (is_known and not off)
        expected = {"cycles": pytest.approx(rate * enabled)} if is_known else {}
        assert tally.update([(1, enabled, running, rate * running)]) == expected


@given(st.lists(st.tuples(nanoseconds, nanoseconds, nanoseconds), max_size=20))
def test_totals_never_fall_and_never_lie_below_the_raw_count(intervals):
    tally = Tally([(CYCLES,)], one_thread=False)
    enabled = running = value = total = 0
    for on, off, count in intervals:
        enabled, running, value = enabled + on + off, running + on, value + (count if on else 0)
        if found := tally.update([(1, enabled, running, value)]):
            assert found["cycles"] >= max(total, value)
            total = found["cycles"]


def test_each_interval_is_scaled_by_its_own_share():
    tally = Tally([(CYCLES,)], one_thread=True)
    assert tally.update([(1, 100, 100, 1000)]) == {"cycles": 1000}
    assert tally.update([(1, 200, 125, 1010)]) == {"cycles": 1040}
    assert tally.update([(1, 300, 125, 1010)]) == {}
    assert tally.uncounted == {"cycles": 100}


def test_a_thread_that_moves_between_kinds_of_core_is_not_multiplexed():
    groups = [(CYCLES._replace(pmu="cpu_core"),), (CYCLES._replace(pmu="cpu_atom"),)]
    tally = Tally(groups, one_thread=True)
    assert tally.update([(1, 100, 100, 300), (1, 100, 0, 0)]) == {"cycles": 300}
    assert tally.update([(1, 200, 130, 390), (1, 200, 70, 70)]) == {"cycles": 460}


def test_several_units_of_one_event_are_scaled_alone_then_added():
    unit = CYCLES._replace(name="reads", scale=64)
    assert Tally([(unit,), (unit,)], one_thread=False).update([(1, 100, 50, 1), (1, 100, 100, 3)]) == {"reads": 320}


def test_a_few_microseconds_on_a_counter_do_not_decide_a_whole_interval():
    tally = Tally([(CYCLES,)], one_thread=True)
    tally.update([(1, 6_000_000, 11_000, 0)])  # It ran only while the thread woke up, in the kernel.
    assert tally.update([(1, 72_000_000, 24_000_000, 24_000_000)]) == {"cycles": 72_000_000}
    assert tally.finish() == {}


@pytest.mark.parametrize("last_turn", [0, 10_000])
def test_the_wait_for_a_turn_at_the_end_is_estimated(last_turn):
    tally = Tally([(CYCLES,)], one_thread=True)
    tally.update([(1, 66_000_000, 22_000_000, 22_000_000)])
    tally.update([(1, 71_000_000, 22_000_000 + last_turn, 22_000_000)])
    assert tally.finish() == {"cycles": pytest.approx(71_000_000, rel=0.001)}
    assert tally.uncounted == {}


@pytest.mark.parametrize(("running", "wait"), [(0, 5_000_000), (1_000_000, 201_000_000)])
def test_an_event_that_never_ran_or_waited_too_long_stays_uncounted(running, wait):
    tally = Tally([(CYCLES,)], one_thread=True)
    tally.update([(1, running, running, running)])
    tally.update([(1, running + wait, running, running)])
    assert (tally.finish(), tally.uncounted) == ({}, {"cycles": wait})
