"""A comparison as JSON. docs/compare.md describes each key."""

import dataclasses
from typing import Any

from profiler_daemon.analysis.percentiles import step_percentiles
from profiler_daemon.reports.compare.model import Outcome
from profiler_daemon.reports.compare.side import Side
from profiler_daemon.reports.json_view import known, of_percentiles


def of_outcome(outcome: Outcome) -> dict[str, Any]:
    before, after = map(_side, outcome.sides, outcome.step_us, outcome.corrected_us)
    return {
        "verdict": outcome.verdict,
        "change": outcome.change,
        "interval": list(outcome.interval),
        "measured_change": outcome.measured_change,
        "too_few_steps": outcome.too_few_steps,
        "before": before,
        "after": after,
        "differences": [known(**dataclasses.asdict(each)) for each in outcome.differences],
        "setup": list(map(dataclasses.asdict, outcome.setup)),
        "notes": list(outcome.notes),
    }


def _side(side: Side, mean_us: float, corrected_us: float) -> dict[str, Any]:
    return {
        "name": side.name,
        "steps": side.step_count,
        "ranks": max(map(len, side.captures)),
        "repeats": len(side.captures),
        "mean_us": round(mean_us, 3),
        "corrected_us": round(corrected_us, 3),
        "step_us": of_percentiles(step_percentiles([run.steps for run in side.runs])),
    }
