"""The steps of attached jobs, added up for each job and for all."""

import bisect
import itertools
from array import array
from collections import Counter
from collections.abc import Container, Mapping
from typing import NamedTuple

import msgpack

from profiler_daemon.collectors.processes import Process, Tenant
from profiler_daemon.config.schema import PrometheusSettings
from profiler_daemon.daemon.metrics.page import Family, Labels, Page, Sample, labels_of
from profiler_daemon.daemon.triggers.attached import AttachedJob, Step
from profiler_daemon.pods import Pod
from profiler_daemon.records import Packet
from profiler_daemon.units import SECOND

_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)
_BUCKETS = [("le", bound) for bound in (*map(str, _BOUNDS), "+Inf")]
_STEP = Family("job_step_seconds", "histogram", "How long an attached job's steps took.")
_COUNTERS = {
    "on_cpu_us": Family("job_on_cpu_seconds", "counter", "Time that the stepping thread was on a CPU."),
    "runnable_us": Family("job_runnable_seconds", "counter", "Time that the stepping thread waited for a CPU."),
    "throttled_us": Family("job_throttled_seconds", "counter", "Time that the job's cgroup was throttled."),
    "data_us": Family("job_data_seconds", "counter", "Time that the stepping thread spent taking batches."),
    "gc_us": Family("job_gc_seconds", "counter", "Time in Python's garbage collector."),
}
_MOST_MICROSECONDS = 1e13  # The job sends what it likes, and one infinity would stay in the sums for good.
MOST_IDENTITIES = 4  # Of one process. Prometheus keeps a set of series for each, long after it has gone.
_MOST_REMEMBERED = 4096


class Tally:
    def __init__(self) -> None:
        self._counts = [0] * len(_BUCKETS)
        self._nanoseconds = 0
        self._microseconds: dict[str, float] = {}

    def add(self, steps: list[Step], details: Mapping[str, bytes]) -> None:
        for step in steps:
            self._counts[bisect.bisect_left(_BOUNDS, (step.end - step.start) / SECOND)] += 1
            self._nanoseconds += step.end - step.start
        for name in _COUNTERS:
            if measured := [each for each in array("d", details.get(name, b"")) if 0 <= each < _MOST_MICROSECONDS]:
                self._microseconds[name] = self._microseconds.get(name, 0) + sum(measured)

    def samples(self, labels: Labels) -> list[Sample]:
        below = zip(_BUCKETS, itertools.accumulate(self._counts), strict=True)
        return [
            *(Sample(_STEP, (*labels, bucket), count, "_bucket") for bucket, count in below),
            Sample(_STEP, labels, sum(self._counts), "_count"),
            Sample(_STEP, labels, self._nanoseconds / SECOND, "_sum"),
            *(Sample(_COUNTERS[name], labels, total / 1e6) for name, total in self._microseconds.items()),
        ]


class _Job(NamedTuple):
    claimed: Labels
    place: Labels  # Its pod's.
    labels: Labels
    tally: Tally


class Jobs:
    """Both tallies are always kept, so that a reload which changes `job_labels` sets nothing back."""

    def __init__(self, attached: Container[Process]) -> None:
        self.settings = PrometheusSettings()
        self._attached = attached
        self._jobs: dict[Process, _Job] = {}
        self._all = Tally()
        # Each one's last claim, and how many it has made. They outlast its connection, the least recent first.
        self._claims: dict[Process, tuple[Labels, int]] = {}

    def receive(self, job: AttachedJob, packet: Packet, steps: list[Step], pod: Pod | None = None) -> None:
        record = msgpack.unpackb(packet.data)
        claimed = self._admit(job.process, labels_of(job_id=record.get("job_id", ""), rank=str(record.get("rank", ""))))
        place = labels_of(namespace=pod.namespace, pod=pod.name, container=pod.container, node=pod.node) if pod else ()
        known = self._jobs.get(job.process)
        if known is None or (known.claimed, known.place) != (claimed, place):
            self._jobs.pop(job.process, None)
            self._forget_ended()
            # The rules and the dashboard tell jobs apart by id, rank and pid, and not by pod.
            is_distinct = claimed and all(other.labels != (*claimed, *other.place) for other in self._jobs.values())
            labels = (*claimed, *place) if is_distinct else (*claimed, *place, ("pid", str(job.process.pid)))
            known = self._jobs[job.process] = _Job(claimed, place, labels, Tally())
        for tally in (known.tally, self._all):
            tally.add(steps, record["details"])

    def _admit(self, process: Process, claimed: Labels) -> Labels:
        """No labels for a process that has changed them too often, which then goes by its pid."""
        last, count = self._claims.pop(process, (claimed, 1))
        count += claimed != last
        self._claims[process] = (claimed, count)
        if len(self._claims) > len(self._jobs) + _MOST_REMEMBERED:
            del self._claims[next(each for each in self._claims if each not in self._jobs)]
        return claimed if count <= MOST_IDENTITIES else ()

    def _forget_ended(self) -> None:
        self._jobs = {process: job for process, job in self._jobs.items() if process in self._attached}

    def _in_turns(self) -> list[_Job]:
        """Each user's oldest job, then each user's second, and so on. So a user's newcomer displaces none of theirs."""
        taken: Counter[Tenant] = Counter()
        turns = {}
        for process in self._jobs:
            taken[process.tenant] += 1
            turns[process] = taken[process.tenant]
        return [self._jobs[process] for process in sorted(turns, key=turns.__getitem__)]

    def add_to(self, page: Page) -> int:
        """Returns how many jobs were left out."""
        self._forget_ended()
        if not self.settings.job_labels:
            page.add_all(self._all.samples(()))
            return 0
        shown = self._in_turns()[: self.settings.max_jobs]
        return len(self._jobs) - sum(page.add_all(job.tally.samples(job.labels)) for job in shown)
