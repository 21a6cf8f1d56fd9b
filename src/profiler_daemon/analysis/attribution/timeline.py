"""What one thread was doing at each moment, from its switch records."""

import functools

import numpy as np

from profiler_daemon.analysis.attribution.meters import Curve, Holes, Slopes, Spread
from profiler_daemon.analysis.attribution.wake_ups import Causes, StateKinds, Waits
from profiler_daemon.analysis.states import UNKNOWN
from profiler_daemon.formats.arrays import Floats, Mask
from profiler_daemon.formats.recording.model import Points, Thread
from profiler_daemon.records import BLOCKED, ON_CPU, RUNNABLE, THREAD_STATES, WAIT_REASONS


class Timeline:
    """`states[i]` holds from `knots[i]` to `knots[i + 1]`."""

    def __init__(self, thread: Thread, switches: Points, holes: Holes, waits: Waits | None = None) -> None:
        times, values = switches
        is_known = (values >= 0) & (values < UNKNOWN)
        times, states = times[is_known], values[is_known].astype(np.uint8)
        self.switch_outs: Floats = times[states != ON_CPU]
        start, end = thread.start, max(thread.start, thread.end)

        first, last = np.searchsorted(times, [start, end], "right")
        if first:
            initial = int(states[first - 1])
        else:
            # A record that follows a hole says nothing of the time before the hole.
            follows_hole = holes.touch(np.full(len(times[:1]), start), times[:1]).any()
            initial = _initial(thread, [] if follows_hole else states[:1].tolist())
        times, states = np.append(start, times[first:last]), np.append(np.uint8(initial), states[first:last])
        inside = (holes.ends > start) & (holes.starts < end)
        if inside.any():
            times, states = _with_holes(
                times, states, holes, *np.clip([holes.starts[inside], holes.ends[inside]], start, end)
            )
        self.knots: Floats = np.append(times, end)
        self.states = states
        self.causes: Causes | None = None
        if waits:
            self.knots, self.states, self.causes = waits.refine(thread, self.knots, states)

    def slopes(self, state: int) -> Slopes:
        return Slopes(self.knots, (self.states == state).astype(float))

    def unknown(self) -> list[tuple[float, float]]:
        places = np.flatnonzero(self.states == UNKNOWN)
        return list(zip(self.knots[places].tolist(), self.knots[places + 1].tolist(), strict=True))

    @functools.cached_property
    def waits(self) -> tuple[Curve, Curve]:
        """Time runnable, and time blocked."""
        return Curve([self.slopes(RUNNABLE)], Holes(self.unknown())), Curve([self.slopes(BLOCKED)])

    def blocked_on(self, reason: str) -> Curve:
        """Time asleep for one of WAIT_REASONS. It measures NaN wherever eBPF did not cover the interval."""
        index = WAIT_REASONS.index(reason)
        if not self.causes:
            return Curve([], Holes([(-np.inf, np.inf)]))
        return Curve([Slopes(self.knots, (self.causes.reasons == index).astype(float))], self.causes.holes)

    def spread(self, rates: Points, holes: Holes) -> Spread:
        """Each rate holds for the time on CPU since the sample before it."""
        times, values = rates
        knots = np.unique(
            np.concatenate([self.knots, times, holes.starts, holes.ends]).clip(self.knots[0], self.knots[-1])
        )
        starts, ends = knots[:-1], knots[1:]
        on_cpu = self.states[np.searchsorted(self.knots, starts, "right") - 1] == ON_CPU
        sample = np.searchsorted(times, ends)
        sampled = on_cpu & (sample < len(times)) & ~holes.touch(starts, ends)
        count = Slopes(knots, np.append(values, 0)[sample] * sampled)
        return Spread(count, _while(knots, sampled), _while(knots, on_cpu & ~sampled))


def _while(knots: Floats, is_on: Mask) -> Slopes:
    """The time for which something is on, without the knots at which nothing changes."""
    changes = np.flatnonzero(np.diff(is_on, prepend=~is_on[:1]))
    return Slopes(np.append(knots[changes], knots[-1]), is_on[changes].astype(float))


def _initial(thread: Thread, first: list[int]) -> int:
    """Before its first record: /proc's word for it, unless that record shows otherwise."""
    said = THREAD_STATES.index(thread.state) if thread.state in THREAD_STATES else UNKNOWN
    if not first:
        # A new thread that was never seen to run may have been born without the events.
        return UNKNOWN if said == RUNNABLE else said
    if first[0] != ON_CPU:
        return ON_CPU
    return RUNNABLE if said == ON_CPU else said


def _with_holes(
    times: Floats, states: StateKinds, holes: Holes, starts: Floats, ends: Floats
) -> tuple[Floats, StateKinds]:
    """Nothing is known in a hole, nor after it until the next record, unless that takes the thread off its CPU."""
    kept = ~holes.touch(times, times + 0.5)
    marks = np.full(2 * len(starts), UNKNOWN, np.uint8)
    order = np.argsort(np.concatenate([starts, ends, times[kept]]), kind="stable")
    is_after_hole = (order >= len(starts)) & (order < len(marks))
    times, states = np.concatenate([starts, ends, times[kept]])[order], np.concatenate([marks, states[kept]])[order]
    states[is_after_hole & np.isin(np.append(states[1:], UNKNOWN), (RUNNABLE, BLOCKED))] = ON_CPU
    return times, states
