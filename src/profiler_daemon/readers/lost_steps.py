"""The steps that an attached job made, and that a recording lacks."""

from collections import Counter

import numpy as np

from profiler_daemon.formats.arrays import Floats, Ints
from profiler_daemon.formats.recording.model import Gap, Recording

SOURCE = "steps"
_UNCOUNTED = "their numbers are skipped, as after a break in the connection to the daemon"


def gaps_by_pid(recording: Recording) -> dict[int | None, list[Gap]]:
    """The first release's gaps name no pid."""
    found: dict[int | None, list[Gap]] = {}
    for gap in recording.gaps():
        if gap.about.source == SOURCE and gap.about.count:
            found.setdefault(gap.about.pid, []).append(gap)
    return found


def by_reason(gaps: list[Gap]) -> Counter[str]:
    found: Counter[str] = Counter()
    for gap in gaps:
        found[gap.about.reason] += gap.about.count or 0
    return found


def around(gaps: list[Gap], numbers: Ints, starts: Floats, ends: Floats) -> Counter[str]:
    """By reason: those that gaps count, and any others that the kept steps' numbers show."""
    found = by_reason(gaps)
    skipped = int((np.diff(numbers) - 1).clip(0).sum())
    between = sum(gap.about.count or 0 for gap in gaps if starts[0] < gap.start < ends[-1])
    if skipped > between:
        found[_UNCOUNTED] = skipped - between
    return found


def describe(lost: Counter[str]) -> list[str]:
    return [
        f"{count:,} {'steps were' if count > 1 else 'step was'} lost: {reason.rstrip('.')}."
        for reason, count in lost.most_common()
    ]
