"""Where a recording waits until it is saved: an unnamed file, so that a long one costs the job no memory."""

import os
import threading
from collections.abc import Iterator

import msgpack

from profiler_daemon import clock, records
from profiler_daemon.client.descriptors import unnamed_file
from profiler_daemon.client.main_thread import Finalizer
from profiler_daemon.errors import ProfilerError
from profiler_daemon.records import Record
from profiler_daemon.units import KIB, MIB

_BLOCK = 64 * KIB  # Each write lets go of the GIL, and taking it back interrupts the job.
_IN_MEMORY = 16 * MIB  # What is kept if the file cannot be written.


class Spool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pack = msgpack.Packer(unicode_errors="replace").pack  # Making one costs more than using it.
        self._size = 0
        self._tail = bytearray()
        self._trouble = ""
        self._lost: tuple[int, int] | None = None  # Since when, and how many rows.
        self._is_sealed = False
        try:
            self._file = unnamed_file()
            Finalizer(self, self._file.close, at_exit=False)  # An exit handler may still want it.
        except OSError as error:
            self._trouble = error.strerror or str(error)

    def add(self, record: Record) -> None:
        with self._lock:
            if self._is_sealed:
                return
            data = self._pack(record)
            if not self._trouble:
                self._tail += data
                if len(self._tail) >= _BLOCK:
                    self._write_tail()
            elif self._lost is None and len(self._tail) + len(data) <= _IN_MEMORY:
                self._tail += data
            else:
                since, rows = self._lost or (clock.now(), 0)
                self._lost = (since, rows + record.get("rows", 0))

    def _write_tail(self) -> None:
        try:
            written = 0
            while written < len(self._tail):
                written += os.pwrite(self._file.fileno(), self._tail[written:], self._size + written)
        except OSError as error:
            self._trouble = error.strerror or str(error)
        else:
            self._size += written
            self._tail.clear()

    def seal(self, last: list[Record]) -> None:
        """Add the client's own records, and take no more."""
        with self._lock:
            self._is_sealed = True
            if self._lost:
                reason = f"the recording could not be stored: {self._trouble}. Set TMPDIR to a folder with room."
                last = [*last, records.gap("storage", self._lost[0], clock.now(), reason, count=self._lost[1])]
            self._tail += b"".join(map(records.pack, last))

    @property
    def size(self) -> int:
        return self._size + len(self._tail)

    def blocks(self) -> Iterator[bytes]:
        if self._size and not self._file.is_open():
            raise ProfilerError("the job closed the file descriptor that held the recording.")
        for offset in range(0, self._size, MIB):
            yield os.pread(self._file.fileno(), min(MIB, self._size - offset), offset)
        yield bytes(self._tail)
