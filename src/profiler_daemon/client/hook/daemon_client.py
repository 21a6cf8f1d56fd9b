"""The hook's thread: it keeps a connection to the daemon, sends it the steps, and takes its orders."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable

from profiler_daemon.client.connection import Connection, NoDaemonError, QuietDaemonError, RefusedError, service_path
from profiler_daemon.client.hook.capture import Capture
from profiler_daemon.client.hook.daemon_outlet import DaemonOutlet
from profiler_daemon.client.hook.meter import Meter
from profiler_daemon.client.hook.outlet import Outlet
from profiler_daemon.client.hook.step_sender import StepSender
from profiler_daemon.client.hook.watcher_link import WatcherLink
from profiler_daemon.client.identity import own_identity
from profiler_daemon.errors import describe, warn_quietly
from profiler_daemon.jobs import OWN_THREADS
from profiler_daemon.records import Record

_PERIOD = 0.5  # Seconds between batches of steps, and between tries to connect.
_SELDOM = 2.0
_EXIT_TIMEOUT = 1.0


class DaemonClient:
    def __init__(
        self,
        meter: Meter,
        captures: list[Capture],
        take: Callable[[Record, Outlet], None],
        tick: Callable[[], None],
        watch: WatcherLink,
    ) -> None:
        """`tick` is called twice a second. Raises RuntimeError if no thread is to be had."""
        self._connection: Connection | None = None  # Set once the daemon has been told who this is.
        self._steps = StepSender(meter)
        self._captures, self._take, self._tick = captures, take, tick
        self._watch = watch
        self._identity: Record = {}
        self._looked = 0.0
        self._has_warned = self._is_alone = False
        self._has_tried = threading.Event()
        threading.Thread(target=self._run, name=OWN_THREADS, daemon=True).start()

    def _run(self) -> None:
        while True:
            pause = _PERIOD
            try:
                with contextlib.closing(Connection(service_path())) as connection:
                    self._serve(connection)
            except NoDaemonError:
                self._is_alone = True
            except RefusedError as error:
                self._is_alone, pause = True, 10
                if not self._has_warned:
                    self._has_warned = True
                    warn_quietly(f"this job cannot attach, and will try again: {describe(error)}")
            except BaseException:  # The daemon has gone or is stuck, or the job has closed our socket.
                pass
            self._connection = None
            self._has_tried.set()
            for capture in list(self._captures):
                if isinstance(capture.outlet, DaemonOutlet):
                    with contextlib.suppress(BaseException):
                        capture.cancel()
            for _ in range(round(pause / _PERIOD)):
                self._tend()
                time.sleep(_PERIOD)

    def _serve(self, connection: Connection) -> None:
        self._identity, self._is_alone = own_identity(), False
        connection.send({"type": "attach", **self._identity})
        self._connection = connection
        self._has_tried.set()
        while True:
            try:
                order = connection.receive(self._tend())
            except QuietDaemonError:
                continue
            if order["type"] == "capture" and isinstance(order.get("id"), int):
                self._take(order, DaemonOutlet(connection, order, self.flush))
            for capture in list(self._captures) if order["type"] == "cancel" else ():
                if isinstance(capture.outlet, DaemonOutlet) and capture.order["id"] == order.get("id"):
                    capture.cancel()

    def _tend(self) -> float:
        """Returns in how many seconds to call it again. It never raises, and one chore's failure stops no other."""
        left = _PERIOD
        for chore in (self._tick, self._tell_identity, self.flush, self._clear_captures, self._tend_watch):
            with contextlib.suppress(BaseException):
                chore()
        for capture in self._captures[:1]:
            with contextlib.suppress(BaseException):
                left = min(left, capture.tend())
        return left

    def _tell_identity(self) -> None:
        if self._connection and time.monotonic() - self._looked > _SELDOM:
            self._looked = time.monotonic()
            identity = own_identity()
            if identity != self._identity and self._connection.send({"type": "attach", **identity}):
                self._identity = identity

    def _tend_watch(self) -> None:
        self._watch.tend(self._identity)

    def _clear_captures(self) -> None:
        while self._captures and self._captures[0].has_reported:
            self._captures.pop(0).outlet.close()
        for capture in self._captures[1:]:
            capture.outlet.beat("waiting")

    def flush(self) -> None:
        """From any thread. While a daemon does not answer, the steps wait in the meter."""
        if self._is_alone:
            self._steps.discard()
        elif connection := self._connection:
            self._steps.send(connection)

    def finish(self) -> None:
        """At the job's exit."""
        if self._has_tried.wait(_EXIT_TIMEOUT) and (connection := self._connection):
            self._steps.send_last(connection, _EXIT_TIMEOUT)
            connection.send({"type": "exiting", **_uncaught()})


def _uncaught() -> Record:
    """The class and the places of the exception that ends the job, if one does. Its text could hold values."""
    if (error := getattr(sys, "last_value", None)) is None:
        return {}
    frames = list(traceback.walk_tb(error.__traceback__))[::-1][:64]
    places = [
        (frame.f_code.co_name[:200], frame.f_code.co_filename[-200:], max(line or 0, 0)) for frame, line in frames
    ]
    return {"error": type(error).__name__[:200], "raised_at": places}
