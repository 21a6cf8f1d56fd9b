"""The kinds of record that are taken from the kernel, and all that one kind's rings hold, decoded."""

import functools
import os
import struct
from array import array
from collections.abc import Iterable
from typing import NamedTuple

from profiler_daemon import clock
from profiler_daemon.collectors.perf import abi, access
from profiler_daemon.collectors.perf.encoding import Encoding
from profiler_daemon.collectors.perf.ring import Other, Ring, column, split
from profiler_daemon.collectors.perf.tid_filter import select
from profiler_daemon.records import BLOCKED, ON_CPU, RUNNABLE, THREAD_STATE
from profiler_daemon.units import KIB, MIB

TASKS = "tasks"
_THROTTLED = "the kernel throttled sampling. Raise kernel.perf_event_max_sample_rate."
_OVERFLOWED = "a ring buffer overflowed. Raise `ulimit -l` or collectors.perf.ring_memory, or count fewer events."
_STAMP = abi.SAMPLE_TID | abi.SAMPLE_TIME
_STATE_OF_MISC = bytes(
    ON_CPU if not high << 8 & abi.MISC_SWITCH_OUT else RUNNABLE if high << 8 & abi.MISC_SWITCH_OUT_PREEMPT else BLOCKED
    for high in range(256)
)


class Stream(NamedTuple):
    """Each has rings of its own, so that its records are of one size and a storm of one loses none of another."""

    name: str
    attr: abi.Attr
    ring_size: int
    inheritable: bool = True  # False if inherited events would record an occurrence twice.


TASK_STREAM = Stream(TASKS, access.DUMMY.with_flags(abi.TASK | abi.COMM | abi.COMM_EXEC), 128 * KIB)
SWITCH_STREAM = Stream(THREAD_STATE, access.DUMMY.with_flags(abi.CONTEXT_SWITCH), MIB)


def stamped(encoding: Encoding, period: int = 1) -> Stream:
    """Each record of a software event stands for `period` of them. A tracepoint's stands for one."""
    attr = encoding.attr._replace(period=1)
    if attr.type != abi.TYPE_TRACEPOINT:
        return Stream(encoding.name, attr._replace(period=period), 2 * MIB)
    from profiler_daemon.collectors.perf.tracepoints import reaches_its_subject

    # Unless asked for the period, the kernel writes a record for each nanosecond that sched_stat_runtime adds.
    attr = attr._replace(sample_type=abi.SAMPLE_PERIOD)
    return Stream(encoding.name, attr, 2 * MIB, inheritable=not reaches_its_subject(encoding.name))


@functools.cache
def _lost_format() -> int:
    return 0 if access.attempt(access.DUMMY._replace(read_format=abi.FORMAT_LOST)) else abi.FORMAT_LOST


def attr_of(stream: Stream, flags: int = 0, ring_size: int = 0) -> abi.Attr:
    """With `ring_size`, for the event that is to own the ring."""
    # A new thread is news at once. Other records wait until the ring is a quarter full.
    watermark = min(ring_size, 1) if stream.name == TASKS else ring_size // 4
    return stream.attr.with_flags(flags | abi.DISABLED | abi.SAMPLE_ID_ALL)._replace(
        sample_type=stream.attr.sample_type | _STAMP, read_format=_lost_format(), watermark=watermark
    )


class Loss(NamedTuple):
    start: int
    end: int
    count: int | None  # type: ignore[assignment]
    reason: str


class Batch(NamedTuple):
    """Each ring's records in turn, so the times are not in order."""

    stream: str
    tids: "array[int]"
    times: "array[int]"
    values: "array[int] | None"  # None: each record counts one.
    others: list[Other]
    losses: list[Loss]
    start: int = 0  # No time is outside these two.
    end: int = 0

    def only(self, mask: bytes) -> "Batch":
        tids, times, *values = select([each for each in (self.tids, self.times, self.values) if each is not None], mask)
        return self._replace(tids=tids, times=times, values=values[0] if values else None)


def _layout(stream: Stream, cpu_wide: bool) -> tuple[int, int, int]:
    """The type and size of its usual record, and where that has the thread's id. The time follows."""
    if stream.name == THREAD_STATE:
        # A CPU-wide switch record names the other task first.
        return (abi.RECORD_SWITCH_CPU_WIDE, 32, 20) if cpu_wide else (abi.RECORD_SWITCH, 24, 12)
    return abi.RECORD_SAMPLE, 32 if stream.attr.sample_type & abi.SAMPLE_PERIOD else 24, 12


