"""Notes on which jobs, captures and ranks a report's files hold."""

from collections import Counter
from collections.abc import Iterator

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.run import Run
from profiler_daemon.hangs.verdict import named

_MOST_NAMED = 6


def describe_groups(runs: list[Run], groups: list[list[Run]]) -> list[str]:
    """`groups` holds the ranks of each capture. Several are sorted, and each run's `group` is set."""
    notes = [*_name_groups(groups), *_name_jobs(runs, groups)]
    return notes + [note for each in groups for note in _missing_ranks(each)]


def _name_groups(groups: list[list[Run]]) -> Iterator[str]:
    """If there are several, each gets a name, and a note lists them."""
    if len(groups) < 2:
        return
    groups.sort(key=lambda group: (group[0].identity.job or "", _start(group)))
    counts, seen, names = Counter(group[0].identity.job for group in groups), Counter[str | None](), []
    for group in groups:
        job = group[0].identity.job
        seen[job] += 1
        name = f"capture {seen[job]}" if job is None else f"job {job}" + f", capture {seen[job]}" * (counts[job] > 1)
        when = wording.local_time(_start(group)) if counts[job] > 1 else None
        names.append(f"{name} ({when:%H:%M:%S})" if when else name)
        for run in group:
            run.group = name
    if None in counts:
        what = f"{len(groups):,} jobs or captures"
    elif len(counts) == 1:
        what = f"{len(groups):,} captures of one job"
    else:
        what = f"{len(counts):,} jobs" + f" in {len(groups):,} captures" * (len(groups) > len(counts))
    listed = _first_few(names, "; ")
    yield f"These files hold {what}: {listed}. Each is reported apart, and only its own ranks are compared."


def _name_jobs(runs: list[Run], groups: list[list[Run]]) -> Iterator[str]:
    """Processes with no rank are never compared, but they too may be of several jobs."""
    jobs = sorted({run.identity.job for run in runs if run.identity.job is not None})
    if len(groups) < 2 <= len(jobs):
        yield f"These files hold {len(jobs):,} jobs: {_first_few(jobs, ', ')}. Each is reported apart."


def _start(group: list[Run]) -> float:
    return min((run.unix_ns(run.steps.starts[0]) for run in group if len(run.steps)), default=0)


def _first_few(names: list[str], separator: str) -> str:
    return separator.join(names[:_MOST_NAMED] + ["and more"] * (len(names) > _MOST_NAMED))


def _missing_dumps(group: list[Run]) -> Iterator[str]:
    size = min(max(run.identity.world_size or 0 for run in group), 1 << 20)
    if missing := set(range(size)) - {run.identity.rank for run in group}:
        yield f"There is no dump of {named(missing)}. A rank that is stuck or dead often writes none."


def _missing_ranks(group: list[Run]) -> Iterator[str]:
    """A rank that has a file and no steps, as in a hung job, is not missing."""
    if any(run.is_dump for run in group):
        yield from _missing_dumps(group)
        return
    size, given = max(run.identity.world_size or 0 for run in group), {run.identity.rank for run in group}
    first = next((rank for rank in range(min(size, len(given) + 1)) if rank not in given), None)
    if first is not None:
        whose = f"Of {group[0].group}, only" if group[0].group else "Only"
        held = "have steps here" if all(len(run.steps) for run in group) else "are here"
        count = f"{whose} {len(given):,} of the job's {size:,} ranks {held}."
        yield f"{count} A straggler could be another, such as rank {first}."
