"""The watchers of attached jobs: their samples come in, and requests for snapshots go out."""

import functools
import itertools
import time
from collections.abc import Callable

import msgspec

from profiler_daemon import clock
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.base import Cost
from profiler_daemon.collectors.processes import Process
from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.journal.entry import Entry, key_of
from profiler_daemon.daemon.journal.service import JournalService
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.requests import Attach, Exited, RefusedError, Report, Sampled, SnapshotPart, Stacks, Watch
from profiler_daemon.daemon.triggers.job_registry import JobRegistry
from profiler_daemon.journal.jobs import without_launchers
from profiler_daemon.records import Record
from profiler_daemon.units import MIB, MILLISECOND

_PATIENCE = 1500 * MILLISECOND
_MOST_SNAPSHOT = MIB
_NO_WATCHER = "it has no watcher. Its profiler-daemon is older, or its Python is one that the reader does not know."
_SILENT = "its watcher did not answer. Is its cgroup frozen, or every process of the job stopped?"


class Watcher:
    def __init__(self, process: Process, connection: Connection, identity: Attach, journal: JournalService) -> None:
        self.process, self.identity = process, identity
        self.steps, self.stepped_at = 0, clock.now()
        self._connection, self._journal = connection, journal
        self._numbers, self._number, self._data = itertools.count(1), 0, b""
        self._waiting: list[Callable[[bytes], None]] = []

    @property
    def is_awaited(self) -> bool:
        return bool(self._waiting)

    def ask(self, loop: Loop, answer: Callable[[bytes], None]) -> None:
        """Those who ask at once share a snapshot. It is empty if none comes."""
        if not self._waiting:
            self._number, self._data = next(self._numbers), b""
            self._connection.send({"type": "snapshot", "id": self._number})
            loop.call_later(_PATIENCE, functools.partial(self._answer, self._number, b""))
        self._waiting.append(answer)

    def _answer(self, number: int, data: bytes) -> None:
        while number == self._number and self._waiting:
            self._waiting.pop()(data)

    def receive(self, report: Report) -> None:
        if isinstance(report, Sampled):
            self.steps, self.stepped_at = report.steps, report.stepped_at
            self._journal.receive_samples(self.process, report.data, report.steps)
        elif isinstance(report, SnapshotPart) and report.id == self._number and len(self._data) < _MOST_SNAPSHOT:
            self._data += report.data
            if report.is_last:
                self._answer(report.id, self._data)
        elif isinstance(report, Exited) and (ending := self._journal.ending(self.process)) and ending.status is None:
            ending.status = report.status

    def cost(self) -> Cost:
        return Cost()

    def stop(self, reason: str) -> None:
        self._connection.catch_up()
        self._connection.finish()


class Watchers:
    def __init__(self, loop: Loop, registry: JobRegistry, journal: JournalService) -> None:
        self._loop, self._registry, self._journal = loop, registry, journal
        self._watchers: dict[Process, Watcher] = {}

    def add(self, connection: Connection, request: Watch, process: Process) -> Watcher:
        if connection.peer.uid not in (0, process.owner):
            raise RefusedError("not_yours", "only a job's owner reports its stacks.")
        identity = Attach(request.job_ids, request.rank, request.master_port)
        watcher = connection.holder = self._watchers[process] = Watcher(process, connection, identity, self._journal)
        connection.on_close.append(lambda: self._remove(watcher))
        self._entry(process)
        return watcher

    def _remove(self, watcher: Watcher) -> None:
        if self._watchers.get(watcher.process) is watcher:
            del self._watchers[watcher.process]

    def _entry(self, process: Process) -> Entry | None:
        return self._journal.entry(process, (self._registry.attached.get(process) or self._watchers[process]).identity)

    def _ranks(self) -> dict[Process, Entry]:
        entries = {
            each: entry for each in {**self._watchers, **self._registry.attached} if (entry := self._entry(each))
        }
        kept = {each.key for each in without_launchers(entry.rank for entry in entries.values())}
        return {process: entry for process, entry in entries.items() if entry.rank.key in kept}

    def last_steps(self) -> dict[Process, tuple[str, int]]:
        """Of each rank that has stepped: its job, and when it last did. A watcher remembers that over a restart."""
        found = {}
        for process, entry in self._ranks().items():
            job, watcher = self._registry.attached.get(process), self._watchers.get(process)
            times = [job.last_step.end] if job and job.last_step else []
            if times := times + ([watcher.stepped_at] if watcher and watcher.steps else []):
                found[process] = entry.rank.job, max(times)
        return found

    def answer(self, connection: Connection, request: Stacks, target: Process | None) -> None:
        peer, ranks = connection.peer, self._ranks()
        if target:
            own = key_of(target.pid, target.started)
            chosen = [each for each, entry in ranks.items() if own in (entry.rank.key, *entry.rank.ancestors)]
        elif request.job is not None:
            chosen = [each for each, entry in ranks.items() if entry.rank.is_named(request.job)]
        else:
            chosen = list(ranks)
        left = {each for each in chosen if peer.may_see(each)}

        def send(process: Process | None, data: bytes, trouble: str = _SILENT) -> None:
            if process:
                left.remove(process)
                connection.send(_snapshot(connection, process, ranks[process], data, trouble))
            if not left:
                connection.send({"type": "end", "reason": "stopped"})
                connection.finish()

        send(None, b"")
        for process in list(left):
            if watcher := self._watchers.get(process):
                watcher.ask(self._loop, functools.partial(send, process))
            else:
                send(process, b"", _NO_WATCHER)


def _snapshot(connection: Connection, process: Process, entry: Entry, data: bytes, trouble: str) -> Record:
    rank, task = entry.rank, processes.read_task(process.pid, process.pid)
    whose = {"key": rank.key, "host": rank.host, "pid": rank.pid, "job": rank.job, "rank": rank.rank}
    whose |= {"in_pod": msgspec.to_builtins(rank.pod)} if rank.pod else {}
    about = {"local_pid": task and connection.peer.local_pid(task), "time": time.time_ns()}
    return {"type": "snapshot", **whose, **about, "data": data, "trouble": trouble * (not data)}
