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

    @property
    def reads_proc(self) -> bool:
        return isinstance(self._follower, ProcFollower)

    def gather(self) -> bool:
        """Whether a reading was taken and kept for a later poll. Sending one costs more than taking it."""
        now = clock.now()
        if now >= self._hold_until or not isinstance(self._follower, CountingFollower):
            return False
        try:
            self._follower.read(now)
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
