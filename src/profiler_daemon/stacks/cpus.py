"""The CPUs that a process is pinned to, and how idle the others were."""

import contextlib
import os
from collections.abc import Iterable

from profiler_daemon import proc_stat
from profiler_daemon.records import Record


class Cpus:
    def __init__(self, job: int) -> None:
        """Also frees this process of its job's pinning, as far as the job's parent is free of it."""
        own = os.sched_getaffinity(0)
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
        self._usable = os.sched_getaffinity(0)  # The kernel has cut it to the cgroup's cpuset.
        with contextlib.suppress(OSError, IndexError):
            own |= os.sched_getaffinity(int(proc_stat.read(job)[1][proc_stat.PARENT]))
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, own)
        self._before, self._idle = _times(), dict[int, float]()

    def measure(self) -> None:
        """Since the last call."""
        before, self._before = self._before, _times()
        changes = {
            cpu: [new - old for new, old in zip(now, before[cpu], strict=True)]
            for cpu, now in self._before.items()
            if cpu in before
        }
        self._idle = {cpu: idle / whole for cpu, (idle, whole) in changes.items() if whole > 0}

    def describe(self, allowed: set[int]) -> Record:
        elsewhere = sum(share for cpu, share in self._idle.items() if cpu in self._usable - allowed)
        return {"cpus": sorted(allowed), "idle_elsewhere": round(elsewhere, 3)}


def allowed_cpus(tids: Iterable[int]) -> set[int]:
    found: set[int] = set()
    for tid in tids:
        with contextlib.suppress(OSError):
            found |= os.sched_getaffinity(tid)
    return found


def _times() -> dict[int, tuple[int, int]]:
    """For each CPU: its idle ticks, and all of them."""
    found = {}
    with contextlib.suppress(OSError), open("/proc/stat", "rb") as file:
        for name, *ticks in (line.split() for line in file if line.startswith(b"cpu") and line[3:4].isdigit()):
            found[int(name[3:])] = (int(ticks[3]) + int(ticks[4]), sum(map(int, ticks[:8])))
    return found
