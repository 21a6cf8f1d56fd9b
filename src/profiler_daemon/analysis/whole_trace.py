"""What splitting moments needs of the whole trace, worked out once for all of its windows."""

import re

import numpy as np

from profiler_daemon.analysis.device.activity import Activity
from profiler_daemon.analysis.device.stalls import Stall
from profiler_daemon.analysis.profile import IS_RANGE, Profile, Role
from profiler_daemon.analysis.slices import Slices
from profiler_daemon.analysis.states import States, total_time
from profiler_daemon.analysis.traced import Traced
from profiler_daemon.formats.arrays import Mask

_SYNC = re.compile(r".*Synchronize|(cuda|hip|cu)Memcpy(2D|3D|DtoH|HtoD|DtoD|WithStream)?(_v2)?$")
_HELPER = re.compile(r"pt_|gloo|cuda|NCCL|jemalloc|Thread-")  # Threads that take no share of an op.
_LEAST_POOL_SHARE = 0.1


class WholeTrace:
    """`own`, `others`, `workers` and `pool` hold the states of threads. `groups` and `spans` hold slices, by name."""

    def __init__(self, traced: Traced) -> None:
        self.traced, self.trace, profile, ops = traced, traced.trace, traced.profile, traced.ops
        self.thread = traced.marked.thread
        self.ops = ops.only(IS_RANGE)
        self.spans = {each.name: profile.spans_of(each.name).only() for each in profile.spans}
        self._matches: dict[re.Pattern[str], Mask] = {}
        self.groups = {f"phase {name}": each for name, each in traced.phases.items()}
        times = traced.code.samples.times
        # Only their edges are used. With samples, these give each one cells of its own.
        self.groups["pieces"] = (
            Slices.between(*[(times[1:] + times[:-1]) / 2] * 2) if len(times) else traced.code.frames.pieces
        )
        if traced.device:
            self.groups |= _of_device(traced.device)
        else:  # Without kernels, only these calls say that the device had work.
            self.groups["syncs"] = self.named(self.trace.of_pid(self.trace.calls, traced.pid).only(), _SYNC)
        self.own = profile.states_of(traced.pid, traced.tid)
        launchers = self.groups.get("on_host", Slices()).threads
        with_ops = np.union1d(ops.threads[ops.column(IS_RANGE) == 0], launchers[launchers >= 0]).tolist()
        self.others = {each: profile.states_of(*self.trace.threads[each]) for each in with_ops if each != self.thread}
        self.workers = [each.states for each in profile.threads_of(Role.DATALOADER_WORKER)]
        # A GPU job's ops only launch. Its busy threads are NCCL's, which spin and have no name of their own.
        threads: set[tuple[object, object]] = {self.trace.threads[each] for each in np.unique(ops.threads)}
        threads |= {each[:2] for each in profile.stacks.names} if profile.stacks else set()  # Nor are Python's in it.
        self.pool = [] if traced.device else self._pool(profile, threads)

    def _pool(self, profile: Profile, with_ops: set[tuple[object, object]]) -> list[States]:
        """The threads that share the work of CPU ops. They have no ops of their own, and use much CPU."""
        pid, always = self.trace.threads[self.thread][0], (np.array([-np.inf]), np.array([np.inf]))
        least = max(_LEAST_POOL_SHARE * total_time(self.own, "on_cpu", *always)[0], 1)
        return [
            each.states
            for each in profile.threads
            if each.owner.pid == pid and (pid, each.tid) not in with_ops
            if (each.is_main or not _HELPER.match(each.name)) and total_time([each.states], "on_cpu", *always) >= least
        ]

    def named(self, slices: Slices, pattern: re.Pattern[str]) -> Slices:
        if pattern not in self._matches:
            self._matches[pattern] = np.array([bool(pattern.match(name)) for name in self.trace.names], bool)
        return slices[self._matches[pattern][slices.names]]


def _of_device(device: Activity) -> dict[str, Slices]:
    found = device.layers() | {"on_host": device.timeline.idle.on_host}
    for kind in Stall:
        stalls = device.stalls.of_kind(kind)
        found |= {f"in {kind.name}": stalls.calls, f"after {kind.name}": stalls.aftermath}
    return found
