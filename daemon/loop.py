"""An epoll loop with timers. asyncio would cost 3 MB more, and twice as much for each wake-up."""

import contextlib
import heapq
import itertools
import logging
import os
import select
from collections import deque
from collections.abc import Callable

from profiler_daemon import clock
from profiler_daemon.units import SECOND

Callback = Callable[[], None]
log = logging.getLogger(__name__)


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback
        self.period = 0  # Set it to repeat. It keeps to its beat, and one that is missed is skipped.

    def cancel(self) -> None:
        self.callback = None


class Loop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._timers: list[tuple[int, int, Timer]] = []
        self._order = itertools.count()
        self._posted: deque[Callback] = deque()
        self._running = True
        self._wake_read, self.wake_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(self._wake_read, select.EPOLLIN, self._woken)

    def watch(self, fd: int, events: int, handler: Callable[[int], None]) -> None:
        (self._epoll.modify if fd in self._handlers else self._epoll.register)(fd, events)
        self._handlers[fd] = handler

    def watch_edges(self, fd: int, callback: Callback) -> None:
        """Call once for each change, so that a descriptor that has hung up does not spin the loop."""
        self.watch(fd, select.EPOLLIN | select.EPOLLET, lambda _: callback())

    def unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._epoll.unregister(fd)

    def call_at(self, time: int, callback: Callback) -> Timer:
        timer = Timer(callback)
        if len(self._timers) % 1024 == 1023:  # Cancelled timers of long intervals would pile up.
            self._timers = sorted(entry for entry in self._timers if entry[2].callback)
        heapq.heappush(self._timers, (time, next(self._order), timer))
        return timer

    def call_later(self, delay: int, callback: Callback) -> Timer:
        return self.call_at(clock.now() + delay, callback)

    def soon(self, callback: Callback) -> None:
        """Run `callback` before the loop next sleeps."""
        self._posted.append(callback)

    def post(self, callback: Callback, wake: bool = True) -> None:
        """Run `callback` in the loop, at once or when it next wakes. Safe from other threads and signal handlers."""
        self._posted.append(callback)
        if wake:
            with contextlib.suppress(BlockingIOError):
                os.write(self.wake_fd, b"\0")

    def stop(self) -> None:
        self._running = False

    def close(self) -> None:
        self._epoll.close()
        os.close(self._wake_read)
        os.close(self.wake_fd)

    def run(self) -> None:
        # After a sleep the caches are cold, and each call here costs microseconds. So it makes few.
        while self._run_posted() if self._posted else self._running:
            timers = self._timers
            while timers and timers[0][2].callback is None:
                heapq.heappop(timers)
            wait = (timers[0][0] - clock.now()) / SECOND if timers else None
            ready = self._epoll.poll(0 if wait and wait < 0 else wait, 256)
            if self._posted:
                self._run_posted()
            for fd, events in ready:
                if handler := self._handlers.get(fd):
                    self._guard(handler, events)
            now = clock.now()
            while self._timers and self._timers[0][0] <= now:
                due, order, timer = heapq.heappop(self._timers)
                if timer.callback:
                    self._guard(timer.callback)
                    if period := timer.period:
                        heapq.heappush(self._timers, (now + period - (now - due) % period, order, timer))

    def _woken(self, _: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._wake_read, 4096)

    def _run_posted(self) -> bool:
        while self._posted:
            self._guard(self._posted.popleft())
        return self._running

    @staticmethod
    def _guard(callback: Callable[..., None], *arguments: int) -> None:
        try:
            callback(*arguments)
        except Exception:
            log.exception("unexpected error; the daemon carries on")
