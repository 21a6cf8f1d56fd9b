"""Finding when a job that may never step has done its imports and loading, and begins to work."""

import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from profiler_daemon.client.hook.first_forward import at_each_compilation, before_forwards, when_building
from profiler_daemon.client.hook.planned_captures import LONGEST_START
from profiler_daemon.client.hook.watcher_link import may_train
from profiler_daemon.jobs import OWN_THREADS

_MOST_SET_UP_CALLS = 1000  # Of modules. A job that makes more inside an import or an `__init__` does its work there.
_PERIOD = 0.1  # Seconds.
_BUSY_PERIODS = 5
_BUSY_SHARE = 0.1  # Of a CPU. A launcher that waits for its ranks uses less.


class WorkStart:
    """Calls `begin(True)` when a model first runs, or has first been compiled.

    A job may have no nn.Module. So while it has built none, `begin(False)` is called from another thread once it has
    computed for half a second outside imports.
    """

    def __init__(self, begin: Callable[[bool], None]) -> None:
        self._begin = begin
        self._first, self._has_begun = threading.Lock(), threading.Event()  # The lock is never released.
        self._has_model = False
        self._set_up_calls = 0
        before_forwards(self._before_forward)
        at_each_compilation("end", self._model_runs)
        when_building(self._built)
        if may_train():
            threading.Thread(target=self._await_computing, name=f"{OWN_THREADS}-start", daemon=True).start()

    def _built(self, _: object) -> None:
        self._has_model = True

    def _before_forward(self) -> bool:
        self._has_model = True
        self._set_up_calls += 1
        if self._set_up_calls < _MOST_SET_UP_CALLS and _is_in(sys._getframe(), "_find_and_load", "__init__"):
            return False
        self._model_runs()
        return True

    def _model_runs(self) -> None:
        self._has_model = True
        try:
            if self._first.acquire(blocking=False):
                self._begin(True)
            else:
                self._has_begun.wait(LONGEST_START)
        finally:
            self._has_begun.set()

    def _await_computing(self) -> None:
        busy = 0
        while busy < _BUSY_PERIODS:
            before = time.process_time()
            time.sleep(_PERIOD)
            if self._has_model:
                return
            is_busy = time.process_time() - before > _BUSY_SHARE * _PERIOD
            busy = busy + 1 if is_busy and not _is_any_importing() else 0
        self._begin(False)


def _is_any_importing() -> bool:
    return any(_is_in(frame, "_find_and_load") for frame in sys._current_frames().values())


def _is_in(frame: FrameType | None, *functions: str) -> bool:
    while frame and frame.f_code.co_name not in functions:
        frame = frame.f_back
    return frame is not None
