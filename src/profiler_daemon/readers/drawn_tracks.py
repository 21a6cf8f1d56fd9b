"""The host's side of a merged trace that has no `profile` key, as the first release wrote it.

All that such a trace holds is what was drawn for a viewer, so this alone reads meaning from names, ids and units.
"""

import math
from typing import Any

import numpy as np

from profiler_daemon.analysis.attribution.meters import Holes
from profiler_daemon.analysis.display_units import LEVELS, RATES
from profiler_daemon.analysis.profile import ON_CPU_SERIES, RUNNABLE_SERIES, Owner, Profile, Role, Series, Spans, Thread
from profiler_daemon.analysis.states import NONE, UNKNOWN, Mixture, States
from profiler_daemon.formats.chrome.args import arguments_of, is_number, numbers_of
from profiler_daemon.formats.chrome.columns import times_of
from profiler_daemon.formats.chrome.events import NEW_IDS, OUR_CATEGORY, as_id
from profiler_daemon.formats.chrome.reader import Event, TraceReader
from profiler_daemon.formats.chrome.summary import Summary, Track
from profiler_daemon.formats.source import Source
from profiler_daemon.readers import roles
from profiler_daemon.readers.series_points import as_flag
from profiler_daemon.records import BLOCKED, RUNNABLE, WAIT_REASONS

Row = tuple[float, float, str, dict[str, Any]]  # Start, end, name and `args`.
_STATES = ("On CPU", "Runnable", "Blocked", "Unknown")
_DERIVED = {"CPU (s/s)": ON_CPU_SERIES, "CPU wanted, not given (s/s)": RUNNABLE_SERIES}
_UNITS = {shown: (unit, False, scale) for unit, (shown, scale) in reversed(LEVELS.items())}
_UNITS |= {shown: (unit, True, scale) for unit, (shown, scale) in reversed(RATES.items()) if shown != "W"}


def add_drawn_tracks(profile: Profile, source: Source, summary: Summary) -> None:
    titles: dict[tuple[int | None, int | None], str] = {}
    slices: dict[tuple[int | None, int], list[Row]] = {}
    counters: dict[tuple[int | None, str], list[tuple[float, float]]] = {}
    for chunk in TraceReader(source).chunks():
        ours = [each for each in chunk.events if each.ph in ("C", "M") or (each.ph, each.cat) == ("X", OUR_CATEGORY)]
        for event, ts, dur, args in zip(
            ours, *(each.tolist() for each in times_of(ours)), arguments_of(ours), strict=True
        ):
            _sort_event(event, (ts, ts + dur, str(event.name), args), titles, slices, counters)

    owners = _owners(profile, summary, titles, {pid for pid, _ in (*slices, *counters)})
    for owner in owners.values():  # The driver has seen the job on a device that has a share of it.
        shares = (summary.tracks.get(name, Track()).series for pid, name in counters if pid == owner.pid)
        owner.is_own |= owner.role is Role.DEVICE and any("_process_" in each for each in shares)
    spans: dict[tuple[int | None, str], list[Row]] = {}
    for (pid, tid), rows in slices.items():
        if tid < 2 * NEW_IDS:
            role = "".join(titles.get((pid, tid), "").split(" ", 2)[2:])
            profile.threads.append(Thread(owners[pid], tid - NEW_IDS, role, role == "main", _states(rows)))
        for row in rows if tid >= 2 * NEW_IDS else ():
            spans.setdefault((pid, row[2]), []).append(row)
    for (pid, name), points in counters.items():
        profile.series.append(_series(owners[pid], name, summary.tracks.get(name, Track()), points))
    for (pid, title), rows in spans.items():
        if track := summary.tracks.get(title):
            _add_spans(profile, owners[pid], title, track, rows)


def _sort_event(
    event: Event, row: Row, titles: dict[Any, str], slices: dict[Any, list[Row]], counters: dict[Any, Any]
) -> None:
    (start, end, name, args), pid, tid = row, as_id(event.pid), as_id(event.tid) or 0
    if event.ph == "M" and name in ("process_name", "thread_name"):
        titles[pid, tid if name == "thread_name" else None] = str(args.get("name", ""))
    elif event.ph == "C" and is_number(value := args.get("")) and not math.isnan(start):  # Only ours have no key.
        counters.setdefault((pid, name), []).append((start, value))
    elif event.ph == "X" and 0 < start <= end:
        slices.setdefault((pid, tid), []).append(row)


