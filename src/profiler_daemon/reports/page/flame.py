"""The flame graph's data: a tree of functions, and each thread's samples in each step."""

import numpy as np

from profiler_daemon.analysis.code import RUNNING, Code, Samples
from profiler_daemon.analysis.profile import Life
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.places import is_library
from profiler_daemon.reports.page.shrink import Json, bin_size, text
from profiler_daemon.reports.page.step_axis import is_numbered, step_axis

_MOST_THREADS = 16
_MOST_CELLS, _MOST_STEPS = 40_000, 500


def flame_graph(code: Code, steps: Steps, stepping_thread: int, share: float, life: Life | None) -> Json | None:
    stacks, axis = code.stacks, step_axis(steps)
    running = np.bincount(stacks.threads, stacks.counts * (stacks.states == RUNNING), len(stacks.names))
    threads = [each for each in np.unique(stacks.threads).tolist() if not code.is_ours[each]]
    threads = sorted(threads, key=lambda each: (each != stepping_thread, -running[each]))[:_MOST_THREADS]
    if life:  # Its samples are counted by row already.
        samples, owners = Samples(stacks.firsts, stacks.stacks, stacks.states, stacks.holds_gil), stacks.threads
        rows, weights = np.where(stacks.stacks >= 0, life.sample_rows, -1), stacks.counts
    else:
        samples, owners = code.samples(np.isin(stacks.threads, threads))
        rows, weights = steps.as_slices().holding(samples.times), np.ones(len(owners), np.int64)
    size = bin_size(len(steps), _MOST_STEPS)
    if not (rows >= 0).any():
        return None
    bins = np.maximum(rows // size * size, _first_whole(steps))
    columns = np.array([owners, np.minimum(bins, rows), samples.stacks, samples.states != RUNNING])[:, rows >= 0]
    cells, places = np.unique(columns, axis=1, return_inverse=True)
    counts = np.bincount(places.ravel(), weights[rows >= 0]).astype(np.int64)
    ends = steps.last_numbers if is_numbered(steps) else axis
    lasts = np.full(len(counts), axis[0])  # The last step that each cell has a sample of.
    np.maximum.at(lasts, places.ravel(), ends[rows[rows >= 0]])
    # If there are too many, the stepping thread's stay, and then the largest.
    kept = np.lexsort((-counts, cells[0] != stepping_thread))[: max(200, int(_MOST_CELLS * share))]

    functions, nodes, found = dict[tuple[str, str], int](), dict[tuple[int, int], int](), dict[int, int]()
    for stack in np.unique(cells[2, kept]).tolist():
        node = -1
        for place in reversed(list(code.path(stack))):
            node = nodes.setdefault((node, functions.setdefault(place[:2], len(functions))), len(nodes))
        found[stack] = node
    return {
        "interval": stacks.interval,
        "binSize": size,
        "leftOut": int(counts.sum() - counts[kept].sum()),
        "threads": [text(code.thread_title(each), 80) for each in threads],
        "functions": [(text(name, 120), text(file, 200), not is_library(file)) for name, file in functions],
        "nodes": list(nodes),
        "cells": [
            (threads.index(thread), int(axis[row]), last, found[stack], waits, count)
            for thread, row, stack, waits, last, count in np.vstack([cells, lasts, counts])[:, kept].T.tolist()
        ],
    }


def _first_whole(steps: Steps) -> int:
    """The row from which each is one step. A journal's earlier ones are far apart, and share no bin."""
    return int(np.flatnonzero(steps.weights > 1).max(initial=-1)) + 1
