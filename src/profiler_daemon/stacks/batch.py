"""Samples on their way to a `stacks` record. Each record stands alone, with its own table of frames."""

from array import array

from profiler_daemon.records import HOLDS_GIL, Record, time_column
from profiler_daemon.stacks.code import Frame
from profiler_daemon.stacks.interpreter import CUT, Stack
from profiler_daemon.stacks.process import Sample


class _Row:
    __slots__ = ("count", "first", "ids", "last", "sample")

    def __init__(self, ids: tuple[int, int], sample: Sample, time: int) -> None:
        self.ids, self.sample, self.first, self.last, self.count = ids, sample, time, time, 1


class Batch:
    def __init__(self, interval: int) -> None:
        self._interval = interval
        self._rows: list[_Row] = []
        self._latest: dict[tuple[int, int], _Row] = {}
        self.torn = self.skipped = 0

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, ids: tuple[int, int], sample: Sample, time: int) -> None:
        """A thread that sleeps on is one row, however long."""
        row = self._latest.get(ids)
        if row and row.sample is sample:
            row.last, row.count = time, row.count + 1
        elif sample.stack:
            row = self._latest[ids] = _Row(ids, sample, time)
            self._rows.append(row)

    def record(self, offset: int, names: dict[tuple[int, int], str]) -> Record:
        rows, frames, nodes, tops = self._rows, dict[Frame, int](), dict[tuple[int, int], int](), dict[Stack, int]()

        def node_of(stack: Stack) -> int:
            if (node := tops.get(stack, -1)) < 0:
                for frame in reversed(stack):
                    node = nodes.setdefault((node, frames.setdefault(frame, len(frames))), len(nodes))
                tops[stack] = node
            return node

        threads = {ids: index for index, ids in enumerate(self._latest)}
        stacks = array("i", [node_of(row.sample.stack) for row in rows])
        return {
            "type": "stacks",
            "rows": len(rows),
            "interval": self._interval,
            "frames": list(frames),
            "parents": array("i", [parent for parent, _ in nodes]).tobytes(),
            "nodes": array("i", [frame for _, frame in nodes]).tobytes(),
            "threads": [(*ids, names.get(ids, "")) for ids in threads],
            "first": time_column((row.first for row in rows), offset),
            "last": time_column((row.last for row in rows), offset),
            "count": array("i", [row.count for row in rows]).tobytes(),
            "thread": array("i", [threads[row.ids] for row in rows]).tobytes(),
            "stack": stacks.tobytes(),
            "state": bytes(row.sample.state | HOLDS_GIL * row.sample.holds_gil for row in rows),
            "torn": self.torn,
            "skipped": self.skipped,
            "cut": sum(row.count for row in rows if row.sample.stack[-1] is CUT),
        }
