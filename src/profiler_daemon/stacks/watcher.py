"""The reader that stays with an attached job. It sends the daemon a few samples a second, and snapshots on request.

It has its own connection, so it answers for a job that is stopped or cannot get the GIL.
"""

import contextlib
import os
import select
import socket
import time
from collections import deque
from typing import Any

from profiler_daemon import clock, exits, records
from profiler_daemon.jobs import CHILD_THREAD, OTHER_THREAD, OWN_THREADS, STEPPING_THREAD, WATCH_RATE
from profiler_daemon.places import FETCHING_FILE
from profiler_daemon.records import Record
from profiler_daemon.stacks import messages, snapshot, waits
from profiler_daemon.stacks.batch import Batch, StackTree
from profiler_daemon.stacks.daemon_link import PART, DaemonLink, packed
from profiler_daemon.stacks.interpreter import Stack
from profiler_daemon.stacks.memory import UnreadableError
from profiler_daemon.stacks.own_process import prepare, take_answer
from profiler_daemon.stacks.sampler import SELDOM, Sampler
from profiler_daemon.stacks.tree import Tree
from profiler_daemon.units import SECOND

_INTERVAL = SECOND // WATCH_RATE
_REMEMBERED = 150 * WATCH_RATE  # Of the stepping thread's samples.
_STEPS = ("steps", "stepped_at", "usual", "longest", "thread")


def main(starter: int, pid: int, control_fd: int, memory_fd: int) -> None:
    """It ends with the job, or when the job closes the control socket."""
    os.chdir("/")
    with socket.socket(fileno=control_fd) as control, contextlib.suppress(OSError):
        try:
            watcher = _Watcher(control, pid, memory_fd)
        except UnreadableError as error:
            messages.send(control, ["failed", str(error)])
            return
        prepare()
        watcher.serve()


