"""From the journal's processes to jobs."""

import datetime
from collections.abc import Iterable

from profiler_daemon import exits
from profiler_daemon.journal.chunks import Ended, Rank
from profiler_daemon.records import Record


def without_launchers(ranks: Iterable[Rank]) -> list[Rank]:
    """Nor the other processes of a job that never stepped, once one has."""
    ranks = list(ranks)
    parents, stepping = {key for each in ranks for key in each.ancestors}, {each.key for each in ranks if each.steps}
    return [each for each in ranks if each.steps or not (each.key in parents or stepping.intersection(each.ancestors))]


def first_to_fail(ranks: list[Rank]) -> Rank | None:
    """Whose end stands for the job's. None while any runs. Of a job that was restarted, the last attempt counts."""
    began = max(each.started for each in ranks)
    ends = [(each, each.ended) for each in ranks if each.ended and each.last >= began]
    if not all(each.ended for each in ranks) or not ends:
        return None

    def order(pair: tuple[Rank, Ended]) -> tuple[bool, bool, bool, int]:
        ended = pair[1]
        is_clean = ended.how == "exit" and not ended.status
        return ended.how != "out_of_memory", is_clean, ended.how == "unknown", ended.time or 0

    return min(ends, key=order)[0]


def ended_record(rank: Rank) -> Record | None:
    """As `--json` has it. `step` is the last that it finished."""
    if (ended := rank.ended) is None:
        return None
    time = ended.time and datetime.datetime.fromtimestamp(ended.time / 1e9).astimezone().isoformat(
        timespec="milliseconds"
    )
    known = {"how": ended.how, "status": ended.status, "step": rank.steps - 1 if rank.steps else None, "time": time}
    known["error"] = ended.error or None
    return {key: value for key, value in known.items() if value is not None}


def how_it_ended(ended: Ended) -> str:
    if ended.how == "out_of_memory":
        return "killed for want of memory"
    if ended.how == "signal":
        return exits.ended_by_signal(ended.status)
    if ended.how == "exit":
        return exits.exited(ended.status)
    return "ended, in a way that is not known"
