"""What was missing from the data, where that weakens the answer. Each cause adds its own."""

from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.device.activity import Activity
from profiler_daemon.analysis.device.timeline import LAUNCH
from profiler_daemon.analysis.profile import Coverage, Profile
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.step_totals import has_pool
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.causes import CAUSES
from profiler_daemon.causes.cause import WORTH_SAYING, Inputs
from profiler_daemon.records import SHED

_BUSY = 0.85  # A device that is busier leaves nothing on the host to explain.
_MUCH_QUEUED = 0.15
_LEAST_SKEW_US = 50


def of_trace(profile: Profile, steps: Steps, has_states: bool) -> Iterator[str]:
    if profile.coverage is None:
        if steps.has_kernels and steps.measure("device_busy_us").sum() > _BUSY * steps.durs.sum():
            return
        yield (
            "This trace is not merged with kernel counters, so nothing says why the host was slow. "
            "To get them, take it with profiler_daemon.profile, or with `profiler-daemon trace`."
        )
    elif not has_states:
        missing = profile.coverage.unavailable
        why = missing.get("per_op") or missing.get("thread_state") or missing.get("perf") or "they were not recorded."
        if "sampled_states_us" in steps.measures:
            yield f"Without thread states, sleep is estimated from samples, and CPU waits may count as work: {why}"
        else:
            yield f"Without thread states, waits cannot be told from work: {why}"
    elif (share := steps.part("unmeasured").sum() / max(steps.durs.sum(), 1e-9)) > WORTH_SAYING:
        yield f"The thread's state is unknown for {share:.0%} of the time."


def of_recording(steps: Steps, is_journal: bool) -> Iterator[str]:
    if is_journal:
        yield "The journal has no ops or kernels. Its lines and phases are estimates, from ten samples a second."
    else:
        yield "A recording has no ops or kernels, so it cannot name them or show more work. `trace` adds them."
    if has_pool(steps) and "pool_waits_us" not in steps.measures:
        yield "Only the stepping thread's waits are known. Another thread's look like time on CPU."


def _of_device(steps: Steps, device: Activity) -> Iterator[str]:
    timeline, total = device.timeline, max(steps.durs.sum(), 1e-9)
    if (unknown := steps.measure("unknown_idle_us").sum() / total) > WORTH_SAYING:
        lacks = "the calls that launched kernels, or the ids that tie them"
        if len(timeline.lost) and timeline.is_launched.any():
            lacks = f"the kernels of {len(timeline.lost):,} launches"
        yield f"The trace lacks {lacks}, so nothing says what the GPU did for {unknown:.0%} of the time."
    if (queued := steps.part("device_queued").sum() / total) > _MUCH_QUEUED:
        yield (
            f"For {queued:.0%} of the time, work was queued and the GPU ran none. That is the gaps between very short "
            "kernels, another process on the same GPU, kernels that the trace lacks, "
            "or a clock that is ahead of the host's."
        )
    if timeline.skew > _LEAST_SKEW_US:
        skew = wording.duration(timeline.skew)
        yield f"Kernels start before their launches, so the GPU's times were moved {skew} later."
    if (count := len({timeline.trace.threads[each][0] for each in np.unique(timeline.work.threads).tolist()})) > 1:
        yield f"It used {count} GPUs. They count as one, which is busy while any of them is."


def _of_unseen_device(steps: Steps) -> Iterator[str]:
    yield (
        "No kernels were traced, so nothing says whether the GPU waited for the host or had work queued. Its "
        f"utilization was {np.mean(steps.measure('device_utilization')):.0%}, in which waiting for other ranks counts."
    )
    if (is_long := steps.measure("catch_up_us") > 0).any():
        yield (
            f"In {wording.step_ranges(steps.numbers[is_long].tolist())} the thread spun while the GPU stayed busy, as "
            "when it waits for work that earlier steps queued, or for another rank. That is no finding. A step took "
            f"{wording.duration(float(steps.durs.mean()))} on average."
        )


def _of_stacks(profile: Profile, coverage: Coverage) -> Iterator[str]:
    for name, lacks in (
        ("stacks", "Python's stacks are missing"),
        ("stacks.children", "A child process has no stacks"),
    ):
        if why := coverage.unavailable.get(name):
            yield f"{lacks}: {why}"
    if (stacks := profile.stacks) is None:
        return
    counts = {
        "changed while they were read": stacks.torn,
        "were skipped to bound their cost": stacks.skipped,
        "lost their outer frames": stacks.cut,
    }
    whole = int(stacks.counts.sum()) + stacks.torn + stacks.skipped
    if said := [f"{count:,} {words}" for words, count in counts.items() if count > WORTH_SAYING * whole]:
        yield f"Of {whole:,} samples of stacks, {wording.listed(said)}."


def of_run(run: Run, inputs: Inputs) -> Iterator[str]:
    if inputs.device:
        yield from _of_device(run.steps, inputs.device)
    elif run.steps.has_unseen_device:
        yield from _of_unseen_device(run.steps)
    if (trace := inputs.profile.trace) and not inputs.device and trace.calls.named(trace.names, LAUNCH.match).any():
        yield "It has launches and no GPU kernels, as when CUPTI fails or only counts. Nothing says what the GPU did."
    if (coverage := inputs.profile.coverage) is None:
        return
    yield from _of_stacks(inputs.profile, coverage)
    if shed := coverage.lost.get(SHED):
        yield f"{shed:,} threads were not followed: {coverage.unavailable.get(SHED, 'there were too many.')}"
    if lost := [f"{source}: {count:,}" for source, count in coverage.lost.items() if source != SHED]:
        yield f"Samples were lost ({', '.join(lost)})."
    for cause in CAUSES.values():
        yield from cause.caveats(run, coverage, inputs)
