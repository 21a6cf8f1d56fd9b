"""Figures that a step needs and no single system call gives. Each is found seldom, and read in microseconds."""

import contextlib
import functools
import os
import resource
import threading
import time
from collections import deque
from pathlib import Path

from profiler_daemon import cgroups
from profiler_daemon.client.descriptors import Descriptor
from profiler_daemon.client.job_signals import ignoring, is_own
from profiler_daemon.units import SECOND

FORKS: deque[bool] = deque(maxlen=1)  # Not empty if this process has forked since its workers were last sought.
# No Python code runs here, since `fork` drops what its hooks raise, and so would drop a signal handler's exception.
os.register_at_fork(after_in_parent=functools.partial(FORKS.append, True))


class KeptFile:
    def __init__(self, path: str | Path, size: int = 400) -> None:
        self.path, self._size = path, size
        self._descriptor: Descriptor | None = None
        with ignoring(OSError):
            self._descriptor = Descriptor(os.open(path, os.O_RDONLY))

    def read(self) -> bytes:
        """Empty if it cannot be read. A check of the descriptor would cost each step, and `pread` changes no file."""
        try:
            return os.pread(self._descriptor.number, self._size, 0) if self._descriptor else b""
        except OSError as error:
            if not is_own(error):
                raise
            return b""

    def was_closed(self) -> bool:
        return self._descriptor is not None and not self._descriptor.is_open()

    def close(self) -> None:
        if self._descriptor:
            self._descriptor.close()


class Throttling:
    """cpu.stat of the cgroup whose quota binds this process. A job can be moved, or given a quota, while it runs."""

    def __init__(self) -> None:
        self.file: KeptFile | None = None  # None: there is no quota, so steps need not read anything.
        self._membership = KeptFile("/proc/self/cgroup", 4096)
        self._lineage: list[KeptFile] = []
        self._seen: object = None
        self._due = 0.0
        self.is_free()

    def is_free(self) -> bool:
        """Whether it has had no quota, and so no throttling, all the time since the last call."""
        had_quota, now = self.file is not None, time.monotonic()
        if any(file.was_closed() for file in self._files()):
            self.close()
            self._membership, self._lineage, self._seen = KeptFile("/proc/self/cgroup", 4096), [], None
            self.file, self._due = None, 0.0
        if had_quota and now < self._due:
            return False
        if (seen := self._look()) == self._seen and not had_quota:
            return any(each is not None for each in seen[1])
        before = self._files()
        with contextlib.suppress(OSError, ValueError):
            place = cgroups.locate(seen[0], "cpu", cgroups.find_mounts(Path("/proc")))
            self._lineage = [KeptFile(folder / "cpu.stat") for folder in (place.lineage if place else ())]
            if not (quota := place and cgroups.tightest_quota(place)):
                self.file = None
            elif not self.file or self.file.path != quota.folder / "cpu.stat":
                self.file = KeptFile(quota.folder / "cpu.stat")
        for file in set(before).difference(self._files()):
            file.close()
        self._seen, self._due = self._look(), now + 5
        return False

    def _files(self) -> list[KeptFile]:
        return [self._membership, *self._lineage, *filter(None, [self.file])]

    def close(self) -> None:
        for file in self._files():
            file.close()

    def _look(self) -> tuple[bytes, list[float | None]]:
        return self._membership.read(), [cgroups.throttled_seconds(file.read()) for file in self._lineage]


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
