"""A source that the daemon has never heard of takes one class and one line, which are in added_source.py."""

import contextlib
import sys
from pathlib import Path

import psutil
import pytest

from support import COMMAND, wait_for
from support.daemons import Client, of_type, rows
from support.jobs import running

TWO_THREADS = "import threading; threading.Thread(target=threading.Event().wait).start(); print(flush=True); input()"


@pytest.fixture
def daemon(start_daemon):
    script = str(Path(__file__).with_name("added_source.py"))
    return start_daemon(wrap=lambda command: [sys.executable, script, *command[len(COMMAND) :]])


@pytest.fixture
def job():
    with running(TWO_THREADS) as job:
        job.stdout.readline()
        yield job


def helpers(daemon):
    found = []
    for child in psutil.Process(daemon.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] * (child.name() == "cat")
    return found


def test_it_hears_of_each_thread_and_the_job_waits_for_its_start(daemon, job):
    with Client(daemon.socket).subscribe(pid=job.pid) as client:
        tids = {thread.id for thread in psutil.Process(job.pid).threads()}
        assert len(tids) == 2
        assert {tid for _, tid, _ in rows(client.records, "echoed")} == tids  # All before `subscribed`.
        assert {task["key"] for task in of_type(client.stop(), "task")} == tids
    wait_for(lambda: not helpers(daemon))


def test_one_that_does_not_finish_leaves_a_gap_and_the_subscription_ends(daemon, job):
    with Client(daemon.socket).subscribe(pid=job.pid) as client:
        (helper,) = helpers(daemon)
        helper.suspend()
        wait_for(lambda: helper.status() == psutil.STATUS_STOPPED)
        assert [gap["source"] for gap in of_type(client.stop(), "gap")].count("echo") == 1
    wait_for(lambda: not helpers(daemon))


def test_it_is_closed_when_the_client_hangs_up(daemon, job):
    with Client(daemon.socket).subscribe(pid=job.pid):
        assert len(helpers(daemon)) == 1
    wait_for(lambda: not helpers(daemon))


def test_it_runs_only_for_a_job_and_only_if_the_request_wants_it(daemon, job):
    for request, count in [
        ({}, 0),
        ({"pid": job.pid, "collectors": []}, 0),
        ({"pid": job.pid, "collectors": ["echo"]}, 1),
    ]:
        with Client(daemon.socket).subscribe(**request):
            assert len(helpers(daemon)) == count
