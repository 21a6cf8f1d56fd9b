"""Runs one collector on a thread of its own, so that nothing it does can hold up the loop or another collector."""

import contextlib
import itertools
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from profiler_daemon import clock
from profiler_daemon.backoff import Backoff
from profiler_daemon.collectors.base import Collector, SampleBatch, UnavailableError
from profiler_daemon.collectors.processes import Process, identify, unchanged
from profiler_daemon.daemon.file_copier import COPY_INTERVAL, FileCopier
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.errors import describe
from profiler_daemon.units import MINUTE, SECOND

log = logging.getLogger(__name__)

State = Literal["ok", "off", "unavailable", "failed"]
Copied = Sequence[tuple[int, SampleBatch]]  # Each with its time.

DEADLINE = 3 * SECOND
_RETRY_ABSENT = 15 * SECOND  # Most hosts lack most devices, so an absent one is looked for less often.
MAX_STUCK = 3  # A thread cannot be killed, so a collector that always hangs must not make them without end.


class Reading(NamedTuple):
    time: int
    duration: int
    state: State
    reason: str
    batch: SampleBatch
    processes: Sequence[Process]
    copied: Copied = ()  # Since the reading before, from copies of its files.


class Demand(NamedTuple):
    """What the subscriptions want of a collector."""

    interval: int | None = None  # None: it sleeps.
    processes: Sequence[Process] = ()
    is_watched: bool = False  # Otherwise a reading can wait until the loop wakes for something else.
    copying_interval: int | None = None  # A longer one that will do, if its files are copied meanwhile.


class Runner:
    def __init__(
        self,
        name: str,
        make: Callable[[], Collector],
        loop: Loop,
        deliver: Callable[["Runner", Reading], None],
        phase: int,
        keeps_own_deadline: bool,
        copier: FileCopier,
    ) -> None:
        self.name, self.phase, self.copier = name, phase, copier
        self._keeps_own_deadline = keeps_own_deadline
        self._is_awaited = False
        self.latest: Reading | None = None
        self.failures = 0
        self.demand = Demand()
        self.retry_at = 0
        self._make, self._loop, self._deliver = make, loop, deliver
        self._backoff = Backoff(SECOND, MINUTE)
        self._stuck: list[_Worker] = []
        self._worker: _Worker | None = None
        self._is_closed = False

    def ask(self, demand: Demand, at_once: bool = False) -> None:
        sooner = demand.interval is not None and demand.interval < (self.demand.interval or demand.interval + 1)
        if self.demand.copying_interval:  # Its next reading is far off, and its copies are of the old processes' files.
            sooner |= not demand.copying_interval or set(demand.processes) != set(self.demand.processes)
        self.demand = demand
        if self._worker is None and (at_once or demand.interval):
            self._start()
        if self._worker and (at_once or sooner):
            self._worker.wake()

    def hurry(self) -> None:
        self._is_awaited = True
        self.ask(self.demand, at_once=True)

    def supervise(self) -> None:
        """Call every second or two."""
        worker, now = self._worker, clock.now()
        if worker and not self._keeps_own_deadline and (since := worker.busy_since) and now - since > DEADLINE:
            worker.retire()
            self._stuck.append(worker)
            self._worker = None
            reading = Reading(now, now - since, "failed", f"it hung for over {DEADLINE // SECOND} s", SampleBatch(), ())
            self.back_off(reading)
            self._report(reading)
        elif worker is None and self.demand.interval:
            self._start()

    def close(self) -> None:
        self._is_closed = True
        if self._worker:
            self._worker.retire()

    def _start(self) -> None:
        self._stuck = [worker for worker in self._stuck if worker.is_alive()]
        if len(self._stuck) < MAX_STUCK and not self._is_closed:
            worker = _Worker(self, self._make)
            with contextlib.suppress(RuntimeError):  # No thread is to be had. `supervise` tries again.
                worker.start()
                self._worker = worker

    def back_off(self, reading: Reading) -> None:
        if reading.state == "ok":
            self._backoff.reset()
        else:
            delay = self._backoff.next_delay(at_least=_RETRY_ABSENT if reading.state == "unavailable" else 0)
            # Looking for a device takes longer than reading it, so retries are staggered ten times as widely.
            self.retry_at = clock.now() + delay + 10 * self.phase

    def post(self, reading: Reading) -> None:
        """From the worker's thread."""
        wake, self._is_awaited = self.demand.is_watched or self._is_awaited, False
        self._loop.post(lambda: self._report(reading), wake)

    def _report(self, reading: Reading) -> None:
        if self._is_closed:
            return
        before = (self.latest.state, self.latest.reason) if self.latest else ("ok", "")
        if (reading.state, reading.reason) != before:
            level = logging.WARNING if reading.state == "failed" else logging.INFO
            log.log(level, "collector %s: %s", self.name, f"{reading.state}: {reading.reason}".removesuffix(": "))
        for part, reason in reading.batch.unavailable.items():
            if part not in (self.latest.batch.unavailable if self.latest else ()):
                log.info("collector %s has no %s: %s", self.name, part, reason)
        self.failures += reading.state == "failed"
        self._deliver(self, reading)
        self.latest = reading


