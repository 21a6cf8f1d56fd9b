"""A process's private memory rises step after step, and is still rising at the end.

Shared memory and files' pages are left out, and a page that a worker inherited counts the same once it is copied.
"""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.run import Finding, Run
from profiler_daemon.causes.cause import Cause, Inputs, Shown
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.jobs import STEPS_AROUND
from profiler_daemon.journal.stretch import PRIVATE_BYTES
from profiler_daemon.units import MIB, MICROSECOND, rough_duration

_PARTS = 4
_FEWEST_STEPS, _FEWEST_READINGS = 16, 6
# The last part of the run that is looked at, and by what share of itself the memory must rise in that. What comes
# before is warm-up. A later start must show more, since a healthy job's memory wanders.
_WINDOWS = ((0.75, 0.03), (0.25, 0.08), (0.06, 0.15))
_FEWEST_AROUND = 3  # Steps.
_LEAST_BYTES = 24 * MIB
_PROFILER_BYTES = 2500  # At most, for each event that torch's profiler holds.
_MOST_PROCESSES = 3


class _Growth(NamedTuple):
    pid: int
    start: float
    first: float  # Bytes.
    last: float
    rate: float  # Bytes for each microsecond.
    per_step: float


class MemoryGrowth(Cause):
    name, title, colour = "memory_growth", "Memory grows", "#a61e4d"
    is_part = False
    series = (Shown(PRIVATE_BYTES), Shown("process_resident_bytes"), Shown("cgroup_memory_bytes"))

    def of_whole_run(self, run: Run, inputs: Inputs) -> Iterator[Finding]:
        stacks, steps, life = inputs.profile.stacks, run.steps, inputs.profile.life
        if stacks is None or steps.weights.sum() < _FEWEST_STEPS:
            return
        ends = life.ends if life else steps.ends
        order = np.argsort(ends)
        clock = (
            np.append(steps.starts[0], ends[order]),
            np.maximum.accumulate(np.append(steps.numbers[0] - 1, steps.last_numbers[order])),
        )
        trace, (pids, times, sizes) = inputs.profile.trace, stacks.memory.T
        events = sum(map(len, (trace.ops, trace.calls, trace.kernels, trace.frames))) / len(steps) if trace else 0
        found = []
        for pid in np.unique(pids).astype(int).tolist():
            own = np.flatnonzero((pids == pid) & (times >= ends.min()) & (times <= ends.max()))
            own = own[np.argsort(times[own])]
            growth = _growth(pid, times[own], sizes[own], clock) if len(own) else None
            is_profiled = trace and pid == stacks.pid
            if growth and (
                not is_profiled or (growth.per_step > _PROFILER_BYTES * events and _grows_alone(growth, inputs))
            ):
                found.append(growth)
        if found := sorted(found, key=lambda each: -each.rate):
            yield self._finding(run, inputs, found, float(ends.max()))

    def _finding(self, run: Run, inputs: Inputs, found: list[_Growth], end: float) -> Finding:
        worst, steps, rank = found[0], run.steps, run.identity.rank
        is_own = worst.pid == run.identity.pid
        whose = f"pid {worst.pid}" + (f" (rank {rank})" * (rank is not None) if is_own else ", a child of the job")
        evidence = [
            f"It went from {wording.size_of(worst.first)} to {wording.size_of(worst.last)} in "
            f"{_roughly(end - worst.start)}, and was still rising.",
            *(f"So does pid {each.pid}, by {wording.size_of(each.per_step)}." for each in found[1:_MOST_PROCESSES]),
        ]
        details: dict[str, object] = {
            "pid": worst.pid,
            "bytes_per_step": round(worst.per_step),
            "bytes_per_second": round(worst.rate * 1e6),
        }
        life = inputs.profile.life
        if (room := _room(inputs, found)) and not (life and life.rank.ended and life.rank.ended.how == "out_of_memory"):
            left = room[0] / sum(each.rate for each in found)
            count = left * worst.rate / worst.per_step
            evidence.append(f"At that rate {room[1]} in about {_roughly(left)}, or {count:,.0f} steps.")
            details["seconds_to_limit"] = round(left / 1e6, 1)
        advice = (
            "Look for a list or a cache that grows, or for tensors kept with their graphs: use .item() or .detach()."
        )
        rows = steps.starts + steps.durs >= worst.start
        title = f"Memory grew {wording.size_of(worst.per_step)} a step in {whose}"
        finding = Finding(
            run, self.name, [], 0, float(np.median(steps.durs[rows])), None, title, evidence, advice, rows=rows
        )
        finding.name_steps()
        finding.headline, finding.details = wording.steps_of(finding), details
        return finding


