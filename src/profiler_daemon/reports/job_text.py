"""A job's whole life in a few lines: how long, where its time went, and how it ended."""

from collections import Counter
from collections.abc import Iterator

from profiler_daemon.analysis import wording
from profiler_daemon.analysis.phases import EVALUATING, SAVING
from profiler_daemon.analysis.profile import Life
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.wall_time import AFTER, STARTUP, TRAINING, UNRECORDED, wall_time
from profiler_daemon.hangs.verdict import named
from profiler_daemon.journal.jobs import first_to_fail, how_it_ended
from profiler_daemon.places import is_library
from profiler_daemon.units import MICROSECOND, long_duration

_MOST_ENDS = 6
_TITLES = {
    TRAINING: "training",
    SAVING: "checkpoints",
    "data": "waiting for data",
    STARTUP: "start-up",
    EVALUATING: "evaluation",
    AFTER: "after the last step",
    UNRECORDED: "paused or not recorded",
}


def whole_job(runs: list[Run]) -> Iterator[tuple[str, str]]:
    """Each line's title and its text. There are none unless the runs are a journal's."""
    if not (lives := [(run, run.life) for run in runs if run.life]):
        return
    ranks = [life.rank for _, life in lives]
    steps, time = (
        max(each.steps for each in ranks),
        max(each.last for each in ranks) - min(each.started for each in ranks),
    )
    hosts = len({each.host for each in ranks})
    processes = f", in {len(ranks):,} processes" * (len(ranks) > 1) + f" on {hosts:,} hosts" * (hosts > 1)
    last = first_to_fail(ranks)
    ended = next((life for _, life in lives if life.rank is last), None)
    made = f"{steps:,} step{'s' * (steps != 1)} in {long_duration(time)}{processes}."
    yield f"job {ranks[0].job}", f"{made} {_ending(ended, len(ranks) > 1) if ended else 'It is running.'}"
    totals: Counter[str] = Counter()
    for run, life in lives:
        totals.update(wall_time(run.steps, life))
    whole = max(totals.total(), 1e-9)
    part = f", over the last {long_duration(round(whole / len(lives) * MICROSECOND))}" * bool(lives[0][1].since)
    shares = (f"{time / whole:.0%} {_TITLES[name]}" for name, time in totals.most_common() if time >= 0.005 * whole)
    yield f"Its time{part}", ", ".join(shares)
    if (
        ended
        and ended.rank.ended
        and (ended.rank.ended.how != "exit" or ended.rank.ended.error)
        and (stack := ended.last_stack)
    ):
        own = [each for each in stack if not is_library(each.file)] or stack
        title = f"It raised {error} in" if (error := ended.rank.ended.error) else "Last seen in"
        yield title, ", called from ".join(map(str, own[:3]))
    others: dict[str, list[int]] = {}
    for each in ranks if last else ():
        if each.ended and each.rank is not None:
            others.setdefault(f"{how_it_ended(each.ended)} after {each.steps:,} steps", []).append(each.rank)
    if len(others) > 1:
        yield "By rank", "; ".join(f"{named(set(which))} {how}" for how, which in list(others.items())[:_MOST_ENDS])


def _ending(life: Life, has_peers: bool) -> str:
    rank, ended = life.rank, life.rank.ended
    assert ended is not None
    is_clean = ended.how == "exit" and not ended.status
    who = f"Rank {rank.rank}" if has_peers and rank.rank is not None and not is_clean else "It"
    how = how_it_ended(ended)
    when = wording.local_time(ended.time or rank.last)
    step = f"after step {rank.steps - 1:,}" if rank.steps else "before its first step"
    is_sudden = ended.how != "exit" and not ended.error  # Steps reach the journal twice a second.
    step += " or one in the next half second" * bool(rank.steps and is_sudden)
    at = f", {'at' if ended.time else 'and was last seen at'} {when:%H:%M:%S on %Y-%m-%d}" if when else ""
    killed = " The kernel had just killed another process in its cgroup for want of memory."
    was = " was" * (ended.how in ("signal", "out_of_memory"))
    return f"{who}{was} {how}, {step}{at}." + killed * bool(
        ended.oom_kills and ended.how != "out_of_memory" and not is_clean
    )
