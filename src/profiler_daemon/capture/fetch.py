"""One process's capture, from the request to the merged file."""

import contextlib
import itertools
import os
import stat
import threading
import time
from collections.abc import Callable
from pathlib import Path

from profiler_daemon import packing, pods
from profiler_daemon.capture.deliver import deliver, trace_path
from profiler_daemon.capture.outcome import Outcome
from profiler_daemon.capture.request import DEFAULT_FOLDER, CaptureRequest
from profiler_daemon.capture.snapshots import ask_snapshots
from profiler_daemon.client.connection import (
    COMMAND_PATIENCE,
    Connection,
    LostDaemonError,
    QuietDaemonError,
    RefusedError,
)
from profiler_daemon.client.recording import shortfall
from profiler_daemon.client.spool import Spool
from profiler_daemon.client.stack_reader import StackReader
from profiler_daemon.errors import ProfilerError, describe
from profiler_daemon.files import Handed, read_blocks
from profiler_daemon.hangs import model as snapshots
from profiler_daemon.jobs import NO_PRIVATE_USE, identity_note, stack_rate
from profiler_daemon.records import Record

_PROGRESS = {
    "waiting": "waiting for it to start",
    "running": "capturing",
    "delivered": "its Kineto has the request",
    "saving": "it is saving its trace",
}


def _has_private_use(trace: int) -> bool:
    return any(b'"privateuse1_' in block for block in read_blocks(trace))


