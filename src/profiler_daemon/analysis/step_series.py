"""What the sampled series say of each step. They are read every 100 ms or more, so these are estimates."""

from collections.abc import Iterable

import numpy as np

from profiler_daemon.analysis.profile import Role, Series
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.formats.arrays import Floats


def select(series: Iterable[Series], *names: str, label: str | None = None) -> list[Series]:
    """The job's own, or the host's. A device's series is named without its kind: `*_clock_hertz`."""
    return [
        each
        for each in series
        if any(each.name == name or (name[0] == "*" and each.name.partition("_")[2] == name[2:]) for name in names)
        if (each.owner.is_own or each.owner.role is Role.HOST) and (label is None or label in each.labels.values())
    ]


def integral(series: Series, starts: Floats, ends: Floats) -> Floats:
    """Its values times microseconds. Its first and last values are taken to hold beyond its ends."""
    times = np.concatenate([[min(series.times[0], starts.min())], series.times[1:]])
    times = np.append(times, max(times[-1], ends.max()))
    totals = np.concatenate([[0], np.cumsum(series.values * np.diff(times))])
    amounts: Floats = np.interp(ends, times, totals) - np.interp(starts, times, totals)
    return amounts


def amount(series: Series, steps: Steps) -> Floats:
    """What a rate adds up to in each step."""
    return integral(series, steps.starts, steps.ends) / 1e6


def mean(series: Series, starts: Floats, ends: Floats) -> Floats:
    return integral(series, starts, ends) / np.maximum(ends - starts, 1e-9)


def around(series: Series, steps: Steps, readings: float = 1) -> tuple[Floats, Floats]:
    """Each step, widened by the time between so many readings."""
    reach = readings * float(np.clip(np.diff(series.times[1:]).min(initial=1e6), 1e5, 1e6))
    return np.maximum(steps.starts - reach, steps.starts[0]), np.minimum(steps.ends + reach, steps.ends[-1])


def spread(steps: Steps, amounts: Floats, starts: Floats, ends: Floats) -> Floats:
    """How much of the steps' amounts falls between each start and end."""
    edges = np.maximum.accumulate(np.column_stack([steps.starts, steps.ends]).ravel())
    totals = np.cumsum(np.column_stack([np.zeros(len(steps)), np.nan_to_num(amounts)]).ravel())
    found: Floats = np.interp(ends, edges, totals) - np.interp(starts, edges, totals)
    return found


def share_of(series: Series, steps: Steps, waits: Floats) -> Floats:
    """How much of the waits near each step a series of seconds a second accounts for."""
    windows = (around(series, steps, readings) for readings in (1.5, 4))  # It may count a wait only at its end.
    shares = [integral(series, *each) / np.maximum(spread(steps, waits, *each), 1) for each in windows]
    found: Floats = np.minimum(np.max(shares, axis=0), 1)
    return found
