"""The capture itself slowed the steps. That is no fault of the job's, so it is a note and never a finding.

torch's profiler costs each op some time. Its buffers also change how malloc reuses memory, so that a job whose steps
took no page faults can take thousands under it. The steps around the capture say what the job does alone.
"""

from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.profile import Profile
from profiler_daemon.analysis.steps import IN_PYTHON, Steps, counted, level
from profiler_daemon.analysis.wording import duration
from profiler_daemon.causes.cause import Cause, Inputs
from profiler_daemon.causes.op_faults import faults_in_usual_ops
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.jobs import STEP, STEPS_AROUND

_LEAST_STEPS = 3  # On one side.
_NEAREST = 20
_LEAST_SAID = 0.02  # Of a step.
_LEAST_FAULTS = 100
_MOST_OP_US, _MOST_FAULT_US = 20.0, 15.0  # A slowdown beyond what these add up to is not the profiler's.


class _Alone(NamedTuple):
    """What a step takes with no capture."""

    dur: float
    on_cpu: float
    faults: float
    most_faults: float


class CaptureCost(Cause):
    name, title, colour = "capture_cost", "The capture's own cost", "#b8b0d8"
    is_on_cpu = is_of_profiler = True

    def claim_steps(self, steps: Steps, inputs: Inputs) -> None:
        if (ops := inputs.ops) is None or (alone := _alone(inputs.profile, steps)) is None:
            return
        included, on_cpu, faults = counted(steps), steps.part("on_cpu"), steps.measure("faults")
        # Faults are the capture's if the job takes no such number alone, and they fall in the ops of every step.
        is_new = faults > 2 * alone.most_faults + _LEAST_FAULTS
        in_usual_ops = faults_in_usual_ops(ops, inputs.usual)
        possible = np.minimum(faults - alone.faults, in_usual_ops + _outside(faults, ops.faults, inputs))
        ours = np.where(is_new, possible, 0)
        if np.mean(ours[included] > 0) < 0.25:  # A few such steps are more likely the job's own.
            ours = np.zeros(len(steps))
        steady = min(  # What even the quickest captured steps pay.
            level(on_cpu, inputs.usual) - alone.on_cpu,
            level(steps.durs, inputs.usual) - alone.dur,
            level(ops.by_step(np.ones(len(ops.slices))) * _MOST_OP_US + ours * _MOST_FAULT_US, inputs.usual),
        )
        more = np.nan_to_num(faults - level(faults, inputs.usual))
        more_ours = np.where(ours > 0, possible - level(possible, inputs.usual), 0).clip(0, more.clip(0))
        slower = (on_cpu - level(on_cpu, inputs.usual)).clip(0)
        surge = np.minimum(slower * more_ours / np.maximum(more, 1), more_ours * _MOST_FAULT_US)
        most = on_cpu - np.nan_to_num(steps.measure(IN_PYTHON))
        steps.move(self.name, np.minimum(np.minimum(steady, on_cpu - alone.on_cpu).clip(0) + surge, most), "on_cpu")
        steps.explain_faults(ours)

        cost = float(steps.part(self.name)[included].mean())
        if cost >= _LEAST_SAID * alone.dur:
            more_faults = float(ours[included].mean())
            how = f", and {more_faults:,.0f} page faults" * (more_faults >= _LEAST_FAULTS)
            inputs.notes.append(
                f"The capture slowed each step by about {duration(cost)} ({cost / alone.dur:.0%}){how}. "
                f"The steps around it took {duration(alone.dur)}. The slowdown is the profiler's, not the job's."
            )


def _outside(faults: Floats, in_ops: Floats, inputs: Inputs) -> float:
    """How many faults outside any op can be the profiler's own buffers: as many as the usual captured step has."""
    return float(np.nan_to_num(level((faults - in_ops.sum(axis=1)).clip(0), inputs.usual)))


def _alone(profile: Profile, steps: Steps) -> _Alone | None:
    around = profile.spans_of(STEPS_AROUND.name)
    around = around[(around.column(STEP.unit) > 0) & ~(around.column("profiled") > 0)]
    around = around[np.argsort(around.starts)]
    middles = (around.starts + around.ends) / 2
    before, after = (
        np.flatnonzero(middles < steps.starts[0])[-_NEAREST:],
        np.flatnonzero(middles > steps.ends[-1])[:_NEAREST],
    )
    sides = [around[each] for each in (before, after) if len(each) >= _LEAST_STEPS]
    found = []
    for side in sides:
        every, faults = np.ones(len(side), bool), side.column("page_faults")
        most = float(np.nanquantile(faults, 0.75)) if np.isfinite(faults).any() else np.nan
        found.append(
            _Alone(level(side.durs, every), level(side.column("on_cpu_us"), every), level(faults, every), most)
        )
    found = [each for each in found if each.dur > 0 and each.on_cpu >= 0]
    return max(found, key=lambda each: each.on_cpu, default=None)


CAUSE = CaptureCost()
