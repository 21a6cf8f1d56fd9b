"""What each step cost. The job's thread only takes readings, and another does the arithmetic."""

import atexit
import bisect
import contextlib
import itertools
import math
import os
import re
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterator
from resource import RUSAGE_SELF, getrusage, struct_rusage
from threading import get_ident
from typing import Any, NamedTuple

from profiler_daemon import cgroups, clock, jobs
from profiler_daemon.client import xla
from profiler_daemon.client.gc_pauses import GcPauses, Pause, as_columns
from profiler_daemon.client.hook.kept_file import KeptFile
from profiler_daemon.client.hook.throttling import Throttling
from profiler_daemon.client.hook.worker_time import FORKS, Workers
from profiler_daemon.client.steps_around import MOST_STEPS, Step, StepsAround
from profiler_daemon.records import Record, time_column
from profiler_daemon.units import MILLISECOND

_MOST_PENDING = 10_000
_BATCH = 200  # A message under 32 KB is sent whole or not at all.
_NOT_A_STEP = -1
_BLOCK = 512
_SHORTEST_PAUSE = MILLISECOND // 4  # Shorter collections count in their step, and are not sent one by one.
_SCHEDSTAT = re.compile(rb"([1-9]\d*) (\d+) \d+\n")  # It reads 0 where it is switched off.


class _Reading(NamedTuple):
    step: int  # The one that it ends.
    was_profiled: bool
    time: int
    thread: int
    schedstat: bytes
    usage: struct_rusage
    cgroup: KeptFile | None
    cpu_stat: bytes | None
    workers: int
    loaders: int
    data: int
    xla_counts: tuple[int, int] | None
    gc: int


class Meter:
    def __init__(self) -> None:
        self.count = 0  # Steps so far, which is also the number of the one under way.
        self.usual = 0.0  # A moving average of their durations.
        self.longest = 0
        self.thread_id = 0  # The stepping thread's.
        self.data = 0  # Nanoseconds that the stepping thread has spent taking batches from DataLoaders.
        self._pauses, self._gc = GcPauses(), 0
        self.throttling, self.workers = Throttling(), Workers()
        self._thread, self._schedstat = 0, KeptFile(os.devnull)
        self._readings: deque[tuple[tuple[Any, ...], tuple[Any, ...]]] = deque(maxlen=_MOST_PENDING)
        self._previous: _Reading | None = None
        self._recent: deque[_Reading] = deque(maxlen=2 * MOST_STEPS)
        self._taken = 0
        self._kept: deque[Record] | None = None
        self._xla: xla.XlaWatch | None = None
        self._taking = threading.Lock()
        self.restart()

    def find_xla(self) -> bool:
        if self._xla is None and xla.binding() is not None:
            with contextlib.suppress(Exception):  # It may be half imported.
                self._xla = xla.XlaWatch(keeps_counts=False)
                atexit.register(self._xla.stop)
        return self._xla is not None

    def mark(self, was_profiled: bool = False, ends_step: bool = True) -> None:
        """A step has emptied the CPU's caches, so each call and each kind of object here costs microseconds."""
        now = self.last_time = time.monotonic_ns() - clock.OFFSET
        thread, cgroup, workers = get_ident(), self.throttling.file, self.workers
        if thread != self._thread:
            self._schedstat.close()
            self._thread, self._schedstat = thread, KeptFile("/proc/thread-self/schedstat")
            self.thread_id = threading.get_native_id()
        usage = getrusage(RUSAGE_SELF)  # It also brings this thread's time in schedstat up to date.
        if workers.used or FORKS or now >= workers.due:
            workers.update(now)
        step = self.count if ends_step else _NOT_A_STEP
        self.count += ends_step
        own = (step, was_profiled, now, thread, self._schedstat.read())
        of_xla = self._xla and xla.counts()
        self._readings.append(
            (own, (usage, cgroup, cgroup and cgroup.read(), workers.total, workers.of_loaders, self.data, of_xla))
        )

    def loaded(self, nanoseconds: int, iterator: object) -> None:
        workers = getattr(iterator, "_workers", None)
        if workers and type(workers) is list and _pid_of(workers[0]) not in self.workers.loaders:
            self.workers.loaders.update(filter(None, map(_pid_of, workers)))
        if get_ident() == self._thread:
            self.data += nanoseconds

    def restart(self) -> None:
        """Leave the time since the last mark out of the step that is under way."""
        self.mark(ends_step=False)

    def close(self) -> None:
        self._pauses.stop()
        self._schedstat.close()
        self.throttling.close()

    def take(self, offset: int) -> list[Record]:
        """`spans` messages for all that is new."""
        with self._taking:
            if self.count:  # A launcher or a worker has no steps to count it for.
                self.find_xla()
            if self._schedstat.was_closed():
                self._thread = 0  # The next step opens it again.
            readings = [self._readings.popleft() for _ in range(len(self._readings))]
            pauses = self._pauses.take()
            messages = list(self._steps(self._with_gc(readings, pauses), offset))
            if self._kept is not None:
                self._kept += messages
        long = [pause for pause in pauses if pause.end - pause.start >= _SHORTEST_PAUSE]
        for first in range(0, len(long), _BATCH):
            starts, ends, generations = zip(*long[first : first + _BATCH], strict=True)
            columns = as_columns(starts, ends, generations, offset)
            messages.append({"type": "spans", "name": jobs.PYTHON_GC.name, **columns})
        return messages

    def keep_steps(self) -> None:
        """From now until `kept_steps`, for a recording whose daemon does not hear of them."""
        self._kept = deque(maxlen=_MOST_PENDING)

    def kept_steps(self) -> list[Record]:
        """As the records that a daemon makes of them."""
        if self._kept is None:
            return []
        self.take(0)
        with self._taking:
            kept, self._kept = self._kept or (), None
        whose = {"type": "spans", "series": jobs.STEP.id, "pid": os.getpid()}
        columns = ("rows", "start", "end", "value", "details")
        return [jobs.STEP.record(), *(whose | {name: each[name] for name in columns} for each in kept)]

    def recent_steps(self, since: int = 0) -> StepsAround:
        """Those that no capture slowed, from the step of that number on."""
        with self._taking:
            pending = itertools.islice(reversed(self._readings.copy()), 2 * MOST_STEPS)
            readings = [*self._recent, *reversed([_Reading._make((*own, *shared, 0)) for own, shared in pending])]
        found = []
        for before, after in itertools.pairwise(readings):
            if _is_a_step(before, after) and not after.was_profiled and after.step >= since:
                details = dict(zip(jobs.STEP_DETAILS, _details(before, after, False), strict=True))
                found.append(Step(after.step, before.time, after.time, details["on_cpu_us"], details["page_faults"]))
        return StepsAround(found)

    def _with_gc(self, readings: list[tuple[Any, Any]], pauses: list[Pause]) -> list[_Reading]:
        """Each with the time of all collections before it."""
        ends = [pause.end for pause in pauses]
        totals = list(itertools.accumulate((pause.end - pause.start for pause in pauses), initial=self._gc))
        self._gc = totals[-1]
        return [_Reading._make((*own, *shared, totals[bisect.bisect(ends, own[2])])) for own, shared in readings]

    def _steps(self, readings: list[_Reading], offset: int) -> Iterator[Record]:
        pairs = []
        for reading in readings:
            before, self._previous = self._previous, reading
            self._recent.append(reading)
            if before and _is_a_step(before, reading):
                pairs.append((before, self._previous))
                if number := self._previous.step:  # The first holds the job's start-up.
                    self.longest = max(self.longest, self._previous.time - before.time)
                    self.usual += (self._previous.time - before.time - self.usual) / min(number, 8)
        was_free = bool(pairs) and self.throttling.is_free()
        for first in range(0, len(pairs), _BATCH):
            batch = pairs[first : first + _BATCH]
            columns = zip(*(_details(*pair, was_free) for pair in batch), strict=True)
            dropped, self._taken = batch[-1][1].step + 1 - len(batch) - self._taken, batch[-1][1].step + 1
            details = dict(zip(jobs.STEP_DETAILS, columns, strict=True)) | self._xla_details(batch)
            yield {
                "type": "spans",
                "name": jobs.STEP.name,
                "rows": len(batch),
                "dropped": dropped,
                "start": time_column((before.time for before, _ in batch), offset),
                "end": time_column((after.time for _, after in batch), offset),
                "value": array("d", [after.step for _, after in batch]).tobytes(),
                "details": {name: array("d", each).tobytes() for name, each in details.items()},
            }

    def _xla_details(self, batch: list[tuple[_Reading, _Reading]]) -> dict[str, tuple[float, ...]]:
        if self._xla is None:
            return {}
        self._xla.read()
        edges = [(before.time, after.time) for before, after in batch]
        with self._xla.lock:
            tracing, compiling, executing, sent, fetched = (each.covered(edges) for each in self._xla.metrics.values())
        rows = []
        for index, (before, after) in enumerate(batch):
            if before.xla_counts and after.xla_counts:
                changes = zip(before.xla_counts, after.xla_counts, strict=True)
                times = (tracing[index], compiling[index], executing[index], sent[index] + fetched[index])
                rows.append((*times, *(new - old if new >= old else math.nan for old, new in changes)))
            else:  # It began before torch_xla was watched.
                rows.append((math.nan,) * len(jobs.XLA_DETAILS))
        return dict(zip(jobs.XLA_DETAILS, zip(*rows, strict=True), strict=True))


