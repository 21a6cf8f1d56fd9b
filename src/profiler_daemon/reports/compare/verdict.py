"""From two sides' runs to the outcome of comparing them."""

import math
from collections.abc import Iterator

import numpy as np

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.step_marks import WHOLE_TRACE
from profiler_daemon.reports.compare.differences import Differences
from profiler_daemon.reports.compare.drift import Drift, bursts, find_drift
from profiler_daemon.reports.compare.means import Mean, margin
from profiler_daemon.reports.compare.model import Outcome, Verdict
from profiler_daemon.reports.compare.setup import HOSTS, find_settings, find_shapes
from profiler_daemon.reports.compare.side import FEWEST_STEPS, Side

_LEAST_CHANGE = 0.02
_ASSUMED_SPREAD, _ON_DEVICE = 0.1, 0.03  # Of a step, where too few show it; and of the time that a device is busy.
_SURE = 1000  # Degrees of freedom, for a variance that is assumed.
_WIDEST = 0.1  # An interval that reaches further both ways tells too little.
_ODD_RUN = 0.2
_LACKING = {
    "part": "has no kernel counters",
    "op": "has no ops",
    "kernel": "has no kernels",
    "function": "has no stacks",
}


def compare_sides(before: Side, after: Side, unread: list[str]) -> Outcome:
    sides, setup = (before, after), find_settings(before, after)
    drift = find_drift(before, after, is_same_setup=all(each.name == HOSTS for each in setup))
    setup += find_shapes(before, after)
    old, new = (side.mean(run.steps.durs for run in side.runs).value for side in sides)
    means = [_step_time(side, drift) for side in sides]
    ratio = means[1].value / means[0].value
    noise = margin([Mean(1, each.variance / each.value**2, each.freedom) for each in means])
    waits = [side.mean(map(bursts, side.runs)).value for side in sides]
    ends = [ratio + each / old for each in (0, drift.level_us, -drift.possible_us)]
    ends.append((means[1].value + waits[1]) / (means[0].value + waits[0]))  # The job could cause its own bursts.
    low = max(min(ends) * math.exp(-noise) - drift.error_us / old, 0) - 1
    high = max(ends) * math.exp(min(noise, 10)) + drift.error_us / old - 1
    verdict: Verdict = (
        "same" if low <= 0 <= high or abs(ratio - 1) < _LEAST_CHANGE else "slower" if low > 0 else "faster"
    )

    differences = Differences(before, after, drift, min(old, new))
    too_few = min(side.step_count for side in sides) < FEWEST_STEPS or (
        verdict == "same" and max(noise, *map(_left_out, sides)) > _WIDEST
    )
    interval = round(low, 4), round(high, 4)
    outcome = Outcome(
        sides,
        (old, new),
        (means[0].value, means[1].value),
        verdict,
        round(ratio - 1, 4),
        interval,
        too_few,
        differences.find(),
        setup,
        [],
        unread,
    )
    outcome.notes = [*(f"Left out: {why}" for why in unread), *_of_verdict(outcome), *_of_sides(sides, differences)]
    return outcome


def _left_out(side: Side) -> float:
    """The share of its time by which the slow steps that do not count exceeded the median."""
    return float(
        sum((run.steps.durs - np.median(run.steps.durs))[side.one_offs[run]].sum() for run in side.runs)
        / sum(run.steps.durs @ run.steps.weights for run in side.runs)
    )


def _step_time(side: Side, drift: Drift) -> Mean:
    mean = side.step_time([run.steps.durs - drift.of_steps(run) - bursts(run) for run in side.runs])
    if side.step_count >= FEWEST_STEPS:
        return mean
    busy = side.mean(run.steps.measure("device_busy_us") for run in side.runs).value
    spread = _ASSUMED_SPREAD * (mean.value - busy) + _ON_DEVICE * busy
    return Mean(mean.value, max(mean.variance, spread**2 / max(side.step_count, 1)), _SURE)


def _of_verdict(outcome: Outcome) -> Iterator[str]:
    few = [label for label, side in zip("AB", outcome.sides, strict=True) if side.step_count < FEWEST_STEPS]
    if few:
        yield (
            f"{' and '.join(few)} {'have' if len(few) > 1 else 'has'} too few steps to tell how much they vary, so the "
            f"interval assumes {_ASSUMED_SPREAD:.0%}, or {_ON_DEVICE:.0%} on a GPU. "
            "Capture 20 steps or more, as with `run --steps 20`."
        )
    elif outcome.too_few_steps:
        yield "The steps vary so much that there are too few to tell. Capture more, on a quiet machine."
    if outcome.is_corrected:
        old, new = map(wording.precise, outcome.step_us)
        has_shapes = all(any(run.shapes.values()) for side in outcome.sides for run in side.runs)
        yield (
            f"As measured, a step took {old}, and now {new} ({outcome.measured_change:+.1%}). Ops that do the same "
            "work ran at different speeds, or some steps waited for a CPU. The times here leave that out."
            + " If their inputs changed, capture with shapes, so that this is known."
            * (not has_shapes)
        )


def _of_sides(sides: tuple[Side, Side], differences: Differences) -> Iterator[str]:
    for label, side, other in zip("AB", sides, reversed(sides), strict=True):
        slow = [each for run in side.runs for each in run.steps.durs[side.one_offs[run]].tolist()]
        if slow:
            count = sum(max(int(side.one_offs[run].sum()) for run in capture) for capture in side.captures)
            yield (
                f"{label} has {wording.counted_noun(count, 'slow step')} of up to "
                f"{wording.duration(max(slow))}, too rare to average. "
                f"{'They are' if count > 1 else 'It is'} left out."
            )
        medians = {capture[0]: float(np.median(capture[0].steps.durs)) for capture in side.captures}
        usual = float(np.median(list(medians.values())))
        odd = max(medians, key=lambda run: abs(medians[run] - usual))
        if len(medians) > 2 and abs(medians[odd] - usual) > _ODD_RUN * usual:
            times = f"{wording.duration(medians[odd])}, against {wording.duration(usual)}"
            yield f"In {label}, {odd.file} stands out. Its median step took {times} in the other runs."
        for kind in differences.kinds:
            if kind in _LACKING and differences.has(kind, other) and not differences.has(kind, side):
                yield f"{label} {_LACKING[kind]}, so {kind}s are not compared."
        if any(run.step_source == WHOLE_TRACE for run in side.runs):
            yield f"{label} shows no step, so all of it counts as one. Name a range with --step."
        if any(run.is_cut_short for run in side.runs):
            yield f"{label} is cut short. What is whole in it was used."
        if lost := sum(run.lost_steps or 0 for run in side.runs):
            yield f"{label} lacks {wording.counted_noun(lost, 'step')}, which the recording lost."
        if len(jobs := {run.identity.job for run in side.runs} - {None}) > 1:
            yield f"{label} holds {len(jobs):,} jobs, which count as repeats of one."
        if any(run.ops.names for run in side.runs) and all(
            run.lost_steps is not None or run.life for run in other.runs
        ):
            yield f"Only {label} ran under torch's profiler, which slows steps."
