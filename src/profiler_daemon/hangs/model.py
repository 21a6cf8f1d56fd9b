"""One rank at one time: its threads, its children and its collectives. Times are nanoseconds."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from profiler_daemon import packing
from profiler_daemon.jobs import OWN_THREADS
from profiler_daemon.places import Place, begins_child, is_library
from profiler_daemon.pods import Pod
from profiler_daemon.records import Record
from profiler_daemon.units import MIB

_MOST_BYTES = 16 * MIB


class Thread(Struct, gc=False):
    tid: int
    frames: tuple[Place, ...]  # The innermost first.
    state: str  # One of STACK_STATES.
    name: str = ""
    holds_gil: bool = False
    kernel_function: str = ""
    is_moving: bool = False
    running: float = 0  # The share of its samples.

    @property
    def stack(self) -> tuple[Place, ...]:
        """Its frames, less a forked worker's parent's."""
        for depth, each in enumerate(self.frames):
            if begins_child(each):
                return self.frames[: depth + 1]
        return self.frames

    @property
    def own_place(self) -> Place | None:
        """The innermost frame of the user's own code."""
        return next((each for each in self.stack if not is_library(each.file)), None)

    @property
    def place(self) -> Place | None:
        return self.own_place or next(iter(self.frames), None)

    @property
    def is_ours(self) -> bool:
        """Its name is not known if the job has had no time to say it."""
        is_started = len(self.frames) > 3 and self.frames[-1].file.endswith("threading.py")
        return self.name.startswith(OWN_THREADS) or (is_started and "profiler_daemon/client/" in self.frames[-4].file)


class Process(Struct, gc=False):
    pid: int
    parent: int = 0
    name: str = ""
    is_stopped: bool = False
    busy: float = 0  # Cores.
    status: Annotated[int, Meta(ge=0, lt=1 << 31)] | None = None  # A zombie's, as waitpid gives it.
    was_forked_with_threads: bool = False
    threads: list[Thread] = []
    unread: str = ""  # Why a Python has no threads here.


class RankRange(Struct):
    first: int
    count: int


class Group(Struct):
    title: str
    ranks: list[int] | RankRange
    reached: int  # The number of the last collective that this rank has called in it, or 0 if none is recorded.

    @property
    def members(self) -> Sequence[int]:
        ranks = self.ranks
        return range(ranks.first, ranks.first + min(ranks.count, 1 << 20)) if isinstance(ranks, RankRange) else ranks


class Pending(Struct):
    group: str
    operation: str
    number: int
    peer: int | None = None  # Of a send or a receive: the other's index in the group.
    sizes: str = ""


class Collectives(Struct):
    groups: dict[str, Group]
    pending: list[Pending]  # The oldest first.


class Snapshot(Struct):
    """That of a Flight Recorder's dump has only a rank and collectives."""

    processes: list[Process] = []  # The rank's own first.
    thread: int = 0  # The stepping one.
    steps: int | None = None  # None if it is not attached.
    usual: int = 0
    longest: int = 0
    idle: int = 0  # Since its last step.
    still: int = 0  # How long the stepping thread has been in one place.
    silent: int = 0  # Since a thread of ours last got the GIL.
    gone: list[tuple[int, int]] = []  # The children that ended last: a pid, and how long ago.
    collectives: Collectives | None = None
    has_ended: bool = False  # It is made from a journal's last samples.
    # The daemon adds these.
    key: str = ""  # It names the process across hosts.
    host: str = ""
    pid: int | None = None
    job: str | None = None
    rank: int | None = None
    in_pod: Pod | None = None
    time: int = 0  # Unix.
    trouble: str = ""  # Why it has no processes.

    @property
    def stepping(self) -> Thread | None:
        threads = self.processes[0].threads if self.processes else []
        return next((each for each in threads if each.tid == self.thread), next(iter(threads), None))

    @property
    def label(self) -> str:
        return f"pid {self.pid}" if self.rank is None else f"rank {self.rank}"


_decoder = msgspec.msgpack.Decoder(Snapshot)


def unpack(data: bytes) -> Snapshot:
    """Raises ValueError."""
    return packing.unpack(data, _decoder, _MOST_BYTES)


def from_record(record: Record) -> Snapshot:
    """Of the daemon's `snapshot` record."""
    try:
        found = unpack(record["data"]) if record["data"] else Snapshot(trouble=record["trouble"])
    except ValueError as error:
        found = Snapshot(trouble=f"its watcher sent something that cannot be read: {error}.")
    found.in_pod = msgspec.convert(record.get("in_pod"), Pod | None)
    return msgspec.structs.replace(
        found, **{name: record[name] for name in ("key", "host", "pid", "job", "rank", "time")}
    )


def by_job(snapshots: Sequence[Snapshot]) -> list[list[Snapshot]]:
    """Each list holds a rank once. A process with no rank is alone."""
    jobs: dict[object, list[dict[object, Snapshot]]] = {}
    for each in snapshots:
        attempts = jobs.setdefault(id(each) if each.rank is None else each.job, [])
        if not (free := [ranks for ranks in attempts if each.rank not in ranks]):
            attempts += (free := [{}])
        free[0][each.rank] = each
    return [sorted(ranks.values(), key=lambda each: each.rank or 0) for each in jobs.values() for ranks in each]
