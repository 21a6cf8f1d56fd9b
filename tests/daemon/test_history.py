import errno
import os
import sys
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import msgpack
import pytest

from profiler_daemon import clock
from profiler_daemon.collectors.base import SampleBatch
from profiler_daemon.collectors.processes import Process, Task
from profiler_daemon.daemon.collector_scheduler import Delivery
from profiler_daemon.daemon.history import History
from profiler_daemon.daemon.runner import Reading
from profiler_daemon.records import gap as gap_record
from profiler_daemon.records import packet
from support import OTHER_USER, ROOT, USER, as_user, cli, needs_root, run, wait_for
from support.daemons import Client, client_of, load, of_type, rows
from support.jobs import BUSY, IDLE, running

FAST = "collectors: {host: &fast {interval: 20ms}, process: *fast}\n"


def times(records):
    return [time for time, _, _ in rows(records, "host_memory_total_bytes")]


def pids(records):
    return {key for _, key, _ in rows(records, "process_resident_bytes")}


def test_it_is_bounded_in_time(start_daemon):
    daemon = start_daemon(FAST + "history: {duration: 300ms}")

    def is_cut():
        asked, records = time.monotonic_ns(), daemon.history()
        assert all(each > asked - 300e6 for each in times(records))
        return len(times(records)) > 2 and of_type(records, "note")[0]["bound"] == "history.duration ends"

    wait_for(is_cut)


def test_it_is_bounded_in_bytes(start_daemon):
    daemon = start_daemon(FAST + "history: {memory: 16KB, processes: 0}")
    wait_for(lambda: of_type(daemon.history(), "note")[0]["bound"] == "history.memory is full")
    assert 12_000 < daemon.status()["history"]["bytes"] <= 16_384


def test_a_long_one_arrives_whole_at_a_slow_readers_pace(start_daemon):
    daemon = start_daemon("collectors: {host: {interval: 10ms}}")
    time.sleep(0.5)
    with Client(daemon.socket) as client:
        client.send(type="history")
        time.sleep(0.3)
        records = list(client)
    assert (records[-1]["type"], of_type(records, "gap")) == ("end", [])
    assert times(records) == sorted(set(times(records)))


def test_record_saves_it_and_says_how_little_there_was(daemon, tmp_path):
    daemon.await_history("host_memory_total_bytes")
    asked = time.monotonic_ns()
    done = cli("record", "--last", "5m", "--socket", daemon.socket, "-o", tmp_path / "run.msgpack")
    assert "history holds only the last" in done.stderr
    assert "where the daemon started" in done.stderr
    found = times(load(tmp_path / "run.msgpack"))
    assert found[0] < asked < found[-1]


def test_a_busy_process_is_kept_unasked_and_outlives_itself(daemon):
    with running(BUSY) as busy, running(IDLE) as idle:
        wait_for(lambda: busy.pid in {each["pid"] for each in daemon.status()["busy"]})
        wait_for(lambda: busy.pid in pids(daemon.history()))
    assert idle.pid not in pids(daemon.history())
    assert pids(daemon.history(pid=busy.pid)) == {busy.pid}


@pytest.mark.parametrize(
    ("config", "message"), [(None, "there is no history"), ("history: {duration: 0s}", "keeps no")]
)
def test_without_history_it_says_so(start_daemon, tmp_path, config, message):
    socket = start_daemon(config).socket if config else "absent.sock"
    done = cli("record", "--last", "1m", "--socket", socket, "-o", tmp_path / "a", check=False)
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert message in done.stderr


@needs_root
def test_users_see_the_host_and_their_own_and_operators_see_all(start_daemon):
    daemon = start_daemon(FAST + "operators: 4242")
    with (
        running(IDLE, partial(as_user, USER)) as mine,
        running(IDLE, partial(as_user, OTHER_USER)) as theirs,
        Client(daemon.socket) as first,
        Client(daemon.socket) as second,
    ):
        first.subscribe(pid=mine.pid, per_op=False)
        second.subscribe(pid=theirs.pid, per_op=False)
        both = {mine.pid, theirs.pid}
        wait_for(lambda: both <= pids(daemon.history()))

        def seen(gid):
            history = client_of(USER, daemon.socket, gid).ask("history")
            assert times(history)
            jobs = {job["pid"] for job in client_of(USER, daemon.socket, gid).status()["jobs"]}
            assert jobs == both & pids(history) == both & {task["key"] for task in of_type(history, "task")}
            return jobs

        assert (seen(USER), seen(4242)) == ({mine.pid}, both)
        assert client_of(USER, daemon.socket).ask("history", pid=theirs.pid)[-1]["code"] == "not_yours"
        daemon.reload(FAST)
        assert seen(4242) == {mine.pid}


