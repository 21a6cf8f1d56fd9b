"""What is worth a finding in a journal. Over hours, a slow stretch is a small share, and some step always doubles."""

from collections.abc import Iterator

import numpy as np

from profiler_daemon.causes.cases import LEAST_SHARE, Case, Comparison
from profiler_daemon.causes.cause import Cause
from profiler_daemon.formats.arrays import Floats, Mask

_NEAR, _FEWEST_STEPS, _MOST_STRETCHES = 8, 8, 6
_LEAST_TOTAL_US = 0.25e6  # Less has too few samples to be explained.
_LEAST_STRETCH_US, _LEAST_STRETCH_SHARE = (0.5e6, 30e6), 0.0005  # The share, but within these bounds.
_LEAST_LONE_US, _LEAST_LONE_SHARE = 10e6, 0.01


class LongComparison(Comparison):
    def matters(self, cause: Cause, extra: Floats, hit: Mask) -> bool:
        return bool(self._stretches(extra, hit)) or self._matters_scattered(cause, extra, hit)

    def _matters_scattered(self, cause: Cause, extra: Floats, hit: Mask) -> bool:
        share = (extra * self.steps.weights)[hit].sum() / self.total(self.steps.durs)
        is_large = (
            share >= (LEAST_SHARE if cause.is_noisy else _LEAST_LONE_SHARE)
            or extra[hit].max(initial=0) >= _LEAST_LONE_US
        )
        return super().matters(cause, extra, hit) and bool(is_large)

    def apart(self, case: Case) -> Iterator[Case]:
        if self.total(case.extra * case.chosen) < _LEAST_TOTAL_US:
            return
        stretches = [] if case.is_steady else self._stretches(case.extra, case.chosen)
        yield from (case._replace(chosen=each) for each in stretches)
        rest = case.chosen & ~np.any([np.zeros_like(case.chosen), *stretches], axis=0)
        if case.is_steady or self._matters_scattered(case.cause, case.extra, rest):
            yield case._replace(chosen=rest)

    def _stretches(self, extra: Floats, hit: Mask) -> list[Mask]:
        """Runs of steps of which most were hit, the costliest first."""
        steps = self.steps
        firsts, lasts, counts = steps.numbers, steps.last_numbers, steps.weights
        rows = np.flatnonzero(hit & (10 * counts > lasts - firsts))
        if not len(rows):
            return []
        reached = np.maximum.accumulate(lasts[rows])
        starts = np.flatnonzero(np.append(True, firsts[rows][1:] > reached[:-1] + _NEAR))
        first, last = firsts[rows][starts], np.maximum.reduceat(lasts[rows], starts)
        count, cost = (np.add.reduceat(each[rows], starts) for each in (counts, counts * extra))
        least = np.clip(_LEAST_STRETCH_SHARE * self.total(steps.durs), *_LEAST_STRETCH_US)
        kept = np.flatnonzero((count >= _FEWEST_STEPS) & (2 * count > last - first) & (cost >= least))
        kept = kept[np.argsort(-cost[kept])][:_MOST_STRETCHES]
        return [hit & (firsts >= first[each]) & (lasts <= last[each]) for each in kept]
