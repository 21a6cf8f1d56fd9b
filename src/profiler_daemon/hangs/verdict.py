"""From the snapshots of one job's ranks, to whether it is hung and on whom."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from profiler_daemon.hangs.activity import Activity, activity_of
from profiler_daemon.hangs.collectives import Wait, Waits, fewest, find_waits
from profiler_daemon.hangs.model import Snapshot
from profiler_daemon.places import Place
from profiler_daemon.units import rough_duration

_MOST_RANGES = 6
_ALL_RANKS = "Every rank must call the same collectives in the same order."
_NETWORK = "Look at the network and the GPUs: `dmesg` for Xid errors, and NCCL_DEBUG=INFO."

_ByRank = dict[int, tuple[Snapshot, Activity]]


@dataclass
class Verdict:
    is_hung: bool
    title: str
    headline: str = ""
    evidence: list[str] = field(default_factory=list)
    advice: str = ""
    ranks: list[int] = field(default_factory=list)  # Those that the others wait for.
    places: list[Place] = field(default_factory=list)
    subject: Snapshot | None = None

    @property
    def message(self) -> str:
        return " ".join([f"{self.title}.", *self.evidence, self.advice]).rstrip()


def named(ranks: Iterable[int]) -> str:
    """As in "ranks 0, 2-7 and 9"."""
    ranks = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    parts = [part for run in runs for part in ([f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run))]
    if len(parts) > _MOST_RANGES:
        return f"{len(ranks):,} ranks from {ranks[0]} to {ranks[-1]}"
    return f"rank{'s' * (len(ranks) > 1)} " + " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _verb(ranks: Sequence[int], one: str, several: str) -> str:
    return f"{named(ranks)} {one if len(ranks) == 1 else several}"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _own_place(rank: int | None, by_rank: _ByRank) -> list[Place]:
    """Where its stepping thread is. Empty if only its collectives are known, or it is at work."""
    return by_rank[rank][1].places[-1:] if rank is not None and rank in by_rank else []


def _at(places: list[Place]) -> str:
    return "".join(f", at {place}" for place in places)


def judge(job: Sequence[Snapshot]) -> Verdict:
    seen = [(each, activity_of(each)) for each in job if each.stepping]
    # A stopped rank holds up the others from the first moment.
    moving = [(each, activity) for each, activity in seen if not activity.is_stuck]
    if moving and not any(activity.is_stopped for _, activity in seen):
        each, activity = min(moving, key=lambda pair: pair[1].is_in_collective)
        steps = "" if each.steps is not None else ". It is not attached, so nothing says whether it makes steps"
        return Verdict(False, f"{each.label} {activity.doing}{steps}", subject=each)
    waits = find_waits({each.rank: each.collectives for each in job if each.collectives and each.rank is not None})
    if not seen and not waits.stuck:
        return Verdict(False, job[0].trouble or "no rank has a collective under way", subject=job[0])
    verdict = _of_ranks(seen, waits) if len(job) > 1 or waits.stuck else _of_one(*seen[0])
    verdict.subject, verdict.headline = verdict.subject or job[0], _headline([each for each, _ in seen])
    verdict.title = f"Hung: {verdict.title}"
    return verdict


def _headline(ranks: list[Snapshot]) -> str:
    if not (attached := [each for each in ranks if each.steps is not None]):
        return "now" if ranks else "when the dumps were written"
    last = min(each.steps or 0 for each in attached)
    since = f"after step {last - 1:,}" if last else "from its start"
    return (
        f"no step for {rough_duration(min(each.idle for each in attached))}, {since}"
        + ", until it ended" * attached[0].has_ended
    )


def _of_one(rank: Snapshot, activity: Activity) -> Verdict:
    ranks = [] if rank.rank is None or activity.is_in_collective else [rank.rank]
    title = f"{rank.label} {activity.doing}"
    return Verdict(True, title, "", list(activity.evidence), activity.advice, ranks, list(activity.places), rank)


def _of_ranks(seen: list[tuple[Snapshot, Activity]], waits: Waits) -> Verdict:
    by_rank = {each.rank or 0: (each, activity) for each, activity in seen}
    waiting = waits.stuck | {
        rank for rank, (each, activity) in by_rank.items() if activity.is_in_collective and not each.collectives
    }
    causes = [rank for rank, (_, activity) in by_rank.items() if activity.is_stopped]
    if not causes and waits.mismatch:
        return _of_calls("the ranks have called different collectives", waits.mismatch, by_rank)
    causes = causes or waits.causes
    if not causes and waits.circle:
        return _of_calls("the ranks wait for each other", waits.circle, by_rank)
    outside = [rank for rank, (_, activity) in by_rank.items() if rank not in waiting and not activity.is_in_collective]
    stacks = [each.stepping and each.stepping.frames for each, _ in seen]
    odd = [seen[index][0].rank or 0 for index in fewest(stacks)] if seen else []
    causes = causes or (outside if len(outside) < len(seen) else []) or (odd if not waits.unknown else [])
    if causes:
        return _of_causes(causes, by_rank, waits)
    if outside:
        verdict = _of_causes(outside, by_rank, waits)
        verdict.ranks = [] if len(outside) > 1 else outside
        return verdict
    return _of_none(by_rank, waits)


def _of_causes(causes: list[int], by_rank: _ByRank, waits: Waits) -> Verdict:
    kinds: dict[str, list[int]] = {}
    for rank in (each for each in causes if each in by_rank):
        kinds.setdefault(by_rank[rank][1].doing, []).append(rank)
    if kinds:
        first, *others = kinds.values()
        verdict = _of_one(*by_rank[first[0]])
        verdict.evidence += (
            [_sentence(f"so {'is' if len(first) == 2 else 'are'} {named(first[1:])}")] if first[1:] else []
        )
        verdict.evidence += [_sentence(f"{named(each[:1])} {by_rank[each[0]][1].doing}") for each in others[:3]]
    else:
        advice = "Look at the logs and the GPUs of those ranks: they were stuck, or had failed, before that call."
        verdict = Verdict(True, f"the others wait for {named(causes)}", advice=advice)
    verdict.ranks, them = sorted(causes), "it" if len(causes) == 1 else "them"
    waiters = sorted((by_rank.keys() | waits.stuck) - set(causes))
    if wait := next(iter(waits.direct), waits.common):
        direct = [each for each in wait.waiters if each not in causes] or waiters
        at = _at(_own_place(direct[0], by_rank)) if direct else ""
        verdict.evidence += [_sentence(f"{_verb(direct, 'waits', 'wait')} for {them} in {wait}{at}")] if direct else []
        if rest := sorted(set(waiters) - set(direct)):
            verdict.evidence.append(_sentence(f"{_verb(rest, 'is', 'are')} stuck too"))
    elif waiters := [each for each in waiters if each in by_rank]:
        so = f", and so {'does' if len(waiters) == 2 else 'do'} {named(waiters[1:])}" if waiters[1:] else ""
        verdict.evidence.append(_sentence(f"{named(waiters[:1])} {by_rank[waiters[0]][1].doing}{so}"))
    if waiters and kinds and not by_rank[next(iter(kinds.values()))[0]][1].is_stopped:
        verdict.advice = f"{verdict.advice} {_ALL_RANKS}"
    return verdict


def _of_calls(title: str, calls: list[Wait], by_rank: _ByRank) -> Verdict:
    verdict = Verdict(True, title, advice=_ALL_RANKS)
    has_sizes = len({each.call.operation for each in calls}) == 1 and not calls[0].awaited
    for each in sorted(calls, key=lambda each: len(each.waiters))[:4]:
        places, sizes = _own_place(each.waiters[0], by_rank), f" on sizes {each.call.sizes}" * has_sizes
        verdict.evidence.append(_sentence(f"{_verb(each.waiters, 'is', 'are')} in {each}{sizes}{_at(places)}"))
        verdict.places += places
    most = max(len(each.waiters) for each in calls)
    verdict.ranks = sorted({rank for each in calls if len(each.waiters) < most for rank in each.waiters})
    verdict.ranks = verdict.ranks or sorted({rank for each in calls for rank in each.waiters})
    return verdict


def _of_none(by_rank: _ByRank, waits: Waits) -> Verdict:
    """Every rank that is here waits."""
    places = _own_place(next(iter(by_rank), None), by_rank)
    if waits.common:
        title = f"{_verb(waits.common.waiters, 'waits', 'wait')} in {waits.common}{_at(places)}"
    elif by_rank:
        title = f"every rank here {next(iter(by_rank.values()))[1].doing}"
    else:
        title = f"{_verb(sorted(waits.stuck), 'waits', 'wait')} in a send or a receive"
    if not waits.unknown:
        advice = _NETWORK if waits.common else f"If the job has other hosts, use `fleet stacks`. {_NETWORK}"
        return Verdict(True, title, evidence=["No rank that is known lags behind."], advice=advice, places=places)
    evidence = [f"Nothing is known of {named(waits.unknown)}, which they may be waiting for."]
    advice = (
        "Use `fleet stacks` to see other hosts." if by_rank else "A rank that is stuck or dead often writes no dump."
    )
    return Verdict(True, title, evidence=evidence, advice=advice, ranks=waits.unknown, places=places)
