"""What the rules have saved: a folder for each capture, which appears whole, within its rule's quota."""

import collections
import contextlib
import json
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from profiler_daemon.collectors.processes import Tenant
from profiler_daemon.errors import describe
from profiler_daemon.pods import Pod

log = logging.getLogger(__name__)

FORMAT = 1
PARTS = ("history", "recording", "records", "trace", "stacks")
MOST_OF_A_RULE = 1000
_ABOUT = "capture.json"
_UNFINISHED = ".part-"


class Saved(msgspec.Struct, kw_only=True):
    version: int = FORMAT
    id: str = ""
    rule: str
    why: str
    time: int  # Unix nanoseconds.
    host: str
    uid: int | None  # None: it holds only the host's totals, which anyone may see.
    pod_uid: str = ""
    pod: Pod | None = None
    pid: int | None = None  # As the job knows it.
    name: str = ""
    rank: int | None = None
    step: int | None = None
    notes: list[str] = []
    verdict: str | None = None  # Of its stacks.
    bytes: int = 0
    parts: list[str] = []

    @property
    def tenant(self) -> Tenant | None:
        return self.pod_uid or self.uid


def default_folder() -> Path:
    if given := os.environ.get("STATE_DIRECTORY"):  # From systemd.
        return Path(given.split(":")[0])
    if os.geteuid() == 0:
        return Path("/var/lib/profiler-daemon")
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "profiler-daemon")


class Store:
    """Safe from any thread but the loop's: each method may wait for the disk."""

    def __init__(self, state: Path) -> None:
        self.folder = state / "captures"
        self._lock = threading.Lock()
        self._index: dict[str, Saved] = {}
        self._is_scanned = False

    def _scan(self) -> None:
        if self._is_scanned:
            return
        with self._lock:
            if not self._is_scanned:
                with contextlib.suppress(OSError):
                    for path in sorted(self.folder.iterdir()):
                        self._load(path)
                self._is_scanned = True

    def _load(self, path: Path) -> None:
        try:
            if path.name.startswith(_UNFINISHED):  # Unless it is recent, a daemon died while writing it.
                if time.time() - path.stat().st_mtime > 3600:
                    shutil.rmtree(path)
                return
            saved = msgspec.json.decode((path / _ABOUT).read_bytes(), type=Saved)
            if saved.version > FORMAT:
                raise ValueError(f"it is of version {saved.version}. Upgrade profiler-daemon")
            saved.id = path.name
            self._index[saved.id] = saved
        except (OSError, ValueError, msgspec.DecodeError) as error:
            log.warning("leaving out the capture %s: %s", path, describe(error))

    def all(self) -> list[Saved]:
        self._scan()
        return sorted(self._index.values(), key=lambda saved: saved.time)

    def open(self, saved: Saved, part: str) -> int:
        return os.open(self.folder / saved.id / part, os.O_RDONLY)

    @contextlib.contextmanager
    def adding(self, saved: Saved, quota: int) -> Iterator[Path]:
        """Yields a folder for its parts, which must fit the quota."""
        self._scan()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=self.folder))
        try:
            yield scratch
            saved.parts = [part for part in PARTS if (scratch / part).exists()]
            saved.bytes = sum((scratch / part).stat().st_size for part in saved.parts)
            saved.id = time.strftime("%Y%m%d-%H%M%S-", time.localtime(saved.time / 1e9)) + os.urandom(3).hex()
            (scratch / _ABOUT).write_text(json.dumps(msgspec.to_builtins(saved), indent=1))
            with self._lock:
                evicted = self._to_evict(saved, quota)
                scratch.rename(self.folder / saved.id)
                # In one assignment, so that a reader finds the old captures or the new one, and never neither.
                self._index = {key: each for key, each in self._index.items() if key not in evicted} | {saved.id: saved}
            for key in evicted:
                shutil.rmtree(self.folder / key, ignore_errors=True)
                log.info("removed the capture %s, to keep within its rule's quota", key)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _to_evict(self, new: Saved, quota: int) -> list[str]:
        """The ids of those that must make room. The oldest go first, of the user who holds the most."""
        evicted = []
        held = [saved for saved in self.all() if saved.rule == new.rule]
        while held and (len(held) >= MOST_OF_A_RULE or sum(saved.bytes for saved in held) + new.bytes > quota):
            shares: collections.Counter[Tenant | None] = collections.Counter()
            for saved in held:
                shares[saved.tenant] += saved.bytes
            victim = next(saved for saved in held if saved.tenant == shares.most_common(1)[0][0])
            held.remove(victim)
            evicted.append(victim.id)
        return evicted
