"""Where in its code a thread was at each moment, from the Python calls of a trace that was taken `with_stack`."""

import re
from collections.abc import Callable

import numpy as np

from profiler_daemon.analysis.profile import Trace
from profiler_daemon.analysis.slices import Slices
from profiler_daemon.formats.arrays import Floats, Ints
from profiler_daemon.places import Place, is_library

_FRAME = re.compile(r"(.+)\(([0-9]{1,9})\): (.+)", re.DOTALL)


class Frames:
    """`pieces` do not overlap. Each has the user's innermost frame as its name, an index into `places`."""

    def __init__(self, trace: Trace, thread: int, cuts: Floats) -> None:
        """No piece reaches across one of the `cuts`."""
        frames = trace.frames[trace.frames.threads == thread]
        matches = {name: _FRAME.fullmatch(trace.names[name]) for name in np.unique(frames.names).tolist()}
        found = {name: Place(each[3], each[1], int(each[2])) for name, each in matches.items() if each}
        self._all, self._frames = found, frames
        found = {name: place for name, place in found.items() if not is_library(place.file)} or found
        self.places, indices = list(found.values()), np.full(len(trace.names), -1)
        indices[list(found)] = np.arange(len(found))
        frames = frames[indices[frames.names] >= 0]
        frames.sort()
        edges = np.unique(np.concatenate([frames.starts, frames.ends, cuts]))
        names = np.append(indices[frames.names], -1)[frames.innermost(edges[:-1] + np.diff(edges) / 2)]
        self.pieces = Slices(edges[:-1], edges[1:], names, np.full(len(names), thread))[names >= 0]

    def spans(self, test: Callable[[Place], object]) -> Slices:
        """The calls, of any code, whose places pass."""
        return self._frames[np.isin(self._frames.names, [name for name, place in self._all.items() if test(place)])]

    def at(self, times: Floats) -> Ints:
        """Indices into `places`, or -1."""
        found: Ints = np.append(self.pieces.names, -1)[self.pieces.holding(times)]
        return found
