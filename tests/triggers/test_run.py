import os
import signal
import subprocess
import sys
import sysconfig
import time
import venv

import psutil
import pytest

from support import COMMAND, cli, needs_perf, wait_for
from support.merged import Trace
from support.training import TRAINER, assert_counted, await_jobs, capture, step_numbers

pytestmark = needs_perf


def test_an_unchanged_script_in_a_python_that_has_nothing_of_ours(tmp_path):
    venv.create(tmp_path / "venv")
    site = next(tmp_path.glob("venv/lib/*/site-packages"))
    for each in os.scandir(sysconfig.get_path("purelib")):
        if not each.name.startswith(("__editable__", "profiler_daemon", "msgpack", "msgspec", "psutil")):
            (site / each.name).symlink_to(each.path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/sitecustomize.py").write_text("import sys; sys.stderr.write(f'mine in {sys.prefix}\\n')")
    command = [tmp_path / "venv/bin/python", TRAINER[1], "steps=3"]
    done = cli("run", "--skip", 0, "--steps", 9, "--", *command, cwd=tmp_path, env={"PYTHONPATH": tmp_path / "mine"})
    (path,) = (tmp_path / "traces").iterdir()
    assert f"traces/{path.name}" in done.stdout.splitlines()
    assert f"mine in {tmp_path}/venv" in done.stderr
    assert "The job ended after 3 steps" in done.stderr
    assert "steps, from ProfilerStep ranges. The median took" in done.stderr
    assert step_numbers(Trace(path))[:3] == [0, 1, 2]
    assert_counted(Trace(path), steps=2)  # It starts at the first forward, after the first step's range.


@pytest.mark.system
def test_torchrun_is_captured_and_can_then_be_triggered_by_its_launchers_pid(daemon, torchrun, tmp_path):
    command = [*COMMAND, "run", "--socket", daemon.socket, "--skip", "4", "--steps", "2", "-o", tmp_path / "run", "--"]
    with subprocess.Popen([*command, *torchrun, TRAINER[1], "steps=1000000"], stdout=subprocess.DEVNULL) as runner:
        try:
            ranks = await_jobs(daemon, "attached", 2)
            wait_for(lambda: len(list(tmp_path.glob("run/*.json"))) == 2)
            by_pid = capture(daemon.socket, tmp_path / "pid", "--pid", runner.pid, "--steps", 3)
            by_id = capture(daemon.socket, tmp_path / "id", "--job", "seven", "--duration", "100ms")
        finally:
            runner.terminate()
    assert not any(psutil.pid_exists(rank["pid"]) for rank in ranks)
    planned = [Trace(path) for path in sorted((tmp_path / "run").iterdir())]
    assert list(map(step_numbers, planned)) == [[4, 5], [4, 5]]
    assert step_numbers(by_pid[0]["trace"]) == step_numbers(by_pid[1]["trace"])
    for traces in (planned, [each["trace"] for each in by_pid], [each["trace"] for each in by_id]):
        assert [trace.top["distributedInfo"]["rank"] for trace in traces] == [0, 1]
        for trace in traces:
            assert_counted(trace)


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        (["sh", "-c", "exit 42"], 42, "Nothing was captured"),
        (["sh", "-c", "kill -SEGV $$"], -signal.SIGSEGV, "Nothing was captured"),
        (["absent.py"], 127, "Put python before it"),
        ([sys.executable, "-c", "import profiler_daemon as p; p.step(); p.step()"], 0, "ended after 2 steps"),
        ([], 2, "name a command"),
    ],
)
def test_the_exit_status_passes_through(shared_daemon, tmp_path, command, status, said):
    done = cli("run", "--socket", shared_daemon.socket, "-o", tmp_path, "--", *command, check=False, cwd=tmp_path)
    assert (done.returncode, said in done.stderr, list(tmp_path.iterdir())) == (status, True, [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signals_and_stdin_pass_through(shared_daemon, tmp_path, number):
    code = f"import signal, sys, time; signal.signal({number}, lambda n, _: sys.exit(n)); print(input(), flush=True)"
    code += "\nwhile True: time.sleep(0.05)"  # Python would miss a signal that came just before an endless wait.
    command = [*COMMAND, "run", "--socket", shared_daemon.socket, "-o", tmp_path, sys.executable, "-c", code]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as runner:
        runner.stdin.write(b"echo\n")
        assert runner.stdout.readline() == b"echo\n"
        runner.send_signal(number)
        assert runner.wait() == number


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_arrives_once(shared_daemon, tmp_path, number):
    code = f"import signal; signal.signal({number}, lambda *_: print('got', flush=True)); print(flush=True); input()"
    command = [*COMMAND, "run", "--socket", shared_daemon.socket, "-o", tmp_path, sys.executable, "-c", code]
    with subprocess.Popen(command, stdin=-1, stdout=-1, bufsize=0, start_new_session=True) as runner:
        runner.stdout.readline()
        os.killpg(runner.pid, number)
        time.sleep(0.5)
        assert runner.communicate(b"\n")[0] == b"got\n"
