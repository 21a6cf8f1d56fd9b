"""The follower in this process, where a test can starve it: of descriptors, ring space, CPUs and records."""

import gc
import os
import statistics
import struct

import pytest
from perf.harness import (
    STRATEGIES,
    STRAY_FAULTS,
    SYS,
    Recorder,
    assert_planted,
    gaps_over,
    growth,
    needs_host_wide,
    notes,
    perf_descriptors,
    set_online,
    stamps,
    tasks,
    unavailable,
)

from profiler_daemon import clock
from profiler_daemon.collectors.base import UnavailableError
from profiler_daemon.collectors.perf import abi, access, sampler, streams
from profiler_daemon.collectors.perf.counting import CountingFollower
from profiler_daemon.collectors.perf.encoding import Encoding, online_cpus
from profiler_daemon.collectors.perf.follower import PerfFollower
from profiler_daemon.collectors.perf.ring import Other
from profiler_daemon.collectors.perf.ring_strategies import InheritedRings
from profiler_daemon.collectors.perf.sampler import Sampler
from profiler_daemon.events import parse_events
from profiler_daemon.records import FOREVER
from support import OPTIONAL, needs_perf
from support.daemons import of_type, rows

pytestmark = needs_perf
CPUS = sorted(online_cpus(SYS))
OURS = sorted(os.sched_getaffinity(0))
SMALLEST = 1 << 16


def pin(job, cpu=OURS[0]):
    os.sched_setaffinity(job.pid, {cpu})


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kernel", ["reads lost counts", "older than 6.0"])
def test_an_overflow_is_a_gap_and_is_counted(job, follow, strategy, kernel, monkeypatch):
    if kernel == "older than 6.0":
        monkeypatch.setattr(streams, "_lost_format", lambda: 0)
    pin(job)
    recorder = Recorder(job.pid, strategy=strategy, ring_memory=SMALLEST)
    follower = follow(PerfFollower, recorder)
    flood = job("plant(10_000)")
    follower.poll()
    job("plant(10)")  # An older kernel gives the count with its next record.
    follower.poll(final=True)

    gaps = [gap for gap in of_type(recorder.records, "gap") if gap["series"] == ["page-faults"]]
    kept, lost = stamps(recorder.records, flood), sum(gap.get("count", 0) for gap in gaps)
    assert kept < 10_000 <= kept + lost
    assert strategy == "cpu" or kept + lost <= 10_000 + 2 * STRAY_FAULTS  # A CPU's ring also loses other tasks'.
    assert any(gap["start"] < flood["end"] < gap["end"] for gap in gaps)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_thread_whose_fork_record_was_lost_is_found(job, follow, strategy):
    pin(job)
    recorder = Recorder(job.pid, strategy=strategy, ring_memory=SMALLEST)
    follower = follow(PerfFollower, recorder)
    storm = job("timed(churn, 500)")
    late = job.start("thread")
    follower.poll()
    follower.poll()
    span = job("plant(50)", on=late)
    follower.poll(final=True)

    assert any(gap.get("count") and "key" not in gap for gap in gaps_over(recorder.records, storm))
    assert recorder.assignment.tree.threads.keys() == {job.pid, late}
    assert strategy == "cpu" or stamps(recorder.records, span) >= 50  # Other tasks can fill a CPU's small ring.


def test_task_records_may_come_before_the_fork_that_they_follow(job, follow):
    recorder = Recorder(job.pid)
    follower = follow(PerfFollower, recorder)
    now, child, grandchild = clock.now(), 5_000_001, 5_000_002  # Above any real pid.

    def receive(*records):
        others = [Other(kind, 0, struct.pack("=4Iq2Iq", a, b, a, b, time, a, a, time)) for kind, a, b, time in records]
        follower._receive([streams.decode(streams.TASK_STREAM, b"")._replace(others=others)])

    receive((abi.RECORD_FORK, grandchild, child, now + 2), (abi.RECORD_EXIT, child, job.pid, now + 3))
    receive((abi.RECORD_FORK, child, job.pid, now + 1))
    assert tasks(recorder.records, "start")[grandchild]["start"] == now + 2
    assert tasks(recorder.records, "end")[child]["end"] == now + 3


