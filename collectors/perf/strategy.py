"""Choosing a tap for a job, and opening it on the threads that exist already."""

import contextlib
from collections.abc import Sequence

from profiler_daemon.collectors.assignment import NO_DESCRIPTORS, Assignment
from profiler_daemon.collectors.base import UnavailableError
from profiler_daemon.collectors.perf import access, heap
from profiler_daemon.collectors.perf.ring_strategies import CpuTap, InheritedTap, RingMemory, Tap, ThreadTap
from profiler_daemon.collectors.perf.streams import Stream
from profiler_daemon.collectors.processes import read_task

_ATTEMPTS = 4
_shared: dict[object, CpuTap] = {}  # Each key holds a watcher, and only that one's thread uses the tap.


def open_tap(job: Assignment, streams: Sequence[Stream], cpus: frozenset[int], *, sampled: bool) -> Tap:
    """A `ThreadTap` comes back empty, and the others cover the whole job.

    With `sampled`, half of the memory that may be locked is left for the sampler's rings.
    """
    heap.keep_freed()
    lockable = access.lockable_memory()
    memory = RingMemory(job.settings.ring_memory, lockable // 2 if lockable and sampled else lockable)
    strategy = job.settings.strategy
    threads = len(job.tree.find())
    fits = (threads + 2) * len(cpus) * len(streams) <= min(job.settings.descriptors, job.spare())
    fits = fits and all(stream.inheritable for stream in streams)
    if job.tree.shedding.is_active:  # Under the others, the threads that are shed would still pay for their records.
        strategy = "thread"
    try:
        if strategy in ("auto", "inherit") and fits and (inherited := _inherit(job, streams, cpus, memory)):
            return inherited
    except PermissionError as error:
        # A CPU's events need no right to the job's threads. Each thread's own would be refused as these were.
        if strategy == "inherit" or access.why_not_host_wide(job.roots.sys):
            raise UnavailableError(access.explain_for_thread(error, job.tree.root.pid)) from error
    if strategy in ("auto", "cpu") and access.why_not_host_wide(job.roots.sys) is None:
        return _share(job, streams, cpus, memory)
    tap = ThreadTap(streams, job.watcher)
    tap.open(threads, memory)
    return tap


def release(tap: Tap) -> None:
    if not tap.listeners:
        tap.close()
        for key in [key for key, shared in _shared.copy().items() if shared is tap]:
            del _shared[key]
        heap.give_back()


def _inherit(job: Assignment, streams: Sequence[Stream], cpus: frozenset[int], memory: RingMemory) -> Tap | None:
    """None if threads are born too fast.

    A thread born while events are being opened may have inherited all, some or none of them. Opening
    it too could count it twice, so start again until one pass sees no such thread.
    """
    for _ in range(_ATTEMPTS):
        with contextlib.ExitStack() as undo:
            tap = InheritedTap(streams, job.watcher)
            undo.callback(tap.close)
            tap.open(sorted(cpus), memory)
            before = job.tree.find()
            for tid in before:
                with contextlib.suppress(ProcessLookupError):
                    tap.follow(tid)
            after = job.tree.find()
            # One that is alive and no longer listed has changed owner, perhaps before its events were opened.
            strangers = any(read_task(before[tid][0], tid) for tid in before.keys() - after.keys())
            if after.items() <= before.items() and not strangers:
                undo.pop_all()
                return tap
    return None


def _share(job: Assignment, streams: Sequence[Stream], cpus: frozenset[int], memory: RingMemory) -> Tap:
    key = (job.watcher, frozenset(streams), cpus)
    if key in _shared:
        _shared[key].drain()  # What it holds is from before this subscription.
    if key not in _shared:
        if job.spare() < 2 * len(cpus) * len(streams):
            raise UnavailableError(NO_DESCRIPTORS)
        tap = CpuTap(streams, job.watcher)
        try:
            tap.open(sorted(cpus), memory)
        except BaseException:
            tap.close()
            raise
        _shared[key] = tap
    return _shared[key]
