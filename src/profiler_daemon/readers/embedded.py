"""A profile's host side, to and from the data in a merged trace."""

import dataclasses

import numpy as np

from profiler_daemon.analysis.profile import Leaves, Owner, Profile, Role, Series, Spans, Thread
from profiler_daemon.analysis.states import NONE, UNKNOWN, Mixture, States
from profiler_daemon.analysis.thinning import fair_share, thinned
from profiler_daemon.formats import stacks
from profiler_daemon.formats.chrome import embedded
from profiler_daemon.formats.chrome.embedded import pack_times, pack_values, unpack_times, unpack_values
from profiler_daemon.records import WAIT_REASONS

# These keep it under 20 MB, since a trace's top-level keys may take 32.
_MOST_STATES, _MOST_POINTS, _MOST_SPANS = 2_000_000, 200_000, 200_000
_MOST_SAMPLES, _MOST_LEAVES = 200_000, 100_000
_MIXTURE_SIZE = 5  # In exact states.


def to_data(profile: Profile, start: int) -> embedded.Data:
    """What a report needs. `start` is a time near the profile's."""
    places = {id(owner): place for place, owner in enumerate(profile.owners)}
    owners = [embedded.Owner(each.role.value, each.name, _fitted(each.pid), each.is_own) for each in profile.owners]
    most = fair_share([len(each.states) for each in profile.threads], _MOST_STATES)
    threads = [_pack_thread(each, places[id(each.owner)], most, start) for each in profile.threads]

    wanted = [each for each in profile.series if each.scope != "thread"]
    most, series = fair_share([len(each.times) for each in wanted], _MOST_POINTS), []
    for each in (thinned(each, most) for each in wanted):
        columns = pack_times(each.times, start), pack_values(each.values)
        about = places[id(each.owner)], each.name, each.title, each.unit, each.is_rate
        series.append(embedded.Series(*about, *columns, each.labels))

    kept = [each for each in profile.spans if not each.is_counted_on_ops and each.labels is None]
    most = fair_share([len(each.starts) for each in kept], _MOST_SPANS)
    spans = [_pack_spans(each, most, start) for each in kept]
    data = embedded.Data(start, owners, threads, series, spans, profile.identity.master_port, profile.identity.launcher)
    data.settings, data.snapshot = profile.settings, profile.snapshot
    if profile.stacks:
        data.stacks = stacks.to_record(_fewer(profile.stacks), lambda times: (times - start) * 1000)
    if leaves := profile.leaves:
        some = slice(None, None, -(-len(leaves.times) // _MOST_LEAVES) or 1)
        tids, indices = (pack_values(each[some].astype(float), "<f8") for each in (leaves.tids, leaves.indices))
        data.leaves = embedded.Leaves(leaves.symbols, pack_times(leaves.times[some], start), tids, indices)
    return data


def _fewer(sampled: stacks.Stacks) -> stacks.Stacks:
    """Whole threads, the job's own first. The samples of the others are counted as skipped."""
    rows = np.bincount(sampled.threads, minlength=len(sampled.names))
    order = sorted(
        range(len(rows)),
        key=lambda each: (sampled.names[each][1] != sampled.pid, sampled.names[each][0] != sampled.pid),
    )
    is_kept = np.isin(sampled.threads, np.array(order, int)[np.cumsum(rows[order]) - rows[order] < _MOST_SAMPLES])
    is_kept &= np.cumsum(is_kept) <= 2 * _MOST_SAMPLES
    return dataclasses.replace(sampled.rows(is_kept), skipped=sampled.skipped + int(sampled.counts[~is_kept].sum()))


def _fitted(pid: int | None) -> int | None:
    """A damaged trace can have a pid of any size."""
    return pid if pid is not None and abs(pid) < 1 << 63 else None


def _pack_thread(thread: Thread, owner: int, most: int, start: int) -> embedded.Thread:
    states = thread.states if len(thread.states) <= most else thread.states.thinned(max(1, most // _MIXTURE_SIZE))
    knots, kinds = pack_times(states.knots, start), states.kinds.tobytes()
    packed = embedded.Thread(owner, thread.tid, thread.name, thread.is_main, knots, kinds)
    if states.unwatched is not None:
        used, tasks = np.unique(np.append(states.tasks, NONE), return_inverse=True)
        packed.reasons, packed.tasks = states.reasons.astype("i1").tobytes(), (tasks[:-1] - 1).astype("<i4").tobytes()
        packed.names = [states.names[index] for index in used[1:].tolist()]
    packed.mixture = list(map(pack_values, states.mixture or ()))
    return packed


def _pack_spans(spans: Spans, most: int, start: int) -> embedded.Spans:
    """The longest."""
    kept = np.sort(np.argsort(spans.starts - spans.ends)[:most])
    columns = {name: pack_values(column[kept], "<f8") for name, column in spans.columns.items()}
    times = pack_times(spans.starts[kept], start), pack_times(spans.ends[kept], start)
    return embedded.Spans(spans.name, spans.title, spans.pid, *times, columns)


def add_data(profile: Profile, data: embedded.Data) -> None:
    """Raises ValueError or IndexError if it is damaged."""
    owners = profile.owners = [Owner(Role(each.role), each.name, each.pid, each.is_own) for each in data.owners]
    profile.identity.master_port, profile.identity.launcher = data.master_port, data.launcher
    for thread in data.threads:
        states = _unpack_states(thread, data.start)
        profile.threads.append(Thread(owners[thread.owner], thread.tid, thread.name, thread.is_main, states))
    for each in data.series:
        times, values = unpack_times(each.times, data.start), np.nan_to_num(unpack_values(each.values))
        _check(len(times) == len(values) > 0 and (np.diff(times) >= 0).all())
        about = owners[each.owner], each.name, each.title, each.unit, each.is_rate
        profile.series.append(Series(*about, times, values, each.labels))
    for spans in data.spans:
        starts, ends = (unpack_times(each, data.start) for each in (spans.starts, spans.ends))
        columns = {name: unpack_values(column, "<f8") for name, column in spans.columns.items()}
        _check(all(len(each) == len(starts) for each in (ends, *columns.values())))
        profile.spans.append(Spans(spans.name, spans.title, spans.pid, starts, np.maximum(starts, ends), columns))
    profile.settings, profile.snapshot = data.settings, data.snapshot
    if data.stacks:
        profile.stacks = stacks.join([data.stacks], 0).on_clock(lambda times: data.start + times / 1000)
    if leaves := data.leaves:
        times = unpack_times(leaves.times, data.start)
        tids, indices = (
            np.nan_to_num(unpack_values(each, "<f8")).clip(0, 1 << 32).astype(np.int64)
            for each in (leaves.tids, leaves.indices)
        )
        _check(len(times) == len(tids) == len(indices) and (indices < len(leaves.symbols)).all())
        profile.leaves = Leaves(leaves.symbols, times, tids, indices)


def _unpack_states(thread: embedded.Thread, start: int) -> States:
    knots, kinds = unpack_times(thread.knots, start), np.frombuffer(thread.kinds, np.uint8)
    nothing = np.broadcast_to(np.int8(NONE), len(kinds))
    states = States(knots, kinds, nothing, nothing, thread.names)
    if thread.reasons:
        states.reasons, states.tasks = np.frombuffer(thread.reasons, "i1"), np.frombuffer(thread.tasks, "<i4")
    if thread.mixture:
        _check(len(thread.mixture) == len(Mixture._fields))
        *shares, disk = (unpack_values(each).clip(0, 1) for each in thread.mixture)
        states.mixture = Mixture._make((*map(np.nan_to_num, shares), disk))
    _check(all(len(each) == len(knots) - 1 for each in (kinds, states.reasons, states.tasks, *(states.mixture or ()))))
    _check((np.diff(knots) >= 0).all() and (kinds <= UNKNOWN).all())
    for indices, names in ((states.reasons, WAIT_REASONS), (states.tasks, states.names)):
        _check(((indices >= NONE) & (indices < len(names))).all())
    return states


def _check(condition: object) -> None:
    if not condition:
        raise ValueError("its columns do not fit each other")