def _grows_alone(growth: _Growth, inputs: Inputs) -> bool:
    """torch's profiler fragments the heap, by megabytes a step. A leak takes as many fresh pages outside a capture."""
    faults = inputs.profile.spans_of(STEPS_AROUND.name).column("page_faults")
    if len(faults := faults[np.isfinite(faults)]) >= _FEWEST_AROUND:
        low, middle = np.quantile(faults, [0.25, 0.5]) * mmap.PAGESIZE / growth.per_step
        return bool(low >= 0.5 and middle <= 1.5)
    inputs.notes.append(
        f"Memory grew {wording.size_of(growth.per_step)} a step, as torch's profiler alone can make it. "
        "To tell that from a leak, use `profiler-daemon run` or `report --job`."
    )
    return False


def _roughly(microseconds: float) -> str:
    return wording.duration(microseconds) if microseconds < 10e6 else rough_duration(round(microseconds * MICROSECOND))


def _growth(pid: int, times: Floats, sizes: Floats, clock: tuple[Floats, Floats]) -> _Growth | None:
    """`clock` leads from a time to a step's number."""
    end, span = clock[0][-1], clock[0][-1] - clock[0][1]
    for share, least in _WINDOWS:
        edges = np.linspace(end - share * span, end, _PARTS + 1)
        parts = np.split(np.arange(len(times)), np.searchsorted(times, edges[:-1]))[1:]
        if sum(map(len, parts)) < _FEWEST_READINGS or not all(map(len, parts)):
            continue
        at, levels = (np.array([np.median(each[part]) for part in parts]) for each in (times, sizes))
        rates, rate = np.diff(levels) / np.diff(at), (levels[-1] - levels[0]) / (at[-1] - at[0])
        # A cache that is filling slows down, and one that is full has stopped within the last part.
        tail = np.concatenate(parts[-1:]) if len(parts[-1]) >= _FEWEST_READINGS else np.concatenate(parts[-2:])
        early, late = np.array_split(tail, 2)
        recent = (np.median(sizes[late]) - np.median(sizes[early])) / (np.median(times[late]) - np.median(times[early]))
        is_steady = rates.min() >= 0.4 * rate and rates[-1] >= 0.6 * rates[0] and recent >= 0.4 * rate
        beside = (sizes - rate * times)[np.concatenate(parts)]  # Memory that comes and goes can seem to rise.
        is_steady &= np.ptp(np.quantile(beside, [0.1, 0.9])) <= 0.6 * rate * share * span
        made = float(np.diff(np.interp(edges[[0, -1]], *clock))[0])
        if is_steady and made >= _FEWEST_STEPS / 2 and rate * share * span >= max(_LEAST_BYTES, least * levels[0]):
            return _Growth(pid, edges[0], sizes[parts[0][0]], sizes[-1], rate, rate * share * span / made)
    return None


def _room(inputs: Inputs, found: list[_Growth]) -> tuple[float, str] | None:
    """The bytes that are left, and what happens then."""
    limit, used, available = (
        next((each.values[each.times >= min(found[0].start, each.times[-1])] for each in inputs.series(name)), None)
        for name in ("cgroup_memory_limit_bytes", "cgroup_memory_bytes", "host_memory_available_bytes")
    )
    rooms = [] if available is None else [(float(available[-1]), "the host runs out of memory")]
    if limit is not None and used is not None:
        # Files' pages keep a cgroup near its limit, and give way. Its use counts only while that rises too.
        is_rising = used[-1] - used[0] >= (found[0].last - found[0].first) / 2
        taken = used[-1] if is_rising else sum(each.last for each in found)
        reaches = f"its cgroup reaches its limit of {wording.size_of(limit[-1])}" + ", at the latest," * (not is_rising)
        rooms.append((max(float(limit[-1] - taken), 0), reaches))
    return min(rooms, default=None)


CAUSE = MemoryGrowth()
