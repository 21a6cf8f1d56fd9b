"""When each counter's line ends. A series stores only the time from which each value holds."""

import math

import numpy as np

from profiler_daemon.analysis.attribution.meters import longest_interval
from profiler_daemon.analysis.profile import ON_CPU_SERIES, Owner, Role, Series
from profiler_daemon.units import MICROSECOND

CHILD_ROLES = (Role.CHILD, Role.DATALOADER_WORKER)
_LONE_READING_US = 100_000


def series_ends(every: list[Series], run_end: float) -> list[float]:
    """A child's lines end when it exits. Any other lasts to the run's end, unless its readings stopped."""
    exits: dict[Owner, float] = {}
    for series in every:
        exits[series.owner] = max(exits.get(series.owner, -math.inf), _after_last_value(series))
    # This one covers exactly the life of its process. Sampled ones know it only to within an interval.
    exits |= {series.owner: _after_last_value(series) for series in every if series.name == ON_CPU_SERIES}

    def end_of(series: Series) -> float:
        if series.owner.role in CHILD_ROLES:
            return exits[series.owner]
        return _after_last_value(series) if _has_stopped(series, run_end) else run_end

    return [max(end_of(series), float(series.times[-1])) for series in every]


def _after_last_value(series: Series) -> float:
    intervals = np.diff(series.times[-10:])
    return float(series.times[-1] + (np.median(intervals) if len(intervals) else _LONE_READING_US))


def _has_stopped(series: Series, run_end: float) -> bool:
    # A device's flags and counts of errors have a value only when they change.
    if len(series.times) < 2 or (series.owner.role is Role.DEVICE and series.unit in ("flag", "events")):
        return False
    return bool((run_end - series.times[-1]) * MICROSECOND > longest_interval(series.times[-10:] * MICROSECOND))
