"""Which runs were ranks of one job at one time. Only those may be compared."""

import math
import os
from collections.abc import Callable, Hashable, Iterable, Iterator

from profiler_daemon.analysis.run import Run


def group_ranks(runs: list[Run]) -> list[list[Run]]:
    """Each group holds a rank once. Runs that cannot be told to belong together are left apart."""
    ranked = [run for run in runs if run.identity.rank is not None]
    jobs = _by(ranked, lambda run: (run.identity.job, run.identity.master_port))
    return [group for job in jobs for same_size in _by_size(job) for group in _captures(same_size)]


def _by(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    found: dict[Hashable, list[Run]] = {}
    for run in runs:
        found.setdefault(key(run), []).append(run)
    return list(found.values())


def _by_size(runs: list[Run]) -> list[list[Run]]:
    sizes = {run.identity.world_size for run in runs} - {None}
    return _by(runs, lambda run: run.identity.world_size) if len(sizes) > 1 else [runs]


def _has_each_rank_once(runs: list[Run]) -> bool:
    return len({run.identity.rank for run in runs}) == len(runs)


def _span(run: Run) -> tuple[float, float]:
    """In Unix microseconds, by its host's clock."""
    steps, origin = run.steps, run.origin / 1000
    return (origin + steps.starts[0], origin + steps.starts[-1] + steps.durs[-1]) if len(steps) else (origin, origin)


def _by_time(runs: list[Run]) -> list[list[Run]]:
    """Those that overlap. A run with no steps has no time, and joins a group that lacks its rank."""
    groups: list[list[Run]] = []
    reached = -math.inf
    for (start, end), run in sorted(((_span(run), run) for run in runs if len(run.steps)), key=lambda each: each[0]):
        if start >= reached:
            groups.append([])
        groups[-1].append(run)
        reached = max(reached, end)
    for run in (run for run in runs if not len(run.steps)):
        if group := next((each for each in groups if _has_each_rank_once([*each, run])), None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def _captures(runs: list[Run]) -> Iterator[list[Run]]:
    """Hosts' clocks may differ, so times are compared within a host, and its nth capture goes with the others' nth."""
    by_host = [_by_time(each) for each in _by(runs, lambda run: run.identity.host)]
    counts = {len(each) for each in by_host}
    if len(counts) == 1:
        groups = [[run for capture in nth for run in capture] for nth in zip(*by_host, strict=True)]
    else:
        groups = _by_time(runs)
    for group in groups:
        yield from _told_apart(group)


def _told_apart(runs: list[Run]) -> list[list[Run]]:
    """Jobs that ran at once. Ranks of one job that these part are not compared, which is better than strangers."""
    for key in (_nothing, _folder, _launcher):
        if all(map(_has_each_rank_once, groups := _by(runs, key))):
            return groups
    return [[run] for run in runs]


def _nothing(_: Run) -> Hashable:
    return None


def _folder(run: Run) -> Hashable:
    return os.path.dirname(run.file)


def _launcher(run: Run) -> Hashable:
    return run.identity.host, run.identity.launcher
