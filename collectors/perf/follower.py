"""Everything that the merge needs to put counts on a job's ops: its threads, their switches, and their events."""

import itertools
from collections.abc import Iterable

from profiler_daemon import clock, records
from profiler_daemon.collectors.assignment import Assignment
from profiler_daemon.collectors.base import Cost
from profiler_daemon.collectors.perf import access, strategy
from profiler_daemon.collectors.perf.counters import plan_groups
from profiler_daemon.collectors.perf.encoding import online_cpus
from profiler_daemon.collectors.perf.ring_strategies import CpuRings, ThreadRings
from profiler_daemon.collectors.perf.sampler import Sampler
from profiler_daemon.collectors.perf.streams import SWITCH_STREAM, TASK_STREAM, TASKS, Batch, stamped
from profiler_daemon.collectors.perf.thread_tracker import ThreadTracker
from profiler_daemon.collectors.perf.tid_filter import TidFilter
from profiler_daemon.records import THREAD_STATE, THREAD_STATES, declare

_STATES = declare(THREAD_STATE, "State", "", "state", "thread", states=THREAD_STATES)
# With exclude_kernel the context-switches counter always reads 0, so count the records. They also give CPU time.
_DERIVED = {
    name: declare(name, name, unit, "delta", "thread", accuracy="exact", derive=derive)
    for name, unit, derive in (
        ("context-switches", "events", "switches"),
        ("context-switches:k", "events", "switches"),
        ("task-clock", "nanoseconds", "on_cpu"),
        ("cpu-clock", "nanoseconds", "on_cpu"),
    )
}
_CROWDED = "the job made so many threads that its events were opened again, on fewer of them"
_CROWDED_PERIOD = 16  # A stamp costs the job half a microsecond, and a crowded one has no time to spare.


