"""Means over blocks of steps, with their standard errors. Neighbouring steps are alike, and blocks much less so."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from profiler_daemon.formats.arrays import Floats

_T_975 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)  # Student's t, from one degree of freedom.
_MOST_CARRIED_OVER = 0.6


class Mean(NamedTuple):
    value: float
    variance: float  # Of the mean.
    freedom: float  # Degrees of it.


def block_means(sums: Floats, weights: Floats) -> list[Mean]:
    """`sums` has a row for each block and a column for each quantity. `weights` holds each block's steps."""
    count, whole = len(weights), weights.sum()
    values = sums.sum(axis=0) / whole
    variances = ((sums - np.outer(weights, values)) ** 2).sum(axis=0) / whole**2 * count / max(count - 1, 1)
    return [
        Mean(value, variance, count - 1) for value, variance in zip(values.tolist(), variances.tolist(), strict=True)
    ]


def carry_over(series: Floats, block_length: float) -> float:
    """The share of a mean's variance that blocks of that length miss, if each value is correlated with the last."""
    centred = series - series.mean()
    found = float(centred[1:] @ centred[:-1]) / max(float(centred @ centred), 1e-9)
    correlation = min(max(found + (1 + 3 * found) / len(series), 0), 0.95)  # A short series understates it.
    return min(2 * correlation / (block_length * (1 - correlation**2)), _MOST_CARRIED_OVER)


def margin(means: Sequence[Mean]) -> float:
    """Half the width of the 95% interval of their sum or difference, by Welch's rule."""
    variance = sum(each.variance for each in means)
    if variance < 1e-18:
        return 0
    freedom = variance**2 / sum(each.variance**2 / max(each.freedom, 1) for each in means)
    by_table = float(np.interp(freedom, range(1, len(_T_975) + 1), _T_975))
    return float((by_table if freedom <= len(_T_975) else 1.96 + 2.7 / freedom) * np.sqrt(variance))
