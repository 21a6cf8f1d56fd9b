"""The captures of `run --step` and `run --duration`, whose jobs may have no optimizer and may work on any thread."""

import contextlib
import os
import threading
from typing import TYPE_CHECKING, Any

from profiler_daemon import clock
from profiler_daemon.client.hook import devices
from profiler_daemon.client.hook.capture import Capture, Edge
from profiler_daemon.client.hook.dynamo import is_any_compiling
from profiler_daemon.client.hook.memory_room import MemoryRoom
from profiler_daemon.client.hook.other_profilers import OtherProfilers
from profiler_daemon.formats.chrome.run_labels import BY_DURATION, BY_NAME
from profiler_daemon.units import MILLISECOND, MINUTE, SECOND, format_duration

if TYPE_CHECKING:
    from profiler_daemon.client.hook.session import Session

_OF_ONE_THREAD = {"with_stack", "profile_memory"}  # Options that a profiler of all threads does not serve.
_LOOK_PERIOD = 50 * MILLISECOND
_LONGEST_FIRST_COMPILATION = 5 * MINUTE
# Seconds that other threads wait while a profiler starts, which takes one or two. A pool would do its work meanwhile.
LONGEST_START = 10.0
_MANY_THREADS = "Its steps ran on several threads. The trace has them all, and a report those of the busiest. "
_owned = threading.local()


class _AnyThreadCapture(Capture):
    _room: MemoryRoom | None = None

    def tend(self) -> float:
        if self.state == "running" and not self._ending.is_set():
            with contextlib.suppress(OSError, ValueError):
                self._room = self._room or MemoryRoom()
                if self._room.is_short():
                    self._note += "It ended early, since a longer trace might not fit in memory. "
                    self._is_mid_step = True
                    self._ending.set()
                    if not self.order.get("step_name"):  # Otherwise the end of the call stops it.
                        self._help(self._stop_now)
        return super().tend()

    def _stop_now(self) -> None:
        while not self._await_stop():
            self._give_up("Its thread holds the ops, and does not answer.")

    def _new_session(self, others: OtherProfilers) -> "Session":
        """Of all threads if that loses nothing, since any thread can stop it, also while the job's is idle or gone."""
        from profiler_daemon.client.hook.session import Session, all_threads_config

        is_plain = devices.activities_for(self.order["activities"]) == {"cpu"}
        is_plain = is_plain and not _OF_ONE_THREAD.intersection(self.order["options"])
        config = all_threads_config() if is_plain or self._needs_all_threads() else None
        self._is_shared = config is not None
        if not self._is_shared and threading.current_thread() is not threading.main_thread():
            _owned.ending = _EndWithThread(self)
        return Session(self.order, others, config)

    def _needs_all_threads(self) -> bool:
        return False


class _EndWithThread:
    """Python frees a thread's locals on that thread as it ends, which is the last chance to stop its profiler."""

    def __init__(self, capture: Capture) -> None:
        self._capture, self._owner = capture, (os.getpid(), threading.get_ident())

    def __del__(self) -> None:
        if self._owner == (os.getpid(), threading.get_ident()):
            self._capture.end_at_exit("The thread that it followed ended.")


class CallCapture(_AnyThreadCapture):
    """Its steps are calls or ranges, and the time between two of them is in neither."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stepper: threading.Thread | None = None
        self._is_open = False
        self._is_prepared = threading.Event()

    def await_start(self) -> None:
        if self.state == "warming" and self._thread != threading.get_ident():
            self._is_prepared.wait(LONGEST_START)
            self._is_prepared.set()

    def _begin(self, count: int) -> None:
        try:
            super()._begin(count)
        finally:
            if self.state != "waiting":
                self._is_prepared.set()

    def takes_this_thread(self) -> bool:
        """A report shows one thread's steps. So it keeps to one, unless that ends or is idle for a second."""
        if self.state not in ("warming", "running"):
            return True
        if not self._is_shared:
            return self._thread == threading.get_ident()
        if not (stepper := self._stepper) or stepper.ident == threading.get_ident():
            return True
        return not stepper.is_alive() or clock.now() - self._meter.last_time > SECOND

    def _advance(self, edge: Edge | None) -> None:
        if edge == "end" and self._is_open and self.session:
            self._is_open = False
            self.session.end_step(self._meter.count - 1)
        if edge == "start" or self.state == "running" or self._ending.is_set():
            super()._advance(edge)

    def _started_now(self, count: int) -> None:
        assert self.session is not None
        self.session.label(BY_NAME + self.order["step_name"])
        self._mark(count, "start")

    def _mark(self, count: int, edge: Edge | None) -> None:
        if edge == "start":
            if self._stepper not in (None, threading.current_thread()) and _MANY_THREADS not in self._note:
                self._note += _MANY_THREADS
            self._stepper, self._is_open = threading.current_thread(), True
            super()._mark(count, edge)


class TimedCapture(_AnyThreadCapture):
    """It begins inside a step, if the job has steps at all. Those that come are marked, and the last is waited for."""

    def _needs_all_threads(self) -> bool:
        """With no step to come, only the main thread can be asked to stop a profiler of its own."""
        return threading.current_thread() is not threading.main_thread()

    def _begin(self, count: int) -> None:
        from profiler_daemon.client.hook.session import all_threads_config

        if self._needs_all_threads() and all_threads_config() is None:
            self._go_stepless("The job works outside its main thread. For ops, use --step NAME.")
        else:
            super()._begin(count)

    def _started_now(self, count: int) -> None:
        assert self.session is not None
        self.session.label(BY_DURATION)
        self._began = self._started
        self._help(self._stop_when_due)

    def _stop_when_due(self) -> None:
        while (left := self._started + self.order["duration"] - clock.now()) > 0:
            if self._over.wait(min(left, _LOOK_PERIOD) / SECOND):
                return
            now = clock.now()
            is_early = now - self._started < SECOND and now - self._began < _LONGEST_FIRST_COMPILATION
            if is_early and self._meter.count == self._first_step and is_any_compiling():
                self._started = now  # A model is compiled in pieces, and the time counts from the last.
        if self._meter.count > self._first_step:
            self._has_helper = False
            return
        self._is_mid_step = True
        self._ending.set()
        self._stop_now()

    def exit_note(self) -> str:
        if self._meter.count or self.state != "running":
            return super().exit_note()
        captured = max(round((clock.now() - self._began) / MILLISECOND), 1) * MILLISECOND
        return f"The job ended after {format_duration(captured)} of the capture."
