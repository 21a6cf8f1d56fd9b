"""A comparison for the terminal."""

import os

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.percentiles import step_percentiles
from profiler_daemon.errors import printable
from profiler_daemon.reports import layout
from profiler_daemon.reports.compare.model import Difference, Kind, Outcome
from profiler_daemon.reports.compare.side import Side
from profiler_daemon.reports.lines import part_title

KINDS: tuple[Kind, ...] = ("function", "op", "kernel", "part", "phase")  # The most telling first.
_MOST_OF_KIND = 5


def render(outcome: Outcome) -> str:
    width = layout.terminal_width()
    lines = layout.wrapped(headline(outcome), width, "", "  ")
    for label, side in zip("AB", outcome.sides, strict=True):
        lines += layout.wrapped(f"{label}: {overview(side)}", width, "  ", "     ")
    for kind in KINDS:
        if found := [each for each in outcome.differences if each.kind == kind]:
            lines += ["", f"By {kind}", *(_row(each, width) for each in found[:_MOST_OF_KIND])]
    if outcome.setup:
        lines += ["", "Set-up"]
        for each in outcome.setup:
            lines += layout.wrapped(f"{each.name}: {each.before} in A, {each.after} in B", width, "  ", "    ")
    return "\n".join(map(printable, [*lines, *layout.notes(outcome.notes, width)]))


def headline(outcome: Outcome) -> str:
    old, new = map(wording.precise, outcome.corrected_us if outcome.is_corrected else outcome.step_us)
    new += ", at the same machine speed" * outcome.is_corrected
    low, high = outcome.interval
    if outcome.verdict == "same":
        verdict = "Too few steps to tell" if outcome.too_few_steps else "B is the same as A"
    else:
        verdict = f"B is {outcome.verdict}"
    return (
        f"{verdict}: {outcome.change:+.1%} (95% interval {low:+.1%} to {high:+.1%}). A step took {old}, and now {new}."
    )


def overview(side: Side) -> str:
    ranks, repeats = max(map(len, side.captures)), len(side.captures)
    of = f" on {ranks:,} ranks" * (ranks > 1) + f" in {repeats:,} runs" * (repeats > 1)
    percentiles = step_percentiles([run.steps for run in side.runs])
    assert percentiles is not None
    return f"{side.name}, {wording.counted_noun(side.step_count, 'step')}{of}. {wording.percentiles(percentiles)}"


def title(each: Difference) -> str:
    if each.kind == "part":
        return part_title(each.name)
    return f"{each.name} ({os.path.basename(each.file)}:{each.line})" if each.file else each.name.removeprefix("void ")


def _row(each: Difference, width: int) -> str:
    start = f"{wording.signed(each.extra_us):>10}  "
    times = f"from {wording.precise(each.before_us)} to {wording.precise(each.after_us)}"
    ending = f", {times if each.status == 'changed' else each.status}"
    return start + layout.shortened(title(each), width - len(start) - len(ending)) + ending
