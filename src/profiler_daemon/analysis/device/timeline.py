"""A device's work tied to the calls that launched it: when it was busy, and what each idle stretch waited for."""

import re
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.profile import BLOCKS, CORRELATION, KIND, Id, Trace
from profiler_daemon.analysis.slices import Cover, Slices
from profiler_daemon.formats.arrays import Floats, Ints, Mask
from profiler_daemon.formats.chrome.device_work import Work

HOST_COPIES = (Work.COPY_TO_DEVICE, Work.COPY_TO_HOST)
LAUNCH = re.compile(r"(cuda|cu|hip)\w*(Launch\w*Kernel|GraphLaunch)")
LONG_GAP_US = 2000  # No op takes this long to launch its kernel.
_LONGEST_LAUNCH_US = 500  # An idle device starts a kernel far sooner. After longer, it had work from before the trace.


class Idle(NamedTuple):
    """Every idle stretch is in one of these. Their `threads` launched the next work, or are -1."""

    on_host: Slices  # The next work was not launched yet.
    queued: Slices  # It was launched, and had not started.
    unknown: Slices  # The trace lacks its launch, or lacks a kernel that was launched meanwhile.


class Timeline:
    """`work` and `calls` are in order of time. Several devices of one process count as one."""

    def __init__(self, trace: Trace, pid: Id) -> None:
        self.trace = trace
        own = trace.of_pid(trace.calls, pid)
        self.calls, self.work = _in_order(own if len(own) else trace.calls), _in_order(trace.kernels)
        self.launches = _launches(self.work, self.calls)  # For each piece of work: its call, or -1.
        self.is_launched: Mask = self.launches >= 0
        lags = (self.work.starts - np.append(self.calls.starts, 0)[self.launches])[self.is_launched]
        # No kernel starts before its launch, so if many seem to, the device's clock is behind the host's.
        self.skew = max(-float(np.quantile(lags, 0.02, method="lower")), 0) if len(lags) else 0.0
        self.work.starts, self.work.ends = self.work.starts + self.skew, self.work.ends + self.skew
        # Correlation ids rise, so work with a lower one than any call's was launched before the trace began.
        first_id = np.nanmin(self.calls.column(CORRELATION), initial=np.inf) if self.is_launched.any() else -np.inf
        self.launched_at = np.where(self.work.column(CORRELATION) < first_id, -np.inf, self.work.starts)
        self.launched_at[self.is_launched] = self.calls.starts[self.launches[self.is_launched]]
        has_work = np.bincount(self.launches + 1, minlength=len(self.calls) + 1)[1:] > 0
        self.lost = self.calls[self.calls.named(trace.names, LAUNCH.match) & ~has_work]
        self.busy = Cover(self.work)
        self.idle = self._idle()

    def of_kind(self, *kinds: Work) -> Slices:
        return self.work[np.isin(self.work.column(KIND), kinds)]

    def _idle(self) -> Idle:
        everything = (self.work, self.calls, self.trace.ops)
        first = min(each.starts.min(initial=np.inf) for each in everything)
        last = max(each.ends.max(initial=-np.inf) for each in everything)
        starts, ends = np.append(first, self.busy.ends), np.append(self.busy.starts, last)
        following = np.searchsorted(self.work.starts, self.busy.starts)
        calls = np.append(self.launches[following], -1)
        # Index -1 is the padding: no launch.
        threads, ready = np.append(self.calls.threads, -1)[calls], np.append(self.calls.ends, -np.inf)[calls]
        ready[-1] = last
        is_unknown = np.append(
            ~self.is_launched[following] & np.isfinite(self.launched_at[following]), not len(self.calls)
        )
        is_unknown |= np.diff(np.searchsorted(self.lost.starts, [starts, ends]), axis=0)[0] > 0
        ready = ready.clip(starts, ends)

        def stretches(since: Floats, until: Floats, chosen: Mask) -> Slices:
            return Slices(since, until, np.zeros(len(since), np.int64), threads)[chosen & (until > since)]

        return Idle(
            stretches(starts, ready, ~is_unknown),
            stretches(ready, ends, ~is_unknown),
            stretches(starts, ends, is_unknown),
        )

    def steps(self, on_host: Slices) -> Slices:
        """The host runs ahead, so a step lasts until the device has done what the step launched."""
        return Slices(self._reached(on_host.starts), self._reached(on_host.ends), on_host.names, on_host.threads)

    def _reached(self, times: Floats) -> Floats:
        """When the device had done all that was launched before each time, and at the earliest that time.

        Work on a side stream, such as a long copy, does not count beyond the main stream's next kernel.
        """
        work, order = self.work, np.argsort(self.launched_at, kind="stable")
        compute = self.of_kind(Work.KERNEL) or work
        is_main = work.threads == np.bincount(compute.threads, compute.durs + 1).argmax()
        places = np.searchsorted(self.launched_at[order], times)
        done = np.append(-np.inf, np.maximum.accumulate(work.ends[order]))
        next_start = np.minimum.accumulate(np.append(np.where(is_main, work.starts, np.inf)[order], np.inf)[::-1])[::-1]
        found: Floats = np.maximum(times, np.minimum(done[places], next_start[places]))
        first = int(is_main.argmax())
        if self.is_launched[first]:
            queued = self.calls.ends[self.launches[[first]]], work.starts[[first]]
            if (queued[1] - queued[0] - self.busy.time(*queued))[0] > _LONGEST_LAUNCH_US:
                return found.clip(work.starts[first])
        return found

    def measures(self, on_host: Slices, steps: Slices) -> dict[str, Floats]:
        """For each step. `steps` are those on the device."""

        def launched(values: Floats | float) -> Floats:
            return on_host.sums(self.launched_at, np.where(is_kernel, values, 0))

        def time(*chosen: Work) -> Floats:
            return Cover(self.of_kind(*chosen)).time(steps.starts, steps.ends)

        is_kernel = self.work.column(KIND) == Work.KERNEL
        calls = self.calls[np.unique(self.launches[self.is_launched & is_kernel])]
        busy = self.busy.time(steps.starts, steps.ends)
        return {
            "host_step_us": on_host.durs,
            "device_busy_us": busy,
            "collective_kernels_us": time(Work.COLLECTIVE),
            "exposed_collective_us": (time(Work.KERNEL, Work.COLLECTIVE) - time(Work.KERNEL)).clip(0),
            "exposed_copy_us": (busy - time(*(each for each in Work if each not in HOST_COPIES))).clip(0),
            "kernels": launched(1),
            "kernel_us": launched(self.work.durs),
            "kernel_blocks": launched(self.work.column(BLOCKS)),
            "launches": on_host.sums(calls.starts),
        }


def _in_order(slices: Slices) -> Slices:
    """Whatever the order of the file's events."""
    return slices[np.lexsort((slices.column(CORRELATION), -slices.ends, slices.starts))]


def _launches(work: Slices, calls: Slices) -> Ints:
    """A CUDA graph's kernels share one call. Of a runtime call and the driver call in it, the outer one counts."""
    if not len(calls):
        return np.full(len(work), -1)
    order, wanted = np.argsort(calls.column(CORRELATION), kind="stable"), work.column(CORRELATION)
    found = order[np.searchsorted(calls.column(CORRELATION), wanted, sorter=order).clip(0, len(calls) - 1)]
    return np.where((calls.column(CORRELATION)[found] == wanted) & (wanted > 0), found, -1)
