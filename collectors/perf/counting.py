"""Counts read at a subscription's interval. Cheaper than stamping, and too coarse for short ops."""

import msgspec

from profiler_daemon import clock, records
from profiler_daemon.collectors.assignment import NO_DESCRIPTORS, Assignment
from profiler_daemon.collectors.base import EVERYONE, Cost, Emit, Roots, Rows, SampleBatch, UnavailableError
from profiler_daemon.collectors.perf import access
from profiler_daemon.collectors.perf.counters import NEVER_RAN, plan_groups
from profiler_daemon.collectors.perf.encoding import online_cpus
from profiler_daemon.collectors.perf.host import PerfCollector
from profiler_daemon.collectors.perf.table import CounterTable
from profiler_daemon.config.schema import PerfSettings
from profiler_daemon.units import MILLISECOND

_SCAN_INTERVAL = 90 * MILLISECOND  # Under 100 ms, so that a tick at that interval never just misses it.


class CountingFollower:
    """For each thread of a job."""

    def __init__(self, job: Assignment) -> None:
        self._job = job
        encodings, reasons = access.usable(job.events, job.roots.sys, per_thread=True)
        for name, reason in reasons.items():
            job.emit(records.packet(records.unavailable(name, reason)))
        self._table = CounterTable(plan_groups(encodings))
        self.read = self._table.read  # Takes a reading, which the next poll sends.
        self._scanned = 0
        self.poll()

    def poll(self, final: bool = False) -> None:
        time = clock.now()
        self.read(time)
        for packet in self._table.packets():
            self._job.emit(packet)
        if final:
            for tid in list(self._table.threads):
                self._end(tid)
        elif time - self._scanned >= _SCAN_INTERVAL:
            self._scanned = time
            self._scan()

    def _end(self, tid: int) -> None:
        tally, rows, now = self._table.remove(tid), Rows(), clock.now()
        for name, total in tally.finish().items():
            rows.add(self._table.series[name], total, tid)
        if rows.series:
            self._job.emit(rows.packet(now))
        for name, wait in tally.uncounted.items():
            gap = records.gap("perf", now - wait, now, NEVER_RAN, count=0, series=[name], key=tid)
            self._job.emit(records.packet(gap))

    def _scan(self) -> None:
        tree, table = self._job.tree, self._table
        new = tree.refresh()
        for tid in table.threads.keys() - tree.threads.keys():
            self._end(tid)
        for tid in new:
            reason, opened = NO_DESCRIPTORS, clock.now()
            try:
                if self._job.spare() >= table.cost:
                    table.add(tid)
            except ProcessLookupError:
                continue
            except OSError as error:
                reason = access.explain_for_thread(error, tid)
            if tid not in table.threads:
                self._job.emit(records.packet(records.gap("perf", opened, records.FOREVER, reason, key=tid)))
            elif not tree.holds(tid):
                table.remove(tid)
            else:
                rows = Rows()
                for series in table.series.values():
                    rows.add(series, 0, tid)  # Its counters have just started.
                if rows.series:
                    self._job.emit(rows.packet(opened))

    def cost(self) -> Cost:
        return Cost(self._table.cost * len(self._table.threads))

    def close(self) -> None:
        self._table.close()


class HostFollower:
    """For each CPU, with the subscriber's own choice of events."""

    def __init__(self, settings: PerfSettings, roots: Roots, emit: Emit, spare: int, permitted: bool) -> None:
        self._emit, self._events = emit, settings.events
        self._collector: PerfCollector | None = None
        self._cost = len(settings.events) * len(online_cpus(roots.sys))
        self._said: set[str] = set()
        self._refusal = ""
        if not permitted:
            self._refusal = "only root and the operators' group choose host-wide events. Name a process of yours."
        elif not settings.enabled:
            self._refusal = "collectors.perf is turned off in the daemon's config."
        elif self._cost > spare:
            self._refusal = NO_DESCRIPTORS
        else:
            try:
                self._collector = PerfCollector(msgspec.structs.replace(settings, host_wide=True, cgroups=()), roots)
            except UnavailableError as error:
                self._refusal = str(error)

    def poll(self, final: bool = False) -> None:
        batch, time = SampleBatch(), clock.now()
        try:
            if self._collector:
                self._collector.sample(batch, ())
        except OSError as error:
            self._refusal = access.explain(error)
            self.close()
        refusal = self._refusal or batch.unavailable.get("host_wide")
        reasons = dict.fromkeys(self._events, refusal) if refusal else batch.unavailable
        for name in reasons.keys() - self._said:
            self._said.add(name)
            self._emit(records.packet(records.unavailable(name, reasons[name])))
        if EVERYONE in batch.rows:
            self._emit(batch.rows[EVERYONE].packet(time))

    def cost(self) -> Cost:
        return Cost(self._cost if self._collector else 0)

    def close(self) -> None:
        if self._collector:
            self._collector.close()
            self._collector = None
