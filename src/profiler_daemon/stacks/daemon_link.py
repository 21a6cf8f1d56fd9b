"""A watcher's connection to the daemon, which may come late, restart or be stuck."""

import contextlib
import socket
import zlib
from collections.abc import Iterator

import msgpack

from profiler_daemon import records
from profiler_daemon.records import Record
from profiler_daemon.units import KIB

PART = 48 * KIB  # A request holds 64.
_PATIENCE = 2.0


def packed(value: object) -> bytes:
    """As `packing.pack`. That needs msgspec, which the Python of a job under `run` may lack."""
    return zlib.compress(msgpack.packb(value, unicode_errors="replace"), 1)


class DaemonLink:
    def __init__(self, pid: int, pidfd: int | None) -> None:
        self.socket: socket.socket | None = None
        self._pid, self._pidfd = pid, pidfd
        self._unpacker = msgpack.Unpacker()

    def connect(self, path: bytes, identity: Record) -> None:
        self.socket, self._unpacker = socket.socket(socket.AF_UNIX), msgpack.Unpacker()
        self.socket.settimeout(_PATIENCE)
        request = records.pack(records.hello()) + records.pack({"type": "watch", "pid": self._pid, **identity})
        try:
            self.socket.connect(path)
            socket.send_fds(self.socket, [request], [] if self._pidfd is None else [self._pidfd])
        except OSError:
            self.close()

    def send(self, record: Record) -> None:
        try:
            if self.socket:
                self.socket.sendall(records.pack(record))
        except OSError:
            self.close()

    def receive(self) -> Iterator[Record]:
        """Call when the socket is readable."""
        data = b""
        with contextlib.suppress(OSError):
            data = self.socket.recv(PART) if self.socket else b""
        if not data:
            self.close()
        self._unpacker.feed(data)
        yield from self._unpacker

    def close(self) -> None:
        if self.socket:
            self.socket.close()
        self.socket = None
