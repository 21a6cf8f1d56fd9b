"""One living process in the journal: who it is, and what has come since the last write."""

import contextlib
import functools
import os
import socket
import time
import zlib
from collections.abc import Iterator

from profiler_daemon import clock, jobs, pods
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.base import Rows
from profiler_daemon.collectors.processes import Process, Task
from profiler_daemon.daemon.requests import Attach
from profiler_daemon.journal.chunks import Batch, Rank, Recent, Track
from profiler_daemon.records import Series
from profiler_daemon.units import SECOND

_OF_HOST = ("host_memory_available_bytes",)

Device = tuple[str, str | None]  # Its kind and its index.
Levels = dict[Device | None, list[tuple[Series, float]]]  # The host's are under None.


@functools.cache
def _boot() -> str:
    with contextlib.suppress(OSError):
        return processes.read("/proc/sys/kernel/random/boot_id").decode()[:8]
    return socket.gethostname()


def key_of(pid: int, started: int) -> str:
    return f"{_boot()}-{pid}-{started}"


def is_running(key: str) -> bool:
    _, pid, _ = key.rsplit("-", 2)
    process = processes.identify(int(pid))
    return process is not None and key_of(process.pid, process.started) == key


def _ancestors(pid: int) -> Iterator[str]:
    with contextlib.suppress(*processes.GONE, IndexError):
        for _ in range(8):
            fields = processes.stat_fields(f"/proc/{pid}/stat")
            yield key_of(pid, int(fields[19]))
            pid = int(fields[1])


def _device_of(series: Series) -> Device | None:
    labels = dict(series.labels)
    return (labels["accelerator"], labels.get("device")) if "accelerator" in labels else None


def shared_levels(rows: Rows | None) -> Levels:
    """Those of one reading that any entry may keep."""
    found: Levels = {}
    for series, value in zip(rows.series, rows.values, strict=True) if rows else ():
        if series.kind == "gauge" and ((device := _device_of(series)) or series.name in _OF_HOST):
            found.setdefault(device, []).append((series, value))
    return found


class Entry:
    def __init__(self, process: Process, task: Task) -> None:
        now, self._offset = time.time_ns(), time.time_ns() - clock.now()
        age = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - process.started * SECOND // os.sysconf("SC_CLK_TCK")
        key = key_of(process.pid, process.started or now)
        self.rank = Rank(key, "", pods.host_name(), task.pids[-1], task.name, now - age * bool(process.started))
        self.rank.ancestors, self.rank.uid, self.rank.last = list(_ancestors(task.parent)), process.owner, now
        self._devices: set[Device] = set()
        self._tracks: dict[Series, Track] = {}
        self._chunk, self._steps = Recent(self._offset), 0
        self.size = 0
        self.identify(Attach())

    def identify(self, identity: Attach) -> None:
        """The ranks of a job with no id share their launcher."""
        rank = self.rank
        rank.job_ids, rank.rank, rank.master_port = identity.job_ids, identity.rank, identity.master_port
        own = rank.ancestors[0] if rank.rank is not None and rank.ancestors else rank.key
        rank.job = jobs.job_id(identity.job_ids) or f"j{zlib.crc32(own.encode()):08x}"

    def add_steps(self, batch: Batch, count: int) -> None:
        self._chunk.steps.append(batch)
        self._steps += count
        self.size += len(batch.start) * (3 + len(batch.details))

    def add_samples(self, data: bytes) -> None:
        self._chunk.samples.append(data)
        self.size += len(data)

    def add_readings(self, own: Rows | None, shared: Levels, when: int) -> None:
        """The levels of its cgroup, of the host, and of the devices that list it, once between two writes."""
        for series, value in zip(own.series, own.values, strict=True) if own else ():
            if device := _device_of(series):
                self._devices.add(device)
            if series.kind == "gauge" and (device or series.scope == "cgroup"):
                self._add(series, value, when)
        for owner in (None, *self._devices) if shared else ():
            for series, value in shared.get(owner, ()):
                self._add(series, value, when)

    def _add(self, series: Series, value: float, when: int) -> None:
        if track := self._tracks.get(series):
            track.values[0] = max(track.values[0], value) if series.unit == "flag" else value
        else:
            labels = {name: text for name, text in series.labels if name not in ("uuid", "pci")}
            self._tracks[series] = Track(
                series.name, series.title, series.unit, labels, None, [when + self._offset], [value]
            )

    def take(self) -> tuple[Recent | None, int]:
        """With the count of its steps."""
        chunk, steps, self._chunk, self._steps, self.size = self._chunk, self._steps, Recent(self._offset), 0, 0
        chunk.tracks, self._tracks = list(self._tracks.values()), {}
        return chunk if chunk.steps or chunk.samples else None, steps
