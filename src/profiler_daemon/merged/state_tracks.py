"""Threads' states as slices: each one where the budget allows, and else totals for each stretch of time."""

import math
from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis.profile import Thread
from profiler_daemon.analysis.states import NONE, UNKNOWN, States
from profiler_daemon.analysis.thinning import fair_share
from profiler_daemon.formats.chrome.events import NEW_IDS
from profiler_daemon.merged.track_writer import Event, TrackWriter
from profiler_daemon.records import BLOCKED, WAIT_REASONS

_NAMES = ("On CPU", "Runnable", "Blocked", "Unknown")
_TOTALS = ("runnable_us", "blocked_us", "unknown_us", "disk_us")  # In the order of a mixture's shares.
_SHARE = 0.45
# The size of a slice with args, in plain slices.
_THINNED, _WITH_CAUSES, _THINNED_WITH_CAUSES = 1.4, 1.4, 2.0


def state_events(
    writer: TrackWriter, threads: list[Thread], with_ops: set[tuple[int | None, int | None]]
) -> Iterator[Event]:
    sizes = [int(len(each.states) * (1 if each.states.unwatched is None else _WITH_CAUSES)) for each in threads]
    limits = _limits(sizes, [(each.owner.pid, each.tid) in with_ops for each in threads], int(writer.budget * _SHARE))
    for thread, size, limit in zip(threads, sizes, limits, strict=True):
        pid, tid, states = writer.pid_of(thread.owner), NEW_IDS + thread.tid, thread.states
        # Perfetto shows about 25 characters of a name, and appends the tid.
        name = f"State {thread.tid} {'main' if thread.is_main else thread.name}".rstrip()
        yield writer.metadata("thread_name", pid, tid, name=name)
        yield writer.metadata("thread_sort_index", pid, tid, sort_index=thread.tid)
        if size > limit:
            bins = max(4, int(limit / (_THINNED if states.unwatched is None else _THINNED_WITH_CAUSES)))
            resolution = math.ceil((states.knots[-1] - states.knots[0]) * 1000 / bins)
            writer.details["state_resolution_ns"] = max(writer.details.get("state_resolution_ns", 0), resolution)
            yield from _thinned(writer, pid, tid, states.thinned(bins))
        else:
            yield from _exact(writer, pid, tid, states)


def _limits(sizes: list[int], has_ops: list[bool], total: int) -> list[int]:
    """Threads with ops may take half of the total, or more if equal shares would give them more."""
    first = [size for size, is_first in zip(sizes, has_ops, strict=True) if is_first]
    others = [size for size, is_first in zip(sizes, has_ops, strict=True) if not is_first]
    limit = max(fair_share(sizes, total), fair_share(first, total // 2))
    rest = fair_share(others, total - sum(min(size, limit) for size in first))
    return [limit if is_first else rest for is_first in has_ops]


def _exact(writer: TrackWriter, pid: int, tid: int, states: States) -> Iterator[Event]:
    for index, event in writer.slices(pid, tid, states.knots[:-1], states.knots[1:]):
        if (kind := states.kinds[index]) == UNKNOWN:
            continue
        event["name"] = _NAMES[kind]
        if (reason := states.reasons[index]) != NONE:
            event["name"] += f": {WAIT_REASONS[reason]}"
        if (task := states.tasks[index]) != NONE:
            event["args"] = {"woken_by" if kind == BLOCKED else "held_by": states.names[task]}
        yield event


def _thinned(writer: TrackWriter, pid: int, tid: int, states: States) -> Iterator[Event]:
    assert states.mixture is not None
    durs = np.diff(states.knots)
    totals = (np.array(states.mixture) * durs).round(3).T.tolist()
    is_known = ((1 - states.mixture.unknown) * durs >= 0.0005).tolist()
    for index, event in writer.slices(pid, tid, states.knots[:-1], states.knots[1:]):
        if not is_known[index]:
            continue
        # A disk's time is there even as 0, wherever eBPF covered the slice.
        pairs = zip(_TOTALS, totals[index], strict=True)
        args = {key: total for key, total in pairs if total > 0 or (key == "disk_us" and total == 0)}
        if (task := states.tasks[index]) != NONE:
            args["held_by"] = states.names[task]
        if (reason := states.reasons[index]) != NONE:
            args["blocked_on"] = WAIT_REASONS[reason]
        event["name"], event["args"] = f"Mostly {_NAMES[states.kinds[index]]}", args
        yield event
