"""The host collector fails, on a /proc of links in which one file can be swapped, while the others go on."""

import os
import signal
import sys
import time

import psutil
import pytest

from support import wait_for
from support.daemons import Client, of_type, rows
from support.processes import has_ended

SERVE = """\
import pathlib, sys
from profiler_daemon.collectors.base import Roots
from profiler_daemon.daemon import runner, service
runner.DEADLINE //= 3
service.serve(sys.argv[-3], sys.argv[-1], Roots(pathlib.Path(sys.argv[1])))
"""


@pytest.fixture
def proc(folder):
    (folder / "proc").mkdir()
    for name in ("stat", "meminfo", "diskstats", "net", "self"):
        (folder / "proc" / name).symlink_to(f"/proc/{name}")
    return folder / "proc"


def host_of(daemon):
    return daemon.status()["collectors"]["host"]


def check_failure_and_recovery(daemon, cause, mend, reason):
    with Client(daemon.socket) as client:
        client.subscribe(follow=True, per_op=False, events=[], interval=50_000_000)
        client.await_sample("host_memory_total_bytes", 0)
        cause()
        failure = wait_for(lambda: (found := host_of(daemon))["state"] == "failed" and found)
        failed = time.monotonic_ns()
        assert reason in failure["reason"]
        client.await_sample("process_threads", failed)
        mended = time.monotonic_ns()
        mend()
        wait_for(lambda: host_of(daemon)["state"] == "ok")
        client.await_sample("host_memory_total_bytes", mended)
        records = client.stop()

    def meanwhile(name):
        return [time for time, _, _ in rows(records, name) if failed < time < mended]

    assert meanwhile("process_threads")
    assert not meanwhile("host_memory_total_bytes")
    assert any(gap["source"] == "host" and reason in gap["reason"] for gap in of_type(records, "gap"))
    assert any("collector host: failed: " in line and reason in line for line in daemon.log.splitlines())
    assert host_of(daemon)["failures"] >= 1


def serving(proc):
    return lambda command: [sys.executable, "-c", SERVE, proc, *command]


@pytest.mark.parametrize("isolate", [False, True])
def test_a_collector_that_raises(start_daemon, proc, isolate):
    daemon = start_daemon(f"collectors: {{host: {{isolate: {isolate}}}}}", wrap=serving(proc))
    vmstat = proc / "vmstat"
    check_failure_and_recovery(daemon, vmstat.mkdir, vmstat.rmdir, "Is a directory")


@pytest.mark.parametrize("isolate", [False, True])
def test_a_collector_that_hangs(start_daemon, proc, isolate):
    daemon = start_daemon(f"collectors: {{host: {{isolate: {isolate}}}}}", wrap=serving(proc))
    vmstat = proc / "vmstat"  # Opening a pipe waits for a writer.
    check_failure_and_recovery(daemon, lambda: os.mkfifo(vmstat), vmstat.unlink, "it hung for over 1 s")


def test_a_collector_that_crashes(start_daemon):
    daemon = start_daemon("collectors: {host: {isolate: true}}")

    def crash():
        (child,) = psutil.Process(daemon.pid).children()
        child.rlimit(psutil.RLIMIT_CORE, (0, 0))
        child.send_signal(signal.SIGSEGV)

    check_failure_and_recovery(daemon, crash, lambda: None, "it crashed with SIGSEGV")
    (child,) = psutil.Process(daemon.pid).children()
    daemon.stop(signal.SIGKILL)
    wait_for(lambda: has_ended(child.pid))


def test_retries_back_off(start_daemon, proc):
    (proc / "vmstat").mkdir()
    daemon = start_daemon("collectors: {host: {interval: 10ms}}", wrap=serving(proc))
    wait_for(lambda: host_of(daemon).get("failures", 0) >= 2)
    first, second, *_ = (gap["end"] - gap["start"] for gap in of_type(daemon.history(), "gap"))
    assert first >= 1e9
    assert second >= 3e9
