"""An exception from the job's signal handler reaches the job, whatever of ours was running."""

import ctypes
import gc
import os
import select
import signal
import subprocess
import sys

import pytest

from profiler_daemon.client.gc_pauses import GcPauses
from profiler_daemon.client.job_signals import hold_exceptions, interruptible
from profiler_daemon.client.main_thread import Finalizer
from support import ROOT, needs_perf, run
from support.daemons import Client, of_type
from support.merged import Trace
from support.training import await_jobs, capture, step_numbers

JOB = [sys.executable, str(ROOT / "tests/support/signalled_job.py")]


@needs_perf
@pytest.mark.system
def test_200_signals_during_profiles_saves_and_exports(daemon, tmp_path):
    done = run([*JOB, "profile", tmp_path, 200], env={"PROFILER_DAEMON_SOCKET": daemon.socket}, timeout=170)
    arrived, in_ours = map(int, done.stdout.split())
    assert (arrived, "Exception ignored" in done.stderr) == (200, False), done.stderr.partition("Exception ignored")[2][
        :2000
    ]
    assert in_ours > 100
    assert None not in Trace(tmp_path / "trace.json").values("aten::addmm", "on_cpu_us")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["recording", "trace.json"]


@needs_perf
@pytest.mark.system
def test_200_signals_during_captures(daemon, tmp_path):
    environment = os.environ | {"PROFILER_DAEMON_SOCKET": daemon.socket}
    with subprocess.Popen([*JOB, "attach", tmp_path, "200"], stdin=-1, stdout=-1, bufsize=0, env=environment) as job:
        try:
            job.stdout.readline()
            await_jobs(daemon, "attached")
            job.stdin.write(b"\n")
            while not select.select([job.stdout], [], [], 0)[0]:
                *_, done = of_type(Client(daemon.socket).ask("trace", pid=job.pid, steps=2), "capture")
                assert (done["state"], done["note"]) == ("done", "")
            arrived, in_ours = map(int, job.stdout.readline().split())
            (target,) = capture(daemon.socket, tmp_path / "after", "--pid", job.pid, "--steps", 3)
            (tmp_path / "enough").touch()
            assert job.wait(60) == 0
        finally:
            job.kill()
    assert arrived == 200
    assert in_ours > 20
    assert len(step_numbers(target["trace"])) == 3


@pytest.fixture
def raising():
    def handler(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, handler)
    yield handler
    signal.signal(signal.SIGUSR1, before)


def test_held_work_ends_first_and_interruptible_work_does_not(raising):
    done = []

    def work():
        try:
            signal.raise_signal(signal.SIGUSR1)
        except OSError:
            done.append("caught")
        done.append("ended")

    with pytest.raises(TimeoutError):
        hold_exceptions(work)()
    with pytest.raises(TimeoutError):
        hold_exceptions(interruptible)(work)
    assert (done, signal.getsignal(signal.SIGUSR1)) == (["ended"], raising)


def test_the_kernels_view_of_a_handler_stays_and_so_does_a_handler_set_meanwhile(raising):
    def handler_and_flags():
        found = ctypes.create_string_buffer(256)
        ctypes.CDLL(None).sigaction(signal.SIGUSR1, None, found)
        return found[:8], found[136:140]

    signal.siginterrupt(signal.SIGUSR1, False)
    before = handler_and_flags()
    assert hold_exceptions(handler_and_flags)() == before == handler_and_flags()
    hold_exceptions(signal.signal)(signal.SIGUSR1, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN


def test_collections_are_timed_with_no_python_code():
    pauses, calls = GcPauses(), []
    gc.collect()
    pauses.take()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
    gc.collect(1)
    sys.setprofile(None)
    pauses.stop()
    (pause,) = (each for each in pauses.take() if each.generation == 1)
    assert not [file for file in calls if "/profiler_daemon/" in file]
    assert (pause.start < pause.end, pauses.dropped) == (True, 0)


def test_a_signal_in_a_finalizer_is_not_dropped(raising):
    class Owner:
        pass

    owner = Owner()
    Finalizer(owner, lambda: signal.raise_signal(signal.SIGUSR1), at_exit=False)
    with pytest.raises(TimeoutError):
        del owner
        for _ in range(10):
            pass


def test_what_an_interrupted_action_leaves_is_closed_before_the_job_gets_its_exception():
    closed = []

    def blocks():
        try:
            yield
        finally:
            closed.append(True)

    def action():
        next(reading := blocks())
        signal.raise_signal(signal.SIGUSR1)
        return reading

    before = signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    try:
        with pytest.raises(ZeroDivisionError) as caught:
            hold_exceptions(lambda: interruptible(action))()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (closed, caught.value.__traceback__ is not None) == ([True], True)
