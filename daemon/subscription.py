"""What one client asked to be sent."""

from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from profiler_daemon import clock, records
from profiler_daemon.collectors.assignment import NO_DESCRIPTORS, Assignment
from profiler_daemon.collectors.base import EVERYONE, OPERATORS, Cost, Follower, Roots
from profiler_daemon.collectors.perf.counting import HostFollower
from profiler_daemon.collectors.processes import Process
from profiler_daemon.collectors.tree import Tree
from profiler_daemon.config.schema import MAX_INTERVAL, MIN_INTERVAL, Settings
from profiler_daemon.daemon import losses
from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.following import Following
from profiler_daemon.daemon.hub import Delivery, Hub
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.readiness import Readiness
from profiler_daemon.daemon.requests import RefusedError, Subscribe
from profiler_daemon.daemon.triggers.store import default_folder
from profiler_daemon.daemon.wait_feed import WaitFeed
from profiler_daemon.daemon.waits import NAME as EBPF
from profiler_daemon.daemon.waits import Waits
from profiler_daemon.events import parse_events
from profiler_daemon.records import Packet
from profiler_daemon.units import MILLISECOND, format_duration

_LAST_READING_WAIT = 200 * MILLISECOND


class Subscription:
    def __init__(
        self,
        request: Subscribe,
        target: Process | None,
        connection: Connection,
        hub: Hub,
        loop: Loop,
        settings: Settings,
        roots: Roots,
        waits: Waits,
        spare: Callable[[], Cost],
    ) -> None:
        if not MIN_INTERVAL <= request.interval <= MAX_INTERVAL:
            limits = f"{format_duration(MIN_INTERVAL)} to {format_duration(MAX_INTERVAL)}"
            raise RefusedError("limit", f"the interval, in nanoseconds, must be from {limits}.")
        try:
            events = parse_events(settings.collectors.perf.events if request.events is None else request.events)
        except ValueError as error:
            raise RefusedError("bad_request", str(error)) from None
        self._emit = losses.counting(connection.put)
        self.connection = connection
        self.request = request
        self.is_waiting = True
        self.is_job = not request.thread_times  # Being watched by `top` makes a process no job.
        self._hub, self._loop, self._spare = hub, loop, spare
        self._readiness = Readiness(connection, loop, self._say)
        self._feed = WaitFeed(waits, connection, self._say)
        self._state_dir = Path(settings.state_dir or default_folder())
        perf = settings.collectors.perf
        perf = msgspec.structs.replace(perf, ring_memory=max(1, min(perf.ring_memory, spare().ring_memory)))
        self.tree = target and Tree(target, connection.peer.may_see, self._emit)
        self._job: Following | None = None
        self._follower: Follower | None = None
        self._counts_host = target is None and request.events is not None
        if self.tree:
            if self._spare_descriptors() <= 0:
                raise RefusedError("limit", NO_DESCRIPTORS)
            assignment = Assignment(self.tree, events, perf, roots, loop, self._emit, self._spare_descriptors)
            self._follower = self._job = Following(assignment, request)
        elif self._counts_host:
            perf = msgspec.structs.replace(perf, events=tuple(event.name for event in events))
            self._follower = HostFollower(perf, roots, self._emit, spare().descriptors, connection.peer.may_count_host)
        self._followed: set[Process] = set()
        self._said: dict[str, str] = {}
        self._last_sent: dict[str, int] = {}
        self._awaited: set[str] = set()
        self._stopping: tuple[int, str] | None = None
        self.before_leaving: Callable[[set[Process]], None] = lambda gone: None
        self.before_end: Callable[[str], None] = lambda reason: None
        self._timer = loop.call_later(0, self._tick)

    def _spare_descriptors(self) -> int:
        spare = self._spare()
        return spare.descriptors if spare.ring_memory > 0 else 0

    def start(self) -> None:
        self.connection.on_close.append(self._release)
        self.connection.send(clock.pair())
        if self.tree and self.request.per_op and self.interval_for(EBPF):
            self._feed.open(self.tree, self._emit)
        self._poll()
        has_states = self._job is not None and not self._job.reads_proc
        is_held = self._feed.start(self._state_dir, self._readiness.release, has_states=has_states)
        self._say(self._hub.trouble())
        self._hub.add(self)
        # A daemon that was started for this job has not read its devices yet.
        self._readiness.wait_for(filter(self.interval_for, self._hub.starting()), is_held=is_held)

    def hurry(self) -> None:
        """The job is running and does not wait for `subscribed`, so that does not wait for eBPF."""
        self._feed.hurry()

    def stop(self, reason: str = "stopped") -> None:
        if self._stopping:
            return
        self._readiness.announce()
        self._timer.cancel()
        self._stopping, self.is_waiting = (clock.now(), reason), True
        self._poll(final=True)
        self._close_follower()
        # One more reading closes the last interval of every track.
        self._awaited = self._hub.pace(at_once=self)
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

    def _tick(self) -> None:
        if self._job and self._job.gather():
            return
        followed = self._followed
        self._poll()
        if self.tree and not self.tree.threads and not self.tree.find():
            self.stop("exited")
        elif self._followed != followed or (self.is_waiting and self._job and self.request.per_op):
            # It ticks anyway, so readings can go out with the next tick, in one wake-up of the loop.
            self.is_waiting = not (self._job and self.request.per_op)
            self._hub.pace()

    def _poll(self, final: bool = False) -> None:
        pair = clock.pair()
        if self._follower:
            self._follower.poll(final)
        self._timer.period = self._job.period if self._job else self.request.interval
        if self.tree:
            self._feed.poll()
            followed = set(self.tree.processes.values())
            if gone := self._followed - followed:
                self.before_leaving(gone)  # Their last steps may still be in their sockets.
            self._followed = followed
        self.connection.put(Packet(msgspec.msgpack.encode(pair)))  # It holds no text, and this packer is quicker.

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

    def _close_follower(self) -> None:
        follower, self._follower = self._follower, None
        if follower:
            follower.close()

    def _release(self) -> None:
        self._timer.cancel()
        self._close_follower()
        self._feed.close()
        self._hub.remove(self)
