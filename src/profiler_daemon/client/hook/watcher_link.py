"""The job's side of its watcher: the reader that samples it for as long as it lives, and answers when it is stuck."""

import contextlib
import os
import subprocess
import sys
import threading

from profiler_daemon import flight_recorder
from profiler_daemon.client.connection import service_path
from profiler_daemon.client.hook.meter import Meter
from profiler_daemon.client.identity import own_identity
from profiler_daemon.client.reader_process import ReaderProcess
from profiler_daemon.records import Record

VARIABLE = "PROFILER_DAEMON_WATCH"
_MOST_STARTS = 4


class WatcherLink:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._reader: ReaderProcess | None = None
        self._starts = _MOST_STARTS if os.environ.get(VARIABLE) == "0" else 0
        self._lock = threading.Lock()

    def start(self) -> None:
        """If there may be a daemon to tell, and this may be a process that trains. It can be called again."""
        if self._reader or self._starts >= _MOST_STARTS or not (self._meter.count or may_train()):
            return
        if os.path.exists(path := service_path()) and self._lock.acquire(blocking=False):
            self._starts += 1
            try:
                with contextlib.suppress(OSError, subprocess.SubprocessError):
                    reader = self._reader = ReaderProcess("watcher", os.getpid())
                    reader.say("job", os.fsencode(os.path.abspath(path)), own_identity())
            finally:
                self._lock.release()

    def tend(self, identity: Record) -> None:
        """From the hook's thread, twice a second."""
        self.start()
        if not (reader := self._reader):
            return
        meter = self._meter
        reader.say("steps", identity, meter.count, meter.last_time, int(meter.usual), meter.longest, meter.thread_id)
        try:
            while message := reader.hear(0):
                if message[0] == "collectives":
                    reader.say("collectives", _collectives())
                elif message[0] == "failed":
                    self._starts = _MOST_STARTS
        except OSError:
            reader.close()
            self._reader = None


def may_train() -> bool:
    """A spawned worker runs the job's script again. A rank that multiprocessing started is watched once it steps."""
    multiprocessing = sys.modules.get("multiprocessing.process")
    if multiprocessing and (
        multiprocessing.parent_process() or hasattr(multiprocessing.current_process(), "_inheriting")
    ):
        return False
    return not any("compile_worker" in word for word in sys.orig_argv[:3])


def _collectives() -> Record | None:
    """A dump holds the GIL for up to 0.1 s, so it is asked only of a job that has stopped."""
    with contextlib.suppress(Exception):
        binding, world = (
            sys.modules["torch"]._C._distributed_c10d,
            sys.modules["torch.distributed"].distributed_c10d._world,
        )
        found: Record = {"groups": {}, "pending": []}
        for dump in filter(None, (getattr(binding, name, None) for name in ("_dump_fr_trace", "_dump_nccl_trace"))):
            part = flight_recorder.summarize(flight_recorder.load(dump(True, False, False)))
            found["groups"] |= {
                name: each for name, each in part["groups"].items() if each["reached"] or name not in found["groups"]
            }
            found["pending"] += part["pending"]
        for group, name in list(world.pg_names.items()):  # gloo's dump does not list a group's ranks.
            if name in found["groups"]:
                found["groups"][name]["ranks"] = _as_range(sorted(world.pg_group_ranks[group]))
        return found if found["groups"] else None
    return None


def _as_range(ranks: list[int]) -> list[int] | Record:
    """Thousands of ranks would not fit a message."""
    return {"first": ranks[0], "count": len(ranks)} if ranks[-1] - ranks[0] + 1 == len(ranks) else ranks
