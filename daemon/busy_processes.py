"""The host's busiest processes. Looking reads many files in /proc, so it is done off the loop."""

import contextlib
from collections.abc import Callable

from profiler_daemon import clock
from profiler_daemon.collectors.busy import BusyFinder
from profiler_daemon.collectors.processes import Process
from profiler_daemon.daemon.background import Background
from profiler_daemon.daemon.loop import Callback, Loop
from profiler_daemon.units import MILLISECOND, SECOND

_FRESH = 5 * SECOND  # Nobody waits for a scan if the last one is younger than this.
_PATIENCE = 300 * MILLISECOND


class BusyProcesses:
    def __init__(self, loop: Loop, found: Callable[[list[Process]], None]) -> None:
        self.latest: list[Process] = []
        self._loop, self._found = loop, found
        self._finder, self._background = BusyFinder(), Background(loop, "busy")
        self._scanned = self._fresh_until = 0
        self._is_scanning = False
        self._waiting: list[Callback] = []

    def refresh(self, count: int, then: Callback | None = None) -> None:
        """Look for the `count` busiest, at most once a second. `then` is called once `latest` is recent."""
        if count and not self._is_scanning and clock.now() - self._scanned >= SECOND:
            self._scanned, self._is_scanning = clock.now(), True
            self._background.run(lambda: self._scan(count), self._take)
        elif not count:
            self._found([])
        if then and self._is_scanning and clock.now() >= self._fresh_until:
            self._waiting.append(then)
            self._loop.call_later(_PATIENCE, self._stop_waiting)
        elif then:
            then()

    def _scan(self, count: int) -> list[Process]:
        with contextlib.suppress(OSError):  # No descriptor is left, which the collectors report.
            self._finder.step()
        return self._finder.busiest(count)

    def _take(self, result: Callable[[], list[Process]]) -> None:
        self._is_scanning, self._fresh_until = False, clock.now() + _FRESH
        self._stop_waiting()
        self.latest = result()
        self._found(self.latest)

    def _stop_waiting(self) -> None:
        while self._waiting:
            self._loop.soon(self._waiting.pop(0))
