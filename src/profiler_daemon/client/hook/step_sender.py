"""Sending a job's steps and GC pauses to the daemon, so that each step arrives or is counted as lost."""

import threading
import time
from collections import deque

from profiler_daemon import jobs
from profiler_daemon.client.connection import Connection
from profiler_daemon.client.hook.meter import Meter
from profiler_daemon.records import Record

_MOST_WAITING = 100  # Messages, of up to 200 rows.
_NO_ROWS: Record = {"type": "spans", "rows": 0, "start": b"", "end": b"", "value": b""}


class StepSender:
    """Any thread may call it."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._waiting: deque[Record] = deque()
        self._lost = dict.fromkeys((jobs.STEP.name, jobs.PYTHON_GC.name), 0)  # Since the last message that was sent.
        self._lock = threading.RLock()

    def discard(self) -> None:
        """Steps from a time with no daemon are neither kept nor counted."""
        with self._lock:
            self._meter.take(0)
            self._waiting.clear()
            self._lost = dict.fromkeys(self._lost, 0)

    def send(self, connection: Connection) -> bool:
        """Without waiting. Returns whether nothing is left."""
        with self._lock:
            self._waiting.extend(self._meter.take(connection.clock_offset))
            while self._waiting and self._send_one(connection, self._waiting[0]):
                self._waiting.popleft()
            self._drop_all_but(_MOST_WAITING)
            return not self._waiting

    def send_last(self, connection: Connection, timeout: float) -> None:
        """At exit. What the daemon has not taken by the timeout is counted, in room that is made for the count."""
        deadline = time.monotonic() + timeout
        while not self.send(connection) and connection.is_open and time.monotonic() < deadline:
            time.sleep(0.005)
        with self._lock:
            self._drop_all_but(0)
            for name in [name for name, count in self._lost.items() if count]:
                connection.enlarge_send_buffer()
                self._send_one(connection, _NO_ROWS | {"name": name})

    def _send_one(self, connection: Connection, message: Record) -> bool:
        name = message["name"]
        if is_sent := connection.send(message | {"dropped": self._lost[name] + message.get("dropped", 0)}):
            self._lost[name] = 0
        return is_sent

    def _drop_all_but(self, count: int) -> None:
        while len(self._waiting) > count:
            message = self._waiting.popleft()
            self._lost[message["name"]] += message["rows"] + message.get("dropped", 0)
