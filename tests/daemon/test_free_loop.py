"""Each kind of slow work is held up for as long as the test likes, and the daemon must answer meanwhile."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from perf.harness import config, perf_descriptors

from support import COMMAND, USER, as_user, needs_perf, needs_root, wait_for
from support.daemons import Client, client_of, of_type


@pytest.fixture
def gated(start_daemon, tmp_path):
    """Starts a daemon in which the named function waits during `held_up`."""

    def start(module, name, settings=None):
        script = [sys.executable, str(Path(__file__).with_name("gated.py")), str(tmp_path), module, name]
        return start_daemon(settings or config(), wrap=lambda command: [*script, *command[len(COMMAND) :]])

    return start


@contextlib.contextmanager
def held_up(folder, begin):
    (folder / "shut").touch()
    try:
        begin()
        wait_for((folder / "waiting").exists)
        yield
    finally:
        (folder / "shut").unlink()


def assert_free(daemon):
    assert daemon.status()["type"] == "status"


@needs_perf
@pytest.mark.parametrize(
    ("module", "name", "request_"),
    [
        ("collectors.perf.abi", "enable", {"follow": True}),
        ("collectors.perf.abi", "enable", {"follow": True, "per_op": False}),
        ("collectors.processes", "list_threads", {"follow": True}),
        ("collectors.perf.counting", "HostFollower.poll", {}),
    ],
)
def test_opening(gated, tmp_path, module, name, request_):
    daemon = gated(module, name)
    with Client(daemon.socket) as client:
        with held_up(tmp_path, lambda: client.send(type="subscribe", events="page-faults", **request_)):
            assert_free(daemon)
        client.until("subscribed")
        assert of_type(client.stop(), "clock")


@needs_perf
@pytest.mark.parametrize("leaves", [False, True], ids=["stop", "hang up"])
def test_closing(gated, tmp_path, leaves):
    daemon = gated("collectors.perf.abi", "close_all")
    with Client(daemon.socket).subscribe(follow=True) as client:
        with held_up(tmp_path, client.socket.close if leaves else lambda: client.send(type="stop")):
            assert_free(daemon)
            assert perf_descriptors(daemon.pid) > 0
        wait_for(lambda: perf_descriptors(daemon.pid) == 0)


@needs_perf
@pytest.mark.parametrize("leaves", [False, True], ids=["stop", "hang up"])
def test_a_client_that_goes_while_its_events_are_opened_leaves_nothing(gated, tmp_path, leaves):
    daemon = gated("collectors.perf.abi", "enable")
    assert_free(daemon)
    before = daemon.descriptors()
    with Client(daemon.socket) as client:
        with held_up(tmp_path, lambda: client.send(type="subscribe", follow=True)):
            client.socket.close() if leaves else client.send(type="stop")
            assert_free(daemon)
        if not leaves:
            assert [each["type"] for each in client if each["type"] in ("subscribed", "end")] == ["subscribed", "end"]
    wait_for(lambda: daemon.descriptors() <= before)


@needs_perf
def test_a_capture_begins_only_once_its_events_are_open(gated, tmp_path):
    daemon = gated("collectors.perf.abi", "enable")
    with Client(daemon.socket) as client:
        with held_up(tmp_path, lambda: client.send(type="trace", pid=os.getpid(), duration=10**6)):
            assert_free(daemon)
        client.until("capture")
        assert os.getpid() in {task["key"] for task in of_type(client.records, "task")}


@needs_perf
@needs_root
def test_one_users_events_hold_up_no_other_users(gated, tmp_path):
    daemon = gated("collectors.perf.counting", "CountingFollower.__init__")
    with subprocess.Popen(as_user(USER, ["cat"]), stdin=subprocess.PIPE) as job, Client(daemon.socket) as ours:
        wait_for(lambda: Path(f"/proc/{job.pid}/comm").read_text() == "cat\n")
        with (
            held_up(tmp_path, lambda: ours.send(type="subscribe", follow=True, per_op=False)),
            client_of(USER, daemon.socket) as theirs,
        ):
            assert of_type(theirs.subscribe(pid=job.pid).stop(), "task")


def test_reading_the_saved_captures(gated, tmp_path):
    daemon = gated("daemon.triggers.store", "Store._scan")
    with Client(daemon.socket) as client:
        with held_up(tmp_path, lambda: client.send(type="captures")):
            assert_free(daemon)
        assert client.until("end")


def test_searching_the_disk_for_bcc(gated, tmp_path):
    daemon = gated("collectors.ebpf.access", "find_bcc", "collectors: {ebpf: {enabled: true}}")
    with Client(daemon.socket) as client, Client(daemon.socket) as other:
        with held_up(tmp_path, lambda: client.send(type="status")):
            assert of_type(other.subscribe().stop(), "clock")
        assert client.until("status")["collectors"]["ebpf"]["state"] in ("ok", "unavailable")


def test_reading_the_config(gated, tmp_path):
    daemon = gated("config.loader", "load")
    with held_up(tmp_path, lambda: daemon.process.send_signal(signal.SIGHUP)):
        assert_free(daemon)
    wait_for(lambda: "reloaded the config" in daemon.log)


def test_looking_for_busy_processes(gated, tmp_path):
    daemon = gated("collectors.busy", "BusyFinder.step")
    with held_up(tmp_path, lambda: None):
        assert_free(daemon)
