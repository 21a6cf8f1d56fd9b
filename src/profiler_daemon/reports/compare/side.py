"""One side of a comparison: its runs, which of their steps count, and the blocks that those fall into."""

import math
from collections.abc import Hashable, Iterable
from typing import TypeVar

import numpy as np

from profiler_daemon.analysis.captures import group_ranks
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.steps import Steps, counted
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.arrays import Floats, Ints, Mask
from profiler_daemon.reports.compare.means import Mean, block_means, carry_over

K = TypeVar("K", bound=Hashable)

FEWEST_STEPS = 3  # With fewer, the steps cannot show how much they vary.
_FEWEST_BLOCKS, _MOST_BLOCKS = 5, 10
_FEWEST_REPEATS = 3  # With as many captures, each is one block.
_MOST_ONE_OFFS = 2


class Side:
    """Its ranks share their blocks, since they step together. A capture is one run of the job, with all its ranks."""

    def __init__(self, name: str, runs: list[Run]) -> None:
        self.name, self.runs = name, [run for run in runs if len(run.steps) and run.steps.durs.sum() > 0]
        if not self.runs:
            raise ProfilerError(f"{name} has no steps to compare. {' '.join(runs[0].notes)}".strip())
        self.captures = [*group_ranks(self.runs), *([run] for run in self.runs if run.identity.rank is None)]
        self.weights: dict[Run, Floats] = {}  # For each row: the steps that it counts for, over its capture's ranks.
        self.one_offs: dict[Run, Mask] = {}
        self._blocks: dict[Run, Ints] = {}
        first = 0
        for capture in self.captures:
            for run in capture:
                weights, self.one_offs[run], blocks = _lay_out(run.steps)
                self.weights[run] = weights / len(capture)
                self._blocks[run] = first + blocks * (len(self.captures) < _FEWEST_REPEATS)
            first = max(int(self._blocks[run].max()) for run in capture) + 1
        self._sizes: Floats = np.sum(
            [np.bincount(self._blocks[run], self.weights[run], first) for run in self.runs], axis=0
        )
        self.step_count = round(float(self._sizes.sum()))

    def means(self, tallies: Iterable[tuple[Run, Tally[K]]]) -> dict[K, Mean]:
        """Of one step, for each key. A run may come with several tallies, which are added."""
        sums: dict[K, Floats] = {}
        for run, tally in tallies:
            used, columns = np.unique(tally.indices, return_inverse=True)
            cells = columns * len(self._sizes) + self._blocks[run][tally.rows]
            amounts = np.nan_to_num(tally.amounts) * self.weights[run][tally.rows]
            found = np.bincount(cells, amounts, len(used) * len(self._sizes)).reshape(-1, len(self._sizes))
            for index, blocks in zip(used.tolist(), found, strict=True):
                sums[tally.keys[index]] = sums.get(tally.keys[index], 0.0) + blocks.astype(float)
        table, has_steps = np.array(list(sums.values())).reshape(-1, len(self._sizes)).T, self._sizes > 0
        return dict(zip(sums, block_means(table[has_steps], self._sizes[has_steps]), strict=True))

    def mean(self, values: Iterable[Floats]) -> Mean:
        """Of a value for each step of each run."""
        return self.means((run, Tally.of_columns({0: each})) for run, each in zip(self.runs, values, strict=True))[0]

    def step_time(self, durs: list[Floats]) -> Mean:
        """`durs` are those of each run's steps. Where steps stay alike for long, the blocks understate the variance."""
        mean, series = self.mean(durs), durs[0][self.weights[self.runs[0]] > 0]
        understated = carry_over(series, self.step_count / np.count_nonzero(self._sizes))
        return mean._replace(variance=mean.variance / (1 - understated))


def _lay_out(steps: Steps) -> tuple[Floats, Mask, Ints]:
    """Each row's weight, whether it is a slow step that does not recur, and its block."""
    weights = steps.weights * counted(steps)
    slow = _slow_steps(steps, weights > 0)
    one_offs = np.zeros(len(steps), bool)
    period = _period(steps, weights > 0, slow)
    if period and (periods := int(weights.sum()) // period) > 1:
        # A part of a period would count its slow step too much or too little.
        places = np.cumsum(weights) - 1
        blocks = places // period * min(periods, _MOST_BLOCKS) // periods
        return weights * (places < periods * period), one_offs, blocks.clip(0, periods - 1).astype(np.int64)
    if weights[slow].sum() <= _MOST_ONE_OFFS:
        weights, one_offs = weights * ~slow, slow
    count = min(max(math.isqrt(int(weights.sum())) // 3, _FEWEST_BLOCKS), _MOST_BLOCKS)
    blocks = (np.cumsum(weights) - weights / 2) * count // weights.sum()
    return weights, one_offs, blocks.clip(0, count - 1).astype(np.int64)


def _slow_steps(steps: Steps, chosen: Mask) -> Mask:
    """Those a quarter over the median, and far beyond the others' spread."""
    low, middle, high = steps.quantiles(chosen, [0.25, 0.5, 0.75])
    found: Mask = chosen & (steps.durs > max(1.25 * middle, high + 3 * (high - low))) & (chosen.sum() > FEWEST_STEPS)
    return found


def _period(steps: Steps, chosen: Mask, slow: Mask) -> int:
    """In steps, if like slow ones come at one interval throughout, as checkpoints do. Otherwise 0."""
    places, durs = np.flatnonzero(slow[chosen]), steps.durs[slow] - np.median(steps.durs[chosen])
    if len(places) < 2 or steps.weights.max() > 1 or np.ptp(np.diff(places)) or durs.max() > 2 * durs.min():
        return 0
    period = int(places[1] - places[0])
    return period if places[0] < period and chosen.sum() - places[-1] <= period else 0
