"""Splitting each moment of a trace by what the stepping thread did, or by where its wait led.

Each goes to the first of these that applies: the device worked, or had work queued; the thread waited for a CPU; a
cause claims it; it waited for a collective or for another thread; it ran. While a device is idle, the thread that
launches its next work counts before the stepping one.
"""

import re
from collections.abc import Callable, Iterator

import numpy as np

from profiler_daemon.analysis import sampled
from profiler_daemon.analysis.code import Site
from profiler_daemon.analysis.device.stalls import Stall
from profiler_daemon.analysis.profile import IS_RANGE
from profiler_daemon.analysis.slices import Grid, Slices
from profiler_daemon.analysis.states import Shares, States
from profiler_daemon.analysis.step_marks import LOADER
from profiler_daemon.analysis.steps import COPYING, ON_DISK, RUNNABLE
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.analysis.whole_trace import WholeTrace
from profiler_daemon.formats.arrays import Floats, Mask
from profiler_daemon.places import Place
from profiler_daemon.records import STACK_STATES

RUNNING = "running"  # Of ops: the time on a CPU, or in a state that is not known.

_COLLECTIVE_RANGE = re.compile(r"(gloo|mpi|ucc):")
# The part for each of a device's layers.
_DEVICE_PARTS = {
    "kernels": "device",
    "collectives": "collective",
    "on_device": "device",
    "copies": COPYING,
    "queued": "device_queued",
    "unknown": "unmeasured",
}