@pytest.mark.parametrize(("births", "used"), [(1, "inherit"), (100, "thread")])
def test_a_thread_born_while_events_are_opened_is_counted_once(job, follow, monkeypatch, births, used):
    born = []

    def follow_then_spawn(rings, tid, real=InheritedRings.follow):
        real(rings, tid)
        if tid == job.pid and len(born) < births:
            born.append(job.start("thread"))

    monkeypatch.setattr(InheritedRings, "follow", follow_then_spawn)
    recorder = Recorder(job.pid, strategy="inherit")
    follower = follow(PerfFollower, recorder)
    spans = [job("plant(500)", on=tid) for tid in born]
    follower.poll(final=True)
    assert notes(recorder.records)[0]["strategy"] == used
    for span in spans:
        assert_planted(recorder.records, span, 500)


@pytest.mark.parametrize("strategy", ["inherit", "thread"])
def test_in_a_storm_of_births_threads_get_their_events_at_the_next_poll(job, follow, monkeypatch, strategy):
    monkeypatch.setattr(Encoding, "stamped", property(lambda each: each.name == "page-faults"))
    recorder = Recorder(job.pid, "page-faults,minor-faults", strategy=strategy)  # The second stands in for hardware.
    follower = follow(PerfFollower, recorder)
    job("churn(100)")
    late = job.start("thread")
    held = perf_descriptors()
    follower._rings.drain()
    assert perf_descriptors() == held
    follower.poll()
    span = job("plant(200)", on=late)
    follower.poll(final=True)

    assert_planted(recorder.records, span, 200)
    assert late in {key for _, key, _ in rows(recorder.records, "minor-faults", kind="rate")}
    missed = {gap["key"] for gap in of_type(recorder.records, "gap") if "minor-faults" in gap.get("series", ())}
    assert missed == tasks(recorder.records, "start").keys() - {job.pid}
    assert len(missed) == 101


def test_inherited_events_are_used_only_within_the_budget(job, follow):
    for _ in range(5):
        job.start("thread")
    needed = (6 + 2) * len(CPUS) * 3
    roomy, tight = (Recorder(job.pid, descriptors=budget) for budget in (needed, needed - 1))
    gc.collect()  # It could close earlier tests' files between the two counts.
    for recorder in (roomy, tight):
        before, perf_before = len(os.listdir("/proc/self/fd")), perf_descriptors()
        follower = follow(PerfFollower, recorder)
        assert (
            follower.cost().descriptors == perf_descriptors() - perf_before == len(os.listdir("/proc/self/fd")) - before
        )
        assert recorder is tight or follower.cost().descriptors <= needed
    assert notes(roomy.records)[0]["strategy"] == "inherit"
    assert notes(tight.records)[0]["strategy"] == ("thread" if access.why_not_host_wide(SYS) else "cpu")


