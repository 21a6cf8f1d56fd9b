"""A chunk's events as arrays, so that the merge visits each event in Python as seldom as it can."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.chrome.reader import Event

LARGEST = float(1 << 62)


class Kind(NamedTuple):
    """What many events have in common. A chunk of thousands has a handful of these."""

    ph: str | None
    cat: str | None
    pid: object
    tid: object


class Columns:
    def __init__(self, events: list[Event]) -> None:
        self.events = events
        self.ts, self.dur = times_of(events)
        numbers: dict[tuple[Any, ...], int] = {}
        ph: object = ()  # Equal to no event's.
        cat = pid = tid = ph
        found, number = [], 0
        for event in events:
            # Most events are of the kind before, and comparing is quicker than hashing.
            if event.cat != cat or event.tid != tid or event.ph != ph or event.pid != pid:
                ph, cat, pid, tid = kind = event.ph, event.cat, event.pid, event.tid
                number = numbers.setdefault(kind, len(numbers))
            found.append(number)
        self._numbers = np.fromiter(found, np.intp, len(found))
        self.kinds = list(map(Kind._make, numbers))

    def by_event(self, by_kind: Iterable[int], dtype: type = bool) -> npt.NDArray[Any]:
        """From a value for each of `kinds`, the value for each event."""
        return np.fromiter(by_kind, dtype, len(self.kinds))[self._numbers]


def times_of(events: list[Event]) -> tuple[Floats, Floats]:
    """Each event's `ts` and `dur`, or NaN."""
    try:
        ts = np.fromiter([event.ts for event in events], float, len(events))
        dur = np.fromiter([event.dur for event in events], float, len(events))
    except ValueError as error:
        raise ProfilerError(f"the trace has an event whose time is no number ({error}). Mend or remove it.") from None
    for column in (ts, dur):
        column[~(np.abs(column) < LARGEST)] = math.nan
    return ts, dur
