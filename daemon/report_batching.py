"""Reads the routine reports of many attached jobs and their watchers together, once a second.

Waking for a report costs several times as much as handling it, and eight ranks send 24 a second.
"""

from typing import Protocol

from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.units import KIB, SECOND

FEW = 4  # Up to this many connections are read as soon as they send. A rank has two.
_MOST_BYTES = 32 * KIB  # Between two readings. One that sends more might fill its socket.


class Reporter(Protocol):
    @property
    def is_awaited(self) -> bool:
        """Whether someone waits for its next report."""


class ReportBatching:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._reporters: dict[Connection, Reporter] = {}
        self._bytes_read: dict[Connection, int] = {}

    def add(self, connection: Connection, reporter: Reporter) -> None:
        self._reporters[connection] = reporter
        connection.on_close.append(lambda: self._remove(connection))

    def catch_up(self) -> None:
        """Call before anything that depends on the latest reports."""
        for connection in list(self._bytes_read):
            connection.catch_up()

    def tick(self) -> None:
        """Call every two seconds."""
        self._read()
        if self._bytes_read:
            self._loop.call_later(SECOND, self._read)

    def _read(self) -> None:
        self.catch_up()
        before, are_many = self._bytes_read, len(self._reporters) > FEW
        self._bytes_read = {each: each.bytes_read for each in self._reporters} if are_many else {}
        for connection, count in before.items():
            is_routine = connection.bytes_read - count <= _MOST_BYTES and not self._reporters[connection].is_awaited
            connection.set_polled(are_many and is_routine)

    def _remove(self, connection: Connection) -> None:
        del self._reporters[connection]
        self._bytes_read.pop(connection, None)
