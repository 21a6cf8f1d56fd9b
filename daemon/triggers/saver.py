"""A rule's action. It runs on a thread, as a client of its own daemon with the rights of the job's owner."""

import contextlib
import logging
import os
import socket
import stat
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgpack

from profiler_daemon import jobs, packing, pods, records
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.base import OPERATORS
from profiler_daemon.collectors.processes import Container, Process
from profiler_daemon.daemon.triggers.job_registry import JobRegistry
from profiler_daemon.daemon.triggers.rules import Firing
from profiler_daemon.daemon.triggers.store import Saved, Store
from profiler_daemon.errors import ProfilerError, describe
from profiler_daemon.files import read_blocks
from profiler_daemon.records import Record
from profiler_daemon.units import KIB, SECOND, format_size

log = logging.getLogger(__name__)

_NOBODY = 0xFFFFFFFF  # Owns no process, and so sees only the host.
_AFTERMATH = 1.0  # Seconds of history after the event.
_MOST_AT_ONCE = 32

Connect = Callable[[int, Container], socket.socket]


class Saver:
    def __init__(self, registry: JobRegistry, connect: Connect) -> None:
        """`connect` may be called from any thread, and gives a connection that acts for a uid in a container."""
        self._registry, self._connect = registry, connect
        self._running: dict[object, threading.Thread] = {}

    def act(self, firing: Firing, store: Store) -> bool:
        subjects = [firing.subject]
        if not isinstance(firing.subject, Process) and firing.rule.save.steps and firing.subject != OPERATORS:
            subjects += self._registry.attached
        started = [self._start(firing._replace(subject=subject), store) for subject in subjects]
        return any(started)

    def _start(self, firing: Firing, store: Store) -> bool:
        self._running = {key: thread for key, thread in self._running.items() if thread.is_alive()}
        key, subject = (firing.rule.name, firing.subject), firing.subject
        if key in self._running or len(self._running) >= _MOST_AT_ONCE:
            return False
        saved = Saved(
            rule=firing.rule.name,
            why=firing.why,
            step=firing.step,
            time=time.time_ns(),
            host=pods.host_name(),
            uid=subject.owner if isinstance(subject, Process) else 0 if subject == OPERATORS else None,
        )
        steps, note = 0, b""
        if isinstance(subject, Process):
            saved.pod_uid, saved.pod = subject.container.pod, self._registry.pods.find(subject.container)
            if task := processes.read_task(subject.pid, subject.pid):
                saved.pid, saved.name = task.pids[-1], task.name
                if identity := self._registry.identity_of(subject):
                    note = records.pack(jobs.identity_note(task.pids[-1], identity))
            if job := self._registry.attached.get(subject):
                saved.rank, steps = job.identity.rank, firing.rule.save.steps
        action = _Action(firing, saved, note, self._connect)
        self._running[key] = threading.Thread(target=action.run, args=(store, steps), name="save", daemon=True)
        try:
            self._running[key].start()
        except RuntimeError:  # No thread is to be had. Raising would end the connection of the job that fired it.
            return False
        return True


class _Action:
    def __init__(self, firing: Firing, saved: Saved, note: bytes, connect: Connect) -> None:
        """`note` is a packed record of the job's identity, or empty. It is added to each recording."""
        self._rule, self._subject, self._saved, self._connect = firing.rule, firing.subject, saved, connect
        self._note, self._room, self._job = note, firing.rule.quota, firing.job

    def run(self, store: Store, steps: int) -> None:
        try:
            with store.adding(self._saved, self._rule.quota) as folder:
                self._fill(folder, steps)
            log.info("trigger %s saved %s", self._rule.name, self._saved.id)
        except (OSError, ProfilerError) as error:
            log.warning("trigger %s fired, and saved nothing: %s", self._rule.name, describe(error))

    def _fill(self, folder: Path, steps: int) -> None:
        pid = self._subject.pid if isinstance(self._subject, Process) else None
        start = time.monotonic()
        if self._job:  # First, since a watchdog may be about to kill it.
            self._save_stacks(folder)
        recall = {"type": "history", "last": self._rule.save.history, "pid": pid}
        if steps:
            self._ask(recall, folder, "history")  # First, so that a large trace cannot cost the event itself.
            try:
                self._ask({"type": "trace", "key": pid, "steps": steps}, folder, "recording")
            except ProfilerError as error:
                self._saved.notes.append(f"The next steps were not captured: {error}")
                for part in ("recording", "records", "trace"):
                    self._remove(folder / part)
        time.sleep(max(0, start + _AFTERMATH - time.monotonic()))
        recall["last"] = self._rule.save.history + int((time.monotonic() - start) * SECOND)
        try:
            self._ask(recall, folder, "later")
            (folder / "later").replace(folder / "history")
        except ProfilerError:
            self._remove(folder / "later")
            if not any((folder / part).exists() for part in ("history", "stacks")):
                raise

    def _save_stacks(self, folder: Path) -> None:
        from profiler_daemon.hangs import model, verdict

        self._ask({"type": "stacks", "job": self._job}, folder, "stacks")
        with open(folder / "stacks", "rb") as file:
            taken = [model.from_record(each) for each in msgpack.Unpacker(file) if each["type"] == "snapshot"]
        for each in taken:  # So that a report on the history gives the verdict too.
            self._note += records.pack({"type": "snapshot", "pid": each.pid, "data": packing.pack(each)})
        for found in map(verdict.judge, model.by_job(taken)):
            self._saved.verdict = found.message if found.is_hung else f"Not hung: {found.message}"

    def _remove(self, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._room += path.stat().st_size
            path.unlink()

    def _spend(self, data: bytes) -> bytes:
        if len(data) > self._room:
            raise ProfilerError(f"it is larger than the rule's quota of {format_size(self._rule.quota)}.")
        self._room -= len(data)
        return data

    def _ask(self, request: Record, folder: Path, name: str) -> None:
        """Store the answer under `name`, and each file that comes with it under its part's name."""
        unpacker = msgpack.Unpacker()
        with contextlib.ExitStack() as stack:
            uid = _NOBODY if self._saved.uid is None else self._saved.uid
            connection = stack.enter_context(self._connect(uid, Container(self._saved.pod_uid)))
            file = stack.enter_context(open(folder / name, "wb"))
            connection.sendall(records.pack(records.hello()) + records.pack(request))
            fds: list[int] = []
            while True:
                data, passed, _, _ = socket.recv_fds(connection, 256 * KIB, 1, socket.MSG_CMSG_CLOEXEC)
                for fd in passed:
                    stack.callback(os.close, fd)
                    fds.append(fd)
                if not data:
                    raise ProfilerError("the daemon closed the connection.")
                file.write(self._spend(data))
                unpacker.feed(data)
                for record in unpacker:
                    if record["type"] == "end":
                        file.write(self._spend(self._note))
                        return
                    if record["type"] == "error":
                        raise ProfilerError(record["message"])
                    if record["type"] == "capture" and record["state"] == "part" and fds:
                        self._copy(fds.pop(0), folder / record["part"])
                    elif record["type"] == "capture" and record.get("note"):
                        self._saved.notes.append(record["note"])

    def _copy(self, fd: int, path: Path) -> None:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise ProfilerError("the job sent something that is not a file.")
        with open(path, "wb") as file:
            file.writelines(map(self._spend, read_blocks(fd)))
