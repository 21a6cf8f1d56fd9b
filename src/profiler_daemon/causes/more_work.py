"""The step had larger inputs, or more ops, than usual."""

from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis.op_times import Hits, OpTimes
from profiler_daemon.analysis.profile import Coverage
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.steps import Steps, excess, level
from profiler_daemon.analysis.wording import count
from profiler_daemon.causes.cause import Cause, Inputs, Words, varies
from profiler_daemon.causes.facts import Facts, sentence
from profiler_daemon.causes.op_faults import GROWN, MAX_FAULT_US
from profiler_daemon.formats.arrays import Floats, Mask

# Below these, a machine's uneven speed looks the same: of the usual time, and of most large ops.
_LEAST_INFERRED_WORK, _LEAST_INFERRED_GROWTH = 0.4, 1.35
_ENOUGH_INFERRED_STEPS = 3  # Then batches are known to vary, and half as much counts.
_OF_DEVICE = (("kernels", "Kernels"), ("kernel_blocks", "Thread blocks"))
_STANDS_OUT = 3  # An op that faults by itself grows this much more than most do.
_COLD_CACHES = 1.2  # How much a larger batch slows even the small ops.
_SMALL_OP = 8  # Microseconds. Such an op is nearly all overhead, whatever the size of its inputs.
_HOST_FAULT_US = 25.0  # When a VM's host must find the memory first.


class MoreWork(Cause):
    name, title, colour = "more_work", "More work", "#2a9d8f"
    is_work = is_on_cpu = is_device_busy = True
    op_parts = place_parts = ("on_cpu",)
    columns = {name: name for name in ("instructions", "ops", "input_elements", "work_is_inferred")}

    def measure(self, steps: Steps, inputs: Inputs) -> None:
        steps.estimate("instructions", inputs.ranges.column("instructions"))

    def claim_steps(self, steps: Steps, inputs: Inputs) -> Hits | None:
        if inputs.ops and not inputs.device:
            return self._on_cpu(steps, inputs.usual, inputs.ops)
        if inputs.ops:
            self._on_device(steps, inputs.usual, inputs.ops)
        return None

    def _on_cpu(self, steps: Steps, usual: Mask, ops: OpTimes) -> Hits:
        running = steps.part("on_cpu") + steps.part("unmeasured")
        typical, usual_running = np.median(ops.running[usual], axis=0), level(running, usual)
        more_faults = (ops.faults - np.median(ops.faults[usual], axis=0)).clip(0)
        # A larger batch faults more in all of its ops. Blame the faults when one op has over 40% of the extra ones.
        is_faulting = more_faults > 0.4 * np.maximum(excess(steps.measure("faults"), usual), 1)[:, None]
        fault_us = np.where((typical < 0.05 * ops.running) & (more_faults > 4000), _HOST_FAULT_US, MAX_FAULT_US)
        is_faulting &= more_faults * fault_us > ops.running - typical
        is_faulting &= ops.running > _STANDS_OUT * typical * _broad_growth(ops, typical)[:, None]
        in_faulting_ops = steps.measures["faulting_ops_us"] = ((ops.running - typical) * is_faulting).sum(axis=1)
        growth = ops.growth(usual)
        grown = (ops.running - typical) * ((growth >= GROWN) & ~is_faulting)

        # An op's time can rise with the square of its inputs, as attention's does.
        allowed = np.where(np.isinf(growth), np.inf, typical * (np.minimum(growth, 1e3) ** 2 - 1))
        amounts = np.minimum(grown, allowed).clip(0)
        wanted = amounts.sum(axis=1)
        if ops.has_shapes:
            steps.measures["input_elements"] = (ops.volumes * ~is_faulting).sum(axis=1)
            is_broad = (typical * (growth >= GROWN)).sum(axis=1) > 0.5 * typical.sum()
            wanted = np.where(is_broad, excess(running, usual) - in_faulting_ops, wanted)
        else:
            inferred = _inferred_work(steps, usual, ops, typical) * ~is_faulting
            is_inferred = _is_enough(inferred.sum(axis=1), more_faults.sum(axis=1), usual_running)
            is_inferred &= inferred.sum(axis=1) > wanted
            amounts[is_inferred] = inferred[is_inferred]
            wanted = np.where(is_inferred, inferred.sum(axis=1), wanted)
            steps.measures["work_is_inferred"] = is_inferred.astype(float)
        steps.measures["ops"] = ops.calls.sum(axis=1)
        steps.explain_faults((more_faults * (amounts > 0)).sum(axis=1))
        steps.move(self.name, np.minimum(wanted, excess(running, usual)), "on_cpu", "unmeasured")
        return ops.matrix_hits(amounts)

    def _on_device(self, steps: Steps, usual: Mask, ops: OpTimes) -> None:
        if ops.has_shapes:
            steps.measures["input_elements"] = ops.volumes.sum(axis=1)
        sizes = [np.nan_to_num(steps.measure(name)) for name in ("input_elements", "kernels", "kernel_blocks")]
        growth, device = np.max([each / max(level(each, usual), 1) for each in sizes], axis=0), steps.part("device")
        most = level(device, usual) * (growth**2 - 1) * (growth >= GROWN)
        steps.move(self.name, np.minimum(excess(device, usual), most), "device")

    def caveats(self, run: Run, coverage: Coverage, inputs: Inputs) -> Iterator[str]:
        if inputs.ops and not inputs.ops.has_shapes and varies(run.steps, "device"):
            yield "Without shapes, a larger batch cannot be told from a slower device. Record them."

    def describe(self, facts: Facts) -> Words:
        advice = "Unless that is meant, as an evaluation is, group inputs by length or cap a batch's size."
        if facts.of("work_is_inferred") > 0.5:
            basis = sentence("Instructions a step: {}.", facts.compared("instructions", count))
            basis = basis or "Large ops took longer while small ones kept their pace. Record shapes to confirm it."
            return Words("More work", [basis, facts.mostly_in()], advice, is_estimate=True)
        evidence = [
            sentence(f"{title} a step: {{}}.", facts.compared(name, count))
            for name, title in (("input_elements", "Elements in ops' inputs"), ("ops", "Ops"), *_OF_DEVICE)
            if facts.of(name) > 1.02 * facts.usual(facts.run.steps.measure(name))
        ]
        return Words("More work", [*evidence, facts.mostly_in()], advice)


