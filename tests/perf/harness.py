"""Driving job.py, and reading what a subscription said of it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import msgpack
import pytest

from profiler_daemon.collectors import processes
from profiler_daemon.collectors.assignment import Assignment
from profiler_daemon.collectors.base import Roots
from profiler_daemon.collectors.perf import access
from profiler_daemon.collectors.tree import Tree
from profiler_daemon.config.schema import PerfSettings
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.events import parse_events
from profiler_daemon.records import THREAD_STATES
from support import PATIENCE
from support.daemons import of_type, rows

SYS = Path("/sys")
STRAY_FAULTS = 25  # The interpreter's own, beside the planted ones.

needs_host_wide = pytest.mark.skipif(access.why_not_host_wide(SYS) is not None, reason="needs root or CAP_PERFMON")
STRATEGIES = ["inherit", pytest.param("cpu", marks=needs_host_wide), "thread"]


class Job:
    def __init__(self, wrap=list):
        command = wrap([sys.executable, "-S", str(Path(__file__).with_name("job.py"))])
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        self.pid = self.process.pid
        self.own_pid = int(self.process.stdout.readline())

    def __call__(self, line, on=None):
        print(line if on is None else f"ask({on}, {line!r})", file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def start(self, kind):
        return self(f"start({kind!r})")[0]

    def exit(self):
        self.process.stdin.close()
        return self.process.wait(PATIENCE)

    def kill(self):
        with self.process, contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)


class Recorder:
    """Stands in for a subscription. Rings are taken only when the test polls, so it decides when they overflow."""

    def __init__(self, pid, events="page-faults", sys=SYS, spare=lambda: 1 << 20, loop=None, limits=None, **settings):
        self.records = []
        tree = Tree(processes.identify(pid), lambda _: True, self._emit, limits)
        self.assignment = Assignment(
            tree, parse_events(events), PerfSettings(**settings), Roots(sys=sys), loop or Loop(), self._emit, spare
        )

    def _emit(self, packet):
        self.records += [series.record() for series in packet.series]
        if packet.data:
            self.records.append(msgpack.unpackb(packet.data))


def fake_sys(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def set_online(root, cpus):
    return fake_sys(root, {"devices/system/cpu/online": ",".join(map(str, cpus))})


def perf_descriptors(pid="self"):
    found = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found += "perf_event" in os.readlink(link)
    return found


def config(**settings):
    return json.dumps({"collectors": {"perf": {"host_wide": False} | settings}})


def notes(records):
    return [note for note in of_type(records, "note") if note.get("source") == "perf"]


def unavailable(records):
    return {record["name"]: record["reason"] for record in of_type(records, "unavailable")}


def tasks(records, having):
    return {task["key"]: task for task in of_type(records, "task") if having in task}


def await_task(client, tid, having="start"):
    while tid not in tasks(client.records, having):
        client.until("task")


def stamps(records, span, name="page-faults"):
    inside = (row for row in rows(records, name, kind="delta") if span["start"] <= row[0] <= span["end"])
    return sum(value for _, key, value in inside if key == span["tid"])


def gaps_over(records, span, name="page-faults"):
    return [
        gap
        for gap in of_type(records, "gap")
        if gap["start"] < span["end"]
        and gap["end"] > span["start"]
        and gap.get("key", span["tid"]) == span["tid"]
        and name in gap.get("series", [name])
    ]


def assert_planted(records, span, pages, period=1):
    """With a `period`, one fault in so many was stamped."""
    assert pages - period < stamps(records, span) < pages + period + STRAY_FAULTS
    accuracies = {each["accuracy"] for each in of_type(records, "series") if each["name"] == "page-faults"}
    assert accuracies == {"exact" if period == 1 else "sampled"}
    assert gaps_over(records, span) == []
    assert tasks(records, "start")[span["tid"]]


def states(records, span):
    """Nanoseconds in each state. The thread read the clock at the start, so it was on a CPU then."""
    changes = sorted(row for row in rows(records, "thread_state") if span["start"] <= row[0] <= span["end"])
    changes = [(time, THREAD_STATES[state]) for time, key, state in changes if key == span["tid"]]
    spent, since, state = dict.fromkeys(THREAD_STATES, 0), span["start"], "on_cpu"
    for time, following in [*changes, (span["end"], None)]:
        spent[state] += time - since
        since, state = time, following
    return spent


def growth(records, name, key, **wanted):
    values = [value for _, row_key, value in sorted(rows(records, name, kind="counter", **wanted)) if row_key == key]
    return values[-1] - values[0]
