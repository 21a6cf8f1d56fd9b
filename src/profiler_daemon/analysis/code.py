"""What each sampled stack says: whose code it was in, and which library functions it passed through."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from profiler_daemon.formats.arrays import Floats, Ints, Mask
from profiler_daemon.formats.stacks import Stacks
from profiler_daemon.jobs import OWN_THREADS
from profiler_daemon.places import Place, begins_child, is_library, package_of
from profiler_daemon.records import STACK_STATES

RUNNING = STACK_STATES.index("running")
_UNNAMED = re.compile(r"<(genexpr|listcomp|dictcomp|setcomp|lambda)>")
_FRAMEWORKS = {
    *("torch", "torch_xla", "transformers", "accelerate", "deepspeed", "profiler_daemon"),
    *("lightning", "pytorch_lightning", "lightning_fabric"),
}


class Site(NamedTuple):
    """Where a stack was."""

    place: Place  # The innermost frame of the user's own code, or with none, the innermost of all.
    caller: Place | None = None  # The user's next frame outwards, in another function.
    leaf: Place | None = None  # The innermost frame, if that is a library's.


class Samples(NamedTuple):
    """One thread's, in order of time."""

    times: Floats
    stacks: Ints
    states: Ints
    holds_gil: Mask


class Code:
    """Its arrays have a value for each stack, and a last one for the index -1, which is no stack."""

    def __init__(self, stacks: Stacks) -> None:
        self.stacks, self.places = stacks, [Place(*each) for each in stacks.frames]
        self.parents: list[int] = stacks.parents.tolist()
        self._frames: list[int] = stacks.nodes.tolist()
        for node, place in enumerate(map(self.place_of, range(len(self.parents)))):
            if begins_child(place):
                self.parents[node] = -1
        self._own = self._nearest(lambda place: not is_library(place.file))
        framework = self._nearest(lambda place: package_of(place.file) in _FRAMEWORKS)
        self.is_in_framework: Mask = framework > self._own  # Whether one stands between the user's code and the leaf.
        self.is_ours = [name.startswith(OWN_THREADS) for _, _, name in stacks.names]

    def place_of(self, node: int) -> Place:
        return self.places[self._frames[node]]

    def path(self, node: int) -> Iterator[Place]:
        """A stack's frames, the innermost first."""
        while node >= 0:
            yield self.place_of(node)
            node = self.parents[node]

    def outside_models(self) -> Ints:
        """Each stack, cut where it first calls a torch module."""
        found = list(range(len(self.parents)))
        for node, parent in enumerate(self.parents):
            if parent >= 0 and (found[parent] != parent or self.place_of(node).file.endswith("nn/modules/module.py")):
                found[node] = found[parent]
        return np.array(found, np.int64)

    def worker_pids(self) -> set[int]:
        """Of the processes that were seen to work for a DataLoader."""
        is_worker = self.through(lambda place: place.function == "_worker_loop" and "utils/data" in place.file)
        return {self.stacks.names[each][0] for each in np.unique(self.stacks.threads[is_worker[self.stacks.stacks]])}

    @functools.cached_property
    def _workers(self) -> set[int]:
        return self.worker_pids()

    def thread_title(self, thread: int) -> str:
        pid, tid, name = self.stacks.names[thread]
        if not tid:  # It stands for several.
            return name
        if pid == self.stacks.pid:
            return f"{name or 'thread'} ({tid})"
        return f"{'DataLoader worker' if pid in self._workers else 'process'} {pid}" + f", thread {tid}" * (tid != pid)

    def _nearest(self, test: Callable[[Place], object]) -> Ints:
        """The innermost node of each stack whose frame passes, or -1."""
        passes, found = [bool(test(each)) for each in self.places], [-1] * (len(self.parents) + 1)
        for node, (parent, frame) in enumerate(zip(self.parents, self._frames, strict=True)):
            found[node] = node if passes[frame] else found[parent]
        return np.array(found)

    def through(self, test: Callable[[Place], object]) -> Mask:
        """Whether any frame of a stack passes."""
        return self._nearest(test) >= 0

    def below_own(self, test: Callable[[Place], object]) -> Mask:
        """Whether a frame that the user's innermost one led to passes."""
        return self._nearest(test) > self._own

    @functools.cached_property
    def sites(self) -> list[Site]:
        return [self._site(node) for node in range(len(self.parents))]

    def _site(self, node: int) -> Site:
        own, leaf = self._own, self.place_of(node)
        if (at := int(own[node])) < 0:
            return Site(leaf)
        place, is_leaf = self.place_of(at), at == node
        # A comprehension is known by the function that it is in.
        while _UNNAMED.fullmatch(place.function) and (outer := int(own[self.parents[at]])) >= 0:
            if self.place_of(outer).file != place.file:
                break
            at, place = outer, place._replace(function=self.place_of(outer).function)
        while (at := int(own[self.parents[at]])) >= 0 and self.place_of(at)[:2] == place[:2]:
            pass
        return Site(place, self.place_of(at) if at >= 0 else None, None if is_leaf else leaf)

    def thread(self, pid: object, tid: object) -> int:
        """Its index, or -1."""
        return next((index for index, each in enumerate(self.stacks.names) if each[:2] == (pid, tid)), -1)

    def samples(self, chosen: Mask) -> tuple[Samples, Ints]:
        """Of some rows, one by one, and the thread of each."""
        stacks, rows = self.stacks, np.flatnonzero(chosen)
        counts = stacks.counts[rows]
        rows, nth = np.repeat(rows, counts), np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        times = stacks.firsts[rows] + nth * (stacks.lasts - stacks.firsts)[rows] / np.maximum(
            stacks.counts[rows] - 1, 1
        )
        rows, times = rows[order := np.argsort(times, kind="stable")], times[order]
        return Samples(times, stacks.stacks[rows], stacks.states[rows], stacks.holds_gil[rows]), stacks.threads[rows]
