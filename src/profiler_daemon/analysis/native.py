"""Which library and function the CPU time of each op went to."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.profile import IS_RANGE, Leaves, Trace
from profiler_daemon.analysis.slices import Slices
from profiler_daemon.formats.arrays import Floats, Ints, Mask

# A thread in OpenMP's own library waits for the others. The work that it is given runs in the caller's library.
_OPENMP = re.compile(r"lib(gomp|i?omp)")
_MOST_OPS, _MOST_LEAVES = 20, 4
_FEWEST_SAMPLES = 5


class Leaf(NamedTuple):
    library: str
    function: str  # Empty if the library has no symbol there.
    share: float

    @property
    def title(self) -> str:
        if _OPENMP.match(self.library):
            return f"OpenMP's spinning ({self.library})"
        return f"{self.function} ({self.library})" if self.function else self.library


class OpLeaves(NamedTuple):
    op: str
    samples: int
    leaves: list[Leaf]


class Native:
    """A thread with no ops of its own works for the stepping thread's, unless it is one of `python_tids`."""

    def __init__(self, leaves: Leaves, trace: Trace, ops: Slices, thread: int, python_tids: list[int]) -> None:
        self._leaves, self._names = leaves, trace.names
        ops = ops.only(IS_RANGE)
        ops = ops[ops.column(IS_RANGE) == 0]
        by_tid: dict[object, int] = dict.fromkeys(python_tids, -1)
        by_tid |= {trace.threads[each][1]: each for each in np.unique(ops.threads).tolist()}
        owners = np.array([by_tid.get(tid, thread) for tid in leaves.tids.tolist()], np.int64)
        self._ops: Ints = np.full(len(owners), -1)
        for each in np.unique(owners).tolist():
            its = ops[ops.threads == each]
            self._ops[owners == each] = np.append(its.names, -1)[its.innermost(leaves.times[owners == each])]
        self._spins: Mask = np.array([bool(_OPENMP.match(each[0])) for each in leaves.symbols], bool)[leaves.indices]

    def spinning_share(self, steps: Slices) -> Floats:
        """Of all threads' samples in ops, in each step."""
        times, in_ops = self._leaves.times, self._ops >= 0
        whole = steps.sums(times[in_ops])
        return np.where(whole > 0, steps.sums(times[in_ops & self._spins]) / np.maximum(whole, 1), np.nan)

    def by_op(self) -> list[OpLeaves]:
        """The costliest first."""
        found: dict[int, Counter[tuple[str, str]]] = {}
        for op, index, spins in zip(
            self._ops.tolist(), self._leaves.indices.tolist(), self._spins.tolist(), strict=True
        ):
            library, function = self._leaves.symbols[index]
            found.setdefault(op, Counter())[library, "" if spins else function] += 1
        rows = [
            OpLeaves(
                self._names[op],
                total,
                [Leaf(*each, round(count / total, 3)) for each, count in counts.most_common(_MOST_LEAVES)],
            )
            for op, counts in found.items()
            if op >= 0 and (total := counts.total()) >= _FEWEST_SAMPLES
        ]
        return sorted(rows, key=lambda each: (-each.samples, each.op))[:_MOST_OPS]
