"""Choosing which threads to follow in a process that has too many.

Following costs the daemon some work for each thread, and the job some for each switch. Thousands of Python threads
cannot bear that: once they fall behind, each one that waits for the GIL wakes every 5 ms, and they never catch up.
"""

from typing import NamedTuple

from profiler_daemon import clock, records
from profiler_daemon.collectors.base import Emit
from profiler_daemon.collectors.thread_survey import ThreadSurvey

_PLACEHOLDER_KEYS = 1 << 22  # Above any tid.
_BUSY = 0.01  # Of one CPU.
_NEWEST = 4  # A thread that was started to do the profiled work has used little CPU time so far.


class ThreadLimits(NamedTuple):
    crowded: int  # A process with more threads than this is followed in part.
    followed: int  # At most this many of its threads.

    @classmethod
    def for_cpus(cls, cpus: int) -> "ThreadLimits":
        """OpenMP, BLAS, autograd, tokenizers and Arrow may each have a pool with a thread for every CPU."""
        return cls(384 + 6 * cpus, 24 + 4 * cpus)


class _Crowd:
    """One process whose threads are followed in part."""

    def __init__(self, pid: int, threads: list[int], most: int) -> None:
        self.survey = ThreadSurvey(pid, threads)
        self.shed: set[int] = set()
        self.unreported = 0
        self._pid, self._most = pid, most
        self.followed = self._filled({pid, *threads[-_NEWEST:]}, set(threads))

    def choose(self, threads: list[int]) -> None:
        listed, loads = set(threads), self.survey.loads
        self.survey.update(listed)
        busy = [tid for tid, load in loads.items() if load >= _BUSY and tid != self._pid]
        # One that is followed gives way only to one that is twice as busy, or equals would keep changing places.
        busy.sort(key=lambda tid: -loads[tid] * (2 if tid in self.followed else 1))
        chosen = {self._pid, *busy[: self._most - 1]}
        unjudged = sorted((self.followed & listed) - loads.keys() - chosen)
        chosen.update(unjudged[: self._most - len(chosen)])
        self.followed = self._filled(chosen, self.followed & listed) & listed
        shed = listed - self.followed
        self.unreported += len(shed - self.shed)
        self.shed = shed

    def _filled(self, chosen: set[int], quiet: set[int]) -> set[int]:
        """Quiet threads fill at most half of the places, which leaves room for new threads."""
        ranked = sorted(quiet - chosen, key=self.survey.total, reverse=True)
        return chosen.union(ranked[: max(0, self._most // 2 - len(chosen))])


class Shedding:
    """In the records, one placeholder task in a gap stands for a process's shed threads.

    So any reader that honours gaps leaves out the sums over that process's threads, which would be too low.
    """

    def __init__(self, limits: ThreadLimits | None, emit: Emit) -> None:
        """Without `limits`, every thread is followed."""
        self._limits, self._emit = limits, emit
        self._crowds: dict[int, _Crowd] = {}

    @property
    def is_active(self) -> bool:
        return bool(self._crowds)

    def select(self, pid: int, threads: list[int], since: int) -> tuple[list[int], list[int]]:
        """Of a process's threads, oldest first: those to follow, and those to search for child processes.

        `since` is when they were last listed.
        """
        crowd, limits = self._crowds.get(pid), self._limits
        if limits is None or len(threads) <= (limits.crowded // 2 if crowd else limits.crowded):
            self.forget(pid, clock.now())
            return threads, threads
        if crowd is None:
            crowd = self._crowds[pid] = _Crowd(pid, threads, limits.followed)
            self._send(records.unavailable(records.SHED, self._reason()))
            self._send(_placeholder(pid) | {"start": since, "name": "not followed"})
        crowd.choose(threads)
        self._report(since)
        return list(crowd.followed), list(crowd.followed | crowd.survey.parents)

    def admit(self, pid: int, tid: int) -> bool:
        """Whether to follow a thread that has just been born."""
        if (crowd := self._crowds.get(pid)) is None or self._limits is None or tid in crowd.followed:
            return True
        if tid in crowd.shed:
            return False
        if len(crowd.followed) < self._limits.followed:
            crowd.followed.add(tid)
            return True
        crowd.shed.add(tid)
        crowd.unreported += 1
        return False

    def poll(self, since: int) -> None:
        """Call at each poll of the follower. `since` is the time of the last."""
        for crowd in self._crowds.values():
            crowd.survey.step(len(self._crowds))
        self._report(since)

    def _report(self, since: int) -> None:
        for pid, crowd in self._crowds.items():
            if count := crowd.unreported:
                crowd.unreported, key = 0, _PLACEHOLDER_KEYS + pid
                self._send(records.gap(records.SHED, since, records.FOREVER, self._reason(), count=count, key=key))

    def forget(self, pid: int, end: int) -> None:
        """The process has ended, or has few threads again."""
        if pid in self._crowds:
            self._report(end)
            del self._crowds[pid]
            self._send(_placeholder(pid) | {"end": end})

    def keep_only(self, pids: set[int], end: int) -> None:
        for pid in self._crowds.keys() - pids:
            self.forget(pid, end)

    def _reason(self) -> str:
        assert self._limits
        return (
            f"following all of a process's threads would slow it, as it has over {self._limits.crowded:,}. Its main "
            "thread, its busiest and its child processes are followed. To follow all, run a daemon with "
            "collectors.perf.strategy set to cpu or thread."
        )

    def _send(self, record: records.Record) -> None:
        self._emit(records.packet(record))


def _placeholder(pid: int) -> records.Record:
    return {"type": "task", "key": _PLACEHOLDER_KEYS + pid, "process": pid}
