"""Runs a subscription's follower on its user's thread, and hands what it emits to the daemon's loop, in order."""

import functools
import logging
import queue
from collections.abc import Callable
from typing import TypeVar

from profiler_daemon import clock
from profiler_daemon.collectors.base import Cost, Emit, Follower
from profiler_daemon.collectors.processes import Tenant
from profiler_daemon.daemon.follower_threads import FollowerThreads
from profiler_daemon.daemon.following import Following
from profiler_daemon.daemon.loop import Callback, Loop, Timer
from profiler_daemon.daemon.sources.base import Progress, clock_packet
from profiler_daemon.records import Packet
from profiler_daemon.units import MIB, MILLISECOND

log = logging.getLogger(__name__)
T = TypeVar("T")

_SPARE_AGE = 50 * MILLISECOND  # Asking the daemon's loop for each of a thousand threads would be slow.
_BATCH = 64  # Items that the daemon's loop takes in one go.
_MOST_WAITING = MIB // 2


class ThreadedFollower:
    def __init__(
        self, loop: Loop, threads: FollowerThreads, tenant: Tenant, emit: Emit, spare: Callable[[], Cost]
    ) -> None:
        """`emit` and `spare` are called in `loop`."""
        self._loop, self._emit, self._spare = loop, emit, spare
        self.own_loop = threads.acquire(tenant)
        self._release = functools.partial(threads.release, tenant)
        self._is_closing = self._is_abandoned = False
        # These belong to the follower's thread.
        self._is_opening = True
        self._waiting_bytes = 0  # Posted since the daemon's loop was last woken.
        self._follower: Follower | None = None
        self._timer: Timer | None = None
        self._pending: list[Packet | Callback] = []
        self._allowed, self._allowed_until = Cost(), 0

    # From the daemon's loop.

    def start(
        self,
        make: Callable[[], Follower],
        interval: int,
        report: Callable[[Progress], None],
        failed: Callable[[], None],
    ) -> None:
        self._interval, self._report, self._failed = interval, report, failed
        self.own_loop.post(functools.partial(self._open, make))

    def finish(self) -> None:
        """Emit the last records, close, and report the last progress."""
        self._is_closing = True
        self.own_loop.post(functools.partial(self._close, finish=True))

    def close(self) -> None:
        """Nothing more is emitted or called."""
        self._is_abandoned = True
        if not self._is_closing:
            self._is_closing = True
            self.own_loop.post(self._close)

    def cost(self) -> Cost:
        follower = self._follower
        return follower.cost() if follower else Cost()

    def _deliver(self, items: list[Packet | Callback]) -> None:
        for item in items:
            if self._is_abandoned:
                return
            if isinstance(item, Packet):
                self._emit(item)
            else:
                item()

    # From the follower's thread.

    def hand_over(self, item: Packet | Callback) -> None:
        """Have the daemon's loop emit a packet, or make a call."""
        if not self._pending:
            self.own_loop.soon(self._flush)
        self._pending.append(item)
        if len(self._pending) >= _BATCH:
            self._flush()
            # Python holds the GIL while it maps a ring, so pause here to let the daemon's loop run.
            if self._is_opening:
                self._ask(lambda: None)

    def spare(self) -> Cost:
        """How much more its user's followers may hold."""
        held = self.cost()
        if clock.now() >= self._allowed_until:
            self._allowed = Cost(*map(int.__add__, self._ask(self._spare) or Cost(), held))
            self._allowed_until = clock.now() + _SPARE_AGE
        return Cost(*map(int.__sub__, self._allowed, held))

    def _ask(self, question: Callable[[], T]) -> T | None:
        """Wait for the daemon's loop to call it. None if it raised."""
        answers: queue.SimpleQueue[T | None] = queue.SimpleQueue()
        self._loop.post(lambda: answers.put(question()), wake=False)
        self._loop.post(lambda: answers.put(None))
        return answers.get()

    def _flush(self) -> None:
        items, self._pending = self._pending, []
        if items:
            # Packets alone can wait for the call that reports the next poll.
            self._waiting_bytes += sum(len(each.data) if isinstance(each, Packet) else _MOST_WAITING for each in items)
            wake = self._waiting_bytes >= _MOST_WAITING
            self._waiting_bytes *= not wake
            self._loop.post(functools.partial(self._deliver, items), wake)
        follower, timer = self._follower, self._timer
        if isinstance(follower, Following) and timer and timer.period > follower.next_period:
            timer.cancel()  # A thread came or went, so the next poll cannot wait.
            self._timer = self.own_loop.call_later(follower.next_period, self._tick)
            self._timer.period = follower.next_period

    def _open(self, make: Callable[[], Follower]) -> None:
        if self._is_abandoned:
            return
        self._timer = self.own_loop.call_later(0, self._tick)
        try:
            self._follower = make()
            self.hand_over(functools.partial(self._report, self._poll()))
        except Exception:
            log.exception("cannot open a follower")
            self._timer.cancel()
            self.hand_over(self._failed)
        self._is_opening = False
        self._allowed_until = 0  # It did not count what the follower took while it was opening.
        self._flush()  # Another follower may be waiting to open, which is slow.

    def _tick(self) -> None:
        if not (isinstance(self._follower, Following) and self._follower.gather()):
            self.hand_over(functools.partial(self._report, self._poll()))

    def _poll(self, final: bool = False) -> Progress:
        pair, follower = clock_packet(), self._follower
        assert self._timer
        self._timer.period = self._interval
        if follower:
            follower.poll(final)
        if not isinstance(follower, Following):
            return Progress(pair)
        self._timer.period, tree = follower.next_period, follower.tree
        has_exited = not tree.threads and not tree.has_processes()
        return Progress(pair, frozenset(tree.processes.values()), not follower.reads_proc, has_exited)

    def _close(self, *, finish: bool = False) -> None:
        last = Progress(clock_packet())
        try:
            if finish and self._timer:
                last = self._poll(final=True)
                self._flush()
        finally:
            follower, self._follower = self._follower, None
            if self._timer:
                self._timer.cancel()
            try:
                if follower:
                    follower.close()
            finally:
                if finish:
                    self.hand_over(functools.partial(self._report, last._replace(is_last=True)))
                self._flush()
                self._loop.post(self._release)
