"""Where each of a run's steps lies on the charts' two axes: that of steps, and that of time."""

from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.formats.arrays import Floats, Ints


class Segments(NamedTuple):
    """Parts of the axes that do not overlap, in order. Each shows one row of the steps."""

    rows: Ints
    firsts: Ints
    lasts: Ints
    starts: Floats
    ends: Floats


def is_numbered(steps: Steps) -> bool:
    """Whether the steps' numbers can be the axis. They repeat in a trace of several profiling cycles."""
    return bool((np.diff(steps.numbers) > 0).all())


def step_axis(steps: Steps) -> Ints:
    return steps.numbers if is_numbered(steps) else np.arange(len(steps))


def segments(run: Run) -> Segments:
    steps, axis = run.steps, step_axis(run.steps)
    found = Segments(np.arange(len(steps)), axis, axis, steps.starts, run.life.ends if run.life else steps.ends)
    if steps.lasts is not None and is_numbered(steps):
        found = _slowest_on_top(found._replace(lasts=steps.lasts), steps.durs)
    starts = np.maximum.accumulate(found.starts)
    return found._replace(starts=starts, ends=np.fmax(starts, np.minimum(found.ends, np.append(starts[1:], np.inf))))


def _slowest_on_top(rows: Segments, durs: Floats) -> Segments:
    """A journal's row holds steps of about one length, so a row of slow ones may lie within a row of usual ones."""
    edges = np.union1d(rows.firsts, rows.lasts + 1)
    begins, afters = np.searchsorted(edges, rows.firsts), np.searchsorted(edges, rows.lasts + 1)
    owners = np.full(len(edges) - 1, -1)
    for row in np.argsort(durs).tolist():
        owners[begins[row] : afters[row]] = row
    # Each edge is the start of one row or the end of another, and may be both.
    starts, ends = np.zeros((2, len(edges)))
    starts[afters], starts[begins] = rows.ends, rows.starts
    ends[begins], ends[afters] = rows.starts, rows.ends
    kept = owners >= 0
    return Segments(owners[kept], edges[:-1][kept], edges[1:][kept] - 1, starts[:-1][kept], ends[1:][kept])
