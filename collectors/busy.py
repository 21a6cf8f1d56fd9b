"""Finding the processes that are using the CPUs, at almost no cost while none is."""

import os
import time
from typing import NamedTuple

from profiler_daemon.collectors import processes
from profiler_daemon.collectors.processes import Process

_TICK = os.sysconf("SC_CLK_TCK")
_KERNEL_THREAD = 0x00200000  # PF_KTHREAD
_BUSY = 0.15  # Of one CPU.
_PER_STEP = 128  # So a step takes a few milliseconds on any host.
_GRACE = (5.0, 60.0)  # One that has gone idle is kept for as long as it has worked, within these seconds.


class _Seen(NamedTuple):
    at: float  # Seconds since boot.
    used: float


class _Busy(NamedTuple):
    load: float
    until: float


class BusyFinder:
    def __init__(self) -> None:
        self._busy: dict[int, _Busy] = {}
        self._seen: dict[int, _Seen] = {}
        self._chosen: list[Process] = []
        self._likely: list[int] = []
        self._kernel_threads: set[int] = set()
        self._queue: list[int] = []
        self._clocks = (0.0, 0.0)
        self._previous_step = 0.0

    def busiest(self, count: int) -> list[Process]:
        """One that was chosen gives way only to one that is twice as busy, or equal workers would keep taking turns."""
        loads = {pid: each.load for pid, each in self._busy.items()}
        known = {each.pid: each for each in processes.unchanged(self._chosen)}
        pids = sorted(loads, key=lambda pid: -loads[pid] * (2 if pid in known else 1))[:count]
        found = (known.get(pid) or processes.identify(pid) for pid in sorted(pids, key=lambda pid: -loads[pid]))
        self._chosen = list(filter(None, found))
        return self._chosen

    def step(self) -> None:
        now, idle = map(float, processes.read("/proc/uptime").split())
        (self._previous_step, was_idle), self._clocks = self._clocks, (now, idle)
        elapsed = now - self._previous_step
        known, self._likely = {*self._busy, *self._likely}, []
        for pid in known:
            self._look(pid, now)
        unexplained = elapsed * ((os.cpu_count() or 1) - sum(each.load for each in self._busy.values()))
        if not self._queue and (unexplained - (idle - was_idle) > _BUSY * elapsed or not self._seen):
            pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
            self._kernel_threads &= pids
            self._seen = {pid: seen for pid, seen in self._seen.items() if pid in pids}
            # Taken from the end, so those that are new come first.
            self._queue = sorted(pids - self._kernel_threads - {os.getpid()}, key=lambda pid: pid not in self._seen)
        for _ in range(min(_PER_STEP, len(self._queue))):
            if (pid := self._queue.pop()) not in known:
                self._look(pid, now)

    def _look(self, pid: int, now: float) -> None:
        """Its CPU clock is ten times quicker to read than its `stat`, and mostly enough."""
        before, last = self._busy.pop(pid, None), self._seen.get(pid)
        try:
            used = time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid makes it.
            if last is None or used < last.used:  # It is new, or another has taken the pid.
                fields = processes.stat_fields(f"/proc/{pid}/stat")
                if int(fields[6]) & _KERNEL_THREAD:
                    self._kernel_threads.add(pid)
                    return
                before, last = None, _Seen(int(fields[19]) / _TICK, 0.0)
            self._seen[pid] = _Seen(now, used)
            load = (used - last.used) / max(now - last.at, 1.0)
            if last.at >= self._previous_step > 0:
                is_busy = load >= _BUSY
            else:  # An average over a longer time says little of the present, so go by its state.
                is_busy = used - last.used >= _BUSY and processes.stat_fields(f"/proc/{pid}/stat")[0] == b"R"
                if load >= _BUSY and not is_busy:  # A worker sleeps between batches. The next step will tell.
                    self._likely.append(pid)
        except (OSError, IndexError):
            return
        if is_busy:
            self._busy[pid] = _Busy(load, now + min(max(used, _GRACE[0]), _GRACE[1]))
        elif before and before.until > now:
            self._busy[pid] = _Busy(load, before.until)
