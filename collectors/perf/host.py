"""Counting host-wide on each CPU, and for the cgroups in the config."""

import errno
import os
from collections.abc import Sequence

from profiler_daemon import clock
from profiler_daemon.cgroups import find_mounts
from profiler_daemon.collectors.base import EVERYONE, OPERATORS, Collector, Roots, Rows, SampleBatch, UnavailableError
from profiler_daemon.collectors.perf import access
from profiler_daemon.collectors.perf.counters import LONGEST_TURN, NEVER_RAN, Group, plan_groups
from profiler_daemon.collectors.perf.cpu_counters import CpuCounters
from profiler_daemon.collectors.perf.encoding import online_cpus
from profiler_daemon.collectors.processes import Process
from profiler_daemon.config.schema import PerfSettings
from profiler_daemon.events import parse_events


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
        self._host = CpuCounters(self._groups) if settings.host_wide else None
        self._cgroups: dict[str, tuple[int, CpuCounters] | None] = dict.fromkeys(settings.cgroups)
        mounts = find_mounts(roots.proc) if settings.cgroups else {}
        self._cgroup_mount = mounts.get("perf_event") or mounts.get("")

    def sample(self, batch: SampleBatch, processes: Sequence[Process]) -> None:
        batch.unavailable |= self._unavailable
        if not self._groups:
            return
        online = online_cpus(self.roots.sys)
        if self._host:
            now, totals = clock.now(), self._host.read(online)
            if totals.names:
                batch.rows[EVERYONE] = Rows(map(self._series.__getitem__, totals.names), totals.cpus, totals.values)
                self._last_counted |= dict.fromkeys(totals.names, now)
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
            entry = self._cgroups[path] = inode, CpuCounters(groups, os.open(folder, os.O_RDONLY))
        per_cpu = entry[1]
        per_cpu.read(online)
        for name, encoding in self._encodings.items():
            if not encoding.per_thread:
                continue
            if (total := per_cpu.cgroup_total(name)) is None:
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