@pytest.mark.parametrize("kind", [PerfFollower, CountingFollower])
def test_a_thread_past_the_users_descriptors_is_one_gap(job, follow, kind):
    other, before = job.start("thread"), perf_descriptors()
    allowed = 6 if kind is PerfFollower else 1
    recorder = Recorder(job.pid, strategy="thread", spare=lambda: allowed + before - perf_descriptors())
    follow(kind, recorder).poll()
    [gap] = of_type(recorder.records, "gap")
    assert (gap["key"] in (job.pid, other), gap["end"]) == (True, FOREVER)
    assert "ulimit -n" in gap["reason"]
    assert perf_descriptors() == before + allowed


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_without_locked_memory_nothing_is_left_open(job, strategy, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(streams, "Ring", refuse)
    recorder, before = Recorder(job.pid, strategy=strategy), perf_descriptors()
    try:
        PerfFollower(recorder.assignment)
        reason = of_type(recorder.records, "gap")[0]["reason"]
    except UnavailableError as error:
        reason = str(error)
    assert "ulimit -l" in reason
    assert perf_descriptors() == before


@needs_host_wide
def test_subscriptions_share_the_cpus_rings(start_job, follow):
    first, second = start_job(), start_job()
    recorder = Recorder(first.pid, strategy="cpu")
    follower, held = follow(PerfFollower, recorder), perf_descriptors()
    other = Recorder(second.pid, strategy="cpu", loop=recorder.assignment.watcher)
    follow(PerfFollower, other)
    assert perf_descriptors() == held
    span = second("plant(500)")
    follower.poll()
    assert_planted(other.records, span, 500)
    assert stamps(recorder.records, span) == 0


@pytest.mark.skipif(len(OURS) < 2, reason=f"{OPTIONAL}needs two CPUs")
@pytest.mark.parametrize("strategy", STRATEGIES[:2])
def test_a_cpu_that_comes_online_is_covered_after_a_gap(job, follow, strategy, tmp_path):
    recorder = Recorder(job.pid, strategy=strategy, sys=set_online(tmp_path, OURS[:1]))
    pin(job, OURS[1])
    follower = follow(PerfFollower, recorder)
    set_online(tmp_path, OURS[:2])
    missed = job("plant(500)")
    follower.poll()
    seen = job("plant(500)")
    follower.poll(final=True)
    assert stamps(recorder.records, missed) == 0
    assert [gap["reason"] for gap in gaps_over(recorder.records, missed)] == ["a CPU went online or offline"]
    assert_planted(recorder.records, seen, 500)


FAULTS = Encoding("page-faults", abi.Attr(1, 2, flags=abi.USER_ONLY), "software")


def sampled(job, encoding, work, period=200_000):
    recorder = Recorder(job.pid)
    under_test = Sampler([(encoding,)], period, recorder.assignment.emit)
    try:
        under_test.follow(job.pid)
        job(work)
        under_test.drain(final=True)
    finally:
        under_test.close()
    return under_test, recorder.records


def test_sampled_rates_carry_the_events_scale(job):
    """Read as if it were a hardware counter, CPU time has a known rate: one for each nanosecond."""
    _, records = sampled(job, FAULTS._replace(attr=FAULTS.attr._replace(config=1), scale=0.25), "count(2_000_000)")
    rates = [value for _, key, value in rows(records, "page-faults", kind="rate") if key == job.pid]
    assert len(rates) > 5
    assert statistics.median(rates) == pytest.approx(0.25, rel=0.05)


def test_the_samplers_ring_shrinks_to_what_may_be_locked(job, monkeypatch):
    def ring(fd, size, real=sampler.Ring):
        if size > os.sysconf("SC_PAGESIZE"):
            raise PermissionError
        return real(fd, size)

    monkeypatch.setattr(sampler, "Ring", ring)
    under_test, records = sampled(job, FAULTS, "count(100_000)", period=100_000)
    assert under_test.shrunk
    assert rows(records, "page-faults")


def test_a_sampled_group_that_never_ran_has_a_reason_and_no_rate(job, monkeypatch):
    monkeypatch.setattr(sampler, "read_group", lambda _: (2, 1000, 0, 0, 0))
    _, records = sampled(job, FAULTS, "None", period=10**9)
    assert rows(records, "page-faults") == []
    assert ["no hardware counter" in gap["reason"] for gap in of_type(records, "gap")] == [True]


@pytest.mark.skipif(
    not access.usable(parse_events("msr/tsc/"), SYS, per_thread=True)[0],
    reason=f"{OPTIONAL}needs msr/tsc/, which takes x86 and privilege",
)
def test_a_real_pmu_gives_the_same_rate_sampled_and_counted(job, follow):
    per_op, counted = Recorder(job.pid, "msr/tsc/,msr/tsc/u"), Recorder(job.pid, "msr/tsc/,task-clock")
    followers = follow(PerfFollower, per_op), follow(CountingFollower, counted)
    job("spin(0.1)")
    for follower in followers:
        follower.poll(final=True)
    truth = growth(counted.records, "msr/tsc/", job.pid) / growth(counted.records, "task-clock", job.pid)
    rates = [value for _, _, value in rows(per_op.records, "msr/tsc/", kind="rate", accuracy="sampled")]
    assert len(rates) > 20
    assert statistics.median(rates) == pytest.approx(truth, rel=0.05)
    assert "cannot tell user from kernel mode" in unavailable(per_op.records)["msr/tsc/u"]
