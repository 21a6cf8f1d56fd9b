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


class StackTree:
    """Each stack is a node: its caller's node, or -1, and its frame."""

    def __init__(self) -> None:
        self.frames, self.nodes, self._tops = dict[Frame, int](), dict[tuple[int, int], int](), dict[Stack, int]()

    def node_of(self, stack: Stack) -> int:
        if (node := self._tops.get(stack, -1)) < 0:
            for frame in reversed(stack):
                node = self.nodes.setdefault((node, self.frames.setdefault(frame, len(self.frames))), len(self.nodes))
            self._tops[stack] = node
        return node


class Batch:
    def __init__(self, interval: int) -> None:
        self._interval = interval
        self.rows: list[_Row] = []
        self._latest: dict[tuple[int, int], _Row] = {}
        self.torn = self.skipped = 0
        self.memory: list[tuple[int, int, int]] = []  # A pid, a time, and its private bytes.

    def __len__(self) -> int:
        return len(self.rows)

    def add(self, ids: tuple[int, int], sample: Sample, time: int) -> None:
        """A thread that sleeps on is one row, however long."""
        row = self._latest.get(ids)
        if row and row.sample is sample:
            row.last, row.count = time, row.count + 1
        elif sample.stack:
            row = self._latest[ids] = _Row(ids, sample, time)
            self.rows.append(row)

    def record(self, offset: int, names: dict[tuple[int, int], str]) -> Record:
        rows, tree = self.rows, StackTree()
        threads = {ids: index for index, ids in enumerate(self._latest)}
        stacks = array("i", [tree.node_of(row.sample.stack) for row in rows])
        return {
            "type": "stacks",
            "rows": len(rows),
            "interval": self._interval,
            "frames": list(tree.frames),
            "parents": array("i", [parent for parent, _ in tree.nodes]).tobytes(),
            "nodes": array("i", [frame for _, frame in tree.nodes]).tobytes(),
            "threads": [(*ids, names.get(ids, "")) for ids in threads],
            "first": time_column((row.first for row in rows), offset),
            "last": time_column((row.last for row in rows), offset),
            "count": array("i", [row.count for row in rows]).tobytes(),
            "thread": array("i", [threads[row.ids] for row in rows]).tobytes(),
            "stack": stacks.tobytes(),
            "state": bytes(row.sample.state | HOLDS_GIL * row.sample.holds_gil for row in rows),
            "memory": [(pid, time + offset, size) for pid, time, size in self.memory],
            "torn": self.torn,
            "skipped": self.skipped,
            "cut": sum(row.count for row in rows if row.sample.stack[-1] is CUT),
        }
