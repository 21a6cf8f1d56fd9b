"""Each fault of examples/train.py gives the cause that its guide shows.

A busy machine adds findings of its own, so these ask only that the planted one is among them.
"""

import json
import platform
import re
import subprocess
import sys

import pytest

import profiler_daemon
from support import COMMAND, ROOT, cli, needs_perf, run, wait_for

pytestmark = [pytest.mark.system, needs_perf]

SCRIPT = ROOT / "examples/train.py"
ONE_RANK = [sys.executable, SCRIPT]
TWO_RANKS = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", SCRIPT]
KERNEL_KEEPS_EXIT_STATUS = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (6, 15)
# A leak must grow at a steady rate, so the clock paces these steps, and not the machine's load.
PACED = f"""
import runpy, time
from torch.optim.optimizer import register_optimizer_step_post_hook
import profiler_daemon

ends = []

def pace(*_):
    ends.append(ends[-1] + 0.1 if ends else time.monotonic())
    time.sleep(max(ends[-1] - time.monotonic(), 0))

register_optimizer_step_post_hook(pace)
profiler_daemon.attach()
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder_with_a_daemon(daemon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROFILER_DAEMON_SOCKET", daemon.socket)


def findings_of(job, fault, steps):
    cli("run", "--no-report", "--steps", steps, "--", *job, "--fault", fault, "--steps", steps + 10)
    return profiler_daemon.report("traces").findings


def functions(findings, cause):
    return {place.function for each in findings if each.cause == cause for place in each.where}


def ended_job():
    return wait_for(lambda: [each for each in json.loads(cli("jobs", "--json").stdout)["jobs"] if each["ended"]])[0]


def test_a_slow_logger_is_a_blocking_call():
    assert "log_metrics" in functions(findings_of(ONE_RANK, "slow-logger", 20), "blocking_call")


def test_an_evaluation_is_named():
    assert "evaluate" in functions(findings_of(ONE_RANK, "evaluation", 30), "evaluation")


def test_slow_storage_makes_a_straggler():
    found = {(each.cause, each.rank) for each in findings_of(TWO_RANKS, "slow-storage", 10)}
    assert {("straggler", 1), ("dataloader_wait", 1)} <= found


def test_a_hang_is_blamed_on_rank_1():
    def is_blamed():
        said = cli("stacks", "--all", "--json", check=False).stdout
        findings = json.loads(said)["findings"] if said else []
        return any(each["cause"] == "hang" and each["ranks"] == [1] for each in findings)

    with subprocess.Popen([*COMMAND, "run", "--no-report", "--", *TWO_RANKS, "--fault", "hang"]) as job:
        try:
            wait_for(is_blamed, 120)
        finally:
            job.terminate()


@pytest.mark.skipif(not KERNEL_KEEPS_EXIT_STATUS, reason="optional: needs Linux 6.15 for any process's exit status")
def test_a_crash_is_an_end_by_its_signal():
    without_core_file = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh"]
    cli("run", "--no-report", "--", *without_core_file, *ONE_RANK, "--fault", "crash", check=False)
    assert "signal 11" in " ".join(str(profiler_daemon.report(job=ended_job()["job"])).split())


def test_a_leak_is_memory_growth():
    # With a fixed threshold each batch has a mapping of its own, so the heap's holes add no noise.
    run([sys.executable, "-c", PACED, "--fault", "leak", "--steps", 100], env={"MALLOC_MMAP_THRESHOLD_": 1 << 17})
    assert "memory_growth" in {each.cause for each in profiler_daemon.report(job=ended_job()["job"]).findings}
