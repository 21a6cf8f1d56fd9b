"""The ops of one chunk: what the recording says of each."""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from profiler_daemon.analysis.attribution.alignment import Alignment
from profiler_daemon.analysis.attribution.meters import Meter
from profiler_daemon.analysis.attribution.processes import BLOCKED_NS, RUNNABLE_NS, Attribution
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.chrome.columns import LARGEST, Columns
from profiler_daemon.formats.chrome.events import ENERGY_KEY, OP_CATEGORIES, STATE_KEYS, STEP_PREFIX, Extent, as_id
from profiler_daemon.formats.chrome.reader import Chunk


@dataclass
class Ops:
    chunk: Chunk
    places: npt.NDArray[np.intp]  # In the chunk.
    dur: Floats
    values: dict[str, Floats]  # By key in `args`, NaN where not measured.


def measure_ops(
    chunk: Chunk, columns: Columns, attribution: Attribution, alignment: Alignment, extent: Extent, energy: Meter | None
) -> Ops:
    events = chunk.events
    extent.add(columns)
    threads: dict[tuple[object, object], int] = {}
    slot_by_kind = [
        threads.setdefault((pid, tid), len(threads)) if cat in OP_CATEGORIES and ph == "X" else -1
        for ph, cat, pid, tid in columns.kinds
    ]
    slots = columns.by_event(slot_by_kind, np.intp)
    places = np.flatnonzero(slots >= 0)
    extent.op_threads.update(threads)
    ts, dur, slots = columns.ts[places], columns.dur[places], slots[places]
    if (timed := ts > 0).any():
        extent.first_op = min(extent.first_op, ts[timed].min())
        extent.last_op = max(extent.last_op, (ts + np.fmax(dur, 0))[timed].max())
    starts = alignment.to_recording(np.where(timed, ts, math.nan))
    ends = starts + dur * alignment.slope

    ids = [(as_id(pid), as_id(tid), np.flatnonzero(slots == slot)) for (pid, tid), slot in threads.items()]
    named = [(pid, tid, mine) for pid, tid, mine in ids if pid is not None and tid is not None]
    values = attribution.measure(named, starts, ends)
    waits = values.pop(RUNNABLE_NS, None), values.pop(BLOCKED_NS, None)
    values = {key: np.rint(np.clip(column, -LARGEST, LARGEST)) for key, column in values.items()}
    if waits[0] is not None and waits[1] is not None:
        # In whole nanoseconds of the trace's own time, so that the three add up to `dur`.
        total = np.rint(dur * 1000)
        runnable = np.minimum(np.rint(waits[0] * 1000 / alignment.slope), total)
        blocked = np.minimum(np.rint(waits[1] * 1000 / alignment.slope), total - runnable)
        for key, column in zip(STATE_KEYS, (total - runnable - blocked, runnable, blocked), strict=True):
            values[key] = column / 1000
    for pid, _, mine in ids:
        for key, meter in attribution.span_meters.get(pid or 0, {}).items():
            if key not in STATE_KEYS:
                covered = np.rint(meter.measure(starts[mine], ends[mine]) * 1000 / alignment.slope) / 1000
                values.setdefault(key, np.full(len(places), math.nan))[mine] = np.minimum(covered, dur[mine].clip(0))
    if energy and chunk.text.rfind(STEP_PREFIX.encode()) >= 0:
        steps = [
            index for index, place in enumerate(places.tolist()) if str(events[place].name).startswith(STEP_PREFIX)
        ]
        if steps:
            values[ENERGY_KEY] = np.full(len(places), math.nan)
            values[ENERGY_KEY][steps] = energy.measure(starts[steps], ends[steps]).round(4)
    return Ops(chunk, places, dur, values)
