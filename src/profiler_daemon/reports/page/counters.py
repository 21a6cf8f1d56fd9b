"""The timeline's counters, and which of them it opens with."""

from collections import Counter

import numpy as np

from profiler_daemon.analysis.display_units import display_unit
from profiler_daemon.analysis.profile import ON_CPU_SERIES, RUNNABLE_SERIES, Owner, Role, Series
from profiler_daemon.analysis.run import Run
from profiler_daemon.causes import CAUSES
from profiler_daemon.causes.cause import Shown
from profiler_daemon.reports.page.series_ends import CHILD_ROLES, series_ends
from profiler_daemon.reports.page.shrink import Json, numbers, text, thinned

_OPENS_WITH = 6
_MOST_COUNTERS = 600
_POINTS_IN_ALL = 120_000
_POINTS_IN_ONE = 2400

_USUAL = (
    Shown(ON_CPU_SERIES),
    Shown("process_cpu_seconds"),
    Shown("gpu_utilization_ratio"),
    Shown(RUNNABLE_SERIES),
    Shown("page-faults"),
    Shown("instructions"),
    Shown("process_resident_bytes"),
    Shown("host_cpu_seconds", "user"),
)


def counters(run: Run, causes: list[str], start: float, end: float, share: float) -> Json:
    drawn = [counter for counter in run.series if np.isfinite(counter.values).any()]
    order = _by_interest(drawn, causes)[: max(_OPENS_WITH, int(_MOST_COUNTERS * share))]
    first = order[:_OPENS_WITH]
    each = int(np.clip(_POINTS_IN_ALL * share // max(1, len(order)), 40, _POINTS_IN_ONE))
    ends, keys = series_ends(drawn, end), _keys(drawn)
    tracks = []
    for place in sorted(order):
        counter = drawn[place]
        unit, scale = display_unit(counter)
        most = max(each, int(_POINTS_IN_ONE * share)) if place in first else each
        kept = thinned(counter.times, counter.values, most)
        tracks.append(
            {
                "key": text(keys[place]),
                "group": text(_owner_title(counter.owner, run), 120),
                "title": text(f"{counter.title} ({unit})", 120),
                "isShown": place in first,
                "isThinned": len(kept) < len(counter.values),
                "times": numbers(counter.times[kept] - start, 1),
                "end": round(ends[place] - start),
                "values": numbers(counter.values[kept] * scale, 4),
            }
        )
    return {"count": len(drawn), "tracks": tracks}


def _owner_title(owner: Owner, run: Run) -> str:
    """Workers have one name, so only the pid tells them apart."""
    is_other_process = owner.role in CHILD_ROLES or (owner.role is Role.JOB and owner.pid != run.identity.pid)
    if not is_other_process or owner.pid is None or owner.name == f"pid {owner.pid}":
        return owner.title
    return f"{owner.title}, pid {owner.pid}"


def _keys(drawn: list[Series]) -> list[str]:
    """Names by which another rank's counters are known as the same, though its host, pids and GPU differ."""
    seen, keys = Counter[str](), []
    for series in drawn:
        kind = f"{series.owner.role.value} {series.owner.is_own} {series.title} {series.unit}"
        seen[kind] += 1
        keys.append(f"{kind} {seen[kind]}")
    return keys


def _by_interest(drawn: list[Series], causes: list[str]) -> list[int]:
    """One for each thing that the findings point to, then the usual ones, then the job's own and those that move."""
    moves = [np.nanmax(series.values) > np.nanmin(series.values) for series in drawn]
    rest = sorted(range(len(drawn)), key=lambda place: (not drawn[place].owner.is_own, not moves[place]))
    chosen: list[int] = []
    for wanted in (_USUAL[0], *(each for cause in causes if cause in CAUSES for each in CAUSES[cause].series), *_USUAL):
        chosen += [place for place in rest if _is(drawn[place], wanted)][:1]
    return list(dict.fromkeys(chosen + rest))


def _is(series: Series, wanted: Shown) -> bool:
    has_label = wanted.label is None or wanted.label in series.labels.values()
    return series.name == wanted.name and has_label and wanted.role in (None, series.owner.role)
