"""The job touched fresh memory. Its time is an estimate, from the count of faults and what one costs."""

from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis import step_series
from profiler_daemon.analysis.op_times import Hits, OpTimes, count_of
from profiler_daemon.analysis.profile import Coverage
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.states import total_time
from profiler_daemon.analysis.step_totals import Totals
from profiler_daemon.analysis.steps import Steps, excess, level
from profiler_daemon.analysis.wording import count
from profiler_daemon.causes.cause import Cause, Inputs, Shown, Words, varies
from profiler_daemon.causes.facts import Facts, sentence

# A fault, with its page's zeroing and freeing, costs under 1 µs on bare metal and several in a VM.
_MIN_FAULT_US, MAX_FAULT_US = 0.5, 7.0
_FREEING = 1.2  # Pages are freed outside the op that touched them.
_FEWEST_SAMPLES = 20
_FEWEST_OP_FAULTS = 200  # An op with fewer faults says little of what one costs.


class PageFaults(Cause):
    name, title, colour = "page_faults", "Page faults", "#8e5bc8"
    steady_share = 0.33
    place_parts = ("on_cpu",)
    is_noisy = differs_between_ranks = is_on_cpu = True
    columns = {"page_faults": "faults", "major_page_faults": "major_faults"}
    series = (Shown("page-faults"), Shown("process_page_faults"), Shown("process_resident_bytes"))

    def claim_totals(self, totals: Totals) -> None:
        totals.steps.measures |= {"faults": totals["page_faults"], "major_faults": totals["major_page_faults"]}

    def measure(self, steps: Steps, inputs: Inputs) -> None:
        steps.estimate("faults", count_of(inputs.ranges, "page-faults"))  # A step that is a range has an exact count.
        for each in (inputs.series("page-faults") or inputs.series("process_page_faults"))[:1]:
            steps.estimate("faults", step_series.amount(each, steps))

    def claim_steps(self, steps: Steps, inputs: Inputs) -> Hits | None:
        """The usual faults go by the cost of one. More than those go by the time that came with them, within reason."""
        faults = steps.measure("faults") - np.nan_to_num(steps.measure("explained_faults"))
        if not np.isnan(base := level(faults, inputs.usual)):
            more, cost = (faults - base).clip(0), _cost(steps, inputs.ops)
            cost = np.nan if np.isnan(cost) else float(np.fmin(cost, _most_cost(steps, inputs)))
            low, high = (_MIN_FAULT_US, MAX_FAULT_US) if np.isnan(cost) else (0.8 * cost, 1.5 * cost)
            most = np.fmax(high * more, steps.measure("faulting_ops_us") * _FREEING)
            surge = np.clip(excess(steps.part("on_cpu"), inputs.usual), low * more, most)
            steps.move(self.name, np.minimum(faults, base) * np.fmax(cost, low) + surge, "on_cpu")
        return inputs.ops.hits(np.nan_to_num(inputs.ops.own_faults)) if inputs.ops else None

    def caveats(self, run: Run, coverage: Coverage, inputs: Inputs) -> Iterator[str]:
        if np.isnan(run.steps.measure("faults")).all() and varies(run.steps, "on_cpu"):
            yield "Page faults were not counted, so they would look like plain time on CPU."

    def describe(self, facts: Facts) -> Words:
        major, in_ops = facts.of("major_faults"), float(facts.in_ops.sum())
        extra = float(np.fmax(facts.of("faults") - facts.usual(facts.run.steps.measure("faults")), in_ops))
        facts.name_ops(extra)  # Its hits are counts of faults.
        is_outside = len(facts.in_ops) > 0 and in_ops < extra / 2
        return Words(
            "Page faults on fresh memory",
            [
                sentence("Faults a step: {}.", facts.compared("faults", count)),
                f"{count(major)} of them read from disk." if major >= 1 else "",
                facts.mostly_in(),
                f"{count(extra - in_ops)} fell outside any op, as in Python or NumPy." if is_outside else "",
            ],
            "Reuse large tensors, preload jemalloc or tcmalloc, or set THP_MEM_ALLOC_ENABLE=1.",
            is_estimate=True,
        )


def _cost(steps: Steps, ops: OpTimes | None) -> float:
    """Microseconds of the stepping thread's time for each of the process's faults. NaN if nothing shows it."""
    faults, system = steps.measure("faults"), steps.measure("system_cpu_us")
    if ops and (cost := _cost_in_ops(ops)) < MAX_FAULT_US:
        return cost
    if (is_known := ~np.isnan(faults + system)).any() and faults[is_known].sum():
        return float(min(system[is_known].sum() / faults[is_known].sum(), MAX_FAULT_US))
    return np.nan


def _most_cost(steps: Steps, inputs: Inputs) -> float:
    """A fault is handled in the kernel. Native samples are taken outside it, so the time that they leave is a bound."""
    profile, traced, faults = inputs.profile, inputs.traced, np.nansum(steps.measure("faults"))
    if not (traced and profile.leaves and profile.stacks and faults):
        return np.nan
    outside = steps.as_slices().sums(profile.leaves.times[profile.leaves.tids == traced.tid]).sum()
    running = total_time(profile.states_of(traced.pid, traced.tid), "on_cpu", steps.starts, steps.ends).sum()
    if not (outside >= _FEWEST_SAMPLES and running > 0):
        return np.nan
    return float(max(_FREEING * (running - (outside - 2) * profile.stacks.interval) / faults, _MIN_FAULT_US))


def _cost_in_ops(ops: OpTimes) -> float:
    """An upper bound, from the ops that did the least besides faulting. NaN if none faulted much."""
    dense = ops.own_faults >= _FEWEST_OP_FAULTS
    if not dense.any():
        return np.nan
    costs = ops.own_running[dense] / ops.own_faults[dense]
    order = np.argsort(costs)
    weights = np.cumsum(ops.own_faults[dense][order])
    return float(costs[order][np.searchsorted(weights, 0.35 * weights[-1])])


CAUSE = PageFaults()
