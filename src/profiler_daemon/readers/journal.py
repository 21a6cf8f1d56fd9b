"""Profiles from what a daemon's journal holds of a job: one for each process."""

import math
from collections import Counter
from collections.abc import Iterable

import msgspec
import numpy as np

from profiler_daemon.analysis.profile import Coverage, Identity, Life, Owner, Profile, Role, Series, Spans
from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.arrays import Floats, plausible
from profiler_daemon.formats.stacks import Stacks
from profiler_daemon.hangs.model import Process, Snapshot, Thread
from profiler_daemon.jobs import CHILD_THREAD, STEP, STEPPING_THREAD, WATCH_RATE
from profiler_daemon.journal.chunks import Rank, Track
from profiler_daemon.journal.stretch import COLUMNS, PRIVATE_BYTES, Row, Stretch
from profiler_daemon.places import Place
from profiler_daemon.records import HOLDS_GIL, STACK_STATES, Record
from profiler_daemon.units import MICROSECOND, SECOND

_MOSTLY = 0.7  # Of the samples after its last step. The rest may be its exit.
_NO_STACKS = "no watcher sent any. The job may be too short, or its Python or its profiler-daemon may not have one."


def read_journal(answer: Iterable[Record], last: int | None = None) -> list[Profile]:
    """`answer` holds the daemons' records. A process that several sent counts once."""
    ranks, chunks, notes = dict[str, tuple[Rank, list[bytes]]](), list[bytes](), list[str]()
    for record in answer:
        if record["type"] == "rank":
            try:
                rank, chunks = msgspec.convert(record, Rank), []
            except msgspec.ValidationError as error:
                remedy = "If its daemon is newer, upgrade profiler-daemon. If not, that process's row is damaged."
                raise ProfilerError(f"cannot read the journal: {error}. {remedy}") from None
            ranks[rank.key] = rank, chunks
        elif record["type"] == "chunk":
            chunks.append(record["data"])
        elif record["type"] == "unavailable":
            notes.append(f"The journal's last seconds may be missing: {record['reason']}")
    since = max((rank.last for rank, _ in ranks.values()), default=0) - last if last else 0
    return [_profile(rank, Stretch(chunks), since, notes) for rank, chunks in ranks.values()]


def _profile(rank: Rank, stretch: Stretch, since: int, notes: list[str]) -> Profile:
    identity = Identity(rank.job, rank.rank, rank.host, rank.pid, master_port=rank.master_port, pod=rank.pod)
    profile = Profile(f"pid {rank.pid} of job {rank.job}", rank.started, identity, notes=list(notes))
    rows = [row for row in stretch.rows if row.end >= since]
    table = np.array(
        [(r.first, r.last, r.count, r.start - rank.started, r.end - rank.started, r.dur) for r in rows], float
    )
    firsts, lasts, counts, starts, ends, durs = table.reshape(-1, 6).T
    starts, ends, durs = starts / MICROSECOND, ends / MICROSECOND, durs / MICROSECOND / counts
    width = max((len(row.sums) for row in rows), default=0)
    sums = np.array([row.sums + [math.nan] * (width - len(row.sums)) for row in rows]).reshape(len(rows), width)
    columns = {STEP.unit: firsts} | dict(zip(COLUMNS, plausible(sums.T / counts), strict=False))
    profile.spans = [Spans(STEP.name, STEP.title, rank.pid, starts, starts + durs, columns)]

    cells = _cells(rows)
    stack = list(map(Place._make, (rank.ended and rank.ended.raised_at) or stretch.stack(stretch.last_node)))
    profile.snapshot = _before_its_end(rank, stretch)
    profile.life = Life(
        rank,
        counts,
        lasts.astype(np.int64),
        ends,
        cells[0].astype(np.int64),
        stack,
        max(since - rank.started, 0) / MICROSECOND,
    )
    profile.stacks = _stacks(rank, stretch, cells, (starts + durs / 2)[profile.life.sample_rows])
    _add_series(profile, rank, [each for each in stretch.tracks.values() if each.times], since)
    lost = int(lasts.max() - firsts.min() + 1 - counts.sum()) if rows else 0
    profile.coverage = Coverage(unavailable={} if stretch.nodes else {"stacks": _NO_STACKS}, lost_steps=max(lost, 0))
    profile.notes += [f"{stretch.damaged:,} pieces of its journal are damaged, and left out."] * bool(stretch.damaged)
    return profile


