"""A snapshot of a Python that has no watcher, read by this process."""

import os
import time

from profiler_daemon import pods
from profiler_daemon.client.stack_reader import HOW_TO_READ
from profiler_daemon.records import Record
from profiler_daemon.stacks import snapshot
from profiler_daemon.stacks.daemon_link import packed
from profiler_daemon.stacks.memory import UnreadableError
from profiler_daemon.stacks.tree import Tree


def read_snapshot(pid: int) -> Record:
    """As the daemon's `snapshot` record."""
    host, data, trouble = pods.host_name(), b"", ""
    try:
        data = _take(pid)
    except PermissionError:
        trouble = HOW_TO_READ
    except FileNotFoundError:
        trouble = "there is no such process."
    except (UnreadableError, OSError) as error:
        trouble = str(error)
    whose = {"key": f"{host}-{pid}", "host": host, "pid": pid, "job": None, "rank": None}
    return {"type": "snapshot", **whose, "time": time.time_ns(), "data": data, "trouble": trouble}


def _take(pid: int) -> bytes:
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        tree = Tree(pid, memory, lambda _: None)
    except (UnreadableError, OSError):
        os.close(memory)
        raise
    try:
        return packed({"processes": snapshot.take(tree, {}), "thread": pid})
    finally:
        for process in tree.processes.values():
            process.close()
