"""A recording's counters and gauges as the series of a job, its children, its devices and its host."""

from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis.attribution.device_matching import Placement
from profiler_daemon.analysis.attribution.meters import Curve, Holes
from profiler_daemon.analysis.attribution.processes import Process
from profiler_daemon.analysis.profile import (
    ON_CPU_SERIES,
    RUNNABLE_SERIES,
    Owner,
    Profile,
    Role,
    Series,
)
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.recording import wire
from profiler_daemon.formats.recording.model import Points, Recording
from profiler_daemon.readers import series_points
from profiler_daemon.readers.series_points import title_of
from profiler_daemon.readers.window import RecordingWindow
from profiler_daemon.records import ON_CPU, RUNNABLE, THREAD_STATE
from profiler_daemon.units import MILLISECOND

MOST_THREADS = 512
_DERIVED = ((ON_CPU, ON_CPU_SERIES, "CPU"), (RUNNABLE, RUNNABLE_SERIES, "CPU wanted, not given"))
_FINEST = MILLISECOND / 4
_FINE_POINTS, _EVENT_POINTS = 1000, 4000  # Of a rate that is worked out from states, and of the job's own events.


class HostSeries:
    """`own` has an owner for each of the job's pids, and `owners` one for each of its processes and descendants."""

    def __init__(
        self,
        profile: Profile,
        recording: Recording,
        window: RecordingWindow,
        own: dict[int, Owner],
        owners: dict[Process, Owner],
        prefix: str,
    ) -> None:
        self._profile, self._recording, self._window = profile, recording, window
        self._own, self._owners, self._prefix = own, owners, prefix
        self._series: dict[tuple[object, ...], Series] = {}

    def add(self, placements: list[Placement]) -> None:
        with_threads = {id(each.owner) for each in self._profile.threads}
        shown = [
            each
            for each in self._owners
            if each.pid in self._own or id(self._owners[each]) in with_threads or not each.states
        ]
        for process in shown[:MOST_THREADS]:
            titles = set(self._add_fine_series(process))
            self._add_sampled_series(process, titles)
        for segment in self._recording.segments:  # What the job itself measured.
            for series in segment.series:
                for pid in self._own.keys() & series.by_pid.keys():
                    self._add_recorded(self._own[pid], series.about, series.by_pid[pid])
        for placement in placements:
            self._add_device(placement)
        self._add_host()
        # A series that is zero throughout says nothing that its absence does not.
        self._profile.series += [each for each in self._series.values() if each.values.any()]

    def _add(self, series: Series) -> None:
        """Its times are still the recording's."""
        first, last = np.searchsorted(series.times, [self._window.start, self._window.end], "right")
        kept = slice(max(0, first - 1), last + (series.unit == "flag"))
        times, values = series.times[kept], series.values[kept]
        series.times = self._window.to_profile(times[np.isfinite(values)])
        series.values = values[np.isfinite(values)].clip(-1e30, 1e30)
        key = (id(series.owner), series.name, series.title, series.unit, series.is_rate)
        if (earlier := self._series.setdefault(key, series)) is not series:
            times, values = np.append(earlier.times, series.times), np.append(earlier.values, series.values)
            order = np.argsort(times, kind="stable")
            earlier.times, earlier.values = times[order], values[order]

    def _add_recorded(self, owner: Owner, about: wire.Series, points: Points, prefix: str = "") -> None:
        start, end = self._window.start, self._window.end
        if owner.role is Role.DEVICE and about.unit == "flag":
            held = series_points.flag_changes(about, points, start, end)
        elif owner.role is Role.DEVICE and about.kind == "delta":
            held = series_points.running_count(points, start)
        else:
            held = series_points.held_values(about, points, start, end)
        unit, is_rate = "events" if about.kind == "delta" else about.unit, about.kind == "counter"
        self._add(
            Series(owner, about.name, prefix + title_of(about), unit, is_rate, *held, about.own_labels, about.scope)
        )

    def _add_fine_series(self, process: Process) -> Iterator[str]:
        """From its switch records and stamped events. Yields their titles."""
        owner, is_job = self._owners[process], process.pid in self._own
        start, end = max(self._window.start, process.start), min(self._window.end, process.end)

        def edges(most: int) -> Floats:
            return np.linspace(start, end, 1 + max(1, min(most, int((end - start) / _FINEST))))

        # Of a child, what matters is whether it worked, waited or faulted.
        for state, name, title in _DERIVED if process.states else ():
            yield title
            if is_job or state == ON_CPU:
                holes = Holes(process.missing(THREAD_STATE, process.threads))
                curve = Curve([process.timeline(thread).slopes(state) for thread in process.threads], holes)
                at = edges(_FINE_POINTS)
                rates = series_points.rates(at, curve.measure(at[:-1], at[1:]))
                self._add(Series(owner, name, title, "nanoseconds", True, *rates))
        for series in (each for each in process.events if each.about.kind != "counter"):
            yield (name := series.about.name)
            if is_job or name == "page-faults":
                at = edges(_EVENT_POINTS if is_job and name == "page-faults" else _FINE_POINTS)
                rates = series_points.rates(at, process.meter(series).measure(at[:-1], at[1:]))
                self._add(Series(owner, name, name, series.about.unit, True, *rates, series.about.own_labels))

    def _add_sampled_series(self, process: Process, fine_titles: set[str]) -> None:
        owner, is_job = self._owners[process], process.pid in self._own
        for series in process.segment.series:
            about = series.about
            if "accelerator" in about.labels:
                continue
            if about.scope == "process" or (about.scope == "cgroup" and is_job):
                is_wanted = about.title not in fine_titles and (is_job or not fine_titles or about.unit == "bytes")
                if is_wanted and process.key in series.points:
                    prefix = self._prefix * (about.scope == "process")
                    self._add_recorded(owner, about, series.points[process.key], prefix)
            elif about.scope == "thread" and about.kind in ("counter", "gauge") and not about.accuracy:
                for thread in process.threads[:MOST_THREADS]:
                    self._add_recorded(owner, about, series.of(thread), f"Thread {thread.tid} ")

    def _add_device(self, placement: Placement) -> None:
        device, job = placement.device, [each for each in self._owners if each.pid in self._own]
        shares = [(series.about, series.points[each.key]) for each in job for series in device.of_process(each)]
        owner = Owner(
            Role.DEVICE, f"{device.kind.upper()} {device.index}", placement.pid, bool(placement.matched or shares)
        )
        self._profile.owners.append(owner)
        for _, series in device.series:
            for points in series.points.values() if series.about.scope == "device" else ():
                self._add_recorded(owner, series.about, points)
        for about, points in shares:
            self._add_recorded(owner, about, points, self._prefix or "Process: ")

    def _add_host(self) -> None:
        host = Owner(Role.HOST, self._recording.host)
        self._profile.owners.append(host)
        for series in (each for segment in self._recording.segments for each in segment.series):
            about = series.about
            if about.scope == "cpu" and about.kind == "counter" and series.points:
                self._add_recorded(host, about, series_points.summed(series))
            elif about.scope in ("host", "device") and "accelerator" not in about.labels:
                for points in series.points.values():
                    self._add_recorded(host, about, points)
