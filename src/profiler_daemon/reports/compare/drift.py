"""How much of the difference between two sides is the machine's, and how much more of it could be.

A shared machine's speed changes from step to step and from run to run. Ops show it: one that has the same calls and
inputs in every step does the same work, so its time above its quickest steps is the machine's.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.op_times import ELEMENTS, OWN_RUNNING, STEP_RANGES
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.causes import CAUSES, RUNNING_PARTS
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.reports.compare.side import FEWEST_STEPS, Side

OF_NEIGHBOURS = [name for name, cause in CAUSES.items() if cause.is_of_neighbours]
_QUICK = 0.1  # The quantile of an op's time that is its level.
_SAME_INPUTS = 0.02
# The most that a machine is taken to change: one op's level, and all ops' level.
_MOST_OF_OP, _MOST_OF_ALL = 0.4, 0.15
# malloc reuses memory in one run of a job and not in the next. The faults that this makes cost up to so much each.
_MOST_FAULT_US = 5
_LEAST_STEADY = 0.25  # Of the time on a CPU. Fewer steady ops say too little of the rest.
_MOST_CORRECTED = 0.25  # Of a step. Beyond it, the variation is taken for the job's.
# What may be left after the correction, as a share of: itself; the ops' level; other time on a CPU; all work.
_OF_CORRECTION, _OF_LEVEL, _OF_RUNNING, _OF_WORK = 0.25, 0.04, 0.12, 0.01
_LEAST = 0.02  # Even steps that do not vary at all may differ by this much in another run.


class _Steady(NamedTuple):
    """An op that does the same work in each step of a run."""

    work: tuple[float, float]  # Its calls, and the elements in its inputs.
    level: float
    above: Floats  # For each step.


@dataclass
class Drift:
    """Times are for one step, of B less A."""

    corrections: dict[Run, Tally[str]] = field(default_factory=dict)  # To take from each op of each step.
    level_us: float = 0  # The part of the correction that is in the ops' levels. It could be the job's after all.
    possible_us: float = 0  # What was not corrected, and could be the machine's.
    error_us: float = 0  # Of the correction, either way.

    def of_steps(self, run: Run) -> Floats:
        found = self.corrections.get(run)
        return (
            np.zeros(len(run.steps))
            if found is None
            else np.bincount(found.rows, found.amounts, len(run.steps)).astype(float)
        )


def running_time(run: Run) -> Floats:
    return run.steps.sum_of(RUNNING_PARTS)


def bursts(run: Run) -> Floats:
    """What other programs cost each step beyond the median one."""
    waits = run.steps.sum_of(OF_NEIGHBOURS)
    found: Floats = (waits - np.median(waits)).clip(0)
    return found


def find_drift(before: Side, after: Side, is_same_setup: bool) -> Drift:
    """Where the set-up differs, so may the ops' speed, and a change of their level is the job's."""
    sides, drift = (before, after), Drift()
    step = before.mean(run.steps.durs for run in before.runs).value
    spread = max(_spread(side) for side in sides)
    steady = {run: dict(_steady_ops(run, side)) for side in sides for run in side.runs}
    levels = [_levels(side, steady) for side in sides] if all(steady.values()) else [{}, {}]
    faults = [side.mean(run.steps.measure("faults") for run in side.runs).value for side in sides]
    more_faults = faults[1] - faults[0] if all(faults) else 0
    shifts = _level_shifts(levels[0], levels[1], min(spread, _MOST_OF_ALL), more_faults) if is_same_setup else {}
    if all(levels):
        drift = _corrected(before, after, steady, shifts)
        of_before, of_after = (side.mean(map(drift.of_steps, side.runs)).value for side in sides)
        correction = of_after - of_before
        drift.error_us = _OF_CORRECTION * abs(correction - drift.level_us)
        if abs(correction - drift.level_us) > _MOST_CORRECTED * step:
            drift, levels = Drift(), [{}, {}]

    running = [side.mean(running_time(run) - drift.of_steps(run) for run in side.runs).value for side in sides]
    in_ops = sum(level for _, level in levels[0].values())
    unshifted = sum(level for name, (_, level) in levels[0].items() if name not in shifts)
    most = min(spread, _OF_LEVEL) * unshifted + min(spread, _OF_RUNNING) * max(running[0] - in_ops, 0)
    drift.possible_us = float(np.clip(running[1] - running[0], -most, most))
    on_device = before.mean(run.steps.part("device") for run in before.runs).value
    drift.error_us += _OF_WORK * (running[0] + on_device)
    return drift


def _spread(side: Side) -> float:
    """How much the time on a CPU varies within its runs. A steady machine does not drift far."""
    if side.step_count < FEWEST_STEPS:
        return np.inf
    ends = [np.quantile(running_time(run)[side.weights[run] > 0], [_QUICK, 1 - _QUICK]) for run in side.runs]
    low, high = np.mean(ends, axis=0)
    return max(float((high - low) / max(low, 1)), _LEAST)


def _steady_ops(run: Run, side: Side) -> Iterator[tuple[str, _Steady]]:
    """With kernels there are none: an op's time on the host then depends on how far ahead the host runs."""
    ops, chosen = run.ops_by_step, side.weights[run] > 0
    if ops is None or OWN_RUNNING not in ops.columns or run.steps.has_kernels or chosen.sum() < FEWEST_STEPS:
        return
    times, calls, elements = (ops.matrix(key, len(run.steps)) for key in (OWN_RUNNING, "calls", ELEMENTS))
    calls, elements, levels = calls[chosen], elements[chosen], np.quantile(times[chosen], _QUICK, axis=0)
    is_steady = (np.ptp(calls, axis=0) == 0) & (np.ptp(elements, axis=0) <= _SAME_INPUTS * elements[0]) & (levels > 0)
    for index in np.flatnonzero(is_steady).tolist():
        if ops.names[index] != STEP_RANGES:
            above = times[:, index] - levels[index]
            yield ops.names[index], _Steady((calls[0, index], elements[0, index]), float(levels[index]), above)


