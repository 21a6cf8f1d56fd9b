"""Calls that held the host up for the device's sake, and the idle time that each led to.

A call that waits for the device costs the host its lead. Without it, the host would be ahead by as long as it waited.
So the idle stretches after it are its doing, for as long as that lead would have covered them whole.
"""

import enum
import re
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.device.timeline import HOST_COPIES, Timeline
from profiler_daemon.analysis.profile import BYTES, KIND
from profiler_daemon.analysis.slices import Cover, Slices
from profiler_daemon.formats.arrays import Floats, Ints, Mask
from profiler_daemon.formats.chrome.device_work import Work

SYNC = re.compile(r".*Synchronize")
FREE = re.compile(r"(cuda|hip|cuMem)(Host)?Free(Host)?(_v2)?$")
_ALLOCATION = re.compile(
    r"(cuda|hip)(Ext)?(Host)?(Malloc|Alloc|Free|Register|Unregister)"
    r"|(cu|hip)Mem(Host)?(Alloc|Free|Create|Release|Map|Unmap|SetAccess|Address|Register)"
)
# A smaller copy costs little but its wait, as that of `.item()` does.
_LARGE_COPY_BYTES, _LARGE_COPY_US = 256 * 1024, 25
_SAME_OP_US = 50  # torch makes a blocking copy from an asynchronous one and a sync.
_REFILL_US = 100  # What even a wait of no length costs: its op, and the next launch.


class Stall(enum.IntEnum):
    SYNC = 0
    COPY = 1
    ALLOCATOR = 2


class Stalls(NamedTuple):
    """In order of time."""

    calls: Slices
    kinds: Ints
    copies: Ints  # Indices into the timeline's work, or -1.
    blocks: Mask  # Whether it waits for the device.
    until: Floats  # The end of the idle time that it led to, or its own end.
    cost: Floats  # How long the device was idle from its start until then, or did nothing but its copy.

    def of_kind(self, kind: Stall) -> "Stalls":
        chosen = self.kinds == kind
        return Stalls._make(each[chosen] for each in self)

    @property
    def aftermath(self) -> Slices:
        return Slices(self.calls.ends, self.until, self.calls.names, self.calls.threads)


def find_stalls(timeline: Timeline, stepping_thread: int) -> Stalls:
    calls, work, names = timeline.calls.only(), timeline.work, timeline.trace.names
    is_sync, is_allocation = calls.named(names, SYNC.match), calls.named(names, _ALLOCATION.match)
    is_launch, copies = np.zeros(len(calls), bool), np.full(len(calls), -1)
    is_launch[timeline.launches[timeline.is_launched]] = True
    copied = np.flatnonzero(np.isin(work.column(KIND), HOST_COPIES) & timeline.is_launched)
    copies[timeline.launches[copied]] = copied
    is_copy = (copies >= 0) & calls.named(names, lambda name: "Memcpy" in name)
    copies[~is_copy] = -1

    firsts, seconds = _neighbours(calls, is_sync | is_allocation | is_launch)
    is_pair = is_copy[firsts] & is_sync[seconds] & (calls.starts[seconds] - calls.ends[firsts] < _SAME_OP_US)
    firsts, seconds = firsts[is_pair], seconds[is_pair]
    calls.ends = calls.ends.copy()
    calls.ends[firsts], is_sync[seconds] = calls.ends[seconds], False
    outlasts_copy = (work.column(KIND)[copies] == Work.COPY_TO_HOST) & (calls.ends >= work.ends[copies])
    blocks = is_sync | calls.named(names, FREE.match)
    blocks |= is_copy & (outlasts_copy | calls.named(names, lambda name: "Async" not in name))
    blocks[firsts] = True
    size = work.column(BYTES)[copies]
    is_large = is_copy & np.where(np.isnan(size), work.durs[copies] >= _LARGE_COPY_US, size >= _LARGE_COPY_BYTES)

    # Another thread's call holds the device up only if that thread is the next to launch.
    launches = calls[is_launch]
    next_thread = np.append(launches.threads, -1)[np.searchsorted(launches.starts, calls.starts)]
    chosen = (blocks | is_large | is_allocation) & ((calls.threads == stepping_thread) | (calls.threads == next_thread))
    kinds = np.select([is_allocation, is_large], [Stall.ALLOCATOR, Stall.COPY], Stall.SYNC)[chosen]
    calls, blocks = calls[chosen], blocks[chosen]
    idle, until = Cover(timeline.idle.on_host), calls.ends.copy()
    until[blocks] = _run_dry_until(timeline, idle, calls[blocks])
    copied = copies[chosen]
    beside = Cover(timeline.of_kind(Work.KERNEL)).time(work.starts[copied], work.ends[copied])
    cost = idle.time(calls.starts, until) + (work.durs[copied] - beside) * (kinds == Stall.COPY)
    return Stalls(calls, kinds, copied, blocks, until, cost)


def _neighbours(calls: Slices, chosen: Mask) -> tuple[Ints, Ints]:
    """Each of the chosen calls, and the next of them on its thread."""
    places = np.flatnonzero(chosen)
    places = places[np.argsort(calls.threads[places], kind="stable")]
    is_same = calls.threads[places[:-1]] == calls.threads[places[1:]]
    return places[:-1][is_same], places[1:][is_same]


def _run_dry_until(timeline: Timeline, idle: Cover, waits: Slices) -> Floats:
    # A wait for a collective is one for other ranks, which no lead would have shortened.
    working = Cover(timeline.of_kind(*(each for each in Work if each is not Work.COLLECTIVE)))
    lead = working.time(waits.starts, waits.ends) + _REFILL_US
    is_drained = idle.time(waits.ends - 1, waits.ends + _REFILL_US) > 0
    covered = np.searchsorted(idle.totals[1:], idle.before(waits.ends) + lead, "right")
    until = np.where(is_drained, np.append(-np.inf, idle.ends)[covered], -np.inf)
    found: Floats = np.maximum(np.minimum(until, np.append(waits.starts[1:], np.inf)), waits.ends)
    return found
