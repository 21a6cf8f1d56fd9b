"""A job under `run` meets the signals, stops and inherited state that it would meet alone."""

import contextlib
import ctypes
import os
import pty
import select
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support import COMMAND, needs_program, run, wait_for
from support.processes import has_ended

CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
STOPS = [signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU]
LAST = signal.SIGRTMAX  # `run` keeps the order of signals, so once this has come, no earlier one is on its way.

# Prints each signal and its value. They are blocked, so none is merged in Python or acted on.
COUNTER = """\
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
if sys.argv[1:]:
    os.setpgid(0, 0)
print(os.getpid(), flush=True)
while True:
    got = signal.sigwaitinfo(signal.valid_signals())
    print(got.si_signo, got.si_status if got.si_code == -1 else 0, flush=True)
"""
ECHO = "import os, sys\nprint(os.getpid(), flush=True)\nfor line in sys.stdin: print(eval(line), flush=True)"


@pytest.fixture
def prefix(shared_daemon, tmp_path):
    return [*COMMAND, "run", "--socket", str(shared_daemon.socket), "-o", str(tmp_path / "traces"), "--"]


class Running:
    def __init__(self, process):
        self.process, self.pid = process, process.pid
        self.job = int(self.line())
        self.family = [psutil.Process(self.pid), *psutil.Process(self.pid).children()]

    def line(self):
        assert select.select([self.process.stdout], [], [], 30)[0], "the job printed nothing"
        return self.process.stdout.readline().decode().strip()

    def ask(self, code):
        self.process.stdin.write(f"{code}\n".encode())
        return self.line()

    def signals(self):
        """All that the counter has had, or is still to get."""
        os.kill(self.pid, LAST)
        return [tuple(map(int, line.split())) for line in iter(self.line, f"{LAST:d} 0")]

    def numbers(self):
        return sorted(number for number, _ in self.signals())

    def send(self, how, number):
        if how == "group":
            os.killpg(self.pid, number)
        else:
            for each in {"pid": self.family[:1], "all": self.family, "all, us last": self.family[::-1]}[how]:
                os.kill(each.pid, number)

    def await_stop(self):
        """The signal that a shell would name."""
        return wait_for(lambda: os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG)).si_status


