"""Filling a `Profile` with what a recording holds of one job in one stretch of time."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from profiler_daemon.analysis.attribution.device_matching import Placement
from profiler_daemon.analysis.attribution.meters import Curve, Holes
from profiler_daemon.analysis.attribution.processes import Process
from profiler_daemon.analysis.attribution.timeline import Timeline
from profiler_daemon.analysis.profile import (
    ON_CPU_SERIES,
    RUNNABLE_SERIES,
    Gap,
    Identity,
    Owner,
    Profile,
    Role,
    Series,
    Spans,
    Thread,
)
from profiler_daemon.analysis.states import NONE, States
from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats import stacks
from profiler_daemon.formats.arrays import Floats, Ints
from profiler_daemon.formats.recording import model, wire
from profiler_daemon.formats.recording.model import Points, Recording
from profiler_daemon.formats.recording.sample_columns import DamageError
from profiler_daemon.hangs import model as snapshots
from profiler_daemon.jobs import STEPS_AROUND, job_id
from profiler_daemon.readers import roles, series_points
from profiler_daemon.readers.leaves import read_leaves
from profiler_daemon.readers.series_points import title_of
from profiler_daemon.records import ON_CPU, RUNNABLE, THREAD_STATE
from profiler_daemon.units import MILLISECOND

MOST_THREADS = 512
_DERIVED = ((ON_CPU, ON_CPU_SERIES, "CPU"), (RUNNABLE, RUNNABLE_SERIES, "CPU wanted, not given"))
_FINEST = MILLISECOND / 4
_FINE_POINTS, _EVENT_POINTS = 1000, 4000  # Of a rate that is worked out from states, and of the job's own events.


@dataclass
class Window:
    """The stretch of a recording's time that is wanted, and the way from that time to the profile's."""

    start: float
    end: float
    to_profile: Callable[[Floats], Floats]


def identity_of(recording: Recording, pid: int | None) -> Identity:
    """What the job said of itself last. Its rank can change when torch.distributed starts."""
    found = Identity(host=recording.host, pid=pid)
    for spans in (each for each in recording.spans if each.pid == pid):
        found.job, found.rank = job_id([spans.job_id, found.job]), found.rank if spans.rank is None else spans.rank
        found.master_port = spans.master_port or found.master_port
    for note in (each for each in recording.notes if each.pid == pid and pid is not None):
        found.job, found.rank = note.job_id or found.job, found.rank if note.rank is None else note.rank
        found.master_port = note.master_port or found.master_port
    if pid is not None and (in_pod := recording.pods.get(pid)):  # The cluster has the last word.
        found.pod, found.job = in_pod.pod, in_pod.job_id or found.job
    threads = (each for segment in recording.segments for each in segment.threads)
    found.launcher = next((each.parent for each in threads if each.tid == pid and each.parent), None)
    return found


class HostSide:
    """`job` holds the pids of the job's own processes, and `family` those processes and their descendants."""

    def __init__(self, profile: Profile, recording: Recording, window: Window, job: set[int], family: list[Process]):
        self._profile, self._recording, self._window = profile, recording, window
        self._job, self._family = job, family
        self._series: dict[tuple[object, ...], Series] = {}
        self._own = {pid: Owner(Role.JOB, pid=pid, is_own=True) for pid in sorted(job)}
        children: dict[Hashable, Owner] = {}
        for process in family:  # One that was followed twice, over two connections, is one owner.
            if process.pid not in job:
                children.setdefault(process.key, Owner(Role.CHILD, process.name, process.pid or process.key))
        roles.mark_workers(children, {each.key: each.parent for each in family})
        self._children = children
        profile.owners += [*self._own.values(), *children.values()]

    def _owner(self, process: Process) -> Owner:
        return self._own[process.pid] if process.pid in self._own else self._children[process.key]

    def add_threads(self, with_ops: set[tuple[int | None, int | None]]) -> int:
        """The job's main thread, and those that wanted a CPU or have ops. Returns how many did not fit."""
        with_ops, window, ranked = with_ops | {(pid, pid) for pid in self._job}, self._window, []
        for process in self._family:
            for thread in process.threads if process.states else ():
                timeline = process.timeline(thread)
                busy = np.diff(timeline.knots.clip(window.start, window.end))[timeline.states <= RUNNABLE].sum()
                if (has_ops := (thread.pid, thread.tid) in with_ops) or busy > 0:
                    ranked.append(((not has_ops, -busy), process, thread))
        ranked.sort(key=lambda entry: entry[0])
        for _, process, thread in ranked[:MOST_THREADS]:
            tid, states = thread.key if thread.tid is None else thread.tid, self._states(process, thread)
            self._profile.threads.append(
                Thread(self._owner(process), tid, thread.name, thread.key == process.key, states)
            )
        return max(0, len(ranked) - MOST_THREADS)

    def _states(self, process: Process, thread: model.Thread) -> States:
        timeline: Timeline = process.timeline(thread)
        window, nothing = self._window, np.broadcast_to(np.int8(NONE), len(timeline.states))
        states = States(timeline.knots, timeline.states, nothing, nothing)
        if timeline.causes and process.waits:
            states.reasons, states.tasks, states.names = (
                timeline.causes.reasons,
                timeline.causes.tasks,
                timeline.causes.names,
            )
            states.unwatched = list(map(tuple, window.to_profile(np.array(process.waits.unwatched).reshape(-1, 2))))
        states = states.between(window.start, window.end)
        states.knots = window.to_profile(states.knots.clip(window.start, window.end))
        return states

    def add_spans_and_gaps(self) -> None:
        window = self._window
        for spans in self._recording.spans:
            inside = (spans.ends > window.start) & (spans.starts < window.end) | (spans.about.name == STEPS_AROUND.name)
            if inside.any() and (spans.pid is None or spans.pid in self._job):
                self._profile.spans.append(self._spans(spans, np.flatnonzero(inside)))
        for gap in self._recording.gaps():
            if gap.end > window.start and gap.start < window.end and (gap.about.count != 0 or gap.about.key is None):
                start, end = window.to_profile(np.array([gap.start, gap.end])).tolist()
                self._profile.gaps.append(Gap(start, end, gap.about.reason))

    def add_stacks(self) -> None:
        """With the native samples, a snapshot and the job's settings."""
        profile, recording, window = self._profile, self._recording, self._window
        for note in (each for each in recording.notes if each.pid in self._job):
            profile.settings |= note.settings
        for taken in (each for each in recording.snapshots if each.pid in self._job):
            with contextlib.suppress(ValueError):
                profile.snapshot = snapshots.unpack(taken.data)
        if batches := [each for each in recording.stacks if each.pid in self._job]:
            try:
                sampled = stacks.join(batches, recording.origin)
            except DamageError as error:
                raise ProfilerError(f"{recording.name} is damaged: {error}. Record again.") from None
            profile.stacks = sampled.between(window.start, window.end).on_clock(window.to_profile)
        if leaves := [each for each in recording.leaves if each.pid in self._job]:
            profile.leaves = read_leaves(leaves, recording.origin, window.to_profile)

    def _spans(self, spans: model.Spans, chosen: Ints) -> Spans:
        about, title = spans.about, title_of(spans.about)
        starts, ends = (self._window.to_profile(each[chosen]) for each in (spans.starts, spans.ends))
        found = Spans(
            about.name, title, spans.pid, starts, ends, track=spans.track, is_counted_on_ops=bool(about.per_op)
        )
        values = np.full(len(chosen), math.nan) if spans.values is None else spans.values[chosen]
        if spans.names:
            found.labels = [
                spans.names[int(each)] if 0 <= each < len(spans.names) else title for each in values.tolist()
            ]
        else:
            found.columns = {about.unit or "value": values} | {
                name: each[chosen] for name, each in spans.details.items()
            }
        return found

    def add_series(self, placements: list[Placement], process_prefix: str = "") -> None:
        """`process_prefix` goes before the titles of a process's sampled series."""
        self._prefix = process_prefix
        with_threads = {id(each.owner) for each in self._profile.threads}
        shown = [
            each
            for each in self._family
            if each.pid in self._job or id(self._owner(each)) in with_threads or not each.states
        ]
        for process in shown[:MOST_THREADS]:
            titles = set(self._add_fine_series(process))
            self._add_sampled_series(process, titles)
        for segment in self._recording.segments:  # What the job itself measured.
            for series in segment.series:
                for pid in self._job & series.by_pid.keys():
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
        owner, is_job = self._owner(process), process.pid in self._job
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
                self._add(
                    Series(
                        owner,
                        name,
                        title,
                        "nanoseconds",
                        True,
                        *series_points.rates(at, curve.measure(at[:-1], at[1:])),
                    )
                )
        for series in (each for each in process.events if each.about.kind != "counter"):
            yield (name := series.about.name)
            if is_job or name == "page-faults":
                at = edges(_EVENT_POINTS if is_job and name == "page-faults" else _FINE_POINTS)
                rates = series_points.rates(at, process.meter(series).measure(at[:-1], at[1:]))
                self._add(Series(owner, name, name, series.about.unit, True, *rates, series.about.own_labels))

    def _add_sampled_series(self, process: Process, fine_titles: set[str]) -> None:
        owner, is_job = self._owner(process), process.pid in self._job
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
        device, job = placement.device, [each for each in self._family if each.pid in self._job]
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
