"""Perf events, of a job's threads or of the whole host. Their follower runs on its user's thread."""

import functools

import msgspec

from profiler_daemon.collectors.assignment import NO_DESCRIPTORS, Assignment
from profiler_daemon.collectors.base import Cost, Follower
from profiler_daemon.collectors.perf.counting import HostFollower
from profiler_daemon.collectors.perf.encoding import online_cpus
from profiler_daemon.collectors.shedding import ThreadLimits
from profiler_daemon.collectors.tree import Tree
from profiler_daemon.daemon.following import Following
from profiler_daemon.daemon.loop import Callback
from profiler_daemon.daemon.requests import RefusedError
from profiler_daemon.daemon.sources.base import Context, Source
from profiler_daemon.daemon.threaded_follower import ThreadedFollower
from profiler_daemon.events import parse_events
from profiler_daemon.records import Record


class _PerfSource(Source):
    name = "perf"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings, asked = context.settings.collectors.perf, context.request.events
        try:
            self._events = parse_events(self._settings.events if asked is None else asked)
        except ValueError as error:
            raise RefusedError("bad_request", str(error)) from None
        self._follower: ThreadedFollower | None = None

    def open(self) -> None:
        context, shared = self.context, self.context.shared
        tenant = context.connection.peer.tenant
        follower = self._follower = ThreadedFollower(shared.loop, shared.threads, tenant, context.emit, context.spare)
        follower.start(functools.partial(self._make, follower), context.request.interval, context.report, self._failed)

    def finish(self, done: Callback) -> None:
        if self._follower:
            self._follower.finish()
        done()  # Its last records come before the last progress, which the subscription waits for anyway.

    def cost(self) -> Cost:
        return self._follower.cost() if self._follower else Cost()

    def close(self) -> None:
        if self._follower:
            self._follower.close()

    def _make(self, follower: ThreadedFollower) -> Follower:
        """On the follower's thread."""
        raise NotImplementedError

    def _failed(self) -> None:
        self.context.connection.refuse(RefusedError("failed", "the daemon could not start counting. See its log."))


class JobPerfSource(_PerfSource):
    """It also finds the job's threads, and keeps the subscription's tree up to date."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if _descriptors(context.spare()) <= 0:
            raise RefusedError("limit", NO_DESCRIPTORS)

    @classmethod
    def is_wanted(cls, context: Context) -> bool:
        return context.tree is not None

    def _make(self, follower: ThreadedFollower) -> Follower:
        copy, request, roots, perf = self.context.tree, self.context.request, self.context.shared.roots, self._settings
        assert copy
        perf = msgspec.structs.replace(perf, ring_memory=max(1, min(perf.ring_memory, follower.spare().ring_memory)))
        # `top` needs the sum over all threads, and reads them too seldom for their number to matter.
        may_shed = perf.strategy == "auto" and not request.thread_times
        limits = ThreadLimits.for_cpus(len(online_cpus(roots.sys))) if may_shed else None
        # This thread has a tree of its own. Each change to it is repeated on the subscription's, in the loop.
        tree = Tree(copy.root, copy.may_see, follower.hand_over, limits)

        def on_task(record: Record) -> None:
            follower.hand_over(functools.partial(copy.copy_change, record, tree.processes.get(record["process"])))

        tree.listeners.append(on_task)
        job = Assignment(
            *(tree, self._events, perf, roots, follower.own_loop, follower.hand_over),
            lambda: _descriptors(follower.spare()),
        )
        return Following(job, request)


class HostPerfSource(_PerfSource):
    """For a subscription that follows no job and chooses its own events."""

    replaces = ("perf",)

    @classmethod
    def is_wanted(cls, context: Context) -> bool:
        return context.tree is None and context.request.events is not None

    def _make(self, follower: ThreadedFollower) -> Follower:
        perf = msgspec.structs.replace(self._settings, events=tuple(event.name for event in self._events))
        roots, permitted = self.context.shared.roots, self.context.connection.peer.may_count_host
        return HostFollower(perf, roots, follower.hand_over, follower.spare().descriptors, permitted)


def _descriptors(spare: Cost) -> int:
    return spare.descriptors if spare.ring_memory > 0 else 0
