"""However steps are lost, the kept and the lost add up to those that were made, and each command says so."""

import contextlib
import json
import re
import subprocess
from functools import partial

import msgpack
import pytest

from support import COMMAND, OTHER_USER, USER, as_user, cli, needs_root, wait_for
from support.daemons import Client, client_of, load, of_type, spans
from support.processes import stopped
from support.reporter import attached_job, reporter

FLOOD = 30_000


@contextlib.contextmanager
def recording(daemon, job, path):
    """It ends when the job does."""
    words = ["record", "--pid", job.pid, "--duration", "10m", "--socket", daemon.socket, "-o", path]
    with subprocess.Popen([*COMMAND, *map(str, words)], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Recording process" in line for line in process.stderr)
            yield process
        finally:
            process.kill()


def counts(records):
    """Kept and lost."""
    lost = sum(gap["count"] for gap in of_type(records, "gap") if gap["source"] == "steps")
    return len(spans(records, "step")), lost


def said(text):
    return sum(int(each.replace(",", "")) for each in re.findall(r"([\d,]+) steps? (?:were|was) lost", text))


def in_status(daemon, job):
    found = (each for each in daemon.status()["jobs"] if each["pid"] == job.pid and each["kind"] == "attached")
    return next(((each["kept_steps"], each["lost_steps"]) for each in found), None)


def check_file(path, stderr, made):
    """Returns how many were lost."""
    kept, lost = counts(load(path))
    assert (kept + lost, said(stderr)) == (made, lost)
    report = json.loads(cli("report", path, "--json").stdout)
    assert (len(report["steps"]), report["runs"][0]["lost_steps"], said(" ".join(report["notes"]))) == (
        kept,
        lost,
        lost,
    )
    return lost


def check_history(daemon, path, made):
    wait_for(lambda: sum(counts(daemon.history())) >= made)
    lost = check_file(path, cli("record", "--last", "5m", "--socket", daemon.socket, "-o", path).stderr, made)
    assert daemon.status()["lost_steps"] == lost
    return lost


@pytest.mark.parametrize("ending", ["idles", "exits"])
def test_a_real_job_floods(daemon, tmp_path, ending):
    with attached_job(daemon) as job:
        wait_for(lambda: in_status(daemon, job))
        with recording(daemon, job, tmp_path / "live") as live:
            job.do(f"for _ in range({FLOOD}): step()")
            if ending == "idles":
                wait_for(lambda: sum(in_status(daemon, job)) == FLOOD)
            job.end()
            lost = check_file(tmp_path / "live", live.communicate(timeout=60)[1], FLOOD)
    assert check_history(daemon, tmp_path / "past", FLOOD) == lost


@pytest.mark.parametrize("ending", ["idles", "exits"])
def test_a_real_job_floods_a_stopped_daemon(daemon, tmp_path, ending):
    with attached_job(daemon) as job:
        wait_for(lambda: in_status(daemon, job))
        with stopped(daemon.process):
            job.do(f"for _ in range({FLOOD}): step()")
            job.do("time.sleep(0.6)")
            if ending == "exits":
                job.end()
        assert check_history(daemon, tmp_path / "past", FLOOD) > 0


def test_a_loss_with_no_steps_after_it_is_shown_by_each_command(daemon, tmp_path):
    with reporter(daemon) as job:
        job.do("steps(10, dropped=5); steps(10, dropped=1000); steps(0, dropped=7000); steps(0)")
        job.do("steps(0, dropped=3, name='python_gc')")
        wait_for(lambda: in_status(daemon, job) == (20, 8005))
        text = " ".join(cli("status", "--socket", daemon.socket).stdout.split())
        assert "at step 8025, 8,005 lost and 20 kept" in text
    assert check_history(daemon, tmp_path / "past", 8025) == 8005
    wait_for(lambda: not daemon.status()["jobs"])
    assert re.search(r"Lost +8,005 steps", cli("status", "--socket", daemon.socket).stdout)
    assert re.search(r"20 steps, .* 8,005 more were lost", cli("report", tmp_path / "past").stdout)


def test_steps_past_the_rate_limit_are_counted_though_none_follows(daemon, tmp_path):
    with reporter(daemon) as job:
        # The pauses use up the allowance, and leave the test few steps to read.
        job.do("steps(10)")
        job.do("for _ in range(60): steps(1000, name='python_gc')")
        job.do("for _ in range(30): steps(1000)")
        job.end()
    assert check_history(daemon, tmp_path / "past", 30_010) > 0
    assert "5,000 steps and GC pauses a second" in " ".join(cli("report", tmp_path / "past").stdout.split())


def test_what_an_exited_job_left_in_its_socket_reaches_a_recording(daemon, tmp_path):
    with reporter(daemon) as job:
        wait_for(lambda: in_status(daemon, job))
        with recording(daemon, job, tmp_path / "live") as live:
            with stopped(daemon.process):
                job.do("for _ in range(12): steps(200)")
                job.do("steps(0, dropped=9); time.sleep(0.2)")
                job.end()
            assert check_file(tmp_path / "live", live.communicate(timeout=60)[1], 2409) == 9


def test_a_job_that_exits_before_its_attach_is_read_keeps_its_steps(daemon, tmp_path):
    with reporter(daemon, attach=False) as job, stopped(daemon.process):
        job.do("send(type='attach')")
        job.do("for _ in range(12): steps(200, dropped=1)")
        job.end()
    assert check_history(daemon, tmp_path / "past", 2412) == 12


@pytest.mark.system
def test_a_daemon_that_is_stopped_for_long_amid_a_message_reads_on(daemon):
    with reporter(daemon) as job:
        job.do("steps(1); data = msgpack.packb(message(200)); connection.sendall(data[:100])")
        wait_for(lambda: in_status(daemon, job) == (1, 0))
        with stopped(daemon.process):
            job.do("connection.sendall(data[100:]); steps(0, dropped=4); time.sleep(10.5)")
        wait_for(lambda: in_status(daemon, job) == (201, 4))


SMALL_QUEUE = """
import sys
from profiler_daemon.cli import main
from profiler_daemon.daemon import budgets
budgets._CLIENT_QUEUE = 1 << 17
sys.exit(main(sys.argv[1:]))
"""


def test_steps_that_a_slow_subscriber_has_no_room_for_are_counted_as_steps(start_daemon, tmp_path):
    daemon = start_daemon(wrap=lambda command: [command[0], "-c", SMALL_QUEUE, *command[len(COMMAND) :]])
    with reporter(daemon) as job, Client(daemon.socket) as slow:
        slow.subscribe(pid=job.pid, per_op=False)
        job.do("from profiler_daemon.jobs import STEP_DETAILS as names")
        job.do("for _ in range(200): send(**message(200, 1) | {'details': dict.fromkeys(names, bytes(1600))})")
        job.do("steps(0, dropped=50)")
        wait_for(lambda: in_status(daemon, job) == (40_000, 250))
        kept, lost = counts(slow.stop())
    assert kept + lost == 40_250 and lost > 250
    (run,) = json.loads(cli("report", slow.save(tmp_path / "slow"), "--json").stdout)["runs"]
    assert run["lost_steps"] == lost


def test_each_job_of_a_recording_has_its_own_count(daemon, tmp_path):
    with reporter(daemon) as first, reporter(daemon) as second, reporter(daemon) as third:
        third.do("steps(0, dropped=30)")
        wait_for(lambda: daemon.status()["lost_steps"])
        cli("record", "--last", "5m", "--socket", daemon.socket, "-o", tmp_path / "past")
        assert "holds no steps. 30 steps were lost" in cli("report", tmp_path / "past", check=False).stderr
        first.do("steps(5); steps(5, dropped=2); made += 100; steps(5)")  # As when a connection breaks.
        second.do("steps(5)")
        wait_for(lambda: counts(daemon.history()) == (20, 32))
    cli("record", "--last", "5m", "--socket", daemon.socket, "-o", tmp_path / "past")
    report = json.loads(cli("report", tmp_path / "past", "--json").stdout)
    assert {run["pid"]: run["lost_steps"] for run in report["runs"]} == {first.pid: 102, second.pid: 0}
    assert any(note.startswith(f"Process {third.pid} has no step here. 30 steps") for note in report["notes"])
    # The first release's gaps do not say whose they are.
    old = [
        {key: value for key, value in each.items() if (each["type"], key) != ("gap", "pid")}
        for each in load(tmp_path / "past")
    ]
    (tmp_path / "old").write_bytes(b"".join(map(msgpack.packb, old)))
    assert "Of all its jobs, 32 steps were lost" in cli("report", tmp_path / "old").stdout


@needs_root
def test_users_see_their_own_losses_only(daemon):
    with reporter(daemon, partial(as_user, USER)) as job:
        job.do("steps(0, dropped=6)")
        wait_for(lambda: daemon.status()["lost_steps"] == 6)
    assert [client_of(uid, daemon.socket).status()["lost_steps"] for uid in (USER, OTHER_USER)] == [6, 0]
    assert counts(client_of(OTHER_USER, daemon.socket).ask("history")) == (0, 0)
