"""The journal as the daemon's loop sees it. All that touches the disk runs on one other thread."""

import functools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from profiler_daemon import packing, records
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.base import EVERYONE
from profiler_daemon.collectors.processes import Process, Task, Tenant
from profiler_daemon.config.schema import MAX_INTERVAL, JournalSettings
from profiler_daemon.daemon import losses
from profiler_daemon.daemon.background import Background
from profiler_daemon.daemon.collector_scheduler import Delivery
from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.journal.endings import Ending, count_oom_kills
from profiler_daemon.daemon.journal.entry import Entry, is_running, shared_levels
from profiler_daemon.daemon.kubernetes.directory import PodDirectory
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.peer import Peer
from profiler_daemon.daemon.requests import Attach, Journal, RefusedError
from profiler_daemon.errors import ProfilerError, describe
from profiler_daemon.journal.chunks import Batch, Ended, Rank, Recent
from profiler_daemon.journal.jobs import without_launchers
from profiler_daemon.records import Packet, Record
from profiler_daemon.units import HOUR, MIB, SECOND

if TYPE_CHECKING:
    from profiler_daemon.daemon.journal.store import Store

log = logging.getLogger(__name__)

_MOST_WAITING = 16 * MIB  # Of one user's, while the disk is full or slow.
_MOST_READERS = 4  # Of one user's at once. Each answer is held in memory.

Taken = tuple[Rank, Recent | None, int]


class _Waiting:
    def __init__(self) -> None:
        self.taken: list[Taken] = []
        self.size = 0
        self.is_writing = False
        self.trouble = ""


class JournalService:
    is_waiting = False

    def __init__(self, loop: Loop, pods: PodDirectory, catch_up: Callable[[], None]) -> None:
        """`catch_up` takes in what jobs and their watchers have sent."""
        self._catch_up = catch_up
        self.settings, self._pods = JournalSettings(enabled=False), pods
        self._loop, self._disk, self._folder = loop, Background(loop, "journal"), Path()
        self._entries: dict[Process, Entry] = {}
        self._endings: dict[Process, Ending] = {}
        self._users: dict[Tenant, _Waiting] = {}
        self._readers = Counter[Tenant]()
        self._expired_at = 0.0

    def configure(self, settings: JournalSettings, state: Path) -> None:
        self.settings, self._folder, self._expired_at = settings, state / "journal", 0.0

    def entry(self, process: Process, identity: Attach, task: Task | None = None) -> Entry | None:
        """It is kept from now until the process ends, with the journal off too, since it names the job."""
        if (entry := self._entries.get(process)) is None:
            if (task := processes.read_task(process.pid, process.pid) or task) is None:
                return None
            entry = self._entries[process] = Entry(process, task)
            on_end = functools.partial(self._ended, process)
            self._endings[process] = Ending(self._loop, process, self._catch_up, on_end)
        self._identify(process, entry, identity)
        return entry

    def name_pods(self) -> None:
        """For names that came after their processes."""
        for process, entry in self._entries.items():
            self._identify(process, entry, Attach(entry.rank.job_ids, entry.rank.rank, entry.rank.master_port))

    def _identify(self, process: Process, entry: Entry, identity: Attach) -> None:
        entry.rank.pod = self._pods.find(process.container)
        entry.identify(self._pods.identify(process.container, identity))

    def ending(self, process: Process) -> Ending | None:
        return self._endings.get(process)

    def receive_steps(self, process: Process, packet: Packet, steps: int) -> None:
        if entry := self._entries.get(process):
            entry.rank.steps = steps
            if self.settings.enabled and packet.rows:
                entry.add_steps(msgspec.msgpack.decode(packet.data, type=Batch), packet.rows)

    def receive_samples(self, process: Process, data: bytes, steps: int) -> None:
        if entry := self._entries.get(process):
            entry.rank.steps = max(entry.rank.steps, steps)
            if self.settings.enabled and data and entry.size < MIB // 4:
                entry.add_samples(data)

    def interval_for(self, source: str) -> int | None:
        return MAX_INTERVAL if self._entries and self.settings.enabled else None

    def followed(self) -> Iterable[Process]:
        return ()

    def receive(self, delivery: Delivery) -> None:
        if self._entries and self.settings.enabled:
            rows = delivery.reading.batch.rows
            shared = shared_levels(rows.get(EVERYONE))
            for process, entry in self._entries.items():
                entry.add_readings(rows.get(process.pid), shared, delivery.reading.time)

    def tick(self) -> None:
        count = functools.cache(count_oom_kills)  # Ranks share the host's file, and often their cgroup's.
        for ending in list(self._endings.values()):
            ending.tick(count)
        self.flush()
        if self.settings.enabled and time.monotonic() > self._expired_at:
            self._expired_at = time.monotonic() + HOUR / SECOND
            if self._folder.is_dir():  # A host that has had no job needs no thread.
                self._disk.run(functools.partial(_expire, self._folder, self.settings), lambda _: None)

    def _ended(self, process: Process, ended: Ended) -> None:
        """Its last steps and samples may still be on their way."""
        self._entries[process].rank.ended = ended
        self.flush()
        self._loop.call_later(SECOND, functools.partial(self._forget, process))

    def _forget(self, process: Process) -> None:
        self.flush()
        del self._entries[process], self._endings[process]

    def flush(self) -> None:
        now = time.time_ns()
        for process, entry in self._entries.items() if self.settings.enabled else ():
            user, rank, size = self._users.setdefault(process.tenant, _Waiting()), entry.rank, entry.size + 1000
            rank.last = (rank.ended and rank.ended.time) or now
            chunk, steps = entry.take()
            if user.size + size > _MOST_WAITING:
                losses.LOST["journal"] += steps
                user.taken, chunk, steps = [each for each in user.taken if each[1] or each[0].key != rank.key], None, 0
            user.size += size * bool(chunk)
            user.taken.append((msgspec.structs.replace(rank), chunk, steps))
        for tenant, user in list(self._users.items()):
            if user.taken and not user.is_writing:
                taken, size, user.taken, user.is_writing = user.taken, user.size, [], True
                work = functools.partial(_write, self._folder, tenant, taken, self.settings)
                self._disk.run(work, functools.partial(self._written, user, taken, size))
            elif not user.taken and not user.is_writing:
                del self._users[tenant]

    def _written(self, user: _Waiting, taken: list[Taken], size: int, result: Callable[[], None]) -> None:
        user.is_writing = False
        try:
            result()
        except Exception as error:
            if user.trouble != (trouble := describe(error)):
                log.warning("the journal waits in memory: %s", trouble)
            user.taken, user.trouble = taken + user.taken, trouble
        else:
            user.size, user.trouble = user.size - size, ""
            if any(rank.ended for rank, _, _ in user.taken):
                self.flush()

    def close(self) -> None:
        """After the loop has stopped."""
        for user in self._users.values():
            user.is_writing = False
        self.flush()
        if self._users:
            done = threading.Event()
            self._disk.run(done.set, lambda _: None)
            done.wait(5)

    def answer(self, connection: Connection, request: Journal) -> None:
        peer = connection.peer
        if not self.settings.enabled:
            raise RefusedError("failed", "this daemon keeps no journal. Set journal.enabled in its config.")
        if self._readers[peer.tenant] >= _MOST_READERS:
            raise RefusedError("limit", f"a user reads the journal at most {_MOST_READERS} times at once. Try again.")
        self._readers[peer.tenant] += 1
        connection.on_close.append(functools.partial(self._has_read, peer.tenant))
        self.flush()
        troubles = [
            each.trouble
            for tenant, each in self._users.items()
            if each.trouble and (peer.is_operator or tenant == peer.tenant)
        ]
        living = {entry.rank.key for entry in self._entries.values()}
        work = functools.partial(_read, self._folder, peer, request, living)
        self._disk.run(work, functools.partial(_send, connection, troubles))

    def _has_read(self, tenant: Tenant) -> None:
        self._readers -= Counter([tenant])  # Which drops a count of zero.


