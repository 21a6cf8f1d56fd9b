"""A large recording is merged in another process."""

import functools
import os
import signal
import sys

import pytest
from torch.profiler import record_function

import profiler_daemon
from profiler_daemon import ProfilerError, ProfilerWarning, records
from profiler_daemon.client import merge_process
from support import needs_perf
from support.jobs import fresh_pages, touch
from support.merge_work import die, fail, interrupt_job_while_writing, own_pid
from support.merged import Trace

EMPTY = [records.pack(records.hello()), records.pack({"type": "clock", "monotonic": 1, "realtime": 1})]


class Stop(BaseException):
    pass


def plant():
    memory = fresh_pages(100)
    with record_function("planted"):
        touch(memory)


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, os.path.dirname(os.path.dirname(__file__))])


@needs_perf
def test_the_trace_and_table_are_those_of_a_merge_in_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr("profiler_daemon.client.export._SMALL_RECORDING", 0)
    monkeypatch.setattr(merge_process, "run_here", None)
    monkeypatch.chdir(tmp_path)
    with profiler_daemon.profile() as prof:
        plant()
    prof.export_chrome_trace("trace.json.gz")
    (faults,) = Trace(tmp_path / "trace.json.gz").values("planted", "page-faults")
    assert faults >= 100
    assert f"{faults:,.0f}" in next(line for line in prof.counter_table().splitlines() if line.startswith("planted"))
    assert os.listdir(tmp_path) == ["trace.json.gz"]


@needs_perf
def test_a_merge_that_dies_leaves_torchs_own_trace(tmp_path, monkeypatch):
    apart = merge_process.run_apart
    monkeypatch.setattr("profiler_daemon.client.export._SMALL_RECORDING", 0)
    monkeypatch.setattr(merge_process, "run_apart", lambda _, blocks: apart(die, blocks))
    with profiler_daemon.profile() as prof:
        plant()
    with pytest.warns(ProfilerWarning, match="without counters: the merge's process ended with status -9"):
        prof.export_chrome_trace(tmp_path / "trace.json")
    assert Trace(tmp_path / "trace.json").values("planted", "page-faults") == [None]
    monkeypatch.undo()
    assert "page-faults" in prof.counter_table()  # The recording is still there.
    assert "take it with" not in str(prof.report())


def test_it_outlives_a_signal_for_the_job_and_hands_back_an_error():
    assert merge_process.run_apart(own_pid, EMPTY) != os.getpid()
    with pytest.raises(ProfilerError, match=r"^it cannot be done\.$"):
        merge_process.run_apart(fail, EMPTY)


def test_with_no_python_to_start_the_job_merges(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nonexistent")
    with pytest.raises(ProfilerError, match="it cannot be done"):
        merge_process.run_apart(fail, EMPTY)


def test_an_interrupted_job_gets_its_exception_and_no_file(tmp_path, monkeypatch):
    def stop(*_):
        raise Stop

    monkeypatch.setattr(merge_process, "_CLEAN_UP_TIME", 60)
    before = signal.signal(signal.SIGUSR2, stop)
    try:
        with pytest.raises(Stop):
            merge_process.run_apart(functools.partial(interrupt_job_while_writing, tmp_path / "trace"), EMPTY)
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert not os.listdir(tmp_path)
