"""Ranks that were picked together are one job, though bare pods, or a leader's and its workers' Jobs, share no id."""

from collections.abc import Iterable, Sequence

from profiler_daemon.records import Record


def need_one_id(ranks: Iterable[tuple[str, int | None]]) -> bool:
    """Of each process's job id and rank. If two ids have the same rank, they are two jobs after all."""
    ranked = {(job, rank) for job, rank in ranks if rank is not None}
    ids, numbers = {job for job, _ in ranked}, {rank for _, rank in ranked}
    return len(numbers) == len(ranked) > 1 and (len(ids) > 1 or ids == {""})


def join_records(found: Sequence[Record], group: str | None) -> None:
    """Gives daemons' `rank` and `snapshot` records the id `group`, if they need it."""
    ranked = [each for each in found if each["type"] in ("rank", "snapshot") and each["rank"] is not None]
    if group and need_one_id((each["job"] or "", each["rank"]) for each in ranked):
        for each in ranked:
            each["job"] = group
