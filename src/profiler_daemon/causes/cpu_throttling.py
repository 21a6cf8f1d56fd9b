"""The job's cgroup was held at its CPU quota. That looks like preemption, and only the cgroup's count tells."""

from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis import step_series
from profiler_daemon.analysis.op_times import Hits
from profiler_daemon.analysis.profile import RUNNABLE_SERIES, Coverage
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.slices import Slices
from profiler_daemon.analysis.states import total_time
from profiler_daemon.analysis.step_totals import Totals, has_pool
from profiler_daemon.analysis.steps import RUNNABLE, Steps
from profiler_daemon.analysis.wording import duration
from profiler_daemon.causes.cause import WORTH_SAYING, Cause, Inputs, Shown, Words
from profiler_daemon.causes.facts import Facts
from profiler_daemon.formats.arrays import Floats, Ints, Mask
from profiler_daemon.jobs import IN_POD, STEP
from profiler_daemon.records import THREAD_STATE

_THROTTLED = "cgroup_cpu_throttled_seconds"
_USUAL_PERIOD_US = 1e5


class CpuThrottling(Cause):
    name, title, colour = "cpu_throttling", "cgroup CPU quota", "#dc4b45"
    steady_share = 0.1
    is_of_the_code = False
    op_parts = place_parts = (RUNNABLE,)
    columns = {"quota_cores": "quota_cores", "quota_period_us": "quota_period_us"}
    series = (Shown(_THROTTLED), Shown(RUNNABLE_SERIES))

    def claim_totals(self, totals: Totals) -> None:
        steps, throttled, runnable = totals.steps, totals["throttled_us"], totals.runnable
        steps.measures["throttled_share"] = np.minimum(throttled / np.maximum(runnable * totals.threads, 1), 1)
        if has_pool(steps):
            steps.measures["throttled_elsewhere_us"] = np.minimum(throttled - runnable, runnable / 2)

    def measure(self, steps: Steps, inputs: Inputs) -> None:
        for each in inputs.series(_THROTTLED)[:1]:
            steps.estimate("throttled_share", step_series.share_of(each, steps, _wanted(steps, inputs)))
        if inputs.traced and len(reported := inputs.profile.spans_of(STEP.name)):  # The job reads its own cgroup.
            steps.estimate("throttled_share", _reported_share(reported, steps, _wanted(steps, inputs)))
        for each in inputs.series("cgroup_cpu_quota_cores")[:1]:
            steps.estimate("quota_cores", step_series.mean(each, steps.starts, steps.ends))
        for each in inputs.series("cgroup_cpu_period_seconds")[:1]:
            steps.estimate("quota_period_us", step_series.mean(each, steps.starts, steps.ends) * 1e6)

    def claim_steps(self, steps: Steps, inputs: Inputs) -> Hits | None:
        share = np.nan_to_num(steps.measure("throttled_share"))
        steps.measures["runnable_us"] = steps.part(RUNNABLE)
        steps.move(self.name, steps.part(RUNNABLE) * np.where(share > 0.75, 1, share), RUNNABLE)
        # Without their states, the wait for other threads that are throttled shows only as sleep.
        steps.move(self.name, steps.measure("throttled_elsewhere_us"), "blocked")
        steps.move(self.name, _unseen_waits(steps, inputs), "on_cpu")
        return inputs.hits_of(RUNNABLE)

    def caveats(self, run: Run, coverage: Coverage, inputs: Inputs) -> Iterator[str]:
        steps, why = run.steps, coverage.unavailable.get("cgroup") or coverage.unavailable.get("cgroup.cpu")
        has_waits = steps.measure("runnable_us").sum() > WORTH_SAYING * steps.durs.sum()
        if why and has_waits and np.isnan(steps.measure("throttled_share")).all():
            yield f"A CPU quota cannot be told from a neighbour: {why}"

    def joins(self, steps: Steps, before: Ints, after: Ints) -> Mask:
        """A quota stops a job once in each period."""
        period = np.nan_to_num(steps.measure("quota_period_us")[before], nan=_USUAL_PERIOD_US)
        return steps.starts[after] - steps.starts[before + 1] < period

    def describe(self, facts: Facts) -> Words:
        cores, period = facts.of("quota_cores"), facts.of("quota_period_us")
        quota = "" if np.isnan(cores * period) else f" ({duration(cores * period)} per {duration(period)})"
        limit = "the CPU limit"
        if (pod := facts.run.identity.pod) or IN_POD in facts.run.settings:
            now = "" if np.isnan(cores) else f", which is {1000 * cores:.0f}m"
            limit = "resources.limits.cpu " + (f"of pod {pod.with_container}" if pod else "in the pod's spec") + now
        advice = f"Raise {limit}" + (", or use fewer threads." if cores >= 1 else ".")
        return Words(f"cgroup CPU quota{quota}", [facts.interrupted()], advice)


def _wanted(steps: Steps, inputs: Inputs) -> Floats:
    """What the cgroup would count if each wait for a CPU were its doing.

    It counts once for each CPU, however many threads wait there. So threads that seldom run, as gloo's, add nothing.
    """
    wanted, traced = steps.measure("wanted_us"), inputs.traced
    if not traced or traced.device:
        return wanted
    own, everyone = inputs.profile.states_of(traced.pid, traced.tid), [each.states for each in inputs.profile.threads]
    ran, all_ran = (total_time(each, "on_cpu", steps.starts, steps.ends).sum() for each in (own, everyone))
    waited = steps.part(RUNNABLE) + np.nan_to_num(steps.measure("pool_waits_us"))
    found: Floats = np.minimum(wanted, waited * max(all_ran / max(ran, 1), 1))
    return found


def _unseen_waits(steps: Steps, inputs: Inputs) -> Floats:
    """With neither thread states nor step totals, a throttled thread looks as if it ran.

    The cgroup's throttled time and the process's CPU time both add up over threads, so their ratio splits that time.
    """
    profile, series = inputs.profile, (inputs.series(_THROTTLED), inputs.series("process_cpu_seconds"))
    lacks_states = profile.coverage is not None and THREAD_STATE in profile.coverage.unavailable
    if not (inputs.traced and lacks_states and all(series)) or len(profile.spans_of(STEP.name)):
        return np.zeros(len(steps))
    window = step_series.around(series[0][0], steps)
    throttled, used = (step_series.integral(each[0], *window) for each in series)
    found: Floats = steps.part("on_cpu") * throttled / np.maximum(throttled + used, 1)
    return found


def _reported_share(reported: Slices, steps: Steps, wanted: Floats) -> Floats:
    """From the totals of the attached job's step that holds each step's middle."""
    reported = reported[np.argsort(reported.starts)]
    throttled = np.append(reported.column("throttled_us"), np.nan)[reported.holding(steps.starts + steps.durs / 2)]
    found: Floats = np.minimum(throttled / np.maximum(wanted, 1), 1)
    return found


CAUSE = CpuThrottling()
