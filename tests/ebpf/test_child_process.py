"""The daemon's loop waits for neither the start nor the end of a child process."""

import signal
import subprocess
import sys
import threading

import pytest

from profiler_daemon.collectors.ebpf.child_process import ChildProcess
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.units import MINUTE
from support import wait_for


def test_a_process_that_is_closed_while_it_starts_is_killed_and_reaped_by_another_thread(monkeypatch, tmp_path):
    may_start, calls, children = threading.Event(), [], []

    class Slow(subprocess.Popen):
        def __init__(self, *arguments, **options):
            calls.append(("start", threading.current_thread()))
            may_start.wait(30)
            super().__init__(*arguments, **options)
            self.send_signal(signal.SIGSTOP)  # Or it would end by itself, since its socket is closed.
            children.append(self)

        def kill(self):
            calls.append(("kill", threading.current_thread()))
            super().kill()

    monkeypatch.setattr(subprocess, "Popen", Slow)
    process = ChildProcess("child", str(tmp_path), Loop(), pytest.fail, pytest.fail)
    process.send(b"")
    process.supervisor.lower_priority()
    process.close()
    assert children == []
    may_start.set()
    wait_for(lambda: not process.supervisor.thread.is_alive())
    assert calls == [("start", process.supervisor.thread), ("kill", process.supervisor.thread)]
    assert children[0].returncode is not None


def test_a_process_that_cannot_start_fails_in_the_loop_with_the_cause(monkeypatch, tmp_path):
    loop, failures = Loop(), []

    def fail(how):
        failures.append((how, threading.current_thread()))
        process.close()
        loop.stop()

    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    process = ChildProcess("child", str(tmp_path), loop, pytest.fail, fail)
    loop.call_later(MINUTE, loop.stop)
    loop.run()
    ((how, thread),) = failures
    assert how.startswith("it could not be started")
    assert "No such file" in how
    assert thread is threading.current_thread()
