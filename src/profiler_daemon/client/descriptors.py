"""File descriptors that we hold inside a job, which may close them all and open its own files under their numbers."""

import errno
import fcntl
import os
import resource
import tempfile

from profiler_daemon.client.job_signals import ignoring

# A new file gets the lowest free number. So up here, the job's next file does not take the place of ours between a
# check and a use. The job's own files also get the numbers that they would have had without us.
_LOWEST = 256


class Descriptor:
    def __init__(self, fd: int) -> None:
        """Takes `fd` over."""
        if resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= 2 * _LOWEST:
            with ignoring(OSError):
                fd, low = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _LOWEST), fd
                os.close(low)
        self.number = fd  # Unchecked. It is -1 once it is known to be closed.
        self._file = _file_of(fd)

    def is_open(self) -> bool:
        if self.number >= 0 and _file_of(self.number) != self._file:
            self.number = -1
        return self.number >= 0

    def fileno(self) -> int:
        if not self.is_open():
            raise OSError(errno.EBADF, "the job has closed our file descriptor")
        return self.number

    def close(self) -> None:
        if self.is_open():
            fd, self.number = self.number, -1
            os.close(fd)


def unnamed_file() -> Descriptor:
    """In TMPDIR. Python's own file objects would close their number, whoever holds it by then."""
    fd, path = tempfile.mkstemp(prefix="profiler-daemon-")
    os.unlink(path)
    return Descriptor(fd)


def _file_of(fd: int) -> tuple[int, int] | None:
    with ignoring(OSError):
        found = os.fstat(fd)
        return found.st_dev, found.st_ino
    return None
