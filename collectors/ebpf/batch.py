"""What the eBPF process and the daemon tell each other, as msgpack arrays."""

from typing import NamedTuple

from profiler_daemon.units import MILLISECOND

PERIOD = 500 * MILLISECOND  # The longest time between two batches. A ring that is filling up is read sooner.
USER_TASK, KERNEL_TASK = 1, 2


class Order(NamedTuple):
    """It is answered at once, with a batch."""

    serial: int
    follow: list[int]
    forget: list[int]


class Who(NamedTuple):
    """Ids are in the daemon's pid namespace, and 0 outside it."""

    kind: int
    pid: int
    tid: int
    name: str


class Seen(NamedTuple):
    """Of one thread. Times are packed int64, in order."""

    wake_times: bytes
    reasons: bytes
    wakers: list[tuple[Who, bytes]]
    holders: list[tuple[Who, bytes]]
    block_io: list[tuple[int, int]]  # When each was queued, and when it completed.
    missed: list[tuple[int, int]]  # Sleeps whose wake-up was not seen: when each began, and by when it had ended.


class Batch(NamedTuple):
    serial: int  # Of the last order that was carried out.
    start: int
    end: int
    drops: int
    threads: dict[int, Seen]
