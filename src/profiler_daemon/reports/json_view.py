"""A report as JSON. docs/report.md describes each key."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.percentiles import Percentiles, step_percentiles
from profiler_daemon.analysis.run import Finding, Run
from profiler_daemon.analysis.wall_time import phase_totals, wall_time
from profiler_daemon.causes import PARTS
from profiler_daemon.journal.jobs import ended_record
from profiler_daemon.places import Place
from profiler_daemon.reports.model import Report
from profiler_daemon.reports.tail import Tail, find_tail


def pieces(report: Report) -> Iterator[str]:
    """The text, a run at a time, since a large job has millions of steps."""
    yield '{"steps": ['
    for index, run in enumerate(run for run in report.runs if len(run.steps)):
        yield ", " * bool(index) + _steps(run)
    rest = {
        "findings": list(map(of_finding, report.findings)),
        "runs": list(map(_run, report.runs)),
        "notes": report.all_notes(),
    }
    yield f"], {json.dumps(rest, allow_nan=False)[1:]}\n"


def _run(run: Run) -> dict[str, Any]:
    whose = {"file": run.file, "rank": run.identity.rank, "host": run.identity.host, "pid": run.identity.pid}
    found: dict[str, Any] = {**whose, "steps_from": run.step_source, "lost_steps": run.lost_steps}
    found |= known(job=run.identity.job, capture=run.group or None, device=msgspec.to_builtins(run.device))
    phases = {name: round(time, 3) for name, time in phase_totals(run.steps, run.life).items()}
    native = [each._asdict() | {"leaves": [leaf._asdict() for leaf in each.leaves]} for each in run.native]
    functions = _places([(each.site.place, each.share) for each in run.functions])
    found |= known(phases_us=phases or None, functions=functions, native=native or None)
    found |= known(pod=msgspec.to_builtins(run.identity.pod))
    found |= known(step_us=of_percentiles(step_percentiles([run.steps])), tail=_tail(find_tail(run)))
    if life := run.life:
        stack, times = [each._asdict() for each in life.last_stack], wall_time(run.steps, life)
        found |= known(ended=ended_record(life.rank), last_stack=stack or None)
        found["wall_us"] = {name: round(time, 3) for name, time in times.items()}
    if code := run.code:
        stacks = code.stacks
        counts = {
            "samples": int(stacks.counts[~np.array(code.is_ours, bool)[stacks.threads]].sum()),
            "torn": stacks.torn,
            "skipped": stacks.skipped,
            "cut": stacks.cut,
        }
        found |= {"stacks": counts}
    return found


def of_percentiles(found: Percentiles | None) -> dict[str, float] | None:
    return {name: round(value, 3) for name, value in found._asdict().items()} if found else None


def _tail(tail: Tail | None) -> dict[str, object] | None:
    if tail is None:
        return None
    differences = [
        {"kind": kind, "name": name, "extra_us": round(extra, 3)}
        | ({"file": place.file, "line": place.line} if place else {})
        for kind, name, extra, place in sorted(tail.extras, key=lambda each: -each.extra_us)
    ]
    return {"steps": tail.steps, "extra_us": round(tail.extra_us, 3), "differences": differences}


def _places(places: list[tuple[Place, float]]) -> list[dict[str, object]] | None:
    return [place._asdict() | {"share": share} for place, share in places] or None


def known(**values: object) -> dict[str, object]:
    return {key: value for key, value in values.items() if value is not None}


def _steps(run: Run) -> str:
    steps = run.steps
    names = [name for name in PARTS if name in steps.parts]
    rows = np.array([steps.parts[name] for name in names]).reshape(-1, len(steps)).T.round(3).tolist()
    whose = {"rank": run.identity.rank, "file": msgspec.Raw(json.dumps(run.file))}
    times = zip(steps.numbers.tolist(), steps.starts.round(3).tolist(), steps.durs.round(3).tolist(), rows, strict=True)
    found = [
        {"step": number, **whose, "start_us": start, "dur_us": dur, "parts_us": dict(zip(names, parts, strict=True))}
        for number, start, dur, parts in times
    ]
    for row in np.flatnonzero(steps.weights > 1).tolist():
        found[row] |= {"count": int(steps.weights[row]), "last_step": int(steps.last_numbers[row])}
    return msgspec.json.encode(found)[1:-1].decode()


def of_finding(finding: Finding) -> dict[str, Any]:
    run = finding.run
    time = wording.local_time(run.unix_ns(run.steps.starts[finding.rows][0]) if finding.steps else finding.unix_ns or 0)
    return {
        "cause": finding.cause,
        "steps": finding.steps,
        "extra_us": round(finding.extra_us, 3),
        "message": finding.message,
        "every_step": finding.usual_us is None and not finding.headline,
        "step_us": round(finding.step_us, 3),
        "usual_us": finding.usual_us and round(finding.usual_us, 3),
        "other_us": {cause: round(each, 3) for cause, each in finding.other_us.items()},
        "unexplained_us": round(finding.remainder_us, 3),
        "estimate": finding.is_estimate,
        "evidence": finding.evidence,
        "ops": finding.ops,
        "advice": finding.advice,
        "rank": finding.rank,
        "host": run.identity.host,
        "file": run.file,
        **known(host_cause=finding.host_cause or None, within=finding.within and finding.within.cause),
        **known(where=_places(finding.where)),
        **known(step_count=finding.thinned and finding.thinned[2]),
        **finding.details,
        **known(shared_by=finding.shared_by or None),
        **known(pod=None if finding.is_of_job else msgspec.to_builtins(run.identity.pod)),
        **known(job=run.identity.job, time=time and time.isoformat(timespec="milliseconds")),
    }
