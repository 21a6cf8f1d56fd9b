"""Runs, from a recording of attached jobs."""

from collections.abc import Iterator

import numpy as np

from profiler_daemon.errors import ProfilerError
from profiler_daemon.jobs import STEP
from profiler_daemon.records import RUNNABLE
from profiler_daemon.report import caveats, context, lost_steps
from profiler_daemon.report.explain import explain
from profiler_daemon.report.model import Counter, Run, Steps
from profiler_daemon.report.totals import has_pool, split_totals
from profiler_daemon.traces import counters, wire
from profiler_daemon.traces.attribute import Attribution, Process
from profiler_daemon.traces.devices import devices_of
from profiler_daemon.traces.meters import Curve
from profiler_daemon.traces.model import Floats, Gap, Points, Recording, Spans
from profiler_daemon.units import MICROSECOND

_MOST_POINTS = 20_000


def runs_of_recording(recording: Recording) -> list[Run]:
    found = [each for each in recording.spans if each.about.name == STEP.name and each.values is not None]
    found = [each for each in found if len(each.starts)]
    gaps = lost_steps.gaps_by_pid(recording)
    if not found and gaps:
        lost = lost_steps.by_reason([gap for each in gaps.values() for gap in each])
        raise ProfilerError(" ".join([f"{recording.name} holds no steps.", *lost_steps.describe(lost)]))
    if not found:
        raise ProfilerError(
            f"{recording.name} holds no steps. Record a job that has called profiler_daemon.attach(), "
            "or merge this recording with the job's trace and give that."
        )
    processes = Attribution(recording).processes
    is_alone = len(found) == 1
    runs = []
    for spans in found:
        own = gaps.pop(spans.pid, []) + (gaps.pop(None, []) if is_alone else [])
        runs.append(_run(recording, spans, processes, own, is_alone))
    for pid, others in gaps.items():
        whose = "Of all its jobs," if pid is None else f"Process {pid} has no step here."
        notes = [f"{whose} {note}" for note in lost_steps.describe(lost_steps.by_reason(others))]
        for run in runs:
            run.notes += notes
    return runs


def _run(recording: Recording, spans: Spans, processes: list[Process], gaps: list[Gap], is_alone: bool) -> Run:
    assert spans.values is not None
    order = np.unique(spans.starts, return_index=True)[1]
    starts, ends = spans.starts[order], np.maximum(spans.ends, spans.starts)[order]
    numbers = np.nan_to_num(spans.values[order]).clip(0, 1 << 53).astype(np.int64)
    steps = Steps(numbers, starts / MICROSECOND, (ends - starts) / MICROSECOND)
    split_totals(steps, {name: column[order] for name, column in spans.details.items()})
    own = [each for each in processes if each.pid == spans.pid and each.start < ends[-1] and each.end > starts[0]]
    steps.measures["workers"] = np.full(len(steps), sum(each.parent == job.key for job in own for each in processes))
    for process in own[-1:]:
        _add_thread_states(steps, process, starts, ends)

    name = recording.name if is_alone else f"{recording.name} (process {spans.pid})"
    run = Run(
        name, steps, recording.pairs[0].realtime, spans.rank, recording.host, spans.pid, "the attached job's steps"
    )
    run.counters = list(_counters(recording, own, starts[0], ends[-1]))
    context.add_measures(steps, run.counters)
    explain(steps)
    lost = lost_steps.around(gaps, numbers, starts, ends)
    run.lost_steps = lost.total()
    run.notes = [*lost_steps.describe(lost), *caveats.of_recording(recording, run, starts[0], ends[-1])]
    return run


def _add_thread_states(steps: Steps, process: Process, starts: Floats, ends: Floats) -> None:
    """What a recording made with --pid has besides the totals."""
    main = next((each for each in process.threads if each.key == process.key), None)
    if not process.states or main is None:
        return
    on_disk = process.timeline(main).blocked_on("disk").measure(starts, ends) / MICROSECOND
    steps.move("disk_io", on_disk, "blocked")
    steps.measures["ebpf_share"] = (~np.isnan(on_disk)).astype(float)
    others = [process.timeline(each).slopes(RUNNABLE) for each in process.threads if each is not main]
    if others and has_pool(steps):
        waits = np.max([Curve([each]).measure(starts, ends) for each in others], axis=0)
        steps.measures["pool_waits_us"] = waits / MICROSECOND


def _counters(recording: Recording, job: list[Process], start: float, end: float) -> Iterator[Counter]:
    def counter(group: str, about: wire.Series, points: Points, is_own: bool) -> Iterator[Counter]:
        if (track := counters.track_of(about, points, _MOST_POINTS, start, end)) and track.values.any():
            title, labels = f"{track.title} ({track.unit})", tuple(about.own_labels.values())
            yield Counter(group, title, about.name, track.times / MICROSECOND, track.values, labels, is_own)

    for process in job:
        for series in process.segment.series:
            is_its_own = series.about.scope in ("process", "cgroup") and process.key in series.points
            if is_its_own and "accelerator" not in series.about.labels:
                yield from counter("Job", series.about, series.points[process.key], True)
    for device in devices_of(recording):
        is_own = any(device.of_process(process) for process in job)
        for _, series in device.series:
            for points in series.points.values() if series.about.scope == "device" else ():
                yield from counter(f"{device.kind.upper()} {device.index}", series.about, points, is_own)
    for segment in recording.segments:
        for series in segment.series:
            for points in series.points.values() if series.about.scope == "host" else ():
                yield from counter(f"Host {recording.host}".rstrip(), series.about, points, False)
