"""The records that the socket and a recording carry. docs/protocol.md describes each key."""

import functools
import itertools
import os
from array import array
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import msgpack

VERSION = 1
DEFAULT_SOCKET = "/run/profiler-daemon/daemon.sock"
SOCKET_VARIABLE = "PROFILER_DAEMON_SOCKET"

Record = dict[str, Any]
Kind = Literal["counter", "gauge", "delta", "rate", "state", "span"]
Scope = Literal["host", "cpu", "device", "cgroup", "process", "thread"]
Column = bytes | int | float

# The series that context-switch records feed, and its values.
THREAD_STATE = "thread_state"
THREAD_STATES = ("on_cpu", "runnable", "blocked")
ON_CPU, RUNNABLE, BLOCKED = range(3)

# The series that eBPF feeds, and the values of the second.
WAITS_WATCHED, WAKE_UP, WOKEN_BY, HELD_BY = "waits_watched", "wake_up", "woken_by", "held_by"
WAIT_REASONS = ("disk", "futex", "pipe or socket", "timer", "other")

# What a sampled Python thread was doing, and a flag beside that.
STACK_STATES = ("running", "gil", "lock", "sleep", "pipe", "socket", "poll", "child", "disk", "stopped", "other")
HOLDS_GIL = 128

SHED = "threads"  # The source of the gaps that count threads that were not followed, and not samples.
FOREVER = 1 << 62  # The end of a gap that never closes.
MARK_PREFIX = "profiler_daemon::sync"  # Begins the name of each sync mark in a trace.


class Series(NamedTuple):
    """What a run of samples or spans means. Make one with `declare`."""

    id: int
    name: str
    title: str
    unit: str
    kind: Kind
    scope: Scope
    labels: tuple[tuple[str, str], ...] = ()
    window: int = 0  # A gauge's value is the average over this many nanoseconds before its time.
    accuracy: str = ""  # "exact" or "sampled" on a thread's series that is to be counted on ops.
    user_only: bool = False
    derive: str = ""  # "switches" or "on_cpu": it has no samples, and follows from the thread's states.
    states: tuple[str, ...] = ()
    per_op: str = ""  # Of spans: the key under which each op gets the microseconds that they cover of it.

    def record(self) -> Record:
        given = {key: value for key, value in self._asdict().items() if value != self._field_defaults.get(key)}
        return {"type": "series", **given, "labels": dict(self.labels)}


_ids = itertools.count(1)


@functools.lru_cache(maxsize=8192)
def declare(name: str, title: str, unit: str, kind: Kind, scope: Scope, **details: Any) -> Series:
    """The same declaration gives the same series while it is cached. Readers join series by name and labels."""
    return Series(next(_ids), name, title, unit, kind, scope, **details)


@functools.lru_cache(maxsize=8192)
def redeclare(series: Series) -> Series:
    """Another process's series, under an id of this one's."""
    return series._replace(id=next(_ids))


class Packet(NamedTuple):
    """One packed record, with what is needed to queue it without unpacking it."""

    data: bytes
    series: tuple[Series, ...] = ()  # To be declared before `data`.
    rows: int = 0  # Only a packet with rows may be dropped.
    start: int = 0
    end: int = 0


def pack(record: Record) -> bytes:
    # Paths and process names need not be UTF-8, and msgpack strings must be.
    data: bytes = msgpack.packb(record, unicode_errors="replace")
    return data


def packet(record: Record) -> Packet:
    return Packet(pack(record))


def hello(**details: Any) -> Record:
    return {"type": "hello", "version": VERSION, **details}


def samples(series: Series, times: bytes, keys: Column, values: Column, value_format: str = "d") -> Packet:
    """Samples of one series. `times` is in order."""
    record = {
        "type": "samples",
        "rows": len(times) // 8,
        "series": series.id,
        "time": times,
        "key": keys,
        "value": values,
    }
    if value_format != "d":
        record["format"] = value_format
    stamps = memoryview(times).cast("q")
    return Packet(pack(record), (series,), len(stamps), stamps[0], stamps[-1])


def gap(
    source: str,
    start: int,
    end: int,
    reason: str,
    *,
    count: int | None = None,
    series: Iterable[str] | None = None,
    key: int | None = None,
) -> Record:
    """Say that data is missing: of the named series or of all, for one key or for all."""
    optional = {"count": count, "series": None if series is None else list(series), "key": key}
    record = {"type": "gap", "source": source, "start": start, "end": end, "reason": reason}
    return record | {name: value for name, value in optional.items() if value is not None}


def time_column(times: Iterable[int], offset: int) -> bytes:
    """A job's times, packed and moved onto the daemon's clock."""
    return array("q", [time + offset for time in times]).tobytes()


def own_thread(pid: int, tid: int | None) -> Record:
    """Leaves one of the client's threads out of its job's counts."""
    return {"type": "note", "source": "client", "pid": pid, "reader_tid": tid}


def marks(times_by_name: dict[str, list[int]], offset: int, uncertainty: int) -> list[Record]:
    return [
        {"type": "marks", "name": name, "times": [time + offset for time in times], "uncertainty": uncertainty}
        for name, times in times_by_name.items()
    ]


def unavailable(name: str, reason: str) -> Record:
    return {"type": "unavailable", "name": name, "reason": reason}


def chosen_socket(flag: str | None = None) -> str | None:
    """The socket that the user named, if any."""
    return flag or os.environ.get(SOCKET_VARIABLE) or None
