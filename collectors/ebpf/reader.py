"""The attached program's maps: who is followed, and the events, sorted by thread."""

import contextlib
import os
import struct
from array import array
from collections import defaultdict
from typing import Any

from profiler_daemon import clock
from profiler_daemon.collectors.ebpf import kernel
from profiler_daemon.collectors.ebpf.batch import Batch, Order, Seen, Who
from profiler_daemon.collectors.ebpf.cache import Program

# As in waits.c. An event follows the ring's header.
_EVENT = struct.Struct("=8xQQII32s32s")
_WHO = struct.Struct("=III4x16s")
_BLOCK_IO, _MISSED = 5, 6
_NEW_THREAD = struct.pack("=16xII", _MISSED, True)  # It may be asleep.


class Reader:
    def __init__(self, program: Program) -> None:
        maps = kernel.load(program, os.stat("/proc/self/ns/pid").st_ino)
        self._threads, self._dropped = maps["threads"], maps["drops"]
        self._ring = kernel.Ring(maps["events"], _EVENT.size - 8)
        self.alarm = maps["events"].fd  # It has an edge when the ring should be read.
        self._serial = self._drops = self._refused = 0
        self._read_at = clock.now()

    def obey(self, order: Order) -> None:
        self._serial = order.serial
        for tid in order.forget:
            with contextlib.suppress(FileNotFoundError):  # It has exited.
                self._threads.delete(tid)
        for tid in order.follow:
            try:
                self._threads.put(tid, _NEW_THREAD, only_new=True)
            except FileExistsError:  # It was born to a followed thread.
                pass
            except OSError:  # The map is full.
                self._refused += 1

    def read(self) -> Batch:
        start, self._read_at = self._read_at, clock.now()
        by_thread = defaultdict(list)
        for event in _EVENT.iter_unpack(self._ring.take()):
            by_thread[event[2]].append(event)
        before, self._drops = self._drops, struct.unpack("=Q", self._dropped.get(0))[0] + self._refused
        threads = {tid: _sort_out(events) for tid, events in by_thread.items()}
        return Batch(self._serial, start, self._read_at, self._drops - before, threads)


def _sort_out(events: list[tuple[Any, ...]]) -> Seen:
    wake_times, reasons, block_io, missed = array("q"), bytearray(), [], []
    wakers: dict[bytes, list[int]] = defaultdict(list)
    holders: dict[bytes, list[int]] = defaultdict(list)
    for time, since, _, reason, waker, holder in events:
        if reason == _BLOCK_IO:
            block_io.append((since, time))
            continue
        if reason == _MISSED:
            missed.append((since, time))
            continue
        holders[holder].append(time)
        if since:
            wake_times.append(since)
            reasons.append(reason)
            wakers[waker].append(since)
    return Seen(wake_times.tobytes(), bytes(reasons), _named(wakers), _named(holders), block_io, missed)


def _named(times_by_task: dict[bytes, list[int]]) -> list[tuple[Who, bytes]]:
    found = []
    for packed, times in times_by_task.items():
        kind, pid, tid, name = _WHO.unpack(packed)
        if kind:
            who = Who(kind, pid, tid, name.partition(b"\0")[0].decode(errors="replace"))
            found.append((who, array("q", times).tobytes()))
    return found
