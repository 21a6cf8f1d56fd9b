"""What counts as a step, and a hook that outlives daemons."""

import json
import os
import signal
import statistics
import subprocess
import time
from functools import partial

from support import OTHER_USER, USER, as_user, needs_perf, needs_root, wait_for
from support.daemons import Client, of_type, spans
from support.jobs import BUSY, running
from support.merged import Trace
from support.training import TRAINER, assert_counted, await_jobs, capture, trace_command, training

LOOP = """\
import profiler_daemon, time
profiler_daemon.attach()
while True:
    time.sleep(0.01)
    profiler_daemon.step()
"""
SPINNING = LOOP.replace("time.sleep(0.01)", "end = time.thread_time() + 0.03\n    while time.thread_time() < end: pass")


def test_the_job_and_the_daemon_start_in_either_order(daemon, monkeypatch, tmp_path):
    monkeypatch.setenv("PROFILER_DAEMON_SOCKET", daemon.socket)
    daemon.stop()
    with running(LOOP) as job:
        for _ in range(2):
            daemon.start()
            await_jobs(daemon, "attached")
            (target,) = capture(daemon.socket, tmp_path, "--pid", job.pid, "--duration", "100ms")
            assert target["kind"] == "attached"
            assert target["trace"].slices("<module> (<string>:")
            assert target["trace"].slices("Step")
            daemon.stop(signal.SIGKILL)
        assert job.poll() is None


@needs_root
def test_a_user_triggers_only_their_own(daemon, monkeypatch, folder):
    monkeypatch.setenv("PROFILER_DAEMON_SOCKET", daemon.socket)
    with running(LOOP, partial(as_user, USER)) as job:
        await_jobs(daemon, "attached")
        words = [daemon.socket, folder, "--pid", job.pid, "--duration", "50ms"]
        assert capture(*words, wrap=partial(as_user, OTHER_USER), status=1)[0]["reason"] == "not_yours"
        assert os.stat(capture(*words, wrap=partial(as_user, USER))[0]["file"]).st_uid == USER


@needs_perf
def test_only_the_first_optimizer_ends_steps_until_step_is_called_and_an_exit_ends_a_capture(daemon, tmp_path):
    with training([*TRAINER, "attach"], PROFILER_DAEMON_SOCKET=daemon.socket) as job:
        job.do("other = torch.optim.SGD([torch.ones(1)]); [other.step() for _ in range(1000)]")
        steps = job.do("[profiler_daemon.step() for _ in range(8)]; profiler_daemon.attach()")
        job.do("[train() for _ in range(5)]")
        wait_for(lambda: [each["step"] for each in await_jobs(daemon, "attached")] == [steps + 7])

        job.do("optimizer.register_step_post_hook(lambda *_: profiler_daemon.step())")
        command = trace_command(daemon.socket, tmp_path, "--pid", job.pid, "--steps", 100_000)
        with subprocess.Popen(command, stdout=-1, stderr=-1, text=True) as process:
            assert any("capturing" in line for line in process.stderr)
            job.do("pass")
            job.finish()
            (target,) = json.loads(process.communicate()[0])["targets"]
    assert "The job ended after" in target["notes"][0]
    assert_counted(Trace(target["file"]))


def test_a_steps_runnable_time_shows_a_neighbour(daemon, monkeypatch):
    monkeypatch.setenv("PROFILER_DAEMON_SOCKET", daemon.socket)
    with running(BUSY) as neighbour, running(SPINNING) as job:
        for pid in (neighbour.pid, job.pid):
            os.sched_setaffinity(pid, {min(os.sched_getaffinity(0))})
        pinned = time.monotonic_ns()

        def since():
            return [step for step in spans(daemon.history(), "step")[1:] if step["start"] > pinned]

        steps = wait_for(lambda: len(found := since()) >= 8 and found)
    on_cpu, runnable = ([step[key] for step in steps] for key in ("on_cpu_us", "runnable_us"))
    assert 30_000 <= min(on_cpu) <= statistics.median(on_cpu) < 33_000
    # A wait between the readings of two clocks counts in the step beside it, so this adds the steps up.
    assert sum(on_cpu + runnable) <= (steps[-1]["end"] - steps[0]["start"]) / 1000 * 1.05
    assert sum(runnable) > 15_000 * len(steps)


@needs_root
def test_steps_under_a_new_quota_are_throttled_or_unknown_and_never_zero(daemon, monkeypatch, quarter_core):
    monkeypatch.setenv("PROFILER_DAEMON_SOCKET", daemon.socket)
    with running(SPINNING.replace("0.03", "0.06")) as job:  # Over two periods' quota, so that every step is throttled.
        wait_for(lambda: spans(daemon.history(), "step"))
        (quarter_core / "cgroup.procs").write_text(str(job.pid))
        moved = time.monotonic_ns()

        def since():
            return [step["throttled_us"] for step in spans(daemon.history(), "step") if step["start"] > moved]

        wait_for(lambda: sum(each > 1000 for each in since()) >= 3)
        assert 0 not in since()[:2]


def test_a_flood_of_steps_is_cut_and_counted_and_false_ones_are_refused(daemon):
    def batch(rows, **changes):
        return {"type": "spans", "name": "step", **dict.fromkeys(("start", "end", "value"), bytes(8 * rows)), **changes}

    with Client(daemon.socket) as job:
        job.send(type="attach")
        for _ in range(100):
            job.send(**batch(1000))

        def total():
            job.send(**batch(1, value=b"\0\0\0\0\0\0\xf0\x3f"))
            records = daemon.history()
            kept = sum(each["value"] == 0 for each in spans(records, "step"))
            return kept < 100_000 <= kept + sum(gap["count"] for gap in of_type(records, "gap"))

        wait_for(total)
        job.send(**batch(1, end=b"\xff" * 7 + b"\x7f"))
        assert job.refusal()[0] == "bad_request"
