from hypothesis import given
from hypothesis import strategies as st

from profiler_daemon.capture.plan import STOCK_LEAD, Plan, Rank, Sighting
from profiler_daemon.capture.request import CaptureRequest
from profiler_daemon.units import MILLISECOND, MINUTE, SECOND

NOW = 1000 * SECOND


def seen(step, step_ns=100 * MILLISECOND, at=NOW, age=0, job="7", kind="attached"):
    return Sighting(Rank("key", 1, 0, kind, job, None, step, step_ns, age), at)


def plan(sightings, **asked):
    return Plan(CaptureRequest(**asked), sightings, NOW, SECOND)


@given(
    st.integers(MILLISECOND, 5 * MINUTE),
    st.lists(st.tuples(st.integers(0, SECOND // 2), st.integers(0, 2 * SECOND)), min_size=1, max_size=8),
    st.integers(1, 50),
)
def test_all_ranks_get_one_step_that_none_can_have_reached(step_ns, delays, multiple):
    """The job began at time 0. Each rank's last report, and each host's answer, is of another age."""
    sightings = []
    for reported, asked in delays:
        step = (NOW - asked - reported) // step_ns
        sightings.append(seen(step, step_ns, NOW - asked, NOW - asked - step * step_ns))
    made = plan(sightings, step_multiple=multiple)
    requests = [made.request(each, 0) for each in sightings]
    ((first, _),) = {(each.start_step, each.steps) for each in requests}
    assert first % multiple == 0
    assert first * step_ns > NOW + SECOND
    assert all(first * step_ns - NOW < each.timeout for each in requests)


def test_a_duration_becomes_one_number_of_steps():
    sightings = [seen(50, 90 * MILLISECOND), seen(50, 300 * MILLISECOND)]
    assert [plan(sightings, duration=SECOND).request(each, 0).steps for each in sightings] == [4, 4]


def test_a_start_time_becomes_a_step():
    assert plan([seen(50)], start_at=NOW + 5 * SECOND).request(seen(50), 0).start_step in range(100, 104)


def test_without_steps_the_start_is_one_time_on_each_hosts_clock():
    made = plan([seen(None, kind="stock")])
    starts = [made.request(seen(None), offset).start_at - offset for offset in (-MINUTE, 0, 3)]
    assert starts == [NOW + STOCK_LEAD + SECOND] * 3


def test_unrelated_processes_do_not_wait_for_each_other():
    sightings = [seen(10), seen(90_000), seen(12, job="8")]
    assert [plan(sightings).request(each, 0).start_step for each in sightings] == [22, 90_012, 24]


def test_a_latecomer_joins_only_before_the_start():
    made = plan([seen(10)])
    assert made.request(seen(12, at=NOW + SECOND // 5), 0).start_step == 22
    assert made.request(seen(30, at=NOW + 2 * SECOND), 0) is None
    assert made.request(seen(None, at=NOW + 2 * SECOND), 0) is None
