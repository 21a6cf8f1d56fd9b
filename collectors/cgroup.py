"""The cgroups of followed processes, v1 or v2: CPU quota and throttling, memory, and pressure."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from profiler_daemon import pods
from profiler_daemon.cgroups import (
    MOUNT_IN_POD,
    UNIFIED,
    Place,
    contents,
    find_mounts,
    locate,
    table,
    throttled_seconds,
    tightest_quota,
    words,
)
from profiler_daemon.collectors.base import Collector, Roots, SampleBatch, UnavailableError
from profiler_daemon.collectors.host import stalled_seconds
from profiler_daemon.collectors.processes import GONE, Process, read
from profiler_daemon.config.schema import CollectorSettings
from profiler_daemon.records import Series, declare

_THROTTLED = declare("cgroup_cpu_throttled_seconds", "CPU throttled by cgroup", "seconds", "counter", "cgroup")
_THROTTLES = declare("cgroup_cpu_throttled_periods", "cgroup periods throttled", "events", "counter", "cgroup")
_QUOTA = declare("cgroup_cpu_quota_cores", "cgroup CPU quota", "cores", "gauge", "cgroup")
_PERIOD = declare("cgroup_cpu_period_seconds", "cgroup CPU period", "seconds", "gauge", "cgroup")
_MEMORY = declare("cgroup_memory_bytes", "cgroup memory", "bytes", "gauge", "cgroup")
_LIMIT = declare("cgroup_memory_limit_bytes", "cgroup memory limit", "bytes", "gauge", "cgroup")
_LIMIT_HITS = declare("cgroup_memory_limit_hits", "cgroup memory limit hits", "events", "counter", "cgroup")
_PRESSURE = {
    resource: declare(
        "cgroup_pressure_seconds", "cgroup pressure", "seconds", "counter", "cgroup", labels=(("resource", resource),)
    )
    for resource in ("cpu", "memory", "io")
}
_NOT_MOUNTED = "a process's cgroup is not mounted for the daemon. " + pods.remedy(
    "Run it on the host, or mount /sys/fs/cgroup for it.", MOUNT_IN_POD
)
_NO_LIMIT = 1 << 62

Values = dict[Series, float]


def _cpu(lineage: list[Path], v2: bool) -> Values:
    values: Values = {}
    folder = lineage[0]
    if quota := tightest_quota(Place(lineage, v2)):
        values[_QUOTA], values[_PERIOD], folder = quota
    stat = contents(folder, "cpu.stat")
    if (throttled := throttled_seconds(stat)) is not None:
        values[_THROTTLES], values[_THROTTLED] = table(stat)[b"nr_throttled"], throttled
    return values


def _memory(lineage: list[Path], v2: bool) -> Values:
    """The use of the cgroup with the lowest limit, or of the innermost if none has one."""
    limits = [
        (int(word), folder)
        for folder in lineage
        for name in (("memory.max", "memory.high") if v2 else ("memory.limit_in_bytes",))
        for word in words(folder, name)
        if word.isdigit() and int(word) < _NO_LIMIT
    ]
    values: Values = {}
    if limits:
        values[_LIMIT], folder = min(limits, key=lambda limit: limit[0])
        lineage = [folder]
        if v2 and (events := table(contents(folder, "memory.events"))):
            values[_LIMIT_HITS] = events[b"high"] + events[b"max"]
        elif failures := words(folder, "memory.failcnt"):
            values[_LIMIT_HITS] = int(failures[0])
    for folder in lineage:
        if used := words(folder, "memory.current" if v2 else "memory.usage_in_bytes"):
            return values | {_MEMORY: int(used[0])}
    return values


def _pressure(lineage: list[Path], v2: bool) -> Values:
    if len(lineage) == 1 and not (lineage[0] / "cgroup.type").exists():
        return {}  # The root cgroup's is the host's.
    try:
        return {series: stalled_seconds(read(f"{lineage[0]}/{name}.pressure")) for name, series in _PRESSURE.items()}
    except OSError:
        return {}


_READERS: dict[str, Callable[[list[Path], bool], Values]] = {"cpu": _cpu, "memory": _memory, UNIFIED: _pressure}


class CgroupCollector(Collector):
    def __init__(self, settings: CollectorSettings, roots: Roots) -> None:
        super().__init__(settings, roots)
        self._mounts = find_mounts(roots.proc)
        self._locate = functools.lru_cache(256)(functools.partial(locate, mounts=self._mounts))
        if not self._mounts:
            raise UnavailableError("no cgroup file system is mounted. In a container, mount /sys/fs/cgroup.")

    def sample(self, batch: SampleBatch, processes: Sequence[Process]) -> None:
        readings: dict[bytes, list[tuple[Series, float]]] = {}
        for process in processes:
            try:
                membership = read(f"{self.roots.proc}/{process.pid}/cgroup")
            except GONE:
                continue
            if membership not in readings:
                readings[membership] = list(self._read(membership, batch))
            for series, value in readings[membership]:
                batch.add(series, value, process.pid, about=process.pid)

    def _read(self, membership: bytes, batch: SampleBatch) -> Iterator[tuple[Series, float]]:
        for controller, reader in _READERS.items():
            if place := self._locate(membership, controller):
                yield from reader(*place).items()
            elif controller:
                batch.lacks(controller, _NOT_MOUNTED)
