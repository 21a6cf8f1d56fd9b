"""Tracepoints: names against a fake tracefs, and counts through a daemon that has the real one to itself."""

import os
import threading
from pathlib import Path

import pytest
from perf.harness import config, fake_sys, gaps_over, growth, perf_descriptors, stamps, unavailable

from profiler_daemon.collectors.base import UnavailableError
from profiler_daemon.collectors.perf import abi, access, deferred_close, streams, tracepoints
from profiler_daemon.collectors.perf.encoding import encode
from profiler_daemon.events import parse_event, parse_events
from support import COMMAND, USER, as_user, needs_perf, needs_program, needs_root, run, wait_for
from support.daemons import Client, of_type, rows

CALLS, RUNTIME = "syscalls:sys_enter_getppid", "sched:sched_stat_runtime"
CALL = "timed(lambda: [os.getppid() for _ in range({})])".format
IDS = {"sched/sched_switch": 301, "sched/sched_stat_runtime": 302, "xhci-hcd/xhci_urb": 303, "ftrace/function": 1}


def real(test):
    known = "tracefs" in Path("/proc/filesystems").read_text()
    needs_tracefs = pytest.mark.skipif(not known, reason="needs a kernel with tracefs")
    return needs_root(needs_perf(needs_tracefs(needs_program("unshare", "util-linux")(test))))


def with_tracefs(command):
    """Mounted with no options, since those would change every mount of it on the host."""
    script = '[ -d "$0/events" ] || mount -t tracefs nodev "$0" && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "/sys/kernel/tracing", *command]


def tracefs(root, mount="kernel/tracing"):
    return fake_sys(root, {f"{mount}/events/{name}/id": number for name, number in IDS.items()})


@pytest.mark.parametrize("mount", ["kernel/tracing", "kernel/debug/tracing"])
def test_a_name_gives_its_number(tmp_path, mount):
    sys = tracefs(tmp_path, mount)
    found = {name: encode(parse_event(name), sys)[0].attr[:2] for name in tracepoints.names(sys)}
    assert found == {"sched:sched_switch": (2, 301), RUNTIME: (2, 302), "xhci-hcd:xhci_urb": (2, 303)}


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("sched:sched_swich", 'Did you mean "sched:sched_switch"'),
        ("shed:sched_switch", 'Did you mean "sched:sched_switch"'),
        ("zzz:yyy", "no such tracepoint. Run `profiler-daemon events --all`"),
        ("ftrace:function", "slow every task on the host"),
        ("tracepoint/config=1/", "goes by its name"),
        ("sched:sched_switch:u", "Leave out the modifier"),
    ],
)
def test_refusals(tmp_path, name, said):
    with pytest.raises(UnavailableError, match=said):
        encode(parse_event(name), tracefs(tmp_path))


@pytest.mark.parametrize("name", ["sched:../ftrace/function", "..:events", "sched/../ftrace:function", "sched:a\n"])
def test_a_name_is_no_path(tmp_path, name):
    with pytest.raises(UnavailableError, match="is named like"):
        tracepoints.number(name, tracefs(tmp_path))


def test_without_tracefs_the_reason_has_the_mount_command(tmp_path):
    with pytest.raises(UnavailableError, match=r"not mounted.*mount -t tracefs"):
        encode(parse_event("sched:sched_switch"), tmp_path)


def test_inherited_events_are_not_for_a_tracepoint_that_reaches_two_tasks(tmp_path):
    found = [encode(event, tracefs(tmp_path))[0] for event in parse_events(f"sched:sched_switch,{RUNTIME},faults")]
    assert [streams.stamped(each).inheritable for each in found] == [True, False, True]


def test_the_last_close_is_left_to_another_thread(monkeypatch):
    """A pipe stands in for the events, since its reader sees when the last of them is closed."""
    reader, writer = os.pipe()
    closers, close = [], os.close
    monkeypatch.setattr(deferred_close, "_STAY", 0.05)
    monkeypatch.setattr(abi, "open_event", lambda *_: os.dup(writer))
    monkeypatch.setattr(os, "close", lambda fd: (closers.append(threading.current_thread().name), close(fd)))
    assert access.attempt(abi.Attr(abi.TYPE_TRACEPOINT, 301)) is None
    close(writer)
    assert os.read(reader, 1) == b""
    close(reader)
    assert (closers.count("MainThread"), closers.count("tracepoints")) == (1, 1)
    wait_for(lambda: "tracepoints" not in [thread.name for thread in threading.enumerate()])


@real
@pytest.mark.parametrize("strategy", ["inherit", "cpu", "thread"])
def test_each_occurrence_is_stamped_once(start_daemon, job, strategy):
    daemon, other = start_daemon(config(strategy=strategy), wrap=with_tracefs), job.start("thread")
    with Client(daemon.socket) as client:
        client.subscribe(pid=job.pid, events=[CALLS, RUNTIME, "sched:sched_swich"], collectors=[])
        spans, busy = {700: job(CALL(700)), 31: job(CALL(31), on=other)}, job("spin(0.05)")
        records = client.stop()
    assert {calls: stamps(records, span, CALLS) for calls, span in spans.items()} == {700: 700, 31: 31}
    assert gaps_over(records, spans[700], CALLS) == []
    assert stamps(records, busy, RUNTIME) > 0
    assert {value for _, _, value in rows(records, RUNTIME, unit="events", accuracy="exact")} == {1}
    assert 'Did you mean "sched:sched_switch"' in unavailable(records)["sched:sched_swich"]


@real
def test_counted_for_a_thread_and_for_the_host(start_daemon, job):
    daemon = start_daemon(config(), wrap=with_tracefs)
    with Client(daemon.socket) as one, Client(daemon.socket) as host:
        one.subscribe(pid=job.pid, events=[CALLS, RUNTIME], per_op=False, collectors=[])
        host.subscribe(events=[CALLS], collectors=[])
        job(CALL(5000))
        busy = job("spin(0.05)")
        records, everyones = one.stop(), host.stop()
    assert growth(records, CALLS, job.pid) == 5000
    assert growth(records, RUNTIME, job.pid, unit="nanoseconds") > busy["cpu"] / 2
    assert sum(growth(everyones, CALLS, cpu) for cpu in {key for _, key, _ in rows(everyones, CALLS)}) >= 5000
    assert of_type(records + everyones, "unavailable") == []
    wait_for(lambda: perf_descriptors(daemon.pid) == 0)


@real
def test_every_tracepoint_of_this_kernel_can_be_named():
    listed = run(with_tracefs([*COMMAND, "events", "tracepoints"])).stdout.split()[2:]
    assert {"sched:sched_switch", CALLS} <= set(listed)
    assert [name for name in listed if parse_event(name).name != name or not tracepoints.NAME.fullmatch(name)] == []


@needs_root
def test_a_tracefs_that_is_roots_alone_has_its_remedy(folder):
    (tracefs(folder) / "kernel/tracing").chmod(0o700)
    code = f"import pathlib, {tracepoints.__name__} as t; t.number('sched:sched_switch', pathlib.Path('{folder}'))"
    said = run(as_user(USER, [COMMAND[0], "-c", code]), check=False).stderr.splitlines()[-1]
    assert "only root can read tracefs" in said
    assert "gid=profiler-daemon" in said
