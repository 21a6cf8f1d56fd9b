"""Whether the unit's capabilities are enough on the running kernel."""

import contextlib
import ctypes
import errno
import os
from pathlib import Path

from profiler_daemon.collectors.perf import access

_CAPABILITY_VERSION_3 = 0x20080522
_NEEDS_PTRACE = 3  # An exit status.


def why_sys_admin() -> str | None:
    """None if CAP_PERFMON opens perf events here."""
    # Asked of the kernel and not of its version, since distributions backport the capability.
    with contextlib.suppress(OSError):
        if int(Path("/proc/sys/kernel/cap_last_cap").read_text()) < access.CAPABILITIES["CAP_PERFMON"]:
            return "this kernel has no CAP_PERFMON, which came with Linux 5.8"
    level = access.paranoid_level()
    if level is not None and level > 2:
        return f"kernel.perf_event_paranoid is {level}, and above 2 Debian's and Ubuntu's kernels ignore CAP_PERFMON"
    if needs_ptrace():
        return "this kernel opens perf events on another user's process only with CAP_SYS_PTRACE"
    return None


def needs_ptrace() -> bool:
    """For root. Whether events on another user's process need CAP_SYS_PTRACE, as they do before Linux 5.9.

    A child gives it up and tries its parent. The kernel guards a process with more capabilities as it does another
    user's.
    """
    parent = os.getpid()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == _NEEDS_PTRACE
    status = 0
    try:
        if access.attempt(access.DUMMY, parent) is None:
            _drop(access.CAPABILITIES["CAP_SYS_PTRACE"])
            error = access.attempt(access.DUMMY, parent)
            status = _NEEDS_PTRACE if error and error.errno == errno.EACCES else 0
    finally:
        os._exit(status)


def _drop(capability: int) -> None:
    libc = ctypes.CDLL(None)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()  # Effective, permitted and inheritable, for capabilities 0 to 31 and then the rest.
    if libc.capget(header, sets) == 0:
        for index in range(3):
            sets[capability // 32 * 3 + index] &= ~(1 << capability % 32)
        libc.capset(header, sets)
