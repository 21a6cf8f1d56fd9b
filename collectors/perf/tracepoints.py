"""The kernel's tracepoints, which tracefs names and numbers."""

import os
import re
from pathlib import Path

from profiler_daemon import pods
from profiler_daemon.collectors.base import UnavailableError
from profiler_daemon.errors import closest

# A vendor's EVENT:MASK is told from these by its capitals. Neither part can leave the folder that it is joined to.
NAME = re.compile(r"[a-z0-9][a-z0-9_-]*:\w[\w-]*", re.ASCII)
NOT_MOUNTED = "tracefs is not mounted."
ROOT_ONLY = "only root can read tracefs."
MOUNT = pods.remedy(
    "Run `sudo mount -t tracefs nodev /sys/kernel/tracing`.",
    "Mount the node's /sys/kernel/tracing read-only in the daemon's pod.",
)
SHARE = "Let the service's group read it: `sudo mount -o remount,mode=750,gid=profiler-daemon /sys/kernel/tracing`."

# These hook every kernel function, or every change of the interrupt flag, for all tasks.
_HOST_SLOWING = ("ftrace", "preemptirq")
_WAITS = {f"sched:sched_stat_{what}" for what in ("runtime", "wait", "sleep", "iowait", "blocked")}
_WAKE_UPS = {f"sched:sched_{what}" for what in ("waking", "wakeup", "wakeup_new")}


def counts_time(name: str) -> bool:
    """Whether each occurrence adds its length in nanoseconds to a counter, and not one."""
    return name in _WAITS


def reaches_its_subject(name: str) -> bool:
    """Whether the kernel also hands each occurrence to the events of the task that it is about, if bound to a CPU."""
    return name in _WAITS or name in _WAKE_UPS


def find_folder(sys: Path) -> Path:
    """tracefs's `events`."""
    closed = False
    for mount in ("kernel/tracing", "kernel/debug/tracing"):
        try:
            os.close(os.open(sys / mount / "events", os.O_RDONLY | os.O_DIRECTORY))
        except PermissionError:
            closed |= "debug" not in mount  # debugfs is closed whether or not tracefs lies under it.
        except FileNotFoundError:
            continue
        else:
            return sys / mount / "events"
    raise UnavailableError(f"{ROOT_ONLY} {SHARE}" if closed else f"{NOT_MOUNTED} {MOUNT}")


def number(name: str, sys: Path) -> int:
    if not NAME.fullmatch(name):
        raise UnavailableError("a tracepoint is named like sched:sched_switch.")
    subsystem, _, event = name.partition(":")
    if subsystem in _HOST_SLOWING:
        raise UnavailableError(f'"{subsystem}" events slow every task on the host. Use `perf` as root for them.')
    folder = find_folder(sys)
    try:
        return int((folder / subsystem / event / "id").read_text())
    except PermissionError:
        raise UnavailableError(f"{ROOT_ONLY} {SHARE}") from None
    except (FileNotFoundError, NotADirectoryError):
        guess = _guess(folder, subsystem, event)
        hint = f'Did you mean "{guess}"?' if guess else "Run `profiler-daemon events --all` for the full list."
        raise UnavailableError(f"this kernel has no such tracepoint. {hint}") from None


def names(sys: Path) -> list[str]:
    folder = find_folder(sys)
    return [f"{subsystem}:{event}" for subsystem in _subsystems(folder) for event in _folders(folder / subsystem)]


def _guess(folder: Path, subsystem: str, event: str) -> str | None:
    """One part at a time: comparing with every tracepoint would hold up the daemon's loop."""
    nearest = closest(subsystem, _subsystems(folder))
    found = nearest and closest(event, _folders(folder / nearest))
    return f"{nearest}:{found}" if found else None


def _subsystems(folder: Path) -> list[str]:
    return [name for name in _folders(folder) if name not in _HOST_SLOWING]


def _folders(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in entries if entry.is_dir())
    except (FileNotFoundError, PermissionError):  # Its module was unloaded, or it is root's alone.
        return []
