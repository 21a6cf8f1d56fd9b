"""The energy that the job's devices took during each step."""

from typing import Any

import numpy as np

from profiler_daemon.analysis.attribution.device_matching import Device, Layout
from profiler_daemon.analysis.attribution.meters import Curve, Holes, Slopes, longest_interval
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.recording.model import Segment, Series
from profiler_daemon.formats.recording.wire import IDENTITY
from profiler_daemon.units import SECOND

_SETTINGS = frozenset(("limit", "cap"))  # In a name, these mark watts that are allowed, and not drawn.


def sources_of(device: Device) -> list[tuple[Segment, Series]]:
    """Its best measure of energy, once for each segment: a counter, or else the least averaged power."""

    def rank(series: Series) -> tuple[bool, int, int, str]:
        about = series.about
        return about.unit != "joules", len(about.labels.keys() - IDENTITY), about.window, about.name

    found = [
        (segment, series)
        for segment, series in device.series
        if series.about.scope == "device" and _SETTINGS.isdisjoint(series.about.name.split("_"))
        if (series.about.kind, series.about.unit) in (("counter", "joules"), ("gauge", "watts"))
        if any(len(times) > 1 for times, _ in series.points.values())
    ]
    best = min((rank(series) for _, series in found), default=None)
    return [(segment, series) for segment, series in found if rank(series) == best]


class Energy:
    """The sum over the job's devices. A part of it would read as the whole, so it is all or nothing."""

    def __init__(self, layout: Layout) -> None:
        sources = [] if layout.unmatched else [sources_of(device) for device in layout.matched()]
        self._sources = sources if all(sources) else []
        self._curves = [
            [_curve(segment, series, key) for segment, series in each for key in series.points]
            for each in self._sources
        ]

    def __bool__(self) -> bool:
        return bool(self._curves)

    def measure(self, starts: Floats, ends: Floats) -> Floats:
        total = np.zeros(len(starts))
        for curves in self._curves:
            total += np.fmax.reduce([curve.measure(starts, ends) for curve in curves])
        return total

    def report(self) -> dict[str, Any]:
        is_counted = all(series.about.unit == "joules" for each in self._sources for _, series in each)
        return {"accuracy": "estimate", "from": "counter" if is_counted else "power"}


def _curve(segment: Segment, series: Series, key: int) -> Curve:
    about, (times, values) = series.about, series.points[key]
    is_late = np.diff(times) > longest_interval(times)
    holes = list(zip(times[:-1][is_late], times[1:][is_late], strict=True))
    if about.unit == "joules":
        knots, slopes = times, np.diff(values) / np.maximum(np.diff(times), 1)
    else:
        # An average is the best guess for the middle of its window.
        knots = np.concatenate([times[:1] - about.window, times - about.window / 2, times[-1:]])
        levels = np.pad(values, 1, "edge") / SECOND
        slopes = (levels[:-1] + levels[1:]) / 2
    holes += zip(knots[:-1][slopes < 0], knots[1:][slopes < 0], strict=True)  # The counter began again.
    holes += [(-np.inf, knots[0]), (knots[-1], np.inf)]
    holes += [
        (gap.start, gap.end)
        for gap in segment.gaps
        if about.name in (gap.about.series or ()) and gap.about.key in (None, key)
    ]
    return Curve([Slopes(knots, slopes.clip(0))], Holes(holes))
