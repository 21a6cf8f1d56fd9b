"""Where the progress and results go of a capture that the daemon has ordered."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from profiler_daemon import records
from profiler_daemon.client.connection import Connection
from profiler_daemon.client.hook.inside_stacks import InsideStacks
from profiler_daemon.client.job_metadata import JobMetadata
from profiler_daemon.client.stack_reader import StackReader
from profiler_daemon.client.steps_around import StepsAround
from profiler_daemon.jobs import OWN_THREADS, stack_rate
from profiler_daemon.records import Record

if TYPE_CHECKING:
    from profiler_daemon.client.hook.session import Session


class DaemonOutlet:
    """Nothing here waits: what a stuck daemon does not take is dropped."""

    def __init__(self, connection: Connection, order: Record, send_steps: Callable[[], None]) -> None:
        self._connection, self._number, self._send_steps = connection, order["id"], send_steps
        self._rate, self._reader = stack_rate(order), None
        if self._rate:  # It loads while the job goes on to the start.
            self._reader = StackReader()
            if order.get("start_at") is None and order.get("start_step") is None:
                self._reader.ask_to_start(self._rate, connection.clock_offset)
        self._records: list[Record] = []
        self._metadata: JobMetadata | None = None

    def _send(self, state: str, fds: Sequence[int] = (), **details: object) -> None:
        self._connection.send({"type": "progress", "capture": self._number, "state": state, **details}, fds)

    def report(self, state: str, note: str = "", pause: int = 0, missed_steps: bool = False) -> None:
        if state == "running":
            self._metadata = JobMetadata()
            if self._reader:
                self._reader.start(self._rate, self._connection.clock_offset)
        elif state == "saving" and self._metadata:
            self._metadata.catch_up()
            if self._reader:
                self._reader.ask_to_stop()
        elif state == "done":
            self._send_steps()
            self._end_metadata()
            self._stop_reader()
            with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:  # conda's Python has no memfd_create.
                file.writelines(map(records.pack, [records.hello(), *_own_threads(), *self._records]))
                file.writelines(self._reader.blocks() if self._reader else ())
                file.flush()
                self._send("part", [file.fileno()], part="records")
        self._send(state, note=note[:1000], pause=pause, missed_steps=missed_steps)

    def _end_metadata(self) -> None:
        metadata, self._metadata = self._metadata, None
        if metadata:
            self._records += metadata.records(self._connection.clock_offset)

    @property
    def has_stacks(self) -> bool:
        return bool(self._reader and not self._reader.trouble)

    @property
    def is_starting(self) -> bool:
        return bool(self._reader and self._reader.is_starting)

    def _stop_reader(self) -> None:
        if self._reader:
            self._reader.stop()

    def close(self) -> None:
        self._end_metadata()
        self._stop_reader()

    def beat(self, state: str) -> None:
        self._send(state)

    def hand_over_records(self, source: InsideStacks | StepsAround) -> None:
        self._records += source.records(self._connection.clock_offset)

    def hand_over(self, session: "Session") -> None:
        self._end_metadata()
        self._records += records.marks(session.marks, self._connection.clock_offset, self._connection.clock_uncertainty)
        with session.exported() as fd:
            self._send("part", [fd], part="trace")


def _own_threads() -> list[Record]:
    ids = [thread.native_id for thread in threading.enumerate() if thread.name.startswith(OWN_THREADS)]
    return [records.own_thread(os.getpid(), tid) for tid in ids]
