"""A thread that keeps one subscription going and spools its records. The job's own thread never waits long."""

import contextlib
import functools
import threading
import time

from profiler_daemon import clock, records
from profiler_daemon.backoff import Backoff
from profiler_daemon.client import private
from profiler_daemon.client.connection import ANSWER_TIME, Connection, LostDaemonError, NoDaemonError, RefusedError
from profiler_daemon.client.spool import Spool
from profiler_daemon.errors import ProfilerError, describe
from profiler_daemon.events import DEFAULT_EVENTS
from profiler_daemon.jobs import OWN_THREADS
from profiler_daemon.records import Record
from profiler_daemon.units import MILLISECOND, SECOND

PATIENCE = 1.7  # Seconds that the job waits for a daemon that sends nothing.
_HOLD = 3.2  # Seconds more for a daemon that says that it is starting eBPF, which it may have to compile.
_SILENCE = 5.0  # Seconds after which the thread takes a silent daemon for dead, and looks for another.
_REST = 0.25  # Seconds between reads inside a job, where each takes the GIL from it.
_SECOND_CHANCE = 0.1  # Seconds for a service that did not answer last time, so that each cycle does not wait for it.

_stuck: set[str | bytes] = set()


class Subscriber:
    def __init__(self, request: Record, service: str | bytes) -> None:
        self.spool = Spool()
        self.unavailable: dict[str, str] = {}
        self.error: Exception | None = None  # Why it is not subscribed.
        self.is_private = False
        self.fell_back = ""  # Why a service that is there was not used.
        self.clock_offset = self.clock_uncertainty = 0
        self.gaps: list[Record] = []
        self.lost = 0
        self.settled = threading.Event()  # Subscribed, or failed to.
        self.finished = threading.Event()
        self._request, self._service = request, service
        self._connection: Connection | None = None
        self._stopping = threading.Event()
        self._heard = time.monotonic()
        self.was_subscribed = self._is_held = False
        self._whole_until = clock.now()
        self._outage = "the daemon had not started"
        self.thread = threading.Thread(target=self._run, name=OWN_THREADS, daemon=True)
        self.thread.start()

    def wait_until_settled(self) -> bool:
        return self.settled.wait(PATIENCE) or (self._is_held and self.settled.wait(_HOLD))

    def stop(self) -> None:
        """Wait for the last records for as long as they keep coming."""
        asked = time.monotonic()
        self._stopping.set()
        connection = self._connection
        if connection:
            connection.send({"type": "stop"})
        stuck = ""  # Not in `_outage`, which the thread sets when it is interrupted.
        while connection and not self.finished.wait(0.05):
            if time.monotonic() - max(asked, self._heard) > PATIENCE:
                stuck = f"{connection.name} did not answer in {PATIENCE} s. It may be stuck: restart it."
                connection.interrupt()
                break
        if reason := stuck or self._outage:
            self.gaps.append(records.gap("daemon", self._whole_until, clock.now(), reason))

    def _run(self) -> None:
        delay, backoff = 0.0, Backoff(50 * MILLISECOND, 10 * SECOND)
        while not self._stopping.wait(delay):
            try:
                with contextlib.closing(self._subscribe()) as connection:
                    if self._listen(connection) != "shutdown":
                        break
                self._outage = "the daemon was stopped"
            except Exception as error:
                self.error = error
                self._outage = describe(error)
                if not self.was_subscribed or isinstance(error, RefusedError):
                    break
            finally:
                self._connection = None
            delay = backoff.next_delay() / SECOND
        self.settled.set()
        self.finished.set()

    def _subscribe(self) -> Connection:
        try:
            connection = Connection(self._service, _SECOND_CHANCE if self._service in _stuck else ANSWER_TIME)
            _stuck.discard(self._service)
            connection = self._open(connection, self._request)
            self.is_private = False
            return connection
        except NoDaemonError:
            pass
        except (LostDaemonError, RefusedError) as error:
            if isinstance(error, RefusedError) and error.code not in ("limit", "failed") and "pid" in self._request:
                raise
            if isinstance(error, LostDaemonError):
                _stuck.add(self._service)
            self.fell_back = str(error)
        self.is_private = True
        # A private daemon counts nothing host-wide unless it is asked to.
        defaults = {} if self._request["follow"] else {"events": list(DEFAULT_EVENTS)}
        return self._open(private.connect(), defaults | self._request)

    def _open(self, connection: Connection, request: Record) -> Connection:
        """Nothing is spooled of a subscription that is refused."""
        with contextlib.ExitStack() as undo:
            undo.callback(connection.close)
            connection.send_about(request)
            opening = [connection.hello]
            while opening[-1]["type"] != "subscribed":
                opening.append(connection.receive(_SILENCE))
                self._is_held |= opening[-1]["type"] == "note" and opening[-1].get("source") == "ebpf"
            if self._stopping.is_set():
                raise ProfilerError("the daemon was not ready before the recording ended")
            undo.pop_all()
        for record in opening:
            self._take(record, connection)
        return connection

    def _listen(self, connection: Connection) -> str:
        """Returns why the subscription ended."""
        self._connection = connection
        if self._stopping.is_set():
            connection.send({"type": "stop"})
        self.settled.set()
        silence = _SILENCE + self._request.get("interval", 0) / SECOND
        is_in_job = self._request["follow"] and "pid" not in self._request
        rest = functools.partial(self._stopping.wait, _REST) if is_in_job else None
        while (record := connection.receive(silence, rest))["type"] != "end":
            self._take(record, connection)
        self.spool.add(record)
        return str(record.get("reason"))

    def _take(self, record: Record, connection: Connection) -> None:
        self._heard = time.monotonic()
        self.spool.add(record)
        if record["type"] == "clock" and not self._outage:
            self._whole_until = record["monotonic"]
        elif record["type"] == "gap" and record.get("source") != records.SHED:
            self.lost += record.get("count", 1)
        elif record["type"] == "unavailable":
            self.unavailable[record["name"]] = record["reason"]
        elif record["type"] == "subscribed":
            if self.was_subscribed:
                self.gaps.append(records.gap("daemon", self._whole_until, record["time"], self._outage))
            self.was_subscribed, self._outage, self.error = True, "", None
            self._whole_until = record["time"]
            self.clock_offset, self.clock_uncertainty = connection.clock_offset, connection.clock_uncertainty
