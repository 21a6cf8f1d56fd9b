"""`stacks` records as arrays, and back."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from profiler_daemon.formats.arrays import Floats, Ints, Mask
from profiler_daemon.formats.recording import wire
from profiler_daemon.formats.recording.sample_columns import DamageError, column_of
from profiler_daemon.records import HOLDS_GIL, STACK_STATES

Process = wire.StackProcess
_MOST_READINGS = 50_000
_ROW_FIELDS = ("firsts", "lasts", "counts", "threads", "stacks", "states", "holds_gil")


@dataclass
class Stacks:
    """One job's samples. A row is `counts` equal samples of one thread, from `firsts` to `lasts`.

    A stack is a node of a tree. Node `i` is at `frames[nodes[i]]`, and its caller `parents[i]` is earlier, or -1.
    """

    pid: int
    interval: float
    frames: list[tuple[str, str, int]]  # Function, file and line.
    parents: Ints
    nodes: Ints
    names: list[tuple[int, int, str]]  # Of threads: pid, tid and name.
    firsts: Floats
    lasts: Floats
    counts: Ints
    threads: Ints
    stacks: Ints
    states: Ints  # Indices into STACK_STATES.
    holds_gil: Mask
    processes: list[wire.StackProcess]  # Their `born` is not kept here.
    births: dict[int, float]  # By pid, of those that started meanwhile.
    torn: int = 0
    skipped: int = 0
    cut: int = 0
    memory: Floats = dataclasses.field(default_factory=lambda: np.zeros((0, 3)))  # Rows of pid, time, private bytes.

    def rows(self, chosen: Mask | Ints) -> "Stacks":
        return dataclasses.replace(self, **{name: getattr(self, name)[chosen] for name in _ROW_FIELDS})

    def between(self, start: float, end: float) -> "Stacks":
        found = self.rows((self.lasts >= start) & (self.firsts <= end))
        firsts, lasts = found.firsts.clip(start), found.lasts.clip(None, end)
        counts = (
            np.rint(found.counts * (lasts - firsts + 1) / (found.lasts - found.firsts + 1)).clip(1).astype(np.int64)
        )
        return dataclasses.replace(found, firsts=firsts, lasts=lasts, counts=counts)

    def on_clock(self, convert: Callable[[Floats], Floats]) -> "Stacks":
        interval = float(np.diff(convert(np.array([0, self.interval])))[0])
        births = dict(zip(self.births, convert(np.array(list(self.births.values()))).tolist(), strict=True))
        memory = np.column_stack([self.memory[:, 0], convert(self.memory[:, 1]), self.memory[:, 2]])
        return dataclasses.replace(
            self,
            interval=interval,
            births=births,
            memory=memory,
            firsts=convert(self.firsts),
            lasts=convert(self.lasts),
        )


def join(batches: Sequence[wire.Stacks], origin: int) -> Stacks:
    """Of one job. Times become nanoseconds from `origin`. Raises DamageError."""
    frames, nodes, names = dict[tuple[str, str, int], int](), dict[tuple[int, int], int](), dict[tuple[int, int], str]()
    for batch in batches:
        for pid, tid, name in batch.threads:
            names[pid, tid] = name or names.get((pid, tid), "")
    places, columns = {ids: index for index, ids in enumerate(names)}, []
    for batch in batches:
        own_frames, own_nodes = [frames.setdefault(each, len(frames)) for each in batch.frames], list[int]()
        size = len(batch.nodes) // 4
        for parent, frame in zip(
            *(column_of(each, "<i4", size).tolist() for each in (batch.parents, batch.nodes)), strict=True
        ):
            if not (-1 <= parent < len(own_nodes) and 0 <= frame < len(own_frames)):
                raise DamageError("a stack has a frame or a caller that is not there")
            own_nodes.append(
                nodes.setdefault((own_nodes[parent] if parent >= 0 else -1, own_frames[frame]), len(nodes))
            )
        firsts, lasts = (
            (column_of(each, "<i8", batch.rows) - origin).astype(float) for each in (batch.first, batch.last)
        )
        threads = _looked_up([places[each[:2]] for each in batch.threads], batch.thread, batch.rows)
        counts, states = column_of(batch.count, "<i4", batch.rows).clip(1), column_of(batch.state, "u1", batch.rows)
        columns.append(
            (firsts, np.maximum(firsts, lasts), counts, threads, _looked_up(own_nodes, batch.stack, batch.rows), states)
        )
    firsts, lasts, counts, threads, stacks, states = map(np.concatenate, zip(*columns, strict=True))
    interval, kinds = float(max(batches[-1].interval, 1)), (states & ~np.uint8(HOLDS_GIL)).astype(np.int64)
    processes = [each for batch in batches for each in batch.processes]
    found = Stacks(
        batches[0].pid,
        interval,
        list(frames),
        np.array([parent for parent, _ in nodes], np.int64),
        np.array([frame for _, frame in nodes], np.int64),
        [(*ids, name) for ids, name in names.items()],
        firsts,
        lasts,
        np.minimum(counts, 2 * (lasts - firsts) / interval + 2).astype(np.int64),
        threads,
        stacks,
        np.where(kinds < len(STACK_STATES), kinds, STACK_STATES.index("other")),  # A later release may have more.
        states >= HOLDS_GIL,
        _one_for_each(processes),
        {each.pid: float(each.born - origin) for each in processes if each.born},
    )
    found.torn, found.skipped, found.cut = (
        sum(getattr(each, name) for each in batches) for name in ("torn", "skipped", "cut")
    )
    readings = [(pid, time - origin, size) for each in batches for pid, time, size in each.memory]
    found.memory = np.array(readings, float).reshape(-1, 3)
    return found.rows(np.argsort(firsts, kind="stable"))


def _looked_up(values: list[int], column: bytes, rows: int) -> Ints:
    indices = column_of(column, "<i4", rows)
    if rows and not 0 <= indices.min() <= indices.max() < len(values):
        raise DamageError("a sample has a stack or a thread that is not there")
    found: Ints = np.array(values, np.int64)[indices]
    return found


def _one_for_each(processes: list[wire.StackProcess]) -> list[wire.StackProcess]:
    """Its last CPUs, and the mean of the idle time elsewhere while it had those."""
    by_pid: dict[int, list[wire.StackProcess]] = {}
    for each in processes:
        by_pid.setdefault(each.pid, []).append(each)
    return [
        wire.StackProcess(
            pid, its[-1].cpus, float(np.mean([each.idle_elsewhere for each in its if each.cpus == its[-1].cpus]))
        )
        for pid, its in by_pid.items()
    ]


def to_record(stacks: Stacks, to_nanoseconds: Callable[[Floats], Floats]) -> wire.Stacks:
    def times(values: Floats) -> Ints:
        found: Ints = np.rint(to_nanoseconds(values).clip(-1e18, 1e18)).astype("<i8")
        return found

    def column(values: Ints) -> bytes:
        return values.astype("<i4").tobytes()

    births = dict(zip(stacks.births, times(np.array(list(stacks.births.values()))).tolist(), strict=True))
    pids, when, sizes = stacks.memory[:: len(stacks.memory) // _MOST_READINGS + 1].T
    return wire.Stacks(
        pid=stacks.pid,
        rows=len(stacks.firsts),
        interval=int(np.diff(times(np.array([0, stacks.interval])))[0]),
        frames=stacks.frames,
        parents=column(stacks.parents),
        nodes=column(stacks.nodes),
        threads=stacks.names,
        first=times(stacks.firsts).tobytes(),
        last=times(stacks.lasts).tobytes(),
        count=column(stacks.counts),
        thread=column(stacks.threads),
        stack=column(stacks.stacks),
        state=(stacks.states + HOLDS_GIL * stacks.holds_gil).astype("u1").tobytes(),
        processes=[
            wire.StackProcess(each.pid, each.cpus, each.idle_elsewhere, births.get(each.pid))
            for each in stacks.processes
        ],
        memory=list(zip(pids.astype(int).tolist(), times(when).tolist(), sizes.astype(int).tolist(), strict=True)),
        torn=stacks.torn,
        skipped=stacks.skipped,
        cut=stacks.cut,
    )
