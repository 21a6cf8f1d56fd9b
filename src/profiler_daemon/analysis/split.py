"""Adding up a trace's moments for each step, op and place in the code.

A trace is taken a window at a time, since each share is an array over every edge of every slice.
"""

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.code import Site
from profiler_daemon.analysis.moments import RUNNING, Moments
from profiler_daemon.analysis.slices import Grid, Slices
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.analysis.traced import Traced
from profiler_daemon.analysis.whole_trace import WholeTrace
from profiler_daemon.formats.arrays import Floats, Ints

_WINDOW = 100_000  # Slices and states.
_STRIDE = 250  # One in so many is looked at, to place the windows.


class Split(NamedTuple):
    """Microseconds."""

    parts: dict[str, Floats]  # For each step. They add up to its length.
    measures: dict[str, Floats]  # For each step. They are only evidence.
    of_ops: dict[str, Floats]  # For each op of the stepping process, children included. One that is absent is zero.
    places: dict[str, Tally[Site]]  # For each part and measure: where in its code the stepping thread was.


def split_moments(traced: Traced, claim: Callable[[Moments], None], op_parts: Collection[str]) -> Split:
    """`op_parts` are the parts that are also wanted for each op."""
    found = Split({}, {}, {}, {})
    places: dict[str, list[Tally[Site]]] = {}

    def add(totals: dict[str, Floats], name: str, share: Floats, slices: Slices, places: Ints, size: int) -> None:
        if name not in totals:
            totals[name] = np.zeros(size)
        totals[name][places] += moments.grid.time(share, slices)

    for moments, step_places, op_places in _windows(WholeTrace(traced)):
        claim(moments)
        moments.finish()
        steps = traced.steps.only()[step_places]
        for totals, shares in ((found.parts, moments.parts), (found.measures, moments.measures)):
            for name, share in shares.items():
                add(totals, name, share, steps, step_places, len(traced.steps))
        running = moments.parts["on_cpu"] + moments.parts["unmeasured"]
        for name, share in (*moments.parts.items(), (RUNNING, running)):
            if (name in op_parts or name == RUNNING) and share.any():
                add(found.of_ops, name, share, moments.ops, op_places, len(traced.ops))
        for name, tally in moments.tally_places():
            places.setdefault(name, []).append(tally)
    return found._replace(places={name: Tally.joined(each) for name, each in places.items()})


def _windows(whole: WholeTrace) -> Iterator[tuple[Moments, Ints, Ints]]:
    """Each with the indices of its steps and of its ops."""
    groups = [whole.ops, *whole.groups.values(), *whole.spans.values()]
    states = [*whole.own, *itertools.chain(*whole.others.values()), *whole.workers, *whole.pool]
    start = min(whole.traced.steps.starts.min(), whole.ops.starts.min(initial=np.inf))
    end = max(whole.traced.steps.ends.max(), whole.ops.ends.max(initial=-np.inf), start + 1)
    times = [*(each.starts[::_STRIDE] for each in groups), *(each.knots[::_STRIDE] for each in states)]
    cuts = np.sort(np.concatenate(times))[_WINDOW // _STRIDE :: _WINDOW // _STRIDE]
    edges = np.unique(np.concatenate([[start, end], cuts.clip(start, end)]))
    members = zip(*(each.by_window(edges) for each in (whole.traced.steps, *groups)), strict=True)
    for (since, until), (step_places, *places) in zip(itertools.pairwise(edges), members, strict=True):
        ops, *others = chosen = [each[mine] for each, mine in zip(groups, places, strict=True)]
        ends = (each for slices in (*chosen, whole.traced.steps[step_places]) for each in (slices.starts, slices.ends))
        grid = Grid(since, until, [*ends, *(each.between(since, until).knots for each in states)])
        by_name = dict(zip(whole.groups, others, strict=False))
        spans = dict(zip(whole.spans, others[len(by_name) :], strict=True))
        yield Moments(whole, grid, ops, by_name, spans), step_places, places[0]
