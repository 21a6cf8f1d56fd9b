"""From a recorded series' readings to values that each hold until the next. Times are a recording's."""

import numpy as np

from profiler_daemon.analysis.attribution.meters import Holes, longest_interval
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.recording import wire
from profiler_daemon.formats.recording.model import NO_POINTS, Points, Series
from profiler_daemon.units import SECOND

MOST_POINTS = 20_000


def title_of(about: wire.Series) -> str:
    return " ".join([about.title or about.name, *about.own_labels.values()])


def rates(edges: Floats, amounts: Floats) -> Points:
    """For each second, from how much accrued between each edge and the next. NaN amounts are left out."""
    widths = np.diff(edges)
    known = (amounts >= 0) & (widths > 0)
    return edges[:-1][known], amounts[known] / widths[known] * SECOND


def held_values(about: wire.Series, points: Points, start: float, end: float) -> Points:
    """A counter's rates or a gauge's levels between the two times."""
    times, values = points
    first, last = np.searchsorted(times, [start, end + about.window], "right")
    # A level read long before the trace, by a collector that then failed, says nothing of it.
    is_stale = about.kind == "gauge" and len(times) > 2 and start - times[first - 1] > longest_interval(times)
    first = first if is_stale else max(0, first - 1)
    times, values = times[first : last + 1], values[first : last + 1]
    if not len(times) or times[-1] < start or about.kind not in ("counter", "gauge"):
        return NO_POINTS
    kept = np.unique(np.linspace(0, len(times) - 1, min(len(times), MOST_POINTS + 1)).round().astype(int))
    if about.kind == "gauge":
        return times[kept] - about.window, np.add.reduceat(values, kept) / np.diff(kept, append=len(values))
    # The kernel counts some things in 10 ms ticks, which would make a spike of a short last interval.
    if len(kept) > 2 and times[kept[-1]] - times[kept[-2]] < np.median(np.diff(times[kept])) / 2:
        kept = np.delete(kept, -2)
    return rates(times[kept], np.diff(values[kept]))


def running_count(points: Points, start: float) -> Points:
    """Events that are too rare for a rate, such as a driver's errors."""
    times, counts = (column[points[0] >= start][:MOST_POINTS] for column in points)
    return np.append(start, times), np.append(0, counts.cumsum())


def flag_changes(about: wire.Series, points: Points, start: float, end: float) -> Points:
    """1 from each time that the flag went up, and 0 from each time that it came down."""
    times, values = points
    if about.window:
        starts, ends = times - about.window, times
    else:
        # A reading holds until the next, but not for ever if the collector failed.
        starts, ends = times, np.minimum(np.append(times[1:], np.inf), times + longest_interval(times))
    is_up = (values > 0) & (ends > start) & (starts < end)
    return as_flag(Holes(zip(starts[is_up].tolist(), ends[is_up].tolist(), strict=True)), start)


def as_flag(up: Holes, start: float) -> Points:
    changes = np.append(min(start, up.starts.min(initial=start)), np.column_stack([up.starts, up.ends]))
    return changes, (np.arange(len(changes)) % 2).astype(float)


def summed(series: Series) -> Points:
    """A counter's total over all its keys, such as CPUs."""
    times = np.unique(np.concatenate([times for times, _ in series.points.values()]))
    return times, sum((np.interp(times, *points) for points in series.points.values()), np.zeros(len(times)))
