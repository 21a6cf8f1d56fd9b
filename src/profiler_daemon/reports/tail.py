"""What a run's slowest steps had that its median steps did not."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.steps import counted
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.analysis.where import by_function
from profiler_daemon.formats.arrays import Mask
from profiler_daemon.places import Place

K = TypeVar("K", bound=Hashable)
Kind = Literal["part", "op", "kernel", "function"]

_SLOWEST = 0.05  # Of the steps.
_FEWEST_STEPS = 3
_LEAST_EXTRA = 0.1  # Of the median.
_LEAST_SHARE, _MOST_OF_KIND = 0.1, 3  # Of the extra time.


class Extra(NamedTuple):
    kind: Kind
    name: str
    extra_us: float
    place: Place | None = None


class Tail(NamedTuple):
    steps: int
    extra_us: float  # Their mean, less that of the steps around the median.
    extras: list[Extra]  # There are none if they were within 10% of the median.


def find_tail(run: Run) -> Tail | None:
    """Of the steps from the 95th percentile up."""
    steps = run.steps
    if not len(steps) or steps.weights[chosen := counted(steps)].sum() < _FEWEST_STEPS:
        return None
    low, high = steps.quantiles(chosen, [0.25, 0.6])
    slow = chosen & (steps.durs > steps.quantiles(chosen, [1 - _SLOWEST])[0])
    middle = chosen & (low <= steps.durs) & (steps.durs <= high)
    if not slow.any():
        slow = chosen & (steps.durs == steps.durs[chosen].max())
    shares = steps.weights * (slow / steps.weights[slow].sum() - middle / steps.weights[middle].sum())
    extra = float(steps.durs @ shares)
    extras = []
    if extra >= _LEAST_EXTRA * high:
        extras = [Extra("part", name, float(part @ shares)) for name, part in steps.parts.items()]
        extras = [
            *_largest(extras, extra),
            *(each for kind in _by_name(run, slow, middle) for each in _largest(kind, extra)),
        ]
    return Tail(int(steps.weights[slow].sum()), extra, extras)


def _largest(extras: list[Extra], whole: float) -> list[Extra]:
    """One can grow by more than the step did, if another shrank or it is on another thread."""
    found = [
        each._replace(extra_us=min(each.extra_us, whole)) for each in extras if each.extra_us >= _LEAST_SHARE * whole
    ]
    return sorted(found, key=lambda each: (-each.extra_us, each.name))[:_MOST_OF_KIND]


def _by_name(run: Run, slow: Mask, middle: Mask) -> Iterator[list[Extra]]:
    def extras(tally: Tally[K]) -> dict[K, float]:
        found, amounts = defaultdict[K, float](float), tally.means(slow) - tally.means(middle)
        for index in np.flatnonzero(amounts).tolist():
            found[tally.keys[index]] += float(amounts[index])
        return found

    if sites := run.costs.sites:
        amounts = extras(sites.renamed(lambda site: site.place[:2]))
        places = [each.site.place for each in by_function(sites, slow, middle)]
        yield [Extra("function", place.function, amounts[place[:2]], place) for place in places]
    named: dict[Kind, Tally[str] | None] = {"op": run.costs.ops, "kernel": run.costs.kernels}
    for kind, tally in named.items():
        if tally:
            yield [Extra(kind, name, amount) for name, amount in extras(tally).items()]
