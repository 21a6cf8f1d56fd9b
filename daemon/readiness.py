"""When a client is told `subscribed`, which is when its job goes on."""

from collections.abc import Callable, Iterable

from profiler_daemon import clock
from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.units import MILLISECOND

_FIRST_READING_WAIT = 900 * MILLISECOND
_LATE = "the collector was still starting, so its tracks begin late. A running service has no such delay."


class Readiness:
    def __init__(self, connection: Connection, loop: Loop, say: Callable[[dict[str, str]], None]) -> None:
        self._connection, self._loop, self._say = connection, loop, say
        self._starting: set[str] = set()
        self._holds: set[str] = set()
        self._is_open = self._is_overdue = self._is_announced = False

    def wait_for(self, collectors: Iterable[str]) -> None:
        """Announce once no source holds it back, and each collector has been read or 900 ms have passed."""
        self._starting, self._is_open = set(collectors), True
        if self._starting:
            self._connection.on_close.append(self._loop.call_later(_FIRST_READING_WAIT, self._give_up).cancel)
        self._check()

    def has_read(self, collector: str) -> None:
        if collector in self._starting:
            self._starting.remove(collector)
            self._check()

    def hold(self, source: str) -> None:
        """Call by the source's first poll. The job waits until `release`, so the source must set itself a timeout."""
        self._holds.add(source)

    def release(self, source: str) -> None:
        self._holds.discard(source)
        self._check()

    def announce(self) -> None:
        """Send `subscribed` now, even if a collector or a source is not ready."""
        if not self._is_announced:
            self._is_announced = True
            self._say({f"{name}.start": _LATE for name in self._starting})
            self._connection.send({"type": "subscribed", "time": clock.now()})

    def _give_up(self) -> None:
        self._is_overdue = True
        self._check()

    def _check(self) -> None:
        if self._is_open and not self._holds and (self._is_overdue or not self._starting):
            self.announce()