class PerfFollower:
    def __init__(self, job: Assignment) -> None:
        self._job = job
        self._tree = job.tree
        counted = [event for event in job.events if event.name not in _DERIVED]
        encodings, reasons = access.usable(counted, job.roots.sys, per_thread=True)
        for encoding in encodings:
            if encoding.is_clock:  # Stamping it would interrupt the job every 10 µs.
                reasons[encoding.name] = "it is CPU time. Ask for it as task-clock."
        encodings = [encoding for encoding in encodings if encoding.name not in reasons]
        exact = [encoding for encoding in encodings if encoding.stamped]
        groups = plan_groups(encoding for encoding in encodings if not encoding.stamped)

        self._tree.find()  # Which finds out whether the job is crowded.
        streams = [stamped(each, _CROWDED_PERIOD if self._tree.shedding.is_active else 1) for each in exact]
        self._streams = [TASK_STREAM, SWITCH_STREAM, *streams]
        self._periods = {each.name: each.attr.period for each in streams}
        self._series = {THREAD_STATE: _STATES} | {
            each.name: each.series("delta", "thread", accuracy="exact" if self._periods[each.name] == 1 else "sampled")
            for each in exact
        }
        self._sampler = Sampler(groups, job.settings.sample_period, job.emit)
        self._threads = ThreadTracker(job, self._series, self._sampler, self._forward)
        self._tid_filter = TidFilter(())
        self._note: records.Record = {}
        self._failure: Exception | None = None
        self._whole_until = clock.now()
        self._rings = self._threads.rings
        try:
            self._open(online_cpus(job.roots.sys))
        except BaseException:
            self.close()
            raise
        for name, reason in reasons.items():
            self._emit(records.unavailable(name, reason))
        # A series is declared even if it gets no sample: that is how a count of zero differs from no count.
        declared = [*self._series.values(), *(_DERIVED[each.name] for each in job.events if each.name in _DERIVED)]
        declared += [each.series("rate", "thread", accuracy="sampled") for group in groups for each in group]
        job.emit(records.Packet(b"", tuple(declared)))

    def _open(self, cpus: frozenset[int]) -> None:
        self._cpus = cpus
        self._rings = strategy.open_rings(self._job, self._streams, cpus, sampled=bool(self._sampler.names))
        self._rings.listeners.append(self._receive)
        self._threads.start(self._rings, self._whole_until)
        self._describe()

    def _describe(self) -> None:
        shrunk = self._rings.shrunk or self._sampler.shrunk
        note = {"type": "note", "source": "perf", "strategy": self._rings.name, "rings_shrunk": shrunk}
        if note != self._note:
            self._note = note
            self._emit(note)

    def poll(self, final: bool = False) -> None:
        now = clock.now()
        shedding = self._tree.shedding
        if final or self._threads.needs_reconciling(now):
            self._threads.reconcile(self._whole_until, final)
        else:
            self._rings.drain()
        if self._failure:
            raise self._failure
        self._threads.start_deferred()
        self._sampler.drain(final)
        if not isinstance(self._rings, ThreadRings):
            if (cpus := online_cpus(self._job.roots.sys)) != self._cpus:
                self._reopen(cpus, self._whole_until, "a CPU went online or offline")
            elif shedding.is_active and not final:
                self._reopen(cpus, now, _CROWDED, count=0)
        shedding.poll(self._whole_until)
        self._describe()
        self._whole_until = now

    @property
    def has_samplers(self) -> bool:
        """Their rings are small, and wake nobody when they fill."""
        return bool(self._sampler.names)

    def drain_samplers(self) -> None:
        self._sampler.drain()

    def _reopen(self, cpus: frozenset[int], since: int, reason: str, count: int | None = None) -> None:
        self._sampler.drain(final=True)
        self.close()
        self._open(cpus)
        self._emit(records.gap("perf", since, clock.now(), reason, count=count))

    def cost(self) -> Cost:
        sharers = max(1, len(self._rings.listeners))
        descriptors = self._rings.descriptors() // sharers + self._sampler.descriptors()
        return Cost(descriptors, self._rings.memory // sharers + self._sampler.memory)

    def close(self) -> None:
        if self._receive in self._rings.listeners:
            self._rings.listeners.remove(self._receive)
        strategy.release(self._rings)
        self._sampler.close()

    def _receive(self, batches: list[Batch]) -> None:
        """The rings call this, also from their watcher and on another subscription's behalf, so it must not raise."""
        try:
            threads = self._threads
            ended_earlier, threads.ended = threads.ended, {}
            tasks = [batch for batch in batches if batch.stream == TASKS]
            threads.receive([other for batch in tasks for other in batch.others])
            if not isinstance(self._rings, CpuRings):
                self._forward(batches)
                return
            if any(batch.losses for batch in tasks):
                threads.end_invisible(self._whole_until)
            ended = ended_earlier | threads.ended
            self._forward(self._own_part(batch, ended) if batch.times else batch for batch in batches)
        except Exception as error:
            self._failure = error

    def _own_part(self, batch: Batch, ended: dict[int, int]) -> Batch:
        """A CPU's events go on recording a task after a setuid exec, but the kernel marks that with an exit record."""
        threads = self._tree.threads
        if self._tid_filter.tids != threads.keys():
            self._tid_filter = TidFilter(threads)
        mask = self._tid_filter.mask(batch.tids)
        if gone := ended.keys() - threads.keys():
            marks = bytearray(mask)
            for row in itertools.compress(itertools.count(), TidFilter(gone).mask(batch.tids)):
                marks[row] = batch.times[row] <= ended[batch.tids[row]]
            mask = bytes(marks)
        return batch.only(mask)

    def _forward(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            for loss in batch.losses:
                names = [batch.stream]
                if batch.stream == TASKS:
                    # Threads may have come and gone unseen, so that a sum over all threads would be too low.
                    self._threads.has_lost_records = True
                    names = [name for name in (*self._series, *self._sampler.names) if name != THREAD_STATE]
                self._emit(records.gap("perf", loss.start, loss.end, loss.reason, count=loss.count, series=names))
            if batch.times and (series := self._series.get(batch.stream)):
                each = self._periods.get(batch.stream, 1)
                values, code = (each, "d") if batch.values is None else (batch.values.tobytes(), batch.values.typecode)
                packet = records.samples(series, batch.times.tobytes(), batch.tids.tobytes(), values, code)
                self._job.emit(packet._replace(start=batch.start, end=batch.end))

    def _emit(self, record: records.Record) -> None:
        self._job.emit(records.packet(record))
