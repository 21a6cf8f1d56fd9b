"""Which stretches of a trace are its steps."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis import repeats
from profiler_daemon.analysis.profile import IS_RANGE, Profile, Trace
from profiler_daemon.analysis.slices import Slices
from profiler_daemon.errors import ProfilerError, closest
from profiler_daemon.formats.arrays import Floats, Ints
from profiler_daemon.formats.chrome.events import STEP_PREFIX
from profiler_daemon.formats.chrome.run_labels import BY_DURATION, BY_NAME
from profiler_daemon.jobs import STEP

WHOLE_TRACE = "the whole trace"
_OPTIMIZER = "Optimizer.step#"
_CLEARING = "Optimizer.zero_grad#"
BACKWARD = "autograd::engine::evaluate_function"
LOADER = re.compile(r"enumerate\(DataLoader\)#")
_NUMBER = re.compile(r"#([0-9]{1,15})$")


class Marked(NamedTuple):
    steps: Slices  # Those that are ranges of the trace keep their columns.
    numbers: Ints
    thread: int
    source: str


def mark_steps(profile: Profile, trace: Trace, range_name: str | None) -> Marked | None:
    """None if the trace has neither ops nor kernels."""
    ops = trace.ops
    if range_name is not None:
        ranges = ops[ops.named(trace.names, lambda name: range_name in (name, name.partition("#")[0]))]
        if not len(ranges) and BY_NAME + range_name in trace.names:  # `run` was given a function's name.
            return mark_steps(profile, trace, None)
        if not len(ranges):
            raise _no_such_range(profile.file, trace, range_name)
        return _of_ranges(trace, ranges, f'the ranges named "{range_name}"')
    if not len(ops):
        return _whole(trace, trace.calls or trace.kernels) if len(trace.kernels) else None
    if len(ranges := ops[ops.named(trace.names, lambda name: name.startswith(STEP_PREFIX))]):
        if label := next((name for name in trace.names if name.startswith(BY_NAME)), None):
            return _of_ranges(trace, ranges, f'each "{label.removeprefix(BY_NAME)}"')
        return _whole_ones(_of_ranges(trace, ranges, "ProfilerStep ranges"), np.append(ops.starts, trace.calls.starts))
    if len(updates := ops[ops.named(trace.names, lambda name: name.startswith(_OPTIMIZER))]):
        return _of_optimizer(trace, updates)
    thread = _busiest(ops)
    reported = profile.spans_of(STEP.name)
    if len(reported) > 2 and np.isfinite(reported.column(STEP.unit)).all():
        reported = reported[np.argsort(reported.starts)][np.arange(1, len(reported) - 1)]  # The ends may be cut.
        return Marked(reported, reported.column(STEP.unit).astype(np.int64), thread, "the attached job's steps")
    if cleared := _of_clearing(trace):
        return cleared
    if BY_DURATION in trace.names and (repeated := _of_repeats(trace)):
        return repeated
    return _whole(trace, ops)


def _whole(trace: Trace, slices: Slices) -> Marked:
    """With no ops, the first thread that called the device stands for the stepping one."""
    thread = _busiest(slices) if len(trace.ops) else int(slices.threads[slices.starts.argmin()])
    start, end = slices.starts.min(), slices.ends.max()
    if len(trace.kernels):  # Not every launch is in an op, as a CUDA graph's is not.
        calls = trace.calls or trace.kernels
        start, end = min(start, calls.starts.min()), max(end, calls.ends.max())
    return Marked(_between(np.array([start, end]), thread), np.zeros(1, np.int64), thread, WHOLE_TRACE)


def _busiest(slices: Slices) -> int:
    return int(np.bincount(slices.threads, slices.durs + 1).argmax())


def _outermost(ranges: Slices) -> Slices:
    ranges = ranges[ranges.threads == _busiest(ranges)]
    return ranges[ranges.parents() < 0]


def _between(edges: Floats, thread: int) -> Slices:
    count = len(edges) - 1
    return Slices(edges[:-1], edges[1:], np.zeros(count, np.int64), np.full(count, thread))


def _of_ranges(trace: Trace, ranges: Slices, source: str) -> Marked:
    steps = _outermost(ranges)
    matches = [_NUMBER.search(trace.names[name]) for name in steps.names.tolist()]
    numbers = [int(match[1]) for match in matches if match]
    is_numbered = len(set(numbers)) == len(steps)
    return Marked(steps, np.array(numbers if is_numbered else range(len(steps))), int(steps.threads[0]), source)


def _whole_ones(marked: Marked, starts: Floats) -> Marked:
    """The last call of the profiler's `step` opens a range that holds only the end of the loop.

    `starts` are those of the ops and the calls.
    """
    durs = marked.steps.durs
    counts = np.diff(np.searchsorted(np.sort(starts), [marked.steps.starts, marked.steps.ends]), axis=0)[0]
    if len(durs) > 1 and durs[-1] < durs[:-1].min() / 2 and counts[-1] <= counts[:-1].min() / 2:
        return marked._replace(steps=marked.steps[np.arange(len(durs) - 1)], numbers=marked.numbers[:-1])
    return marked


def _of_optimizer(trace: Trace, updates: Slices) -> Marked:
    first = updates.starts.argmin()
    name, thread = int(updates.names[first]), int(updates.threads[first])
    ends = _outermost(updates[(updates.names == name) & (updates.threads == thread)]).ends
    steps = _between(np.append(trace.ops.starts[trace.ops.threads == thread].min(), ends), thread)
    return Marked(steps, np.arange(len(steps)), thread, f"the ends of {trace.names[name]}")


def _of_clearing(trace: Trace) -> Marked | None:
    """A compiled optimizer leaves no range of its step. `zero_grad` is never compiled, and may come first or last."""
    ops = trace.ops
    clearings = ops[ops.named(trace.names, lambda name: name.startswith(_CLEARING))]
    passes = np.sort(ops.starts[ops.named(trace.names, lambda name: name.startswith(BACKWARD))])
    if len(clearings) < 2 or not len(passes):
        return None
    marked = _of_optimizer(trace, clearings)
    edges = np.append(marked.steps.starts[:1], marked.steps.ends)
    if passes[-1] > edges[-1]:
        edges = np.append(edges, ops.ends[ops.threads == marked.thread].max())
    steps = _between(edges, marked.thread)[np.diff(np.searchsorted(passes, edges)) > 0]
    return marked._replace(steps=steps, numbers=np.arange(len(steps))) if len(steps) else None


def _of_repeats(trace: Trace) -> Marked | None:
    """For a job that marks no steps: its batches, else its outermost ranges, else the turns of its loop."""
    ops = trace.ops[~trace.ops.named(trace.names, lambda name: name == BY_DURATION)]
    is_range, is_load = ops.column(IS_RANGE) > 0, ops.named(trace.names, LOADER.match)
    if is_range.all():
        return None
    thread = _busiest(ops[~is_range].outermost())
    is_own = ops.threads == thread
    work, loads = ops[is_own & ~is_range].outermost(), ops[is_own & is_load].outermost()
    found = [
        (repeats.of_batches(loads, work), "the DataLoader's batches"),
        *(
            (ranges, f'the ranges named "{name}"')
            for name, ranges in repeats.by_name(ops[is_own & is_range & ~is_load], trace.names)
        ),
    ]
    steps, source = next((each for each in found if repeats.holds_most(each[0], work)), (None, ""))
    if steps is None:
        steps, source = repeats.of_loop(work), "the ops that repeat"
    if steps is None:
        return None
    steps = replace(steps, threads=np.full(len(steps), thread))
    return Marked(steps, np.arange(len(steps)), thread, source)


def _no_such_range(file: str, trace: Trace, name: str) -> ProfilerError:
    ops = trace.ops
    counts = np.bincount(ops.names[ops.column(IS_RANGE) > 0], minlength=len(trace.names))
    known = [trace.names[index].partition("#")[0] for index in np.argsort(-counts, kind="stable") if counts[index]]
    by_lower = {each.lower(): each for each in known}
    if guess := closest(name, by_lower):
        hint = f'Did you mean "{by_lower[guess]}"?'
    else:
        hint = f"It has {', '.join(list(by_lower.values())[:6])}." if known else "Mark one with record_function."
    return ProfilerError(f'{file} has no range named "{name}". {hint}')
