"""One real training job meets everything in turn, and must end with the loss that it would have had alone."""

import datetime
import json
import math
import signal
import subprocess
import time

import pytest

from profiler_daemon.cli import main
from support import cli, needs_perf, run, wait_for
from support.daemons import Client, spans
from support.jobs import IDLE, running
from support.merged import Trace
from support.training import TRAINER, assert_counted, await_jobs, capture, step_numbers, trace_command, training

pytestmark = needs_perf


@pytest.fixture(scope="module")
def job(shared_daemon):
    environment = {"PROFILER_DAEMON_SOCKET": shared_daemon.socket, "SLURM_JOB_ID": "77", "SLURM_PROCID": "3"}
    with training([*TRAINER, "attach"], **environment) as job:
        await_jobs(shared_daemon, "attached")
        yield job
        steps, loss = job.finish()
    assert run([*TRAINER, f"steps={steps}", "hurry"]).stdout.split()[-2:] == [steps, loss]


@pytest.fixture
def trace(shared_daemon, job, tmp_path):
    def trace(*words, **options):
        (target,) = capture(shared_daemon.socket, tmp_path, "--pid", job.pid, *words, **options)
        return target

    return trace


def started(daemon, folder, *words):
    """A `trace` whose capture is running."""
    process = subprocess.Popen(trace_command(daemon.socket, folder, *words), stdout=-1, stderr=-1, text=True)
    assert any("capturing" in line for line in process.stderr)
    return process


def when_captured(job, code):
    """The job runs it in the first step of the next capture, and then answers."""
    lines = f"while not torch.autograd._profiler_enabled(): train()\n{code}"
    job.tell(f"exec({lines!r})")


def test_steps_with_counts_options_and_rank(trace):
    target = trace("--steps", 3, "--record-shapes", "--with-stack", "--profile-memory", "--with-flops", "--gzip")
    found = target["trace"]
    assert_counted(found, steps=3)
    first = step_numbers(found)[0]
    assert step_numbers(found) == [first, first + 1, first + 2]
    assert found.values("aten::addmm", "Input Dims")[0][:2] == [[8], [4, 8]]
    assert {"python_function", "cpu_instant_event"} <= {event.get("cat") for event in found.events}
    assert (target["rank"], found.top["distributedInfo"]["rank"], "rank3_" in target["file"]) == (3, 3, True)
    assert (found.summary["clock"]["method"], found.summary["lost"], target["notes"]) == ("marks", {}, [])
    assert target["pause_ms"] > 0 and target["missed_steps"] is False


def test_steps_hold_the_jobs_ranges_whole(trace):
    found = trace("--steps", 4)["trace"]
    for name in ("whole step", "Optimizer.step#"):
        for step, inner in zip(found.slices("ProfilerStep#"), found.slices(name), strict=True):
            assert step["ts"] <= inner["ts"] < inner["ts"] + inner["dur"] <= step["ts"] + step["dur"] + 0.002
            assert inner["args"].get("finished", True)


def test_a_duration_from_a_given_time_by_job_id(shared_daemon, job, tmp_path):
    start = time.time() + 1.5
    when = datetime.datetime.fromtimestamp(start, datetime.timezone.utc).isoformat().replace("+00:00", "Z")
    (target,) = capture(shared_daemon.socket, tmp_path, "--job", 77, "--duration", "200ms", "--start-at", when)
    steps = target["trace"].slices("ProfilerStep#")
    assert (target["trace"].top["baseTimeNanoseconds"] / 1e3 + steps[0]["ts"]) / 1e6 >= start - 0.001
    # The job reads the clock a moment before it marks a step, and may lose the CPU in between.
    assert all(step["ts"] - steps[0]["ts"] < 200_000 for step in steps[:-1])
    assert steps[-1]["ts"] + steps[-1]["dur"] - steps[0]["ts"] > 150_000


@pytest.mark.system
def test_from_a_given_step_or_a_multiple(trace, job):
    wanted = job.do("pass") + 400  # The command must start, and give its order, before then.
    assert step_numbers(trace("--steps", 2, "--start-step", wanted)["trace"]) == [wanted, wanted + 1]
    assert step_numbers(trace("--steps", 1, "--step-multiple", 16)["trace"])[0] % 16 == 0
    late = trace("--steps", 1, "--start-step", 1)
    assert "Step 1 had passed" in late["notes"][0] and late["missed_steps"]


@pytest.mark.system
def test_a_hundred_triggers_give_a_hundred_traces(shared_daemon, job, tmp_path):
    for _ in range(100):
        assert main(["trace", "--socket", shared_daemon.socket, "--all", "--steps", "1", "-o", str(tmp_path)]) == 0
    traces = [Trace(path) for path in tmp_path.iterdir()]
    assert len({step_numbers(each)[0] for each in traces}) == 100
    for each in traces:
        assert_counted(each, steps=1)