def _owners(profile: Profile, summary: Summary, titles: dict[Any, str], pids: set[Any]) -> dict[Any, Owner]:
    owners: dict[Any, Owner] = {NEW_IDS: Owner(Role.HOST, summary.host)}
    for each in summary.devices:
        owners[each.pid] = Owner(Role.DEVICE, f"{each.accelerator.upper()} {each.device}", each.pid, bool(each.matched))
    job = {pid for pid, _ in profile.trace.threads} if profile.trace else set()
    children = {pid: title for (pid, tid), title in titles.items() if tid is None and title.endswith(" (child)")}
    owners |= {pid: Owner(Role.CHILD, title.removesuffix(" (child)"), pid) for pid, title in children.items()}
    roles.mark_workers({pid: owners[pid] for pid in children}, {})
    for pid in pids:
        if pid not in owners or pid == summary.pid:
            owners[pid] = Owner(Role.JOB, pid=pid, is_own=pid in job or pid == summary.pid)
    profile.owners = list(owners.values())
    return owners


def _states(rows: list[Row]) -> States:
    """Each slice, and after it the time until the next, of which nothing is known."""
    rows.sort(key=lambda row: row[0])
    knots = np.maximum.accumulate(np.array([row[:2] for row in rows]).ravel())
    kinds, (reasons, tasks) = np.full(len(knots) - 1, UNKNOWN, np.uint8), np.full((2, len(knots) - 1), NONE)
    names: dict[str, int] = {}
    for index, (_, _, name, args) in zip(range(0, len(knots), 2), rows, strict=True):
        state, _, reason = name.removeprefix("Mostly ").partition(": ")
        kinds[index] = _STATES.index(state) if state in _STATES else 0
        reason = reason or str(args.get("blocked_on"))
        reasons[index] = WAIT_REASONS.index(reason) if reason in WAIT_REASONS else NONE
        if task := args.get("held_by") or args.get("woken_by"):
            tasks[index] = names.setdefault(str(task), len(names))
    states = States(knots, kinds, reasons, tasks, list(names))
    is_thinned = np.array([row[2].startswith("Mostly") for row in rows])
    if is_thinned.any():
        runnable, blocked, unknown = ((kinds == kind).astype(float) for kind in (RUNNABLE, BLOCKED, UNKNOWN))
        states.mixture = Mixture(runnable, blocked, unknown, np.where(reasons == NONE, np.nan, states.shares().disk))
        durs, args_list = np.maximum(np.diff(knots)[::2], 1e-9), [row[3] for row in rows]
        for column, key in zip(states.mixture, ("runnable_us", "blocked_us", "unknown_us", "disk_us"), strict=True):
            stated = (numbers_of(args_list, key) / durs).clip(0, 1)
            column[::2][is_thinned] = (stated if key == "disk_us" else np.nan_to_num(stated))[is_thinned]
    return states


def _series(owner: Owner, name: str, track: Track, points: list[tuple[float, float]]) -> Series:
    title, _, shown = name.removesuffix(")").rpartition(" (")
    other = ("joules" if shown == "J/s" else shown.removesuffix("/s"), shown.endswith("/s"), 1.0)
    unit, is_rate, scale = _UNITS.get(shown, other)
    times, values = np.array(sorted(points, key=lambda point: point[0]), float).T
    return Series(
        owner, track.series or _DERIVED.get(name, ""), title, unit, is_rate, times, values / scale, track.labels
    )


def _add_spans(profile: Profile, owner: Owner, title: str, track: Track, rows: list[Row]) -> None:
    if owner.role is Role.DEVICE:
        changes = as_flag(Holes(row[:2] for row in rows), min(row[0] for row in rows) - 1e6)
        profile.series.append(Series(owner, track.series, title, "flag", False, *changes, track.labels))
        return
    starts, ends = np.array([row[:2] for row in rows]).T
    arguments = [row[3] for row in rows]
    keys = list(dict.fromkeys(key for each in arguments for key in each))[:128]
    profile.spans.append(
        Spans(track.series, title, owner.pid, starts, ends, {key: numbers_of(arguments, key) for key in keys})
    )
