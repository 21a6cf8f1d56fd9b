"""Recording one of waiting.py's jobs with eBPF."""

import contextlib
import json
import os
import subprocess
import sys
import time

import msgpack
import numpy as np
import psutil
import pytest

from profiler_daemon.analysis.attribution.processes import Attribution
from profiler_daemon.collectors.base import Roots
from profiler_daemon.collectors.ebpf.access import why_unavailable
from profiler_daemon.formats.recording.reader import parse
from profiler_daemon.records import BLOCKED, WAIT_REASONS, WAITS_WATCHED, WAKE_UP
from support import ROOT, needs_perf, needs_root
from support.daemons import of_type, rows

ON = "collectors: {ebpf: {enabled: true}}"
_WHY_NOT = why_unavailable(Roots())
needs_ebpf = [pytest.mark.system, needs_root, needs_perf, pytest.mark.skipif(bool(_WHY_NOT), reason=f"{_WHY_NOT}")]


def _times_watched(client):
    return sum(value for _, _, value in rows(client.records, WAITS_WATCHED))


def _hurry_compilers():
    """A compilation that outlasts the hold goes on only on an idle CPU, and other tests may leave none."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            if os.sched_getscheduler(process.pid) == os.SCHED_IDLE:
                os.sched_setscheduler(process.pid, os.SCHED_OTHER, os.sched_param(0))


def until_watched(client, times=1):
    if _times_watched(client) >= times:
        return client
    deadline = time.monotonic() + 150
    for record in client:
        assert record["type"] != "unavailable" or record["name"] != "ebpf", record
        assert time.monotonic() < deadline, [each for each in client.records if each["type"] == "unavailable"]
        if record["type"] == "clock":
            _hurry_compilers()
        is_one_value = record["type"] == "samples" and record["value"] == 1.0
        if is_one_value and _times_watched(client) >= times:
            return client
    raise AssertionError("the connection closed before eBPF was ready")


def probes(daemon, module="child"):
    found = []
    for child in psutil.Process(daemon.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] * (f"ebpf.{module} " in " ".join(child.cmdline()))
    return found


class Waited:
    """`subscribe` takes the job's pid, as it knows it, and gives a subscribed client.

    Each sleep that the kernel counted for the main thread must be in `sleeps`, with its reason, or count in `missed`.
    """

    def __init__(self, kind, folder, subscribe, wrap=list):
        self._record(kind, folder, subscribe, wrap)
        key = self._thread.key
        gaps = [each for each in of_type(self.records, "gap") if (each["source"], each.get("key")) == ("ebpf", key)]
        self.missed = sum(each["count"] for each in gaps if self.facts["start"] <= each["start"] <= self.facts["end"])
        self.sleeps = [(reason, task) for reason, task in self.intervals(BLOCKED) if reason]
        assert len(self.sleeps) + self.missed == self.facts["sleeps"], (len(self.sleeps), gaps, self.facts)

    def _record(self, kind, folder, subscribe, wrap):
        command = wrap([sys.executable, str(ROOT / "tests/support/waiting.py"), kind, str(folder)])
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
            try:
                self.pid = int(job.stdout.readline())
                with until_watched(subscribe(self.pid)) as self.client:
                    print(file=job.stdin, flush=True)
                    self.facts = json.loads(job.stdout.readline())
                    self._until_delivered(job)
                    self.records = self.client.stop()
            finally:
                job.kill()
        self.recording = parse([b"".join(map(msgpack.packb, self.records))], "waited")
        (process,) = (each for each in Attribution(self.recording).processes if each.pid == self.pid)
        self._thread = next(each for each in process.threads if each.tid == self.pid)
        self.timeline = process.timeline(self._thread)
        self.span = [np.array([float(self.facts[key] - self.recording.origin)]) for key in ("start", "end")]

    def _until_delivered(self, job):
        """A stop waits only briefly for the last events. They come in order, so wait for a later wake-up."""
        deadline = time.monotonic() + 60
        while max((at for at, _, _ in rows(self.client.records, WAKE_UP)), default=0) <= self.facts["end"]:
            assert time.monotonic() < deadline
            print(file=job.stdin, flush=True)
            self.client.until("clock")

    def intervals(self, state):
        """The reason and the other task, or None, of each of the main thread's intervals in that state."""
        knots, (reasons, tasks, names, _) = self.timeline.knots, self.timeline.causes
        inside = (self.timeline.states == state) & (knots[:-1] >= self.span[0]) & (knots[1:] <= self.span[1])
        return [((*WAIT_REASONS, None)[reasons[at]], (*names, None)[tasks[at]]) for at in np.flatnonzero(inside)]
