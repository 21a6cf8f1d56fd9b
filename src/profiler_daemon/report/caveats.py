"""What was missing from the data, where that weakens the answer."""

from collections.abc import Iterator, Mapping

import numpy as np

from profiler_daemon.records import SHED
from profiler_daemon.report import lost_steps
from profiler_daemon.report.context import of_series
from profiler_daemon.report.model import Run
from profiler_daemon.report.scene import Scene
from profiler_daemon.report.totals import has_pool
from profiler_daemon.traces import summary
from profiler_daemon.traces.model import Recording

_WORTH_SAYING = 0.05  # Of the run's time.


def _share(run: Run, *parts: str) -> float:
    return float(sum(run.steps.part(name).sum() for name in parts) / max(run.steps.durs.sum(), 1e-9))


def _varies(run: Run, part: str) -> bool:
    values = run.steps.part(part)
    return bool(values.max() > 1.5 * np.median(values) and _share(run, part) > _WORTH_SAYING)


def of_trace(scene: Scene, run: Run, *, has_states: bool, has_shapes: bool) -> list[str]:
    if scene.summary is None:
        return [
            "It is not merged, so nothing says why the host was slow. "
            "Take it with profiler_daemon.profile, or with `profiler-daemon trace`."
        ]
    missing, notes = scene.summary.unavailable, []
    if not has_states:
        why = missing.get("per_op") or missing.get("thread_state") or missing.get("perf") or "they were not recorded."
        notes.append(f"Without thread states, waits cannot be told from work: {why}")
    elif (share := _share(run, "unmeasured")) > _WORTH_SAYING:
        notes.append(f"The thread's state is unknown for {share:.0%} of the time.")
    if len(scene.kernels) and not of_series(run.counters, "*_clock_hertz"):
        notes.append("The clock of the job's device was not recorded, so its throttling cannot be seen.")
    if not has_shapes and _varies(run, "device"):
        notes.append("Without shapes, a larger batch cannot be told from a slower device. Record them.")
    return [*notes, *_of_any(run, missing, scene.summary.lost)]


def of_recording(recording: Recording, run: Run, start: float, end: float) -> list[str]:
    notes = [f"{recording.name} is cut short. Its whole records were used."] * recording.is_cut_short
    notes.append("A recording has no ops or kernels, so it cannot name them or show more work. `trace` adds them.")
    if has_pool(run.steps) and "pool_waits_us" not in run.steps.measures:
        notes.append("Only the stepping thread's waits are known. Another thread's look like time on CPU.")
    lost = summary.summarize(recording, [], start, end)["lost"]
    lost.pop(lost_steps.SOURCE, None)  # Each job's are counted apart.
    return [*notes, *_of_any(run, recording.unavailable, lost)]


def _of_any(run: Run, missing: Mapping[str, str], lost: Mapping[str, int]) -> Iterator[str]:
    steps = run.steps
    if shed := lost.get(SHED):
        yield f"{shed:,} threads were not followed: {missing.get(SHED, 'there were too many.')}"
    if lost := {source: count for source, count in lost.items() if source != SHED}:
        yield f"Samples were lost ({', '.join(f'{source}: {count:,}' for source, count in lost.items())})."
    why = missing.get("cgroup") or missing.get("cgroup.cpu")
    if why and _share(run, "cpu_contention") > _WORTH_SAYING and np.isnan(steps.measure("throttled_share")).all():
        yield f"A CPU quota cannot be told from a neighbour: {why}"
    if np.isnan(steps.measure("page_faults")).all() and _varies(run, "on_cpu"):
        yield "Page faults were not counted, so they would look like plain time on CPU."
    unknown = steps.part("blocked") * (1 - np.nan_to_num(steps.measure("ebpf_share")))
    if unknown.sum() > 2 * _WORTH_SAYING * steps.durs.sum():
        share, why = unknown.sum() / steps.durs.sum(), missing.get("ebpf", "it did not cover that time.")
        yield f"The thread slept for {share:.0%} of the time for no known reason. eBPF would tell, but {why}"
