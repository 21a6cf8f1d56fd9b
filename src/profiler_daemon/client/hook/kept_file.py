"""A file in /proc or /sys that each step reads, in microseconds."""

import os
from pathlib import Path

from profiler_daemon.client.descriptors import Descriptor
from profiler_daemon.client.job_signals import ignoring, is_own


class KeptFile:
    def __init__(self, path: str | Path, size: int = 400) -> None:
        self.path, self._size = path, size
        self._descriptor: Descriptor | None = None
        with ignoring(OSError):
            self._descriptor = Descriptor(os.open(path, os.O_RDONLY))

    def read(self) -> bytes:
        """Empty if it cannot be read. A check of the descriptor would cost each step, and `pread` changes no file."""
        try:
            return os.pread(self._descriptor.number, self._size, 0) if self._descriptor else b""
        except OSError as error:
            if not is_own(error):
                raise
            return b""

    def was_closed(self) -> bool:
        return self._descriptor is not None and not self._descriptor.is_open()

    def close(self) -> None:
        if self._descriptor:
            self._descriptor.close()