@needs_root
def test_after_a_setuid_exec_the_owner_keeps_only_what_came_before(start_daemon, setuid_python):
    daemon = start_daemon(FAST)
    then = "print(flush=True); input()"
    home = {"PYTHONHOME": sys.base_prefix}
    code = f"import os; input(); os.execve('{setuid_python}', ['python', '-c', {then!r}], {home})"
    with running(code, partial(as_user, USER)) as job, Client(daemon.socket) as root:
        root.subscribe(pid=job.pid, per_op=False)
        wait_for(lambda: job.pid in pids(daemon.history()))
        print(file=job.stdin, flush=True)
        job.stdout.readline()
        raised = time.monotonic_ns()

        def last_reading(records):
            return max(time for time, key, _ in rows(records, "process_threads") if key == job.pid)

        wait_for(lambda: last_reading(daemon.history()) > raised)
        assert last_reading(client_of(USER, daemon.socket).ask("history")) < raised
        assert client_of(USER, daemon.socket).status()["jobs"] == []


REUSE = """
import pathlib, subprocess, sys, time
from support import USER, OTHER_USER, wait_for
from support.daemons import Daemon, Client, client_of, rows

from support.processes import stopped

daemon = Daemon(pathlib.Path(sys.argv[1]), sys.argv[2])
daemon.status()
for uid in (OTHER_USER, USER):
    born = time.monotonic_ns()
    with stopped(daemon.process):  # Or a new thread of its own could take the pid.
        pathlib.Path("/proc/sys/kernel/ns_last_pid").write_text("499")  # This pid namespace's own.
        job = subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=uid)
    with job, Client(daemon.socket) as client:
        assert job.pid == 500
        client.subscribe(pid=500, per_op=False)
        wait_for(lambda: any(time > born and key == 500 for time, key, _ in rows(daemon.history(), 'process_threads')))
        client.stop()
    time.sleep(0.05)
for uid in (OTHER_USER, USER, 0):
    found = rows(client_of(uid, daemon.socket).ask("history", pid=500), "process_threads")
    print(sorted({time > born for time, _, _ in found}))
"""


@needs_root
def test_whoever_takes_a_pid_inherits_none_of_its_history(folder):
    command = ["unshare", "--fork", "--pid", "--mount-proc", sys.executable, "-c", REUSE, folder, FAST]
    assert run(command, env={"PYTHONPATH": ROOT / "tests"}).stdout.splitlines() == [
        "[False]",
        "[True]",
        "[False, True]",
    ]


def test_a_replay_starts_at_a_clock_pair_and_not_at_a_gap():
    history = History()
    history.tick()
    now = clock.now()
    gap = packet(gap_record("host", now, now, "it failed"))
    history.receive(Delivery("host", Reading(now, 0, "failed", "", SampleBatch(), ()), {}, {}, gap, 1, False))
    with mock.patch.object(history, "tick"):  # A stall after its closing pair would make that the first.
        replayed = list(history.replay(SimpleNamespace(is_operator=False), 1, None))
    assert [msgpack.unpackb(each.data)["type"] for each in replayed] == ["note", "clock", "gap", "end"]


def test_with_no_descriptor_left_a_jobs_steps_are_still_kept():
    history, now = History(), clock.now()
    steps = packet(gap_record("steps", now, now, "they were lost"))
    with mock.patch("os.open", side_effect=OSError(errno.EMFILE, "Too many open files")):
        history.receive_spans(Process(os.getpid(), 0, 0), steps, Task("train", "R", 1, (7,), (7,)))
    assert [each.task.name for each in history._sightings.values()] == ["train"]
