"""A run's steps in bins, and the bins that each finding is about."""

import dataclasses

import numpy as np

from profiler_daemon.analysis.run import Finding, Run
from profiler_daemon.analysis.steps import Steps, level, usual_steps
from profiler_daemon.causes import CAUSES, PARTS
from profiler_daemon.formats.arrays import Mask
from profiler_daemon.reports.page.shrink import Json, bin_size, numbers, peaks
from profiler_daemon.reports.page.step_axis import is_numbered, segments

# The causes that claim no part, and the parts that hold their time. The bars show it in the finding's colour.
_HELD_IN = {name: cause.held_in for name, cause in CAUSES.items() if cause.held_in}
PART_TITLES = {name: part.title for name, part in PARTS.items()} | {name: CAUSES[name].title for name in _HELD_IN}


def step_bins(run: Run, findings: list[Finding], most: int) -> Json:
    """Each bin has the times of its slowest step. `marks` is keyed by a finding's place in `findings`."""
    rows = {place: found for place, each in enumerate(findings) if (found := _rows_of(each, run)).any()}
    steps = dataclasses.replace(run.steps, parts=dict(run.steps.parts))
    for place, own in rows.items():
        _give_part(steps, findings[place], own)

    placed = segments(run)
    # Bins are of equal width on the axis, and not of equally many rows: one row of a journal may be most of the run.
    size = bin_size(int(placed.lasts[-1] - placed.firsts[0]) + 1, most) if len(placed.rows) > most else 1
    firsts = np.flatnonzero(np.diff((placed.firsts - placed.firsts[0]) // size, prepend=-1))
    lasts = np.append(firsts[1:], len(placed.rows)) - 1
    kept = placed.rows[peaks(steps.durs[placed.rows], firsts)]
    marked = {place: np.logical_or.reduceat(own[placed.rows], firsts) for place, own in rows.items()}
    parts = [name for name in PART_TITLES if (steps.part(name)[kept] > 0.5).any()]
    return {
        "binSize": size,
        "isNumbered": is_numbered(steps),
        "firsts": placed.firsts[firsts].tolist(),
        "lasts": placed.lasts[lasts].tolist(),
        "starts": numbers(placed.starts[firsts] - placed.starts[0]),
        "ends": numbers(placed.ends[lasts] - placed.starts[0]),
        "meanOf": None if steps.counts is None else numbers(steps.counts[kept]),
        "numbers": steps.numbers[kept].tolist(),
        "durs": numbers(steps.durs[kept], 4),
        "parts": {name: numbers(steps.part(name)[kept], 4) for name in parts},
        "totals": {name: float(np.nansum(steps.part(name) * steps.weights)) for name in parts},
        "marks": {str(place): _ranges(each) for place, each in marked.items() if each.any()},
    }


def _rows_of(finding: Finding, run: Run) -> Mask:
    """One that is said once for several ranks is about the same steps of each."""
    if finding.run is run and len(finding.rows) == len(run.steps):
        return finding.rows
    is_shared = run.group == finding.run.group and run.identity.rank in finding.shared_by
    return np.isin(run.steps.numbers, finding.steps if finding.run is run or is_shared else [])


def _give_part(steps: Steps, finding: Finding, rows: Mask) -> None:
    sources = _HELD_IN.get(finding.cause, ())
    if sources and finding.usual_us is None:
        cost = CAUSES[finding.cause].time(steps)
        steps.move(finding.cause, np.where(rows, finding.extra_us if cost is None else cost, 0), sources[0])
        return
    for source in sources:
        part = steps.part(source)
        steps.move(finding.cause, rows * (part - level(part, usual_steps(steps))), source)


def _ranges(chosen: Mask) -> list[tuple[int, int]]:
    """The first and last index of each unbroken series of true values."""
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2)
    return [(first, after - 1) for first, after in edges.tolist()]
