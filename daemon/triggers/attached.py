"""A job that has called `attach`: its steps come in, and captures go out."""

import math
import os
from array import array
from collections.abc import Callable
from typing import NamedTuple

from profiler_daemon import clock, jobs, records
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.base import Cost
from profiler_daemon.collectors.processes import Process, Task
from profiler_daemon.daemon import losses
from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.requests import Attach, Progress, RefusedError, Report, Spans
from profiler_daemon.records import Packet, Record, Series
from profiler_daemon.units import SECOND

ROWS_PER_SECOND = 5000  # For all of one user's jobs, so that none can keep the daemon from the others.
_BURST = 10 * ROWS_PER_SECOND
_LEAST_ROWS = 10  # What a small batch costs in history.
_UNSENT = "the job could not send them as fast as it made them"
_OVER_LIMIT = f"the daemon takes {ROWS_PER_SECOND:,} steps and GC pauses a second from one user's jobs"


class Step(NamedTuple):
    number: int
    start: int
    end: int
    was_profiled: bool


class Allowance:
    """One user's. It outlasts their jobs, and so does the count of the steps that those lost."""

    def __init__(self) -> None:
        self.lost_steps = 0
        self._rows, self._at = float(_BURST), clock.now()

    @property
    def is_as_new(self) -> bool:
        return not self.lost_steps and clock.now() - self._at > _BURST / ROWS_PER_SECOND * SECOND

    def take(self, rows: int) -> bool:
        now = clock.now()
        self._rows, self._at = min(_BURST, self._rows + (now - self._at) / SECOND * ROWS_PER_SECOND), now
        if self._rows < rows:
            return False
        self._rows -= max(rows, _LEAST_ROWS)
        return True


class AttachedJob:
    def __init__(
        self,
        process: Process,
        connection: Connection,
        allowance: Allowance,
        on_spans: Callable[["AttachedJob", Packet, list[Step]], None],
    ) -> None:
        self.process, self.connection = process, connection
        self.identity = Attach()
        self.last_step: Step | None = None
        self.on_progress: Callable[[Progress, int | None], None] | None = None  # Set while a capture holds the job.
        self.allowance, self._on_spans = allowance, on_spans
        self._kept = self._lost = self._made = self._step_time = 0
        self._told_until = dict.fromkeys((jobs.STEP, jobs.PYTHON_GC), clock.now())
        self.task = processes.read_task(process.pid, process.pid) or Task("", "X", 0, (process.pid,), (process.pid,))

    @property
    def is_awaited(self) -> bool:
        return self.on_progress is not None

    def describe(self) -> Record:
        step = self.last_step
        steps = {"step": self._made, "step_ns": self._step_time, "stepped_at": step.end} if step else {}
        counts = {"kept_steps": self._kept, "lost_steps": self._lost}
        return {"kind": "attached", "job_ids": self.identity.job_ids, "rank": self.identity.rank, **steps, **counts}

    def receive(self, report: Report) -> None:
        if isinstance(report, Spans):
            self._receive_spans(report)
        elif isinstance(report, Progress):
            fd = self.connection.take_descriptor() if report.state == "part" else None
            if self.on_progress:
                self.on_progress(report, fd)
            elif fd is not None:
                os.close(fd)

    def _receive_spans(self, spans: Spans) -> None:
        details = {
            name: column for name, column in spans.details.items() if name in (*jobs.STEP_DETAILS, *jobs.XLA_DETAILS)
        }
        sizes = {len(column) for column in (spans.start, spans.end, spans.value, *details.values())}
        if len(sizes) > 1 or (size := sizes.pop()) % 8:
            raise RefusedError("bad_request", "the columns of `spans` must have the same number of 8-byte rows.")
        series, steps = jobs.STEP if spans.name == jobs.STEP.name else jobs.PYTHON_GC, []
        if not size:  # The job has idled or is exiting, and has only a loss to report.
            self._made += spans.dropped if series is jobs.STEP else 0
            self._lose(series, spans.dropped, clock.now(), _UNSENT)
            return
        starts, ends, values = array("q", spans.start), array("q", spans.end), array("d", spans.value)
        is_ordered = min(starts) >= 0 and max(ends) <= clock.now() + SECOND and all(map(int.__le__, starts, ends))
        if not is_ordered or not all(0 <= value < 1 << 53 for value in values):
            raise RefusedError("bad_request", "spans must end after they start, by now, on the daemon's clock.")
        self._lose(series, spans.dropped, starts[0], _UNSENT)
        if series is jobs.STEP:
            self._made = int(values[-1]) + 1
        if not self.allowance.take(len(starts)):
            self._told_until[series] = starts[0]
            self._lose(series, len(starts), ends[-1], _OVER_LIMIT)
            return
        self._told_until[series] = ends[-1]
        if series is jobs.STEP:
            profiled = array("d", details.get("profiled", bytes(size)))
            rows = zip(values, starts, ends, profiled, strict=True)
            steps = [
                Step(int(number), start, end, flag > 0 and math.isfinite(flag)) for number, start, end, flag in rows
            ]
            self.last_step = steps[-1]
            self._kept += len(steps)
            self._step_time = min(step.end - step.start for step in steps)
        record = {"type": "spans", "rows": len(starts), "series": series.id, "pid": self.task.pids[-1]}
        record |= {"start": spans.start, "end": spans.end, "value": spans.value, "details": details}
        if series is jobs.STEP:
            known = {"job_id": next(filter(None, self.identity.job_ids), None), "rank": self.identity.rank}
            known["master_port"] = self.identity.master_port
            record |= {key: value for key, value in known.items() if value is not None}
        self._on_spans(self, Packet(records.pack(record), (series,), len(starts), starts[0], ends[-1]), steps)

    def _lose(self, series: Series, count: int, end: int, reason: str) -> None:
        """It is told at once, since no later batch may come."""
        if not count:
            return
        losses.LOST[losses.source_of(series)] += count
        if series is jobs.STEP:
            self._lost += count
            self.allowance.lost_steps += count
        start, self._told_until[series] = min(self._told_until[series], end), end
        self._on_spans(self, losses.span_gap(series, self.task.pids[-1], count, start, end, reason), [])

    def cost(self) -> Cost:
        return Cost()

    def stop(self, reason: str) -> None:
        self.connection.catch_up()
        self.connection.finish()
