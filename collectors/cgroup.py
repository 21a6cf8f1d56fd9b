"""The cgroups of followed processes, v1 or v2: CPU quota and throttling, memory, and pressure."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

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
from profiler_daemon.collectors.kernel_files import KernelFiles
from profiler_daemon.collectors.processes import GONE, Process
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


class _Source(NamedTuple):
    """One controller's files. Its limits change seldom, and take a file in each ancestor to find."""

    limits: Values
    files: list[tuple[str, Callable[[bytes], Values]]]


def _cpu(place: Place) -> _Source:
    quota = tightest_quota(place)
    limits = {_QUOTA: quota.cores, _PERIOD: quota.period} if quota else {}
    return _Source(limits, [(f"{quota.folder if quota else place.lineage[0]}/cpu.stat", _throttling)])


def _throttling(stat: bytes) -> Values:
    throttled = throttled_seconds(stat)
    return {} if throttled is None else {_THROTTLES: table(stat)[b"nr_throttled"], _THROTTLED: throttled}


def _memory(place: Place) -> _Source:
    """The use of the cgroup with the lowest limit, or of the innermost if none has one."""
    lineage, v2 = place
    limits = [
        (int(word), folder)
        for folder in lineage
        for name in (("memory.max", "memory.high") if v2 else ("memory.limit_in_bytes",))
        for word in words(folder, name)
        if word.isdigit() and int(word) < _NO_LIMIT
    ]
    source = _Source({}, [])
    if limits:
        source.limits[_LIMIT], folder = min(limits, key=lambda limit: limit[0])
        lineage = [folder]
        if v2:
            source.files.append((f"{folder}/memory.events", _limit_hits))
        else:
            source.files.append((f"{folder}/memory.failcnt", lambda text: {_LIMIT_HITS: int(text)}))
    paths = (f"{folder}/{'memory.current' if v2 else 'memory.usage_in_bytes'}" for folder in lineage)
    if path := next(filter(os.path.exists, paths), None):
        source.files.append((path, lambda text: {_MEMORY: int(text)}))
    return source


def _limit_hits(text: bytes) -> Values:
    events = table(text)
    return {_LIMIT_HITS: events[b"high"] + events[b"max"]}


def _pressure(place: Place) -> _Source:
    folder = place.lineage[0]
    if len(place.lineage) == 1 and not (folder / "cgroup.type").exists():
        return _Source({}, [])  # The root cgroup's is the host's.
    parsers = {name: functools.partial(_stalled, series) for name, series in _PRESSURE.items()}
    return _Source({}, [(f"{folder}/{name}.pressure", parse) for name, parse in parsers.items()])


def _stalled(series: Series, text: bytes) -> Values:
    return {series: stalled_seconds(text)}


_FINDERS = {"cpu": _cpu, "memory": _memory, UNIFIED: _pressure}


class CgroupCollector(Collector):
    def __init__(self, settings: CollectorSettings, roots: Roots) -> None:
        super().__init__(settings, roots)
        self._mounts = find_mounts(roots.proc)
        self._locate = functools.lru_cache(256)(functools.partial(locate, mounts=self._mounts))
        self._proc = str(roots.proc)
        self._sources: dict[bytes, dict[str, _Source | None]] = {}  # By a process's /proc/PID/cgroup, and controller.
        self.files: KernelFiles = KernelFiles()
        if not self._mounts:
            raise UnavailableError("no cgroup file system is mounted. In a container, mount /sys/fs/cgroup.")

    def sample(self, batch: SampleBatch, processes: Sequence[Process]) -> None:
        if not self.files.is_copy:
            self._sources = {}
        readings: dict[bytes, Values] = {}
        for process in processes:
            try:
                membership = self.files.read(f"{self._proc}/{process.pid}/cgroup", is_steady=True)
            except GONE:
                continue
            if membership not in readings:
                readings[membership] = self._read(membership, batch)
            for series, value in readings[membership].items():
                batch.add(series, value, process.pid, about=process.pid)

    def _read(self, membership: bytes, batch: SampleBatch) -> Values:
        if membership not in self._sources:
            places = {controller: self._locate(membership, controller) for controller in _FINDERS}
            self._sources[membership] = {name: place and _FINDERS[name](place) for name, place in places.items()}
        values: Values = {}
        for controller, source in self._sources[membership].items():
            if source:
                values |= source.limits
                for path, parse in source.files:
                    values |= parse(text) if (text := contents(path, self.files.read)) else {}
            elif controller:
                batch.lacks(controller, _NOT_MOUNTED)
        return values
