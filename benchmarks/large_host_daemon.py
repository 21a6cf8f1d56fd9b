"""The daemon, with the events of CPUs that this machine lacks opened on one that it has.

usage: python -m benchmarks.large_host_daemon serve ...

The first CPUs are the real ones. An event of any other is really opened, mapped and read, but is of a kind that never
happens, so each switch and fault is recorded once.
"""

import mmap
import os
import sys
import threading

from profiler_daemon.cli import main
from profiler_daemon.collectors import busy
from profiler_daemon.collectors.perf import abi, access, streams
from profiler_daemon.units import GIB

REAL = sorted(os.sched_getaffinity(0))
# Otherwise the kernel grants a few MiB, since its allowance for each CPU is for the real ones.
CAN_LOCK_ALL = (access.lockable_memory() or GIB) >= GIB
_NEVER_HAPPENS = 8  # PERF_COUNT_SW_EMULATION_FAULTS
_SIDE_RECORDS = abi.TASK | abi.COMM | abi.COMM_EXEC | abi.CONTEXT_SWITCH
_open_event = abi.open_event
_is_silent = {}


def open_event(attr, pid, cpu, *rest, **options):
    is_collector = threading.current_thread().name == "perf"
    if is_collector:  # On a large host, nearly every reading interrupts another CPU.
        os.sched_setaffinity(0, REAL[:1])
    is_silent = cpu >= len(REAL)
    if is_silent or (attr.type == abi.TYPE_HARDWARE and (is_collector or CAN_LOCK_ALL)):
        attr = attr._replace(type=abi.TYPE_SOFTWARE, config=_NEVER_HAPPENS, flags=attr.flags & ~_SIDE_RECORDS)
    fd = _open_event(attr, pid, cpu if cpu < 0 else REAL[min(cpu, len(REAL) - 1)], *rest, **options)
    _is_silent[fd] = is_silent
    return fd


class Ring(streams.Ring):
    def __init__(self, fd, size):
        super().__init__(fd, mmap.PAGESIZE if _is_silent[fd] and not CAN_LOCK_ALL else size)


if __name__ == "__main__":
    abi.open_event, streams.Ring = open_event, Ring
    busy._BUSY *= len(REAL) / os.cpu_count()  # So that ranks and workers count as busy, as they would be there.
    sys.exit(main())
