"""Finding the file from which each step learns how long a CPU quota held it up."""

import contextlib
import time
from pathlib import Path

from profiler_daemon import cgroups
from profiler_daemon.client.hook.kept_file import KeptFile


class Throttling:
    """cpu.stat of the cgroup whose quota binds this process. A job can be moved, or given a quota, while it runs."""

    def __init__(self) -> None:
        self.file: KeptFile | None = None  # None: there is no quota, so steps need not read anything.
        self._membership = KeptFile("/proc/self/cgroup", 4096)
        self._lineage: list[KeptFile] = []
        self._seen: object = None
        self._due = 0.0
        self.is_free()

    def is_free(self) -> bool:
        """Whether it has had no quota, and so no throttling, all the time since the last call."""
        had_quota, now = self.file is not None, time.monotonic()
        if any(file.was_closed() for file in self._files()):
            self.close()
            self._membership, self._lineage, self._seen = KeptFile("/proc/self/cgroup", 4096), [], None
            self.file, self._due = None, 0.0
        if had_quota and now < self._due:
            return False
        if (seen := self._look()) == self._seen and not had_quota:
            return any(each is not None for each in seen[1])
        before = self._files()
        with contextlib.suppress(OSError, ValueError):
            place = cgroups.locate(seen[0], "cpu", cgroups.find_mounts(Path("/proc")))
            self._lineage = [KeptFile(folder / "cpu.stat") for folder in (place.lineage if place else ())]
            if not (quota := place and cgroups.tightest_quota(place)):
                self.file = None
            elif not self.file or self.file.path != quota.folder / "cpu.stat":
                self.file = KeptFile(quota.folder / "cpu.stat")
        for file in set(before).difference(self._files()):
            file.close()
        self._seen, self._due = self._look(), now + 5
        return False

    def _files(self) -> list[KeptFile]:
        return [self._membership, *self._lineage, *filter(None, [self.file])]

    def close(self) -> None:
        for file in self._files():
            file.close()

    def _look(self) -> tuple[bytes, list[float | None]]:
        return self._membership.read(), [cgroups.throttled_seconds(file.read()) for file in self._lineage]
