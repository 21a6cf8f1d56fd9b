"""A stretch of one process's life, put together from its chunks."""

import bisect
import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from profiler_daemon.jobs import STEP_DETAILS, STEPPING_THREAD, XLA_DETAILS
from profiler_daemon.journal import chunks
from profiler_daemon.journal.chunks import MOST_STEPS, Batch, Frame, Recent, Samples, Thinned, Track
from profiler_daemon.records import FOREVER

COLUMNS = (*STEP_DETAILS, *XLA_DETAILS)
PRIVATE_BYTES = "process_private_bytes"

Cell = tuple[int, int, int]  # A stack's node or -1, a state and a role.


@dataclass(slots=True)
class Row:
    """One step, or several of about one length. They need not be neighbours."""

    first: int
    last: int
    count: int
    start: int
    end: int
    dur: int
    sums: list[float]  # Of each of COLUMNS, or of only the first few. NaN was not measured.
    cells: dict[Cell, int] = field(default_factory=dict)  # The count of its samples.

    def absorb(self, other: "Row") -> None:
        """Where only some steps have a figure, the others are taken to be like them."""
        own, theirs = self.count, other.count
        self.sums = [
            a + b if a == a and b == b else a + a * theirs / own if a == a else b + b * own / theirs
            for a, b in zip(self.sums, other.sums, strict=False)
        ]
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)
        self.count, self.dur = min(own + theirs, MOST_STEPS), min(self.dur + other.dur, FOREVER - 1)
        for cell, count in other.cells.items():
            self.cells[cell] = self.cells.get(cell, 0) + count


class Stretch:
    def __init__(self, packed: Iterable[bytes]) -> None:
        """A chunk that is damaged is left out, and counted."""
        self.frames: dict[Frame, int] = {}
        self.nodes: dict[tuple[int, int], int] = {}
        self.rows: list[Row] = []
        self.tracks: dict[object, Track] = {}
        self.later: list[tuple[int, Cell, int]] = []  # Samples from after its last step: when, what and how many.
        self.last_node = -1  # Of the stepping thread's last sample.
        self.missed = self.damaged = 0
        timed: list[tuple[int, Cell, int]] = []
        steps: list[Row] = []
        for data in packed:
            try:
                if isinstance(chunk := chunks.unpack(data), Thinned):
                    self._add_thinned(chunk)
                else:
                    self._add_recent(chunk, steps, timed)
            except (ValueError, IndexError):
                self.damaged += 1
        self._place(timed, sorted(steps, key=lambda row: row.start))
        self.rows = sorted([*self.rows, *steps], key=lambda row: row.start)

    def _add_thinned(self, chunk: Thinned) -> None:
        rows, nodes = [Row(*each) for each in chunk.rows], self._add_nodes(chunk.samples)
        if chunk.columns != list(COLUMNS[: len(chunk.columns)]):
            for row in rows:
                known = dict(zip(chunk.columns, row.sums, strict=False))
                row.sums = [known.get(name, math.nan) for name in COLUMNS]
        for row in rows:
            row.sums = row.sums[: len(COLUMNS)] + [math.nan] * (len(STEP_DETAILS) - len(row.sums))
        for index, node, state, role, count in chunk.samples.rows:
            rows[index].cells[nodes[node], state, role] = count
        self.rows += [row for row in rows if row.count > 0]
        self.missed += chunk.samples.missed
        self._add_tracks(chunk.tracks)

    def _add_recent(self, chunk: Recent, steps: list[Row], timed: list[tuple[int, Cell, int]]) -> None:
        for batch in chunk.steps:
            steps += _rows_of(batch, chunk.offset)
        self._add_tracks(chunk.tracks)
        for samples in map(chunks.unpack_samples, chunk.samples):
            nodes = self._add_nodes(samples)
            timed += [
                (when + chunk.offset, (nodes[node], state, role), count)
                for when, node, state, role, count in samples.rows
            ]
            self.missed += samples.missed
            for pid, when, size in samples.memory:
                if (track := self.tracks.get((PRIVATE_BYTES, pid))) is None:
                    track = self.tracks[PRIVATE_BYTES, pid] = Track(
                        PRIVATE_BYTES, "Private memory", "bytes", {}, pid, [], []
                    )
                track.times.append(when + chunk.offset)
                track.values.append(size)

    def _add_nodes(self, samples: Samples) -> list[int]:
        """Our node for each of theirs, and last, for -1."""
        frames = [self.frames.setdefault(each, len(self.frames)) for each in samples.frames]
        nodes, found = self.nodes, list[int]()
        for parent, frame in samples.nodes:
            found.append(nodes.setdefault((found[parent] if parent >= 0 else -1, frames[frame]), len(nodes)))
        return [*found, -1]

    def _add_tracks(self, tracks: list[Track]) -> None:
        for track in (each for each in tracks if len(each.times) == len(each.values)):
            if (known := self.tracks.setdefault((track.name, track.pid, *track.labels.items()), track)) is not track:
                known.times += track.times
                known.values += track.values

    def _place(self, timed: list[tuple[int, Cell, int]], steps: list[Row]) -> None:
        starts, end = [row.start for row in steps], steps[-1].end if steps else 0
        for when, cell, count in sorted(timed):
            self.last_node = cell[0] if cell[2] == STEPPING_THREAD else self.last_node
            if when > end:
                self.later.append((when, cell, count))
            elif (index := bisect.bisect_right(starts, when) - 1) >= 0 and when <= steps[index].end:
                steps[index].cells[cell] = steps[index].cells.get(cell, 0) + count

    def stack(self, node: int) -> list[Frame]:
        """The innermost frame first."""
        nodes, frames, found = list(self.nodes), list(self.frames), []
        while node >= 0:
            node, frame = nodes[node]
            found.append(frames[frame])
        return found


def _rows_of(batch: Batch, offset: int) -> list[Row]:
    """Raises ValueError."""
    starts, ends, numbers = array("q", batch.start), array("q", batch.end), array("d", batch.value)
    names = COLUMNS if batch.details.keys() - set(STEP_DETAILS) else STEP_DETAILS
    columns = [array("d", batch.details[name]) if name in batch.details else [math.nan] * len(starts) for name in names]
    rows = []
    for number, start, end, *sums in zip(numbers, starts, ends, *columns, strict=True):
        if not (0 <= number <= MOST_STEPS and 0 <= start + offset <= end + offset < FOREVER):
            raise ValueError("a step's number or times are impossible")
        rows.append(Row(int(number), int(number), 1, start + offset, end + offset, end - start, sums))
    return rows
