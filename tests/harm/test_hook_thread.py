"""The hook's thread outlives any error, quietly, and touches no file of the job's."""

import os
import socket
import subprocess
import sys

import msgpack
import pytest

from support import needs_perf, old_torch, wait_for
from support.training import TRAINER, await_jobs, capture, training

LOOP = """\
import profiler_daemon, select, sys
profiler_daemon.attach()
while not select.select([0], [], [], 0.01)[0]:
    profiler_daemon.step()
"""


def test_damaged_orders_are_answered_or_ignored(folder):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(folder / "daemon.sock"))
        server.listen()
        environment = os.environ | {"PROFILER_DAEMON_SOCKET": str(folder / "daemon.sock")}
        with subprocess.Popen([sys.executable, "-c", LOOP], stdin=-1, stderr=-1, env=environment) as job:
            with server.accept()[0] as connection, connection.makefile("rb", 0) as stream:
                whole = {"type": "capture", "duration": 10**7, "timeout": 10**9, "activities": [], "options": []}
                orders = [{"type": "hello", "time": 0}, {"type": "cancel"}, {"type": "capture"}, {"type": "new"}]
                orders += [{"type": "capture", "id": 1}, whole | {"id": 2, "steps": "x"}, whole | {"id": 3}]
                connection.sendall(b"".join(map(msgpack.packb, orders)))
                ends = (each["note"] for each in msgpack.Unpacker(stream) if each.get("state") == "done")
                assert "no valid duration or timeout" in next(ends)
                assert "no valid steps" in next(ends)
                assert "no valid" not in next(ends)
            assert (job.communicate(b"\n")[1], job.returncode) == (b"", 0)


CLOSING = """\
import os, sys, time, profiler_daemon

def steps():
    for _ in range(150):
        time.sleep(0.01)
        profiler_daemon.step()

profiler_daemon.attach()
with profiler_daemon.record():
    steps()
    os.closerange(3, 1024)
    files = [os.open(f"{sys.argv[1]}/{number}", os.O_RDWR | os.O_CREAT) for number in range(400)]
    steps()
assert [(os.fstat(fd).st_size, os.readlink(f"/proc/self/fd/{fd}")) for fd in files] == [
    (0, f"{sys.argv[1]}/{number}") for number in range(400)
]
print(flush=True)
while True:
    steps()
"""


@needs_perf
@pytest.mark.parametrize("is_served", [True, False])
def test_a_job_that_closes_every_descriptor_keeps_its_new_files_and_can_be_captured(daemon, tmp_path, is_served):
    (tmp_path / "files").mkdir()
    if not is_served:
        daemon.stop()
    command = [sys.executable, "-c", CLOSING, tmp_path / "files"]
    environment = os.environ | {"PROFILER_DAEMON_SOCKET": daemon.socket}
    with subprocess.Popen(command, stdout=-1, stderr=-1, env=environment) as job:
        try:
            assert job.stdout.readline() == b"\n"
            if not is_served:
                daemon.start()
            wait_for(lambda: [each for each in await_jobs(daemon, "attached") if each["step"] > 300])
            (target,) = capture(daemon.socket, tmp_path / "traces", "--pid", job.pid, "--duration", "100ms")
        finally:
            job.kill()
        assert job.stderr.read() == b""
    assert target["trace"].slices("steps (<string>:")


NO_THREADS = (
    "import threading; start = threading.Thread.start; threading.Thread.start = lambda _: exec('raise RuntimeError')"
)


def test_a_failed_thread_start_costs_one_capture(daemon, tmp_path):
    code = LOOP.replace(
        "    profiler_daemon.step()",
        "    profiler_daemon.step()\n"
        + "exec(input()); print(flush=True); input(); threading.Thread.start = start; print(flush=True); input()",
    )
    environment = os.environ | {"PROFILER_DAEMON_SOCKET": daemon.socket}
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, bufsize=0, env=environment) as job:
        try:
            await_jobs(daemon, "attached")
            notes = []
            for line in (NO_THREADS, ""):
                job.stdin.write(f"{line}\n".encode())
                job.stdout.readline()
                notes += capture(daemon.socket, tmp_path, "--pid", job.pid, "--duration", "50ms")[0]["notes"]
        finally:
            job.kill()
    assert ["can start no thread" in note for note in notes] == [True, False]


def test_attach_is_tried_again_after_its_thread_failed_to_start(daemon):
    code = LOOP.replace(
        "profiler_daemon.attach()", f"{NO_THREADS}; profiler_daemon.attach(); threading.Thread.start = start"
    )
    environment = os.environ | {"PROFILER_DAEMON_SOCKET": daemon.socket}
    with subprocess.Popen([sys.executable, "-W", "error", "-c", code], stdin=-1, stderr=-1, env=environment) as job:
        await_jobs(daemon, "attached")
        assert job.communicate(b"\n")[1].count(b"cannot attach yet") == 1


@needs_perf
@pytest.mark.system
def test_on_torch_2_5_a_stalled_job_keeps_its_stacks_and_steps_hold_their_ranges(daemon, tmp_path):
    command = [old_torch.python_with("2.5.1"), TRAINER[1], "attach"]
    with training(command, PROFILER_DAEMON_SOCKET=daemon.socket, **old_torch.ENVIRONMENT) as job:
        await_jobs(daemon, "attached")
        (stepping,) = capture(daemon.socket, tmp_path, "--pid", job.pid, "--steps", 3)
        job.tell("os.read(0, 1)")
        (stalled,) = capture(daemon.socket, tmp_path, "--pid", job.pid, "--duration", "100ms")
        job.tell("")
        job.finish()
    trace = stepping["trace"]
    for step, inner in zip(trace.slices("ProfilerStep#"), trace.slices("whole step"), strict=True):
        assert 10_000 <= inner["dur"] <= step["dur"]  # The range holds a sleep of 10 ms.
    assert "torch 2.5.1 cannot profile another thread" in stalled["notes"][0]
    assert stalled["trace"].slices("<module> (trainer.py")
