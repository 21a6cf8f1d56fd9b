"""Choosing a strategy for a job, and opening its rings on the threads that exist already."""

import contextlib
from collections.abc import Sequence

from profiler_daemon.collectors.assignment import NO_DESCRIPTORS, Assignment
from profiler_daemon.collectors.base import UnavailableError
from profiler_daemon.collectors.perf import access, heap
from profiler_daemon.collectors.perf.ring_strategies import CpuRings, InheritedRings, RingMemory, Rings, ThreadRings
from profiler_daemon.collectors.perf.streams import Stream
from profiler_daemon.collectors.processes import read_task

_ATTEMPTS = 4
_shared: dict[object, CpuRings] = {}  # Each key holds a watcher, and only its thread uses those rings.


def open_rings(job: Assignment, streams: Sequence[Stream], cpus: frozenset[int], *, sampled: bool) -> Rings:
    """`ThreadRings` come back empty, and the others cover the whole job.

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
    rings = ThreadRings(streams, job.watcher)
    rings.open(threads, memory)
    return rings


def release(rings: Rings) -> None:
    if not rings.listeners:
        rings.close()
        for key in [key for key, shared in _shared.copy().items() if shared is rings]:
            del _shared[key]
        heap.give_back()


def _inherit(job: Assignment, streams: Sequence[Stream], cpus: frozenset[int], memory: RingMemory) -> Rings | None:
    """None if threads are born too fast.

    A thread born while events are being opened may have inherited all, some or none of them. Opening
    it too could count it twice, so start again until one pass sees no such thread.
    """
    for _ in range(_ATTEMPTS):
        with contextlib.ExitStack() as undo:
            rings = InheritedRings(streams, job.watcher)
            undo.callback(rings.close)
            rings.open(sorted(cpus), memory)
            before = job.tree.find()
            for tid in before:
                with contextlib.suppress(ProcessLookupError):
                    rings.follow(tid)
            after = job.tree.find()
            # One that is alive and no longer listed has changed owner, perhaps before its events were opened.
            strangers = any(read_task(before[tid][0], tid) for tid in before.keys() - after.keys())
            if after.items() <= before.items() and not strangers:
                undo.pop_all()
                return rings
    return None


def _share(job: Assignment, streams: Sequence[Stream], cpus: frozenset[int], memory: RingMemory) -> Rings:
    key = (job.watcher, frozenset(streams), cpus)
    if key in _shared:
        _shared[key].drain()  # What it holds is from before this subscription.
    if key not in _shared:
        if job.spare() < 2 * len(cpus) * len(streams):
            raise UnavailableError(NO_DESCRIPTORS)
        rings = CpuRings(streams, job.watcher)
        try:
            rings.open(sorted(cpus), memory)
        except BaseException:
            rings.close()
            raise
        _shared[key] = rings
    return _shared[key]
