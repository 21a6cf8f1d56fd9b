"""What the page's script is given. `scale`, from 1 down, shrinks every allowance."""

from collections.abc import Sequence

import numpy as np

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.run import Finding, Run
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.causes import CAUSES, PARTS
from profiler_daemon.formats.arrays import Ints
from profiler_daemon.reports.job_text import whole_job
from profiler_daemon.reports.lines import other_lines
from profiler_daemon.reports.model import Report
from profiler_daemon.reports.page.counters import counters
from profiler_daemon.reports.page.device import device_summary
from profiler_daemon.reports.page.flame import flame_graph
from profiler_daemon.reports.page.ops import op_table
from profiler_daemon.reports.page.ranks import heat_map
from profiler_daemon.reports.page.shrink import Json, bin_size, numbers, peaks, text
from profiler_daemon.reports.step_text import usual_step

_FIRST_RUNS = 8
_MOST_RUNS = 24
_MOST_FINDINGS = 100
_MOST_STEPS = 6000
_MOST_SPANS = 100
_MOST_LINES = 30
_SENTENCE = 1500


def content(report: Report, scale: float) -> Json:
    runs = report.runs
    findings = report.findings[: max(3, int(_MOST_FINDINGS * scale))]
    places = {run: place for place, run in enumerate(runs)}
    owners = [places.get(finding.run) for finding in findings]
    wanted = [*(owner for owner in owners if owner is not None), *range(min(len(runs), _FIRST_RUNS))]
    detailed = list(dict.fromkeys(wanted))[: max(1, int(_MOST_RUNS * scale))]
    share = scale / max(1, len(detailed) / 2)

    details = []
    for place in sorted(detailed):
        causes = [finding.cause for finding, owner in zip(findings, owners, strict=True) if owner == place]
        details.append({"id": place, **_run(runs[place], causes, share)})
    return {
        "parts": [(name, part.title) for name, part in PARTS.items()],
        "colours": {name: each.colour for parts in (PARTS, CAUSES) for name, each in parts.items()},
        "files": _lines(list(dict.fromkeys(run.file for run in runs)), 3),
        "runCount": len(runs),
        "stepCount": int(sum(run.steps.weights.sum() for run in runs)),
        "job": [(text(title), text(line, _SENTENCE)) for title, line in whole_job(runs)],
        "findingCount": len(report.findings),
        "findings": [
            _finding(finding, runs, owner, owner in detailed) for finding, owner in zip(findings, owners, strict=True)
        ],
        "notes": _lines(report.all_notes()),
        "ranks": heat_map(runs, scale) if len(runs) > 1 and not any(run.is_dump for run in runs) else None,
        "runs": details,
        "firstRun": detailed[0] if detailed else None,
    }


def _lines(lines: Sequence[str], most: int = _MOST_LINES) -> list[str]:
    rest = [f"and {len(lines) - most:,} more"] if len(lines) > most else []
    return [text(line, _SENTENCE) for line in lines[:most]] + rest


def _finding(finding: Finding, runs: list[Run], owner: int | None, is_detailed: bool) -> Json:
    is_placed = owner is not None and is_detailed and finding.usual_us is not None
    return {
        "cause": text(finding.cause),
        "headline": wording.headline(finding),
        "size": wording.size(finding),
        "within": finding.within and text(finding.within.title),
        "title": text(finding.title, _SENTENCE),
        "evidence": _lines(finding.evidence),
        "others": [f"{size} {title}" for size, title in other_lines(finding)],
        "ops": _lines(finding.ops, 8),
        "places": [f"{text(place)} {share:.0%}" for place, share in finding.where],
        "advice": text(finding.advice, _SENTENCE),
        "where": text(finding.whose) if owner is not None and len(runs) > 1 and finding.steps else "",
        "run": owner if is_detailed else None,
        "spans": _spans(runs[owner or 0].steps, finding.steps) if is_placed else [],
    }


def _is_numbered(steps: Steps) -> bool:
    """Whether the steps' numbers can be the axis. They repeat in a trace of several profiling cycles."""
    return bool((np.diff(steps.numbers) > 0).all())


def _axis(steps: Steps) -> Ints:
    return steps.numbers if _is_numbered(steps) else np.arange(len(steps))


def _spans(steps: Steps, slow: list[int]) -> list[Json]:
    """The stretches of those steps, on both axes. If there are too many, the nearest are joined."""
    rows = np.flatnonzero(np.isin(steps.numbers, slow))
    if not len(rows):
        return []
    gaps = np.diff(rows)
    widest = np.argsort(-gaps, kind="stable")[: _MOST_SPANS - 1]
    cuts = np.sort(widest[gaps[widest] > 1])
    firsts, lasts = rows[np.append(0, cuts + 1)], rows[np.append(cuts, -1)]
    axis = _axis(steps)
    return [
        {
            "steps": [int(axis[first]), int(axis[last])],
            "times": numbers(np.array([steps.starts[first], steps.starts[last] + steps.durs[last]]) - steps.starts[0]),
        }
        for first, last in zip(firsts, lasts, strict=True)
    ]


def _run(run: Run, causes: list[str], share: float) -> Json:
    # Times on the page count from here. A trace's origin can be months before it.
    firsts = run.steps.starts[:1].tolist() or [each.times[0] for each in run.series if len(each.times)]
    start = float(min(firsts, default=0))
    return {
        "label": text(run.label),
        "host": text(run.identity.host),
        "pid": run.identity.pid and int(run.identity.pid),
        "startMs": int(run.origin / 1e6 + start / 1e3) if run.origin and firsts else None,
        "stepSource": text(run.step_source),
        "steps": _steps(run.steps, max(50, int(_MOST_STEPS * share))) if len(run.steps) else None,
        "device": device_summary(run.device, len(run.steps)) if run.device else None,
        "usual": [(title, text(line, _SENTENCE)) for title, line in usual_step([run])],
        "flame": flame_graph(run.code, run.steps, _axis(run.steps), run.stepping_thread, share, run.life)
        if run.code
        else None,
        "counters": counters(run.series, causes, start, share),
        "ops": op_table(run.ops, share) if run.ops.names else None,
    }


def _steps(steps: Steps, most: int) -> Json:
    size = bin_size(len(steps), most)
    firsts = np.arange(0, len(steps), size)
    lasts = np.append(firsts[1:], len(steps)) - 1
    kept = peaks(steps.durs, firsts)
    axis = _axis(steps)
    return {
        "count": len(steps),
        "binSize": size,
        "isNumbered": _is_numbered(steps),
        "median": float(np.median(steps.durs) if steps.counts is None else steps.quantiles(steps.counts > 0, [0.5])[0]),
        "times": numbers(np.array([0, steps.starts[-1] + steps.durs[-1] - steps.starts[0]])),
        "firsts": axis[firsts].tolist(),
        "lasts": axis[lasts].tolist(),
        "numbers": steps.numbers[kept].tolist(),
        "durs": numbers(steps.durs[kept], 4),
        "parts": {name: numbers(steps.part(name)[kept], 4) for name in PARTS if (steps.part(name)[kept] > 0.5).any()},
    }
