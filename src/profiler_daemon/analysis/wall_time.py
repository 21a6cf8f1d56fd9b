"""Where a process's whole life went."""

import numpy as np

from profiler_daemon.analysis.phases import EVALUATING, SAVING
from profiler_daemon.analysis.profile import Life
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.units import MICROSECOND

STARTUP, TRAINING, AFTER, UNRECORDED = "startup", "training", "after_last_step", "not_recorded"


def phase_totals(steps: Steps, life: Life | None) -> dict[str, float]:
    """A whole run's start-up lasts from its process's start to the end of its first step."""
    weights = steps.weights * (steps.numbers != 0) if life else steps.weights
    found = {name: float(np.nansum(times * weights)) for name, times in steps.phases().items()}
    if life and len(steps) and steps.numbers[0] == 0:
        found[STARTUP] = float(life.ends[0])
    return found


def wall_time(steps: Steps, life: Life) -> dict[str, float]:
    """They add up to its life, or to the part of it that was asked for."""
    end, phases = (life.rank.last - life.rank.started) / MICROSECOND, phase_totals(steps, life)
    if not len(steps):
        return {STARTUP if not life.rank.steps else AFTER if life.last_stack else UNRECORDED: end - life.since}
    found = {name: phases[name] for name in (STARTUP, "data", SAVING, EVALUATING) if name in phases}
    found[TRAINING] = float((steps.durs * steps.weights)[steps.numbers != 0].sum()) - sum(
        time for name, time in found.items() if name != STARTUP
    )
    is_whole = life.lasts.max() + 1 >= life.rank.steps
    found[AFTER] = max(end - float(life.ends.max()), 0.0) if is_whole else 0.0
    begin = 0 if STARTUP in found else min(float(steps.starts[0]), life.since)
    return found | {UNRECORDED: max(end - begin - sum(found.values()), 0)}
