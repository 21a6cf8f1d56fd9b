"""How much of each op lies within the spans of a series that asks for it with `per_op`."""

import re

import numpy as np

from profiler_daemon.analysis.attribution.meters import Curve, Holes, Slopes
from profiler_daemon.formats.recording.model import Recording, Spans

_KEY = re.compile(r"\w+_us", re.ASCII)  # The ending is how the rest of the merge knows a time.


def span_meters(recording: Recording) -> dict[int, dict[str, Curve]]:
    """By pid, then by key in `args`. Each measures nanoseconds."""
    groups: dict[tuple[int, str], list[Spans]] = {}
    for spans in recording.spans:
        if spans.pid is not None and _KEY.fullmatch(spans.about.per_op):
            groups.setdefault((spans.pid, spans.about.per_op), []).append(spans)
    meters: dict[int, dict[str, Curve]] = {}
    for (pid, key), parts in groups.items():
        union = Holes(span for each in parts for span in zip(each.starts.tolist(), each.ends.tolist(), strict=True))
        knots = np.column_stack([union.starts, union.ends]).ravel()
        names = {each.about.name for each in parts}
        holes = Holes((gap.start, gap.end) for gap in recording.gaps() if names.intersection(gap.about.series or ()))
        meters.setdefault(pid, {})[key] = Curve([Slopes(knots, np.arange(1.0, len(knots)) % 2)], holes)
    return meters
