"""The straight line between a trace's time and a recording's.

Kineto counts in CPU ticks, and converts them to Unix time by one line through the profile's start and
end. Marks at both ends give that line directly. Without them it comes from the recording's clock
pairs: the wall clock and the monotonic clock differ by a constant until someone steps the wall clock.
"""

import bisect
import datetime
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.chrome.prescan import Prescan
from profiler_daemon.formats.recording import wire
from profiler_daemon.formats.recording.model import Recording
from profiler_daemon.units import MICROSECOND, SECOND

_LEAST_STEP = 50 * MICROSECOND
_KINETO_CALIBRATION = MICROSECOND  # An allowance for Kineto's own reading of the wall clock, which pairs cannot see.

T = TypeVar("T", float, Floats)
Window = tuple[float, float]


class _Anchor(NamedTuple):
    ts: float
    time: float
    error: float


@dataclass
class Alignment:
    method: str
    anchor: _Anchor
    slope: float = 1000.0  # Nanoseconds of the recording in a microsecond of the trace.
    step: int = 0

    def to_recording(self, ts: T) -> T:
        return (ts - self.anchor.ts) * self.slope + self.anchor.time

    def to_trace(self, time: T) -> T:
        return (time - self.anchor.time) / self.slope + self.anchor.ts

    def report(self, recording: Recording, window: Window) -> dict[str, Any]:
        resolution = max(1.0, 1000 * math.ulp(window[1]))
        start, end = (self.to_recording(ts) for ts in window)
        bound = self.anchor.error + resolution + _bend(recording, start, end)
        step = {"wall_clock_step_ns": self.step} if self.step else {}
        return {"method": self.method, "error_bound_ns": math.ceil(bound), **step}

    def warning(self) -> str:
        if not self.step:
            return ""
        effect = "Counts are still on the right ops" if self.method == "marks" else "Counts may be on the wrong ops"
        return f"The wall clock stepped by {self.step / SECOND:+.6f} s, which stretched the trace's times. {effect}."


def align(recording: Recording, prescanned: Prescan, find_window: Callable[[], Window]) -> Alignment:
    """`find_window` reads the whole trace, and is called only if the wall clock has stepped."""
    anchors = sorted(filter(None, (_from_marks(marks, prescanned, recording.origin) for marks in recording.marks)))
    if len(anchors) >= 2:
        return _through("marks", anchors[0], anchors[-1])
    eras = _eras(recording.pairs)
    if len(eras) == 1:
        return Alignment("pairs", _from_pair(eras[0], prescanned.base, recording.origin))
    # Each end of the trace was stamped by the wall clock as it stood at the time.
    window = find_window()
    unix = [prescanned.base + int(ts * 1000) for ts in window]
    first = min(eras, key=lambda era: _distance(era, unix[0]))
    last = min(reversed(eras[eras.index(first) :]), key=lambda era: _distance(era, unix[1]))
    ends = [Alignment("pairs", _from_pair(era, prescanned.base, recording.origin)) for era in (first, last)]
    if first is last:
        return ends[0]
    # Where exactly Kineto took its two readings is unknown, so the correction is not to be trusted.
    error = abs(_offset(last[0]) - _offset(first[0]))
    return _through("pairs", *(_Anchor(ts, end.to_recording(ts), error) for ts, end in zip(window, ends, strict=True)))


def _through(method: str, first: _Anchor, last: _Anchor) -> Alignment:
    if not (last.ts > first.ts and last.time > first.time and math.isfinite(last.ts - first.ts)):
        raise ProfilerError("the wall clock was set back during the trace, whose times now run backwards. Trace again.")
    stretch = round((last.ts - first.ts) * 1000 - (last.time - first.time))
    error = max(first.error, last.error)
    is_step = method == "pairs" or abs(stretch) > _LEAST_STEP + 2 * error
    slope = (last.time - first.time) / (last.ts - first.ts)
    return Alignment(method, first._replace(error=error), slope, stretch if is_step else 0)


def _from_marks(marks: wire.Marks, prescanned: Prescan, origin: int) -> _Anchor | None:
    """Each reading was taken inside its mark, so each bounds the offset from both sides."""
    ranges = prescanned.marks.get(marks.name, [])
    if not ranges or len(ranges) != len(marks.times):
        return None
    (ts, dur), time = min(zip(ranges, marks.times, strict=True), key=lambda mark: mark[0][1])
    return _Anchor(ts + dur / 2, time - origin, abs(dur) * 500 + marks.uncertainty) if math.isfinite(ts + dur) else None


def _from_pair(era: list[wire.Clock], base: int, origin: int) -> _Anchor:
    pair = min(era, key=lambda pair: pair.uncertainty)
    ts, rest = divmod(pair.realtime - base, 1000)  # A float64 cannot hold Unix nanoseconds.
    rounding = 0 if base else MICROSECOND  # Traces with no base time count whole microseconds.
    return _Anchor(ts, pair.monotonic - origin - rest, pair.uncertainty + _KINETO_CALIBRATION + rounding)


def _offset(pair: wire.Clock) -> int:
    return pair.realtime - pair.monotonic


def _eras(pairs: list[wire.Clock]) -> list[list[wire.Clock]]:
    """The runs of pairs between steps of the wall clock."""
    eras = [[pairs[0]]]
    for pair in pairs[1:]:
        last = eras[-1][-1]
        if abs(_offset(pair) - _offset(last)) > pair.uncertainty + last.uncertainty + MICROSECOND:
            eras.append([])
        eras[-1].append(pair)
    return eras


def _distance(era: list[wire.Clock], unix: int) -> int:
    return max(0, era[0].realtime - unix, unix - era[-1].realtime)


def _bend(recording: Recording, start: float, end: float) -> float:
    """How far NTP's steering took the monotonic clock from a straight line in the CPU's ticks."""
    times = [pair.monotonic - recording.origin for pair in recording.pairs]
    pairs = recording.pairs[max(0, bisect.bisect_left(times, start) - 1) : bisect.bisect_right(times, end) + 1]
    rows = [
        (pair.monotonic - recording.origin, pair.raw - pair.monotonic, pair.uncertainty)
        for pair in pairs
        if pair.raw is not None and pair.uncertainty < 2 * MICROSECOND
    ]
    if len(rows) < 3:
        return 0.0
    at, drift, uncertainty = np.array([(time, raw - rows[0][1], error) for time, raw, error in rows], float).T
    straight = np.interp(at, at[[0, -1]], drift[[0, -1]])
    return float(max(0.0, (np.abs(drift - straight) - uncertainty).max()))


def describe_span(start_unix: float, end_unix: float) -> str:
    def moment(nanoseconds: float) -> str:
        try:
            return datetime.datetime.fromtimestamp(nanoseconds / SECOND).astimezone().isoformat(timespec="milliseconds")
        except (ValueError, OverflowError, OSError):
            return f"{nanoseconds / SECOND:g} s"

    return f"{moment(start_unix)} to {moment(end_unix)}"
