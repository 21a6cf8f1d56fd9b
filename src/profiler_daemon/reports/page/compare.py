"""What the comparison page's script is given."""

import numpy as np

from profiler_daemon.causes import PARTS
from profiler_daemon.reports.compare import text as words
from profiler_daemon.reports.compare.model import Outcome
from profiler_daemon.reports.compare.side import Side
from profiler_daemon.reports.page.compare_flame import flame_of_difference
from profiler_daemon.reports.page.shrink import SENTENCE, Json, bin_size, numbers, peaks, text

_MOST_STEPS, _MOST_NOTES = 1000, 30


def compare_content(outcome: Outcome, scale: float) -> Json:
    return {
        "parts": [(name, part.title) for name, part in PARTS.items()],
        "colours": {name: part.colour for name, part in PARTS.items()},
        "verdict": outcome.verdict,
        "headline": words.headline(outcome),
        "notes": [text(each, SENTENCE) for each in outcome.notes[:_MOST_NOTES]],
        "sides": [_side(each) for each in outcome.sides],
        "differences": [
            (each.kind, text(words.title(each), SENTENCE), each.status, each.before_us, each.after_us, each.extra_us)
            for kind in words.KINDS
            for each in outcome.differences
            if each.kind == kind
        ],
        "setup": [(text(each.name), text(each.before), text(each.after)) for each in outcome.setup],
        "flame": flame_of_difference(outcome, scale),
    }


def _side(side: Side) -> Json:
    """The steps that count, of each capture's first rank. Of many, the slowest in each bin."""
    runs = [(run.steps, side.weights[run] > 0) for run, *_ in side.captures]
    durs, step_numbers = (
        np.concatenate([getattr(steps, key)[rows] for steps, rows in runs]) for key in ("durs", "numbers")
    )
    size = bin_size(len(durs), _MOST_STEPS)
    kept = peaks(durs, np.arange(0, len(durs), size))
    parts = {name: np.concatenate([steps.part(name)[rows] for steps, rows in runs])[kept] for name in PARTS}
    first = side.captures[0]
    return {
        "overview": text(words.overview(side), SENTENCE),
        "whose": text(first[0].label) if len(first) > 1 else "",
        "binSize": size,
        "numbers": step_numbers[kept].tolist(),
        "durs": numbers(durs[kept], 4),
        "parts": {name: numbers(each, 4) for name, each in parts.items() if (each > 0.5).any()},
    }