class _Worker(threading.Thread):
    def __init__(self, runner: Runner, make: Callable[[], Collector]) -> None:
        super().__init__(name=runner.name, daemon=True)
        self._wakes: queue.SimpleQueue[bool] = queue.SimpleQueue()  # A wait on an Event costs twice as much.
        self.wake()
        self.busy_since = self._began = 0
        self._checked: Sequence[Process] = ()  # Those of the last reading.
        self._runner, self._make = runner, make
        self._collector: Collector | None = None
        self._is_retired = False

    def wake(self) -> None:
        self._wakes.put(True)

    def retire(self) -> None:
        self._is_retired = True
        self.wake()

    def _sleep(self, seconds: float | None) -> bool:
        """Returns whether it was woken."""
        try:
            self._wakes.get(timeout=seconds)
        except queue.Empty:
            return False
        while not self._wakes.empty():
            self._wakes.get()
        return True

    def run(self) -> None:
        runner = self._runner
        due = clock.now()
        while not self._is_retired:
            now = clock.now()
            if not runner.demand.interval:
                self._stop_copying()
            if runner.retry_at > now:
                due = runner.retry_at
            woken = self._sleep(max(0, due - now) / SECOND if runner.demand.interval else None)
            now = clock.now()
            if self._is_retired or runner.retry_at > now or not (woken or runner.demand.interval):
                continue
            reading = self._read(runner.demand.processes)
            if not self._is_retired:
                runner.back_off(reading)
                runner.post(reading)
            interval = self._next_interval()
            # Keep to the beat, but never run twice in a row to catch up.
            due = max((now + runner.phase if woken else due) + interval, clock.now() + interval // 2)
        self._close_collector()

    def _next_interval(self) -> int:
        demand, collector = self._runner.demand, self._collector
        if collector and collector.files and demand.copying_interval and self._runner.copier.add(collector.files):
            return demand.copying_interval
        self._stop_copying()
        return max(demand.interval or 0, SECOND if collector and collector.is_idle else 0)

    def _stop_copying(self) -> None:
        if self._collector and self._collector.files:
            self._runner.copier.remove(self._collector.files)
            self._collector.files.forget_copies()

    def _sample(self, collector: Collector, batch: SampleBatch, processes: Sequence[Process]) -> Copied:
        if not collector.files:
            collector.sample(batch, processes)
            return []
        copied = []
        with collector.files.reading(COPY_INTERVAL // 2) as times:
            for time in times:
                copied.append((time, SampleBatch()))
                collector.sample(copied[-1][1], self._checked)
            self._began = clock.now()
            collector.sample(batch, processes)
        return copied

    def _read(self, processes: Sequence[Process]) -> Reading:
        self._began = self.busy_since = clock.now()
        batch = SampleBatch()
        copied: Copied = []
        state: State = "ok"
        reason = ""
        try:
            if self._collector is None:
                self._collector = self._make()
                self._began = clock.now()
            copied = self._sample(self._collector, batch, processes)
            # Checked after the reading, so that none of it can be of a process that took the pid or changed owner.
            processes = unchanged(each for each in processes if each.pid in batch.rows)
            valid = {process.pid for process in processes}
            batch.rows = {about: rows for about, rows in batch.rows.items() if about <= 0 or about in valid}
            # One that has exited since keeps its last rows: its parent learns those totals from `wait` anyway.
            changed = [
                each.pid for each in self._checked if each not in processes and identify(each.pid) not in (None, each)
            ]
            for (_, earlier), pid in itertools.product(copied, changed):
                earlier.rows.pop(pid, None)
            self._checked = processes
        except BaseException as error:  # A library may call sys.exit().
            state, reason, batch = (
                "unavailable" if isinstance(error, UnavailableError) else "failed",
                describe(error),
                SampleBatch(),
            )
            copied = []
            self._close_collector()
        self.busy_since = 0
        return Reading(self._began, clock.now() - self._began, state, reason, batch, processes, copied)

    def _close_collector(self) -> None:
        self._stop_copying()
        collector, self._collector = self._collector, None
        try:
            if collector:
                collector.close()
        except Exception:
            log.exception("cannot close collector %s", self.name)
