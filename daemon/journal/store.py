"""One user's journal: an SQLite file, in which each write is one transaction. Every call may wait for the disk."""

import contextlib
import logging
import re
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from profiler_daemon import packing
from profiler_daemon.errors import ProfilerError
from profiler_daemon.journal.chunks import VERSION, Ended, Rank
from profiler_daemon.journal.stretch import Stretch
from profiler_daemon.journal.thinning import thin, unfinished_step
from profiler_daemon.units import MIB, MINUTE

log = logging.getLogger(__name__)

_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE ranks (
    key TEXT PRIMARY KEY, about BLOB NOT NULL, steps INTEGER NOT NULL, last INTEGER NOT NULL, ended BLOB
);
CREATE TABLE chunks (
    rank TEXT NOT NULL, level INTEGER NOT NULL, end INTEGER NOT NULL, steps INTEGER NOT NULL, data BLOB NOT NULL
);
CREATE INDEX of_rank ON chunks (rank, level, end, steps);
CREATE INDEX by_age ON chunks (end);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_UPSERT = """
INSERT INTO ranks VALUES (?, ?, ?, ?, ?) ON CONFLICT (key) DO UPDATE SET about = excluded.about,
    steps = max(steps, excluded.steps), last = max(last, excluded.last), ended = coalesce(excluded.ended, ended)
"""
_DATA = "CAST(coalesce(data, '') AS BLOB)"  # In a damaged row, a value can be of any type.
# A process's last steps stay whole. Older ones are thinned this much at a time.
WHOLE_TIME, _WHOLE_STEPS, _THINNED_TIME, _THINNED_STEPS = 10 * MINUTE, 20_000, 10 * MINUTE, 10_000
_MOST_OF_A_LEVEL, _JOINED = 100, 6  # Beyond so many chunks, the oldest few become one of the next level.
_MOST_READ = 256 * MIB
# sqlite3 raises the same class for these as for a full disk.
_DAMAGE = re.compile(r"no such (table|column)|columns but|Could not decode|unsupported file format")

Entry = tuple[Rank, bytes | None, int]  # With what is new of it, as a packed chunk, and how many steps that holds.


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        """A damaged file is set aside, so that the next write begins a new one."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > VERSION:
                    raise ProfilerError(f"{self.path} is a version {version} journal. Upgrade profiler-daemon.")
                if not version:
                    database.executescript(_SCHEMA)
                database.execute("BEGIN")
                yield database
                database.execute("COMMIT")
        except (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeDecodeError) as error:
            if isinstance(error, sqlite3.OperationalError) and not _DAMAGE.search(str(error)):
                raise ProfilerError(f"cannot use {self.path}: {error}. Make room there, or change state_dir.") from None
            aside = self.path.replace(self.path.with_suffix(".damaged"))
            raise ProfilerError(f"{self.path} is damaged ({error}). It is now {aside}, and a new one begins.") from None

    def write(self, entries: Sequence[Entry], oldest: int, most_bytes: int) -> None:
        """What ended before the time `oldest` goes, and then the oldest until the file fits."""
        with self._open() as database:
            for rank, data, steps in entries:
                about, ended = msgspec.msgpack.encode(rank), rank.ended and msgspec.msgpack.encode(rank.ended)
                database.execute(_UPSERT, (rank.key, about, rank.steps, rank.last, ended))
                if data:
                    database.execute("INSERT INTO chunks VALUES (?, 0, ?, ?, ?)", (rank.key, rank.last, steps, data))
                    _thin_recent(database, rank.key, rank.last)
            database.execute("DELETE FROM chunks WHERE end < ?", (oldest,))
            if not entries:
                database.execute("DELETE FROM ranks WHERE last < ?", (oldest,))
            _make_room(database, most_bytes)

    def ranks(self) -> list[Rank]:
        with self._open() as database:
            return _ranks(database)

    def chunks(self, keys: Sequence[str], since: int) -> list[list[bytes]]:
        """For each, the oldest first."""
        found, size = list[list[bytes]](), 0
        with self._open() as database:
            for key in keys:
                query = f"SELECT {_DATA} FROM chunks WHERE rank = ? AND end >= ? ORDER BY end, level DESC"
                found.append([data for (data,) in database.execute(query, (key, since))])
                if (size := size + sum(map(len, found[-1]))) > _MOST_READ:
                    raise ProfilerError("that is too much of the journal at once. Ask for less, with --last.")
        return found


def _ranks(database: sqlite3.Connection) -> list[Rank]:
    found = []
    for about, steps, last, ended in database.execute("SELECT about, steps, last, ended FROM ranks"):
        if not (isinstance(about, bytes) and isinstance(ended, bytes | None) and type(steps) is type(last) is int):
            raise sqlite3.DatabaseError("a process's row has a value of the wrong type")
        rank = msgspec.msgpack.decode(about, type=Rank)
        rank.steps, rank.last, rank.ended = steps, last, msgspec.msgpack.decode(ended, type=Ended) if ended else None
        found.append(rank)
    return found


def _listed(database: sqlite3.Connection, key: str, level: int) -> list[tuple[int, int, int]]:
    query = "SELECT rowid, end, steps FROM chunks WHERE rank = ? AND level = ? ORDER BY end"
    return database.execute(query, (key, level)).fetchall()


def _thin_recent(database: sqlite3.Connection, key: str, now: int) -> None:
    query = "SELECT min(end), sum(steps) FROM chunks WHERE rank = ? AND level = 0"
    first, steps = database.execute(query, (key,)).fetchone()
    if now - first < WHOLE_TIME + _THINNED_TIME and steps < _WHOLE_STEPS + _THINNED_STEPS:
        return
    old = []
    for chunk in _listed(database, key, 0)[:-1]:
        if now - chunk[1] < WHOLE_TIME and steps <= _WHOLE_STEPS:
            break
        old.append(chunk)
        steps -= chunk[2]
    if old:
        _join(database, key, old, 1)
        join_old(database, key)


def join_old(database: sqlite3.Connection, key: str) -> None:
    level = 1
    while len(listed := _listed(database, key, level)) > _MOST_OF_A_LEVEL:
        level += 1
        _join(database, key, listed[:_JOINED], level)


def _join(database: sqlite3.Connection, key: str, old: list[tuple[int, int, int]], level: int) -> None:
    ids, end = [chunk[:1] for chunk in old], old[-1][1]
    query = f"SELECT {_DATA} FROM chunks WHERE rowid = ?"
    stretch = Stretch(database.execute(query, each).fetchone()[0] for each in ids)
    database.executemany("DELETE FROM chunks WHERE rowid = ?", ids)
    insert = "INSERT INTO chunks VALUES (?, ?, ?, ?, ?)"
    if rest := unfinished_step(stretch):
        database.execute(insert, (key, 0, end, 0, packing.pack(rest)))
    database.execute(insert, (key, level, end, sum(chunk[2] for chunk in old), packing.pack(thin(stretch))))


def _make_room(database: sqlite3.Connection, most_bytes: int) -> None:
    """A process's own row goes with its last chunk."""
    pages = "pragma_page_count, pragma_freelist_count, pragma_page_size"
    used = f"SELECT (page_count - freelist_count) * page_size FROM {pages}"
    while database.execute(used).fetchone()[0] > most_bytes:
        query = "SELECT min(last) FROM (SELECT min(end) AS last FROM chunks UNION ALL SELECT min(last) FROM ranks)"
        if (oldest := database.execute(query).fetchone()[0]) is None:
            return
        database.execute("DELETE FROM chunks WHERE end <= ?", (oldest,))
        database.execute("DELETE FROM ranks WHERE last <= ?", (oldest,))
