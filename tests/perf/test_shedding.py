"""A process with too many threads is followed in part, and the rest are counted."""

import sys

import pytest
from perf.harness import SYS, Recorder, assert_planted, config, growth, notes, perf_descriptors, tasks, unavailable

from profiler_daemon.collectors.perf.counting import CountingFollower
from profiler_daemon.collectors.perf.encoding import online_cpus
from profiler_daemon.collectors.perf.follower import PerfFollower
from profiler_daemon.collectors.shedding import ThreadLimits
from profiler_daemon.collectors.threads import ProcFollower
from support import cli, needs_perf, run, unprivileged, wait_for
from support.daemons import Client, of_type
from support.merged import Trace

pytestmark = needs_perf
LIMITS = ThreadLimits.for_cpus(len(online_cpus(SYS)))
SMALL = ThreadLimits(crowded=40, followed=16)


def followed(records):
    """The threads that are followed after the last record."""
    now = set()
    for task in of_type(records, "task"):
        if "start" in task and "tid" in task:
            now.add(task["key"])
        elif "end" in task:
            now.discard(task["key"])
    return now


def shed(records):
    return sum(gap["count"] for gap in of_type(records, "gap") if gap["source"] == "threads")


def poll_until(follower, condition):
    wait_for(lambda: follower.poll() or condition())


@pytest.mark.parametrize("wrap", [list, unprivileged], ids=["as it is", "unprivileged"])
def test_the_main_thread_busy_threads_and_workers_are_kept(start_daemon, start_job, wrap):
    daemon, job = start_daemon(config(), wrap=wrap), start_job(wrap=wrap)
    busy, parent = job.start("thread"), job.start("thread")
    job("spin(0.05)", on=busy)
    worker = job("start('child')", on=parent)[0]
    job(f"park({LIMITS.crowded})")
    with Client(daemon.socket) as client:
        client.subscribe(pid=job.pid, events="page-faults", collectors=[])
        opening, held = list(client.records), perf_descriptors(daemon.pid)
        spans = [job("plant(100)"), job("plant(100)", on=busy), job("plant(100)", on=worker)]
        records = client.stop()

    for span in spans:
        assert_planted(records, span, 100, period=16)
    assert len(followed(opening)) + shed(opening) == LIMITS.crowded + 4
    assert held <= 6 * LIMITS.followed
    assert notes(records)[0]["strategy"] == "thread"
    assert f"over {LIMITS.crowded:,}" in unavailable(opening)["threads"]


@pytest.mark.parametrize(("strategy", "extra"), [("auto", 0), ("thread", 1)])
def test_nothing_is_shed_up_to_the_limit_or_under_a_named_strategy(start_daemon, job, strategy, extra):
    everyone = {job.pid, *job(f"park({LIMITS.crowded - 1 + extra})")}
    with Client(start_daemon(config(strategy=strategy)).socket) as client:
        records = client.subscribe(pid=job.pid, events="page-faults", collectors=[]).stop()
    assert tasks(records, "start").keys() == everyone
    assert (of_type(records, "gap"), unavailable(records)) == ([], {})


@pytest.mark.parametrize("cpus", [2, 64, 224, 512])
def test_five_pools_with_a_thread_for_each_cpu_are_within_the_limit(cpus):
    limits = ThreadLimits.for_cpus(cpus)
    assert limits.crowded > 5 * cpus + 300
    assert limits.followed // 2 > 2 * cpus


@pytest.mark.parametrize("descriptors", [4096, 16], ids=["from inherit", "from another strategy"])
def test_threads_that_start_during_a_capture_are_shed(job, follow, descriptors):
    recorder = Recorder(job.pid, limits=SMALL, descriptors=descriptors)
    follower = follow(PerfFollower, recorder)
    before = job("plant(100)")
    job("park(100)")
    poll_until(follower, lambda: shed(recorder.records))
    after = job("plant(100)")
    job("park(50)")
    follower.poll(final=True)

    assert_planted(recorder.records, before, 100)
    assert_planted(recorder.records, after, 100)
    assert notes(recorder.records)[-1]["strategy"] == "thread"
    assert len(followed(recorder.records)) <= SMALL.followed
    assert len(followed(recorder.records)) + shed(recorder.records) == 151
    assert follower.cost().descriptors <= 6 * SMALL.followed


