"""Whole jobs, in the surroundings that they meet on real hosts."""

import sys

import pytest

from support import ROOT, free_port, needs_perf, needs_program, needs_root, run, unprivileged
from support.merged import Trace

SUPPORT = ROOT / "tests/support"
JOB = [sys.executable, SUPPORT / "planted.py"]


def check_counts(path):
    trace = Trace(path)
    counts = trace.values("planted", "page-faults")
    assert len(counts) == 100
    assert min(counts) == 100
    assert counts.count(100) >= 90
    return trace


@needs_perf
def test_an_unprivileged_job_with_no_daemon(folder):
    done = run(unprivileged([*JOB, folder]))
    assert "profiler-daemon" not in done.stderr
    assert check_counts(folder / "rank0.json").summary["clock"]["error_bound_ns"] < 20_000


def test_where_perf_events_are_forbidden_it_reads_proc(folder):
    done = run([sys.executable, SUPPORT / "no_perf.py", *JOB, folder])
    assert done.stderr.count("ProfilerWarning") == 1
    assert "Reading /proc instead" in done.stderr
    trace = Trace(folder / "rank0.json")
    assert trace.values("long", "page-faults")[0] == pytest.approx(20_000, rel=0.5)
    brief = [each for each in trace.slices("planted") if each["dur"] < 10_000]  # The others waited for a CPU.
    assert {each["args"].get("page-faults") for each in brief} == {None}
    assert trace.summary["events"]["page-faults"]["accuracy"] == "sampled"
    assert trace.summary["unavailable"]["thread_state"] in done.stderr


@needs_root
@needs_program("unshare", "util-linux")
@pytest.mark.system
def test_a_job_in_its_own_time_and_pid_namespaces(folder, daemon):
    container = ["unshare", "--fork", "--pid", "--mount-proc", "--time", "--monotonic", "100000"]
    done = run([*container, *JOB, folder], env={"PROFILER_DAEMON_SOCKET": daemon.socket})
    assert (done.stdout, "profiler-daemon" in done.stderr) == ("1\n", False)
    trace = check_counts(folder / "rank0.json")
    assert {op["tid"] for op in trace.slices("planted")} == {1}
    assert trace.summary["clock"]["error_bound_ns"] < 20_000


@needs_perf
@needs_program("gcc", "gcc")
def test_a_step_of_the_wall_clock_is_corrected_and_flagged(folder):
    run(["gcc", "-shared", "-fPIC", "-o", folder / "clock.so", SUPPORT / "stepped_clock.c", "-ldl"])
    (folder / "step").write_bytes(b"\0")
    done = run([*JOB, folder, folder / "step"], env={"LD_PRELOAD": folder / "clock.so", "STEP_FILE": folder / "step"})
    assert "The wall clock stepped" in done.stderr
    assert check_counts(folder / "rank0.json").summary["clock"]["wall_clock_step_ns"] > 10**8


@needs_perf
@pytest.mark.system
def test_each_rank_of_torchrun_gets_its_trace(folder):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    run([*launcher, f"--master-port={free_port()}", JOB[1], folder], env={"GLOO_SOCKET_IFNAME": "lo"})
    for rank in (0, 1):
        assert check_counts(folder / f"rank{rank}.json").top["distributedInfo"]["rank"] == rank
