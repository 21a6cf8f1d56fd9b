"""What was missing from the data, where that weakens the answer. Each cause adds its own."""

from collections.abc import Iterator

from profiler_daemon.analysis.profile import Profile
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.step_totals import has_pool
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.causes import CAUSES
from profiler_daemon.causes.cause import WORTH_SAYING, Inputs
from profiler_daemon.records import SHED


def of_trace(profile: Profile, steps: Steps, has_states: bool) -> Iterator[str]:
    if profile.coverage is None:
        yield (
            "This trace is not merged with kernel counters, so nothing says why the host was slow. "
            "To get them, take it with profiler_daemon.profile, or with `profiler-daemon trace`."
        )
    elif not has_states:
        missing = profile.coverage.unavailable
        why = missing.get("per_op") or missing.get("thread_state") or missing.get("perf") or "they were not recorded."
        yield f"Without thread states, waits cannot be told from work: {why}"
    elif (share := steps.part("unmeasured").sum() / max(steps.durs.sum(), 1e-9)) > WORTH_SAYING:
        yield f"The thread's state is unknown for {share:.0%} of the time."


def of_recording(steps: Steps) -> Iterator[str]:
    yield "A recording has no ops or kernels, so it cannot name them or show more work. `trace` adds them."
    if has_pool(steps) and "pool_waits_us" not in steps.measures:
        yield "Only the stepping thread's waits are known. Another thread's look like time on CPU."


def of_run(run: Run, inputs: Inputs) -> Iterator[str]:
    if (coverage := inputs.profile.coverage) is None:
        return
    if shed := coverage.lost.get(SHED):
        yield f"{shed:,} threads were not followed: {coverage.unavailable.get(SHED, 'there were too many.')}"
    if lost := [f"{source}: {count:,}" for source, count in coverage.lost.items() if source != SHED]:
        yield f"Samples were lost ({', '.join(lost)})."
    for cause in CAUSES.values():
        yield from cause.caveats(run, coverage, inputs)
