"""Faults of the machine around the job."""

import contextlib
import math
import os
import signal
import subprocess
import time
from pathlib import Path

from benchmarks.scorecard.fault import Fault
from profiler_daemon import cgroups


class _Starving(Fault):
    @property
    def method(self):
        return "the thread's wait for a CPU" if self.run.threads == 1 else "the step's wall time"

    def cost(self, step, piece):
        # With two threads, one spins while the other is kept waiting.
        waited = step["runnable"] if self.run.threads == 1 else step["wall"]
        if not {"cpu_contention", "cpu_throttling"} <= {plant.cause for plant in self.run.plants}:
            return waited
        throttled = min(step["throttled"], waited)  # Both are on one core, so this counts no wait twice.
        return throttled if self.plant.cause == "cpu_throttling" else waited - throttled


class Neighbour(_Starving):
    def surround(self, stack, gpu):
        self.cores, self.pids = sorted(os.sched_getaffinity(0))[-self.run.threads :], []
        if self.run.threads == 1:
            cores = self.cores * math.ceil(self.plant.strength)
            niceness = round(math.log(len(cores) / self.plant.strength, 1.25))  # Each level weighs 1.25 times less.
        else:  # They meet at every op's end, so an equal neighbour on each core makes a step 20 times longer.
            cores, niceness = (self.cores, 4) if self.plant.strength < 2 else (self.cores[:1], 0)
        for core in cores:
            process = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(process.kill)
            process.send_signal(signal.SIGSTOP)
            os.sched_setaffinity(process.pid, [core])
            os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + niceness)
            self.pids.append(process.pid)

    def enter(self):
        os.sched_setaffinity(0, self.cores)

    def switch(self, is_on):
        for pid in self.pids:
            os.kill(pid, signal.SIGCONT if is_on else signal.SIGSTOP)


class Quota(_Starving):
    def surround(self, stack, gpu):
        place = cgroups.locate(Path("/proc/self/cgroup").read_bytes(), "cpu", cgroups.find_mounts(Path("/proc")))
        if place is None:
            raise OSError("a CPU quota needs a mounted cgroup hierarchy with the cpu controller")
        # In v2, a cgroup that holds processes cannot give a controller to its children.
        self.v2, self.period = place.v2, int(self.plant.variant.removesuffix("ms")) * 1000
        self.folder = place.lineage[-1 if place.v2 else 0] / f"profiler-daemon-scorecard-{os.getpid()}"
        self.folder.mkdir()
        stack.callback(self._remove)
        if not self.v2:
            (self.folder / "cpu.cfs_period_us").write_text(str(self.period))

    def _remove(self):
        deadline = time.monotonic() + 10
        while (self.folder / "cgroup.procs").read_text() and time.monotonic() < deadline:
            time.sleep(0.01)
        self.folder.rmdir()

    def enter(self):
        (self.folder / "cgroup.procs").write_text(str(os.getpid()))

    def prepare(self, job):
        # Any other wait leaves the quota unspent.
        waits = sum(fault.plant.strength for fault in job.faults if not fault.is_on_cpu)
        self.quota = round(self.period * job.busy_cores / (1 + waits))

    def counters(self):
        totals = dict(map(str.split, (self.folder / "cpu.stat").read_text().splitlines()))
        return {"throttled": int(totals["throttled_usec"]) / 1e6 if self.v2 else int(totals["throttled_time"]) / 1e9}

    def switch(self, is_on):
        if self.v2:
            (self.folder / "cpu.max").write_text(f"{self.quota if is_on else 'max'} {self.period}")
        else:
            (self.folder / "cpu.cfs_quota_us").write_text(str(self.quota if is_on else -1))


class SlowClock(Fault):
    """Each step queues a fixed number of the stand-in GPU's cycles, runs its host's part, and waits for them."""

    method = "the device work's wall time"
    MEGAHERTZ = 1980

    def surround(self, stack, gpu):
        self.gpu = gpu
        gpu.step, gpu.sm_clock = 5, self.MEGAHERTZ  # At this step it is 91% busy.
        stack.callback(self._unlist)

    def _unlist(self):
        self.gpu.pids[0] = self.gpu.pids[1] = self.gpu.reasons = self.gpu.sm_clock = self.gpu.step = 0

    def enter(self):
        self.gpu.pids[:] = os.getpid(), os.getppid()  # It always lists two.

    def prepare(self, job):
        self.megacycles = 2 * job.usual * self.MEGAHERTZ

    def switch(self, is_on):
        self.gpu.reasons = {"thermal": 0x20, "power_cap": 0x4}[self.plant.variant] * is_on
        self.gpu.sm_clock = round(self.MEGAHERTZ / (1 + self.plant.strength * is_on))

    def before(self):
        self.queued = time.perf_counter()
        return 0.0

    def after(self):
        with contextlib.suppress(ValueError):  # The host was the slower.
            time.sleep(self.queued + self.megacycles / self.gpu.sm_clock - time.perf_counter())
        return time.perf_counter() - self.queued
