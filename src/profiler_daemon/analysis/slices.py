"""Slices as columns, and arithmetic on the time that they cover."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from profiler_daemon.formats.arrays import Floats, Ints, Mask

_ROUNDING = 0.002  # A trace's times are rounded to the nanosecond.
_BLOCK = 1 << 16


def _no_ints() -> Ints:
    return np.zeros(0, np.int64)


@dataclass
class Slices:
    starts: Floats = field(default_factory=lambda: np.zeros(0))
    ends: Floats = field(default_factory=lambda: np.zeros(0))
    names: Ints = field(default_factory=_no_ints)  # Indices into the trace's names.
    threads: Ints = field(default_factory=_no_ints)  # Indices into the trace's threads.
    columns: dict[str, Floats] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: Mask | Ints) -> "Slices":
        columns = {key: column[chosen] for key, column in self.columns.items()}
        return Slices(self.starts[chosen], self.ends[chosen], self.names[chosen], self.threads[chosen], columns)

    @staticmethod
    def between(starts: Floats, ends: Floats) -> "Slices":
        """With no names or threads."""
        zeros = np.zeros(len(starts), np.int64)
        return Slices(starts, ends, zeros, zeros)

    @staticmethod
    def joined(parts: Sequence["Slices"]) -> "Slices":
        parts = [Slices(), *parts]
        keys = dict.fromkeys(key for part in parts for key in part.columns)
        starts, ends, names, threads = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("starts", "ends", "names", "threads")
        )
        columns = {key: np.concatenate([part.column(key) for part in parts]) for key in keys}
        return Slices(starts, ends, names, threads, columns)

    @property
    def durs(self) -> Floats:
        return self.ends - self.starts

    def column(self, key: str) -> Floats:
        """Not to be written to."""
        return self.columns[key] if key in self.columns else np.broadcast_to(np.nan, len(self))

    def only(self, *keys: str) -> "Slices":
        """With fewer columns, which makes choosing from it cheaper."""
        columns = {key: self.columns[key] for key in keys if key in self.columns}
        return Slices(self.starts, self.ends, self.names, self.threads, columns)

    def named(self, names: Sequence[str], test: Callable[[str], object]) -> Mask:
        matches = np.zeros(len(names), bool)
        matches[self.names] = True
        matches[matches] = [bool(test(names[index])) for index in np.flatnonzero(matches).tolist()]
        return matches[self.names]

    def sort(self) -> None:
        """By thread and time, a parent before its children. One column at a time is copied."""
        order = np.lexsort((-self.ends, self.starts, self.threads))
        for name in ("starts", "ends", "names", "threads"):
            setattr(self, name, getattr(self, name)[order])
        for key in self.columns:
            self.columns[key] = self.columns[key][order]

    def parents(self) -> Ints:
        """Of sorted slices: the index of each one's parent, or -1."""
        parents = np.arange(-1, len(self) - 1)
        parents[np.flatnonzero(np.diff(self.threads)) + 1] = -1
        for first in range(0, len(self), _BLOCK):
            pending = np.arange(first, min(first + _BLOCK, len(self)))
            # It is the last one before it that is still open. What a closed one has skipped is closed too.
            while len(pending):
                tried = parents[pending]
                pending = pending[(tried >= 0) & (self.ends[tried] - _ROUNDING <= self.starts[pending])]
                parents[pending] = parents[parents[pending]]
        return parents

    def outermost(self) -> "Slices":
        """Of sorted slices: those that are in no other of their thread."""
        kept = np.ones(len(self), bool)
        for first, last in itertools.pairwise(np.flatnonzero(np.diff(self.threads, prepend=-1, append=-1)).tolist()):
            reached = np.maximum.accumulate(self.ends[first : last - 1])
            kept[first + 1 : last] = self.starts[first + 1 : last] >= reached - _ROUNDING
        return self[kept]

    def holding(self, times: Floats) -> Ints:
        """Of slices in order that do not overlap: the one that holds each time, or -1."""
        found = np.searchsorted(self.starts, times, "right") - 1
        return np.where(times < np.append(self.ends, -np.inf)[found], found, -1)

    def sums(self, times: Floats, values: Floats | None = None) -> Floats:
        """Of slices in order that do not overlap: the sum of the values at the times in each, or their count."""
        return np.bincount(self.holding(times) + 1, values, len(self) + 1)[1:].astype(float)

    def innermost(self, times: Floats) -> Ints:
        """Of one thread's sorted slices: the innermost that holds each time, or -1."""
        parents, ends = self.parents(), np.append(self.ends, np.inf)
        found = np.searchsorted(self.starts, times, "right") - 1
        pending = np.arange(len(times))
        while len(pending := pending[ends[found[pending]] <= times[pending]]):
            found[pending] = parents[found[pending]]
        return found

    def by_window(self, edges: Floats) -> Iterator[Ints]:
        """For each two neighbouring edges, the indices of the slices that reach between them."""
        count = len(edges) - 1
        first = (np.searchsorted(edges, self.starts, "right") - 1).clip(0, count - 1)
        long = np.flatnonzero(self.ends > edges[first + 1])
        long_starts, long_ends = self.starts[long], self.ends[long]
        order = np.argsort(first, kind="stable")
        bounds = np.searchsorted(first, np.arange(count + 1), sorter=order)
        del first
        for index in range(count):
            earlier = long[(long_starts < edges[index]) & (long_ends > edges[index])] if index else long[:0]
            yield np.concatenate([earlier, order[bounds[index] : bounds[index + 1]]])


