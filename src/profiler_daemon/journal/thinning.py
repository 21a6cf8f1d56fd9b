"""Making a stretch small. Steps of about one length become one row, so every total stays and slow steps stand apart."""

import math
from collections.abc import Iterable
from statistics import fmean

import msgspec

from profiler_daemon import packing
from profiler_daemon.jobs import STEP_DETAILS
from profiler_daemon.journal.chunks import Recent, Samples, Thinned, Track
from profiler_daemon.journal.stretch import COLUMNS, Cell, Row, Stretch

CLASSES_PER_DOUBLING = 4  # Of a step's length. Each is 19% longer than the one before.
_NEAR = 8  # Steps. Slow ones that are no further apart are one stretch.
_SLOW = 1.2  # Of the median.
_MOST_APART, _MOST_CELLS, _MOST_POINTS, _MOST_TRACKS = 24, 300, 24, 200
_PROFILED = STEP_DETAILS.index("profiled")


def length_class(nanoseconds: float) -> int:
    return int(CLASSES_PER_DOUBLING * math.log2(max(nanoseconds, 1)))


def _kind(row: Row) -> tuple[int, bool, bool]:
    """The first step holds the job's start-up."""
    return length_class(row.dur / row.count), row.sums[_PROFILED] > 0, row.first == 0


def _merged(rows: Iterable[Row], furthest: float) -> list[Row]:
    found, latest = [], dict[object, Row]()
    for row in rows:
        if (before := latest.get(kind := _kind(row))) and row.first - before.last <= furthest:
            before.absorb(row)
        else:
            found.append(row)
            latest[kind] = row
    return found


def _median(rows: list[Row]) -> float:
    left = sum(row.count for row in rows) / 2
    for row in sorted(rows, key=lambda row: row.dur / row.count):
        if (left := left - row.count) <= 0:
            return row.dur / row.count
    return 0


def thin(stretch: Stretch) -> Thinned:
    """It uses the stretch up."""
    rows = _merged(stretch.rows, _NEAR)
    usual = _median(rows)
    rows.sort(key=lambda row: -(row.dur - usual * row.count) * (row.dur > _SLOW * usual * row.count))
    apart = sum(row.dur > _SLOW * usual * row.count for row in rows[:_MOST_APART])
    rows = sorted([*rows[:apart], *_merged(rows[apart:], math.inf)], key=lambda row: row.start)
    cells = [(index, cell, count) for index, row in enumerate(rows) for cell, count in row.cells.items()]
    # A slow row keeps its largest cells, however few its samples are beside the usual rows'.
    totals = [sum(row.cells.values()) for row in rows]
    cells.sort(key=lambda each: -each[2] / math.sqrt(totals[each[0]]))
    samples = _samples(
        stretch, [*cells[:_MOST_CELLS], *((at, (-1, *cell[1:]), count) for at, cell, count in cells[_MOST_CELLS:])]
    )
    samples.missed = stretch.missed
    tracks = sorted(stretch.tracks.values(), key=lambda track: -len(track.times))[:_MOST_TRACKS]
    return Thinned(
        list(COLUMNS[: max((len(row.sums) for row in rows), default=0)]),
        [(row.first, row.last, row.count, row.start, row.end, row.dur, row.sums) for row in rows],
        samples,
        list(map(_fewer_points, tracks)),
    )


def unfinished_step(stretch: Stretch) -> Recent | None:
    """The samples of the step that was under way, which a later chunk holds."""
    if not stretch.later:
        return None
    latest = {cell: when for when, cell, _ in stretch.later}
    samples = _samples(stretch, [(latest[cell], cell, count) for _, cell, count in stretch.later], _MOST_CELLS)
    return Recent(0, samples=[packing.pack(samples)])


def _samples(stretch: Stretch, cells: list[tuple[int, Cell, int]], most: int | None = None) -> Samples:
    """With only the frames that they need."""
    counts = dict[tuple[int, Cell], int]()
    for at, cell, count in cells:
        counts[at, cell] = counts.get((at, cell), 0) + count
    old_nodes, old_frames = list(stretch.nodes), list(stretch.frames)
    found, nodes, frames = Samples(), {-1: -1}, dict[int, int]()
    for (at, (top, state, role)), count in sorted(counts.items(), key=lambda each: -each[1])[:most]:
        path = [top]
        while path[-1] not in nodes:
            path.append(old_nodes[path[-1]][0])
        for node in reversed(path[:-1]):
            parent, frame = old_nodes[node]
            nodes[node] = len(found.nodes)
            found.nodes.append((nodes[parent], frames.setdefault(frame, len(frames))))
        found.rows.append((at, nodes[top], state, role, min(count, (1 << 31) - 1)))
    found.frames = [old_frames[each] for each in frames]
    return found


def _fewer_points(track: Track) -> Track:
    points, size = sorted(zip(track.times, track.values, strict=True)), -(-len(track.times) // _MOST_POINTS) or 1
    parts = [points[first : first + size] for first in range(0, len(points), size)]
    times, values = [part[len(part) // 2][0] for part in parts], [fmean(value for _, value in part) for part in parts]
    return msgspec.structs.replace(track, times=times, values=values)
