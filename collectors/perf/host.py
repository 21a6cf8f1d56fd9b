"""Counting host-wide on each CPU, and for the cgroups in the config."""

import errno
import os
from collections.abc import Sequence

from profiler_daemon import clock
from profiler_daemon.cgroups import find_mounts
from profiler_daemon.collectors.base import OPERATORS, Collector, Roots, SampleBatch, UnavailableError
from profiler_daemon.collectors.perf import abi, access
from profiler_daemon.collectors.perf.counters import LONGEST_TURN, NEVER_RAN, Counters, Group, plan_groups
from profiler_daemon.collectors.perf.encoding import online_cpus
from profiler_daemon.collectors.processes import Process
from profiler_daemon.config.schema import PerfSettings
from profiler_daemon.events import parse_events


class _PerCpu:
    """Counters on every online CPU, whose totals carry on when a CPU leaves and returns."""

    def __init__(self, groups: list[Group], pid: int, flags: int = 0) -> None:
        self._groups, self._pid, self._flags = groups, pid, flags
        self._counters: dict[int, Counters] = {}
        self._earlier: dict[int, dict[str, float]] = {}
        self.totals: dict[int, dict[str, float]] = {}

    def read(self, online: frozenset[int]) -> dict[int, dict[str, float]]:
        for cpu in self._counters.keys() - online:
            self._drop(cpu)
        found = {}
        for cpu in sorted(online):
            if cpu not in self._counters:
                try:
                    self._counters[cpu] = Counters(self._groups, self._pid, cpu, self._flags)
                except OSError as error:
                    if error.errno == errno.ENODEV:  # It has just gone offline.
                        continue
                    raise
            counts = self._counters[cpu].read()
            if counts is None:
                self._drop(cpu)
                continue
            if earlier := self._earlier.get(cpu):
                counts = {name: count + earlier.get(name, 0) for name, count in counts.items()}
            self.totals.setdefault(cpu, {}).update(counts)
            found[cpu] = counts
        return found

    def total(self, name: str) -> float | None:
        """Over all CPUs. None if a part that matters was not counted: idle CPUs alone would add up to zero."""
        total = sum(counts.get(name, 0) for counts in self.totals.values())
        # A CPU that a cgroup only touched may not give its events their turn until the cgroup runs there again.
        wait = max((counters.tally.uncounted.get(name, 0) for counters in self._counters.values()), default=0)
        return None if wait > LONGEST_TURN or (wait and not total) else total

    def _drop(self, cpu: int) -> None:
        self._counters.pop(cpu).close()
        self._earlier[cpu] = dict(self.totals.get(cpu, {}))

    def close(self) -> None:
        for cpu in list(self._counters):
            self._drop(cpu)
        if self._flags & abi.FLAG_PID_CGROUP:
            os.close(self._pid)


class PerfCollector(Collector):
    def __init__(self, settings: PerfSettings, roots: Roots) -> None:
        super().__init__(settings, roots)
        if reason := access.why_forbidden():
            raise UnavailableError(reason)
        self._unavailable: dict[str, str] = {}
        self._groups: list[Group] = []
        if settings.host_wide or settings.cgroups:
            if reason := access.why_not_host_wide(roots.sys):
                self._unavailable = {"host_wide": reason}
            else:
                encodings, self._unavailable = access.usable(parse_events(settings.events), roots.sys, per_thread=False)
                self._groups = plan_groups(encodings)
        self.is_idle = not self._groups
        self._encodings = {encoding.name: encoding for group in self._groups for encoding in group}
        self._series = {name: encoding.series("counter", "cpu") for name, encoding in self._encodings.items()}
        self._last_counted = dict.fromkeys(self._series, clock.now())
        self._host = _PerCpu(self._groups, -1) if settings.host_wide else None
        self._cgroups: dict[str, tuple[int, _PerCpu] | None] = dict.fromkeys(settings.cgroups)
        mounts = find_mounts(roots.proc) if settings.cgroups else {}
        self._cgroup_mount = mounts.get("perf_event") or mounts.get("")

    def sample(self, batch: SampleBatch, processes: Sequence[Process]) -> None:
        batch.unavailable |= self._unavailable
        if not self._groups:
            return
        online = online_cpus(self.roots.sys)
        if self._host:
            now = clock.now()
            for cpu, counts in self._host.read(online).items():
                for name, count in counts.items():
                    self._last_counted[name] = now
                    batch.add(self._series[name], count, cpu)
            for name, time in self._last_counted.items():
                if now - time > LONGEST_TURN:
                    batch.lacks(name, NEVER_RAN)
        for path in self._cgroups:
            try:
                self._sample_cgroup(path, online, batch)
            except OSError as error:
                self._close_cgroup(path)
                batch.lacks(f"cgroup {path}", f"{error.strerror}. Check collectors.perf.cgroups.")

    def _sample_cgroup(self, path: str, online: frozenset[int], batch: SampleBatch) -> None:
        if self._cgroup_mount is None:
            raise OSError(errno.ENOENT, "no cgroup file system with perf_event is mounted")
        folder = self._cgroup_mount.point / path.removeprefix(str(self._cgroup_mount.point)).lstrip("/")
        inode = folder.stat().st_ino
        entry = self._cgroups[path]
        if entry is None or entry[0] != inode:  # A restarted unit has a new cgroup of the same name.
            self._close_cgroup(path)
            groups = [group for group in self._groups if group[0].per_thread]
            entry = self._cgroups[path] = inode, _PerCpu(groups, os.open(folder, os.O_RDONLY), abi.FLAG_PID_CGROUP)
        per_cpu = entry[1]
        per_cpu.read(online)
        for name, encoding in self._encodings.items():
            if not encoding.per_thread:
                continue
            if (total := per_cpu.total(name)) is None:
                batch.lacks(f"{name} of cgroup {path}", NEVER_RAN)
            else:
                batch.add(encoding.series("counter", "host", labels=(("cgroup", path),)), total, about=OPERATORS)

    def _close_cgroup(self, path: str) -> None:
        if entry := self._cgroups[path]:
            entry[1].close()
        self._cgroups[path] = None

    def close(self) -> None:
        if self._host:
            self._host.close()
        for path in self._cgroups:
            self._close_cgroup(path)
