"""How busy each of a process's threads is, and which have child processes, read from /proc a little at a time."""

import time

from profiler_daemon import clock
from profiler_daemon.collectors import processes
from profiler_daemon.units import MILLISECOND

_SHARE = 0.02  # Of one CPU.
_LONGEST_STEP = 5 * MILLISECOND  # A longer burst could hold up the job's thread that has the GIL.
_SHORTEST_SPAN = 300 * MILLISECOND  # Over less, one wake-up would look like a load.
_CHUNK = 16


class ThreadSurvey:
    def __init__(self, pid: int, threads: list[int]) -> None:
        """Reads all of them once."""
        self.loads: dict[int, float] = {}  # The share of one CPU between a thread's last two readings.
        self.parents: set[int] = set()
        self._pid, self._threads = pid, set(threads)
        self._readings: dict[int, tuple[int, int]] = {}  # When it was read, and its CPU time.
        self._queue: list[int] = []
        self._read(threads)
        self._stepped = self._round_ended = clock.now()

    def total(self, tid: int) -> int:
        """Its CPU time when it was last read."""
        return self._readings.get(tid, (0, 0))[1]

    def update(self, threads: set[int]) -> None:
        for tid in self._readings.keys() - threads:
            del self._readings[tid]
            self.loads.pop(tid, None)
        self.parents &= threads
        self._queue += threads - self._threads  # They are read first.
        self._threads = threads

    def step(self, sharers: int) -> None:
        """Read the next few. `sharers` is the number of surveys that share the time."""
        before, self._stepped = self._stepped, clock.now()
        if not self._queue:
            if self._stepped - self._round_ended < _SHORTEST_SPAN:
                return
            self._queue = sorted(self._threads)
        end = time.thread_time_ns() + min(_LONGEST_STEP, _SHARE * (self._stepped - before)) / sharers
        while self._queue and time.thread_time_ns() < end:
            self._read([tid for tid in self._queue[-_CHUNK:] if tid in self._threads])
            del self._queue[-_CHUNK:]
        self._round_ended = clock.now()

    def _read(self, threads: list[int]) -> None:
        now, have_run = clock.now(), []
        for tid, total in processes.cpu_times(self._pid, threads).items():
            then, earlier = self._readings.get(tid, (0, -1))
            self._readings[tid] = now, total
            if then:
                self.loads[tid] = (total - earlier) / max(now - then, _SHORTEST_SPAN)
            if total != earlier:
                have_run.append(tid)
        self.parents.difference_update(have_run)
        self.parents |= processes.with_children(self._pid, have_run)