def test_a_shed_thread_is_followed_once_it_is_busy_and_so_is_its_child(job, follow):
    threads = [job.start("thread") for _ in range(SMALL.crowded)]
    recorder = Recorder(job.pid, limits=SMALL)
    follower = follow(PerfFollower, recorder)
    riser, parent, *_ = set(threads) - followed(recorder.records)
    child = job("start('child')", on=parent)[0]
    poll_until(follower, lambda: job("spin(0.02)", on=riser) and {riser, child} <= followed(recorder.records))
    spans = [job("plant(100)", on=riser), job("plant(100)", on=child)]
    follower.poll(final=True)
    for span in spans:
        assert_planted(recorder.records, span, 100, period=16)


def test_all_are_followed_again_once_there_are_few(job, follow):
    staying = {job.pid, *(job.start("thread") for _ in range(15))}
    job("park(50)")
    recorder = Recorder(job.pid, limits=SMALL)
    follower = follow(PerfFollower, recorder)
    [placeholder] = {gap["key"] for gap in of_type(recorder.records, "gap")}
    job("release()")
    poll_until(follower, lambda: followed(recorder.records) == staying)
    assert placeholder in tasks(recorder.records, "end")


def from_proc(job):
    return ProcFollower(job.tree, job.events, job.emit, "it is forbidden.")


@pytest.mark.parametrize("kind", [CountingFollower, from_proc])
def test_followers_that_read_at_an_interval_shed_too(job, follow, kind):
    job("park(100)")
    recorder = Recorder(job.pid, limits=SMALL)
    follower = follow(kind, recorder)
    opening = list(recorder.records)
    job("plant(500)")
    follower.poll(final=True)
    assert growth(recorder.records, "page-faults", job.pid) >= 500
    assert (len(followed(opening)), shed(opening)) == (SMALL.followed // 2, 101 - SMALL.followed // 2)


def test_trace_warns_of_it(start_daemon, job, tmp_path):
    job(f"park({LIMITS.crowded})")
    socket = start_daemon(config()).socket
    done = cli("trace", "--pid", job.pid, "--duration", "100ms", "--socket", socket, "-o", tmp_path)
    assert f"{LIMITS.crowded + 1 - LIMITS.followed // 2:,} threads were not followed" in done.stdout + done.stderr


PROFILED = """
import mmap, sys, threading, torch, profiler_daemon
def work():
    with profiler_daemon.profile(perf_events="page-faults") as profile:
        with torch.profiler.record_function("planted"), mmap.mmap(-1, 200 * mmap.PAGESIZE) as memory:
            memory[:: mmap.PAGESIZE] = bytes(200)
    profile.export_chrome_trace(sys.argv[1])
for _ in range(int(sys.argv[2])):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
(thread := threading.Thread(target=work)).start()
thread.join()
"""


@pytest.mark.system
def test_profile_counts_its_own_thread_and_leaves_out_sums_over_all(start_daemon, tmp_path):
    script, path = tmp_path / "profiled.py", tmp_path / "trace.json"
    script.write_text(PROFILED)
    environment = {"PROFILER_DAEMON_SOCKET": start_daemon(config()).socket}
    done = run([sys.executable, script, path, LIMITS.crowded], env=environment)
    trace = Trace(path)
    assert trace.values("planted", "page-faults")[0] >= 200
    assert trace.values("planted", "page-faults (all threads)") == [None]
    assert f"{trace.summary['lost']['threads']:,} threads were not followed" in done.stderr
