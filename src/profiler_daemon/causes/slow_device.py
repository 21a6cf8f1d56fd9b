"""Across ranks: the same kernels take longer on one. Such a GPU often raises no throttle flag."""

from collections.abc import Iterator, Mapping

import numpy as np

from profiler_daemon.analysis.device.stages import kernel_times
from profiler_daemon.analysis.ranks import Leads, Ranks, peers
from profiler_daemon.analysis.run import Finding, Run
from profiler_daemon.analysis.steps import usual_steps
from profiler_daemon.analysis.wording import duration
from profiler_daemon.causes.cases import Case
from profiler_daemon.causes.cause import Cause, Words
from profiler_daemon.causes.facts import Facts
from profiler_daemon.formats.arrays import Mask

_LEAST_SLOWDOWN = 0.12  # Healthy GPUs of one model differ by less.
_LEAST_SHARE = 0.02  # Of the step.
_SAME_WORK = 0.05
_LEAST_IN_A_ROW = 10  # Steps, for a GPU that is slow for only a part of the run.
_MOST_FINDINGS = 20


class SlowDevice(Cause):
    name, title, colour = "slow_device", "Waiting for a slow GPU", "#7a1f3d"
    is_waiting_for_ranks = True

    def across_ranks(self, ranks: Ranks, causes: Mapping[str, Cause]) -> Iterator[Finding]:
        if not ranks.has_kernels:
            return
        times, waits = ranks.measure("kernel_us"), ranks.waits()
        extra = np.nan_to_num(times - peers(times))
        is_slow = extra >= np.maximum(_LEAST_SLOWDOWN * peers(times), _LEAST_SHARE * ranks.step)
        # A collective that waits takes some of the GPU, and slows the kernels beside it.
        is_slow &= ~(waits > peers(waits, upper=True) + extra / 2)
        for name in ("kernels", "kernel_blocks", "input_elements"):
            work = ranks.measure(name)
            is_slow &= ~(work > (1 + _SAME_WORK) * peers(work))
        typical, found = ranks.runs[int(np.argsort(np.nansum(times, axis=1))[(len(times) - 1) // 2])], []
        for index in np.argsort(-(extra * is_slow).sum(axis=1))[:_MOST_FINDINGS].tolist():
            run, is_steady = ranks.runs[index], is_slow[index].sum() >= 0.75 * max(np.isfinite(times[index]).sum(), 1)
            if _is_broad(run, typical) if is_steady else _is_one_stretch(is_slow[index]):
                own = ranks.of_run(index, extra[index] * is_slow[index])
                yield Facts(run, Case(self, own > 0, own, is_steady), usual_steps(run.steps), causes).finding()
                found.append(index)
        if found:
            ranks.claim_waits(self.name, Leads((extra * is_slow)[found], np.zeros_like(extra[found])))

    def describe(self, facts: Facts) -> Words:
        own = facts.of("kernel_us")
        usual, clock = own - facts.extra, facts.of("device_mhz")
        return Words(
            f"The same kernels take {facts.extra / usual:.0%} longer on {facts.run.label}",
            [
                f"They ran for {duration(own)} a step there, and for {duration(usual)} on its peers.",
                f"Its clock was {clock:,.0f} MHz." if clock > 0 else "",
            ],
            "Check that GPU's clocks, temperature and other processes with nvidia-smi -q, or move the rank to another.",
        )


def _is_broad(run: Run, typical: Run) -> bool:
    """Whether kernels with the same name and count are slower in most of its time. More work slows only a few."""
    own, theirs = kernel_times(run), kernel_times(typical)
    slower = [
        time
        for name, (calls, time) in own.items()
        if name in theirs
        and calls <= (1 + _SAME_WORK) * theirs[name][0]
        and time >= (1 + _LEAST_SLOWDOWN / 2) * theirs[name][1]
    ]
    return sum(slower) >= sum(time for _, time in own.values()) / 2


def _is_one_stretch(is_slow: Mask) -> bool:
    places = np.flatnonzero(is_slow)
    return len(places) >= _LEAST_IN_A_ROW and bool((np.diff(places) == 1).mean() >= 0.85)


CAUSE = SlowDevice()
