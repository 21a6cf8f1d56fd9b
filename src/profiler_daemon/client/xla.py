"""PyTorch/XLA's metrics, which exist only inside the job, in rings of 1,024 samples that a thread keeps up with."""

import contextlib
import os
import sys
import threading
from array import array
from typing import Any, NamedTuple

from profiler_daemon import clock, records
from profiler_daemon.jobs import OWN_THREADS
from profiler_daemon.records import Record, Series, declare
from profiler_daemon.units import SECOND

METRICS = {
    "LazyTracing": declare("xla_lazy_tracing", "XLA LazyTracing", "", "span", "process", per_op="lazy_tracing_us"),
    "CompileTime": declare("xla_compile", "XLA CompileTime", "", "span", "process"),
    "ExecuteTime": declare("xla_execute", "XLA ExecuteTime", "", "span", "process"),
    "TransferToDeviceTime": declare("xla_transfer_to_device", "XLA TransferToDeviceTime", "", "span", "process"),
    "TransferFromDeviceTime": declare("xla_transfer_from_device", "XLA TransferFromDeviceTime", "", "span", "process"),
}
_COUNTS = (
    declare("xla_recompiles", "XLA recompiles", "", "gauge", "process"),
    declare("xla_cpu_fallbacks", "XLA fallbacks to CPU", "", "gauge", "process"),
)
_INTERVAL = 0.025  # Seconds. A small model fills LazyTracing's ring in 80 ms.
_MOST = 4_000_000  # Samples of one metric that are held.


def binding() -> Any:
    """None unless the job has imported torch_xla. We never do."""
    return getattr(sys.modules.get("torch_xla"), "_XLAC", None)


def counts() -> tuple[int, int]:
    """Compilations, and ops that fell back to the CPU, since the job began or cleared its metrics."""
    value, names = binding()._xla_counter_value, binding()._xla_counter_names()
    return value("UncachedCompile") or 0, sum(value(name) or 0 for name in names if name.startswith("aten::"))


class Loss(NamedTuple):
    start: int
    end: int
    rows: int | None


class Metric:
    def __init__(self, name: str, from_its_start: bool) -> None:
        self.name = name
        self.starts, self.ends = array("q"), array("q")
        self.losses: list[Loss] = []
        self._seen, self._newest, self._read_at = 0, 0.0, clock.now()
        if not from_its_start and (data := binding()._xla_metric_data(name)) and data[2]:
            self._seen, self._newest = data[0], data[2][-1][0]

    def read(self, unix_offset: int) -> None:
        count, _, ring = binding()._xla_metric_data(self.name) or (0, 0, ())
        since, self._read_at = self._read_at, clock.now()
        new = count - self._seen
        if new < 0 or (new < len(ring) and self._seen and ring[-new - 1][0] != self._newest):
            self.losses.append(Loss(since, self._read_at, None))  # clear_all() took what was not read yet.
            new = count
        kept = ring[len(ring) - min(new, len(ring), _MOST - len(self.ends)) :]
        # A sample has its end in Unix seconds, and its length in nanoseconds.
        ends = [round(end * SECOND) - unix_offset for end, _ in kept]
        self.starts.extend([end - round(sample[1]) for end, sample in zip(ends, kept, strict=True)])
        self.ends.extend(ends)
        if new > len(kept):
            self.losses.append(Loss(since, ends[0] if ends else self._read_at, new - len(kept)))
        self._seen, self._newest = count, ring[-1][0] if ring else 0.0

    def covered(self, edges: list[tuple[int, int]]) -> list[float]:
        """The microseconds of each interval that samples cover, nested ones counted once, or NaN after a loss.

        The intervals are in order. What ends before the last does is then forgotten.
        """
        spans = sorted(zip(self.starts, self.ends, strict=True))
        found, place, reached = [], 0, 0
        for start, end in edges:
            total, reached = 0, start
            while place < len(spans) and spans[place][0] < end:
                first, last = spans[place]
                total += max(0, min(last, end) - max(first, reached))
                reached = max(reached, last)
                if last > end:
                    break
                place += 1
            is_lost = any(loss.start < end and loss.end > start for loss in self.losses)
            found.append(float("nan") if is_lost else total / 1e3)
        self.starts, self.ends = (array("q", [span[side] for span in spans[place:]]) for side in (0, 1))
        self.losses = [loss for loss in self.losses if loss.end > edges[-1][1]]
        return found

    def records(self, series: Series, offset: int) -> list[Record]:
        found = [series.record()]
        for first in range(0, len(self.ends), 500_000):
            starts, ends = (
                records.time_column(each[first : first + 500_000], offset) for each in (self.starts, self.ends)
            )
            columns = {"rows": len(ends) // 8, "start": starts, "end": ends}
            found.append({"type": "spans", "series": series.id, "pid": os.getpid(), **columns})
        for start, end, rows in self.losses:
            reason = f"{self.name} samples left torch_xla's ring, or were cleared, before they were read"
            found.append(records.gap("xla", start + offset, end + offset, reason, count=rows, series=[series.name]))
        return found


class XlaWatch:
    def __init__(self, from_its_start: bool = False, keeps_counts: bool = True) -> None:
        self.metrics = {name: Metric(name, from_its_start) for name in METRICS}
        self.lock = threading.Lock()
        self._last = (0, 0) if from_its_start else counts()
        self._times, self._totals = ([clock.now()], [(0, 0)]) if keeps_counts else ([], [])
        self._stopping = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"{OWN_THREADS}-xla", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        while not self._stopping.wait(_INTERVAL):
            with contextlib.suppress(Exception):  # The last reading raises where it can be told.
                self.read()

    def read(self) -> None:
        with self.lock:
            pair = clock.pair()
            for metric in self.metrics.values():
                metric.read(pair["realtime"] - pair["monotonic"])
            if self._totals and (now := counts()) != self._last:
                changes = (new - old if new >= old else new for new, old in zip(now, self._last, strict=True))
                compiles, fallbacks = (total + change for total, change in zip(self._totals[-1], changes, strict=True))
                self._last = now
                self._times.append(pair["monotonic"])
                self._totals.append((compiles, fallbacks))

    def stop(self) -> None:
        self._stopping.set()
        self.thread.join(1)

    def records(self, offset: int) -> list[Record]:
        """Ends the watch."""
        self.stop()
        self.read()
        found = [each for name, series in METRICS.items() for each in self.metrics[name].records(series, offset)]
        times = records.time_column((*self._times, clock.now()), offset)
        for series, totals in zip(_COUNTS, zip(*self._totals, self._totals[-1], strict=True), strict=True):
            columns = {"rows": len(totals), "time": times, "value": array("d", totals).tobytes()}
            found += [series.record(), {"type": "samples", "series": series.id, "pid": os.getpid(), **columns}]
        found.append(records.own_thread(os.getpid(), self.thread.native_id))
        return found