def _pid_of(process: object) -> int | None:
    """Its property `pid` is Python code of another's, and may raise."""
    return getattr(getattr(process, "_popen", None), "pid", None)


def _is_a_step(before: _Reading, after: _Reading) -> bool:
    return after.step != _NOT_A_STEP and before.step in (after.step - 1, _NOT_A_STEP)


def _details(before: _Reading, after: _Reading, was_free: bool) -> tuple[float, ...]:
    """In the order of STEP_DETAILS. NaN is what could not be measured."""
    on_cpu = runnable = math.nan
    first, last = _SCHEDSTAT.fullmatch(before.schedstat), _SCHEDSTAT.fullmatch(after.schedstat)
    if before.thread == after.thread and first and last:
        on_cpu, runnable = (int(last[1]) - int(first[1])) / 1e3, (int(last[2]) - int(first[2])) / 1e3
    throttled = 0.0 if was_free else math.nan
    if before.cpu_stat and after.cpu_stat and before.cgroup is after.cgroup:
        since, until = cgroups.throttled_seconds(before.cpu_stat), cgroups.throttled_seconds(after.cpu_stat)
        throttled = math.nan if since is None or until is None else (until - since) * 1e6
    old, new = before.usage, after.usage
    return (
        *(on_cpu, runnable, throttled),
        (new.ru_utime - old.ru_utime + new.ru_stime - old.ru_stime) * 1e6,
        (after.workers - before.workers) / 1e3,
        (after.gc - before.gc) / 1e3,
        new.ru_minflt - old.ru_minflt + new.ru_majflt - old.ru_majflt,
        new.ru_majflt - old.ru_majflt,
        after.was_profiled,
        (new.ru_stime - old.ru_stime) * 1e6,
        (new.ru_inblock - old.ru_inblock + new.ru_oublock - old.ru_oublock) * _BLOCK,
        (after.data - before.data) / 1e3,
        (after.loaders - before.loaders) / 1e3,
    )
