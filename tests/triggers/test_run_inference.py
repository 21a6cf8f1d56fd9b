"""`run --step` and `run --duration` on a script that has no optimizer and nothing of ours."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from profiler_daemon.cli import main
from support import COMMAND, cli, needs_perf, run, wait_for
from support.merged import Trace
from support.training import TRAINER, step_numbers

pytestmark = needs_perf
system = pytest.mark.system
JOB = [sys.executable, Path(__file__).with_name("inference_job.py")]


@pytest.fixture
def profiled(shared_daemon, tmp_path):
    def start(*words):
        done = cli("run", "--socket", shared_daemon.socket, "--quiet", *words, cwd=tmp_path)
        assert "the hook failed" not in done.stderr
        return done, [Trace(path) for path in (tmp_path / "traces").iterdir()]

    return start


def calls_in_steps(trace):
    """For each step, the numbers of the job's calls that overlap it. One that began before the capture is absent."""
    return [
        [
            int(call["name"].split()[1])
            for call in trace.slices("number ")
            if call["ts"] < step["ts"] + step["dur"] and step["ts"] < call["ts"] + call["dur"]
        ]
        for step in trace.slices("ProfilerStep#")
    ]


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("predict", "server"),
        pytest.param("request", "loader", marks=system),
        pytest.param("Net", "scripted", marks=system),
    ],
)
def test_each_call_with_the_name_is_a_step(profiled, tmp_path, name, mode):
    done, (trace,) = profiled("--step", name, "--skip", 2, "--steps", 3, "--", *JOB, mode)
    assert step_numbers(trace) == [2, 3, 4]
    assert calls_in_steps(trace) == [[] if name == "Net" else [2], [3], [4]]
    assert f'3 steps, from each "{name}"' in done.stderr
    report = json.loads(cli("report", "traces", "--json", cwd=tmp_path).stdout)
    assert [step["step"] for step in report["steps"]] == [2, 3, 4]


@system
def test_a_compiled_model_compiles_and_computes_as_it_does_alone(profiled):
    done, (trace,) = profiled("--step", "Net", "--", *JOB, "compiled")
    assert calls_in_steps(trace) == [[], [6], [7], [8], [9]]
    assert done.stdout == run([*JOB, "compiled"]).stdout
    assert "Warning" not in done.stderr


@system
def test_a_profiler_of_one_thread_ends_with_that_thread(profiled):
    done, (trace,) = profiled("--step", "Net", "--with-stack", "--", *JOB, "thread for each")
    assert step_numbers(trace) == [5]
    assert "The thread that it followed ended" in done.stderr


def test_a_duration_begins_after_loading_and_ends_with_the_job(profiled):
    done, (trace,) = profiled("--duration", "10m", "--", *JOB, "loader")
    assert trace.slices("aten::eye") == []
    assert len(trace.slices("aten::relu")) == 12
    assert "The job ended after" in done.stderr
    assert "11 steps, from the DataLoader's batches" in done.stderr


@system
def test_a_duration_ends_while_the_job_goes_on(shared_daemon, tmp_path):
    command = [*COMMAND, "run", "--socket", shared_daemon.socket, "-o", tmp_path, "--duration", "100ms", "--no-report"]
    with subprocess.Popen([*command, "--", *JOB, "endless"], stdout=subprocess.DEVNULL) as runner:
        try:
            (path,) = wait_for(lambda: list(tmp_path.glob("*.json")), 120)
            assert runner.poll() is None
        finally:
            runner.terminate()
    assert Trace(path).summary


@system
def test_a_duration_takes_an_optimizers_steps(profiled):
    _, (trace,) = profiled("--duration", "10m", "--", *TRAINER, "steps=5")
    assert step_numbers(trace) == [1, 2, 3, 4]


@system
def test_a_name_that_never_occurs_gets_the_nearest(profiled):
    done, traces = profiled("--step", "predit", "--", *JOB, "plain")
    assert (traces, 'named "predit". Did you mean "predict"?' in done.stderr) == ([], True)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--step", "5"], "use --steps 5"),
        (["--duration", "2h"], "--duration takes from 1ms to 1h"),
        (["--duration", "1s", "--steps", "2"], "not allowed with"),
    ],
)
def test_wrong_usage_says_what_to_give(words, said, capsys):
    with pytest.raises(SystemExit):
        main(["run", *words, "--", "true"])
    assert said in capsys.readouterr().err
