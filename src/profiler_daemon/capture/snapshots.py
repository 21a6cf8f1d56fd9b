"""Asking this host's daemon for snapshots and for its journal."""

import contextlib
from collections.abc import Iterator

from profiler_daemon.capture.local_snapshot import read_snapshot
from profiler_daemon.client.connection import COMMAND_PATIENCE, Connection, LostDaemonError, QuietDaemonError
from profiler_daemon.records import Record

_DISK_PATIENCE = 60.0


def _ask(address: str | bytes, request: Record, patience: float) -> Iterator[Record]:
    with contextlib.closing(Connection(address, COMMAND_PATIENCE)) as connection:
        connection.send_about({key: value for key, value in request.items() if value is not None})
        try:
            while (record := connection.receive(patience))["type"] != "end":
                yield record
        except QuietDaemonError:
            raise LostDaemonError(
                f"{connection.name} did not answer. It is stuck, or too old for this: upgrade it, or restart it."
            ) from None


def ask_journal(address: str | bytes, job: str | None = None, last: int | None = None) -> list[Record]:
    """With no job, only the `rank` records of all."""
    return list(_ask(address, {"type": "journal", "job": job, "last": last}, _DISK_PATIENCE))


def ask_snapshots(address: str | bytes, job: str | None = None, pid: int | None = None) -> list[Record]:
    """With neither, of all of this user's jobs. What no watcher gave is read from here, where that is allowed."""
    found = list(_ask(address, {"type": "stacks", "job": job, "pid": pid}, COMMAND_PATIENCE))
    for record in (each for each in found if not each["data"] and each["local_pid"]):
        record["data"] = read_snapshot(record["local_pid"])["data"]
    return found
