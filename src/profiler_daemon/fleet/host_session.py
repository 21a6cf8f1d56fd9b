"""One host of a capture: its launcher's process, its clock, and the files that it sends."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec

from profiler_daemon.capture.outcome import Outcome
from profiler_daemon.capture.plan import Rank, Sighting
from profiler_daemon.capture.request import CaptureRequest
from profiler_daemon.errors import ProfilerError, describe
from profiler_daemon.files import write_whole
from profiler_daemon.fleet import messages
from profiler_daemon.fleet.launch import Launcher
from profiler_daemon.fleet.messages import Message
from profiler_daemon.units import KIB

M = TypeVar("M", bound=Message)
_PINGS = 8


@dataclass
class Target:
    rank: Rank
    request: CaptureRequest | None  # None if it was found after the start.
    outcome: Outcome | None = None
    files: list[str] = field(default_factory=list)
    stamp: int = field(default_factory=time.time_ns)

    def fail(self, reason: str | None, message: str | None) -> Outcome:
        self.outcome = Outcome(self.rank.pid, self.rank.rank, self.rank.kind, reason=reason, message=message)
        return self.outcome


class HostSession(threading.Thread):
    """Its thread only reads, and has no timeout. `fleet.capture` keeps the deadlines, and ends the launcher."""

    def __init__(self, host: str, launcher: Launcher, ask: messages.Ask, folder: Path) -> None:
        super().__init__(daemon=True)
        self.host, self.stage = host, "queued"
        self.reason: str | None = None
        self.message: str | None = None
        self.clock_offset: int | None = None  # The host's wall clock less ours.
        self.clock_uncertainty: int | None = None
        self.sightings: list[Sighting] | None = None  # None while a survey is unanswered.
        self.targets: dict[str, Target] | None = None  # None until it has its order.
        self.began = self.heard = self.ready_at = self.ended = 0.0
        self._launcher, self._ask, self._folder = launcher, ask, folder
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._asked = 0
        if trouble := launcher.unusable.get(host):
            self.end(*trouble)

    def launch(self) -> None:
        self.stage, self.began = "starting", time.monotonic()
        self.heard = self.began
        try:
            self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
            # In its own session, it cannot prompt on the terminal, and a signal can reach its ProxyCommand too.
            self._process = subprocess.Popen(
                self._launcher.commands[self.host],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                env=self._launcher.environment,
                start_new_session=True,
            )
            assert self._process.stdin
            os.set_blocking(self._process.stdin.fileno(), False)
            self.start()
        except (OSError, RuntimeError) as error:
            self.end("failed", f"cannot run {self._launcher.program}: {describe(error)}. See `ulimit -a`.")

    def send(self, message: Message) -> None:
        """Never waits. A host that reads nothing is found by its silence."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            if self._process and self._process.stdin:
                os.write(self._process.stdin.fileno(), messages.encode(message))

    def survey(self) -> None:
        self.sightings, self._asked = None, time.time_ns()
        self.send(messages.Survey())

    def end(self, reason: str | None = None, message: str | None = None) -> None:
        """Only the first call's reason is kept. The agent stops, and removes its files, when its stdin ends."""
        with self._lock:
            if not self.ended:
                self.reason, self.message, self.ended = reason, message, time.monotonic()
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def outcome_of(self, target: Target) -> Outcome:
        """Once the session has ended. A rank with no result of its own failed for its host's reason."""
        return target.outcome or target.fail(self.reason or "failed", self.message or "its host sent no result.")

    def is_running(self) -> bool:
        return self._process is not None and (self._process.poll() is None or self.is_alive())

    def signal(self, number: signal.Signals) -> None:
        if self._process and self.is_running():
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, number)

    def run(self) -> None:
        assert self._process and self._process.stdout
        with self._stderr, self._process.stdout:
            self._incoming = self._listen(messages.read(self._process.stdout))
            try:
                self._greet()
                self._serve()
            except EOFError:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(1)
                self._stderr.seek(max(0, self._stderr.seek(0, os.SEEK_END) - 4 * KIB))
                said = self._stderr.read().decode(errors="replace")
                trouble = self._launcher.explain_exit(self._process.poll(), said, self.heard > self.began)
                self.end(*self._launcher.advised(*trouble))
            except (msgspec.DecodeError, zlib.error):
                self.end("failed", messages.UNEXPECTED)
            except Exception as error:
                self.end("failed", describe(error))

    def _listen(self, incoming: Iterator[Message]) -> Iterator[Message]:
        for message in incoming:
            self.heard = time.monotonic()
            if isinstance(message, messages.Failure):
                self.end(*self._launcher.advised(message.reason, message.message))
            if self.ended:
                break
            if not isinstance(message, messages.Beat):
                yield message
            elif self.targets is not None and message.stage != "ready":
                self.stage = message.stage
        raise EOFError

    def _expect(self, kind: type[M]) -> M:
        if not isinstance(message := next(self._incoming), kind):
            raise ProfilerError(messages.UNEXPECTED)
        return message

    def _greet(self) -> None:
        self.send(self._ask)
        if self._expect(messages.Hello).version != messages.VERSION:
            raise ProfilerError(messages.UNEXPECTED)
        trips = []
        for _ in range(_PINGS):
            before, wall = time.monotonic_ns(), time.time_ns()
            self.send(messages.Ping())
            theirs = self._expect(messages.Pong).time
            half = (time.monotonic_ns() - before + 1) // 2
            trips.append((half, theirs - wall - half))
        self.clock_uncertainty, self.clock_offset = min(trips)
        self.survey()

    def _serve(self) -> None:
        for message in self._incoming:
            target = (self.targets or {}).get(getattr(message, "key", ""))
            if isinstance(message, messages.Ranks):
                if not self.ready_at:
                    self.stage, self.ready_at = "ready", time.monotonic()
                # Dated to when we asked, so that a slow answer makes the start step later and never earlier.
                self.sightings = [Sighting(rank, self._asked) for rank in message.ranks]
            elif isinstance(message, messages.File) and target and target.request:
                self._receive(message, target)
            elif isinstance(message, messages.Result) and target and self.targets:
                target.outcome = message.outcome(target.rank, next(iter(target.files), None))
                if all(each.outcome for each in self.targets.values()):
                    self.end()
            else:
                raise ProfilerError(messages.UNEXPECTED)

    def _receive(self, file: messages.File, target: Target) -> None:
        rank = "" if target.rank.rank is None else f"rank{target.rank.rank}_"
        host = re.sub(r"[^\w-]", "-", self.host.rpartition("@")[2], flags=re.ASCII)[-128:]  # Pods differ at the end.
        path = self._folder / f"{rank}{host}_{target.rank.pid}.{target.stamp}{file.ending}"
        with write_whole(path) as out:
            left = file.size
            while left:
                unpacker = zlib.decompressobj()
                data = unpacker.decompress(self._expect(messages.Chunk).packed, messages.CHUNK + 1)
                if not unpacker.eof or not 0 < len(data) <= left:
                    raise ProfilerError(messages.UNEXPECTED)
                left -= out.write(data)
        target.files.append(str(path))