def _store(folder: Path, name: object) -> "Store":
    """SQLite is loaded only once there is a job."""
    from profiler_daemon.daemon.journal.store import Store

    return Store(folder / f"{name}.sqlite")


def _all_stores(folder: Path) -> list["Store"]:
    return [_store(folder, path.stem) for path in sorted(folder.glob("*.sqlite"))]


def _write(folder: Path, tenant: Tenant, taken: list[Taken], settings: JournalSettings) -> None:
    entries = [(rank, packing.pack(chunk) if chunk else None, steps) for rank, chunk, steps in taken]
    _store(folder, tenant).write(entries, time.time_ns() - settings.duration, settings.disk_per_user)


def _expire(folder: Path, settings: JournalSettings) -> None:
    for store in _all_stores(folder):
        try:
            store.write([], time.time_ns() - settings.duration, settings.disk_per_user)
            if not store.path.stem.isdigit() and not store.ranks():  # A pod's. Its uid will not come again.
                store.path.unlink()
        except (OSError, ProfilerError) as error:
            log.warning("%s", describe(error))


def _read(folder: Path, peer: Peer, request: Journal, living: set[str]) -> list[Record]:
    """Where two users have one job id, an operator gets their own, or else both."""
    found, own = list[Record](), str(peer.tenant)
    stores = [each for each in _all_stores(folder) if peer.is_operator or each.path.stem == own]
    for store in sorted(stores, key=lambda each: each.path.stem != own):
        ranks = [each for each in without_launchers(store.ranks()) if peer.may_see_owner(each.uid, peer.container.pod)]
        for rank in (each for each in ranks if not each.ended and each.key not in living and not is_running(each.key)):
            rank.ended = Ended("unknown")
        if request.job is None:
            found += ({"type": "rank", **msgspec.to_builtins(each)} for each in ranks)
            continue
        ranks = [each for each in ranks if each.is_named(request.job)]
        since = max((each.last for each in ranks), default=0) - (request.last or records.FOREVER)
        for rank, chunks in zip(ranks, store.chunks([each.key for each in ranks], since), strict=True):
            found += [
                {"type": "rank", **msgspec.to_builtins(rank)},
                *({"type": "chunk", "data": each} for each in chunks),
            ]
        if ranks and store.path.stem == own:
            break
    return found


def _send(connection: Connection, troubles: list[str], result: Callable[[], list[Record]]) -> None:
    def packets(found: list[Record]) -> Iterator[Packet]:
        yield from (records.packet(records.unavailable("journal", each)) for each in troubles)
        yield from map(records.packet, found)
        yield records.packet({"type": "end", "reason": "stopped"})

    try:
        connection.stream(packets(result()))
    except Exception as error:
        connection.refuse(RefusedError("failed", describe(error)))
