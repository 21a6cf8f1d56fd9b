import contextlib
import json
import os
import pty
import subprocess
import termios
from functools import partial

from support import COMMAND, OTHER_USER, USER, as_user, cli, needs_perf, needs_root, run
from support.daemons import Client
from support.jobs import BUSY, IDLE, running
from support.processes import await_asleep

NAMED = "open('/proc/self/comm', 'w').write('[red]\\x1b[2J'); print(flush=True)\n"


def test_status(start_daemon):
    daemon = start_daemon("collectors: {cgroup: {enabled: false}}")
    with running(NAMED + IDLE) as job, Client(daemon.socket) as client:
        job.stdout.readline()
        client.subscribe(pid=job.pid, per_op=False)
        status = json.loads(cli("status", "--json", "--socket", daemon.socket).stdout)
        text = cli("status", "--socket", daemon.socket).stdout
    states = {name: each["state"] for name, each in status["collectors"].items()}
    assert (states["host"], states["process"], states["cgroup"]) == ("ok", "ok", "off")
    assert "turned off" in status["collectors"]["cgroup"]["reason"]
    assert [each["pid"] for each in status["jobs"]] == [job.pid]
    assert [str(job.pid), "[red]\\x1b[2J,"] in [line.split()[:3:2] for line in text.splitlines()]


def test_status_with_no_daemon_says_how_to_start_one():
    done = cli("status", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "systemctl start profiler-daemon" in done.stderr


def cells(frame, pid):
    return next((line.split()[1:] for line in frame.splitlines() if line.split()[:1] == [str(pid)]), None)


@needs_perf
def test_top_tells_a_spinning_process_from_a_sleeping_one_with_no_daemon():
    with running(NAMED + BUSY) as busy, running(IDLE) as idle:
        busy.stdout.readline()
        await_asleep(idle.pid)
        frame = cli("top", "--pid", busy.pid, idle.pid, "--interval", "500ms", "--events", "page-faults").stdout
    name, on_cpu, runnable, *_ = cells(frame, busy.pid)
    assert name == "[red]\\x1b[2J"
    assert int(on_cpu) + int(runnable) > 80
    assert cells(frame, idle.pid)[1:4] == ["0", "0", "100"]
    assert cells(frame, idle.pid)[-1] == "0"


@needs_root
def test_top_shows_a_user_only_their_own(daemon):
    with contextlib.ExitStack() as stack:
        mine, theirs = (stack.enter_context(running(IDLE, partial(as_user, uid))) for uid in (USER, OTHER_USER))
        for job in (mine, theirs):
            stack.enter_context(Client(daemon.socket)).subscribe(pid=job.pid, per_op=False)
        top = as_user(USER, [*COMMAND, "top", "--socket", daemon.socket, "--interval", "200ms"])
        frame = run(top).stdout
        refused = run([*top, "--pid", theirs.pid], check=False)
    assert (bool(cells(frame, mine.pid)), cells(frame, theirs.pid)) == (True, None)
    assert (refused.returncode, "is not yours" in refused.stderr) == (1, True)


def test_top_in_a_terminal_redraws_until_q_and_restores_it(daemon):
    ours, theirs = pty.openpty()
    before = termios.tcgetattr(theirs)
    with running(IDLE) as job:
        command = [*COMMAND, "top", "--socket", daemon.socket, "--pid", str(job.pid), "--interval", "100ms"]
        with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as top:
            screen = b""
            while screen.count(b"PID/TID") < 3:
                screen += os.read(ours, 65536)
            os.write(ours, b"q")
            while b"\x1b[?1049l" not in screen:  # Leaves the alternate screen.
                screen += os.read(ours, 65536)
    assert (top.returncode, termios.tcgetattr(theirs)) == (0, before)
    os.close(ours)
    os.close(theirs)
