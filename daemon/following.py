"""Keeps the best follower that the machine permits on a job, and opens another if it fails."""

import logging

from profiler_daemon import clock, records
from profiler_daemon.backoff import Backoff
from profiler_daemon.collectors.assignment import Assignment
from profiler_daemon.collectors.base import Cost, Follower, UnavailableError
from profiler_daemon.collectors.perf import access
from profiler_daemon.collectors.perf.counting import CountingFollower
from profiler_daemon.collectors.perf.follower import PerfFollower
from profiler_daemon.collectors.threads import ProcFollower, thread_times
from profiler_daemon.daemon.requests import Subscribe
from profiler_daemon.errors import describe
from profiler_daemon.units import MILLISECOND, MINUTE, SECOND

log = logging.getLogger(__name__)

_DRAIN_INTERVAL = 100 * MILLISECOND
_STEADY = SECOND  # For this long after a thread has come or gone, no poll is put off.


class Following:
    """Itself a `Follower`, which never raises."""

    def __init__(self, job: Assignment, request: Subscribe) -> None:
        self.tree = job.tree
        self.period = request.interval  # How often to gather or poll.
        self._job, self._request = job, request
        self._follower: Follower | None = None
        self._retry_at, self._backoff = 0, Backoff(SECOND, MINUTE)
        self._whole_until = clock.now()
        self._hold_until = 0
        self._wait = request.delay - _DRAIN_INTERVAL // 2  # Until the tick that is nearest.
        self._changed = clock.now()
        job.tree.listeners.append(self._note_change)

    @property
    def may_wait(self) -> bool:
        """Whether the next poll can wait for the request's `delay`. A ring that fills is drained without one."""
        is_steady = clock.now() - self._changed > _STEADY and not self.tree.shedding.is_active
        return self._request.delay > _DRAIN_INTERVAL and is_steady and isinstance(self._follower, PerfFollower)

    @property
    def next_period(self) -> int:
        is_sampling = isinstance(self._follower, PerfFollower) and self._follower.has_samplers
        return self._request.delay if self.may_wait and not is_sampling else self.period

    @property
    def reads_proc(self) -> bool:
        return isinstance(self._follower, ProcFollower)

    def gather(self) -> bool:
        """Whether a reading was taken and kept for a later poll. Sending one costs more than taking it."""
        now, follower = clock.now(), self._follower
        try:
            if isinstance(follower, CountingFollower) and now < self._hold_until:
                follower.read(now)
            elif isinstance(follower, PerfFollower) and self.may_wait and now < self._whole_until + self._wait:
                follower.drain_samplers()
            else:
                return False
        except OSError:  # The poll that follows meets it too, and reports it.
            return False
        return True

    def poll(self, final: bool = False) -> None:
        now = clock.now()
        try:
            if self._follower:
                self._follower.poll(final)
            elif now >= self._retry_at and not final:
                self._follower = self._open()
        except Exception as error:
            self._fail(error, now)
        self._whole_until = now
        if not self._request.thread_times:
            self._hold_until = now + _DRAIN_INTERVAL - self.period // 2  # Until the tick that is nearest.
        elif not self.reads_proc:
            self._job.emit(thread_times(self.tree))

    def cost(self) -> Cost:
        follower = self._follower
        return follower.cost() if follower else Cost()

    def close(self) -> None:
        follower, self._follower = self._follower, None
        if follower:
            follower.close()

    def _note_change(self, task: records.Record) -> None:
        self._changed = clock.now()

    def _open(self) -> Follower:
        job = self._job
        reason = (
            access.why_forbidden() if job.settings.enabled else "collectors.perf is turned off in the daemon's config."
        )
        self.period = self._request.interval
        if reason is None:
            try:
                if not self._request.per_op:
                    return CountingFollower(job)
                follower = PerfFollower(job)
                self.period = _DRAIN_INTERVAL
                return follower
            except UnavailableError as error:
                reason = str(error)
            except OSError as error:
                reason = access.explain(error)
        if self._retry_at:  # Exact series were declared, and must not be read as zero from here on.
            raise UnavailableError(reason)
        return ProcFollower(job.tree, job.events, job.emit, reason)

    def _fail(self, error: Exception, now: int) -> None:
        log.warning("following process %d failed: %s", self.tree.root.pid, describe(error), exc_info=error)
        self.close()
        for tid in list(self.tree.threads):
            self.tree.remove(tid, self._whole_until)
        self._retry_at = now + self._backoff.next_delay()
        reason = f"following the job's threads failed: {describe(error)}"
        self._job.emit(records.packet(records.gap("perf", self._whole_until, self._retry_at, reason)))