@pytest.fixture
def start(prefix):
    """As a shell does, in a group of its own. In a new session, the kernel would discard SIGTSTP."""
    with contextlib.ExitStack() as stack:

        def start(code, *words, **options):
            command = [*prefix, sys.executable, "-ISc", code, *words]
            process = subprocess.Popen(command, stdin=-1, stdout=-1, bufsize=0, preexec_fn=os.setpgrp, **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            running = Running(process)
            stack.callback(kill, psutil.Process(running.job))  # Without its witnesses, it would outlive `run`.
            return running

        yield start


def kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


@pytest.mark.parametrize("words", [[], ["in its own group"]], ids=["in our group", "in its own group"])
def test_every_signal_arrives_once_however_it_is_sent(start, words):
    running = start(COUNTER, *words)
    # A pending stop and SIGCONT discard each other, so they go in separate rounds.
    for numbers in ([each for each in CATCHABLE if each not in (signal.SIGCONT, LAST)], [signal.SIGCONT]):
        for how in ("pid", "group", "all", "all, us last"):
            for number in numbers:
                running.send(how, number)
            assert running.numbers() == numbers, how


def test_real_time_signals_queue_and_keep_their_values(start):
    running, number = start(COUNTER), signal.SIGRTMIN + 1
    for value in range(1, 201):
        assert ctypes.CDLL(None).sigqueue(running.pid, number, ctypes.c_void_p(value)) == 0
    assert running.signals() == [(number, value) for value in range(1, 201)]
    for how in ["pid", "group", "group", "all", "pid"] * 40:
        running.send(how, number)
    assert running.numbers() == [number] * 200


def test_a_signal_that_missed_run_does_not_hide_a_later_one(start):
    running = start(COUNTER)
    assert running.numbers() == []
    for each in running.family[1:]:  # As `pkill python` does.
        each.send_signal(signal.SIGUSR1)
    assert running.numbers() + running.numbers() + running.numbers() == [signal.SIGUSR1]
    running.send("pid", signal.SIGUSR1)
    assert running.numbers() == [signal.SIGUSR1]


def test_a_search_by_command_line_finds_the_job_and_its_witnesses_alike(start):
    running = start(COUNTER)
    for each in running.family:
        if COUNTER in each.cmdline():  # As `pkill -f` does.
            each.send_signal(signal.SIGTERM)
    assert running.numbers() == [signal.SIGTERM]


def test_signals_that_come_while_it_is_stopped_arrive_once(start):
    running = start(COUNTER)
    os.kill(running.job, signal.SIGSTOP)
    running.await_stop()
    running.send("group", signal.SIGRTMIN)
    running.send("pid", signal.SIGRTMIN + 1)
    time.sleep(0.5)
    running.send("pid", signal.SIGCONT)
    assert running.numbers() == [signal.SIGCONT, signal.SIGRTMIN, signal.SIGRTMIN + 1]


def test_signals_still_arrive_when_the_witnesses_are_killed(start):
    running = start(COUNTER)
    for each in running.family[1:]:
        if each.pid != running.job:
            each.kill()
    running.send("pid", signal.SIGUSR1)
    assert running.numbers() == [signal.SIGUSR1]


@pytest.mark.parametrize(("stop", "resume"), [("pid", "pid"), ("group", "group"), ("group", "pid"), ("all", "all")])
def test_stopping_and_continuing(start, stop, resume):
    running = start(ECHO)
    for number in (*STOPS, signal.SIGSTOP):
        running.send(stop, number)
        assert running.await_stop() == number
        wait_for(lambda: is_stopped(running.job))
        running.send(resume, signal.SIGCONT)
        assert running.ask("6 * 7") == "42"
    running.process.stdin.close()
    assert running.process.wait(30) == 0


def test_a_stop_that_is_undone_at_once_leaves_it_running(start):
    running = start(ECHO)
    for how in ("group", "pid"):
        for _ in range(20):
            running.send(how, signal.SIGTSTP)
            running.send(how, signal.SIGCONT)
        time.sleep(0.3)
        assert running.ask("6 * 7") == "42"


def test_run_follows_a_job_that_stops_itself_and_is_continued_or_killed_by_its_own_pid(start):
    running = start(ECHO)
    running.process.stdin.write(f"os.kill(os.getpid(), {signal.SIGTSTP:d})\n".encode())
    assert running.await_stop() == signal.SIGTSTP
    os.kill(running.job, signal.SIGCONT)
    assert running.line() == "None"
    wait_for(lambda: not is_stopped(running.pid))
    os.kill(running.job, signal.SIGSTOP)
    assert running.await_stop() == signal.SIGSTOP
    os.kill(running.job, signal.SIGKILL)
    assert running.process.wait(30) == -signal.SIGKILL


def test_a_killed_run_leaves_no_process(start):
    running = start(COUNTER)
    running.process.kill()
    wait_for(lambda: all(has_ended(each.pid) for each in running.family))


def test_an_error_in_run_does_not_end_the_job():
    code = "import os, sys; from profiler_daemon.cli.child import Child; Child(sys.argv[1:], os.environ); 1 / 0"
    command = [sys.executable, "-c", code, sys.executable, "-ISc", ECHO]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=subprocess.DEVNULL, bufsize=0) as process:
        assert process.wait(30) == 1
        time.sleep(0.3)
        assert process.communicate(b"6 * 7\n")[0].split()[1:] == [b"42"]


def test_a_signal_to_its_parent_reaches_runs_parent(prefix):
    job = shlex.join([*prefix, "sh", "-c", "kill -USR1 $PPID; read line; exit 3"])
    parent = f"""\
import signal, subprocess
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
job = subprocess.Popen({f"exec {job}"!r}, shell=True, stdin=-1)
print(bool(signal.sigtimedwait([signal.SIGUSR1], 30)), job.communicate() and job.returncode)
"""
    assert run([sys.executable, "-c", parent]).stdout == "True 3\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGPIPE, signal.SIGXCPU, signal.SIGRTMIN + 3])
def test_it_ends_by_the_signal_that_ended_the_job(prefix, tmp_path, number):
    done = run([*prefix, "sh", "-c", f"ulimit -c 0; kill -{number:d} $$"], check=False, cwd=tmp_path)
    assert done.returncode == -number


def odd_signals():
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD, signal.SIGTTOU, signal.SIGRTMIN):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2, signal.SIGTERM])


