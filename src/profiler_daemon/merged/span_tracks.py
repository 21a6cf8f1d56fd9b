"""Spans and gaps as slices."""

import math
from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis.attribution.meters import Holes
from profiler_daemon.analysis.profile import Gap, Spans
from profiler_daemon.analysis.thinning import fair_share
from profiler_daemon.merged.track_writer import HOST_PID, Event, TrackWriter

_LEAST_SHOWN = 100
_LEAST_SHOWN_PER_OP = 2500  # These explain a key on the ops, so even a small trace shows many.


def span_events(writer: TrackWriter, every: list[Spans], least_of_all: int = 0) -> Iterator[Event]:
    shared = fair_share([len(each.starts) for each in every], max(least_of_all, writer.budget // 10))
    for spans in every:
        if not len(inside := np.flatnonzero((spans.ends > writer.start) & (spans.starts < writer.end))):
            continue
        least = _LEAST_SHOWN_PER_OP if spans.is_counted_on_ops else _LEAST_SHOWN
        most = max(least, shared if least_of_all else writer.budget // 10 // len(every))
        shown = np.sort(inside[np.argsort((spans.starts - spans.ends)[inside])[:most]])
        pid = spans.pid or HOST_PID
        slices = [
            event | _describe(spans, shown[index])
            for index, event in writer.slices(pid, 0, spans.starts[shown], spans.ends[shown])
        ]
        lanes = _lanes(writer, slices)
        writer.count_not_shown(len(inside) - sum(map(len, lanes)))
        for lane in lanes:
            writer.drew(spans.title, spans.name, {})
            yield (thread := writer.new_thread(pid, f"{spans.title} {spans.track}".rstrip()))
            yield from (event | {"tid": thread["tid"]} for event in lane)


def _lanes(writer: TrackWriter, slices: list[Event]) -> list[list[Event]]:
    """Slices nest within a lane. Perfetto would drop one that partly overlaps another, so that takes the next lane."""
    lanes: list[tuple[list[Event], list[float]]] = []  # Each with the ends of its open slices.
    for event in sorted(slices, key=lambda each: (each["ts"], -each["dur"])):
        ts, end = event["ts"], event["ts"] + event["dur"]
        margin = writer.margin(end)
        for lane, ends in lanes:
            while ends and ends[-1] + margin / 2 <= ts:
                ends.pop()
            # One that ends with its parent is cut a little, so that no rounding lets it end later.
            dur = min(event["dur"], round(ends[-1] - margin - ts, 3)) if ends else event["dur"]
            if dur > 0 and event["dur"] - dur <= 16 * margin:
                lane.append(event | {"dur": dur})
                ends.append(ts + dur)
                break
        else:
            lanes.append(([event], [end]))
    return [lane for lane, _ in lanes]


def _describe(spans: Spans, index: int) -> Event:
    if spans.labels is not None:
        return {"name": spans.labels[index], "args": {}}
    args = {name: float(each[index]) for name, each in spans.columns.items()}
    return {"name": spans.title, "args": {name: round(each, 3) for name, each in args.items() if math.isfinite(each)}}


def gap_events(writer: TrackWriter, gaps: list[Gap], pid: int) -> Iterator[Event]:
    gaps = sorted(gaps, key=lambda gap: gap.start)
    holes = Holes((gap.start, gap.end) for gap in gaps)
    if len(holes.starts):
        yield (thread := writer.new_thread(pid, "Missing samples"))
        reasons = {gap.start: gap.reason for gap in gaps}
        most = writer.budget // 20
        for index, event in writer.slices(pid, thread["tid"], holes.starts[:most], holes.ends[:most]):
            yield event | {"name": "Missing samples", "args": {"reason": reasons[holes.starts[index]]}}