class Moments:
    """One window. `parts` are shares that add up to 1, and `measures` are shares that are only evidence.

    A cause gets it while the parts are the stepping thread's states, and takes its time with `move`.
    """

    def __init__(
        self, whole: WholeTrace, grid: Grid, ops: Slices, groups: dict[str, Slices], spans: dict[str, Slices]
    ) -> None:
        self._whole, self.grid, self.ops, self._groups, self._spans = whole, grid, ops, groups, spans
        self.traced, self._zeros = whole.traced, np.zeros(len(grid.widths))
        self._wanted: list[tuple[str, Floats, str]] = []
        self.measures: dict[str, Floats] = {}
        own_ops = ops[ops.threads == whole.thread]
        self.computing = grid.within(own_ops[own_ops.column(IS_RANGE) == 0])
        batches = whole.named(own_ops, LOADER)
        self.batches = batches[np.argsort(batches.starts)]
        self.loading = grid.within(batches)  # While the thread takes a batch.
        # While it sleeps for torch_xla's device, or for a collective on the CPU. Work beside those goes on.
        self._executing = self.during("xla_execute") * (1 - self.computing)
        self._exchanging = self.during_ops(_COLLECTIVE_RANGE) * (1 - self.computing)
        self.awaiting_workers = self.loading * (1 - np.maximum(self._executing, self._exchanging))
        self.workers = self._any_of(whole.workers)
        self._follow_waits(groups.get("syncs", Slices()))
        self._follow_launchers(groups.get("on_host", Slices()))

    def during(self, span_name: str) -> Floats:
        """1 within the job's spans of that series."""
        return self.grid.within(self._spans.get(span_name, Slices()))

    def during_ops(self, pattern: re.Pattern[str]) -> Floats:
        """1 within the ops and ranges, of any thread, whose names match."""
        return self.grid.within(self._whole.named(self.ops, pattern))

    def during_phase(self, name: str) -> Floats:
        return self.grid.within(self._groups.get(f"phase {name}", Slices()))

    def in_samples(self, chosen: Mask) -> Floats:
        """1 in the moments that those of the stepping thread's samples stand for."""
        found: Floats = np.append(chosen, False)[self._samples].astype(float)
        return found

    def in_code(self, test: Callable[[Place], object]) -> Floats:
        """1 while the stepping thread's stack had a frame that passes."""
        own = self.traced.code
        if len(calls := own.frames.spans(test)) or not own.code:
            return self.grid.within(calls)
        return self.in_samples(own.through(test))

    def time_between_ops(self) -> Floats:
        """For each moment outside the stepping thread's ops, how long that stretch is. It is 0 in an op."""
        stretches = np.cumsum(self.computing > 0)
        outside = self.grid.widths * (self.computing == 0)
        found: Floats = np.bincount(stretches, outside)[stretches] * (self.computing == 0)
        return found

    def measure(self, name: str, share: Floats, part: str) -> None:
        """Makes a measure of that share of what the part has once all causes have claimed."""
        self._wanted.append((name, share, part))

    def tally_places(self) -> Iterator[tuple[str, Tally[Site]]]:
        """For each part and measure."""
        own, middles = self.traced.code, self.grid.edges[:-1] + self.grid.widths / 2
        if not own.sites:
            return
        sites = np.append(own.samples.stacks, -1)[self._samples] if own.code else own.frames.at(middles)
        rows = self.traced.steps.holding(middles)
        firsts = np.flatnonzero(np.diff(sites, prepend=-2) | np.diff(rows, prepend=-2))
        for name, share in (self.parts | self.measures).items():
            if share.any():
                amounts = np.add.reduceat(share * self.grid.widths, firsts)
                yield name, Tally.of(own.sites, np.where(amounts > 0, rows[firsts], -1), sites[firsts], amounts)

    def in_stalls(self, kind: Stall) -> Floats:
        """1 within the calls of that kind that held the host up."""
        return self.grid.within(self._groups.get(f"in {kind.name}", Slices()))

    def after_stalls(self, kind: Stall) -> Floats:
        """1 after them, for as long as the device would not have been idle without them."""
        return self.grid.within(self._groups.get(f"after {kind.name}", Slices()))

    def move(self, name: str, share: Floats, *sources: str) -> None:
        """Give a part that share of what these others have."""
        self.parts.setdefault(name, self._zeros)
        for source in sources if share.any() else ():
            moved = self.parts[source] * share
            self.parts[source] = self.parts[source] - moved
            self.parts[name] = self.parts[name] + moved

    def _any_of(self, threads: list[States]) -> Shares:
        """In each cell, whether any of them was in each state."""
        parts = [each.between(self.grid.edges[0], self.grid.edges[-1]) for each in threads]
        if not (parts := [each for each in parts if len(each)]):
            return Shares(*np.zeros((4, len(self.grid.widths))))
        starts, ends = (np.concatenate([each.knots[side] for each in parts]) for side in (slice(-1), slice(1, None)))
        weights = map(np.concatenate, zip(*(each.shares() for each in parts), strict=True))
        return Shares(*(np.minimum(self.grid.cover(starts, ends, each), 1) for each in weights))

    def _follow_waits(self, syncs: Slices) -> None:
        """While the thread sleeps, the state that counts is that of the thread that it waits for."""
        whole, grid, ops = self._whole, self.grid, self.ops
        on_cpu, runnable, disk, blocked = self._any_of(whole.own)
        unknown = (1 - on_cpu - runnable - disk - blocked).clip(0)
        self._samples = np.full(len(unknown), -1)
        if (own := self.traced.code).code:
            is_running, is_asleep = sampled.states_of_cells(grid, own.samples, own.interval)
            on_cpu, blocked = on_cpu + unknown * is_running, blocked + unknown * is_asleep
            self.measures["sampled_states_us"] = unknown * (is_running | is_asleep)
            unknown = unknown * ~(is_running | is_asleep)
            phases = (self.during_phase(name) * (index + 1) for index, name in enumerate(self.traced.phases))
            contexts = (2 * sum(phases, self._zeros) + self.computing).astype(np.int64)
            self._samples = sampled.sample_of_cells(grid, own.samples, own.interval, blocked + disk > 0.5, contexts)
        in_gil = blocked * self.in_samples(own.samples.states == STACK_STATES.index("gil"))  # That waits for no op.
        blocked = blocked - in_gil
        self._syncing = grid.within(syncs[syncs.threads == whole.thread])
        for thread in whole.others.keys() & {*np.unique(ops.threads).tolist(), *np.unique(syncs.threads).tolist()}:
            its_sync = grid.within(syncs[syncs.threads == thread])
            self._syncing = np.maximum(self._syncing, its_sync * (blocked + unknown))
            theirs = self._any_of(whole.others[thread])
            led = blocked * grid.within(ops[(ops.threads == thread) & (ops.column(IS_RANGE) == 0)])
            on_cpu, runnable, disk = on_cpu + led * theirs[0], runnable + led * theirs[1], disk + led * theirs[2]
            blocked = blocked - led * np.minimum(theirs.on_cpu + theirs.runnable + theirs.disk, 1)

        pool, led = self._any_of(whole.pool), blocked * self.computing
        held_up, helped = led * pool.runnable, led * (1 - pool.runnable) * pool.on_cpu
        self._pool_waits = on_cpu * self.computing * pool.runnable
        on_cpu, runnable, blocked = on_cpu + helped, runnable + held_up, blocked - held_up - helped + in_gil
        self.parts = {"on_cpu": on_cpu, RUNNABLE: runnable, ON_DISK: disk, "blocked": blocked, "unmeasured": unknown}

    def _follow_launchers(self, idle: Slices) -> None:
        """While the thread that launches the device's next work is awake, its state counts."""
        whole = self._whole
        for thread in whole.others.keys() & set(np.unique(idle.threads).tolist()):
            awaited, theirs = self.grid.within(idle[idle.threads == thread]), self._any_of(whole.others[thread])
            awake = {"on_cpu": theirs.on_cpu, RUNNABLE: theirs.runnable, ON_DISK: theirs.disk}
            rest = 1 - awaited * (theirs.on_cpu + theirs.runnable + theirs.disk)
            self.parts = {name: share * rest + awaited * awake.get(name, 0) for name, share in self.parts.items()}
            loading = awaited * self.grid.within(whole.named(self.ops[self.ops.threads == thread], LOADER))
            self.loading = np.maximum(self.loading, loading)
            self.awaiting_workers = np.maximum(self.awaiting_workers, loading)

    def finish(self) -> None:
        """After the causes' claims."""
        self.move("device", self._executing, "blocked", "unmeasured")
        self.move("collective", self._exchanging, "blocked", "unmeasured")

        idle, of_device = 1 - self._syncing, [("device", self._syncing)]
        for layer in (each for each in _DEVICE_PARTS if each in self._groups):
            share = idle * self.grid.within(self._groups[layer])
            idle = idle - share
            of_device.append((_DEVICE_PARTS[layer], share))
            if layer == "unknown":
                self.measures["unknown_idle_us"] = share
        self.parts = {name: share * idle for name, share in self.parts.items()}
        for name, share in of_device:
            self.parts[name] = self.parts.get(name, 0) + share
        self.measures |= {name: share * self.parts[part] for name, share, part in self._wanted}
        self.measures["pool_waits_us"] = self._pool_waits * idle
        self.measures["outside_ops_us"] = self.parts["on_cpu"] * (1 - self.computing)
