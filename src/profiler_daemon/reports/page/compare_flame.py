"""The flame graph of a difference: one tree of both sides' stacks, with each side's time in a step."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis.run import Run
from profiler_daemon.formats.arrays import Mask
from profiler_daemon.places import Place, is_library
from profiler_daemon.reports.compare.differences import function_key, shared_files
from profiler_daemon.reports.compare.model import Outcome
from profiler_daemon.reports.compare.side import Side
from profiler_daemon.reports.page.shrink import Json, text

_MOST_STACKS = 4000

_Stack = tuple[Place, ...]  # The outermost frame first.


def flame_of_difference(outcome: Outcome, scale: float) -> Json | None:
    """Each node is a parent, a name, a file, whether that is the user's, and A's and B's time, children included."""
    before, after = stacks = [_stacks(side) for side in outcome.sides]
    if not (before and after):
        return None
    shared = shared_files(*({place for stack in each for place in stack} for each in stacks))
    indices: dict[tuple[int, tuple[str, str]], int] = {}
    places, times = list[tuple[int, Place]](), list[list[float]]()
    for side, step_us in enumerate(outcome.corrected_us):
        whole = stacks[side].total()
        for stack, samples in stacks[side].most_common(max(100, int(_MOST_STACKS * scale))):
            node = -1
            for place in stack:
                parent, node = node, indices.setdefault((node, function_key(place, shared)), len(indices))
                if node == len(places):
                    places.append((parent, place))
                    times.append([0, 0])
                times[node][side] += step_us * samples / whole
    return {
        "samples": [each.total() for each in stacks],
        "nodes": [
            (parent, text(place.function, 120), text(place.file, 200), not is_library(place.file), *map(round, both))
            for (parent, place), both in zip(places, times, strict=True)
        ],
    }


def _stacks(side: Side) -> Counter[_Stack]:
    found = Counter[_Stack]()
    for run in side.runs:
        for stack, samples in _of_run(run, side.weights[run] > 0):
            found[stack] += samples
    return found


def _of_run(run: Run, is_counted: Mask) -> Iterator[tuple[_Stack, int]]:
    """Of its stepping thread."""
    if not (code := run.code):
        return
    is_own = code.stacks.threads == run.stepping_thread
    if run.life:
        nodes, counts, rows = code.stacks.stacks[is_own], code.stacks.counts[is_own], run.life.sample_rows[is_own]
    else:
        samples, _ = code.samples(is_own)
        nodes, counts, rows = samples.stacks, np.ones(len(samples.stacks)), run.steps.as_slices().holding(samples.times)
    chosen = np.append(is_counted, False)[rows] & (nodes >= 0)
    totals = np.bincount(nodes[chosen], counts[chosen])
    for node in np.flatnonzero(totals).tolist():
        yield tuple(reversed(list(code.path(node)))), int(totals[node])
