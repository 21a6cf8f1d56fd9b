"""The job touched fresh memory. Its time is an estimate, from the count of faults and what one costs."""

import mmap
from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis import step_series
from profiler_daemon.analysis.op_times import Hits, OpTimes, count_of
from profiler_daemon.analysis.profile import Coverage
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.states import total_time
from profiler_daemon.analysis.step_totals import Totals
from profiler_daemon.analysis.steps import IN_PYTHON, Steps, counted, excess, level
from profiler_daemon.analysis.wording import count, duration, step_ranges
from profiler_daemon.causes.cause import WORTH_SAYING, Cause, Inputs, Shown, Words, varies
from profiler_daemon.causes.facts import Facts, sentence
from profiler_daemon.causes.op_faults import MAX_FAULT_US, MIN_FAULT_US, faults_in_usual_ops
from profiler_daemon.causes.python_code import explain_python
from profiler_daemon.formats.arrays import Floats

_FREEING = 1.2  # Pages are freed outside the op that touched them.
_LEAST_HEAP_CHANGE = 0.2  # Of a usual step.
_LEAKED = 0.3  # Of the fresh pages.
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
        if not np.isnan(level(faults, inputs.usual)):
            self._claim(steps, inputs, faults)
        return inputs.ops.hits(np.nan_to_num(inputs.ops.own_faults)) if inputs.ops else None

    def _claim(self, steps: Steps, inputs: Inputs, faults: Floats) -> None:
        cost = _cost(steps, inputs.ops)
        cost = np.nan if np.isnan(cost) else float(np.fmin(cost, _most_cost(steps, inputs)))
        low, high = (MIN_FAULT_US, MAX_FAULT_US) if np.isnan(cost) else (0.8 * cost, 1.5 * cost)
        cost, in_python = float(np.fmax(cost, low)), np.nan_to_num(steps.measure(IN_PYTHON))
        # Python code that allocates takes faults too. They are its own unless they are half of its time.
        outside = (steps.measure("faults") - inputs.ops.faults.sum(axis=1)).clip(0) if inputs.ops else 0 * faults
        is_pythons = 2 * outside * cost < in_python
        faults = (faults - outside * is_pythons - _of_heap_changes(steps, inputs, high)).clip(0)
        base = level(faults, inputs.usual)
        more = (faults - base).clip(0)
        slower = excess(steps.part("on_cpu") - in_python * is_pythons, inputs.usual)
        slower += np.minimum(excess(in_python * is_pythons, inputs.usual), (_FREEING - 1) * slower).clip(0)
        least = np.minimum(low * more, excess(steps.durs, inputs.usual).clip(0))
        surge = np.clip(slower, least, np.fmax(high * more, steps.measure("faulting_ops_us") * _FREEING))
        claimed = np.minimum(faults, base) * cost + surge
        freeing = np.minimum(in_python, (_FREEING - 1) * claimed)
        steps.move(self.name, claimed, "on_cpu")
        explain_python(steps, freeing + outside * cost * ~is_pythons)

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
            "The job keeps the memory, so stop its growth first."
            if _is_leak(facts)
            else "Reuse large tensors, preload jemalloc or tcmalloc, or set THP_MEM_ALLOC_ENABLE=1.",
            is_estimate=True,
        )


def _of_heap_changes(steps: Steps, inputs: Inputs, most_cost: float) -> Floats:
    """The faults that the profiler may have caused, if they cost enough to pass for a finding. A note then gives them.

    Its buffers share the job's heap, so faults in a step's usual ops come and go under it where alone they are steady.
    They are still the job's if one op stands out with them, or if they double the step.
    """
    if not inputs.ops or inputs.device:
        return np.zeros(len(steps))
    more, slower = (
        (each - np.quantile(each[counted(steps)], 0.2)).clip(0)
        for each in (faults_in_usual_ops(inputs.ops, inputs.usual), steps.part("on_cpu"))
    )
    time, usual_us = np.minimum(more * most_cost, slower), level(steps.durs, inputs.usual)
    chosen = counted(steps) & ~(steps.measure("faulting_ops_us") > 0)
    chosen &= (_LEAST_HEAP_CHANGE * usual_us <= time) & (time < usual_us)
    if time[chosen].sum() <= WORTH_SAYING * steps.durs.sum():
        return np.zeros(len(steps))
    inputs.notes.append(
        f"In {step_ranges(steps.numbers[chosen].tolist())}, the usual ops took {count(more[chosen].mean())} more page "
        f"faults and {duration(time[chosen].mean())} more a step. torch's profiler alone makes such faults come and "
        "go, so they are no finding. `report --job` measures without it."
    )
    found: Floats = more * chosen
    return found


def _is_leak(facts: Facts) -> bool:
    """Whether memory that grows takes a good share of the run's fresh pages. No allocator would spare it those."""
    steps, own = facts.run.steps, facts.run.identity.pid
    growths = (each.details.get("bytes_per_step") for each in facts.run.findings if each.details.get("pid") == own)
    faults = np.average(np.nan_to_num(steps.measure("faults")), weights=steps.weights)
    return any(isinstance(each, int) and each >= _LEAKED * faults * mmap.PAGESIZE for each in growths)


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
    return float(max(_FREEING * (running - (outside - 2) * profile.stacks.interval) / faults, MIN_FAULT_US))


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