def test_each_process_has_its_own_end(shared_daemon, job, tmp_path):
    with running(IDLE) as plain:
        targets = capture(
            shared_daemon.socket, tmp_path, "--pid", job.pid, 2**31 - 1, plain.pid, "--steps", 1, status=3
        )
    ends = {target["pid"]: (target["kind"], target["reason"]) for target in targets}
    assert ends == {job.pid: ("attached", None), 2**31 - 1: (None, "no_such_pid"), plain.pid: ("other", None)}


def test_an_overlapping_trigger_is_busy_and_ctrl_c_frees_the_job(shared_daemon, job, tmp_path, trace):
    with started(shared_daemon, tmp_path, "--pid", job.pid, "--duration", "1h") as first:
        assert trace("--steps", 1, status=1)["reason"] == "busy"
        first.send_signal(signal.SIGINT)
        assert first.wait() == 130
    assert list(tmp_path.iterdir()) == []
    assert_counted(trace("--steps", 2)["trace"], steps=2)


@pytest.mark.parametrize("begin", ["own.start()", "own.prepare_trace()"])
def test_it_is_refused_while_the_jobs_own_profiler_is_on(trace, job, begin):
    job.do(f"own = torch.profiler.profile(); {begin}")
    assert "its own profiler is on" in trace("--steps", 1, status=1)["message"]
    job.do("own.start_trace()" if "prepare" in begin else "pass")
    job.do("own.stop(); assert 'planted' in {each.key for each in own.key_averages()}")


def test_it_makes_way_for_the_jobs_own_profiler(shared_daemon, job, tmp_path):
    with started(shared_daemon, tmp_path, "--pid", job.pid, "--duration", "1h") as process:
        job.do("pass")
        job.do("own = torch.profiler.profile(); own.start()")
        job.do("own.stop(); assert 'planted' in {each.key for each in own.key_averages()}")
        (target,) = json.loads(process.communicate()[0])["targets"]
    assert target["notes"] == ["The job started its own profiler."]
    assert_counted(Trace(target["file"]))


def test_workers_that_fork_during_a_capture_are_followed_and_record_nothing(shared_daemon, trace, job):
    options = "num_workers=2, multiprocessing_context='fork', generator=torch.Generator()"
    loader = (
        f"torch.utils.data.DataLoader(range(4), {options}, collate_fn=lambda _: torch.autograd._profiler_enabled())"
    )
    when_captured(job, f"assert not any({loader})")
    found = trace("--steps", 3, "--profile-memory")["trace"]
    job.answer()
    names = [event["args"].get("name", "") for event in found.events if event["ph"] == "M"]
    assert sum(name.endswith("(child)") for name in names) >= 2
    assert len(await_jobs(shared_daemon, "attached")) == 1


HANG = "def wait_for_the_test(): os.read(0, 1)\nwait_for_the_test()"


def test_a_hung_job_gives_states_and_stacks(trace, job):
    job.tell(f"exec({HANG!r})")
    target = trace("--steps", 5)
    job.tell("")
    job.answer()
    assert "made no step" in target["notes"][0] and target["missed_steps"]
    assert target["trace"].slices("wait_for_the_test (<string>:1)")
    assert max(each["dur"] for each in target["trace"].slices("Blocked")) > 400_000


def test_a_job_that_serves_on_another_thread_gives_its_ops(trace, job):
    serve = "while not done.is_set(): touch(fresh_pages(10)); torch.ones(3).neg(); time.sleep(0.005)"
    job.do(f"import threading as t; done = t.Event(); server = t.Thread(target=exec, args=({serve!r}, globals()))")
    job.tell("server.start(); os.read(0, 1); done.set()")
    found = trace("--duration", "300ms")["trace"]
    job.tell("")
    job.answer()
    assert len(found.slices("aten::neg")) > 3
    assert None not in found.values("aten::neg", "on_cpu_us")


@pytest.mark.parametrize("waiting", ["while not select.select([0], [], [], 0.01)[0]: torch.ones(3).neg()", "pass"])
def test_steps_that_stop_during_a_capture_do_not_leave_the_profiler_on(trace, job, waiting):
    when_captured(job, f"{waiting}\nos.read(0, 1)")
    target = trace("--duration", "300ms")
    job.tell("")
    job.answer()
    job.do("pass")
    job.do("assert not torch.autograd._profiler_enabled()")
    assert "stopped making steps" in target["notes"][0] and target["missed_steps"]
    assert bool(target["trace"].slices("aten::neg")) == (waiting != "pass")
    assert target["trace"].slices("<module> (trainer.py")


def test_a_stopped_job_gives_counters_and_is_free_afterwards(trace, job):
    job.send_signal(signal.SIGSTOP)
    target = trace("--duration", "100ms")
    job.send_signal(signal.SIGCONT)
    assert "does not answer" in target["notes"][0] and target["missed_steps"]
    assert target["trace"].values("Capture", "on_cpu_us") == [0]
    job.do("pass")
    assert_counted(trace("--steps", 1)["trace"], steps=1)


