"""How long steps took: the median, the tail and the slowest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.steps import Steps, counted


class Percentiles(NamedTuple):
    """Each is the length of a step that happened, by the nearest rank, in microseconds."""

    p50: float
    p95: float
    p99: float
    max: float


def step_percentiles(runs: Sequence[Steps]) -> Percentiles | None:
    """Of the steps that count, in all of these runs together."""
    chosen = [(steps, counted(steps)) for steps in runs if len(steps)]
    if not chosen:
        return None
    durs = np.concatenate([steps.durs[rows] for steps, rows in chosen])
    shares = [0.5, 0.95, 0.99, 1]
    if all(steps.counts is None for steps, _ in chosen):
        durs.sort()
        return Percentiles(*durs[np.ceil(np.multiply(shares, len(durs)) - 1e-9).astype(int) - 1].tolist())
    weights = np.concatenate([steps.weights[rows] for steps, rows in chosen])
    order = np.argsort(durs)
    passed = np.cumsum(weights[order])
    return Percentiles(*durs[order][np.searchsorted(passed, np.multiply(shares, passed[-1]) - 1e-6)].tolist())
