"""What one client asked to be sent: the shared collectors' readings, and the records of its own sources."""

import functools
from collections.abc import Callable, Iterable

from profiler_daemon import clock, records
from profiler_daemon.collectors.base import EVERYONE, OPERATORS, Cost
from profiler_daemon.collectors.processes import Process
from profiler_daemon.collectors.tree import Tree
from profiler_daemon.config.schema import MAX_INTERVAL, MIN_INTERVAL, Settings
from profiler_daemon.daemon import losses
from profiler_daemon.daemon.collector_scheduler import CollectorScheduler, Delivery
from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.file_copier import COPY_INTERVAL
from profiler_daemon.daemon.loop import Timer
from profiler_daemon.daemon.readiness import Readiness
from profiler_daemon.daemon.requests import RefusedError, Subscribe
from profiler_daemon.daemon.sources.base import Context, Progress, Shared, Source
from profiler_daemon.daemon.sources.registry import SOURCES
from profiler_daemon.records import Packet
from profiler_daemon.units import MILLISECOND, format_duration

_LAST_READING_WAIT = 200 * MILLISECOND


class Subscription:
    def __init__(
        self,
        request: Subscribe,
        target: Process | None,
        connection: Connection,
        scheduler: CollectorScheduler,
        settings: Settings,
        shared: Shared,
        spare: Callable[[], Cost],
    ) -> None:
        if not MIN_INTERVAL <= request.interval <= MAX_INTERVAL:
            limits = f"{format_duration(MIN_INTERVAL)} to {format_duration(MAX_INTERVAL)}"
            raise RefusedError("limit", f"the interval, in nanoseconds, must be from {limits}.")
        self.connection = connection
        self.request = request
        self.is_waiting = True
        self.is_job = not request.thread_times  # A process that only `top` watches is not listed as a job.
        self._scheduler, self._loop = scheduler, shared.loop
        self._readiness = Readiness(connection, shared.loop, self._say)
        emit = losses.counting(connection.put)
        self.tree = target and Tree(target, connection.peer.may_see, emit)
        context = Context(
            request, self.tree, connection, settings, shared, self._readiness, emit, self._say, self._advance, spare
        )
        self._sources = [source(context) for source in SOURCES if source.is_wanted(context)]
        self._replaced = {name for source in self._sources for name in source.replaces}
        self._followed = frozenset([target] if target else [])
        self._when_open: list[Callable[[], None]] | None = []  # None once it is open.
        self._said: dict[str, str] = {}
        self._last_sent: dict[str, int] = {}
        self._delay = request.delay if request.interval == COPY_INTERVAL else 0
        self._followed_at: dict[str, set[int]] = {}  # By collector: whose rows its last reading had for us.
        self._stopping: tuple[int, str] | None = None
        self._unfinished: list[Source] = []
        self._awaited: set[str] = set()  # The collectors whose last reading has not come.
        self._end_timer: Timer | None = None
        self.before_leaving: Callable[[set[Process]], None] = lambda gone: None
        self.before_end: Callable[[str], None] = lambda reason: None

    def start(self) -> None:
        self.connection.on_close.append(self._release)
        self.connection.send(clock.pair())
        for source in self._sources:
            source.open()

    def when_open(self, callback: Callable[[], None]) -> None:
        """Call it once the job's events are open, unless the subscription ends first."""
        if self._when_open is None:
            callback()
        else:
            self._when_open.append(callback)

    def hurry(self) -> None:
        """The job is already running, so no source should delay `subscribed` for its start-up."""
        for source in self._sources:
            self.when_open(source.hurry)

    def stop(self, reason: str = "stopped") -> None:
        if self._stopping:
            return
        self._stopping, self.is_waiting = (clock.now(), reason), True
        self._unfinished = list(self._sources)
        for source in self._sources:
            source.finish(functools.partial(self._finished, source))

    def cost(self) -> Cost:
        return Cost(*map(sum, zip(*(source.cost() for source in self._sources), strict=True)))

    def interval_for(self, source: str) -> int | None:
        return self.request.interval if self.request.wants(source) and source not in self._replaced else None

    def followed(self) -> Iterable[Process]:
        return self._followed

    def receive_spans(self, process: Process, packet: Packet) -> None:
        if process in self._followed and self.request.collectors is None:
            self.connection.put(packet)

    def receive(self, delivery: Delivery) -> None:
        source, time = delivery.source, delivery.reading.time
        if self.interval_for(source) is None:
            return
        self._say(delivery.unavailable)
        if delivery.gap:
            self.connection.put(delivery.gap)
        is_last = self._stopping is not None and time >= self._stopping[0]
        allowed = {EVERYONE, *(process.pid for process in self._followed.intersection(delivery.reading.processes))}
        if self._delay:
            for about in self._followed_at.get(source, set()) & delivery.copied.keys():
                self.connection.put(delivery.copied[about])
            self._followed_at[source] = allowed
        # The collector may be running faster for another subscriber.
        if is_last or time - self._last_sent.get(source, -records.FOREVER) >= self.request.interval * 0.9:
            self._last_sent[source] = time
            for about, packet in delivery.packets.items():
                if about in allowed or (about == OPERATORS and self.connection.peer.is_operator):
                    self.connection.put(packet)
        self._readiness.has_read(source)
        if is_last and source in self._awaited:
            self._awaited.remove(source)
            self._end_if_complete()

    def _advance(self, progress: Progress) -> None:
        for source in self._sources:
            source.poll(progress)
        followed, is_per_op = self._followed, self.tree is not None and self.request.per_op
        if gone := followed - progress.processes:
            self.before_leaving(set(gone))  # Their last steps may still be in their sockets.
        self._followed = progress.processes
        self.connection.put(progress.clock)
        if self._when_open is not None:
            self._opened()
        elif progress.has_exited:
            self.stop("exited")
        elif not self._stopping and (self._followed != followed or (self.is_waiting and is_per_op)):
            # A per-op subscription wakes the loop at each poll, so readings need not wake it themselves.
            self.is_waiting = not is_per_op
            self._scheduler.pace()
        if progress.is_last:
            self._await_last_records()

    def _opened(self) -> None:
        self._say(self._scheduler.trouble())
        self._scheduler.add(self, self._delay)
        # A daemon that was started for this job has not read its devices yet.
        self._readiness.wait_for(filter(self.interval_for, self._scheduler.starting()))
        callbacks, self._when_open = self._when_open or [], None
        for callback in callbacks:
            if not self._stopping:
                callback()

    def _say(self, unavailable: dict[str, str]) -> None:
        for name, reason in unavailable.items():
            if self._said.get(name) != reason and self.interval_for(name.partition(".")[0]):
                self._said[name] = reason
                self.connection.send(records.unavailable(name, reason))

    def _await_last_records(self) -> None:
        self._readiness.announce()
        # One more reading closes the last interval of every track.
        self._awaited = self._scheduler.pace(at_once=self)
        wait = _LAST_READING_WAIT if self._awaited or self._unfinished else 0
        self._end_timer = self._loop.call_later(wait, self._end)

    def _finished(self, source: Source) -> None:
        self._unfinished.remove(source)
        self._end_if_complete()

    def _end_if_complete(self) -> None:
        if self._end_timer and not self._awaited and not self._unfinished:
            self._end()

    def _end(self) -> None:
        assert self._stopping
        time, reason = self._stopping
        self._cancel_end()
        for source in list(self._unfinished):
            source.time_out(time)
        self.before_end(reason)
        self.connection.send({"type": "end", "reason": reason})
        self.connection.finish()
        self._release()

    def _cancel_end(self) -> None:
        if self._end_timer:
            self._end_timer.cancel()
        self._end_timer = None

    def _release(self) -> None:
        self._cancel_end()
        for source in self._sources:
            source.close()
        self._scheduler.remove(self)
