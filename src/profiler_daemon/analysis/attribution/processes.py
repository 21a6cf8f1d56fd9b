"""From a recording, the counts and the states of any interval of any followed thread."""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from profiler_daemon.analysis.attribution.meters import Curve, Estimate, Holes, Meter, Readings, Stamps
from profiler_daemon.analysis.attribution.span_meters import span_meters
from profiler_daemon.analysis.attribution.timeline import Timeline
from profiler_daemon.analysis.attribution.wake_ups import Indices, Waits, waits_of
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.chrome.events import ALL_THREADS
from profiler_daemon.formats.recording.model import Gap, Recording, Segment, Series, Thread
from profiler_daemon.records import ON_CPU, THREAD_STATE

RUNNABLE_NS, BLOCKED_NS = "\0runnable", "\0blocked"  # No event can have these names.
_KEY = re.compile(r'[^"\\\x00-\x1f]+')  # A name that JSON takes as it is, as every event's is.


class Process:
    """One process in one segment. Its meters are built when they are first needed."""

    def __init__(
        self, segment: Segment, threads: list[Thread], gaps: dict[int | None, list[Gap]], waits: Waits | None = None
    ) -> None:
        self.segment, self.threads, self.waits = segment, threads, waits
        self.key = threads[0].process
        self._gaps = gaps
        self._timelines: dict[int, Timeline] = {}
        self._meters: dict[tuple[int, int], Meter] = {}
        self.start, self.end = min(each.start for each in threads), max(each.end for each in threads)
        self.pid = next((each.pid for each in threads if each.pid is not None), None)
        leader = next((each for each in reversed(threads) if each.key == self.key), threads[0])
        self.name, self.parent = leader.name, leader.parent

    @functools.cached_property
    def states(self) -> Series | None:
        return next((each for each in self.segment.series if each.about.name == THREAD_STATE), None)

    @functools.cached_property
    def events(self) -> list[Series]:
        """The series to be counted on ops."""
        kinds = ("delta", "rate", "counter") if self.states else ("delta", "counter")
        return [
            series
            for series in self.segment.series
            if series.about.scope == "thread" and series.about.accuracy and series.about.kind in kinds
            if self.states or not series.about.derive
            if _KEY.fullmatch(series.about.name)
        ]

    def timeline(self, thread: Thread) -> Timeline:
        if id(thread) not in self._timelines:
            assert self.states is not None
            holes = Holes(self.missing(THREAD_STATE, [thread]))
            self._timelines[id(thread)] = Timeline(thread, self.states.of(thread), holes, self.waits)
        return self._timelines[id(thread)]

    def missing(self, name: str, threads: Sequence[Thread]) -> Iterator[tuple[float, float]]:
        """When the series was not recorded for one of these threads."""
        for gap in self._gaps.get(None, ()):
            if gap.about.series is None or name in gap.about.series:
                yield gap.start, gap.end
        for thread in threads:
            for gap in self._gaps.get(thread.key, ()):
                is_its_own = gap.start < thread.end and gap.end >= thread.start
                if is_its_own and (gap.about.series is None or name in gap.about.series):
                    yield gap.start, min(gap.end, thread.end)

    def meter(self, series: Series, thread: Thread | None = None) -> Meter:
        """For one thread, or for all."""
        if (key := (id(series), id(thread))) not in self._meters:
            self._meters[key] = self._build(series, thread)
        return self._meters[key]

    def _build(self, series: Series, thread: Thread | None) -> Meter:
        about = series.about
        threads = [thread] if thread else self.threads
        needs_states = bool(about.derive) or about.kind == "rate"
        missing = list(self.missing(THREAD_STATE if needs_states else about.name, threads))
        if thread and self.states and (about.kind == "rate" or about.derive == "on_cpu"):
            missing += self.timeline(thread).unknown()
        holes = Holes(missing)
        if about.kind == "counter":
            return Readings([series.of(each) for each in threads], holes)
        if not needs_states:
            return Stamps([series.of(each) for each in threads], holes)
        timelines = [self.timeline(each) for each in threads]
        if about.derive == "on_cpu":
            return Curve([timeline.slopes(ON_CPU) for timeline in timelines], holes)
        if about.derive:
            return Stamps([(each.switch_outs, np.ones(1)) for each in timelines], holes)
        spreads = [
            timeline.spread(series.of(each), Holes(self.missing(about.name, [each])))
            for each, timeline in zip(threads, timelines, strict=True)
        ]
        return Estimate(spreads, holes)

    def meters(self, thread: Thread) -> Iterator[tuple[str, Meter]]:
        """By key on the thread's ops."""
        for series in self.events:
            yield series.about.name, (own := self.meter(series, thread))
            yield series.about.name + ALL_THREADS, self.meter(series) if len(self.threads) > 1 else own
        if self.states:
            yield from zip((RUNNABLE_NS, BLOCKED_NS), self.timeline(thread).waits, strict=True)

    def is_measured(self, thread: Thread) -> bool:
        """False for a new thread that left no switch record, and so no proof that it had the events."""
        return not (self.states and thread.state == "runnable" and not len(self.states.of(thread)[0]))


class Attribution:
    def __init__(self, recording: Recording) -> None:
        self.processes: list[Process] = []
        self.span_meters = span_meters(recording)
        self._threads: dict[tuple[int | None, int | None], list[tuple[Process, Thread]]] = {}
        for segment in recording.segments:
            members: dict[int, list[Thread]] = {}
            for thread in segment.threads:
                members.setdefault(thread.process, []).append(thread)
            gaps: dict[int | None, list[Gap]] = {}
            for gap in segment.gaps:
                gaps.setdefault(gap.about.key, []).append(gap)
            waits = waits_of(segment)
            for threads in members.values():
                process = Process(segment, threads, gaps, waits)
                self.processes.append(process)
                for thread in threads:
                    self._threads.setdefault((thread.pid, thread.tid), []).append((process, thread))

    def measure(self, threads: Iterable[tuple[int, int, Indices]], starts: Floats, ends: Floats) -> dict[str, Floats]:
        """By key: a value for each interval, which is NaN where its thread was not followed throughout.

        Each thread is given as its pid, its tid and the indices of its intervals.
        """
        # The threads of a process share its meters, and each of those is asked once.
        asked: dict[tuple[str, Meter], list[Indices]] = {}
        for pid, tid, mine in threads:
            first, last = starts[mine], ends[mine]
            for process, thread in self._threads.get((pid, tid), ()):
                inside = mine[(first >= thread.start) & (last <= thread.end) & (last >= first)]
                if len(inside) and process.is_measured(thread):
                    for key_and_meter in process.meters(thread):
                        asked.setdefault(key_and_meter, []).append(inside)
        found = {key: np.full(len(starts), math.nan) for key in dict.fromkeys(key for key, _ in asked)}
        for (key, meter), parts in asked.items():
            inside = np.concatenate(parts)
            found[key][inside] = meter.measure(starts[inside], ends[inside])
        return found

    def family(self, pids: set[int], start: float, end: float) -> list[Process]:
        """The processes with these pids, then their descendants, if followed at any time between the two."""
        alive = [process for process in self.processes if process.start < end and process.end > start]
        found = [process for process in alive if process.pid in pids]
        children: dict[tuple[int, int | None], list[Process]] = {}
        for process in alive:
            if process.pid not in pids:
                children.setdefault((id(process.segment), process.parent), []).append(process)
        for process in found:
            found += children.pop((id(process.segment), process.key), [])
        return found
