"""Jobs that do what a profiler does not expect. They end well, and `run` says what it got or why it got nothing."""

import sys
import textwrap

import pytest

from support import SHARED, cli, needs_perf, needs_shared, old_torch, run
from support.merged import Trace
from support.training import step_numbers

pytestmark = needs_perf

PRELUDE = """\
import gc, os, signal, sys, threading, time
gc.disable()  # Collections are a third of the time that torch takes to start and to end.
import torch
torch.set_num_threads(1)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
gc.freeze()
gc.enable()

def train(count, optimizer=optimizer, model=model):
    for _ in range(count):
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()

def own_profile():
    with torch.profiler.profile() as own:
        torch.ones(3).neg()
    assert "aten::neg" in [each.key for each in own.key_averages()]
"""


@pytest.fixture
def under_run(shared_daemon, tmp_path):
    """Returns what `run` said, and the traces."""

    def under_run(code, *options, python=(sys.executable,), status=0, env=None):
        words = ["--socket", shared_daemon.socket, "-o", tmp_path / "traces", "--no-report", "--quiet", *options]
        program = code if isinstance(code, list) else ["-c", PRELUDE + textwrap.dedent(code)]
        done = cli("run", *words, "--", *python, *program, check=False, env=env)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
        assert ".json" not in done.stdout
        return done.stderr, [Trace(path) for path in sorted((tmp_path / "traces").iterdir())]

    return under_run


@needs_shared
@pytest.mark.system
@pytest.mark.parametrize("case", ["preempted", "fullgraph", "script_in_capture", "itt_in_capture"])
def test_the_shared_cases(under_run, case):
    _, (trace,) = under_run([SHARED / "cases/awkward.py", case])
    assert step_numbers(trace)[0] == 5


@pytest.mark.system
def test_a_slow_start_and_slow_first_steps_are_no_stall(under_run):
    code = "time.sleep(6); model(torch.ones(8)); time.sleep(6); train(3)"
    said, (trace,) = under_run(code, "--skip", 0, "--steps", 3)
    assert (step_numbers(trace), "stopped making steps" in said) == ([0, 1, 2], False)
    assert 6e6 < trace.slices("ProfilerStep#0")[0]["dur"] < 11.9e6


@pytest.mark.system
@pytest.mark.parametrize(
    "code",
    [
        "with torch.autograd.profiler.emit_itt(): train(2)",
        "with torch.autograd.profiler.profile(): train(2)",
        "with torch.autograd.profiler_legacy.profile(): train(2)",
        "own_profile()",
        # emit_nvtx synchronizes the device first, and a build without CUDA cannot start it at all.
        "torch.cuda.synchronize = lambda: None\n"
        "try: torch.autograd.profiler.emit_nvtx().__enter__()\n"
        "except RuntimeError as error: assert 'CUDA' in str(error), error",
    ],
)
def test_each_kind_of_the_jobs_own_profiler_wins(under_run, code):
    said, (trace,) = under_run(f"train(7)\n{code}\ntrain(5)")
    assert (step_numbers(trace), "The job started its own profiler" in said) == ([5, 6], True)
    assert trace.slices("Unfinished step 7")


