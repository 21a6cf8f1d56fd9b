"""When the eBPF process runs, and what its end costs."""

import os
import signal
import subprocess
import sys

import pytest

from profiler_daemon.collectors.ebpf import cache
from support import COMMAND, unprivileged, wait_for
from support.daemons import Client, of_type, rows
from support.ebpf import ON, needs_ebpf, probes, until_watched
from support.processes import has_ended

# On a busy machine, learning that it must compile can take longer than the daemon waits for that.
PATIENT = """\
from profiler_daemon import cli
from profiler_daemon.daemon import ebpf_service
ebpf_service._LOAD_WAIT = ebpf_service._COMPILE_WAIT = 6 * 10**9
cli.main()
"""


def with_ebpf(test):
    for mark in needs_ebpf:
        test = mark(test)
    return test


def state(daemon):
    return daemon.status()["collectors"]["ebpf"]


def reasons(daemon, **options):
    with Client(daemon.socket).subscribe(follow=True, **options) as client:
        return {each["name"]: each["reason"] for each in of_type(client.stop(), "unavailable")}


def test_turned_off_it_says_so_to_those_who_would_use_it(daemon):
    assert state(daemon)["state"] == "off"
    assert "turned off" in reasons(daemon)["ebpf"]
    assert "ebpf" not in reasons(daemon, per_op=False)


def test_without_rights_or_bcc_the_reason_has_a_remedy(start_daemon):
    daemon = start_daemon(ON, wrap=unprivileged)
    assert state(daemon)["state"] == "unavailable"
    assert state(daemon)["reason"] == reasons(daemon)["ebpf"]
    assert probes(daemon) == []


@with_ebpf
def test_it_runs_only_for_a_per_op_subscriber(start_daemon):
    daemon = start_daemon(ON)
    assert state(daemon)["state"] == "ok"
    with Client(daemon.socket).subscribe(follow=True, per_op=False) as cheap, Client(daemon.socket).subscribe():
        for _ in range(3):
            cheap.until("clock")
        assert probes(daemon) == []
        with Client(daemon.socket).subscribe(follow=True):
            (probe,) = wait_for(lambda: probes(daemon))
        wait_for(lambda: not probe.is_running(), 120)


@with_ebpf
def test_a_slow_compilation_holds_a_job_at_normal_priority_then_lets_it_go_and_gives_way(start_daemon):
    daemon = start_daemon(ON, wrap=lambda command: [sys.executable, "-c", PATIENT, *command[len(COMMAND) :]])
    with Client(daemon.socket) as client:
        client.send(type="subscribe", follow=True)
        (compiler,) = wait_for(lambda: probes(daemon, "compiler"))
        compiler.suspend()
        assert os.sched_getscheduler(compiler.pid) == os.SCHED_OTHER
        client.until("subscribed")
        wait_for(lambda: os.sched_getscheduler(compiler.pid) == os.SCHED_IDLE)
        client.stop()
    assert probes(daemon, "compiler") == [compiler]
    compiler.kill()


@with_ebpf
def test_a_compiler_does_not_outlive_its_daemon(start_daemon):
    daemon = start_daemon(ON)
    with Client(daemon.socket) as client:
        client.send(type="subscribe", follow=True)
        (compiler,) = wait_for(lambda: probes(daemon, "compiler"))
        compiler.suspend()
        daemon.stop()
    wait_for(lambda: has_ended(compiler.pid))


@with_ebpf
def test_a_capture_of_a_running_job_is_not_held(start_daemon):
    daemon = start_daemon(ON)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job, Client(daemon.socket) as client:
        client.send(type="trace", pid=job.pid, duration=60 * 10**9)
        client.until("subscribed")
        assert rows(client.records, "waits_watched") == []


@with_ebpf
def test_it_compiles_once_for_all_daemons_and_again_if_the_kernel_rejects_the_program(start_daemon, folder):
    def watch():
        daemon = start_daemon(ON)
        with until_watched(Client(daemon.socket).subscribe(follow=True)):
            assert "libbcc" not in str(probes(daemon)[0].memory_maps())
        (path,) = (folder / "state").iterdir()
        return path

    key, path = cache.current_key(), watch()
    written = path.stat().st_mtime_ns
    assert watch().stat().st_mtime_ns == written
    program = cache.unpack(key, path.read_bytes())
    rejected = cache.pack(key, program | {"functions": {"sched_switch": (bytes(8), [])}})
    path.write_bytes(rejected)
    assert cache.unpack(key, watch().read_bytes())["functions"].keys() == program["functions"].keys()


@with_ebpf
def test_without_a_folder_to_trust_the_daemon_remembers_the_program(start_daemon, folder):
    (folder / "state").mkdir()
    (folder / "state").chmod(0o777)
    daemon = start_daemon(ON)
    with until_watched(Client(daemon.socket).subscribe(follow=True)) as client:
        client.stop()
    (folder / "state").chmod(0o700)  # A second compilation would now store its result.
    with until_watched(Client(daemon.socket).subscribe(follow=True)):
        pass
    assert list((folder / "state").iterdir()) == []


@with_ebpf
def test_last_events_that_come_too_late_are_a_gap(start_daemon):
    daemon = start_daemon(ON)
    with until_watched(Client(daemon.socket).subscribe(follow=True)) as client:
        probes(daemon)[0].suspend()
        records = client.stop()
    assert [each for each in of_type(records, "gap") if each["source"] == "ebpf"]
    assert [value for _, _, value in rows(records, "waits_watched")] == [1, 0]


@with_ebpf
@pytest.mark.parametrize(("number", "said"), [(signal.SIGKILL, "crashed"), (signal.SIGSTOP, "hung")])
def test_a_crash_or_a_hang_costs_only_its_own_data_and_it_ends_with_the_daemon(start_daemon, number, said):
    daemon = start_daemon(ON)
    with until_watched(Client(daemon.socket).subscribe(follow=True)) as client:
        probes(daemon)[0].send_signal(number)
        gap = next(each for each in client if each["type"] == "gap" and each["source"] == "ebpf")
        assert said in gap["reason"]
        assert "thread_state" not in gap["series"]
        assert state(daemon)["failures"] == 1
        until_watched(client, times=2)
        assert [value for _, _, value in rows(client.records, "waits_watched")] == [1, 0, 1]
        assert state(daemon)["state"] == "ok"
        (probe,) = probes(daemon)
        daemon.stop(signal.SIGKILL)
    wait_for(lambda: has_ended(probe.pid))
