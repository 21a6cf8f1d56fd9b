"""The steps just outside a capture, which say what the job does when no profiler slows it."""

import math
import os
import resource
import time
from array import array
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from profiler_daemon import clock
from profiler_daemon.jobs import STEPS_AROUND
from profiler_daemon.records import Record, time_column

MOST_STEPS = 20  # On each side.


class Step(NamedTuple):
    number: int
    start: int
    end: int
    on_cpu_us: float
    page_faults: float


class StepsAround:
    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self._steps = deque(steps, maxlen=MOST_STEPS)
        self._began: tuple[int, int, int] | None = None

    def __len__(self) -> int:
        return len(self._steps)

    def begin_step(self) -> None:
        self._began = _reading()

    def end_step(self, number: int) -> None:
        """It counts only if it was begun, on the same thread."""
        if began := self._began:
            (start, cpu_before, faults_before), (end, cpu, faults) = began, _reading()
            on_cpu = (cpu - cpu_before) / 1e3 if 0 <= cpu - cpu_before <= 2 * (end - start) else math.nan
            self._steps.append(Step(number, start, end, on_cpu, faults - faults_before))
        self._began = None

    def records(self, offset: int) -> list[Record]:
        if not self._steps:
            return []
        numbers, starts, ends, *details = zip(*self._steps, strict=True)
        spans = {"type": "spans", "series": STEPS_AROUND.id, "pid": os.getpid(), "rows": len(numbers)}
        spans |= {"start": time_column(starts, offset), "end": time_column(ends, offset)}
        columns = {name: array("d", each).tobytes() for name, each in zip(Step._fields[3:], details, strict=True)}
        return [STEPS_AROUND.record(), spans | {"value": array("d", numbers).tobytes(), "details": columns}]


def _reading() -> tuple[int, int, int]:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return clock.now(), time.thread_time_ns(), usage.ru_minflt + usage.ru_majflt