@pytest.mark.system
def test_a_compiled_optimizer_does_not_compile_the_hook(daemon, tmp_path):
    with training([*TRAINER, "attach"], PROFILER_DAEMON_SOCKET=daemon.socket) as compiled:
        compiled.do("optimizer.step = torch.compile(optimizer.step, backend='eager'); train(); train(); train()")
        (target,) = capture(daemon.socket, tmp_path, "--pid", compiled.pid, "--steps", 3)
        compiled.finish()
    assert len(step_numbers(target["trace"])) == 3
    assert not [event for event in target["trace"].events if "entire_frame_compile" in event["name"]]
    ends = [step["ts"] + step["dur"] for step in target["trace"].slices("ProfilerStep")]
    regions = target["trace"].slices("Torch-Compiled Region")
    assert regions
    assert not [each for each in regions for end in ends if each["ts"] < end < each["ts"] + each["dur"] - 0.01]


@pytest.mark.system
def test_a_long_compilation_does_not_end_a_capture(daemon, tmp_path):
    with training([*TRAINER, "attach"], PROFILER_DAEMON_SOCKET=daemon.socket) as job:
        job.do("import time, profiler_daemon.client.hook.capture as hook; hook._LONGEST_STEP = 2 * 10**9")
        job.do("slow = torch.compile(lambda x: x + 1, backend=lambda graph, _: time.sleep(3) or graph)")
        job.do(
            "optimizer.register_step_pre_hook("
            "lambda *_: None if torch.autograd._profiler_enabled() and slow(torch.ones(1)) else None)"
        )
        (target,) = capture(daemon.socket, tmp_path, "--pid", job.pid, "--steps", 3)
        job.finish()
    assert len(step_numbers(target["trace"])) == 3
    assert not [note for note in target["notes"] if "stopped making steps" in note]


def test_history_holds_what_each_step_cost(shared_daemon, job):
    worker = "[os._exit(spin(0.1) or 0) if not os.fork() else None, train(), os.wait()]"
    planted = {
        "on_cpu_us": (job.do("spin(0.1)"), 100_000),
        "page_faults": (job.do("touch(fresh_pages(5000))"), 5000),
        "workers_cpu_us": (job.do(worker), 100_000),
        "gc_us": (job.do("gc.unfreeze(); gc.collect(); gc.freeze()"), 1000),
    }
    last = job.do("pass")
    wait_for(lambda: last in {step["value"] for step in spans(shared_daemon.history(), "step")})
    records = shared_daemon.history(pid=job.pid)
    steps = {int(step["value"]): step for step in spans(records, "step")}
    assert sorted(steps) == list(range(len(steps)))
    for key, (number, least) in planted.items():
        assert sum(steps[each][key] for each in (number - 1, number)) >= least > steps[last][key] * 2, key
    assert steps[last]["runnable_us"] >= 0
    assert steps[last]["throttled_us"] == 0 or math.isnan(steps[last]["throttled_us"])
    collected = steps[planted["gc_us"][0]]
    assert any(
        collected["start"] < each["start"] < each["end"] < collected["end"] for each in spans(records, "python_gc")
    )


def test_the_request_works_from_plain_msgpack_and_no_text_becomes_config(shared_daemon, job):
    records = Client(shared_daemon.socket).ask("trace", pid=job.pid, steps=1)
    assert [each["state"] for each in records if each["type"] == "capture"][-3:] == ["part", "part", "done"]
    for bad in ({"activities": ["cpu\nA=1"]}, {"options": ["x"]}, {"folder": "/tmp\nA=1"}, {"folder": "/tmp/../etc"}):
        assert Client(shared_daemon.socket).ask("trace", pid=job.pid, **bad)[-1]["code"] == "bad_request"


def test_trace_ends_with_the_summary(shared_daemon, job, tmp_path):
    done = cli("trace", "--socket", shared_daemon.socket, "--pid", job.pid, "--steps", 3, "-o", tmp_path)
    assert f"{done.stdout.strip()}: 3 steps, from ProfilerStep ranges." in done.stderr


def test_a_recording_of_the_job_names_a_slow_loader(shared_daemon, job, tmp_path):
    options = "collate_fn=lambda _: time.sleep(0.4), generator=torch.Generator()"
    job.do(f"slow = iter(torch.utils.data.DataLoader(range(9), {options}))")
    step = job.do("next(slow)")
    wait_for(lambda: any(each.get("step", 0) > step + 1 for each in shared_daemon.status()["jobs"]))
    cli("record", "--socket", shared_daemon.socket, "--pid", job.pid, "--last", "1m", "-o", tmp_path / "run")
    steps = json.loads(cli("report", tmp_path / "run", "--json").stdout)["steps"]
    waits = {each["step"]: each["parts_us"].get("dataloader_wait", 0) for each in steps}
    assert waits[step] > 300_000 > waits[step + 1]  # Earlier tests of this job stop it, perhaps in its loader.