class _Watcher:
    def __init__(self, control: socket.socket, pid: int, memory_fd: int) -> None:
        self._control, self._pid = control, pid
        self._pidfd: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(pid)
        self._tree = Tree(pid, memory_fd, lambda child: self._say("open", child))
        self._sampler = Sampler(self._tree, _INTERVAL, lambda: self._say("names"), has_leaves=False, pace=SELDOM)
        self._link, self._path = DaemonLink(pid, self._pidfd), b""
        self._identity: Record = {}
        self._steps: Record = dict.fromkeys(_STEPS, 0) | {"stepped_at": clock.now(), "thread": pid}
        self._heard: int | None = None  # From the job's hook, which needs the GIL to say anything.
        self._collectives: Record | None = None
        self._history: deque[tuple[int, Stack]] = deque(maxlen=_REMEMBERED)
        self._has_job = True

    def _say(self, *message: object) -> None:
        with contextlib.suppress(OSError):
            messages.send(self._control, message)

    def serve(self) -> None:
        link, sampler, due = self._link, self._sampler, 0
        while self._has_job and not sampler.has_ended:
            if self._wait(max((sampler.due if link.socket else due) - clock.now(), 0) / SECOND, link.socket):
                for order in link.receive():
                    if order.get("type") == "snapshot":
                        self._send_snapshot(order["id"])
                    elif order.get("type") == "error":
                        due = clock.now() + 10 * SECOND
            if link.socket and clock.now() >= sampler.due:
                sampler.tick(with_children=self._steps["steps"] > 0)  # A launcher's have watchers of their own.
            if clock.now() >= due:
                due = clock.now() + SECOND // (1 if self._path else 20)
                self._send_samples()
                if self._path and not link.socket:
                    link.connect(self._path, self._identity)
                    sampler.resume()
        self._send_samples()
        if self._pidfd is not None and _readable([self._pidfd], 1):
            link.send({"type": "exited", "status": exits.wait_status(self._pidfd, self._pid)})

    def _wait(self, seconds: float, daemon: socket.socket | None = None) -> bool:
        """Hears the job meanwhile. Returns whether the daemon has spoken."""
        ready = _readable([self._control.fileno(), *([daemon.fileno()] if daemon else [])], seconds)
        if self._control.fileno() in ready:
            self._obey(*messages.receive(self._control))
        return daemon is not None and daemon.fileno() in ready

    def _obey(self, message: list[Any], fd: int | None) -> None:
        kind, *values = message or ["stop"]
        if kind == "job":
            self._path, self._identity = values
        elif kind == "steps":
            self._identity, self._heard = values[0] or self._identity, clock.now()
            self._steps = dict(zip(_STEPS, values[1:], strict=True)) | {"thread": values[-1] or self._pid}
        elif kind == "collectives":
            self._collectives = values[0]
        elif kind == "stop":
            self._has_job = False
        else:
            take_answer(self._tree, self._sampler.names, message, fd)

    def _send_samples(self) -> None:
        batch = self._sampler.take_batch()
        data = packed(self._samples(batch))
        progress = {name: self._steps[name] for name in ("steps", "stepped_at")}
        self._link.send({"type": "sampled", "data": data if len(data) <= PART else b"", **progress})

    def _samples(self, batch: Batch) -> Record:
        """As `journal.chunks.Samples`. Of other threads, only those count that ran or were making a batch."""
        tree, rows = StackTree(), []
        for row in batch.rows:
            (pid, tid), (stack, state, holds_gil) = row.ids, row.sample
            role = (
                CHILD_THREAD if pid != self._pid else OTHER_THREAD if tid != self._steps["thread"] else STEPPING_THREAD
            )
            if role != STEPPING_THREAD and (self._is_ours(row.ids) or not (state == waits.RUNNING or _fetches(stack))):
                continue
            for nth in range(row.count):
                when = row.first + nth * (row.last - row.first) // max(row.count - 1, 1)
                rows.append((when, tree.node_of(stack), state | records.HOLDS_GIL * holds_gil, role, 1))
                if role == STEPPING_THREAD:
                    self._history.append((when, stack))
        tables = {"frames": list(tree.frames), "nodes": list(tree.nodes)}
        return {"rows": sorted(rows), **tables, "memory": batch.memory, "missed": batch.torn + batch.skipped}

    def _is_ours(self, ids: tuple[int, int]) -> bool:
        return self._sampler.names.get(ids, "").startswith(OWN_THREADS)

    def _send_snapshot(self, number: int) -> None:
        self._collectives, steps = None, self._steps
        if clock.now() - steps["stepped_at"] > max(2 * SECOND, 3 * steps["usual"]):
            self._say("collectives")
        processes = snapshot.take(self._tree, self._sampler.names, self._pause)
        self._send_samples()
        now, steps = clock.now(), self._steps
        found = {name: steps[name] for name in ("steps", "usual", "longest", "thread")} | {
            "processes": processes,
            "idle": now - steps["stepped_at"],
            "still": now - max(self._still_since(now), steps["stepped_at"]),
            "silent": 0 if self._heard is None else now - self._heard,
            "gone": [(pid, now - when) for pid, when in self._tree.gone],
            "collectives": self._collectives,
        }
        data = packed(found)
        for first in range(0, len(data), PART):
            part = {"id": number, "data": data[first : first + PART], "is_last": first + PART >= len(data)}
            self._link.send({"type": "snapshot", **part})

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._has_job and (left := until - time.monotonic()) > 0:
            self._wait(left)
        if clock.now() >= self._sampler.due and not self._sampler.has_ended:
            self._sampler.tick(with_children=False)

    def _still_since(self, now: int) -> int:
        """Since when the stepping thread has been in one place, to a quarter of a second or a tenth."""
        history, since, count = list(self._history), now, 4
        while history and snapshot.is_still([stack for _, stack in history[-count:]]):
            since = history[-min(count, len(history))][0]
            if count >= len(history):
                break
            count += max(2, count // 10)
        return since


def _fetches(stack: Stack) -> bool:
    return any(file.endswith(FETCHING_FILE) for _, file, _ in stack)


def _readable(fds: list[int], seconds: float) -> list[int]:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return [fd for fd, _ in poll.poll(1000 * seconds)]