def without_children(amounts: Floats, parents: Ints) -> Floats:
    of_children = np.bincount(parents + 1, np.nan_to_num(amounts), len(amounts) + 1)[1:]
    own: Floats = np.maximum(amounts - of_children, 0)
    return own


class Cover:
    """The time that any of some slices covers, as intervals in order that do not touch."""

    def __init__(self, slices: Slices) -> None:
        order = np.argsort(slices.starts, kind="stable")
        starts, reached = slices.starts[order], np.maximum.accumulate(slices.ends[order])
        is_first = starts > np.append(-np.inf, reached[:-1])
        self.starts, self.ends = starts[is_first], reached[np.roll(is_first, -1)]
        self.totals: Floats = np.append(0, np.cumsum(self.ends - self.starts))  # Before each, and in all.

    def before(self, times: Floats) -> Floats:
        begun = np.searchsorted(self.starts, times, "right")
        found: Floats = self.totals[begun] - (np.append(-np.inf, self.ends)[begun] - times).clip(0)
        return found

    def time(self, starts: Floats, ends: Floats) -> Floats:
        return (self.before(ends) - self.before(starts)).clip(0)


class Grid:
    """A stretch of time, cut at some edges. A share is a number from 0 to 1 for each cell."""

    def __init__(self, start: float, end: float, edges: Iterable[Floats]) -> None:
        self.edges = np.unique(np.concatenate([[start, end], *edges]).clip(start, end))
        self.widths = np.diff(self.edges)

    def cover(self, starts: Floats, ends: Floats, weights: Floats | None = None) -> Floats:
        """The sum of the weights of the intervals over each cell."""
        size = len(self.edges) + 1
        rises, falls = (np.bincount(np.searchsorted(self.edges, edge), weights, size) for edge in (starts, ends))
        sums = np.cumsum(rises - falls)[: len(self.widths)].astype(float, copy=False)
        return sums if weights is None else sums.round(9).clip(0)

    def within(self, slices: Slices) -> Floats:
        return np.minimum(self.cover(slices.starts, slices.ends), 1) if len(slices) else np.zeros(len(self.widths))

    def time(self, share: Floats, slices: Slices) -> Floats:
        """How long the share amounts to in each slice."""
        if not share.any():
            return np.zeros(len(slices))
        totals = np.concatenate([[0], np.cumsum(share * self.widths)])
        amounts: Floats = np.interp(slices.ends, self.edges, totals) - np.interp(slices.starts, self.edges, totals)
        return amounts.clip(0)
