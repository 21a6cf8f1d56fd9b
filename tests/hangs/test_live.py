"""Real jobs that stop, and real jobs that only seem to."""

import contextlib
import json
import time

import pytest

from support import ROOT, SHARED, cli, needs_shared, wait_for
from support.jobs import running
from support.lives import ask, job
from support.processes import await_asleep

STUCK = ROOT / "tests/support/stuck_job.py"
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 3)
HUNG = {
    "lock": ("lock", "The thread flusher waits for a lock, a queue or a thread in flush_metrics"),
    "native_gil": ("native_gil", "in one native call that holds the GIL"),
    "stopped": ("stopped", "kill -CONT"),
    "polling": ("polling", "is sleeping"),
    "dead_worker": ("dead_worker", "was ended by signal 9"),
    "dead_pool_worker": ("dead_pool_worker", "ended when the steps stopped"),
    "full_pipe": ("full_pipe", "is writing to a full pipe"),
}
HEALTHY = {
    "stepping": "is making steps",
    "evaluating": "is at work",
    "busy_child": "a child process that is at work",
    "saving": "is saving a checkpoint",
}


@pytest.fixture(scope="module")
def answers(shared_daemon):
    """One snapshot of them all."""
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(job(shared_daemon, STUCK, case, SLURM_JOB_ID=case)) for case in HUNG | HEALTHY]
        pids = {case: int(each.stdout.readline()) for case, each in zip(HUNG | HEALTHY, jobs, strict=True)}
        time.sleep(4)
        yield pids, ask(shared_daemon, "stacks", "--all")


@pytest.mark.parametrize("case", HUNG)
def test_a_hang_is_named_with_its_line(answers, case):
    (finding,) = [each for each in answers[1]["findings"] if each["job"] == case]
    assert (finding["cause"], finding["where"][0]["function"]) == ("hang", HUNG[case][0])
    assert HUNG[case][1] in finding["message"]


@pytest.mark.parametrize("case", HEALTHY)
def test_a_job_at_work_is_not_hung(answers, case):
    pids, found = answers
    assert case not in [each["job"] for each in found["findings"]]
    assert any(f"pid {pids[case]} " in note and HEALTHY[case] in note for note in found["notes"]), found["notes"]


def test_the_groups_hold_the_jobs_threads_and_none_of_ours(answers):
    threads = [thread for group in answers[1]["groups"] for thread in group["threads"] if thread["job"] == "lock"]
    assert sorted(each["name"] for each in threads) == ["MainThread", "flusher"]


def test_report_and_trace_give_the_same_verdict(answers, shared_daemon, tmp_path):
    cli("trace", "--pid", answers[0]["full_pipe"], "-o", tmp_path, "--socket", shared_daemon.socket)
    for found in (ask(shared_daemon, "report", tmp_path), ask(shared_daemon, "report", "--job", "full_pipe")):
        assert "is writing to a full pipe in full_pipe" in found["findings"][0]["message"]


def test_a_python_that_is_not_attached_gives_stacks_and_no_verdict():
    with running("def serve(): input()\nserve()") as process:
        await_asleep(process.pid)
        found = json.loads(cli("stacks", "--pid", process.pid, "--json").stdout)
    assert (found["findings"], found["groups"][0]["frames"][0]["function"]) == ([], "serve")
    done = cli("stacks", "--pid", process.pid, check=False)
    assert (done.returncode, "no such process" in done.stderr) == (1, True)


@pytest.mark.system
def test_the_rule_saves_stacks_once_also_after_a_restart(start_daemon, tmp_path):
    daemon = start_daemon()
    with job(daemon, STUCK, "native_gil") as process:
        process.stdout.readline()
        daemon.stop()
        daemon.config.write_text(
            daemon.config.read_text() + "triggers: [{name: a, when: {no_step_for: 4s}, cooldown: 0s}]"
        )
        daemon.start()
        (saved,) = wait_for(lambda: ask(daemon, "captures", "list")["captures"])
        time.sleep(2.5)
        assert daemon.status()["triggers"][0]["fired"] == 1
    assert "made no step" in saved["why"] and "native_gil" in saved["verdict"]
    cli("captures", "get", saved["id"], "-o", tmp_path, "--socket", daemon.socket)
    assert (
        json.loads((tmp_path / f"{saved['id']}.stacks.json").read_text())["groups"][0]["frames"][1]["function"]
        == "native_gil"
    )


def after_they_stop(daemon, *words, ranks=1):
    def have_stopped():
        times = [each["stepped_at"] for each in daemon.status()["jobs"] if each.get("step", 0) >= 10]
        return len(times) == ranks and time.monotonic_ns() - max(times) > 4e9

    with job(daemon, *(TORCHRUN if ranks > 1 else ()), *words):
        wait_for(have_stopped, 90)
        return ask(daemon, "stacks", "--all")


@pytest.mark.system
@pytest.mark.parametrize(
    ("case", "ranks", "words"),
    [("mismatched", [2], "wait for each other"), ("stopped_rank", [1], "wait for it in all_reduce")],
)
def test_ranks_that_wait_name_whom_for(daemon, case, ranks, words):
    found = after_they_stop(daemon, STUCK, case, ranks=3)
    assert found["findings"][0]["ranks"] == found["groups"][0]["ranks"] == ranks
    assert words in found["findings"][0]["message"]


@pytest.mark.system
def test_ranks_that_wait_for_an_evaluation_are_not_hung(daemon):
    assert after_they_stop(daemon, STUCK, "evaluating_rank", ranks=3)["findings"] == []


@pytest.mark.system
def test_a_job_that_compiles_is_not_hung(daemon):
    with job(daemon, STUCK, "compiling"):
        wait_for(lambda: "is compiling" in cli("stacks", "--all", "--socket", daemon.socket, check=False).stdout, 90)
        time.sleep(3)
        assert ask(daemon, "stacks", "--all")["findings"] == []


@pytest.mark.system
@needs_shared
@pytest.mark.parametrize(
    ("case", "ranks", "function", "words"),
    [
        ("uneven_ranks", 3, "wait_for_next_epoch", "Ranks 0 and 2 wait for it in all_reduce"),
        ("fork_after_openmp", 1, "preprocess", "forked after threads had started"),
        ("full_pipe", 1, "<module>", "full pipe"),
    ],
)
def test_the_reported_hangs(daemon, case, ranks, function, words):
    (finding,) = after_they_stop(daemon, SHARED / "cases/hung.py", case, ranks=ranks)["findings"]
    assert (finding["where"][0]["function"], words in finding["message"]) == (function, True)
