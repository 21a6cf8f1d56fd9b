"""What one client asked to be sent."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from profiler_daemon import clock, records
from profiler_daemon.collectors.assignment import NO_DESCRIPTORS, Assignment
from profiler_daemon.collectors.base import EVERYONE, OPERATORS, Cost, Follower, Roots
from profiler_daemon.collectors.perf.counting import HostFollower
from profiler_daemon.collectors.perf.encoding import online_cpus
from profiler_daemon.collectors.processes import Process
from profiler_daemon.collectors.shedding import ThreadLimits
from profiler_daemon.collectors.tree import Tree
from profiler_daemon.config.schema import MAX_INTERVAL, MIN_INTERVAL, Settings
from profiler_daemon.daemon import losses
from profiler_daemon.daemon.collector_scheduler import CollectorScheduler, Delivery
from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.follower_threads import FollowerThreads
from profiler_daemon.daemon.following import Following
from profiler_daemon.daemon.loop import Loop, Timer
from profiler_daemon.daemon.readiness import Readiness
from profiler_daemon.daemon.requests import RefusedError, Subscribe
from profiler_daemon.daemon.threaded_follower import Polled, ThreadedFollower, clock_packet
from profiler_daemon.daemon.triggers.store import default_folder
from profiler_daemon.daemon.wait_feed import WaitFeed
from profiler_daemon.daemon.waits import NAME as EBPF
from profiler_daemon.daemon.waits import Waits
from profiler_daemon.events import parse_events
from profiler_daemon.records import Packet, Record
from profiler_daemon.units import MILLISECOND, format_duration

_LAST_READING_WAIT = 200 * MILLISECOND


class Subscription:
    def __init__(
        self,
        request: Subscribe,
        target: Process | None,
        connection: Connection,
        scheduler: CollectorScheduler,
        loop: Loop,
        settings: Settings,
        roots: Roots,
        waits: Waits,
        threads: FollowerThreads,
        spare: Callable[[], Cost],
    ) -> None:
        if not MIN_INTERVAL <= request.interval <= MAX_INTERVAL:
            limits = f"{format_duration(MIN_INTERVAL)} to {format_duration(MAX_INTERVAL)}"
            raise RefusedError("limit", f"the interval, in nanoseconds, must be from {limits}.")
        try:
            self._events = parse_events(settings.collectors.perf.events if request.events is None else request.events)
        except ValueError as error:
            raise RefusedError("bad_request", str(error)) from None
        self._emit = losses.counting(connection.put)
        self.connection = connection
        self.request = request
        self.is_waiting = True
        self.is_job = not request.thread_times  # Being watched by `top` makes a process no job.
        self._scheduler, self._loop, self._roots, self._threads, self._spare = scheduler, loop, roots, threads, spare
        self._readiness = Readiness(connection, loop, self._say)
        self._feed = WaitFeed(waits, connection, self._say)
        self._state_dir = Path(settings.state_dir or default_folder())
        self._perf = settings.collectors.perf
        # The follower's thread has a tree of its own, and this one keeps up with it.
        self.tree = target and Tree(target, connection.peer.may_see, self._emit)
        self._follower: ThreadedFollower | None = None
        self._counts_host = target is None and request.events is not None
        if self.tree and _descriptors(spare()) <= 0:
            raise RefusedError("limit", NO_DESCRIPTORS)
        self._followed = frozenset([target] if target else [])
        self._when_open: list[Callable[[], None]] | None = []  # None once it is open.
        self._said: dict[str, str] = {}
        self._last_sent: dict[str, int] = {}
        self._awaited: set[str] = set()
        self._stopping: tuple[int, str] | None = None
        self.before_leaving: Callable[[set[Process]], None] = lambda gone: None
        self.before_end: Callable[[str], None] = lambda reason: None
        self._timer: Timer | None = None

    def start(self) -> None:
        self.connection.on_close.append(self._release)
        self.connection.send(clock.pair())
        if self.tree and self.request.per_op and self.interval_for(EBPF):
            self._feed.open(self.tree, self._emit)
        if self.tree or self._counts_host:
            uid = self.connection.peer.uid
            follower = self._follower = ThreadedFollower(self._loop, self._threads, uid, self._emit, self._spare)
            make = functools.partial(self._follow_job if self.tree else self._follow_host, follower)
            follower.start(make, self.request.interval, self._polled, self._failed)
        else:
            self._timer = self._loop.call_later(0, lambda: self._polled(Polled(clock_packet())))
            self._timer.period = self.request.interval
            self._polled(Polled(clock_packet()))

    def _follow_job(self, follower: ThreadedFollower) -> Follower:
        """On the follower's thread."""
        assert self.tree
        copy, perf = self.tree, self._perf
        perf = msgspec.structs.replace(perf, ring_memory=max(1, min(perf.ring_memory, follower.spare().ring_memory)))
        # `top` adds up all threads, and reads them seldom.
        may_shed = perf.strategy == "auto" and not self.request.thread_times
        limits = ThreadLimits.for_cpus(len(online_cpus(self._roots.sys))) if may_shed else None
        tree = Tree(copy.root, copy.may_see, follower.hand_over, limits)

        def on_task(record: Record) -> None:
            follower.hand_over(functools.partial(copy.copy_change, record, tree.processes.get(record["process"])))

        tree.on_task = on_task
        job = Assignment(
            *(tree, self._events, perf, self._roots, follower.own_loop, follower.hand_over),
            lambda: _descriptors(follower.spare()),
        )
        return Following(job, self.request)

    def _follow_host(self, follower: ThreadedFollower) -> Follower:
        """On the follower's thread."""
        perf = msgspec.structs.replace(self._perf, events=tuple(event.name for event in self._events))
        permitted = self.connection.peer.may_count_host
        return HostFollower(perf, self._roots, follower.hand_over, follower.spare().descriptors, permitted)

    def _failed(self) -> None:
        self.connection.refuse(RefusedError("failed", "the daemon could not start counting. See its log."))

    def _opened(self, has_states: bool) -> None:
        is_held = self._feed.start(self._state_dir, self._readiness.release, has_states=has_states)
        self._say(self._scheduler.trouble())
        self._scheduler.add(self)
        # A daemon that was started for this job has not read its devices yet.
        self._readiness.wait_for(filter(self.interval_for, self._scheduler.starting()), is_held=is_held)
        callbacks, self._when_open = self._when_open or [], None
        for callback in callbacks:
            if not self._stopping:
                callback()

    def when_open(self, callback: Callable[[], None]) -> None:
        """Call it once the job's events are open, unless the subscription ends first."""
        if self._when_open is None:
            callback()
        else:
            self._when_open.append(callback)

    def hurry(self) -> None:
        """The job is running and does not wait for `subscribed`, so that does not wait for eBPF."""
        self.when_open(self._feed.hurry)

    def stop(self, reason: str = "stopped") -> None:
        if self._stopping:
            return
        self._stopping, self.is_waiting = (clock.now(), reason), True
        if self._timer:
            self._timer.cancel()
        if self._follower:
            self._follower.finish(self._finished)
        else:
            self._finished(Polled(clock_packet()))

    def _finished(self, last: Polled) -> None:
        self._readiness.announce()
        self._take(last)
        # One more reading closes the last interval of every track.
        self._awaited = self._scheduler.pace(at_once=self)
        if self._feed.finish(lambda: self._arrived(EBPF)):
            self._awaited.add(EBPF)
        self._timer = self._loop.call_later(_LAST_READING_WAIT if self._awaited else 0, self._end)

    def cost(self) -> Cost:
        return self._follower.cost() if self._follower else Cost()

    def interval_for(self, source: str) -> int | None:
        wanted = self.request.collectors
        if source == "perf" and self._counts_host:
            return None
        return self.request.interval if wanted is None or source in wanted else None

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
        # The collector may be running faster for another subscriber.
        if is_last or time - self._last_sent.get(source, -records.FOREVER) >= self.request.interval * 0.9:
            self._last_sent[source] = time
            allowed = {EVERYONE, *(process.pid for process in self._followed.intersection(delivery.reading.processes))}
            for about, packet in delivery.packets.items():
                if about in allowed or (about == OPERATORS and self.connection.peer.is_operator):
                    self.connection.put(packet)
        self._readiness.has_read(source)
        if is_last:
            self._arrived(source)

    def _arrived(self, source: str) -> None:
        if source in self._awaited:
            self._awaited.remove(source)
            if not self._awaited:
                self._end()

    def _polled(self, polled: Polled) -> None:
        followed, is_per_op = self._followed, self.tree is not None and self.request.per_op
        self._take(polled)
        if self._when_open is not None:
            self._opened(polled.has_states)
        elif polled.has_exited:
            self.stop("exited")
        elif not self._stopping and (self._followed != followed or (self.is_waiting and is_per_op)):
            # It is polled anyway, so readings can go out with the next poll, in one wake-up of the loop.
            self.is_waiting = not is_per_op
            self._scheduler.pace()

    def _take(self, polled: Polled) -> None:
        self._feed.poll()
        if gone := self._followed - polled.processes:
            self.before_leaving(set(gone))  # Their last steps may still be in their sockets.
        self._followed = polled.processes
        self.connection.put(polled.clock)

    def _say(self, unavailable: dict[str, str]) -> None:
        for name, reason in unavailable.items():
            if self._said.get(name) != reason and self.interval_for(name.partition(".")[0]):
                self._said[name] = reason
                self.connection.send(records.unavailable(name, reason))

    def _end(self) -> None:
        assert self._stopping
        if EBPF in self._awaited:
            self._feed.cut_short(self._stopping[0])
        self.before_end(self._stopping[1])
        self.connection.send({"type": "end", "reason": self._stopping[1]})
        self.connection.finish()
        self._release()

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._follower:
            self._follower.close()
        self._feed.close()
        self._scheduler.remove(self)


def _descriptors(spare: Cost) -> int:
    return spare.descriptors if spare.ring_memory > 0 else 0
