"""Reading a recording: from its records to the arrays of `model`."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from profiler_daemon.errors import ProfilerError
from profiler_daemon.files import StrPath
from profiler_daemon.formats.arrays import Floats, Ints, plausible
from profiler_daemon.formats.recording import wire
from profiler_daemon.formats.recording.model import Gap, Points, Recording, Segment, Series, Spans, Thread
from profiler_daemon.formats.recording.sample_columns import DamageError, Sorter, column_of
from profiler_daemon.formats.source import Source

_MOST_DETAILS = 64


def load(path: StrPath, output: StrPath | None = None) -> Recording:
    """`output` is where the caller is about to write."""
    with contextlib.suppress(OSError):
        if output is not None and os.path.samefile(path, output):
            raise ProfilerError(f"{output} is the recording, which would be lost. Choose another output.")
    with contextlib.closing(Source(path)) as source:
        return parse(source.blocks(), os.fspath(path))


def parse(blocks: Iterable[bytes], name: str) -> Recording:
    try:
        return _parse(blocks, name)
    except DamageError as error:
        raise ProfilerError(f"{name} is damaged: {error}. Record again.") from None


def _parse(blocks: Iterable[bytes], name: str) -> Recording:
    recording = Recording(name)
    builders: list[_SegmentBuilder] = []
    for message in wire.messages(blocks, name):
        if isinstance(message, wire.Hello):
            builders.append(_SegmentBuilder())
            recording.host = recording.host or message.host
        elif isinstance(message, wire.Marks):
            recording.marks.append(message)
        elif isinstance(message, wire.Unavailable):
            recording.unavailable[message.name] = message.reason
        elif isinstance(message, wire.InPod):
            recording.pods[message.pid] = message
        elif isinstance(message, wire.Note):
            recording.notes.append(message)
        elif isinstance(message, wire.Stacks):
            recording.stacks.append(message)
        elif isinstance(message, wire.Leaves):
            recording.leaves.append(message)
        elif isinstance(message, wire.Snapshot):
            recording.snapshots.append(message)
        elif isinstance(message, wire.CutShort):
            recording.is_cut_short = True
        else:
            builders[-1].add(message)
    recording.pairs = sorted((pair for builder in builders for pair in builder.pairs), key=lambda pair: pair.monotonic)
    if not recording.pairs:
        reasons = [gap.reason for builder in builders for gap in builder.gaps]
        raise ProfilerError(f"{name} holds no samples: {reasons[0] if reasons else 'it ended before the first.'}")
    recording.origin = recording.pairs[0].monotonic
    readers = {(note.pid, note.reader_tid) for note in recording.notes if note.reader_tid}
    for builder in builders:
        segment = builder.build(recording.origin)
        # The client's own thread is no part of the job's work.
        segment.threads = [thread for thread in segment.threads if (thread.pid, thread.tid) not in readers]
        recording.segments.append(segment)
        recording.spans += builder.build_spans(recording.origin)
    return recording


class _SegmentBuilder:
    def __init__(self) -> None:
        self.pairs: list[wire.Clock] = []
        self.gaps: list[wire.Gap] = []
        self._series: dict[int, wire.Series] = {}
        # By series and pid. Batches of several series are under None.
        self._samples: dict[tuple[int | None, int | None], Sorter] = {}
        self._spans: list[wire.Spans] = []
        self._tasks: list[wire.Task] = []

    def add(self, message: wire.Message) -> None:
        if isinstance(message, wire.Samples):
            series = message.series if isinstance(message.series, int) else None
            if (series, message.pid) not in self._samples:
                self._samples[series, message.pid] = Sorter(series)
            self._samples[series, message.pid].add(message)
        elif isinstance(message, wire.Series):
            self._series[message.id] = message
        elif isinstance(message, wire.Spans):
            self._spans.append(message)
        elif isinstance(message, wire.Task):
            self._tasks.append(message)
        elif isinstance(message, wire.Clock):
            self.pairs.append(message)
        elif isinstance(message, wire.Gap):
            self.gaps.append(message)

    def build(self, origin: int) -> Segment:
        segment = Segment(gaps=[Gap(gap, float(gap.start - origin), float(gap.end - origin)) for gap in self.gaps])
        segment.whole_until = max((float(pair.monotonic - origin) for pair in self.pairs), default=-math.inf)
        segment.threads = self._threads(origin, segment.whole_until)
        # A collector that was started again declares its series again, under new ids.
        joined: dict[object, Series] = {}
        by_id = {
            number: joined.setdefault(
                (about.name, about.kind, about.scope, *sorted(about.labels.items())), Series(about)
            )
            for number, about in self._series.items()
        }
        for number, about in self._series.items():
            by_id[number].about = about  # A window changes with the pace, which a subscription sets as it begins.
        while self._samples:
            (_, pid), sorter = self._samples.popitem()
            for number, key, points in sorter.points(origin):
                if series := by_id.get(number):
                    held, at = (series.points, key) if pid is None else (series.by_pid, pid)
                    held[at] = _join(held[at], points) if at in held else points
        segment.series = list(joined.values())
        return segment

    def _threads(self, origin: int, whole_until: float) -> list[Thread]:
        threads = []
        current: dict[int, Thread] = {}
        for task in self._tasks:
            thread = current.get(task.key)
            if task.start is not None:
                start = float(task.start - origin)
                if thread:
                    thread.next_start, thread.end = start, min(thread.end, start)
                thread = current[task.key] = Thread(
                    task.key,
                    task.process,
                    start,
                    whole_until,
                    task.pid,
                    task.tid,
                    task.parent,
                    state=task.state,
                    is_first=thread is None,
                )
                threads.append(thread)
            if thread and task.name is not None:
                thread.name = task.name
            if thread and task.end is not None:
                thread.end = min(thread.end, float(task.end - origin))
        return threads

    def build_spans(self, origin: int) -> Iterator[Spans]:
        """One for each series and process, however many batches they came in."""
        groups: dict[tuple[Any, ...], list[wire.Spans]] = {}
        for spans in self._spans:
            if spans.series in self._series:
                key = (spans.series, spans.pid, spans.value is not None, spans.track, tuple(spans.names))
                groups.setdefault(key, []).append(spans)
        for (series, pid, has_values, track, names), batches in groups.items():
            starts = _times([(each.start, each.rows) for each in batches], origin)
            ends = _times([(each.end, each.rows) for each in batches], origin)
            values = _measures([(each.value, each.rows) for each in batches]) if has_values else None
            details = {
                name: _measures([(each.details.get(name), each.rows) for each in batches])
                for name in list(dict.fromkeys(name for each in batches for name in each.details))[:_MOST_DETAILS]
            }
            whose = batches[-1].rank, batches[-1].job_id, batches[-1].master_port
            yield Spans(self._series[series], pid, starts, ends, values, details, track, list(names), *whose)


def _times(columns: list[tuple[bytes, int]], origin: int) -> Floats:
    times: Ints = np.concatenate([column_of(column, "<i8", rows) for column, rows in columns])
    return (times - origin).astype(float)


def _measures(columns: list[tuple[bytes | float | None, int]]) -> Floats:
    parts = [column_of(math.nan if column is None else column, "<f8", rows) for column, rows in columns]
    return plausible(np.concatenate(parts))


def _join(first: Points, second: Points) -> Points:
    times = np.concatenate([first[0], second[0]])
    order = np.argsort(times, kind="stable")
    return times[order], np.concatenate([first[1], second[1]])[order]
