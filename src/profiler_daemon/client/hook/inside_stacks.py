"""Python stacks of every thread, sampled by one of them, as nested spans.

That misses code that holds the GIL, so it serves only a job that makes no steps and whose memory cannot be read.
"""

import os
import sys
import threading
from array import array
from collections.abc import Callable
from types import FrameType

from profiler_daemon import clock
from profiler_daemon.jobs import OWN_THREADS, PYTHON_STACK
from profiler_daemon.records import Record, time_column
from profiler_daemon.units import MILLISECOND, SECOND

_INTERVAL = 20 * MILLISECOND
_DEEPEST = 64
_MOST_SPANS = 20_000
_INSET = 10  # Nanoseconds for each level, so that rounding never leaves a span outside its parent.


class _Track:
    def __init__(self) -> None:
        self.open: list[int] = []  # Indices of the spans in the stack now, outermost first.
        self.names: dict[str, int] = {}
        self.starts, self.ends, self.values = array("q"), array("q"), array("d")

    def add(self, stack: list[str], since: int, now: int) -> None:
        for depth, name in enumerate(stack):
            value = self.names.setdefault(name, len(self.names))
            if depth >= len(self.open) or self.values[self.open[depth]] != value:
                self.open[depth:] = [len(self.starts)]
                self.starts.append(since + depth * _INSET)
                self.ends.append(0)
                self.values.append(value)
            self.ends[self.open[depth]] = now - depth * _INSET
        del self.open[len(stack) :]


class InsideStacks:
    def __init__(self) -> None:
        self._tracks: dict[str, _Track] = {}
        self._since = clock.now()

    def sample(self) -> None:
        """Each stack is drawn over the time since the previous sample."""
        frames, now = sys._current_frames(), clock.now()
        for thread in threading.enumerate():
            if thread.ident in frames and not thread.name.startswith(OWN_THREADS):
                track = self._tracks.setdefault(f"{thread.native_id} {thread.name}", _Track())
                if len(track.starts) < _MOST_SPANS:
                    track.add(_describe(frames[thread.ident]), self._since, now)
        self._since = now

    def records(self, offset: int) -> list[Record]:
        return [PYTHON_STACK.record()] + [
            {
                "type": "spans",
                "series": PYTHON_STACK.id,
                "pid": os.getpid(),
                "track": name,
                "names": list(track.names),
                "rows": len(track.starts),
                "start": time_column(track.starts, offset),
                "end": time_column(track.ends, offset),
                "value": track.values.tobytes(),
            }
            for name, track in self._tracks.items()
        ]


def sample_stacks(duration: int, is_over_after: Callable[[float], object]) -> InsideStacks:
    """`is_over_after` waits for that many seconds, and can end the sampling early."""
    stacks, end, is_over = InsideStacks(), clock.now() + duration, False
    while not is_over and (left := end - clock.now()) > 0:
        is_over = bool(is_over_after(min(left, max(_INTERVAL, duration // 500)) / SECOND))
        stacks.sample()
    return stacks


def _describe(frame: FrameType | None) -> list[str]:
    stack: list[str] = []
    while frame and len(stack) < _DEEPEST:
        stack.append(f"{frame.f_code.co_name} ({os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno})")
        frame = frame.f_back
    return stack[::-1]
