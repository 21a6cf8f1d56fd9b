"""The kernel's interface, as in include/uapi/linux/perf_event.h."""

import ctypes
import errno
import fcntl
import os
import struct
import time
from typing import NamedTuple

TYPE_HARDWARE, TYPE_SOFTWARE, TYPE_TRACEPOINT, TYPE_HW_CACHE, TYPE_RAW = range(5)
PMU_TYPE_SHIFT = 32
SW_CPU_CLOCK, SW_TASK_CLOCK, SW_PAGE_FAULTS, SW_CONTEXT_SWITCHES, SW_CPU_MIGRATIONS = range(5)
SW_DUMMY = 9

# perf_event_attr's bit field.
DISABLED = 1 << 0
INHERIT = 1 << 1
EXCLUDE_USER = 1 << 4
EXCLUDE_KERNEL = 1 << 5
EXCLUDE_HV = 1 << 6
COMM = 1 << 9
TASK = 1 << 13
WATERMARK = 1 << 14
SAMPLE_ID_ALL = 1 << 18
COMM_EXEC = 1 << 24
USE_CLOCKID = 1 << 25
CONTEXT_SWITCH = 1 << 26
USER_ONLY = EXCLUDE_KERNEL | EXCLUDE_HV

SAMPLE_IP = 1 << 0
SAMPLE_TID = 1 << 1
SAMPLE_TIME = 1 << 2
SAMPLE_READ = 1 << 4
SAMPLE_PERIOD = 1 << 8

FORMAT_TIMES = 0b11  # Time enabled and time running.
FORMAT_GROUP = 1 << 3
FORMAT_LOST = 1 << 4  # Linux 6.0

RECORD_LOST = 2
RECORD_COMM = 3
RECORD_EXIT = 4
RECORD_THROTTLE = 5
RECORD_UNTHROTTLE = 6
RECORD_FORK = 7
RECORD_SAMPLE = 9
RECORD_SWITCH = 14
RECORD_SWITCH_CPU_WIDE = 15
MISC_COMM_EXEC = MISC_SWITCH_OUT = 0x2000
MISC_SWITCH_OUT_PREEMPT = 0x4000

DATA_HEAD = 1024  # Offsets in the first page of a ring.
DATA_TAIL = 1032

FLAG_PID_CGROUP = 1 << 2
_FLAG_FD_CLOEXEC = 1 << 3

MACHINE = os.uname().machine
_SYSCALL = {"x86_64": 298, "aarch64": 241, "riscv64": 241, "ppc64le": 319}.get(MACHINE)
_IOC_NONE = 1 << 29 if MACHINE == "ppc64le" else 0
_ATTR = struct.Struct("=IIQQQQQIIQQQQIiQIHH")  # PERF_ATTR_SIZE_VER5

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_libc.syscall.argtypes = [ctypes.c_long, ctypes.c_char_p, *[ctypes.c_long] * 4]


class Attr(NamedTuple):
    type: int
    config: int
    config1: int = 0
    config2: int = 0
    flags: int = 0
    period: int = 0
    sample_type: int = 0
    read_format: int = 0
    watermark: int = 0

    def with_flags(self, flags: int) -> "Attr":
        return self._replace(flags=self.flags | flags)


def open_event(attr: Attr, pid: int, cpu: int, group: int = -1, flags: int = 0) -> int:
    if _SYSCALL is None:
        raise OSError(errno.ENOSYS, f"perf events are not supported on {MACHINE}")
    # Hardware PMUs reject CLOCK_REALTIME, and all events of a group or a ring must share a clock.
    bits = attr.flags | USE_CLOCKID | (WATERMARK if attr.watermark else 0)
    packed = _ATTR.pack(
        *(attr.type, _ATTR.size, attr.config, attr.period, attr.sample_type, attr.read_format, bits),
        *(attr.watermark, 0, attr.config1, attr.config2, 0, 0, 0, time.CLOCK_MONOTONIC, 0, 0, 0, 0),
    )
    fd: int = _libc.syscall(_SYSCALL, ctypes.create_string_buffer(packed), pid, cpu, group, flags | _FLAG_FD_CLOEXEC)
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return fd


def enable(fd: int) -> None:
    fcntl.ioctl(fd, _IOC_NONE | 0x2400, 0)


def set_output(fd: int, ring_fd: int) -> None:
    fcntl.ioctl(fd, _IOC_NONE | 0x2405, ring_fd)


def close_all(fds: list[int]) -> None:
    """Close and forget, members before their leaders."""
    while fds:
        os.close(fds.pop())
