"""Keeping series within a budget."""

import dataclasses

import numpy as np

from profiler_daemon.analysis.profile import Series


def fair_share(sizes: list[int], total: int) -> int:
    """The largest limit on each size that keeps their sum within the total."""
    for index, size in enumerate(sorted(sizes)):
        if size > (share := total // (len(sizes) - index)):
            return max(share, 4)
        total -= size
    return max(sizes, default=0)


def thinned(series: Series, most: int) -> Series:
    """With at most that many values, each the mean over its time."""
    if len(series.times) <= most:
        return series
    kept = np.linspace(0, len(series.times), most, endpoint=False).astype(int)
    widths = np.diff(series.times)
    widths = np.maximum(np.append(widths, widths[-1]), 1e-9)
    means = np.add.reduceat(series.values * widths, kept) / np.add.reduceat(widths, kept)
    return dataclasses.replace(series, times=series.times[kept], values=means)
