"""A report as JSON. docs/report.md describes each key."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from profiler_daemon.report.model import PARTS, Finding, Report, Run


def pieces(report: Report) -> Iterator[str]:
    """The text, a run at a time, since a large job has millions of steps."""
    yield '{"steps": ['
    for index, run in enumerate(run for run in report.runs if len(run.steps)):
        yield ", " * bool(index) + _steps(run)
    rest = {
        "findings": list(map(_finding, report.findings)),
        "runs": list(map(_run, report.runs)),
        "notes": report.all_notes(),
    }
    yield f"], {json.dumps(rest, allow_nan=False)[1:]}\n"


def _run(run: Run) -> dict[str, Any]:
    whose = {"file": run.file, "rank": run.rank, "host": run.host, "pid": run.pid}
    return {**whose, "steps_from": run.step_source, "lost_steps": run.lost_steps}


def _steps(run: Run) -> str:
    steps = run.steps
    names = [name for name in PARTS if name in steps.parts]
    rows = np.array([steps.parts[name] for name in names]).reshape(-1, len(steps)).T.round(3).tolist()
    whose = {"rank": run.rank, "file": msgspec.Raw(json.dumps(run.file))}
    times = zip(steps.numbers.tolist(), steps.starts.round(3).tolist(), steps.durs.round(3).tolist(), rows, strict=True)
    found = [
        {"step": number, **whose, "start_us": start, "dur_us": dur, "parts_us": dict(zip(names, parts, strict=True))}
        for number, start, dur, parts in times
    ]
    return msgspec.json.encode(found)[1:-1].decode()


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "cause": finding.cause,
        "steps": finding.steps,
        "extra_us": round(finding.extra_us, 3),
        "message": finding.message,
        "every_step": finding.usual_us is None,
        "step_us": round(finding.step_us, 3),
        "usual_us": finding.usual_us and round(finding.usual_us, 3),
        "unexplained_us": round(finding.remainder_us, 3),
        "estimate": finding.is_estimate,
        "evidence": finding.evidence,
        "ops": finding.ops,
        "advice": finding.advice,
        "rank": finding.rank,
        "host": finding.host,
        "file": finding.file,
        **({"host_cause": finding.host_cause} if finding.host_cause else {}),
    }
