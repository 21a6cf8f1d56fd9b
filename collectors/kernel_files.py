"""A collector's files in /proc and /sys, which can be copied now and parsed later.

After a sleep the caches are cold, and parsing a file costs several times as much as reading it. So while no
subscriber is in a hurry, the files are only copied at each interval, and the copies are parsed together.
"""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator

from profiler_daemon import clock
from profiler_daemon.files import read_kernel_file

WHOLE = 1 << 24
_MOST_OPEN = 128
_MOST_COPIES = 50  # Of a collector that has hung.

Copy = dict[str, bytes | int]  # By path: the text, or an errno.


class KernelFiles:
    def __init__(self, keeps_open: bool = False) -> None:
        """Unless it `keeps_open`, files are open only from one copy to the next reading."""
        self._keeps_open = keeps_open
        self._lock = threading.Lock()
        self._open: dict[str, int] = {}
        self._changing: dict[str, int] = {}  # What the last reading read, and how much of each.
        self._steady: Copy = {}
        self._copies: list[tuple[int, Copy]] = []
        self._parsed: Copy | None = None
        self._read_at = 0

    @property
    def is_copy(self) -> bool:
        """Whether `read` now answers from a copy."""
        return self._parsed is not None

    def read(self, path: str, most: int = WHOLE, is_steady: bool = False) -> bytes:
        """A file that `is_steady` is not copied: it stands as at the last reading."""
        if self._parsed is not None:
            found = self._parsed.get(path, errno.ENOENT)
        else:
            found = self._fetch(path, most, self._keeps_open)
            if is_steady or isinstance(found, int):
                self._steady[path] = found
            else:
                self._changing[path] = most
        if isinstance(found, int):
            raise OSError(found, os.strerror(found), path)
        return found

    def copy(self, spacing: int) -> None:
        """From any thread. It does nothing during a reading, or within `spacing` of one."""
        if self._lock.acquire(blocking=False):
            try:
                if (
                    self._changing
                    and (now := clock.now()) - self._read_at >= spacing
                    and len(self._copies) < _MOST_COPIES
                ):
                    copy = {path: self._fetch(path, most, True) for path, most in self._changing.items()}
                    self._copies.append((now, copy))
            finally:
                self._lock.release()

    @contextlib.contextmanager
    def reading(self, spacing: int) -> Iterator[Iterator[int]]:
        """Gives each copy's time, while `read` answers from that copy. After the last, it reads the files themselves.

        A copy from within `spacing` of now is left out, since a rate over so short a time would be noise.
        """

        def times() -> Iterator[int]:
            copies, self._copies, self._read_at = self._copies, [], clock.now()
            for time, copy in copies:
                if self._read_at - time >= spacing:
                    self._parsed = self._steady | copy
                    yield time
            self._parsed, self._changing, self._steady = None, {}, {}
            if not self._keeps_open:
                self._close()

        with self._lock:
            yield times()

    def forget_copies(self) -> None:
        """No more are made until after the next reading."""
        with self._lock:
            self._changing, self._copies = {}, []
            if not self._keeps_open:
                self._close()

    def close(self) -> None:
        with self._lock:
            self._changing, self._copies = {}, []
            self._close()

    def _close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def _fetch(self, path: str, most: int, keeps_open: bool) -> bytes | int:
        try:
            if (fd := self._open.get(path)) is None:
                if not keeps_open or len(self._open) >= _MOST_OPEN:
                    return read_kernel_file(path)
                fd = self._open[path] = os.open(path, os.O_RDONLY)
            data = part = os.pread(fd, min(most, 16384), 0)
            while len(part) > 2048 and len(data) < most:  # A file of many records may stop short of the page.
                part = os.pread(fd, 16384, len(data))
                data += part
            return data
        except OSError as error:
            return error.errno or errno.EIO
