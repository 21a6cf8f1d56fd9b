"""A trace's stepping process, with all that is worked out of it before its time is split."""

import dataclasses

import numpy as np

from profiler_daemon.analysis.device.activity import Activity
from profiler_daemon.analysis.native import Native
from profiler_daemon.analysis.phases import PHASES, find_phases
from profiler_daemon.analysis.profile import IS_RANGE, Profile, Trace
from profiler_daemon.analysis.slices import Cover
from profiler_daemon.analysis.step_code import StepCode
from profiler_daemon.analysis.step_marks import Marked
from profiler_daemon.formats.arrays import Floats


class Traced:
    """`marked` has the steps on the host. With kernels, `steps` are those on the device."""

    def __init__(self, profile: Profile, trace: Trace, marked: Marked) -> None:
        self.profile, self.trace, self.marked = profile, trace, marked
        self.pid, self.tid = trace.threads[marked.thread]
        ops = trace.of_pid(trace.ops, self.pid)
        self.has_ops = bool((ops.column(IS_RANGE) == 0).any())
        self.device = Activity(trace, marked) if len(trace.kernels) else None
        self.steps = self.device.steps if self.device else marked.steps
        self.code = StepCode(profile, trace, marked.thread, self.steps)
        self.phases = find_phases(trace, ops, marked, self.code) if self.has_ops else {}
        python_tids = [tid for _, tid, _ in profile.stacks.names] if profile.stacks else []
        self.native = Native(profile.leaves, trace, ops, marked.thread, python_tids) if profile.leaves else None
        if self.device:
            ops = dataclasses.replace(ops, columns=ops.columns | {"kernel_us": self.device.kernel_time_in(ops)})
        self.ops = ops

    def op_costs(self) -> Floats:
        """With kernels, an op costs the work that it launches, and its time on the host while the device is idle."""
        if not self.device:
            return self.ops.durs
        busy = self.device.timeline.busy.time(self.ops.starts, self.ops.ends)
        return self.ops.durs - busy + self.ops.columns["kernel_us"]

    def phase_cover(self, name: str) -> Cover:
        """On the steps' clock: with kernels, a phase lasts until the device has done what it launched."""
        return Cover(self.device.timeline.steps(self.phases[name]) if self.device else self.phases[name])

    def phase_times(self) -> dict[str, Floats]:
        """For each step. They add up to its length. Without ops there are none."""
        found = {name: self.phase_cover(name).time(self.steps.starts, self.steps.ends) for name in self.phases}
        if found:
            found[PHASES[-1]] = (self.steps.durs - np.sum(list(found.values()), axis=0)).clip(0)
        return found
