"""Runs `report --json` on each recorded run, and counts its outcomes by the strength that the job measured."""

import contextlib
import gzip
import io
import itertools
import json
import math
import re
import statistics
import tempfile
from pathlib import Path

from benchmarks.harness import Row, share_row
from benchmarks.scorecard.outcome import STRONG, Outcome
from benchmarks.scorecard.plan import IN_CODE, OUTSIDE_CODE
from profiler_daemon import cli

TOLERANCE = 20  # Percent.
MOST_FALSE = 5  # Percent of runs.
STRENGTHS = [-math.inf, 0.1, 0.2, STRONG, 1, 2, math.inf]


def _findings(traces):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        for path in traces.iterdir():
            Path(folder, path.stem).write_bytes(gzip.decompress(path.read_bytes()))
        try:
            status = cli.main(["report", *map(str, sorted(Path(folder).iterdir())), "--json"])
        except SystemExit as error:
            status = error.code
    if status == 130:
        raise KeyboardInterrupt
    if status:
        raise RuntimeError(f"status {status}: {' '.join(errors.getvalue().split())[-200:]}")
    return json.loads(output.buffer.getvalue())["findings"]


def _outcome(path):
    notes = json.loads(path.read_text())
    run = notes["run"]
    if "error" in notes:
        return Outcome(run, run["plants"], [], f"not recorded: {notes['error']}")
    try:
        return Outcome(run, notes["truth"], _findings(path.with_name(run["name"])))
    except Exception as error:
        return Outcome(run, notes["truth"], [], f"the report failed: {error!r}")


def _right_row(name, outcomes, limit=None):
    row = share_row(name, [each.is_right for each in outcomes], limit)
    row.detail += f", and {sum(each.has_false for each in outcomes)} with a false finding"
    return row


def _false_row(name, outcomes):
    flags = [each.has_false for each in outcomes]
    return Row(name, [100 * statistics.mean(flags)], MOST_FALSE, "%", f"{sum(flags)} of {len(flags)}")


def _by_strength(faulty):
    for low, high in itertools.pairwise(STRENGTHS):
        name = f"under {high:.0%}" if low < 0 else f"{low:.0%} or more" if high > 2 else f"{low:.0%} to {high:.0%}"
        if chosen := [each for each in faulty if low <= each.strength < high]:
            yield _right_row(f"Scorecard: right, when a fault adds {name}", chosen)


def _of_strong(strong):
    yield _right_row(f"Scorecard: right, from {STRONG:.0%} up", strong, 95)
    for name, kinds, limit in (
        ("one fault in the code", IN_CODE, 95),
        ("one other fault", OUTSIDE_CODE, 95),
        ("two distinct faults", ["distinct"], 100),
        ("two that can hide each other", ["hiding"], None),
        ("a straggler", ["straggler"], None),
    ):
        if chosen := [each for each in strong if each.kind in kinds]:
            yield _right_row(f"  of those, with {name}", chosen, limit)
    if errors := [each.size_error for each in strong if each.kind in OUTSIDE_CODE]:
        yield share_row(f"  one other fault's size is within {TOLERANCE}%", [each <= TOLERANCE for each in errors])
        yield Row("  median error of that size", errors, TOLERANCE, "%")
    yield _false_row(f"Scorecard: runs with a false finding, from {STRONG:.0%} up", strong)


def _is_miss(outcome):
    is_sized = outcome.kind in OUTSIDE_CODE and outcome.strength >= STRONG
    return not outcome.is_right or outcome.has_false or (is_sized and outcome.size_error > TOLERANCE)


def judge(folder, only=""):
    outcomes = [_outcome(path) for path in sorted(folder.glob("*.truth.json")) if re.search(only, path.name)]
    if not outcomes:
        raise SystemExit(f"{folder} holds no such run. Make some with `python -m benchmarks.scorecard record`.")
    yield from _by_strength([each for each in outcomes if each.truth])
    if strong := [each for each in outcomes if each.strength >= STRONG]:
        yield from _of_strong(strong)
    if healthy := [each for each in outcomes if not each.truth]:
        yield _false_row("Scorecard: healthy runs with a finding", healthy)
    yield _false_row("Scorecard: runs with a false finding, of all", outcomes)
    misses = [str(each) for each in sorted(outcomes, key=lambda each: -each.strength) if _is_miss(each)]
    yield Row("Scorecard: misses", [len(misses)], detail="\n    ".join(misses))
