"""Runs the eBPF process while any subscription wants it, and hands each its batches."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from profiler_daemon import clock
from profiler_daemon.backoff import Backoff
from profiler_daemon.collectors.base import Roots
from profiler_daemon.daemon.background import Background
from profiler_daemon.daemon.collector_scheduler import TURNED_OFF
from profiler_daemon.daemon.loop import Loop, Timer
from profiler_daemon.errors import describe
from profiler_daemon.records import Record
from profiler_daemon.units import MILLISECOND, MINUTE, SECOND

if TYPE_CHECKING:  # A resting daemon imports none of it.
    from profiler_daemon.collectors.ebpf.batch import Batch
    from profiler_daemon.collectors.ebpf.child_process import ChildProcess
    from profiler_daemon.collectors.ebpf.feed import Feed
    from profiler_daemon.collectors.ebpf.probe import Compilation, Probe

NAME = "ebpf"
# The longest that a job is kept waiting for the program to be loaded, and to be compiled.
_LOAD_WAIT = 400 * MILLISECOND
_COMPILE_WAIT = 3 * SECOND
_EXIT_WAIT = 500 * MILLISECOND

log = logging.getLogger(__name__)


def _find_missing(roots: Roots) -> str:
    try:
        from profiler_daemon.collectors.ebpf import access

        return access.why_unavailable(roots) or ""
    except (OSError, KeyError) as error:  # No descriptor is left, or a sandbox hides parts of /proc.
        return f"it could not be checked: {describe(error)}."


class EbpfService:
    def __init__(self, loop: Loop, roots: Roots) -> None:
        self._loop, self._roots = loop, roots
        self._is_enabled = True
        self._missing: str | None = None  # Why eBPF cannot run here: empty if it can, None until the first check.
        self._background = Background(loop, "find bcc")
        self._probe: Probe | None = None
        self._compilation: Compilation | None = None  # Runs on after its subscription, which may be too short for it.
        self._compile_began = 0
        self._folder = ""
        self._program = b""  # Also kept here, in case the folder is not writable.
        self._held: dict[Feed, tuple[Timer, Callable[[], None]]] = {}
        self._dying: list[threading.Thread] = []  # Each is killing its process.
        self._feeds: dict[Feed, int | None] = {}  # With the serial from which batches hold its threads.
        self._finishing: dict[Feed, tuple[int, Callable[[], None]]] = {}
        self.failure = ""
        self._failures = self._retry_at = self._started = 0
        self._backoff = Backoff(SECOND, MINUTE)

    def configure(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        if not is_enabled:
            self._stop(TURNED_OFF, clock.now())

    def why_not(self) -> str | None:
        """For a new subscription. A reason is checked again, since the user may just have installed bcc."""
        if not self._is_enabled:
            return TURNED_OFF
        if self._missing != "":
            self._missing = _find_missing(self._roots)
        return self._missing or None

    def refresh(self, done: Callable[[], None]) -> None:
        """Bring `status` up to date and call `done`. That searches the disk for bcc, so it runs off the loop."""

        def checked(result: Callable[[], str]) -> None:
            try:
                self._missing = result()
            finally:
                done()

        if self._is_enabled:
            self._background.run(lambda: _find_missing(self._roots), checked)
        else:
            done()

    def status(self) -> Record:
        """As of the last check."""
        if not self._is_enabled:
            return {"state": "off", "reason": TURNED_OFF}
        if reason := self.why_not() if self._missing is None else self._missing:
            return {"state": "unavailable", "reason": reason}
        state = "failed" if self.failure else "ok"
        return {"state": state, "reason": self.failure or None, "unavailable": {}, "failures": self._failures}

    def add(self, feed: "Feed", folder: Path) -> None:
        """`folder` keeps the compiled program."""
        self._feeds[feed], self._folder = None, str(folder.absolute())
        self._order()
        self._loop.call_later(0, self._start)  # A capture's order to its job goes out first.

    def hold(self, feed: "Feed", done: Callable[[], None]) -> bool:
        """Whether `done` will be called, once the feed's threads are watched or that has taken too long."""
        since = clock.now()
        if since < self._retry_at:
            return False

        def extend() -> None:
            if self._compilation or self._compile_began >= since:
                # Count from the compilation's start, so that a later subscription does not wait 3 s again.
                deadline = min(since, self._compile_began) + _COMPILE_WAIT
                self._held[feed] = (self._loop.call_at(deadline, lambda: self.release(feed)), done)
            else:
                self.release(feed)

        self._held[feed] = (self._loop.call_later(_LOAD_WAIT, extend), done)
        return True

    def release(self, feed: "Feed", *, tell: bool = True) -> None:
        """Stop delaying the feed's job for eBPF's start-up."""
        if feed in self._held:
            timer, done = self._held.pop(feed)
            timer.cancel()
            self._give_way()
            if tell:
                done()

    def poll(self, feed: "Feed") -> None:
        """After each poll of the feed's follower."""
        feed.flush()
        if feed.has_changed:
            self._order()

    def finish(self, feed: "Feed", done: Callable[[], None]) -> bool:
        """Whether `done` will be called, once the feed's last events are sent."""
        if serial := self._order():
            self._finishing[feed] = (serial, done)
        return bool(serial)

    def remove(self, feed: "Feed") -> None:
        self._finishing.pop(feed, None)
        self._feeds.pop(feed, None)
        self.release(feed, tell=False)
        if self._feeds:
            self._order()
        else:
            self._close_probe()

    def tick(self) -> None:
        self._dying = [thread for thread in self._dying if thread.is_alive()]
        if self._probe:
            self._probe.check()
        if self._compilation:
            self._compilation.check()
        self._start()

    def close(self) -> None:
        """When the daemon exits. A compiler that was not killed by then would outlive it."""
        self._close_probe()
        self._close_compilation()
        deadline = clock.now() + _EXIT_WAIT
        for thread in self._dying:
            thread.join(max(0, deadline - clock.now()) / SECOND)

    def _close_probe(self) -> None:
        if self._probe:
            self._end(self._probe.process)
        self._probe = None

    def _close_compilation(self) -> None:
        if self._compilation:
            self._end(self._compilation.process)
        self._compilation = None

    def _end(self, process: "ChildProcess") -> None:
        process.close()
        self._dying.append(process.supervisor.thread)

    def _start(self) -> None:
        if self._probe or not self._feeds or not self._is_enabled or clock.now() < self._retry_at:
            return
        self._started = clock.now()
        try:
            from profiler_daemon.collectors.ebpf.probe import Probe

            self._probe = Probe(self._folder, self._loop, self._deliver, self._fail, self._compile)
            self._probe.offer(self._program)
        except OSError as error:
            self._fail(f"it could not be started ({describe(error)})")

    def _compile(self) -> None:
        from profiler_daemon.collectors.ebpf.probe import Compilation

        if self._compilation:
            return
        try:
            self._compilation = Compilation(self._folder, self._loop, self._compiled, self._fail)
        except OSError as error:
            self._fail(f"it could not be started ({describe(error)})")
        else:
            self._compile_began = clock.now()
            self._give_way()

    def _compiled(self, program: bytes) -> None:
        self._program = program
        self._close_compilation()
        if self._probe and self._probe.needs_program:
            self._probe.offer(program)
        elif self._probe and not self._probe.is_ready:  # It may be about to ask for another compilation.
            self._close_probe()
            self._start()

    def _give_way(self) -> None:
        if self._compilation and not self._held:
            self._compilation.give_way()

    def _order(self) -> int | None:
        if not (self._probe and self._probe.is_ready):
            return None
        serial = self._probe.follow(set().union(*(feed.tids for feed in self._feeds)))
        for feed, since in self._feeds.items():
            feed.has_changed, self._feeds[feed] = False, since or serial
        return serial

    def _deliver(self, batch: "Batch") -> None:
        self.failure = ""
        if None in self._feeds.values():
            self._order()
        for feed, since in list(self._feeds.items()):
            if since and batch.serial >= since:
                feed.take(batch)
                self.release(feed)
        for feed, (serial, done) in list(self._finishing.items()):
            if batch.serial >= serial and feed in self._finishing:
                del self._finishing[feed]
                feed.flush()
                done()

    def _fail(self, how: str) -> None:
        now = clock.now()
        if now - self._started > MINUTE:
            self._backoff.reset()
        self._retry_at = now + self._backoff.next_delay()
        self.failure, self._failures = f"the eBPF process failed: {how}. See the daemon's log.", self._failures + 1
        log.warning("the eBPF process failed: %s", how)
        self._stop(self.failure, self._retry_at)

    def _stop(self, reason: str, until: int) -> None:
        self._close_probe()
        self._close_compilation()
        for feed in list(self._feeds):
            feed.interrupt(reason, until)
            self._feeds[feed] = None
            self.release(feed)