def decode(stream: Stream, data: bytes, cpu_wide: bool = False) -> Batch:
    kind, size, at = _layout(stream, cpu_wide)
    packed, others = split(data, kind, size)
    values = array("B", packed[5::size].translate(_STATE_OF_MISC)) if stream.name == THREAD_STATE else None
    return Batch(stream.name, column(packed, size, at, "I"), column(packed, size, at + 4, "q"), values, others, [])


class LossLedger:
    """Turns the kernel's several ways of admitting a loss into losses that are each counted once."""

    def __init__(self) -> None:
        self._whole_until = clock.now()
        self._full_since: int | None = None
        self._throttled_since: int | None = None
        self._announced = self._counted = 0

    def review(
        self, others: list[Other], latest: int | None, full: bool, total: int | None, final: bool = False
    ) -> list[Loss]:
        """`latest` is the time of the newest record, and `total` the kernel's count of lost ones, if it was read."""
        losses = []
        for other in others:
            if other.type == abi.RECORD_LOST:
                self._announced += int.from_bytes(other.body[8:16], "little")
            elif other.type == abi.RECORD_THROTTLE:
                self._throttled_since = other.time
            elif other.type == abi.RECORD_UNTHROTTLE and self._throttled_since is not None:
                losses.append(Loss(self._throttled_since, other.time, None, _THROTTLED))
                self._throttled_since = None
        if final and self._throttled_since is not None:
            losses.append(Loss(self._throttled_since, clock.now(), None, _THROTTLED))
            self._throttled_since = None
        before = self._whole_until
        self._whole_until = latest or before
        new = max(self._announced, total or 0) - self._counted
        # A full ring may hold no LOST record. Before Linux 6.0 the count comes with the next record.
        if new > 0 or (full and total is None):
            start = self._full_since or (self._whole_until if full else before)
            losses.append(Loss(start, clock.now(), new if new > 0 else None, _OVERFLOWED))
            self._counted += max(new, 0)
        self._full_since = self._whole_until if full and total is None else None
        return losses


class StreamRing:
    """One stream's ring on one CPU or thread, with the events that write to it."""

    def __init__(self, stream: Stream, owner: int, size: int) -> None:
        self.stream = stream
        self.fds = [owner]
        self._ledger = LossLedger()
        try:
            self._ring = Ring(owner, size)
        except OSError:
            os.close(owner)
            raise
        self.is_empty, self.take = self._ring.is_empty, self._ring.take

    def losses(self, others: list[Other], latest: int | None, full: bool, final: bool) -> list[Loss]:
        # Reading an event interrupts its thread, so ask for the count of lost records only when it matters.
        total = self._lost() if (full or final) and _lost_format() else None
        return self._ledger.review(others, latest, full, total, final)

    def _lost(self) -> int:
        return sum(struct.unpack("=QQ", os.read(fd, 16))[1] for fd in self.fds)

    def close(self) -> None:
        access.before_closing(self.stream.attr)
        self._ring.close()
        abi.close_all(self.fds)


def take_batch(rings: Iterable[StreamRing], cpu_wide: bool, final: bool) -> Batch | None:
    """Of one stream's rings. They are decoded together, so that hundreds cost little more than one."""
    taken = [(ring, *ring.take()) for ring in rings if final or not ring.is_empty()]
    if not taken:
        return None
    stream = taken[0][0].stream
    batch = decode(stream, b"".join([data for _, data, _ in taken]), cpu_wide)
    kind, size, _ = _layout(stream, cpu_wide)
    row, edges = 0, list[int]()
    for ring, data, full in taken:
        packed, others = split(data, kind, size) if batch.others else (data, [])
        latest = others[-1].time if others else 0
        if packed:
            first, row = row, row + len(packed) // size
            edges += batch.times[first], batch.times[row - 1]
            latest = max(latest, edges[-1])
        batch.losses.extend(ring.losses(others, latest or None, full, final))
    return batch._replace(start=min(edges), end=max(edges)) if edges else batch
