"""How much of something fell inside each of many intervals. NaN stands for "not measured"."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from profiler_daemon.formats.arrays import Floats, Mask
from profiler_daemon.formats.recording.model import Points
from profiler_daemon.units import SECOND

_MOST_UNSAMPLED = 0.1  # The share of an interval's CPU time that may lie outside all samples.


class Meter(Protocol):
    def measure(self, starts: Floats, ends: Floats) -> Floats: ...


class Holes:
    """Intervals in which data is missing."""

    def __init__(self, intervals: Iterable[tuple[float, float]]) -> None:
        merged: list[list[float]] = []
        for start, end in sorted(intervals):
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            elif end > start:
                merged.append([start, end])
        self.starts, self.ends = np.array(merged, float).reshape(-1, 2).T.copy()  # Searching a strided array copies it.

    def touch(self, starts: Floats, ends: Floats) -> Mask:
        if not len(self.starts):
            return np.zeros(len(starts), bool)
        touched: Mask = np.searchsorted(self.starts, ends) > np.searchsorted(self.ends, starts, "right")
        return touched


class Stamps:
    """Events that each have a time. Exact."""

    def __init__(self, parts: Sequence[Points], holes: Holes) -> None:
        self._holes = holes
        self._times = np.concatenate([np.empty(0), *(times for times, _ in parts)]) if len(parts) != 1 else parts[0][0]
        self._totals = None
        if any((weights != 1).any() for _, weights in parts):
            weights = np.concatenate([weights for _, weights in parts])[np.argsort(self._times, kind="stable")]
            self._totals = np.concatenate([[0], np.cumsum(weights)])
        if len(parts) > 1:
            # The stable sort merges the parts, which is quicker only while they are few.
            self._times.sort(kind="stable" if len(parts) < 8 else None)

    def measure(self, starts: Floats, ends: Floats) -> Floats:
        first, last = _search(self._times, starts, "left"), _search(self._times, ends, "right")
        counts = last - first if self._totals is None else self._totals[last] - self._totals[first]
        return np.where(self._holes.touch(starts, ends), np.nan, counts)


def _search(times: Floats, wanted: Floats, side: Literal["left", "right"]) -> npt.NDArray[np.intp]:
    """A chunk's ops span little of a long recording, so only that part is searched."""
    if len(wanted) < 256 or np.isnan(least := wanted.min()):
        return times.searchsorted(wanted, side)
    first, last = times.searchsorted(least), times.searchsorted(wanted.max(), "right")
    return times[first:last].searchsorted(wanted, side) + int(first)


class Slopes(NamedTuple):
    """Something that accrues at `slopes[i]` per nanosecond from `knots[i]` to `knots[i + 1]`, and not outside."""

    knots: Floats
    slopes: Floats


class Curve:
    """The sum of some `Slopes`."""

    def __init__(self, parts: Sequence[Slopes], holes: Holes | None = None) -> None:
        self._holes = holes
        parts = [part for part in parts if len(part.slopes)] or [Slopes(np.zeros(2), np.zeros(1))]
        knots, slopes = parts[0]
        if len(parts) > 1:
            knots = np.concatenate([part.knots for part in parts])
            changes = np.concatenate([np.diff(part.slopes, prepend=0, append=0) for part in parts])
            order = np.argsort(knots, kind="stable")
            knots, slopes = knots[order], np.cumsum(changes[order])[:-1]
        self._knots = knots
        self._totals = np.concatenate([[0], np.cumsum(slopes * np.diff(knots))])

    def measure(self, starts: Floats, ends: Floats) -> Floats:
        amounts = np.interp(ends, self._knots, self._totals) - np.interp(starts, self._knots, self._totals)
        amounts = np.maximum(amounts, 0)
        return amounts if self._holes is None else np.where(self._holes.touch(starts, ends), np.nan, amounts)


class Spread(NamedTuple):
    """One thread's sampled rates, laid over its time on CPU."""

    count: Slopes  # type: ignore[assignment]
    sampled: Slopes
    unsampled: Slopes


class Estimate:
    """Sampled counts. An interval that the samples nearly cover is scaled up, and any other has no value."""

    def __init__(self, parts: Sequence[Spread], holes: Holes) -> None:
        self._count = Curve([part.count for part in parts], holes)
        self._sampled = Curve([part.sampled for part in parts])
        self._unsampled = Curve([part.unsampled for part in parts])

    def measure(self, starts: Floats, ends: Floats) -> Floats:
        unsampled = self._unsampled.measure(starts, ends)
        if not unsampled.any():
            return self._count.measure(starts, ends)
        share = unsampled / np.maximum(unsampled + self._sampled.measure(starts, ends), 1)
        counts = self._count.measure(starts, ends) / (1 - np.minimum(share, _MOST_UNSAMPLED))
        return np.where(share <= _MOST_UNSAMPLED, counts, np.nan)


class Readings:
    """Running totals read at an interval. They say little of a range shorter than two intervals."""

    def __init__(self, parts: Sequence[Points], holes: Holes) -> None:
        parts = [(times, totals) for times, totals in parts if len(times) > 1]
        slopes = [
            Slopes(times, np.maximum(np.diff(totals), 0) / np.maximum(np.diff(times), 1)) for times, totals in parts
        ]
        self._curve = Curve(slopes, holes)
        self._first = min((times[0] for times, _ in parts), default=np.inf)
        self._last = max((times[-1] for times, _ in parts), default=-np.inf)
        self._shortest = 2 * max((float(np.median(np.diff(times))) for times, _ in parts), default=0)

    def measure(self, starts: Floats, ends: Floats) -> Floats:
        is_fit = (ends - starts >= self._shortest) & (starts >= self._first) & (ends <= self._last)
        return np.where(is_fit, self._curve.measure(starts, ends), np.nan)


def longest_interval(times: Floats) -> float:
    """Between two readings. Any longer means that the collector had stopped."""
    return 4 * max(float(np.median(np.diff(times[:1000]))) if len(times) > 1 else 0, SECOND)
