"""What a source is: something that follows one subscription's job, and emits records about it.

One source in each subscription reports `Progress`: perf, or else a plain timer. Every source is polled with it.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import msgspec

from profiler_daemon import clock
from profiler_daemon.collectors.base import Cost, Emit, Roots
from profiler_daemon.collectors.processes import Process
from profiler_daemon.collectors.tree import Tree
from profiler_daemon.config.schema import Settings
from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.ebpf_service import EbpfService
from profiler_daemon.daemon.follower_threads import FollowerThreads
from profiler_daemon.daemon.loop import Callback, Loop
from profiler_daemon.daemon.readiness import Readiness
from profiler_daemon.daemon.requests import Subscribe
from profiler_daemon.records import Packet


class Progress(NamedTuple):
    """The job's threads are known up to the time in `clock`."""

    clock: Packet
    processes: frozenset[Process] = frozenset()
    has_states: bool = False  # Whether the threads' states are being recorded.
    has_exited: bool = False
    is_last: bool = False


def clock_packet() -> Packet:
    return Packet(msgspec.msgpack.encode(clock.pair()))  # It holds no text, and this packer is quicker.


class Shared(NamedTuple):
    """What the daemon has one of, for the sources of all subscriptions."""

    loop: Loop
    roots: Roots
    threads: FollowerThreads
    ebpf: EbpfService


class Context(NamedTuple):
    """What a subscription gives its sources. Use it only on the daemon's loop."""

    request: Subscribe
    tree: Tree | None  # The job's threads and processes. None if the subscription follows no job.
    connection: Connection
    settings: Settings
    shared: Shared
    readiness: Readiness  # To delay `subscribed`, and so the job, until the source has started.
    emit: Emit
    unavailable: Callable[[dict[str, str]], None]  # Reasons, by `name` or `name.part`. Each is sent once.
    report: Callable[[Progress], None]
    spare: Callable[[], Cost]  # How much more this user's sources may hold.


class Source:
    """Every method runs on the daemon's loop and must not block. Override those that the source needs."""

    name: ClassVar[str]
    replaces: ClassVar[tuple[str, ...]] = ()  # Shared collectors that the subscription then does without.

    def __init__(self, context: Context) -> None:
        """May raise `RefusedError`. It acquires nothing, since `close` may never be called."""
        self.context = context

    @classmethod
    def is_wanted(cls, context: Context) -> bool:
        """By default, whenever a job is followed and the request's `collectors` do not leave this source out."""
        return context.tree is not None and context.request.wants(cls.name)

    def open(self) -> None:
        """Start. The tree has no threads yet, so a listener that is added now hears of each."""

    def poll(self, progress: Progress) -> None:
        """Called once the tree is up to date, and before the client is sent that progress's clock."""

    def hurry(self) -> None:
        """The job is already running, so stop delaying `subscribed`."""

    def finish(self, done: Callback) -> None:
        """Emit the last records and call `done`, within 200 ms of the last `poll`, which is still to come."""
        done()

    def time_out(self, end: int) -> None:
        """`done` was not called in time. Emit a gap for what is missing up to `end`."""

    def cost(self) -> Cost:
        return Cost()

    def close(self) -> None:
        """Release everything, and emit nothing. It may be called twice, or without `open`."""
