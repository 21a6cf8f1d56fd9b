"""The shared collectors, paced to suit their most demanding subscriber."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

from profiler_daemon import clock, records
from profiler_daemon.collectors.base import Collector, Roots, Rows
from profiler_daemon.collectors.processes import Process
from profiler_daemon.collectors.registry import COLLECTORS, collector_class, probe
from profiler_daemon.config.schema import CollectorSettings, Settings
from profiler_daemon.daemon import losses
from profiler_daemon.daemon.file_copier import COPY_INTERVAL, FileCopier
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.runner import Demand, Reading, Runner
from profiler_daemon.records import Packet
from profiler_daemon.units import MILLISECOND

TURNED_OFF = "it is turned off in the daemon's config"
_FASTEST = 50 * MILLISECOND  # However short a subscriber's interval. The config can set a shorter one.
_REFRESH_WAIT = 300 * MILLISECOND
_STAGGER = 4 * MILLISECOND  # Threads that woke together would wake each other again and again for the GIL.


class Delivery(NamedTuple):
    """One reading, packed once for all who get it."""

    source: str
    reading: Reading
    packets: dict[int, Packet]  # By who may see them, as in `SampleBatch.rows`.
    unavailable: dict[str, str]
    gap: Packet | None
    interval: int  # The config's.
    was_asked_for: bool  # By `refresh`.
    copied: Mapping[int, Packet] = {}  # As `packets`, of the readings that were made from copies.


class Listener(Protocol):
    is_waiting: bool  # Otherwise a reading can wait until the loop wakes for something else.

    def interval_for(self, source: str) -> int | None:
        """None if it does not want that collector."""

    def followed(self) -> Iterable[Process]: ...

    def receive(self, delivery: Delivery) -> None: ...


class _Refresh(NamedTuple):
    since: int
    awaited: set[str]
    done: Callable[[], None]


class CollectorScheduler:
    def __init__(self, loop: Loop, roots: Roots) -> None:
        self.runners: dict[str, Runner] = {}
        self._loop, self._roots = loop, roots
        self._settings: dict[str, CollectorSettings] = {}
        self._listeners: list[Listener] = []
        self._refreshes: list[_Refresh] = []
        self._delays: dict[Listener, int] = {}
        self._copier = FileCopier()

    def configure(self, settings: Settings) -> None:
        """A collector whose settings are unchanged runs on undisturbed."""
        for index, name in enumerate(COLLECTORS):
            wanted: CollectorSettings = getattr(settings.collectors, name)
            if wanted != self._settings.get(name):
                self._settings[name] = wanted
                if name in self.runners:
                    self.runners.pop(name).close()
                if wanted.enabled:
                    maker = self._maker(name, wanted)
                    self.runners[name] = Runner(
                        name, maker, self._loop, self._deliver, index * _STAGGER, wanted.isolate, self._copier
                    )
        self.pace()

    def _maker(self, name: str, settings: CollectorSettings) -> Callable[[], Collector]:
        def make() -> Collector:
            probe(name, settings, self._roots)
            if not settings.isolate:
                return collector_class(name)(settings, self._roots)
            from profiler_daemon.daemon.isolated import IsolatedCollector

            return IsolatedCollector(name, settings, self._roots)

        return make

    def add(self, listener: Listener, delay: int = 0) -> None:
        """With a `delay`, it takes readings that late, among `Delivery.copied`."""
        self._delays[listener] = delay
        self._listeners.append(listener)
        self.pace(at_once=listener)

    def remove(self, listener: Listener) -> None:
        if listener in self._listeners:
            self._listeners.remove(listener)
            self._delays.pop(listener, None)
            self.pace()

    def pace(self, at_once: Listener | None = None) -> set[str]:
        """Call when what a listener wants has changed. Returns the collectors that will read at once for it."""
        processes = list({process for listener in self._listeners for process in listener.followed()})
        reading = set()
        for name, runner in self.runners.items():
            intervals = {
                listener: interval for listener in self._listeners if (interval := listener.interval_for(name))
            }
            if not intervals or (COLLECTORS[name].needs_processes and not processes):
                runner.ask(Demand())
                continue
            interval = min(self._settings[name].interval, max(min(intervals.values()), _FASTEST))
            hurry = at_once is not None and at_once.interval_for(name) is not None
            usual = self._settings[name].interval
            longest = min(max(self._delays[each], min(own, usual)) for each, own in intervals.items())
            copying = longest if interval == COPY_INTERVAL and longest >= 2 * interval else None
            runner.ask(Demand(interval, processes, any(each.is_waiting for each in intervals), copying), hurry)
            if hurry and (runner.latest is None or runner.latest.state == "ok"):
                reading.add(name)
        return reading

    def refresh(self, done: Callable[[], None], age: int = _FASTEST) -> None:
        """Call `done` once no working collector's last reading is older than `age`, or a moment has passed."""
        now = clock.now()
        refresh = _Refresh(now, set(), done)
        for name, runner in self.runners.items():
            if runner.latest is None or (runner.latest.state == "ok" and now - runner.latest.time > age):
                refresh.awaited.add(name)
                runner.hurry()
        self._refreshes.append(refresh)
        self._loop.call_later(_REFRESH_WAIT if refresh.awaited else 0, lambda: self._conclude(refresh))

    def _conclude(self, refresh: _Refresh) -> None:
        if refresh in self._refreshes:
            self._refreshes.remove(refresh)
            refresh.done()

    def starting(self) -> list[str]:
        """The collectors that may be slow to start, and have not been read yet."""
        return [name for name, runner in self.runners.items() if runner.latest is None and self._settings[name].isolate]

    def trouble(self) -> dict[str, str]:
        """Why each collector that is not running is not."""
        found = dict.fromkeys(COLLECTORS.keys() - self.runners.keys(), TURNED_OFF)
        for name, runner in self.runners.items():
            if runner.latest and runner.latest.state != "ok":
                found[name] = runner.latest.reason
        return found

    def supervise(self) -> None:
        for runner in self.runners.values():
            runner.supervise()

    def close(self) -> None:
        for runner in self.runners.values():
            runner.close()

    def _deliver(self, runner: Runner, reading: Reading) -> None:
        name = runner.name
        packets = {about: rows.packet(reading.time) for about, rows in reading.batch.rows.items()}
        unavailable = {f"{name}.{part}": reason for part, reason in reading.batch.unavailable.items()}
        gap = None
        if reading.state == "unavailable":
            unavailable[name] = reading.reason
        elif reading.state == "failed":
            losses.LOST[name] += 1
            since = runner.latest.time if runner.latest else reading.time
            reason = f"the collector failed: {reading.reason}"
            gap = records.packet(records.gap(name, since, max(runner.retry_at, reading.time), reason, series=[]))
        answered = [each for each in self._refreshes if name in each.awaited and reading.time >= each.since]
        parts: dict[int, list[tuple[int, Rows]]] = {}
        for time, batch in reading.copied:
            for about, rows in batch.rows.items():
                parts.setdefault(about, []).append((time, rows))
        copied = {about: Rows.joined(each) for about, each in parts.items()}
        interval = self._settings[name].interval
        delivery = Delivery(name, reading, packets, unavailable, gap, interval, bool(answered), copied)
        for listener in list(self._listeners):
            listener.receive(delivery)
        for refresh in answered:
            refresh.awaited.remove(name)
            if not refresh.awaited:
                self._loop.soon(functools.partial(self._conclude, refresh))
