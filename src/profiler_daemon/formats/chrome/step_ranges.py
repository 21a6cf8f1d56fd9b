"""Turning a capture's step marks into `ProfilerStep#N` ranges, in the trace that torch has written.

An optimizer's hook runs inside the optimizer's range, and often inside the job's own. A range that was opened there
would partly overlap those, which makes viewers drop it and confuses the ids that tie kernels to ranges. So the hook
leaves only marks, and the steps are drawn here, when it is known where the other ranges ended.
"""

import bisect
import itertools
import mmap
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import BinaryIO

from profiler_daemon.formats.chrome.run_labels import BY_NAME
from profiler_daemon.records import MARK_PREFIX

STEP_MARK = f"{MARK_PREFIX} step "  # And its number.
STEP_END_MARK = f"{MARK_PREFIX} end of step "  # And its number. Only where steps are calls, with time between them.
END_MARK, EARLY_END_MARK = f"{MARK_PREFIX} end of steps", f"{MARK_PREFIX} end within a step"
UNDRAWN_MARK = f"{MARK_PREFIX} steps to draw"  # The job has left that to whoever asked for the capture.

_STEP = b"ProfilerStep#"
_SHORT_TAIL = 0.05  # Of a step. A range that outlasts the optimizer by no more than this belongs to the step whole.
# Kineto escapes no quote in a name, so the name runs up to the next key.
_RANGE = re.compile(
    rb'"cat": "(user_annotation|cpu_op(?=",\s*"name": "Torch-Compiled Region))",\s*"name": "(.*)",\s*'
    rb'"pid": (\d+),\s*"tid": (\d+),\s*"ts": ([\d.]+),\s*"dur": ([\d.]+)'
)


@dataclass
class _Range:
    name: bytes
    thread: tuple[bytes, bytes]
    start: int  # Nanoseconds.
    end: int
    category: bytes
    place: tuple[int, int]  # Where it stands in the file, from "cat" to the end of "dur".

    def text(self, name: bytes, start: int, end: int) -> bytes:
        times = (*divmod(start, 1000), *divmod(end - start, 1000))
        keys = b'"cat": "%b", "name": "%b", "pid": %b, "tid": %b, "ts": %d.%03d, "dur": %d.%03d'
        return keys % (self.category, name, *self.thread, *times)


def is_undrawn(trace: BinaryIO) -> bool:
    if not os.fstat(trace.fileno()).st_size:
        return False
    with mmap.mmap(trace.fileno(), 0, prot=mmap.PROT_READ) as data:
        return re.search(UNDRAWN_MARK.encode(), data) is not None


def draw_steps(trace: BinaryIO, output: BinaryIO) -> None:
    with mmap.mmap(trace.fileno(), 0, prot=mmap.PROT_READ) as data, memoryview(data) as text:
        done = 0
        for changed, name, pieces in sorted(_changes(list(_ranges(data))), key=lambda change: change[0].place):
            output.write(text[done : changed.place[0]])
            # The last piece keeps the `args` that follow in the file.
            output.write(b', "args": {}},\n{"ph": "X", '.join(changed.text(name, *piece) for piece in pieces))
            done = changed.place[1]
        output.write(text[done:])


def _ranges(data: mmap.mmap) -> Iterator[_Range]:
    for found in _RANGE.finditer(data):
        start, length = (int(Decimal(found[group].decode()) * 1000) for group in (5, 6))
        yield _Range(found[2], (found[3], found[4]), start, start + length, found[1], found.span())


def _changes(ranges: list[_Range]) -> Iterator[tuple[_Range, bytes, list[tuple[int, int]]]]:
    """Each range that changes, with its new name, and the start and end of each piece that it becomes."""
    last = next((each for each in ranges if each.name in (END_MARK.encode(), EARLY_END_MARK.encode())), None)
    if last is None:
        return
    ranges = sorted(ranges, key=lambda each: each.start)
    marks = [each for each in ranges if each.name.startswith(STEP_MARK.encode())]
    if not marks:
        return
    if any(each.name.startswith(BY_NAME.encode()) for each in ranges):
        yield from _calls(ranges, marks, last)
        return
    thread = marks[-1].thread
    marks = [each for each in marks if each.thread == thread]
    others = [each for each in ranges if each.thread == thread and not each.name.startswith(MARK_PREFIX.encode())]
    # A range that was open at the stop ends with the last step. Before 2.6, torch may give it no length.
    ends = [last.start if each.end == each.start else min(each.end, last.start) for each in others]
    edges = _edges([*(mark.start for mark in marks), last.start], others, ends)
    for mark, piece in zip(marks, itertools.pairwise(edges), strict=True):
        is_whole = mark is not marks[-1] or last.name == END_MARK.encode() or len(marks) == 1
        yield mark, (_STEP if is_whole else b"Unfinished step ") + mark.name.removeprefix(STEP_MARK.encode()), [piece]
    for each, end in zip(others, ends, strict=True):
        inside = edges[bisect.bisect_right(edges, each.start) : bisect.bisect_left(edges, end)]
        # A profiler of the job's that waits for its turn marks steps too, and readers would count both.
        name = b"The job's " + each.name if each.name.startswith(_STEP) else each.name
        if end > each.start and (inside or end != each.end or name != each.name):
            yield each, name, list(itertools.pairwise([each.start, *inside, end]))


def _calls(
    ranges: list[_Range], marks: list[_Range], last: _Range
) -> Iterator[tuple[_Range, bytes, list[tuple[int, int]]]]:
    """Steps with a mark at each end. They lie inside the job's ranges or around them, so none of those is cut."""
    ends = {each.name: each.start for each in ranges if each.name.startswith(STEP_END_MARK.encode())}
    for mark in marks:
        number = mark.name.removeprefix(STEP_MARK.encode())
        end = ends.get(STEP_END_MARK.encode() + number)
        yield (
            mark,
            (_STEP if end or len(marks) == 1 else b"Unfinished step ") + number,
            [(mark.start, end or last.start)],
        )
    for each in ranges:
        if each.name.startswith(_STEP):
            yield each, b"The job's " + each.name, [(each.start, each.end)]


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
