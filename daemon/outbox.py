"""A client's queue. Sampling never waits for a client: what does not fit becomes a gap."""

import os
import socket
import sys
from collections import deque
from collections.abc import Callable

import msgpack

from profiler_daemon import jobs, records
from profiler_daemon.daemon import losses
from profiler_daemon.records import Packet
from profiler_daemon.units import KIB, MIB

_RESERVE = 4 * MIB  # For the records that give the others their meaning, and so cannot be dropped.
_JOINED = 64 * KIB
_TOO_SLOW = "the client did not read fast enough"


class Outbox:
    def __init__(self, room: Callable[[], int]) -> None:
        """`room` says how many more bytes may be queued. It is negative past the limit."""
        self.size = 0
        self.is_hopeless = False
        self._room = room
        self._chunks: deque[bytearray | memoryview] = deque()
        self._files: dict[int, int] = {}  # By the id of the chunk that each is sent with.
        self._declared: set[int] = set()
        # Rows, start and end. Steps are under their job's pid, and all else is under None.
        self._dropped: dict[int | None, tuple[int, int, int]] = {}

    def put(self, packet: Packet) -> None:
        # A client with an empty queue keeps up, and is not to suffer for others that do not.
        tight = self.size > _JOINED and len(packet.data) > self._room()
        if packet.rows and tight:
            self._drop(packet)
            return
        if tight and self.size > _RESERVE and self._room() < -_RESERVE:
            self.is_hopeless = True
            return
        # Before any other record, since a `clock` record says that all before it was delivered or is in a gap.
        while self._dropped:
            pid, (rows, start, end) = self._dropped.popitem()
            if pid is None:
                self._append(records.pack(records.gap("queue", start, end, _TOO_SLOW, count=rows)))
            else:
                self.append(losses.span_gap(jobs.STEP, pid, rows, start, end, _TOO_SLOW))
        self.append(packet)

    def _drop(self, packet: Packet) -> None:
        if not losses.is_gap(packet):  # Its rows were counted where they were lost.
            losses.LOST["queue"] += packet.rows
        pid = msgpack.unpackb(packet.data)["pid"] if packet.series == (jobs.STEP,) else None
        rows, start, end = self._dropped.get(pid, (0, packet.start, packet.end))
        self._dropped[pid] = (rows + packet.rows, min(start, packet.start), max(end, packet.end))

    def append(self, packet: Packet) -> None:
        """Whatever the room."""
        for series in packet.series:
            if series.id not in self._declared:
                self._declared.add(series.id)
                self._append(records.pack(series.record()))
        self._append(packet.data)

    def append_file(self, data: bytes, fd: int) -> None:
        """The descriptor is the outbox's to close."""
        self.size += len(data)
        self._chunks.append(memoryview(data))
        self._files[id(self._chunks[-1])] = fd

    def close(self) -> None:
        self._chunks.clear()
        self.size = 0
        while self._files:
            os.close(self._files.popitem()[1])

    def _append(self, data: bytes) -> None:
        self.size += len(data)
        last = self._chunks[-1] if self._chunks else None
        if isinstance(last, bytearray) and len(last) + len(data) <= _JOINED:
            last += data
        elif data:
            self._chunks.append(bytearray(data) if len(data) < _JOINED else memoryview(data))

    def send(self, connection: socket.socket) -> None:
        """Send what the socket takes without blocking."""
        while self._chunks:
            fd = self._files.get(id(self._chunks[0]))
            rights = [] if fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fd.to_bytes(4, sys.byteorder))]
            try:
                sent = connection.sendmsg([self._chunks[0]], rights, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            if fd is not None:
                os.close(self._files.pop(id(self._chunks[0])))
            self.size -= sent
            chunk = self._chunks.popleft()
            if sent < len(chunk):
                self._chunks.appendleft(memoryview(chunk)[sent:])
                return
