"""Python's garbage collections, as spans."""

import gc
import itertools
import operator
import os
import time
from array import array
from collections.abc import Iterable
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from profiler_daemon import clock
from profiler_daemon.jobs import PYTHON_GC
from profiler_daemon.records import Record, time_column

_MOST = 1_000_000


class Pause(NamedTuple):
    start: int
    end: int
    generation: int


class GcPauses:
    """Its callbacks run no Python code.

    A signal that comes during a collection is handled in the first Python code after it, and the collector drops what a
    callback raises. So a callback written in Python would swallow the exceptions of the job's signal handlers.
    """

    def __init__(self) -> None:
        self._found = array("q")  # Start, end and generation of each.
        self._seen: dict[str, Any] = {"began": time.monotonic_ns(), "count": 0}
        self._taken = 0
        times, seen = iter(time.monotonic_ns, None), self._seen
        generations = map(operator.itemgetter("generation"), map(seen.__getitem__, repeat("stop")))
        rows = zip(map(seen.__getitem__, repeat("began")), times, generations, strict=False)
        has_room = map(operator.lt, map(len, repeat(self._found)), repeat(3 * _MOST))
        stored = map(self._found.extend, map(operator.mul, rows, has_room))  # A tuple times False is empty.
        counted = map(seen.__setitem__, repeat("count"), itertools.count(1))
        # The collector calls `callback(phase, info)`. `getattr` turns that into reading the property of that name.
        phases = {
            "start": property(partial(next, map(seen.__setitem__, repeat("began"), times))),
            "stop": property(partial(next, zip(stored, counted, strict=False))),
        }
        self._callbacks: list[Any] = [seen.__setitem__, partial(getattr, type("Phases", (), phases)())]
        gc.callbacks.extend(self._callbacks)

    def stop(self) -> None:
        for callback in reversed(self._callbacks):
            if callback in gc.callbacks:
                gc.callbacks.remove(callback)

    @property
    def dropped(self) -> int:
        """Once it has stopped."""
        count: int = self._seen["count"]
        return count - self._taken - len(self._found) // 3

    def take(self) -> list[Pause]:
        """Those not yet taken, the oldest first."""
        found = self._found[:]
        del self._found[: len(found)]
        self._taken += len(found) // 3
        rows = zip(found[0::3], found[1::3], found[2::3], strict=True)
        return [Pause(start - clock.OFFSET, end - clock.OFFSET, generation) for start, end, generation in rows]

    def records(self, offset: int) -> list[Record]:
        found = self._found
        columns = as_columns(found[0::3], found[1::3], found[2::3], offset - clock.OFFSET)
        return [PYTHON_GC.record(), {"type": "spans", "series": PYTHON_GC.id, "pid": os.getpid(), **columns}]


def as_columns(starts: Iterable[int], ends: Iterable[int], generations: Iterable[int], offset: int) -> Record:
    values = array("d", list(generations))
    times = {"start": time_column(starts, offset), "end": time_column(ends, offset)}
    return {"rows": len(values), **times, "value": values.tobytes()}