def _is_enough(inferred: Floats, more_faults: Floats, usual_us: float) -> Mask:
    """Faults slow all large ops too, so half of the least work must remain without them."""
    least = _LEAST_INFERRED_WORK * usual_us
    is_clear = (inferred > least) & (inferred - more_faults * MAX_FAULT_US / 2 > least / 2)
    return inferred > least / 2 if is_clear.sum() >= _ENOUGH_INFERRED_STEPS else is_clear


def _broad_growth(ops: OpTimes, typical: Floats) -> Floats:
    """How many times their usual time most of each step's large ops took."""
    if not (is_large := typical > 0.01 * typical.sum()).any():
        return np.ones(len(ops.running))
    found: Floats = np.quantile(ops.running[:, is_large] / typical[is_large], 0.5, axis=1, method="lower")
    return found


def _inferred_work(steps: Steps, usual: Mask, ops: OpTimes, typical: Floats) -> Floats:
    """Without shapes: the time by which ops outlast what the machine's pace in that step accounts for."""
    per_instruction = steps.part("on_cpu") / np.maximum(steps.measure("instructions"), 1)
    pace = per_instruction / level(per_instruction, usual)
    pace = np.where(np.isnan(pace), _pace(ops, usual), pace)
    pace = np.maximum(pace, 1)
    is_broad = _broad_growth(ops, typical) >= _LEAST_INFERRED_GROWTH * pace
    # A wait that was not measured, or that the thread spent spinning, would pass for work.
    is_clear = np.fmax(steps.part("unmeasured"), excess(steps.measure("pool_waits_us"), usual)) < 0.2 * steps.durs
    beyond: Floats = np.nan_to_num(ops.running - typical * np.maximum(pace / _COLD_CACHES, 1)[:, None])
    return beyond * (is_broad & is_clear)[:, None]


def _pace(ops: OpTimes, usual: Mask) -> Floats:
    """How much longer than usual each step's fixed work took, which tells a slow machine from a large batch.

    Small ops and the optimizer's update do not depend on the batch. NaN where a step has too few of either.
    """
    with np.errstate(invalid="ignore", divide="ignore"):
        each = ops.running / ops.calls
        typical = ops.running[usual].sum(axis=0) / ops.calls[usual].sum(axis=0)
        ratios = np.where((typical < _SMALL_OP) & (typical > 0), each / typical, np.nan)
        enough = (~np.isnan(ratios)).sum(axis=1) >= 3
        small = np.full(len(usual), np.nan)
        small[enough] = np.nanmedian(ratios[enough], axis=1)
        updates = ops.by_step(ops.time("on_cpu"), ops.starting_with("Optimizer.step#"))
        pace: Floats = np.fmax(small, updates / np.median(updates[usual]))
        return np.where(np.isfinite(pace), pace, np.nan)


CAUSE = MoreWork()
