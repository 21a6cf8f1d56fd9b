"""What a trace's events and keys are called, by Kineto and by the merge, and what a trace covers."""

import math
from dataclasses import dataclass, field

import numpy as np

from profiler_daemon.formats.chrome.columns import Columns

STEP_PREFIX = "ProfilerStep#"
# The capitalised categories are those from before 2022.
OP_CATEGORIES = frozenset(("cpu_op", "user_annotation", "Operator"))
CALL_CATEGORIES = ("cuda_runtime", "cuda_driver", "xpu_runtime", "privateuse1_runtime", "privateuse1_driver", "Runtime")
# Not `cuda_profiler_range`: those hold CUPTI's counters, at times that were not measured.
KERNEL_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset")
FRAME_CATEGORY = "python_function"

SUMMARY_KEY = "profilerDaemon"
OUR_CATEGORY = "profiler_daemon"
NEW_IDS = 10_000_000  # Above any pid. The ids of the tracks that a merge adds begin here.
# Keys that the merge adds to ops.
STATE_KEYS = ("on_cpu_us", "runnable_us", "blocked_us")
ENERGY_KEY = "energy_joules"
ALL_THREADS = " (all threads)"


def as_id(value: object) -> int | None:
    """Older traces write ids as strings."""
    if isinstance(value, str):
        return int(value) if value.isascii() and value.isdigit() and len(value) < 19 else None
    return int(value) if isinstance(value, int | float) else None


def is_time(key: str) -> bool:
    """Whether a key on ops holds microseconds."""
    return key.endswith("_us")


@dataclass
class Extent:
    """What a trace covers. Kineto gives an event whose time it lost the time 0, and those do not count."""

    start: float = math.inf
    end: float = -math.inf
    first_slice: float = math.inf
    first_op: float = math.inf
    last_op: float = -math.inf  # Where the last one ends.
    is_whole: bool = True  # Whether every `ts` is a whole number, as before 2024.
    pids: set[object] = field(default_factory=set)
    op_threads: set[tuple[object, object]] = field(default_factory=set)

    @property
    def first_drawn(self) -> float:
        """No track may begin before this."""
        return self.first_slice if math.isfinite(self.first_slice) else self.start

    def add(self, columns: Columns) -> None:
        ts, dur = columns.ts, columns.dur
        self.pids.update(kind.pid for kind in columns.kinds)
        counts = (ts > 0) & columns.by_event(kind.ph != "M" for kind in columns.kinds)
        if counts.any():
            self.is_whole = self.is_whole and not (ts[counts] % 1).any()
            self.start = min(self.start, ts[counts].min())
            self.end = max(self.end, (ts + np.fmax(dur, 0))[counts].max())
        # Holistic Trace Analysis counts time from the first slice that is not the profiler's own span.
        is_slice = counts & (dur >= 0) & columns.by_event(kind.cat != "Trace" for kind in columns.kinds)
        self.first_slice = ts[is_slice].min(initial=self.first_slice)
