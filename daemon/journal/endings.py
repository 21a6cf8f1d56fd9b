"""Learning how a job's process ends: from the kernel, from its watcher and from its hook."""

import contextlib
import functools
import os
import select
import signal
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from profiler_daemon import cgroups, exits
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.processes import Process
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.requests import Exiting
from profiler_daemon.journal.chunks import Ended
from profiler_daemon.units import MILLISECOND

_PAUSE, _TRIES = 50 * MILLISECOND, 10  # For its parent to reap it, or its watcher to speak.


@functools.cache
def _mounts() -> dict[str, cgroups.Mount]:
    return cgroups.find_mounts(Path("/proc"))


class Ending:
    def __init__(
        self, loop: Loop, process: Process, catch_up: Callable[[], None], on_end: Callable[[Ended], None]
    ) -> None:
        self.status: int | None = None  # As waitpid gives it.
        self.exiting: Exiting | None = None  # Its Python ran its exit handlers.
        self._loop, self._process, self._on_end = loop, process, on_end
        self._catch_up = catch_up
        self._kills: deque[tuple[int | None, int | None]] = deque(maxlen=3)
        self._events, self._membership = "", b""
        self._time: int | None = None
        self._pidfd: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(process.pid)
        if self._pidfd is not None and self._is_alive():
            loop.watch(self._pidfd, select.EPOLLIN, lambda _: self._exited())
        else:
            self._close()
        self.tick(count_oom_kills)

    def _is_alive(self) -> bool:
        now = processes.identify(self._process.pid)
        return now is not None and now.started == self._process.started

    def tick(self, count: Callable[[str], int | None]) -> None:
        if self._time is not None:
            return
        if self._pidfd is None and not self._is_alive():
            self._exited()
            return
        with contextlib.suppress(OSError, ValueError):
            if (membership := processes.read(f"/proc/{self._process.pid}/cgroup")) != self._membership:
                self._membership, place = membership, cgroups.locate(membership, "memory", _mounts())
                self._events = f"{place.lineage[0]}/memory.{'events' if place.v2 else 'oom_control'}" if place else ""
                self._kills.clear()
        self._kills.append(self._count_kills(count))

    def _count_kills(self, count: Callable[[str], int | None]) -> tuple[int | None, int | None]:
        """For want of memory: in its cgroup, which may be removed as soon as it is empty, and on the host."""
        return count(self._events), count("/proc/vmstat")

    def _exited(self) -> None:
        if self._pidfd is not None:
            self._loop.unwatch(self._pidfd)
        self._time, now = time.time_ns(), self._count_kills(count_oom_kills)
        pairs = zip(self._kills[0], now, strict=True) if self._kills else ()
        kills = next((after - before for before, after in pairs if before is not None and after is not None), 0)
        self._loop.soon(lambda: self._conclude(kills, _TRIES))

    def _conclude(self, kills: int, tries: int) -> None:
        self._catch_up()
        if self.status is None and self._pidfd is not None:
            self.status = exits.wait_status(self._pidfd, self._process.pid)
        if self.status is None and tries:
            self._loop.call_later(_PAUSE, lambda: self._conclude(kills, tries - 1))
            return
        self._close()
        ended = ended_by(self.status, self.exiting is not None, kills, self._time)
        if self.exiting and self.status != 0:
            ended.error, ended.raised_at = self.exiting.error, self.exiting.raised_at
        self._on_end(ended)

    def _close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
        self._pidfd = None


def ended_by(status: int | None, is_exiting: bool, oom_kills: int, when: int | None) -> Ended:
    if status is None:
        return Ended("exit" if is_exiting else "out_of_memory" if oom_kills else "unknown", None, when, oom_kills)
    if not os.WIFSIGNALED(status):
        return Ended("exit", os.WEXITSTATUS(status), when, oom_kills)
    number = os.WTERMSIG(status)
    return Ended("out_of_memory" if oom_kills and number == signal.SIGKILL else "signal", number, when, oom_kills)


def count_oom_kills(path: str) -> int | None:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return int(processes.read(path).partition(b"\noom_kill ")[2].split(maxsplit=1)[0])
    return None
