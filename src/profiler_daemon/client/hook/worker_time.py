"""The CPU time of the job's children. They are sought seldom, and read in microseconds."""

import functools
import os
import resource
import threading
import time
from collections import deque

from profiler_daemon.client.job_signals import ignoring, is_own
from profiler_daemon.units import SECOND

FORKS: deque[bool] = deque(maxlen=1)  # Not empty if this process has forked since its workers were last sought.
# No Python code runs here, since `fork` drops what its hooks raise, and so would drop a signal handler's exception.
os.register_at_fork(after_in_parent=functools.partial(FORKS.append, True))


class Workers:
    """The CPU time of this process's descendants, and of those among them that work for a DataLoader."""

    def __init__(self) -> None:
        FORKS.clear()
        self.total = self.of_loaders = 0
        self.loaders: set[int] = set()
        self.used: dict[int, int] = {}
        self._reaped = _reaped()
        self._owed = 0  # Of the time that will show up as reaped, what is counted already.
        self.due = 0

    def update(self, now: int) -> None:
        """It has nothing to do while `used` and `FORKS` are empty and `due` has not come."""
        if FORKS or now >= self.due:
            self._find(is_new=bool(FORKS))
            FORKS.clear()
            self.due = now + 2 * SECOND
        has_loader_ended = False
        for pid, before in list(self.used.items()):
            if (used := _cpu_time(pid)) is not None and used >= before:
                self._add(used - before, pid in self.loaders)
                self.used[pid] = used
            else:
                self._owed += self.used.pop(pid)
                has_loader_ended |= pid in self.loaders
                self.loaders.discard(pid)
        if self._owed:
            reaped = _reaped()
            self._add(max(0, reaped - self._reaped - self._owed), has_loader_ended)
            self._reaped, self._owed = reaped, 0

    def _add(self, time: int, is_loaders: bool) -> None:
        self.total += time
        self.of_loaders += time * is_loaders

    def _find(self, is_new: bool) -> None:
        """One that was spawned without a fork counts from now, or its whole past would land on one step."""
        pid = os.getpid()
        pending = list({(pid, pid), (pid, threading.get_native_id())})
        while pending:
            parent, thread = pending.pop()
            with ignoring(OSError), open(f"/proc/{parent}/task/{thread}/children", "rb", 0) as file:
                for child in map(int, file.readall().split()):
                    pending.append((child, child))
                    self.loaders.update([child] * (parent in self.loaders))
                    if child not in self.used:
                        self.used[child] = 0 if is_new else _cpu_time(child) or 0
        reaped = _reaped()
        if all(_cpu_time(child) is not None for child in self.used):  # Any that was reaped was never seen alive.
            self._add((reaped - self._reaped) * is_new, not self.loaders <= self.used.keys())
            self._reaped = reaped
        self.loaders = {each for each in self.loaders.copy() if each in self.used or _cpu_time(each) is not None}


def _cpu_time(pid: int) -> int | None:
    try:
        return time.clock_gettime_ns((~pid << 3) | 2)  # The clock that clock_getcpuclockid gives.
    except OSError as error:
        if not is_own(error):
            raise
        return None


def _reaped() -> int:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return int((usage.ru_utime + usage.ru_stime) * SECOND)
