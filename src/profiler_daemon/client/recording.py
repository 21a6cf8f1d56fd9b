"""`record`: this process's counters for the length of a block."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from profiler_daemon import clock, records
from profiler_daemon.client.connection import service_path
from profiler_daemon.client.gc_pauses import GcPauses
from profiler_daemon.client.job_metadata import JobMetadata
from profiler_daemon.client.job_signals import hold_exceptions, interruptible
from profiler_daemon.client.spool import Spool
from profiler_daemon.client.stack_reader import StackReader
from profiler_daemon.client.steps_around import StepsAround
from profiler_daemon.client.subscriber import Subscriber
from profiler_daemon.errors import ProfilerError, describe, warn
from profiler_daemon.events import parse_events
from profiler_daemon.files import StrPath, write_whole
from profiler_daemon.records import THREAD_STATE, Record
from profiler_daemon.units import SECOND

if TYPE_CHECKING:
    from typing_extensions import Self


def event_names(perf_events: str | Iterable[str] | None) -> list[str] | None:
    return None if perf_events is None else [event.name for event in parse_events(perf_events)]


def shortfall(unavailable: dict[str, str], asked: list[str] | None) -> str:
    """What to tell the user of the things that cannot be counted. Empty if they asked for none of them."""
    if THREAD_STATE in unavailable:
        return (
            f"perf events are not available: {unavailable[THREAD_STATE]} "
            "Reading /proc instead, which gives tracks, and estimates for long ranges only."
        )
    by_reason: dict[str, list[str]] = {}
    for name in asked or ():
        if name in unavailable:
            by_reason.setdefault(unavailable[name], []).append(f'"{name}"')
    causes = [f"cannot count {', '.join(names)}: {reason}" for reason, names in by_reason.items()]
    rest = [name for name in asked or () if name not in unavailable]
    return " ".join([*causes, f"Still counting {', '.join(rest)}."] if causes and rest else causes)


class Recording:
    """What `record` returns. Only `save` and the `with` statement are public."""

    def __init__(
        self, events: list[str] | None, *, quiet: bool = False, address: str | bytes = "", stack_rate: int = 0
    ) -> None:
        self._address, self._stack_rate = address, stack_rate
        self._reader: StackReader | None = None
        self.trouble = ""  # What the user should hear of how it started.
        self._events, self._quiet = events, quiet
        self._subscriber: Subscriber | None = None
        self._pauses: GcPauses | None = None
        self._metadata: JobMetadata | None = None
        self.marks: dict[str, list[int]] = {}
        self.steps_around = StepsAround()
        self._pid = os.getpid()
        self._spool: Spool | None = None  # Once it has ended.
        self._was_subscribed = False

    def __enter__(self) -> "Self":
        if self._subscriber or self._spool:
            raise ProfilerError("a recording runs once. Call profiler_daemon.record() again for another.")
        try:
            self._enter()
        except BaseException:  # From a signal's handler. The `with` statement will not call `__exit__`.
            self.__exit__()
            raise
        return self

    @hold_exceptions
    def _enter(self) -> None:
        self._pid = os.getpid()
        request: Record = {"type": "subscribe", "follow": True, "delay": SECOND}  # Nobody reads it until it ends.
        if self._events is not None:
            request["events"] = self._events
        try:
            self.trouble = self._start(request)
        except (OSError, RuntimeError) as error:  # No thread or no descriptor is to be had.
            self.trouble = f"recording nothing: {describe(error)}"
        if self.trouble and not self._quiet:
            warn(self.trouble)

    def _start(self, request: Record) -> str:
        self._reader = StackReader() if self._stack_rate else None  # First, or the daemon would follow it.
        subscriber = self._subscriber = Subscriber(request, self._address or service_path())
        ready = subscriber.wait_until_settled()
        if self._reader and not subscriber.error:
            self._reader.start(self._stack_rate, subscriber.clock_offset)
        self._pauses, self._metadata = GcPauses(), JobMetadata()
        _running.add(self)
        if subscriber.error:
            return f"recording no counters: {describe(subscriber.error)}"
        notes = [
            subscriber.fell_back and f"{subscriber.fell_back} Using a private daemon.",
            "" if ready else "The daemon is slow to start. The job goes on, and its first ops will have no counts.",
            shortfall(subscriber.unavailable, self._events),
        ]
        return " ".join(filter(None, notes))

    @hold_exceptions
    def __exit__(self, *_: object) -> None:
        subscriber, pauses = self._subscriber, self._pauses
        if self._reader:
            self._reader.stop()
        if subscriber is None or pauses is None or self.is_foreign:
            return
        # Freeing a thread runs Python code that drops exceptions, so that happens here, where they are held.
        watch, self._subscriber, self._pauses, self._metadata = self._metadata, None, None, None
        _running.discard(self)
        pauses.stop()
        offset = subscriber.clock_offset
        metadata = watch.records(offset) if watch else []
        subscriber.stop()
        own = [
            records.hello(),
            *subscriber.gaps,
            *pauses.records(offset),
            *metadata,
            *self.steps_around.records(offset),
        ]
        own.append(records.own_thread(self._pid, subscriber.thread.native_id))
        if pauses.dropped:
            now = clock.now()
            own.append(records.gap("python_gc", now, now, "too many collections", count=pauses.dropped, series=[]))
        own += records.marks(self.marks, offset, subscriber.clock_uncertainty)
        subscriber.spool.seal(own)
        self._spool, self._was_subscribed = subscriber.spool, subscriber.was_subscribed

    def catch_up(self) -> None:
        """Call just before the trace ends."""
        if self._metadata and not self.is_foreign:
            self._metadata.catch_up()
        if self._reader:
            self._reader.stop()

    @property
    def lacks_thread_states(self) -> bool:
        """While it runs."""
        return bool(self._subscriber and THREAD_STATE in self._subscriber.unavailable)

    @property
    def has_stacks(self) -> bool:
        return bool(self._reader and not self._reader.trouble)

    @property
    def is_foreign(self) -> bool:
        """Whether this is a forked child's copy of its parent's recording."""
        return os.getpid() != self._pid

    @property
    def failed(self) -> bool:
        """Whether no daemon was ever reached."""
        return not (self._subscriber.was_subscribed if self._subscriber else self._was_subscribed)

    @property
    def size(self) -> int:
        """In bytes, stacks aside, once it has ended."""
        return self._spool.size if self._spool else 0

    def blocks(self) -> Iterator[bytes]:
        if self._spool is None:
            raise ProfilerError(
                "this recording has not ended. Use it after its `with` block, in the process that began it."
            )
        return itertools.chain(self._spool.blocks(), self._reader.blocks() if self._reader else ())

    @hold_exceptions
    def save(self, path: StrPath) -> None:
        """Write the recording to a file, whole or not at all."""
        blocks = self.blocks()

        def write() -> None:
            with write_whole(path) as file:
                file.writelines(blocks)

        interruptible(write)


@hold_exceptions
def record(perf_events: str | Iterable[str] | None = None) -> Recording:
    """Record the counters of this process and its children inside a `with` block.

    `perf_events` takes `perf list` names. A misspelt one raises ValueError.
    """
    return Recording(event_names(perf_events))


_running: set[Recording] = set()


def _stop_in_child() -> None:
    for recording in list(_running):
        if recording._pauses:
            recording._pauses.stop()


os.register_at_fork(after_in_child=_stop_in_child)
