"""Series as counter tracks, and a device's flags as slices."""

from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis.display_units import display_unit, public_name
from profiler_daemon.analysis.profile import Series
from profiler_daemon.analysis.thinning import fair_share, thinned
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.merged.track_writer import Event, TrackWriter

_MOST_STEPS = 1000
_SHARE = 0.4
_LEAST_FLAGS_SHOWN = 50


def counter_events(writer: TrackWriter, series: list[Series]) -> Iterator[Event]:
    """As fine as the budget allows. Flat tracks take little of it, and leave more to the others."""
    tracks = [_changes(thinned(each, _MOST_STEPS)) for each in series]
    most = fair_share([len(times) for times, _ in tracks], int(writer.budget * _SHARE))
    for each, (times, values) in zip(series, tracks, strict=True):
        if len(times) > most:
            times, values = _changes(thinned(each, most))
        if not values.any():
            continue
        name, pid = f"{each.title} ({display_unit(each)[0]})", writer.pid_of(each.owner)
        if public_name(each):
            writer.drew(name, each.name, each.labels)
        for ts, value in zip(writer.ts(times), values.tolist(), strict=True):
            yield {"ph": "C", "name": name, "pid": pid, "ts": ts, "args": {"": value}}


def _changes(series: Series) -> tuple[Floats, Floats]:
    """In its display unit and to four digits, less the values that repeat the one before."""
    exact = (series.values * display_unit(series)[1]).tolist()
    values = np.array([float(f"{value:.4g}") if abs(value) > 1e-6 else 0.0 for value in exact])
    kept = np.diff(values, prepend=np.nan) != 0
    kept[-1:] = True
    return series.times[kept], values[kept]


def flag_events(writer: TrackWriter, flags: list[Series]) -> Iterator[Event]:
    """A slice for each time that a flag was up."""
    for flag in flags:
        edges = np.append(flag.times, max(writer.end, flag.times[-1]))
        starts, ends = edges[:-1][flag.values > 0], edges[1:][flag.values > 0]
        most = max(_LEAST_FLAGS_SHOWN, writer.budget // 20 // len(flags))
        shown = np.sort(np.argsort(starts - ends)[:most])
        writer.count_not_shown(len(starts) - len(shown))
        writer.drew(flag.title, flag.name, flag.labels)
        yield (thread := writer.new_thread(pid := writer.pid_of(flag.owner), flag.title))
        for _, event in writer.slices(pid, thread["tid"], starts[shown], ends[shown]):
            yield event | {"name": flag.title}
