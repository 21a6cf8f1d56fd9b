"""The whole machine: CPU, frequency, memory, paging, pressure, disks and network."""

import errno
import functools
import os
import re
import time
from collections.abc import Sequence

from profiler_daemon import pods
from profiler_daemon.collectors.base import Collector, Roots, SampleBatch
from profiler_daemon.collectors.kernel_files import WHOLE, KernelFiles
from profiler_daemon.collectors.processes import Process, read, sees_node
from profiler_daemon.config.schema import CollectorSettings
from profiler_daemon.errors import describe
from profiler_daemon.records import Kind, Series, declare
from profiler_daemon.units import KIB


def _host(name: str, title: str, unit: str, kind: Kind = "counter", **labels: str) -> Series:
    return declare(f"host_{name}", title, unit, kind, "host", labels=tuple(labels.items()))


_TICKS = os.sysconf("SC_CLK_TCK")
_SECTOR = 512
_CPU = [
    _host("cpu_seconds", "CPU", "seconds", mode=mode)
    for mode in ("user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal")  # As in /proc/stat.
]
_FREQUENCY = _host("cpu_frequency_hertz", "CPU frequency", "hertz", "gauge")
_MEMORY = {
    b"MemAvailable": _host("memory_available_bytes", "Memory available", "bytes", "gauge"),
    b"Cached": _host("memory_cached_bytes", "Memory in page cache", "bytes", "gauge"),
    b"MemTotal": _host("memory_total_bytes", "Memory installed", "bytes", "gauge"),
}
_PAGING = {
    b"pgfault": _host("page_faults", "Page faults", "events"),
    b"pgmajfault": _host("major_page_faults", "Major page faults", "events"),
    b"pswpin": _host("swap_in_pages", "Pages swapped in", "events"),
    b"pswpout": _host("swap_out_pages", "Pages swapped out", "events"),
}
_MEMORY_LINE = re.compile(rb"^(%b): +(\d+) kB" % b"|".join(_MEMORY), re.MULTILINE)
_PAGING_LINE = re.compile(rb"\n(%b) (\d+)" % b"|".join(_PAGING))
_PRESSURE = {
    f"pressure/{resource}": _host("pressure_seconds", "Pressure", "seconds", resource=resource)
    for resource in ("cpu", "memory", "io")
}


@functools.lru_cache(maxsize=1024)
def _disk(name: bytes) -> tuple[Series, ...]:
    device = os.fsdecode(name)
    return (
        _host("disk_read_bytes", "Disk read", "bytes", device=device),
        _host("disk_written_bytes", "Disk write", "bytes", device=device),
        _host("disk_busy_seconds", "Disk busy", "seconds", device=device),
    )


@functools.lru_cache(maxsize=1024)
def _interface(name: bytes) -> tuple[Series, ...]:
    device = os.fsdecode(name)
    return (
        _host("network_received_bytes", "Network in", "bytes", device=device),
        _host("network_sent_bytes", "Network out", "bytes", device=device),
    )


def stalled_seconds(pressure: bytes) -> float:
    """From a PSI file, the time for which at least one task was stalled."""
    return int(pressure.split(b"\n", 1)[0].rpartition(b"total=")[2]) / 1e6


class HostCollector(Collector):
    """It runs every second for months, so it keeps its files open. Through psutil it costs three times as much."""

    def __init__(self, settings: CollectorSettings, roots: Roots) -> None:
        super().__init__(settings, roots)
        self.files: KernelFiles = KernelFiles(keeps_open=True)
        self._proc = str(roots.proc)
        self._is_disk: dict[bytes, bool] = {}
        self._frequencies = [
            f"{each}/scaling_cur_freq" for each in roots.sys.glob("devices/system/cpu/cpufreq/policy*")
        ]
        self._frequency_due = 0.0
        # A pod has interfaces of its own. Those of pid 1 are the node's.
        self._interfaces = "1/net/dev" if pods.in_pod() and sees_node(roots.proc) else "net/dev"
        self._parts = {
            "cpu": self._cpu,
            "frequency": self._frequency,
            "memory": self._memory,
            "paging": self._paging,
            "pressure": self._pressure,
            "disk": self._disks,
            "network": self._network,
        }

    def sample(self, batch: SampleBatch, processes: Sequence[Process]) -> None:
        for name, part in self._parts.items():
            try:
                part(batch)
            except (FileNotFoundError, PermissionError, NotImplementedError) as error:
                batch.lacks(name, f"this kernel or container does not offer it ({describe(error)})")

    def _read(self, name: str, most: int = WHOLE) -> bytes:
        return self.files.read(f"{self._proc}/{name}", most)

    def _cpu(self, batch: SampleBatch) -> None:
        for series, ticks in zip(_CPU, self._read("stat", 256).split()[1:], strict=False):
            batch.add(series, int(ticks) / _TICKS)

    def _frequency(self, batch: SampleBatch) -> None:
        if not self._frequencies:
            batch.lacks("frequency", "this machine has no cpufreq driver (common in VMs)")
        elif not self.files.is_copy and (start := time.monotonic()) >= self._frequency_due:
            used, kilohertz = time.thread_time(), []
            for path in self._frequencies:
                try:
                    kilohertz.append(int(read(path)))
                except (OSError, ValueError):  # Its CPUs are offline, or the driver does not know.
                    continue
            if any(kilohertz):
                batch.add(_FREQUENCY, 1e3 * sum(kilohertz) / len(kilohertz))
            # It reads a file for every CPU, so give it a four-thousandth of the time.
            self._frequency_due = start + min(10.0, 4000 * (time.thread_time() - used))

    def _memory(self, batch: SampleBatch) -> None:
        for name, kibibytes in _MEMORY_LINE.findall(self._read("meminfo", 512)):
            batch.add(_MEMORY[name], int(kibibytes) * KIB)

    def _paging(self, batch: SampleBatch) -> None:
        for name, value in _PAGING_LINE.findall(self._read("vmstat")):
            batch.add(_PAGING[name], int(value))

    def _pressure(self, batch: SampleBatch) -> None:
        try:
            for name, series in _PRESSURE.items():
                batch.add(series, stalled_seconds(self._read(name)))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EOPNOTSUPP):
                raise
            batch.lacks("pressure", "this kernel keeps no pressure figures. Boot it with psi=1.")

    def _disks(self, batch: SampleBatch) -> None:
        for line in self._read("diskstats").splitlines():
            _, _, device, counts = line.split(None, 3)
            if device not in self._is_disk:
                is_whole = (self.roots.sys / "block" / os.fsdecode(device).replace("/", "!")).exists()
                self._is_disk[device] = is_whole and not device.startswith((b"loop", b"ram"))
            if self._is_disk[device]:
                fields, (read, written, busy) = counts.split(), _disk(device)
                batch.add(read, int(fields[2]) * _SECTOR)
                batch.add(written, int(fields[6]) * _SECTOR)
                batch.add(busy, int(fields[9]) / 1e3)

    def _network(self, batch: SampleBatch) -> None:
        for line in self._read(self._interfaces).splitlines()[2:]:
            device, _, counts = line.strip().partition(b":")
            # A container's own interface would tell one user of another's traffic, and they come and go.
            if not device.startswith((b"veth", b"cali", b"lxc", b"eni", b"gke", b"azv")):
                fields, (received, sent) = counts.split(), _interface(device)
                batch.add(received, int(fields[0]))
                batch.add(sent, int(fields[8]))
