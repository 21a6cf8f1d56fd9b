"""Why the job's threads slept and waited: one subscription's share of the eBPF process."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from profiler_daemon.daemon.ebpf_service import NAME
from profiler_daemon.daemon.loop import Callback
from profiler_daemon.daemon.sources.base import Context, Progress, Source
from profiler_daemon.daemon.triggers.store import default_folder
from profiler_daemon.errors import describe

if TYPE_CHECKING:
    from profiler_daemon.collectors.ebpf.feed import Feed

_UNFINISHED = "the eBPF process did not send its last events in time"
_NO_STATES = "it adds to the threads' states, and those need perf events."


class EbpfSource(Source):
    name = NAME

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._ebpf = context.shared.ebpf
        self._feed: Feed | None = None  # None where eBPF is unavailable.
        self._is_started = False
        self._done: Callback = lambda: None

    @classmethod
    def is_wanted(cls, context: Context) -> bool:
        return super().is_wanted(context) and context.request.per_op

    def open(self) -> None:
        context = self.context
        assert context.tree
        if reason := self._ebpf.why_not():
            context.unavailable({NAME: reason})
            return
        try:
            from profiler_daemon.collectors.ebpf.feed import Feed
        except OSError as error:  # No descriptor is left.
            context.unavailable({NAME: describe(error)})
        else:
            self._feed = Feed(context.tree, lambda: context.connection.peer.is_operator, context.emit)

    def poll(self, progress: Progress) -> None:
        if self._feed:
            self._ebpf.poll(self._feed)
            if self._ebpf.failure:
                self.context.unavailable({f"{NAME}.failure": self._ebpf.failure})
            if not self._is_started:
                self._start(self._feed, progress.has_states)
        # Only now are all of the job's threads known, so only now can their last events be asked for.
        if progress.is_last and not (self._feed and self._ebpf.finish(self._feed, self._done)):
            self._done()

    def hurry(self) -> None:
        if self._feed:
            self._ebpf.release(self._feed)

    def finish(self, done: Callback) -> None:
        self._done = done

    def time_out(self, end: int) -> None:
        if self._feed:
            self._feed.interrupt(_UNFINISHED, end)
            self._feed.flush()

    def close(self) -> None:
        feed, self._feed = self._feed, None
        if feed:
            feed.close()
            self._ebpf.remove(feed)

    def _start(self, feed: "Feed", has_states: bool) -> None:
        context, self._is_started = self.context, True
        if not has_states:
            self.close()
            context.unavailable({NAME: _NO_STATES})
            return
        context.connection.send({"type": "note", "source": NAME})
        self._ebpf.add(feed, Path(context.settings.state_dir or default_folder()))
        # The job waits for eBPF's start-up, which would otherwise take CPU time from its first steps.
        if self._ebpf.hold(feed, functools.partial(context.readiness.release, NAME)):
            context.readiness.hold(NAME)
