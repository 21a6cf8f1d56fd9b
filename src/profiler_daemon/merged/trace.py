"""One pass over a trace that adds counts to its ops, then tracks, then a summary."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from profiler_daemon.analysis.attribution.alignment import Window, align, describe_span
from profiler_daemon.analysis.attribution.device_matching import Layout, devices_of, lay_out
from profiler_daemon.analysis.attribution.energy import Energy, sources_of
from profiler_daemon.analysis.attribution.processes import Attribution
from profiler_daemon.analysis.profile import Profile
from profiler_daemon.errors import ProfilerError, encodable
from profiler_daemon.files import StrPath, write_packed
from profiler_daemon.formats.chrome import embedded
from profiler_daemon.formats.chrome.columns import Columns
from profiler_daemon.formats.chrome.device_pids import Survey
from profiler_daemon.formats.chrome.events import SUMMARY_KEY, Extent, as_id
from profiler_daemon.formats.chrome.prescan import prescan
from profiler_daemon.formats.chrome.reader import TraceReader
from profiler_daemon.formats.recording.model import Recording
from profiler_daemon.formats.source import Source
from profiler_daemon.merged import shortfall
from profiler_daemon.merged.counter_table import OpTable
from profiler_daemon.merged.op_args import annotate
from profiler_daemon.merged.ops import Ops, measure_ops
from profiler_daemon.merged.track_writer import TrackWriter
from profiler_daemon.merged.tracks import track_events
from profiler_daemon.readers import host_side, summary
from profiler_daemon.readers.embedded import to_data
from profiler_daemon.readers.window import RecordingWindow

Write = Callable[[bytes | memoryview], object]
_encode = msgspec.json.Encoder().encode


@dataclass
class Merged:
    warnings: list[str]
    table: OpTable | None


def merge_trace(
    trace: StrPath,
    recording: Recording,
    output: StrPath,
    *,
    trace_name: str | None = None,
    rank: int | None = None,
    tabulating: bool = False,
    least_size: int = 0,
) -> Merged:
    """`trace_name` replaces the name that the trace gives itself. `rank` is written if the trace has none.

    Tracks are thinned to a share of the trace's size, or of `least_size` if that is more.
    """
    with contextlib.closing(Source(trace)) as source:
        run = _Pass(source, recording, tabulating, rank)
        with write_packed(output) as file:
            run.write(file.write, trace_name, least_size)
    return Merged(run.warnings, run.table)


def tabulate(trace: StrPath, recording: Recording) -> OpTable:
    with contextlib.closing(Source(trace)) as source:
        run = _Pass(source, recording, tabulating=True)
        for _ in run.ops():
            pass
    assert run.table is not None
    return run.table


def find_window(source: Source) -> Window:
    """The first and last `ts` of a trace."""
    extent = Extent()
    for chunk in TraceReader(source).chunks():
        extent.add(Columns(chunk.events))
    return _window(extent, source)


def unix_start(trace: StrPath) -> int:
    """When a trace begins, in Unix nanoseconds."""
    with contextlib.closing(Source(trace)) as source:
        return prescan(source, TraceReader(source).before).base + int(find_window(source)[0] * 1000)


def _window(extent: Extent, source: Source) -> Window:
    if not math.isfinite(extent.start):
        raise ProfilerError(f"{source.path} has no events with a time, so there is nothing to merge with.")
    return float(extent.start), float(extent.end)


class _Pass:
    def __init__(self, source: Source, recording: Recording, tabulating: bool, rank: int | None = None) -> None:
        self.warnings: list[str] = []
        self.table = OpTable() if tabulating else None
        if rank is None and len(said := {note.rank for note in recording.notes} - {None}) == 1:
            (rank,) = said
        self._source, self._recording, self._rank = source, recording, rank
        header = TraceReader(source).before  # Refuse what is no trace before searching all of it.
        self._devices = devices_of(recording)
        self._prescanned = prescan(
            source,
            header,
            marks=bool(recording.marks),
            rank=rank is not None,
            steps=any(map(sources_of, self._devices)),
        )
        self._alignment = align(recording, self._prescanned, lambda: find_window(source))
        self._attribution = Attribution(recording)
        self._extent = Extent()
        self._survey = Survey()
        self._layout: Layout | None = None if self._devices else Layout()
        self._energy: Energy | None = None
        if self._prescanned.has_steps:
            # A step's energy depends on where its kernels ran, and a trace lists those after its steps.
            for chunk in TraceReader(source).chunks():
                self._survey.add(Columns(chunk.events))
            self._energy = Energy(self._lay_out()) or None
        self._reader = TraceReader(source)
        self._summary: dict[str, Any] = {}

    def ops(self) -> Iterator[Ops]:
        for chunk in self._reader.chunks():
            columns = Columns(chunk.events)
            if not self._layout:
                self._survey.add(columns)
            ops = measure_ops(chunk, columns, self._attribution, self._alignment, self._extent, self._energy)
            if self.table:
                self.table.add(ops)
            yield ops
        self._conclude()

    def write(self, write: Write, trace_name: str | None, least_size: int) -> None:
        before = self._reader.before
        if self._rank is not None and not self._prescanned.has_rank:
            before = {"distributedInfo": msgspec.Raw(b'{"rank": %d}' % self._rank)} | before
        write(b"{\n" + b"".join(key + b",\n" for key in _members(before, trace_name)) + b'"traceEvents": [\n')
        for ops in self.ops():
            write(annotate(ops))
            write(b",\n")
        with_ops = {(as_id(pid), as_id(tid)) for pid, tid in self._extent.op_threads}
        profile = self._profile(with_ops)
        data = embedded.pack(to_data(profile, int(self._extent.start)))
        writer = TrackWriter(self._extent, max(self._reader.size, least_size), len(str(data["data"])))
        events, separator = track_events(writer, profile, with_ops), b""
        while batch := list(itertools.islice(events, 4096)):
            write(separator + b",\n".join(map(_encode, batch)))
            separator = b",\n"
        self._summary |= {"tracks": writer.tracks, **writer.details, "profile": data}
        ours = {SUMMARY_KEY: msgspec.Raw(msgspec.json.encode(self._summary))}
        write(b"\n]" + b"".join(b",\n" + key for key in _members(self._reader.after | ours, trace_name)) + b"\n}\n")

    def _profile(self, with_ops: set[tuple[int | None, int | None]]) -> Profile:
        """The host's side of the trace, on the trace's clock. Its ops have been written, and are not kept."""
        recording, alignment = self._recording, self._alignment
        profile = Profile(
            str(self._source.path), identity=host_side.identity_of(recording, min(self._job, default=None))
        )
        start, end = (alignment.to_recording(ts) for ts in (self._extent.first_drawn, self._extent.end))
        host = host_side.HostSide(
            profile, recording, RecordingWindow(start, end, alignment.to_trace), self._job, self._family
        )
        if left_out := host.add_threads(with_ops):
            self._summary["threads_not_shown"] = left_out
        host.add_spans_and_gaps()
        host.add_stacks()
        # Perfetto sorts by name, and the prefix puts a process's coarse tracks below the fine ones.
        host.add_series(self._lay_out().placements, process_prefix="Process: ")
        if profile.identity.job:
            self._summary["job"] = profile.identity.job
        if profile.identity.pod:
            self._summary["pod"] = msgspec.to_builtins(profile.identity.pod)
        return profile

    def _lay_out(self) -> Layout:
        """Once the survey is complete."""
        if not self._layout:
            self._layout = lay_out(self._devices, self._recording, self._attribution.processes, self._survey)
        return self._layout

    def _conclude(self) -> None:
        recording, reader, path = self._recording, self._reader, self._source.path
        if SUMMARY_KEY in reader.before or SUMMARY_KEY in reader.after:
            raise ProfilerError(f"{path} is merged already. Open it as it is, or merge the trace that PyTorch wrote.")
        window = _window(self._extent, self._source)
        start, end = (self._alignment.to_recording(ts) for ts in window)
        first, last = recording.pairs[0], recording.pairs[-1]
        if end < 0 or start > last.monotonic - recording.origin:
            spans = describe_span(*(self._prescanned.base + ts * 1000 for ts in window))
            remedy = shortfall.history_remedy(recording) or "Record on the job's host while it is traced."
            raise ProfilerError(
                f"the trace and the recording do not overlap. {path} covers {spans}, and {recording.name} covers "
                f"{describe_span(first.realtime, last.realtime)}. {remedy}"
            )
        pids = {pid for pid, _ in self._extent.op_threads} or self._extent.pids
        self._job = {pid for pid in map(as_id, pids) if pid is not None}
        self._family = shortfall.unambiguous(self._attribution.family(self._job, start, end), self._job)
        job = [process for process in self._family if process.pid in self._job]
        if not self._extent.op_threads and job:  # Its other pids are devices.
            self._job = {process.pid for process in job if process.pid is not None}

        self._summary = summary.summarize(recording, job, start, end)
        self._summary["host"] = recording.host
        if len(self._job) == 1:
            self._summary["pid"] = min(self._job)
        self._summary["clock"] = self._alignment.report(recording, window)
        ops = (self._alignment.to_recording(self._extent.first_op), self._alignment.to_recording(self._extent.last_op))
        missing = shortfall.assess(recording, self._job, job, ops, (start, end), bool(self._summary["lost"]))
        self._summary["unavailable"] |= missing.unavailable | self._lay_out().unavailable()
        self._summary |= self._lay_out().report() | ({"energy": self._energy.report()} if self._energy else {})
        warnings = [
            reader.is_cut_short and f"{path} is cut short. Its whole events were kept.",
            recording.is_cut_short and f"{recording.name} is cut short. Its whole records were used.",
            self._alignment.warning(),
            missing.warning,
            summary.loss_warning(self._summary),
        ]
        self.warnings = [warning for warning in warnings if warning]
        if self.table:
            self.table.estimates = {name for name, how in self._summary["events"].items() if how["accuracy"] != "exact"}
            self.table.notes = [*summary.uncounted(self._summary), *self.warnings]


def _members(keys: dict[str, msgspec.Raw], trace_name: str | None) -> Iterator[bytes]:
    for key, value in keys.items():
        text = msgspec.json.encode(encodable(trace_name)) if key == "traceName" and trace_name else value
        # This puts a space after each colon. Holistic Trace Analysis finds the rank only with one.
        yield msgspec.json.encode(key) + b": " + msgspec.json.format(text, indent=0)
