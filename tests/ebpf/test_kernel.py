"""Real waits, seen by the real kernel. One subscription stays open, so that the program is compiled once."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import profiler_daemon
from profiler_daemon.records import RUNNABLE
from support import OPTIONAL, OTHER_USER, ROOT, USER, as_user, run
from support.daemons import Client, Daemon, client_of, of_type, rows
from support.ebpf import ON, Waited, needs_ebpf, probes, until_watched
from support.merged import Trace
from support.waiting import ROUNDS

pytestmark = needs_ebpf

NAME = Path(sys.executable).name[:15]
PINNED = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]


@pytest.fixture(scope="module")
def running():
    with tempfile.TemporaryDirectory(prefix="pd-") as path, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as idle:
        os.chmod(path, 0o755)
        daemon = Daemon(Path(path), ON)
        try:
            with until_watched(Client(daemon.socket).subscribe(pid=idle.pid, collectors=["ebpf"])):
                yield daemon
        finally:
            daemon.stop()
        assert "unexpected error" not in daemon.log, daemon.log


@pytest.fixture
def waited(running, folder):
    def record(kind, wrap=list, uid=0, where=folder):
        return Waited(kind, where, lambda pid: client_of(uid, running.socket).subscribe(pid=pid), wrap)

    return record


@pytest.fixture
def disk():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as path:
        if not os.major(os.stat(path).st_dev):
            pytest.skip(f"{OPTIONAL}/var/tmp is not on a block device")
        yield path


@contextlib.contextmanager
def hog(uid=0):
    with subprocess.Popen(as_user(uid, [*PINNED, "sh", "-c", "while :; do :; done"])) as process:
        try:
            yield process.pid
        finally:
            process.kill()


def holders(job):
    return {task for _, task in job.intervals(RUNNABLE)}


def test_run_queue_time_is_the_kernels_own_and_the_holder_is_named(waited):
    with hog() as first, hog():
        job = waited("contend", lambda command: PINNED + command)
    assert job.timeline.waits[0].measure(*job.span)[0] == pytest.approx(job.facts["run_queue_ns"], rel=0.02)
    assert f"sh ({first})" in holders(job)


def test_another_users_process_is_not_named(waited):
    with hog(USER) as own, hog(OTHER_USER) as other:
        job = waited("contend", lambda command: as_user(USER, PINNED + command), uid=USER)
    assert {f"sh ({own})", "another user's process"} <= holders(job)
    named = {int(pid) for each in of_type(job.records, "series") for pid in re.findall(r"\((\d+)\)", str(each))}
    assert own in named
    assert other not in named


@pytest.mark.parametrize("kind", ["pipe", "unix_socket"])
def test_a_readers_waker_is_the_writer(waited, kind):
    job = waited(kind)
    wakers = [task for reason, task in job.sleeps if reason == "pipe or socket"]
    assert ROUNDS - job.missed <= len(wakers) <= ROUNDS
    assert set(wakers) == {f"{NAME} ({job.facts['writer']})"}
    # The writer was born after the subscription began.
    seen = sum(key == job.facts["writer"] for _, key, _ in rows(job.records, "wake_up"))
    gaps = [each for each in of_type(job.records, "gap") if each.get("key") == job.facts["writer"]]
    assert seen + sum(each["count"] for each in gaps if each["source"] == "ebpf") >= ROUNDS


def test_thousands_of_sleeps_beside_a_busy_process_are_each_seen_or_counted(waited):
    with hog():
        job = waited("many_sleeps", lambda command: PINNED + command)
    assert len(job.sleeps) + job.missed == job.facts["sleeps"] >= 100 * ROUNDS
    assert job.sleeps.count(("timer", None)) >= 90 * ROUNDS


def test_a_lock_is_a_futex_that_its_releaser_ends(waited):
    job = waited("lock")
    assert ("futex", f"{NAME} ({job.facts['releaser']})") in job.sleeps


def test_a_timer_blames_no_bystander(waited):
    with hog():
        sleeps = waited("sleep", lambda command: PINNED + command).sleeps
    assert sleeps.count(("timer", None)) >= ROUNDS // 2
    assert [task for reason, task in sleeps if reason == "timer" and task] == []


def test_direct_writes_are_counted(waited, disk):
    job = waited("write", where=disk)
    start, end = job.facts["start"], job.facts["end"]
    latencies = [value for time, _, value in rows(job.records, "block_io_latency_seconds") if start < time < end]
    # The file system may add a request or two of its own.
    assert len(latencies) <= rows(job.records, "block_io_requests")[-1][2] <= ROUNDS + 4
    # One interrupt completes a write and ends its sleep, so the kernel reports both or neither.
    assert len(latencies) >= min(ROUNDS, job.facts["sleeps"]) - job.missed
    assert 0 < sum(latencies) < (end - start) / 1e9


@pytest.mark.parametrize("kind", ["write", "fsync", "major_faults"])
def test_waits_for_storage_are_disk(waited, disk, kind):
    job = waited(kind, where=disk)
    assert {reason for reason, _ in job.sleeps} == {"disk"}


def test_a_merged_trace_says_why_and_who(waited, folder):
    job = waited("pipe")
    pair = job.recording.pairs[0]
    ts, end = ((job.facts[key] - pair.monotonic) / 1000 for key in ("start", "end"))
    op = {"ph": "X", "cat": "cpu_op", "name": "read", "pid": job.pid, "tid": job.pid, "ts": ts, "dur": end - ts}
    (folder / "in.json").write_text(json.dumps({"baseTimeNanoseconds": pair.realtime, "traceEvents": [op]}))
    profiler_daemon.merge(folder / "in.json", job.client.save(folder / "run.msgpack"), folder / "out.json")
    trace = Trace(folder / "out.json")
    assert set(trace.values("Blocked: pipe or socket", "woken_by")) == {f"{NAME} ({job.facts['writer']})"}
    args = trace.slices("read")[0]["args"]
    assert args["on_cpu_us"] + args["runnable_us"] + args["blocked_us"] == pytest.approx(end - ts, abs=0.01)
    assert trace.summary["ebpf"] == {"covered": 1}


def test_subscribers_share_one_process(running):
    with until_watched(Client(running.socket).subscribe(follow=True)):
        assert len(probes(running)) == 1


def test_ended_threads_leave_the_map_and_a_full_ring_counts_its_drops(running):
    found = json.loads(run([sys.executable, ROOT / "tests/ebpf/overload.py", running.config.with_name("state")]).stdout)
    assert found["threads_seen"] >= 300
    assert found["entries"] == 1
    assert found["was_alarmed"]
    assert found["drops"] > 0
    # An event that follows a preemption can be dropped too.
    assert found["sleeps"] <= found["wake_ups"] + found["missed"] + found["drops"] <= found["switches"]


@pytest.mark.parametrize("tracepoint", ["sched_waking", "sched_wakeup"])
def test_sleeps_whose_wake_up_the_kernel_skips_are_counted(running, tracepoint):
    found = skipping(running, tracepoint)
    assert (found["reasons"], found["missed"]) == ([], found["sleeps"])


def test_a_sleep_is_reported_later_if_the_kernel_skips_the_switch_that_ends_it(running):
    found = skipping(running, "switch_in")
    assert found["reasons"][0] == "futex"
    assert len(found["reasons"]) + found["missed"] == found["sleeps"] + 1


def skipping(daemon, what):
    command = [sys.executable, ROOT / "tests/ebpf/skipping.py", daemon.config.with_name("state"), what]
    return json.loads(run(command, env={"PYTHONPATH": ROOT / "tests"}).stdout)
