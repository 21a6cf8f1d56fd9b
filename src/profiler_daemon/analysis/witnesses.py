"""What eBPF says of the stepping thread's waits in each step."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from profiler_daemon.analysis.states import NONE, States
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.records import WAIT_REASONS

_MOST_WITNESSES = 8


class Witness(NamedTuple):
    """Who held the CPU for a wait or woke the thread from one, or what it slept on."""

    kind: str  # "held_by", "woken_by" or "blocked_on".
    name: str
    amounts: Floats  # For each step.


def find_witnesses(thread: list[States], steps: Steps) -> Iterator[Witness]:
    found: dict[tuple[str, str], Floats] = {}
    for states in thread:
        shares, durs = states.shares(), np.diff(states.knots)
        asleep = shares.disk + shares.blocked
        for kind, share, indices, names in (
            ("held_by", shares.runnable, states.tasks, states.names),
            ("woken_by", asleep * (not states.mixture), states.tasks, states.names),
            ("blocked_on", asleep, states.reasons, WAIT_REASONS),
        ):
            totals = np.bincount(indices[indices != NONE], (share * durs)[indices != NONE])
            for index in np.argsort(-totals)[:_MOST_WITNESSES].tolist():
                if totals[index] > 0:
                    amounts = states.time(share * (indices == index), steps.starts, steps.ends)
                    found[kind, names[index]] = found.get((kind, names[index]), 0) + amounts
    return (Witness(kind, name, amounts) for (kind, name), amounts in found.items())


def explained_share(thread: list[States], steps: Steps) -> Floats:
    """Of the thread's sleep in each step, how much has a known reason."""
    known, whole = np.zeros((2, len(steps)))
    for states in thread:
        shares = states.shares()
        known += states.time((shares.disk + shares.blocked) * states.has_reason(), steps.starts, steps.ends)
        whole += states.time(shares.disk + shares.blocked, steps.starts, steps.ends)
    found: Floats = known / np.maximum(whole, 1e-9)
    return found