def _before_its_end(rank: Rank, stretch: Stretch) -> Snapshot | None:
    """Of a process that failed after it had stayed in one place for long, from its last samples."""
    if not rank.ended or (rank.ended.how == "exit" and not rank.ended.status) or not stretch.later:
        return None
    by_role = {role: Counter[tuple[int, int]]() for role in (STEPPING_THREAD, CHILD_THREAD)}
    for _, (node, state, role), count in stretch.later:
        by_role.get(role, Counter())[node, state] += count
    own, steps = by_role[STEPPING_THREAD], [row for row in stretch.rows if row.first]
    if not own or own.most_common(1)[0][1] < _MOSTLY * own.total() or not steps:
        return None
    (node, state), count = own.most_common(1)[0]
    kind = STACK_STATES[min(state & ~HOLDS_GIL, len(STACK_STATES) - 1)]
    thread = Thread(rank.pid, tuple(map(Place._make, stretch.stack(node))), kind, holds_gil=state >= HOLDS_GIL)
    processes = [Process(rank.pid, threads=[thread], is_stopped=kind == "stopped")]
    if running := sum(each for (_, state), each in by_role[CHILD_THREAD].items() if not state & ~HOLDS_GIL):
        processes.append(Process(0, busy=running / own.total(), status=0))
    durs = sorted(row.dur // row.count for row in steps)
    idle, still = rank.last - max(row.end for row in steps), count * SECOND // WATCH_RATE
    found = Snapshot(processes, rank.pid, rank.steps, durs[len(durs) // 2], durs[-1], idle, still, has_ended=True)
    return msgspec.structs.replace(
        found, key=rank.key, host=rank.host, pid=rank.pid, job=rank.job, rank=rank.rank, time=rank.last
    )


def _cells(rows: list[Row]) -> Floats:
    """Columns of the row, the node, the state, the role and the count."""
    cells = [(index, *cell, count) for index, row in enumerate(rows) for cell, count in row.cells.items()]
    return np.array(cells, float).reshape(-1, 5).T


def _stacks(rank: Rank, stretch: Stretch, cells: Floats, times: Floats) -> Stacks:
    """Each role stands for a thread."""
    _, nodes, states, roles, counts = cells.astype(np.int64)
    parents, frames = np.array(list(stretch.nodes), np.int64).reshape(-1, 2).T
    names = [(rank.pid, 0, "the stepping thread"), (rank.pid, 0, "other threads"), (0, 0, "child processes")]
    kinds = (states & ~HOLDS_GIL).clip(0, len(STACK_STATES) - 1)
    rows = times, times, counts, roles.clip(0, len(names) - 1), nodes, kinds, states >= HOLDS_GIL
    return Stacks(
        rank.pid, 1e6 / WATCH_RATE, list(stretch.frames), parents, frames, names, *rows, [], {}, skipped=stretch.missed
    )


def _add_series(profile: Profile, rank: Rank, tracks: list[Track], since: int) -> None:
    own, host = Owner(Role.JOB, pid=rank.pid, is_own=True), Owner(Role.HOST, rank.host)
    owners: dict[object, Owner] = {rank.pid: own}
    memory = [np.zeros((0, 3))]
    for track in tracks:
        labels, (unix, order) = dict(track.labels), np.unique(np.array(track.times, np.int64), return_index=True)
        values = plausible(np.array(track.values, float)[order])
        if not (is_wanted := (unix >= since) & ~np.isnan(values)).any():
            continue
        times, values = (unix[is_wanted] - rank.started) / MICROSECOND, values[is_wanted]
        if kind := labels.pop("accelerator", None):
            name = f"{kind.upper()} {labels.pop('device', '')}"
            owner = owners.setdefault(name, Owner(Role.DEVICE, name, is_own=True))
        elif track.pid is not None:
            owner = owners.setdefault(track.pid, Owner(Role.CHILD, f"pid {track.pid}", track.pid))
        else:
            owner = host if track.name.startswith("host_") else own
        title = " ".join([track.title, *labels.values()])
        profile.series.append(Series(owner, track.name, title, track.unit, False, times, values, labels))
        if track.name == PRIVATE_BYTES:
            memory.append(np.column_stack([np.full(len(times), track.pid), times, values]))
    profile.owners = [*owners.values(), host]
    if profile.stacks:
        profile.stacks.memory = np.concatenate(memory)