@pytest.mark.system
def test_the_jobs_profiler_on_another_thread_wins_also_when_ours_cannot_be_stopped(under_run, tmp_path):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        train(7)
        started, stepped = threading.Event(), threading.Event()
        def profile():
            with torch.profiler.profile() as own:
                started.set(); stepped.wait(); torch.ones(3).neg()
            own.export_chrome_trace(os.environ["OWN"])
        future = ThreadPoolExecutor().submit(profile)
        started.wait(); train(5); stepped.set(); future.result(); train(2)
        assert "aten::neg" in open(os.environ["OWN"]).read()
        assert not torch.autograd._profiler_enabled()
    """
    said, _ = under_run(code, env={"OWN": tmp_path / "own.json"})
    assert "The job started its own profiler" in said


@pytest.mark.system
@pytest.mark.parametrize("options", [(), ("--profile-memory", "--with-stack")])
def test_a_forked_childs_own_profiler_records(under_run, options):
    code = """
        train(7)
        if not (child := os.fork()):
            own_profile()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        train(5)
    """
    _, (trace,) = under_run(code, *options)
    assert step_numbers(trace) == [5, 6, 7, 8, 9]


@pytest.mark.system
def test_no_warning_raises_under_w_error(under_run, tmp_path):
    code = f"""
        import gc, profiler_daemon
        train(4, model=torch.compile(model, backend="eager"))
        with profiler_daemon.profile(perf_events="absent_pmu/event=1/") as prof:
            train(1)
        prof.export_chrome_trace("/proc/trace.json")
        prof.export_chrome_trace("{tmp_path}/own.json")
        with profiler_daemon.record("absent_pmu/event=1/"):
            pass
        del prof
        gc.collect()
    """
    options = ["--skip", 0, "--steps", 3, "--activities", "cpu,cuda", "--with-modules", "--with-flops"]
    said, (trace,) = under_run(code, *options, python=(sys.executable, "-W", "error"))
    assert step_numbers(trace) == [0, 1, 2]
    assert (said.count("cannot count"), said.count("no trace was written")) == (2, 1)
    assert "There is no cuda activity" in said
    assert "ResourceWarning" not in said


@pytest.mark.system
@pytest.mark.parametrize(
    ("code", "status", "reason"),
    [
        ("with torch.profiler.profile(): train(12)", 0, "its own profiler was on"),
        ("train(3)", 0, "See --skip"),
        ("pass", 0, "imported torch, and made no step"),
        ("train(3); os._exit(0)", 0, "os._exit, or outlived the command, before its capture began"),
        ("train(7); os.kill(os.getpid(), 9)", -9, "ended by a signal, before its capture was saved"),
        ("model.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())\n"
         "for _ in range(12): model(torch.ones(8)).sum().backward()", 0, "inside the backward pass"),
    ],
)  # fmt: skip
def test_nothing_captured_has_its_true_reason(under_run, code, status, reason):
    said, traces = under_run(code, status=status)
    assert (reason in said, "--skip" in said, traces) == (True, "--skip" in reason, [])
    assert ("The command was ended by signal 9" in said) == (status == -9)


@pytest.mark.system
def test_run_starts_when_the_jobs_own_profiler_has_ended(under_run):
    said, (trace,) = under_run("with torch.profiler.profile(): train(7)\ntrain(7)")
    assert step_numbers(trace)[0] == 8
    assert "At step 5 its own profiler was on, so it starts at step 8" in said


@pytest.mark.system
@pytest.mark.parametrize("version", [None, "2.5.1"])
def test_a_range_that_outlives_a_capture_writes_into_no_freed_memory(under_run, version):
    """glibc finds the damage only at times, so this looks at its cause: the first profiler's callback running again."""
    code = """
        train(6)
        with torch.profiler.record_function("epoch") as epoch:
            train(6)
            own = torch.profiler.profile()
            own.start()
            fresh = [bytearray(b"x" * size) for size in range(1000, 400_000, 997)]
        own.stop()
        assert all(each.count(b"x") == len(each) for each in fresh)
    """
    _, (trace,) = under_run(code, python=(old_torch.python_with(version) if version else sys.executable,))
    # torch gives a range its id, and marks it as finished, when that callback runs.
    last = trace.slices("epoch")[-1]["args"]
    assert ("Record function id" in last, last.get("finished", True)) == (True, True)


def test_the_steps_of_the_jobs_own_waiting_profiler_are_not_taken_for_ours(under_run):
    code = """
        with torch.profiler.profile(schedule=torch.profiler.schedule(wait=50, warmup=1, active=1)) as own:
            for _ in range(12):
                train(1)
                own.step()
    """
    _, (trace,) = under_run(code)
    assert step_numbers(trace) == [5, 6, 7, 8, 9]
    assert trace.slices("The job's ProfilerStep#6")


def test_a_warm_ups_optimizer_does_not_hide_the_one_that_trains(under_run):
    _, (trace,) = under_run("train(1); train(12, torch.optim.Adam(model.parameters()))")
    assert len(trace.slices("Optimizer.step#Adam")) == len(step_numbers(trace)) == 5


def test_the_hook_replaces_nothing_of_record_function_and_leaves_cprofile_on(under_run):
    code = """
        import cProfile
        before = dict(vars(torch.profiler.record_function))
        with cProfile.Profile():
            own = sys.getprofile()
            train(7)
            assert torch.autograd._profiler_enabled() and dict(vars(torch.profiler.record_function)) == before
            train(5)
            assert own is None or sys.getprofile() is own
    """
    under_run(code, "--with-stack")


def test_a_python_without_torch_loads_nothing_more(shared_daemon, tmp_path):
    command = [sys.executable, "-c", "import sys; print(*sys.modules)"]
    ours = cli("run", "--socket", shared_daemon.socket, "-o", tmp_path, "--", *command)
    assert set(ours.stdout.split()) - set(run(command).stdout.split()) <= {"sitecustomize"}


@pytest.mark.system
def test_an_unsupported_torch_gives_one_message_with_its_version(under_run):
    python = old_torch.python_with("2.3.1")
    said, traces = under_run("train(12)", python=(python,))
    assert (said.count("2.3.1"), len(said.splitlines()), traces) == (1, 1, [])
    for code in ("profiler_daemon.attach(); train(3)", "with profiler_daemon.profile(): train(3)"):
        done = run([python, "-c", f"{PRELUDE}import profiler_daemon\n{code}"], env=old_torch.ENVIRONMENT)
        assert done.stderr.count("torch 2.3.1 is not supported") == 1
