"""Hardware counters of each thread, read by the kernel at a fixed period of the thread's CPU time.

A timer leads each group, and every tick writes the group's values to a ring. Two ticks give a rate:
events per nanosecond on a counter. The merge multiplies rates by on-CPU time, which also makes up
for the time that multiplexing kept a group off the PMU.

The events are per thread and not inherited, because inherited ones can be read in samples only from
Linux 6.12 on. A new thread is thus counted from when the daemon sees it.
"""

import contextlib
import mmap
import struct
from array import array
from collections.abc import Sequence

from profiler_daemon import clock, records
from profiler_daemon.collectors.base import Emit, UnavailableError
from profiler_daemon.collectors.perf import abi
from profiler_daemon.collectors.perf.counters import NEVER_RAN, Group, Reading, open_group, read_group
from profiler_daemon.collectors.perf.ring import Ring, split
from profiler_daemon.collectors.perf.ring_strategies import NO_LOCKED_MEMORY
from profiler_daemon.collectors.perf.streams import Loss, LossLedger
from profiler_daemon.units import KIB, SECOND

_FIRST_VALUE = 4  # In a reading, after the member count, the two times and the timer.


def _largest_ring(fd: int, size: int) -> Ring:
    while True:
        with contextlib.suppress(PermissionError):
            return Ring(fd, size)
        size //= 2
        if size < mmap.PAGESIZE:
            raise UnavailableError(NO_LOCKED_MEMORY)


class _SampledGroup:
    def __init__(self, group: Group, tid: int, period: int, emit: Emit) -> None:
        self._tid, self._emit = tid, emit
        self._series = [encoding.series("rate", "thread", accuracy="sampled") for encoding in group]
        self._scales = [encoding.scale for encoding in group]
        self._on_all_cpus = group[0].cpus is None
        self._opened = clock.now()
        self._record = struct.Struct(f"=16xq{_FIRST_VALUE + len(group)}Q")
        self._last: Reading = (0,) * (_FIRST_VALUE + len(group))
        self._ledger = LossLedger()
        user_only = all(encoding.attr.flags & abi.EXCLUDE_KERNEL for encoding in group)
        timer = abi.Attr(
            abi.TYPE_SOFTWARE,
            abi.SW_TASK_CLOCK,
            flags=abi.SAMPLE_ID_ALL | (abi.USER_ONLY if user_only else 0),
            period=period,
            sample_type=abi.SAMPLE_TID | abi.SAMPLE_TIME | abi.SAMPLE_READ,
        )
        self.fds = open_group([timer, *(encoding.attr for encoding in group)], tid, -1)
        needed = self._record.size * SECOND // 4 // period  # Over two polls' worth.
        size = min(1 << needed.bit_length(), 256 * KIB)
        try:
            self._ring = _largest_ring(self.fds[0], size)
        except BaseException:
            abi.close_all(self.fds)
            raise
        self.memory = self._ring.size
        self.shrunk = self.memory < size
        abi.enable(self.fds[0])

    def drain(self, end: int | None = None) -> None:
        """With `end`, also read what was counted since the last tick."""
        data, full = self._ring.take()
        if not data and end is None:
            return
        packed, others = split(data, abi.RECORD_SAMPLE, self._record.size)
        rows = [(row[0], row[1:]) for row in self._record.iter_unpack(packed)]
        for loss in self._ledger.review(others, rows[-1][0] if rows else None, full, None, end is not None):
            self._gap(loss)
        if end is not None and len(reading := read_group(self.fds[0])) == len(self._last):
            rows.append((max([end, *(time for time, _ in rows[-1:])]), reading))
            # On hybrid cores it is normal that a thread never meets one of the PMUs.
            if reading[1] and not reading[2] and self._on_all_cpus:
                self._gap(Loss(self._opened, end, 0, NEVER_RAN))
        times, rates = array("q"), [array("d") for _ in self._series]
        for time, reading in rows:
            if (running := reading[2] - self._last[2]) > 0:
                times.append(time)
                for place, (column, scale) in enumerate(zip(rates, self._scales, strict=True), _FIRST_VALUE):
                    column.append((reading[place] - self._last[place]) * scale / running)
                self._last = reading
        if times:
            for series, column in zip(self._series, rates, strict=True):
                self._emit(records.samples(series, times.tobytes(), self._tid, column.tobytes()))

    def _gap(self, loss: Loss) -> None:
        names = [series.name for series in self._series]
        gap = records.gap("perf", loss.start, loss.end, loss.reason, count=loss.count, series=names, key=self._tid)
        self._emit(records.packet(gap))

    def close(self) -> None:
        self._ring.close()
        abi.close_all(self.fds)


class Sampler:
    def __init__(self, groups: Sequence[Group], period: int, emit: Emit) -> None:
        self._groups, self._period, self._emit = groups, period, emit
        self._threads: dict[int, list[_SampledGroup]] = {}
        self.shrunk = False  # Whether the limit on locked memory made a ring smaller.
        self.memory = 0
        self.names = list(dict.fromkeys(encoding.name for group in groups for encoding in group))
        self.cost = sum(len(group) + 2 for group in groups)  # Descriptors for one thread. A ring holds one.

    def descriptors(self) -> int:
        return self.cost * len(self._threads)

    def follows(self, tid: int) -> bool:
        return tid in self._threads

    def follow(self, tid: int) -> None:
        opened = self._threads[tid] = []
        try:
            for group in self._groups:
                opened.append(_SampledGroup(group, tid, self._period, self._emit))
                self.shrunk |= opened[-1].shrunk
                self.memory += opened[-1].memory
        except (OSError, UnavailableError):
            self.forget(tid)
            raise

    def drain(self, final: bool = False) -> None:
        end = clock.now() if final else None
        for groups in self._threads.values():
            for group in groups:
                group.drain(end)

    def forget(self, tid: int, end: int | None = None) -> None:
        """With `end`, emit its last samples first."""
        for group in self._threads.pop(tid, ()):
            if end is not None:
                group.drain(end)
            group.close()
            self.memory -= group.memory

    def close(self) -> None:
        for tid in list(self._threads):
            self.forget(tid)