class Fetch(threading.Thread):
    def __init__(
        self,
        address: str | bytes,
        target: Record,
        request: CaptureRequest,
        folder: Path,
        gzip: bool,
        say: Callable[[str], None],
    ) -> None:
        super().__init__(daemon=True)
        self.outcome = Outcome(target["local_pid"] or target["pid"], target["rank"], target["kind"])
        self.outcome.add_note(target.get("note"))
        self.stock_path = ""  # Where Kineto will write, in the job's own file system.
        self.is_writing = False
        self._address, self._target, self._folder, self._gzip = address, target, folder, gzip
        self._request: Record = request.record() | {
            "type": "trace",
            "key": target["pid"],
            "draws_steps": True,
            "folder": target.get("folder", DEFAULT_FOLDER),
        }
        if target.get("private_use"):  # A list of Kineto's types replaces its default, so that is named too.
            self._request["activities"] = [*(request.activities or ("cpu", "cuda")), "privateuse1"]
        self._tell = say
        self._spool = Spool()
        self._parts: dict[str, int] = {}
        self._unavailable: dict[str, str] = {}
        self._reader: StackReader | None = None

    @property
    def is_capturing(self) -> bool:
        """It has not begun to merge, and has not failed."""
        return self.is_alive() and not self.is_writing

    def run(self) -> None:
        outcome = self.outcome
        try:
            with contextlib.ExitStack() as self._stack:
                self._capture()
        except RefusedError as error:
            outcome.fail(str(error.code), str(error))
        except Exception as error:
            outcome.fail("failed", describe(error))

    def _say(self, text: str) -> None:
        self._tell(f"{self.outcome.label}: {text}")

    def _keep(self, fd: int) -> int:
        self._stack.callback(os.close, fd)
        return fd

    def _capture(self) -> None:
        self._job_folder = self._open_job_folder() if self._target["kind"] == "stock" else None
        with contextlib.closing(Connection(self._address, COMMAND_PATIENCE)) as connection:
            self._start_reader(connection)
            connection.send(self._request)
            self._spool.add(connection.hello)
            ending = self._listen(connection)
        if reader := self._reader:
            reader.stop()
            self.outcome.add_note(reader.trouble and f"There are no Python stacks: {reader.trouble}")
        if self.stock_path and not self._collect_stock():
            reason, what = ("exited", "it exited") if ending == "exited" else ("failed", "the daemon was stopped")
            raise RefusedError({"code": reason, "message": f"{what} before the trace was written."})
        pid = self._target.get("inner_pid") or self._target["pid"]
        notes = [identity_note(pid, self._target)]  # An attached job's own note comes later, and so prevails.
        if devices := self._target.get("devices"):
            notes.append({"type": "note", "source": "client", "pid": pid, "devices": devices})
        self._spool.seal([*notes, *self._snapshot(pid)])
        if self.stock_path and self._target.get("private_use") and not _has_private_use(self._parts["trace"]):
            self.outcome.notes.append(NO_PRIVATE_USE.replace("has no", "shows no sign of a"))
        self._say("merging")
        outcome = self.outcome
        outcome.add_note(shortfall(self._unavailable, self._request.get("events")))
        blocks = itertools.chain(
            self._spool.blocks(),
            read_blocks(self._parts["records"]) if "records" in self._parts else (),
            reader.blocks() if reader else (),
        )
        trace = Handed("the job's trace", self._parts["trace"]) if "trace" in self._parts else None
        path = trace_path(self._folder, str(connection.hello.get("host")), outcome, self._gzip)
        self.is_writing = True
        outcome.notes += deliver(blocks, trace, pid, path, outcome.rank, self._target.get("common_id"))
        outcome.file = str(path)

    def _snapshot(self, pid: int) -> list[Record]:
        """Of an attached job that made no step, or stopped making them."""
        is_stalled = self.outcome.missed_steps or "trace" not in self._parts
        if self._target["kind"] != "attached" or not is_stalled or not self._target["local_pid"]:
            return []
        with contextlib.suppress(ProfilerError):
            found = map(snapshots.from_record, ask_snapshots(self._address, pid=self._target["local_pid"]))
            return [{"type": "snapshot", "pid": pid, "data": packing.pack(each)} for each in found if each.pid == pid]
        return []

    def _start_reader(self, connection: Connection) -> None:
        """An attached job starts its own, with its own rights. Of any other, this process reads what it may."""
        if self._target["kind"] != "attached" and self._target["local_pid"] and (rate := stack_rate(self._request)):
            self._reader = StackReader(self._target["local_pid"])
            self._stack.callback(self._reader.stop)
            self._reader.start(rate, connection.clock_offset)

    def _listen(self, connection: Connection) -> str:
        heard = time.monotonic()
        while True:
            if self.stock_path and "trace" not in self._parts and self._collect_stock():
                connection.send({"type": "stop"})
            try:
                record = connection.receive(0.02 if self.stock_path else COMMAND_PATIENCE)
            except QuietDaemonError:
                if time.monotonic() - heard < COMMAND_PATIENCE:
                    continue
                raise LostDaemonError(f"{connection.name} has stopped answering. Restart it.") from None
            heard = time.monotonic()
            if record["type"] == "capture":
                self._follow(record, connection)
                continue
            self._spool.add(record)
            if record["type"] == "unavailable":
                self._unavailable[record["name"]] = record["reason"]
            elif record["type"] == "end":
                return str(record["reason"])

    def _follow(self, record: Record, connection: Connection) -> None:
        state = record["state"]
        if state == "part":
            fd = self._keep(connection.take_descriptor())
            if stat.S_ISREG(os.fstat(fd).st_mode):
                self._parts[record["part"]] = fd
        elif state == "done":
            self.outcome.read_done(record)
        elif state in _PROGRESS:
            self.stock_path = record.get("path", "")
            self._say(_PROGRESS[state])

    def _open_job_folder(self) -> int:
        """Through the job's own root, which may be a container's. Opened now, it outlasts the job."""
        try:
            fd = self._keep(os.open(f"/proc/{self._target['local_pid']}/root", os.O_PATH))
            for name in self._request["folder"].split("/")[1:]:  # A symlink there could point at our own files.
                fd = self._keep(os.open(name, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=fd))
        except FileNotFoundError:
            raise RefusedError({"code": "exited", "message": "it has exited, or has no /tmp."}) from None
        except PermissionError:
            message = "only its owner and root can fetch the trace of a job that is not attached."
            if os.geteuid() == 0:
                give = pods.remedy(
                    "Give it that capability.", "Add it to the daemon's pod, as the chart's stockKineto.enabled does."
                )
                message = (
                    f"to fetch the trace of another user's job that is not attached, root needs SYS_PTRACE. {give}"
                )
            raise RefusedError({"code": "not_yours", "message": message}) from None
        return fd

    def _collect_stock(self) -> bool:
        """Kineto renames the file into place when it is whole."""
        if "trace" not in self._parts:
            name = os.path.basename(self.stock_path)
            try:
                fd = self._keep(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self._job_folder))
            except FileNotFoundError:
                return False
            if not stat.S_ISREG((found := os.fstat(fd)).st_mode) or self._target["uid"] not in (0, found.st_uid):
                raise ProfilerError(f"{self.stock_path} is not the job's own file.")
            self._parts["trace"] = fd
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=self._job_folder)
        return True
