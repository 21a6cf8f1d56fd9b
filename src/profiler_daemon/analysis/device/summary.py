"""Summing up what a run's device did."""

from collections.abc import Iterator, Mapping

import msgspec
import numpy as np

from profiler_daemon.analysis.device.activity import Activity
from profiler_daemon.analysis.device.model import Copies, DeviceSummary, Kernel
from profiler_daemon.analysis.profile import BYTES, KIND
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.formats.arrays import Floats, Ints, Mask
from profiler_daemon.formats.chrome.device_work import Work

MOST_KERNELS = 50
_LEAST_IDLE = 0.0005


def summarize(activity: Activity, steps: Steps, idle: Mapping[str, Floats]) -> DeviceSummary:
    """`idle` holds each part's time in which the device was idle."""
    total = max(float(steps.durs.sum()), 1e-9)

    def share(times: Floats) -> float:
        return round(min(float(times.sum()) / total, 1), 4)

    timeline = activity.timeline
    in_steps = activity.host_steps.holding(timeline.launched_at) >= 0
    is_kernel = np.isin(timeline.work.column(KIND), (Work.KERNEL, Work.COLLECTIVE))
    reasons = sorted(((name, share(times)) for name, times in idle.items()), key=lambda each: (-each[1], each[0]))
    return DeviceSummary(
        share(steps.measure("device_busy_us")),
        share(steps.measure("exposed_collective_us")),
        share(steps.measure("collective_kernels_us")),
        {name: each for name, each in reasons if each >= _LEAST_IDLE},
        list(_kernels(activity, in_steps & is_kernel)),
        list(_copies(activity, in_steps & ~is_kernel)),
    )


def _by_name(activity: Activity, chosen: Mask) -> Iterator[tuple[str, Ints, float]]:
    """The costliest first: each name, its work, and how long that took."""
    work, places = activity.timeline.work, np.flatnonzero(chosen)
    totals = np.bincount(work.names[places], work.durs[places]).round(3)
    names = sorted(np.unique(work.names[places]).tolist(), key=lambda name: (-totals[name], activity.names[name]))
    for name in names[:MOST_KERNELS]:
        yield activity.names[name], places[work.names[places] == name], float(totals[name])


def _kernels(activity: Activity, chosen: Mask) -> Iterator[Kernel]:
    timeline = activity.timeline
    ops = np.append(activity.ops_of(timeline.calls), -1)[timeline.launches]
    for name, places, total in _by_name(activity, chosen):
        op = int(np.bincount(ops[places] + 1, timeline.work.durs[places] + 1e-3).argmax()) - 1
        is_collective = bool(timeline.work.column(KIND)[places[0]] == Work.COLLECTIVE)
        yield Kernel(name, len(places), total, activity.names[op] if op >= 0 else None, is_collective)


def _copies(activity: Activity, chosen: Mask) -> Iterator[Copies]:
    for name, places, total in _by_name(activity, chosen):
        size = float(activity.timeline.work.column(BYTES)[places].sum())
        found = Copies(name, len(places), total)
        if not np.isnan(size):
            rate = round(size / total * 1e6) if total else None
            found = msgspec.structs.replace(found, bytes=round(size), bytes_per_second=rate)
        yield found
