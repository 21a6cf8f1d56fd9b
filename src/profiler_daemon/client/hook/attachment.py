"""`attach` and `step`: the one hook of this process."""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from profiler_daemon.client import torch_version
from profiler_daemon.client.hook import torch_watch
from profiler_daemon.client.hook.capture import BUSY, Capture, Edge, check_order
from profiler_daemon.client.hook.daemon_client import DaemonClient
from profiler_daemon.client.hook.meter import Meter
from profiler_daemon.client.hook.optimizers import MainOptimizer
from profiler_daemon.client.hook.other_profilers import OtherProfilers
from profiler_daemon.client.hook.outlet import Outlet
from profiler_daemon.client.hook.planned_captures import CallCapture
from profiler_daemon.client.hook.site.import_watch import when_imported
from profiler_daemon.client.hook.watcher_link import WatcherLink
from profiler_daemon.client.job_signals import hold_exceptions, is_own
from profiler_daemon.errors import describe, warn_quietly
from profiler_daemon.records import Record
from profiler_daemon.units import SECOND

if TYPE_CHECKING:
    from profiler_daemon.client.hook.session import Session

T = TypeVar("T")


class Hook:
    """A forked child starts afresh, and attaches when it first steps, which a DataLoader worker never does."""

    def __init__(self) -> None:
        self.on_first_step: list[Callable[[], None]] = []
        self.step: Callable[[], None] = functools.partial(self._stepped, None)
        self._others: OtherProfilers | None = None
        self._step_watch: torch_watch.StepWatch | None = None
        self._inherited: list[Session] = []  # A parent's profiler, which is still on in its forked child.
        self._step_name = ""
        self._reset()
        os.register_at_fork(after_in_child=self._reset_in_child)
        atexit.register(self._exiting)

    def _reset(self) -> None:
        self.meter = Meter()
        self.watch = WatcherLink(self.meter)
        self.captures: list[Capture] = []  # The first has the profiler. Another may wait for a cancelled one to end.
        self.on_tick: list[Callable[[], None]] = []  # Called twice a second from the hook's thread, and at exit.
        self._client: DaemonClient | None = None
        self._connect_at = 0  # When to try again to start the hook's thread.
        self._optimizers = MainOptimizer()
        self._is_explicit = self._has_warned = self.has_begun = False

    def watch_torch(self, when_watched: Callable[[], None], when_unsupported: Callable[[str], None]) -> None:
        """Now, or when the job imports it."""

        def watch() -> None:
            if reason := torch_version.why_unsupported():
                when_unsupported(reason)
                return
            self._others = OtherProfilers(lambda: self.guarded(self._make_way))
            self._step_watch = torch_watch.StepWatch(self._stepped)
            self.step = self._step_watch.step
            torch_watch.on_batch(lambda *batch: self.meter.loaded(*batch))  # A fork replaces the meter.
            when_watched()

        when_imported("torch", lambda: self.guarded(watch))

    def connect(self) -> None:
        if not self._client:
            self._connect_at = self.meter.last_time + SECOND
            self.watch.start()
            self._client = DaemonClient(self.meter, self.captures, self.take, self._tick, self.watch)

    def _tick(self) -> None:
        if self._step_watch:
            self._step_watch.after_graph.arm()
        for callback in list(self.on_tick):
            callback()

    def take(self, order: Record, outlet: Outlet, kind: type[Capture] | None = None) -> None:
        ours = [capture for capture in self.captures if capture.state != "over"]
        if fault := check_order(order):
            outlet.report("done", f"There are no ops, since {fault}. Give the job and the daemon the same version.")
        elif any(capture.is_planned for capture in ours):
            outlet.report("busy", "`profiler-daemon run` has yet to capture it. Try again after that.")
        elif "id" in order and not ours and self._others and self._others.is_one_on:
            outlet.report("busy", BUSY)
        else:
            if self._step_name:
                order, kind = order | {"step_name": self._step_name}, CallCapture
            self.captures.append((kind or Capture)(order, self.meter, lambda: self._others, outlet))

    def step_by_name(self, name: str) -> None:
        """From now on only `at_call` makes steps."""
        self._step_name = name

    def at_call(self, edge: Edge) -> None:
        """At each end of a named step."""
        captures = self.captures[:]
        self.attempt(self.meter.mark, any(capture.session for capture in captures), edge == "end")
        self._tend_boundary(captures, edge)

    def attempt(self, action: Callable[..., T], *arguments: object) -> T | None:
        """As `guarded`, for what is too frequent for that, and calls only our own code and C."""
        try:
            return action(*arguments)
        except Exception as error:
            if not is_own(error):
                raise
            self._failed(error)
            return None

    def _stepped(self, optimizer: Any) -> None:
        """With None for a call of `step`."""
        if self._step_name:
            return
        try:
            if optimizer is None:
                was_explicit, self._is_explicit = self._is_explicit, True
                if not was_explicit and self.meter.count:  # An optimizer has just ended this step.
                    return
            elif self._is_explicit or not self._optimizers.ends_step(optimizer):
                return
            captures = self.captures[:] if self.captures else ()
            self.meter.mark(bool(captures) and any(capture.session for capture in captures))
        except Exception as error:
            if not is_own(error):
                raise
            self._failed(error)
            return
        self._tend_boundary(captures)

    def _tend_boundary(self, captures: Sequence[Capture], edge: Edge | None = None) -> None:
        needs_client = not self._client and self.meter.last_time >= self._connect_at
        if not self.has_begun or needs_client or (captures and any(capture.is_due for capture in captures)):
            self.guarded(lambda: self.at_boundary(edge))

    def at_boundary(self, edge: Edge | None = None) -> None:
        """Between two steps, or before the first."""
        if not self.has_begun:
            self.has_begun = True
            for callback in self.on_first_step:
                callback()
            self._run_exit_handler_in_multiprocessing()
            if self.meter.find_xla():
                self.meter.restart()
        self.guarded(self.connect)
        capture = next((capture for capture in list(self.captures) if capture.state != "over"), None)
        if capture and capture.at_boundary(edge):
            self.meter.restart()

    def _run_exit_handler_in_multiprocessing(self) -> None:
        """Its forked processes leave by `os._exit`, past `atexit`."""
        if (util := sys.modules.get("multiprocessing.util")) and sys.modules["multiprocessing"].parent_process():
            util.Finalize(None, self._exiting, exitpriority=0)

    @hold_exceptions
    def guarded(self, action: Callable[[], object]) -> None:
        """No failure of ours reaches the job, and every exception of its signal handlers does."""
        try:
            action()
        except Exception as error:
            self._failed(error)

    @hold_exceptions
    def _failed(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn_quietly(f"the hook failed, and the job goes on: {describe(error)}")

    def _make_way(self) -> None:
        while self._inherited:
            self._inherited.pop().stop_in_child()
        for capture in list(self.captures):
            self.guarded(capture.make_way)

    @hold_exceptions
    def _exiting(self) -> None:
        for capture in list(self.captures):
            self.guarded(capture.end_at_exit)
        self.guarded(self._tick)
        if self._client and self.meter.count:
            self.guarded(self._client.finish)

    def _reset_in_child(self) -> None:
        self.guarded(self.meter.close)
        for capture in self.captures:
            if capture.session:
                self._inherited.append(capture.session)
                self.guarded(capture.session.silence_in_child)
        _kept.append(self.captures)
        self._reset()


_hook: Hook | None = None
_kept: list[object] = []  # Freeing a parent's profiler could wait for a thread that the child does not have.
_lock = threading.RLock()


def hook(
    when_watched: Callable[[Hook], None] = lambda _: None, when_unsupported: Callable[[str], None] = warn_quietly
) -> Hook:
    """The arguments count only in the first call. One of them is called when the job has imported torch."""
    global _hook
    with _lock:
        if _hook is None:
            made = _hook = Hook()
            made.watch_torch(lambda: when_watched(made), when_unsupported)
    return _hook


@hold_exceptions
def attach() -> None:
    """Report each step's times to the daemon, and let `profiler-daemon trace` capture this job.

    It returns at once. The daemon may start later, or never. Calling it again does nothing.
    """
    try:
        hook().connect()
    except (OSError, RuntimeError) as error:
        warn_quietly(f"this job cannot attach yet, and will try again as it steps: {describe(error)}")


def step() -> None:
    """End a step. From the first call on, optimizers no longer do. It does nothing unless the job is attached."""
    if _hook is not None:
        _hook.step()