_Levels = dict[str, tuple[Floats, float]]  # For each op: its work and its level.


def _levels(side: Side, steady: dict[Run, dict[str, _Steady]]) -> _Levels:
    """Of the ops that are steady in all of its runs."""
    runs = [steady[run] for run in side.runs]
    return {
        name: (np.mean([each[name].work for each in runs], axis=0), float(np.mean([each[name].level for each in runs])))
        for name in runs[0]
        if all(name in each for each in runs)
    }


def _level_shifts(before: _Levels, after: _Levels, most: float, more_faults: float) -> dict[str, float]:
    """For each op that does the same work on both sides, unless they moved further than a machine would move them."""
    shifts, room = {}, _MOST_FAULT_US * abs(more_faults)
    for name in sorted(before.keys() & after.keys()):
        (work, level), (its_work, its_level) = before[name], after[name]
        is_known = (work > 0) & (its_work > 0)  # One side may lack shapes.
        beyond = max(level, its_level) - (1 + _MOST_OF_OP) * min(level, its_level)
        by_faults = room * ((its_level - level) * more_faults > 0)
        if np.allclose(work[is_known], its_work[is_known], _SAME_INPUTS / 2) and beyond <= by_faults:
            shifts[name] = its_level - level
    shift = sum(shifts.values())
    most_us = most * sum(level for _, level in before.values()) + room * (shift * more_faults > 0)
    return shifts if abs(shift) <= most_us else {}


def _corrected(before: Side, after: Side, steady: dict[Run, dict[str, _Steady]], shifts: dict[str, float]) -> Drift:
    """Both sides are brought to the speed of A's median step."""
    above = {run: {name: each.above for name, each in ops.items()} for run, ops in steady.items()}
    shared = set.intersection(*map(set, above.values()))
    usual = {
        name: np.median(np.concatenate([above[run][name][before.weights[run] > 0] for run in before.runs]))
        for name in shared
    }
    drift = Drift(level_us=sum(shifts.values()))
    for side, shifted in ((before, {}), (after, shifts)):
        for run in side.runs:
            ops = steady[run]
            level_share = sum(shifted.values()) / max(sum(ops[name].level for name in shifted), 1)
            columns = {
                name: above[run][name] - usual[name] + shifted.get(name, level_share * ops[name].level)
                for name in sorted(shared)
            }
            drift.corrections[run] = Tally.of_columns(columns | _of_other_work(run, columns))
    return drift


def _of_other_work(run: Run, corrections: dict[str, Floats]) -> dict[str, Floats]:
    """The rest of a step's time on a CPU is taken to have drifted as its steady ops did."""
    assert run.ops_by_step is not None
    times = dict(zip(run.ops_by_step.names, run.ops_by_step.matrix(OWN_RUNNING, len(run.steps)).T, strict=True))
    in_steady = sum((times[name] for name in corrections), np.zeros(len(run.steps)))
    share = sum(corrections.values()) / np.maximum(in_steady, 1) * (in_steady > _LEAST_STEADY * running_time(run))
    others = {name: each for name, each in times.items() if name not in corrections and name != STEP_RANGES}
    others[STEP_RANGES] = (running_time(run) - in_steady - sum(others.values())).clip(0)
    return {name: each * share for name, each in others.items()}
