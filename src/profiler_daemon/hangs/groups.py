"""Threads with equal stacks, grouped."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from profiler_daemon.hangs.model import Process, Snapshot, Thread
from profiler_daemon.places import Place


class Member(NamedTuple):
    rank: Snapshot
    process: Process
    thread: Thread


@dataclass
class StackGroup:
    frames: tuple[Place, ...]
    state: str
    is_stepping: bool
    members: list[Member] = field(default_factory=list)


def group_stacks(snapshots: Sequence[Snapshot], blamed: Iterable[Place] = ()) -> list[StackGroup]:
    """The odd ones first: those at a blamed place, then the stepping threads' and the user's code, the rarest first."""
    groups: dict[object, StackGroup] = {}
    for rank in snapshots:
        stepping = rank.stepping
        for process in rank.processes:
            for thread in process.threads:
                if not thread.is_ours:
                    key = thread.stack, "stopped" if process.is_stopped else thread.state, thread is stepping
                    if (group := groups.get(key)) is None:
                        group = groups[key] = StackGroup(*key)
                    group.members.append(Member(rank, process, thread))
    first = set(blamed)

    def oddness(group: StackGroup) -> tuple[bool, bool, bool, bool, int]:
        thread = group.members[0].thread
        return (
            group.state != "stopped" or not group.is_stepping,
            thread.place not in first,
            not group.is_stepping,
            not thread.own_place,
            len(group.members),
        )

    return sorted(groups.values(), key=oddness)
