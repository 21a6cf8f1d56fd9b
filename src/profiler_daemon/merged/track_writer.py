"""Where and when the events that a merge adds may stand in a trace.

Holistic Trace Analysis reads the same results only if our slices have their own category, sit on new
integer ids, and start no earlier than the trace's own; and if our times are integers where the trace's are.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from profiler_daemon.analysis.profile import Owner, Role
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.chrome.events import NEW_IDS, OUR_CATEGORY, Extent, as_id

Event = dict[str, Any]

HOST_PID = NEW_IDS
_EVENT_BYTES = 125


class TrackWriter:
    def __init__(self, extent: Extent, trace_size: int, data_size: int) -> None:
        self.details: dict[str, int] = {}  # How the tracks were thinned, if they were.
        self.tracks: dict[str, dict[str, Any]] = {}  # The series behind each name that was drawn.
        self._extent, self._taken = extent, {as_id(pid) for pid in extent.pids}
        self.start, self.end = extent.first_drawn, extent.end
        # Viewers give up on large files, so tracks and data add under a tenth to any trace that is not tiny.
        self.budget = max(3000, int((0.09 * trace_size - data_size) / _EVENT_BYTES))
        self._spare_tid = 2 * NEW_IDS

    def pid_of(self, owner: Owner) -> int:
        if owner.role is Role.HOST or owner.pid is None:
            return HOST_PID
        # In a container, a child's pid can be the number under which the trace shows a GPU.
        is_taken = owner.role in (Role.CHILD, Role.DATALOADER_WORKER) and owner.pid in self._taken
        return NEW_IDS + owner.pid if is_taken else owner.pid

    def ts(self, times: Floats) -> list[float]:
        stamps = times.round(3).clip(self.start, self.end)
        found: list[float] = (np.rint(stamps).astype(np.int64) if self._extent.is_whole else stamps).tolist()
        return found

    def margin(self, ts: float) -> float:
        """Perfetto drops a slice that overlaps the next, as one rounded up by a nanosecond would."""
        return 0 if self._extent.is_whole else max(0.002, 2 * math.ulp(ts))

    def slices(self, pid: int, tid: int, starts: Floats, ends: Floats) -> Iterator[tuple[int, Event]]:
        """Those that the trace has room for, each with its index."""
        for index, (ts, end) in enumerate(zip(self.ts(starts), self.ts(ends), strict=True)):
            if (dur := round(end - ts - self.margin(end), 3)) > 0:
                yield index, {"ph": "X", "cat": OUR_CATEGORY, "pid": pid, "tid": tid, "ts": ts, "dur": dur}

    def new_thread(self, pid: int, name: str) -> Event:
        self._spare_tid += 1
        return self.metadata("thread_name", pid, self._spare_tid, name=name)

    def metadata(self, kind: str, pid: int, tid: int, /, **args: object) -> Event:
        ts = int(self.start) if self._extent.is_whole else float(self.start)
        return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "ts": ts, "args": args}

    def drew(self, name: str, series: str, labels: dict[str, str]) -> None:
        self.tracks.setdefault(name, {"series": series, **({"labels": labels} if labels else {})})

    def count_not_shown(self, spans: int) -> None:
        if spans:
            self.details["short_spans_not_shown"] = self.details.get("short_spans_not_shown", 0) + spans
