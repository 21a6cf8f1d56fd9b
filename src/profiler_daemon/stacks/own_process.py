"""What a capture's reader and a watcher both do: set their own process up, and take the job's answers."""

import ctypes
import gc
import os
import resource
import signal
import struct
from typing import Any

from profiler_daemon.stacks.tree import Tree
from profiler_daemon.units import MICROSECOND

_SCHED_SETATTR, _SLICE = {"x86_64": 314, "aarch64": 274}, 300 * MICROSECOND


def prepare() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # Slurm sends a job's signal, such as a warning of its time limit, to every process. A reader ends with its job.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU):
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()
    _wake_promptly()


def _wake_promptly() -> None:
    """With no CPU spare, it would get one when the job sleeps, and so see too much of that.

    From Linux 6.12, a task that asks for short slices may preempt others. It gets no more CPU time for it.
    """
    if number := _SCHED_SETATTR.get(os.uname().machine):
        policy, nice = os.sched_getscheduler(0), os.getpriority(os.PRIO_PROCESS, 0)
        attributes = struct.pack("=IIQiIQQQ", 48, policy, 0, nice, 0, _SLICE, 0, 0)
        ctypes.CDLL(None).syscall(number, 0, attributes, 0)


def take_answer(tree: Tree, names: dict[tuple[int, int], str], message: list[Any], fd: int | None) -> None:
    """The job's, to `open` or `names`."""
    kind, *values = message
    if kind == "memory" and fd is not None:
        tree.add(values[0], fd)
    elif kind == "memory":
        tree.unread[values[0]] = values[1]
    elif kind == "names":
        names |= {(values[0], tid): name for tid, name in values[1]}
