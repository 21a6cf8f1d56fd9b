"""Turning a capture's step marks into `ProfilerStep#N` ranges, in the trace that torch has written.

An optimizer's hook runs inside the optimizer's range, and often inside the job's own. A range that was opened there
would partly overlap those, which makes viewers drop it and confuses the ids that tie kernels to ranges. So the hook
leaves only marks, and the steps are drawn here, when it is known where the other ranges ended.
"""

import bisect
import itertools
import mmap
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import BinaryIO

from profiler_daemon.records import MARK_PREFIX

STEP_PREFIX = "ProfilerStep#"
END_MARK = f"{MARK_PREFIX} end of steps"

_SHORT_TAIL = 0.05  # Of a step. A range that outlasts the optimizer by no more than this belongs to the step whole.
# Kineto escapes no quote in a name, so the name runs up to the next key.
_RANGE = re.compile(
    rb'"cat": "(?:user_annotation|cpu_op(?=",\s*"name": "Torch-Compiled Region))",\s*"name": "(.*)",\s*'
    rb'"pid": (\d+),\s*"tid": (\d+),\s*("ts": ([\d.]+),\s*"dur": ([\d.]+))'
)


@dataclass
class _Range:
    name: bytes
    thread: tuple[bytes, bytes]
    start: int  # Nanoseconds.
    end: int
    header: bytes  # Its text from "cat" up to "ts".
    place: tuple[int, int]  # Where "ts" and "dur" stand in the file.


def draw_steps(trace: BinaryIO, output: BinaryIO) -> None:
    with mmap.mmap(trace.fileno(), 0, prot=mmap.PROT_READ) as data, memoryview(data) as text:
        done = 0
        for changed, pieces in sorted(_changes(list(_ranges(data))), key=lambda change: change[0].place):
            output.write(text[done : changed.place[0]])
            # The last piece keeps the `args` that follow in the file.
            between = b', "args": {}},\n{"ph": "X", ' + changed.header
            output.write(between.join(_times(*piece) for piece in pieces))
            done = changed.place[1]
        output.write(text[done:])


def _ranges(data: mmap.mmap) -> Iterator[_Range]:
    for found in _RANGE.finditer(data):
        start, length = (int(Decimal(found[group].decode()) * 1000) for group in (5, 6))
        header = data[found.start() : found.start(4)]
        yield _Range(found[1], (found[2], found[3]), start, start + length, header, found.span(4))


def _times(start: int, end: int) -> bytes:
    return b'"ts": %d.%03d, "dur": %d.%03d' % (*divmod(start, 1000), *divmod(end - start, 1000))


def _changes(ranges: list[_Range]) -> Iterator[tuple[_Range, list[tuple[int, int]]]]:
    """Each range that changes, with the start and end of each piece that it becomes."""
    last = next((each for each in ranges if each.name == END_MARK.encode()), None)
    if last is None:
        return
    ranges = sorted((each for each in ranges if each.thread == last.thread), key=lambda each: each.start)
    marks = [each for each in ranges if each.name.startswith(STEP_PREFIX.encode())]
    others = [each for each in ranges if not each.name.startswith((STEP_PREFIX.encode(), MARK_PREFIX.encode()))]
    if not marks:
        return
    # A range that was open at the stop has torch's own end, or before 2.6 no length. It ends with the last step.
    ends = [last.start if each.end == each.start else min(each.end, last.start) for each in others]
    edges = _edges([*(mark.start for mark in marks), last.start], others, ends)
    yield from ((mark, [piece]) for mark, piece in zip(marks, itertools.pairwise(edges), strict=True))
    for each, end in zip(others, ends, strict=True):
        inside = edges[bisect.bisect_right(edges, each.start) : bisect.bisect_left(edges, end)]
        if end > each.start and (inside or end != each.end):
            yield each, list(itertools.pairwise([each.start, *inside, end]))


def _edges(marked: list[int], ranges: list[_Range], ends: list[int]) -> list[int]:
    """The steps' edges, each moved past the ranges that end just after it.

    The first and last edges cannot move, so moving past a long tail would make the first step long and the last short.
    """
    crossing = []
    for each, end in zip(ranges, ends, strict=True):
        index = bisect.bisect_right(marked, each.start)
        if 0 < index < len(marked) - 1 and marked[index] < end < marked[index + 1]:
            crossing.append((each.name, index, end))
    short = {
        name
        for name, index, end in crossing
        if end - marked[index] <= _SHORT_TAIL * (marked[index] - marked[index - 1])
        or name.startswith(b"Optimizer.step#")
    }
    edges = list(marked)
    for name, index, end in crossing:
        if name in short:
            edges[index] = max(edges[index], end)
    return edges
