"""What repeats in one thread's ops, and so can stand for the steps of a job that marks none.

`work` is always that thread's outermost ops, in order.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from profiler_daemon.analysis.slices import Slices
from profiler_daemon.formats.arrays import Ints, Mask

_FEWEST = 3  # Steps.
_MOST_NAMES = 30  # That are tried.
_MOST_USES = 64  # Of the rarest op in one turn of a loop.
_ALIKE = 0.7  # The share of a loop's turns that must run the same ops.


def holds_most(steps: Slices, work: Slices) -> bool:
    return len(steps) >= _FEWEST and bool(work.durs[steps.holding(work.starts) >= 0].sum() > work.durs.sum() / 2)


def of_batches(loads: Slices, work: Slices) -> Slices:
    """From each batch to the next. The call that ends an epoch gives no batch, and joins the step after it."""
    if len(loads) < 2:
        return Slices()
    has_work = Slices.between(loads.ends[:-1], loads.starts[1:]).sums(work.starts) > 0
    edges = loads.starts[np.append(True, has_work)]
    return Slices.between(edges[:-1], edges[1:])


def by_name(ranges: Slices, names: Sequence[str]) -> Iterator[tuple[str, Slices]]:
    """The outermost ranges of each name, less any `#N`. The name with the most time comes first."""
    families, of_name = np.unique([name.partition("#")[0] for name in names], return_inverse=True)
    of_range = of_name[ranges.names]
    totals = np.bincount(of_range, ranges.durs)
    for family in np.argsort(-totals)[: min(np.count_nonzero(totals), _MOST_NAMES)]:
        yield str(families[family]), ranges[of_range == family].outermost()


def of_loop(work: Slices) -> Slices | None:
    """The turns of the loop that most of the work is in. The rarest op is tried first, since layers repeat too."""
    counts = np.bincount(work.names)
    # Two stretches with the same sum of these hold the same ops.
    sums = np.append(0, np.cumsum(np.random.default_rng(0).integers(1 << 30, size=len(counts))[work.names]))
    for name in [each for each in np.argsort(counts, kind="stable") if counts[each] > _FEWEST][:_MOST_NAMES]:
        places = np.flatnonzero(work.names == name)
        for uses in range(1, min(_MOST_USES, (len(places) - 1) // _FEWEST) + 1):
            firsts = places[::uses]
            if (is_usual := _is_usual(sums[firsts])).mean() < _ALIKE:
                continue
            # Odd turns at even distances mean that these are a model's layers, and that its last one differs.
            distances = np.diff(np.flatnonzero(~is_usual))
            if len(distances) >= _FEWEST and np.ptp(distances) == 0:
                firsts = firsts[:: distances[0]]
                is_usual = _is_usual(sums[firsts])
            alike = np.flatnonzero(is_usual)
            firsts = firsts + _shift(work, firsts[alike], int(firsts[alike[0] + 1] - firsts[alike[0]]))
            edges = work.starts[np.unique(firsts[firsts < len(work)])]
            if holds_most(steps := Slices.between(edges[:-1], edges[1:]), work):
                return steps
    return None


def _is_usual(sums: Ints) -> Mask:
    """For each stretch between two of these running sums, whether it holds the ops that most do."""
    kinds, sizes = np.unique(np.diff(sums), return_counts=True)
    found: Mask = np.diff(sums) == kinds[sizes.argmax()]
    return found


def _shift(work: Slices, firsts: Ints, length: int) -> int:
    """How many ops later a turn begins: after the longest usual pause, which is where the loop's own Python runs."""
    places = firsts[:: max(len(firsts) // 100, 1), None] + np.arange(length)
    return int(np.median(work.starts[places + 1] - work.ends[places], axis=0).argmax() + 1) % length
