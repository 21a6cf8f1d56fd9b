"""What the fleet's commands run on each host. It takes its orders on stdin, and ends when that does."""

import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import zlib
from pathlib import Path
from typing import NoReturn, get_args

from profiler_daemon import records
from profiler_daemon.capture import folders
from profiler_daemon.capture.host import HostCapture, NoJobError
from profiler_daemon.capture.outcome import Outcome
from profiler_daemon.capture.request import CaptureRequest
from profiler_daemon.capture.snapshots import ask_journal, ask_snapshots
from profiler_daemon.capture.targets import rank_of
from profiler_daemon.client.connection import NoDaemonError, service_path
from profiler_daemon.errors import describe, printable
from profiler_daemon.fleet import messages
from profiler_daemon.units import MINUTE, SECOND

_ATTACH = (
    "Unless it is still starting, call profiler_daemon.attach() in the job, and see `profiler-daemon status` there."
)


def main() -> NoReturn:
    agent = Agent()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: agent.leave())
    try:
        for message in messages.read(sys.stdin.buffer):
            agent.obey(message)
    except Exception as error:
        agent.fail(error)
    agent.leave()


class Agent:
    def __init__(self) -> None:
        # Whatever else prints must not land inside a message.
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._lock = threading.Lock()
        self._folder: Path | None = None
        self._host: HostCapture | None = None
        self._pids: dict[str, int] = {}  # By each rank's key.

    def leave(self) -> NoReturn:
        """The daemon calls off a capture whose connection closes."""
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(0)

    def fail(self, error: Exception) -> None:
        self._send(
            messages.Failure("no_daemon" if isinstance(error, NoDaemonError) else "failed", printable(describe(error)))
        )

    def _send(self, message: messages.Message) -> None:
        line = messages.encode(message)
        try:
            with self._lock:
                self._out.write(line)
                self._out.flush()
        except OSError:
            self.leave()

    def obey(self, message: messages.Message) -> None:
        if isinstance(message, messages.Ask):
            self._ask = message
            self._address = service_path(records.chosen_socket(message.socket) or message.default_socket)
            self._send(messages.Hello(messages.VERSION))
            threading.Thread(target=self._beat, daemon=True).start()
        elif isinstance(message, messages.Ping):
            self._send(messages.Pong(time.time_ns()))
        elif isinstance(message, messages.Survey):
            self._survey()
        elif isinstance(message, messages.Question):
            self._answer(message)
        elif isinstance(message, messages.Order) and not folders.has_temporary_folder():
            self._send(messages.Failure("failed", folders.NO_TEMPORARY_FOLDER))
        elif isinstance(message, messages.Order):
            self._folder = Path(tempfile.mkdtemp(prefix="profiler-daemon-fleet-"))
            threading.Thread(target=self._capture, args=(message, self._folder), daemon=True).start()

    def _answer(self, question: messages.Question) -> None:
        job = self._ask.job or None
        found = []
        for each in [job] if job or question.about == "stacks" else self._latest_jobs():
            past = ask_journal(self._address, each, question.last) if question.about == "journal" else []
            has_ended = any(record["type"] == "rank" and record["ended"] for record in past)
            found += past if has_ended else past + ask_snapshots(self._address, each)
        if not found:
            missing = "its daemon knows no such job of yours. See `profiler-daemon jobs` there."
            self._send(messages.Failure("no_job", missing if job else f"no job of yours is attached. {_ATTACH}"))
            return
        data = b"".join(map(records.pack, found))
        for first in range(0, len(data), messages.CHUNK):
            self._send(messages.Chunk(zlib.compress(data[first : first + messages.CHUNK], 0)))
        self._send(messages.Answered())

    def _latest_jobs(self) -> list[str]:
        """Those that are running, or else the last to end."""
        ranks = [each for each in ask_journal(self._address) if each["type"] == "rank"]
        chosen = [each for each in ranks if not each["ended"]] or sorted(ranks, key=lambda each: each["last"])[-1:]
        return list(dict.fromkeys(each["job"] for each in chosen))

    def _beat(self) -> None:
        """Sends signs of life, but none during a merge: the daemon does not time that, so a hang must show."""
        while True:
            time.sleep(min(5, self._ask.timeout / SECOND / 4))
            fetches = list(self._host.fetches.values()) if self._host else []
            if not fetches or any(fetch.is_capturing for fetch in fetches):
                self._send(messages.Beat("capturing" if self._folder else "ready"))

    def _survey(self) -> None:
        self._host = host = self._host or HostCapture(self._address, lambda _: None)
        try:
            host.find_job(self._ask.job or None)
        except NoJobError as error:
            self._send(messages.Failure("no_job", f"{error} {_ATTACH}"))
            return
        socket = os.stat(self._address)
        daemon = f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{socket.st_dev}/{socket.st_ino}"
        self._pids = {f"{daemon}/{pid}": pid for pid in host.targets}
        self._send(messages.Ranks([rank_of(host.targets[pid], key) for key, pid in self._pids.items()]))

    def _capture(self, order: messages.Order, folder: Path) -> None:
        try:
            assert self._host is not None
            keys = {self._pids[key]: key for key in order.requests}
            requests = {pid: CaptureRequest.from_record(order.requests[key]) for pid, key in keys.items()}
            for target in (self._host.targets[pid] for pid in keys):
                target["common_id"] = None if target["rank"] is None else order.job
            # An order comes seconds before its start time. Those are a margin for slow hosts, and not to be slept away.
            self._host.wait(requests, lead=MINUTE)
            self._host.start(requests, folder, self._ask.gzip and not self._ask.tables)
            while all(fetch.is_capturing for fetch in self._host.fetches.values()):
                time.sleep(0.05)
            self._send(messages.Beat("merging"))
            for pid, outcome in self._host.outcomes():
                self._hand_over(keys[pid], outcome, folder)
        except Exception as error:
            self.fail(error)

    def _hand_over(self, key: str, outcome: Outcome, folder: Path) -> None:
        paths = [Path(outcome.file)] if outcome.file else []
        if paths and self._ask.tables:
            from profiler_daemon.reports.export_tables import export_tables

            try:
                paths = export_tables(paths, folder)
            except Exception as error:
                paths = []
                outcome.fail("failed", describe(error))
        for ending in get_args(messages.Ending):
            for path in paths:
                if path.name.endswith(ending):
                    self._send_file(messages.File(key, ending, path.stat().st_size), path)
        self._send(messages.Result.of(key, outcome))

    def _send_file(self, header: messages.File, path: Path) -> None:
        self._send(messages.Beat("sending"))
        self._send(header)
        with open(path, "rb") as file:
            while data := file.read(messages.CHUNK):
                self._send(messages.Chunk(zlib.compress(data, int(header.ending.endswith(".json")))))
        path.unlink()
