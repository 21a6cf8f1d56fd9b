"""Slices as columns, and arithmetic on the time that they cover."""

import itertools
from array import array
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
        return np.array([bool(test(name)) for name in names], bool)[self.names]

    def sort(self) -> None:
        """By thread and time, a parent before its children. One column at a time is copied."""
        order = np.lexsort((-self.ends, self.starts, self.threads))
        for name in ("starts", "ends", "names", "threads"):
            setattr(self, name, getattr(self, name)[order])
        for key in self.columns:
            self.columns[key] = self.columns[key][order]

    def parents(self) -> Ints:
        """Of sorted slices: the index of each one's parent, or -1."""
        parents = array("q")
        edges = np.flatnonzero(np.diff(self.threads, prepend=-1, append=-1)).tolist()
        for first, last in itertools.pairwise(edges):
            stack: list[tuple[float, int]] = [(np.inf, -1)]
            for at in range(first, last, _BLOCK):
                block = slice(at, min(at + _BLOCK, last))
                closes = zip((self.ends[block] - _ROUNDING).tolist(), itertools.count(at))
                for start, closing in zip(self.starts[block].tolist(), closes, strict=True):
                    while stack[-1][0] <= start:
                        stack.pop()
                    parents.append(stack[-1][1])
                    stack.append(closing)
        return np.frombuffer(parents, np.int64) if parents else _no_ints()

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


class Grid:
    """A stretch of time, cut at some edges. A share is a number from 0 to 1 for each cell."""

    def __init__(self, start: float, end: float, edges: Iterable[Floats]) -> None:
        self.edges = np.unique(np.concatenate([[start, end], *edges]).clip(start, end))
        self.widths = np.diff(self.edges)

    def cover(self, starts: Floats, ends: Floats, weights: Floats | None = None) -> Floats:
        """The sum of the weights of the intervals over each cell."""
        size = len(self.edges) + 1
        rises, falls = (np.bincount(np.searchsorted(self.edges, edge), weights, size) for edge in (starts, ends))
        return np.cumsum(rises - falls, dtype=float)[: len(self.widths)].round(9).clip(0)

    def within(self, slices: Slices) -> Floats:
        return np.minimum(self.cover(slices.starts, slices.ends), 1)

    def time(self, share: Floats, slices: Slices) -> Floats:
        """How long the share amounts to in each slice."""
        totals = np.concatenate([[0], np.cumsum(share * self.widths)])
        amounts: Floats = np.interp(slices.ends, self.edges, totals) - np.interp(slices.starts, self.edges, totals)
        return amounts.clip(0)
