"""Where in its code the stepping thread was: by sampled stacks, or else by the trace's own Python calls."""

from collections.abc import Callable

import numpy as np

from profiler_daemon.analysis.code import Code, Samples, Site
from profiler_daemon.analysis.frames import Frames
from profiler_daemon.analysis.profile import Profile, Trace
from profiler_daemon.analysis.sampled import nearest
from profiler_daemon.analysis.slices import Slices
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.formats.arrays import Floats, Ints, Mask
from profiler_daemon.places import Place

_NEAR_US = 200


class StepCode:
    """`code` is None unless the thread was sampled."""

    def __init__(self, profile: Profile, trace: Trace, thread: int, steps: Slices) -> None:
        self._steps, self.frames = steps, Frames(trace, thread, np.append(steps.starts, steps.ends))
        self.code: Code | None = None
        self.samples = Samples(np.zeros(0), np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, bool))
        self.sites = [Site(each) for each in self.frames.places]
        self.thread, self.interval = -1, 0.0
        if stacks := profile.stacks:
            code = Code(stacks)
            self.thread = code.thread(*trace.threads[thread])
            if (stacks.threads == self.thread).any():
                self.code, self.sites, self.interval = code, code.sites, stacks.interval
                self.samples, _ = code.samples(stacks.threads == self.thread)

    def through(self, test: Callable[[Place], object]) -> Mask:
        """For each sample: whether any of its frames passes."""
        return self.code.through(test)[self.samples.stacks] if self.code else np.zeros(0, bool)

    def spans(self, test: Callable[[Place], object]) -> Slices:
        """When the stack had a frame that passes. By samples, each edge is a few milliseconds off."""
        if len(traced := self.frames.spans(test)) or not self.code:
            return traced
        times, half = self.samples.times, self.interval / 2
        halves = np.minimum(np.diff(times) / 2, self.interval)
        return Slices.between(times - np.append(half, halves), times + np.append(halves, half))[self.through(test)]

    def during(self, spans: Slices) -> Ints:
        """For each, an index into `sites`. It is -1 if nothing says, as when no sample fell in it."""
        middles = spans.starts + spans.durs / 2
        if not self.code:
            return self.frames.at(middles)
        found = nearest(self.samples.times, middles, np.inf)
        is_inside = np.abs(self.samples.times[found] - middles) <= spans.durs / 2 + _NEAR_US
        return np.where(is_inside, self.samples.stacks[found], -1)

    def tally(self, samples: Samples, chosen: Mask) -> Tally[Site]:
        """Of any thread's samples."""
        rows = self._steps.holding(samples.times[chosen])
        return Tally.of(self.sites, rows, samples.stacks[chosen], np.full(len(rows), self.interval))

    def time(self, times: Floats) -> Floats:
        """What the samples at those times stand for in each step."""
        return self._steps.sums(times) * self.interval
