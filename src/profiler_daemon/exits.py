"""How a process that is not our child has ended."""

import contextlib
import fcntl
import struct

_GET_INFO, _WITH_EXIT = 0xC040FF0B, 8  # PIDFD_GET_INFO and PIDFD_INFO_EXIT, from Linux 6.15.
_INFO = struct.Struct("=Q52xi")


def wait_status(pidfd: int, pid: int) -> int | None:
    """As waitpid gives it. A zombie shows it to its owner. Once that is reaped, only a recent kernel keeps it."""
    with contextlib.suppress(OSError):
        mask, status = _INFO.unpack(fcntl.ioctl(pidfd, _GET_INFO, _INFO.pack(_WITH_EXIT, 0)))
        if mask & _WITH_EXIT:
            return int(status)
    return zombie_status(pid)


def zombie_status(pid: int) -> int | None:
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b") ")[2].split()
        if fields[0] == b"Z" and fields[32] == b"1":  # Whoever may not see the status gets 0 in both fields.
            return int(fields[49])
    return None
