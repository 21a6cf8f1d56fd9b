"""Sampled stacks as nested slices, a track for each thread."""

import numpy as np

from profiler_daemon.analysis.code import RUNNING, Code
from profiler_daemon.analysis.profile import Spans
from profiler_daemon.formats.stacks import Stacks
from profiler_daemon.jobs import PYTHON_STACK

_MOST_THREADS = 24
_MOST_ROWS = 20_000  # Of one thread. A longer capture is drawn from fewer samples.
_INSET = 0.01  # Microseconds for each level, so that rounding never leaves a slice outside its parent.


def stack_spans(stacks: Stacks) -> list[Spans]:
    """The job's main thread, then those that ran most."""
    code = Code(stacks)
    running = np.bincount(stacks.threads, stacks.counts * (stacks.states == RUNNING), len(stacks.names))
    threads = [index for index in np.unique(stacks.threads).tolist() if not code.is_ours[index]]
    threads.sort(key=lambda index: (stacks.names[index][1] != stacks.pid, -running[index]))
    return [_of_thread(code, index) for index in threads[:_MOST_THREADS]]


def _of_thread(code: Code, thread: int) -> Spans:
    rows = np.flatnonzero(code.stacks.threads == thread)
    stride = -(-len(rows) // _MOST_ROWS)
    own, reach = code.stacks.rows(rows[::stride]), code.stacks.interval * stride
    halves = np.minimum((own.firsts[1:] - own.lasts[:-1]).clip(0) / 2, 2 * reach)
    starts, ends = own.firsts - np.append(reach / 2, halves), own.lasts + np.append(halves, reach / 2)
    spans: list[list[float]] = []
    nodes: list[int] = []
    opened: list[int] = []  # Indices of the spans in the stack now, the outermost first.
    for node, start, end in zip(own.stacks.tolist(), starts.tolist(), ends.tolist(), strict=True):
        path = []
        while node >= 0:
            path.append(node)
            node = code.parents[node]
        if opened and start - spans[opened[0]][1] > 1:
            opened.clear()
        for depth, each in enumerate(reversed(path)):
            if depth >= len(opened) or nodes[opened[depth]] != each:
                opened[depth:] = [len(spans)]
                nodes.append(each)
                spans.append([start + depth * _INSET, 0])
            spans[opened[depth]][1] = end - depth * _INSET
        del opened[len(path) :]
    pid, tid, name = code.stacks.names[thread]
    labels, track = [str(code.place_of(each)) for each in nodes], f"{tid} {name}".rstrip()
    firsts, lasts = np.array(spans).reshape(-1, 2).T
    return Spans(PYTHON_STACK.name, PYTHON_STACK.title, pid, firsts, lasts, labels=labels, track=track)
