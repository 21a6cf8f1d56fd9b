"""Debian's Linux 6.1, with cgroup v2 and Yama. One boot runs debian_guest.py, and each test judges a part of it."""

import json
import platform
from pathlib import Path

import pytest

from profiler_daemon.records import STACK_STATES, WAIT_REASONS, WAKE_UP
from support import OPTIONAL, ROOT, arm_machine, debian_machine, needs_program
from support.daemons import load, rows
from support.ebpf import needs_ebpf
from support.merged import Trace

pytestmark = [
    *needs_ebpf,  # The guest uses this host's bcc.
    pytest.mark.timeout(1500),
    needs_program("qemu-system-x86_64", "qemu-system-x86"),
    needs_program("cpio", "cpio"),
    pytest.mark.skipif(not arm_machine.has_packages(), reason="needs the apt sources of Debian 12"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason=f"{OPTIONAL}the guest runs this host's programs"),
]
HERE = Path(__file__).parent
SCRIPTS = [HERE / "debian_guest.py", HERE / "guest_jobs.py", ROOT / "tests/stacks/guest.py"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    console, folder = debian_machine.run_script(tmp_path_factory.mktemp("debian"), SCRIPTS, timeout=900)
    assert "FINISHED" in console, "\n".join([console[-10_000:], *(log.read_text() for log in folder.glob("*.log"))])
    return folder


@pytest.fixture
def seen(results):
    return lambda name: json.loads((results / f"{name}.json").read_text())


@pytest.fixture
def trace_at(results, seen):
    """By paranoid level."""
    by_pid = {trace.summary["pid"]: trace for trace in map(Trace, results.glob("traces/*.json"))}
    return {int(level): by_pid[pid] for level, pid in seen("run")["pids"].items()}


def test_it_is_debians_kernel_with_its_own_default(seen):
    assert (seen("machine")["release"][:4], seen("machine")["paranoid"]) == ("6.1.", 3)


@pytest.mark.parametrize("daemon", ["host", "node"])
def test_the_service_runs_on_its_two_capabilities(results, seen, daemon):
    assert ["CapPrm:", f"{3 << 38:016x}"] in seen(f"{daemon}_rights")
    assert "unexpected error" not in (results / f"{daemon}.log").read_text()


def test_an_ordinary_user_reads_stacks_under_yama(seen):
    found = {(function, STACK_STATES[state]) for function, state in seen("reader")["seen"]}
    assert seen("reader")["trouble"] == ""
    assert found >= {("in_a_child", "sleep"), ("hog", "running"), ("wants_the_gil", "gil")}
    assert "steps" in {frame["function"] for group in seen("stacks")["groups"] for frame in group["frames"]}


def test_at_level_3_run_gives_ops_and_the_remedy(seen, trace_at):
    assert (seen("run")["status"], len(trace_at[3].slices("aten::add"))) == (0, 10)
    assert "CAP_PERFMON is not enough at this level" in trace_at[3].summary["unavailable"]["thread_state"]


def test_at_level_2_run_gives_counts_on_ops(trace_at):
    summary = trace_at[2].summary
    assert summary["events"]["page-faults"] == {"accuracy": "exact"}
    assert not summary["unavailable"].keys() & {"thread_state", "ebpf"}
    assert len(trace_at[2].slices("aten::add")) == 10
    assert any(trace_at[2].values("aten::add", "on_cpu_us"))


def test_ebpf_says_why_a_thread_slept(results):
    assert WAIT_REASONS.index("timer") in {value for _, _, value in rows(load(results / "waits.recording"), WAKE_UP)}


def test_a_daemon_in_a_pod_reads_another_pods_quota(results, seen):
    assert seen("pod_mount")[3] == "/../../../.."
    status, pid = seen("node_status")["status"], seen("node_status")["pid"]
    assert (status["host"], {lack["name"] for lack in status["setup"]}) == ("node-1", {"pod names"})
    assert {row[1:] for row in rows(load(results / "quota.recording"), "cgroup_cpu_quota_cores")} == {(pid, 0.5)}


def test_root_in_a_third_pod_sees_nothing_of_the_job(seen):
    assert [job["pid"] for job in seen("node_status")["status"]["jobs"]] == [seen("node_status")["pid"]]
    assert seen("other_pod_status")["jobs"] == seen("other_pod_jobs")["jobs"] == []
    assert seen("node_status")["pid"] not in [each["pid"] for each in seen("other_pod_status")["busy"]]


def test_a_job_killed_at_its_memory_limit_reads_out_of_memory(seen):
    assert [job["ended"]["how"] for job in seen("own_pod_jobs")["jobs"]] == ["out_of_memory"]