@pytest.mark.parametrize("prepare", [None, odd_signals, lambda: os.close(0)], ids=["plain", "odd signals", "no stdin"])
def test_it_inherits_what_it_would_alone(prefix, prepare):
    commands = [
        ["grep", "-E", "^(Sig(Blk|Ign)|Umask)", "/proc/self/status"],
        ["ls", "/proc/self/fd"],
        ["printenv", "LC_CTYPE", "LANG"],
    ]
    with open(os.devnull) as extra:
        options = {"preexec_fn": prepare, "pass_fds": [extra.fileno()], "check": False}
        for command in commands:
            env = {"LANG": "C", "LC_ALL": "", "LC_CTYPE": ""}
            alone, under = (run([*before, *command], env=env, **options) for before in ([], prefix))
            assert (under.stdout, under.returncode) == (alone.stdout, 0)


def test_a_pipe_that_the_job_closes_is_closed(start):
    ours, theirs = os.pipe()
    running = start(ECHO, pass_fds=[theirs])
    os.close(theirs)
    with open(ours, "rb") as pipe:
        running.ask(f"os.close({theirs})")
        assert select.select([pipe], [], [], 30)[0]
        assert pipe.read() == b""


def test_a_script_without_a_first_line_runs_as_in_a_shell(prefix, tmp_path):
    for name in ("job", "job.py"):
        (tmp_path / name).write_text('echo "$1"; exit 7\n')
        (tmp_path / name).chmod(0o755)
    done = run([*prefix, tmp_path / "job", "a b"], check=False)
    assert (done.returncode, done.stdout) == (7, "a b\n")
    assert run([*prefix, tmp_path / "job.py"], check=False).returncode == 126
    assert run([*prefix, ""], check=False).returncode == 127


AT_A_TERMINAL = """\
import os, signal, sys
if sys.argv[1:]:
    os.setpgid(0, 0)
for name in ("SIGINT", "SIGQUIT", "SIGWINCH"):
    signal.signal(getattr(signal, name), lambda *_, name=name: os.write(1, f"<{name}>".encode()))
signal.signal(signal.SIGRTMAX, lambda *_: os.write(1, b"<last>"))
os.write(1, f"<run is {os.getppid()}>".encode())
while (line := os.read(0, 99).strip()) != b"end":
    os.write(1, b"<%s>" % line)
sys.exit(9)
"""


class Terminal:
    def __init__(self, fd):
        self.fd, self._unread = fd, ""

    def type(self, keys, until):
        """What was shown before `until`."""
        os.write(self.fd, keys.encode())
        while until not in self._unread:
            assert select.select([self.fd], [], [], 30)[0], f"no {until!r} in {self._unread!r}"
            self._unread += os.read(self.fd, 4096).decode()
        shown, _, self._unread = self._unread.partition(until)
        return shown


@needs_program("bash", "bash")
@needs_program("setsid", "util-linux")
@pytest.mark.parametrize("words", [[], ["own"]], ids=["in our group", "in its own group"])
def test_job_control_in_a_real_shell(prefix, tmp_path, words):
    (tmp_path / "job.py").write_text(AT_A_TERMINAL)
    (tmp_path / "start").write_text(f"exec {shlex.join([*prefix, sys.executable, '-IS', 'job.py', *words])}")
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "bash", "--norc", "--noediting", "-ib"]
    environment = os.environ | {"PS1": "prompt:", "HISTFILE": "", "LC_ALL": "C"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **streams), open(ours, "rb"):
        os.close(theirs)
        terminal = Terminal(ours)
        terminal.type("sh start\n", "<run is ")
        runner = int(terminal.type("", ">"))
        terminal.type("one\n", "<one>")
        shown = terminal.type("\x03", "<SIGINT>") + terminal.type("\x1c", "<SIGQUIT>")
        run(["stty", "rows", "50"], stdin=ours)
        shown += terminal.type("", "<SIGWINCH>")
        os.kill(runner, LAST)
        assert "<SIG" not in shown + terminal.type("", "<last>")

        terminal.type("\x1a", "Stopped")
        terminal.type("echo status $?\n", f"status {128 + signal.SIGTSTP}")
        terminal.type("bg\n", "Stopped")  # It reads from the terminal.
        terminal.type("jobs -l\n", "Stopped (tty input)")
        terminal.type("fg\n", "sh start\r\n")
        terminal.type("two\n", "<two>")
        terminal.type("end\n", "prompt:")
        terminal.type("echo status $?\n", "status 9")
