"""Splitting each moment of a trace by what the stepping thread did, or by where its wait led.

Each goes to the first of these that applies: the device worked, or had work queued; the thread waited for a CPU; a
cause claims it; it waited for a collective or for another thread; it ran. While a device is idle, the thread that
launches its next work counts before the stepping one.

A trace is taken a window at a time, since each share is an array over every edge of every slice.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis import sampled
from profiler_daemon.analysis.code import Site
from profiler_daemon.analysis.device.activity import Activity
from profiler_daemon.analysis.device.stalls import Stall
from profiler_daemon.analysis.profile import IS_RANGE, Profile, Role
from profiler_daemon.analysis.slices import Grid, Slices
from profiler_daemon.analysis.states import Shares, States, total_time
from profiler_daemon.analysis.step_marks import LOADER
from profiler_daemon.analysis.steps import COPYING, ON_DISK, RUNNABLE
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.analysis.traced import Traced
from profiler_daemon.formats.arrays import Floats, Ints, Mask
from profiler_daemon.places import Place
from profiler_daemon.records import STACK_STATES

RUNNING = "running"  # Of ops: the time on a CPU, or in a state that is not known.

_SYNC = re.compile(r".*Synchronize|(cuda|hip|cu)Memcpy(2D|3D|DtoH|HtoD|DtoD|WithStream)?(_v2)?$")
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
_HELPER = re.compile(r"pt_|gloo|cuda|NCCL|jemalloc|Thread-")  # Threads that take no share of an op.
_LEAST_POOL_SHARE = 0.1
_WINDOW = 100_000  # Slices and states.
_STRIDE = 250


class Split(NamedTuple):
    """Microseconds."""

    parts: dict[str, Floats]  # For each step. They add up to its length.
    measures: dict[str, Floats]  # For each step. They are only evidence.
    of_ops: dict[str, Floats]  # For each op of the stepping process, children included. One that is absent is zero.
    places: dict[str, Tally[Site]]  # For each part and measure: where in its code the stepping thread was.


def split_moments(traced: Traced, claim: Callable[["Moments"], None], op_parts: Collection[str]) -> Split:
    """`op_parts` are the parts that are also wanted for each op."""
    job, found = _Job(traced), Split({}, {}, {}, {})
    places: dict[str, list[Tally[Site]]] = {}

    def add(totals: dict[str, Floats], name: str, share: Floats, slices: Slices, places: Ints, size: int) -> None:
        if name not in totals:
            totals[name] = np.zeros(size)
        totals[name][places] += moments.grid.time(share, slices)

    for moments, step_places, op_places in job.windows():
        claim(moments)
        moments.finish()
        steps = traced.steps.only()[step_places]
        for totals, shares in ((found.parts, moments.parts), (found.measures, moments.measures)):
            for name, share in shares.items():
                add(totals, name, share, steps, step_places, len(traced.steps))
        running = moments.parts["on_cpu"] + moments.parts["unmeasured"]
        for name, share in (*moments.parts.items(), (RUNNING, running)):
            if (name in op_parts or name == RUNNING) and share.any():
                add(found.of_ops, name, share, moments.ops, op_places, len(traced.ops))
        for name, tally in moments.tally_places():
            places.setdefault(name, []).append(tally)
    return found._replace(places={name: Tally.joined(each) for name, each in places.items()})


class _Job:
    """What the split needs of the whole profile."""

    def __init__(self, traced: Traced) -> None:
        self.traced, self.trace, profile, ops = traced, traced.trace, traced.profile, traced.ops
        self.thread, self._steps = traced.marked.thread, traced.steps
        self._ops = ops.only(IS_RANGE)
        self._spans = {each.name: profile.spans_of(each.name).only() for each in profile.spans}
        self._matches: dict[re.Pattern[str], Mask] = {}
        self._groups = {f"phase {name}": each for name, each in traced.phases.items()}
        times = traced.code.samples.times
        # The first gives each sample cells of its own.
        self._groups["pieces"] = (
            Slices.between(*[(times[1:] + times[:-1]) / 2] * 2) if len(times) else traced.code.frames.pieces
        )
        if traced.device:
            self._groups |= _of_device(traced.device)
        else:  # Without kernels, only these calls say that the device had work.
            self._groups["syncs"] = self.named(self.trace.of_pid(self.trace.calls, traced.pid).only(), _SYNC)
        self.own = profile.states_of(traced.pid, traced.tid)
        launchers = self._groups.get("on_host", Slices()).threads
        with_ops = np.union1d(ops.threads[ops.column(IS_RANGE) == 0], launchers[launchers >= 0]).tolist()
        self.others = {each: profile.states_of(*self.trace.threads[each]) for each in with_ops if each != self.thread}
        self.workers = [each.states for each in profile.threads_of(Role.DATALOADER_WORKER)]
        # A GPU job's ops only launch. Its busy threads are NCCL's, which spin and have no name of their own.
        threads: set[tuple[object, object]] = {self.trace.threads[each] for each in np.unique(ops.threads)}
        threads |= {each[:2] for each in profile.stacks.names} if profile.stacks else set()  # Nor are Python's in it.
        self.pool = [] if traced.device else self._pool(profile, threads)

    def _pool(self, profile: Profile, with_ops: set[tuple[object, object]]) -> list[States]:
        """The threads that share the work of CPU ops. They have no ops of their own, and use much CPU."""
        pid, always = self.trace.threads[self.thread][0], (np.array([-np.inf]), np.array([np.inf]))
        least = max(_LEAST_POOL_SHARE * total_time(self.own, "on_cpu", *always)[0], 1)
        return [
            each.states
            for each in profile.threads
            if each.owner.pid == pid and (pid, each.tid) not in with_ops
            if (each.is_main or not _HELPER.match(each.name)) and total_time([each.states], "on_cpu", *always) >= least
        ]

    def named(self, slices: Slices, pattern: re.Pattern[str]) -> Slices:
        if pattern not in self._matches:
            self._matches[pattern] = np.array([bool(pattern.match(name)) for name in self.trace.names], bool)
        return slices[self._matches[pattern][slices.names]]

    def windows(self) -> Iterator[tuple["Moments", Ints, Ints]]:
        """Each with the indices of its steps and of its ops."""
        groups = [self._ops, *self._groups.values(), *self._spans.values()]
        states = [*self.own, *itertools.chain(*self.others.values()), *self.workers, *self.pool]
        start = min(self._steps.starts.min(), self._ops.starts.min(initial=np.inf))
        end = max(self._steps.ends.max(), self._ops.ends.max(initial=-np.inf), start + 1)
        times = [*(each.starts[::_STRIDE] for each in groups), *(each.knots[::_STRIDE] for each in states)]
        cuts = np.sort(np.concatenate(times))[_WINDOW // _STRIDE :: _WINDOW // _STRIDE]
        edges = np.unique(np.concatenate([[start, end], cuts.clip(start, end)]))
        members = zip(*(each.by_window(edges) for each in (self._steps, *groups)), strict=True)
        for (since, until), (step_places, *places) in zip(itertools.pairwise(edges), members, strict=True):
            ops, *others = chosen = [each[mine] for each, mine in zip(groups, places, strict=True)]
            ends = (each for slices in (*chosen, self._steps[step_places]) for each in (slices.starts, slices.ends))
            grid = Grid(since, until, [*ends, *(each.between(since, until).knots for each in states)])
            by_name = dict(zip(self._groups, others, strict=False))
            spans = dict(zip(self._spans, others[len(by_name) :], strict=True))
            yield Moments(self, grid, ops, by_name, spans), step_places, places[0]


def _of_device(device: Activity) -> dict[str, Slices]:
    found = device.layers() | {"on_host": device.timeline.idle.on_host}
    for kind in Stall:
        stalls = device.stalls.of_kind(kind)
        found |= {f"in {kind.name}": stalls.calls, f"after {kind.name}": stalls.aftermath}
    return found


class Moments:
    """One window. `parts` are shares that add up to 1, and `measures` are shares that are only evidence.

    A cause gets it while the parts are the stepping thread's states, and takes its time with `move`.
    """

    def __init__(self, job: _Job, grid: Grid, ops: Slices, groups: dict[str, Slices], spans: dict[str, Slices]) -> None:
        self._job, self.grid, self.ops, self._groups, self._spans = job, grid, ops, groups, spans
        self.traced, self._zeros = job.traced, np.zeros(len(grid.widths))
        self._wanted: list[tuple[str, Floats, str]] = []
        self.measures: dict[str, Floats] = {}
        own_ops = ops[ops.threads == job.thread]
        self.computing = grid.within(own_ops[own_ops.column(IS_RANGE) == 0])
        batches = job.named(own_ops, LOADER)
        self.batches = batches[np.argsort(batches.starts)]
        self.loading = grid.within(batches)  # While the thread takes a batch.
        # While it sleeps for torch_xla's device, or for a collective on the CPU. Work beside those goes on.
        self._executing = self.during("xla_execute") * (1 - self.computing)
        self._exchanging = self.during_ops(_COLLECTIVE_RANGE) * (1 - self.computing)
        self.awaiting_workers = self.loading * (1 - np.maximum(self._executing, self._exchanging))
        self.workers = self._any_of(job.workers)
        self._follow_waits(groups.get("syncs", Slices()))
        self._follow_launchers(groups.get("on_host", Slices()))

    def during(self, span_name: str) -> Floats:
        """1 within the job's spans of that series."""
        return self.grid.within(self._spans.get(span_name, Slices()))

    def during_ops(self, pattern: re.Pattern[str]) -> Floats:
        """1 within the ops and ranges, of any thread, whose names match."""
        return self.grid.within(self._job.named(self.ops, pattern))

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
        job, grid, ops = self._job, self.grid, self.ops
        on_cpu, runnable, disk, blocked = self._any_of(job.own)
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
        self._syncing = grid.within(syncs[syncs.threads == job.thread])
        for thread in job.others.keys() & {*np.unique(ops.threads).tolist(), *np.unique(syncs.threads).tolist()}:
            its_sync = grid.within(syncs[syncs.threads == thread])
            self._syncing = np.maximum(self._syncing, its_sync * (blocked + unknown))
            theirs = self._any_of(job.others[thread])
            led = blocked * grid.within(ops[(ops.threads == thread) & (ops.column(IS_RANGE) == 0)])
            on_cpu, runnable, disk = on_cpu + led * theirs[0], runnable + led * theirs[1], disk + led * theirs[2]
            blocked = blocked - led * np.minimum(theirs.on_cpu + theirs.runnable + theirs.disk, 1)

        pool, led = self._any_of(job.pool), blocked * self.computing
        held_up, helped = led * pool.runnable, led * (1 - pool.runnable) * pool.on_cpu
        self._pool_waits = on_cpu * self.computing * pool.runnable
        on_cpu, runnable, blocked = on_cpu + helped, runnable + held_up, blocked - held_up - helped + in_gil
        self.parts = {"on_cpu": on_cpu, RUNNABLE: runnable, ON_DISK: disk, "blocked": blocked, "unmeasured": unknown}

    def _follow_launchers(self, idle: Slices) -> None:
        """While the thread that launches the device's next work is awake, its state counts."""
        job = self._job
        for thread in job.others.keys() & set(np.unique(idle.threads).tolist()):
            awaited, theirs = self.grid.within(idle[idle.threads == thread]), self._any_of(job.others[thread])
            awake = {"on_cpu": theirs.on_cpu, RUNNABLE: theirs.runnable, ON_DISK: theirs.disk}
            rest = 1 - awaited * (theirs.on_cpu + theirs.runnable + theirs.disk)
            self.parts = {name: share * rest + awaited * awake.get(name, 0) for name, share in self.parts.items()}
            loading = awaited * self.grid.within(job.named(self.ops[self.ops.threads == thread], LOADER))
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
