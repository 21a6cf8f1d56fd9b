"""How a process that is not our child has ended, and the words for any process's end."""

import contextlib
import fcntl
import signal
import struct

from profiler_daemon import proc_stat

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
    _, fields = proc_stat.read(pid)
    with contextlib.suppress(IndexError):
        # Whoever may not see the status gets 0 in its place, and in that of wchan.
        if fields[proc_stat.STATE] == b"Z" and fields[proc_stat.WCHAN] == b"1":
            return int(fields[proc_stat.EXIT_STATUS])
    return None


def ended_by_signal(number: int | None) -> str:
    name = signal.strsignal(number) if number is not None and 0 < number < signal.NSIG else None
    return f"ended by signal {number}" + f" ({name})" * bool(name)


def exited(status: int | None) -> str:
    return "exited" if status is None else f"exited with status {status}"
