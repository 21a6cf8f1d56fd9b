"""Everything that the causes may ask about a trace's device."""

import numpy as np

from profiler_daemon.analysis.device.stalls import find_stalls
from profiler_daemon.analysis.device.timeline import HOST_COPIES, Timeline
from profiler_daemon.analysis.profile import IS_RANGE, Trace
from profiler_daemon.analysis.slices import Slices
from profiler_daemon.analysis.step_marks import WHOLE_TRACE, Marked
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.formats.arrays import Floats, Ints
from profiler_daemon.formats.chrome.device_work import Work
from profiler_daemon.formats.chrome.events import STEP_PREFIX

_FEWEST_KERNELS = 30  # Unless it has three steps.
_ONE_STRETCH = 1 / 3  # Of the idle time of a trace that has no steps.


class Activity:
    def __init__(self, trace: Trace, marked: Marked) -> None:
        pid = trace.threads[marked.thread][0]
        self.timeline = Timeline(trace, pid)
        self.stalls = find_stalls(self.timeline, marked.thread)
        self.thread, self.host_steps, self.steps = marked.thread, marked.steps, self.timeline.steps(marked.steps)
        self.names = trace.names
        ops = trace.ops.only(IS_RANGE)
        ops = ops[ops.column(IS_RANGE) == 0]
        # The op that the job's code called says more than autograd's node around it, or the ops that it calls.
        self._ops = [each.outermost() for each in (ops[ops.named(trace.names, lambda name: "aten::" in name)], ops)]
        self.why_not_steady = self._why_not_steady(marked.source == WHOLE_TRACE)

    def _why_not_steady(self, is_whole_trace: bool) -> str:
        """Empty, unless the trace may show only what a job does once, such as starting up."""
        work, idle = self.timeline.work, self.timeline.idle.on_host
        gaps = idle.ends.clip(None, self.steps.ends[-1]) - idle.starts.clip(self.steps.starts[0])
        if gaps.clip(0).sum() < 0.1 * self.steps.durs.sum():
            return ""
        if len(self.steps) < 3 and len(work) < _FEWEST_KERNELS:
            return f"It has fewer than {_FEWEST_KERNELS} kernels."
        if is_whole_trace and gaps.max() > _ONE_STRETCH * gaps.clip(0).sum():
            return "It has no steps, and much of its idle time is one stretch, as when a job starts."
        return ""

    def ops_of(self, calls: Slices) -> Ints:
        """For each call, the name of the op that made it, or -1."""
        found = np.full(len(calls), -1)
        for thread in np.unique(calls.threads).tolist():
            mine = calls.threads == thread
            for ops in reversed(self._ops):
                ops = ops[ops.threads == thread]
                names = np.append(ops.names, -1)[ops.holding(calls.starts[mine])]
                found[mine] = np.where(names >= 0, names, found[mine])
        return found

    def ranges_at(self, times: Floats) -> list[str]:
        """The innermost range of the job's own that the stepping thread was in at each time, or an empty name."""
        ops = self.timeline.trace.ops.only(IS_RANGE)
        ranges = ops[(ops.threads == self.thread) & (ops.column(IS_RANGE) > 0)]
        ranges = ranges[~ranges.named(self.names, lambda name: name.startswith(STEP_PREFIX))]
        return [self.names[ranges.names[index]] if index >= 0 else "" for index in ranges.innermost(times).tolist()]

    def kernel_time_in(self, ops: Slices) -> Floats:
        """How long the work that each op launched took, children included. The ops are sorted."""
        timeline, found = self.timeline, np.zeros(len(ops))
        launched = timeline.is_launched
        durs = np.bincount(timeline.launches[launched], timeline.work.durs[launched], len(timeline.calls))
        for thread in np.unique(timeline.calls.threads).tolist():
            is_its, mine = timeline.calls.threads == thread, ops.threads == thread
            totals, starts = np.append(0, np.cumsum(durs[is_its])), timeline.calls.starts[is_its]
            found[mine] = np.diff(totals[np.searchsorted(starts, [ops.starts[mine], ops.ends[mine]])], axis=0)[0]
        return found

    def work_by_step(self) -> Tally[str]:
        """The time of the kernels and copies that each step launched."""
        work = self.timeline.work
        return Tally.of(self.names, self.host_steps.holding(self.timeline.launched_at), work.names, work.durs)

    def layers(self) -> dict[str, Slices]:
        """What the device did. Where these overlap, the first counts."""
        timeline = self.timeline
        return {
            "kernels": timeline.of_kind(Work.KERNEL).only(),
            "collectives": timeline.of_kind(Work.COLLECTIVE).only(),
            "on_device": timeline.of_kind(Work.ON_DEVICE).only(),
            "copies": timeline.of_kind(*HOST_COPIES).only(),
            "queued": timeline.idle.queued,
            "unknown": timeline.idle.unknown,
        }
