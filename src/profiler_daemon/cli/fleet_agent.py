"""What `fleet trace` runs on each host. It takes its orders on stdin, and ends when that does."""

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

from profiler_daemon import clock, records
from profiler_daemon.client.connection import NoDaemonError, service_path
from profiler_daemon.client.trigger.fetch import Fetch
from profiler_daemon.client.trigger.targets import Finder, await_step, slurm_node
from profiler_daemon.errors import describe
from profiler_daemon.fleet import messages
from profiler_daemon.records import Record
from profiler_daemon.units import SECOND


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
        self._finder: Finder | None = None
        self._targets: dict[str, Record] = {}
        self._fetches: dict[str, Fetch] = {}

    def leave(self) -> NoReturn:
        """The daemon calls off a capture whose connection closes."""
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(0)

    def fail(self, error: Exception) -> None:
        self._send(
            messages.Failure("no_daemon" if isinstance(error, NoDaemonError) else "failed", _text(describe(error)))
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
        elif isinstance(message, messages.Order):
            self._folder = Path(tempfile.mkdtemp(prefix="profiler-daemon-fleet-"))
            threading.Thread(target=self._capture, args=(message, self._folder), daemon=True).start()

    def _beat(self) -> None:
        """Only through the waits that the daemon bounds. A merge that hangs must show as silence."""
        while True:
            time.sleep(min(5, self._ask.timeout / SECOND / 4))
            fetches = list(self._fetches.values())
            if not fetches or any(fetch.is_alive() and not fetch.is_writing for fetch in fetches):
                self._send(messages.Beat("capturing" if self._folder else "ready"))

    def _survey(self) -> None:
        self._finder = self._finder or Finder(self._address, is_private=False)
        job = self._ask.job
        found = self._finder.of_job(job) if job else self._finder.all_of_mine()
        if not found:
            which = f'of yours with the id "{job}"' if job else "of yours"
            advice = "Call profiler_daemon.attach() in the job, and see `profiler-daemon status` there."
            self._send(messages.Failure("no_job", f"no job {which} is attached or has KINETO_USE_DAEMON=1. {advice}"))
            return
        socket = os.stat(self._address)
        daemon = f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{socket.st_dev}/{socket.st_ino}"
        self._targets = {f"{daemon}/{target['pid']}": target for target in found}
        self._send(messages.Ranks([_rank(key, target) for key, target in self._targets.items()]))

    def _capture(self, order: messages.Order, folder: Path) -> None:
        try:
            pids = {self._targets[key]["pid"] for key in order.requests}
            chosen = [each.get("start_step", 0) for each in order.requests.values() if "start_at" not in each]
            if start_step := min(chosen, default=0):
                await_step(self._address, pids, start_step, _ignore)
            gzip = self._ask.gzip and not self._ask.tables
            fetches = {
                key: Fetch(self._address, self._targets[key], request, folder, gzip, _ignore)
                for key, request in order.requests.items()
            }
            for fetch in fetches.values():
                fetch.start()
            self._fetches = fetches
            left = dict(fetches)
            while all(fetch.is_alive() and not fetch.is_writing for fetch in left.values()):
                time.sleep(0.05)
            self._send(messages.Beat("merging"))
            while left:  # In the order in which they end, so that a stuck rank keeps back no other.
                time.sleep(0.02)
                for key in [key for key, fetch in left.items() if not fetch.is_alive()]:
                    self._hand_over(key, left.pop(key), folder)
        except Exception as error:
            self.fail(error)

    def _hand_over(self, key: str, fetch: Fetch, folder: Path) -> None:
        outcome = fetch.outcome
        paths = [Path(outcome.file)] if outcome.file else []
        if paths and self._ask.tables:
            from profiler_daemon.report.export_tables import export_tables

            try:
                paths = export_tables(paths, folder)
            except Exception as error:
                paths, outcome.reason, outcome.message = [], "failed", describe(error)
        for ending in get_args(messages.Ending):
            for path in paths:
                if path.name.endswith(ending):
                    self._send_file(messages.File(key, ending, path.stat().st_size), path)
        message, notes = outcome.message and _text(outcome.message), list(map(_text, outcome.notes))
        self._send(messages.Result(key, outcome.reason, message, outcome.pause_ms, notes))

    def _send_file(self, header: messages.File, path: Path) -> None:
        self._send(messages.Beat("sending"))
        self._send(header)
        with open(path, "rb") as file:
            while data := file.read(messages.CHUNK):
                self._send(messages.Chunk(zlib.compress(data, int(header.ending.endswith(".json")))))
        path.unlink()


def _ignore(_: str) -> None:
    pass


def _text(text: str) -> str:
    """A path in it may be no UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _rank(key: str, target: Record) -> messages.Rank:
    rank = messages.Rank(key, target["local_pid"] or target["pid"], target["rank"], target["kind"])
    rank.job, rank.node = _text(next(iter(target["job_ids"]), "")), _text(slurm_node(target)) or None
    if "step" in target:
        rank.step, rank.step_ns = target["step"], target["step_ns"]
        rank.age = max(0, clock.now() - target["stepped_at"])
    return rank
