"""Which ranks the others wait for, by the numbers of their collectives.

A rank waits for the members of a group that have not called a collective that it has. Those that are waited for, and
wait for nobody themselves, are the cause. A GPU runs its queue late, so being in a collective is not yet waiting.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from profiler_daemon.hangs.model import Collectives, Group, Pending

_OPPOSITES = {"send": "recv", "recv": "send"}
_SAME_SIZE = ("all_reduce", "allreduce", "broadcast")


class Wait(NamedTuple):
    waiters: list[int]
    awaited: list[int]
    call: Pending  # The first that the awaited have not made.
    group: Group

    def __str__(self) -> str:
        name = "the default group" if self.group.title == "default_pg" else f"group {self.call.group}"
        title = f", {self.group.title}" * (self.group.title not in ("default_pg", "undefined", ""))
        number = f"collective {self.call.number:,} of " * (self.call.peer is None)
        return f"{self.call.operation} ({number}{name}{title})"


@dataclass
class Waits:
    direct: list[Wait] = field(default_factory=list)  # For the `causes`. That with the most waiters comes first.
    causes: list[int] = field(default_factory=list)
    stuck: set[int] = field(default_factory=set)  # All that have a collective under way.
    unknown: list[int] = field(default_factory=list)  # Members of a group that is stuck, of whom nothing is known.
    circle: list[Wait] = field(default_factory=list)  # If everyone who is waited for waits too.
    mismatch: list[Wait] = field(default_factory=list)  # Different calls under one number, the commonest first.
    common: Wait | None = None  # What most are in.


def find_waits(ranks: Mapping[int, Collectives]) -> Waits:
    groups = {name: group for each in ranks.values() for name, group in each.groups.items() if group.members}
    pending: dict[str, dict[int, list[Pending]]] = {}
    for rank, each in ranks.items():
        for call in each.pending:
            pending.setdefault(call.group, {}).setdefault(rank, []).append(call)
    found, waits, unknown = Waits(stuck={rank for each in pending.values() for rank in each}), list[Wait](), set[int]()
    for name, calls in pending.items():
        group = groups.get(name) or Group(_title(ranks, name), sorted(ranks), 0)
        reached = {rank: _reached(ranks[rank], name) for rank in group.members if rank in ranks}
        unknown.update(rank for rank in group.members if rank not in ranks)
        waits += [*_of_collectives(group, calls, reached), *_of_transfers(group, calls, reached)]
        alike = _first_calls(group, calls)
        found.mismatch = found.mismatch or (alike if len(alike) > 1 else [])
        found.common = max(
            [*filter(None, [found.common]), *alike[:1]], key=lambda each: len(each.waiters), default=None
        )
    waiting = {rank for each in waits for rank in each.waiters}
    causes = {rank for each in waits for rank in each.awaited} - waiting
    found.causes, found.unknown = sorted(causes), sorted(unknown)
    direct = [each for each in waits if not causes.isdisjoint(each.awaited)]
    found.direct = sorted(direct, key=lambda each: (-len(each.waiters), _depth(ranks, each)))
    found.circle = [] if causes else sorted(waits, key=lambda each: len(each.waiters))
    return found


def _title(ranks: Mapping[int, Collectives], name: str) -> str:
    return next((each.groups[name].title for each in ranks.values() if name in each.groups), "")


def _reached(own: Collectives, name: str) -> int:
    return own.groups[name].reached if name in own.groups else 0


def _depth(ranks: Mapping[int, Collectives], wait: Wait) -> int:
    """How far back in its first waiter's queue it is."""
    return ranks[wait.waiters[0]].pending.index(wait.call)


def _of_collectives(group: Group, calls: dict[int, list[Pending]], reached: dict[int, int]) -> Iterator[Wait]:
    least = min(reached.values(), default=0)
    beyond = {
        rank: next((each for each in own if each.peer is None and each.number > least), None)
        for rank, own in calls.items()
    }
    if waiters := sorted(rank for rank, call in beyond.items() if call):
        first = beyond[waiters[0]]
        assert first is not None
        furthest = max(reached.get(rank, 0) for rank in waiters)
        yield Wait(waiters, sorted(rank for rank, number in reached.items() if number < furthest), first, group)


def _of_transfers(group: Group, calls: dict[int, list[Pending]], known: Mapping[int, int]) -> Iterator[Wait]:
    members = group.members
    made = {
        (rank, call.operation, members[call.peer]): call
        for rank, own in calls.items()
        for call in reversed(own)
        if call.peer is not None and 0 <= call.peer < len(members)
    }
    for (rank, operation, peer), call in made.items():
        if peer in known and (peer, _OPPOSITES.get(operation), rank) not in made:
            yield Wait([rank], [peer], call, group)


def _first_calls(group: Group, calls: dict[int, list[Pending]]) -> list[Wait]:
    """The oldest collective that is under way, by how each rank called it."""
    collectives = [(rank, each) for rank, own in calls.items() for each in own if each.peer is None]
    oldest = min((each.number for _, each in collectives), default=0)
    kinds: dict[tuple[str, str], Wait] = {}
    for rank, call in {rank: each for rank, each in reversed(collectives) if each.number == oldest}.items():
        kind = call.operation, call.sizes * (call.operation in _SAME_SIZE)
        kinds.setdefault(kind, Wait([], [], call, group)).waiters.append(rank)
    return sorted(
        (each._replace(waiters=sorted(each.waiters)) for each in kinds.values()),
        key=lambda each: (-len(each.waiters), each.waiters),
    )


def fewest(keys: Sequence[object]) -> list[int]:
    """The indices of those that differ from the commonest. None if no one kind is the commonest."""
    (most, count), *others = Counter(keys).most_common(2)
    return [] if not others or others[0][1] == count else [index for index, key in enumerate(keys) if key != most]
