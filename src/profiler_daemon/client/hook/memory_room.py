"""Whether there is memory left to save a capture. A long one of small ops could get the job killed."""

import re
from pathlib import Path

from profiler_daemon import cgroups
from profiler_daemon.units import KIB

_SAVING = 7  # Stopping and saving a profiler takes this many times the memory that it recorded into.


class MemoryRoom:
    """All growth of the process since this was made is taken for the profiler's."""

    def __init__(self, proc: Path = Path("/proc")) -> None:
        self._proc = proc
        membership = cgroups.contents(f"{proc}/self/cgroup")
        self._place = cgroups.locate(membership, "memory", cgroups.find_mounts(proc))
        self._before = self._bytes("self/status", "RssAnon")

    def is_short(self) -> bool:
        """Whether saving now would take over half of what is free."""
        now, room = self._bytes("self/status", "RssAnon"), self._room()
        return now is not None and room is not None and _SAVING * (now - (self._before or now)) > max(room, 0) / 2

    def _room(self) -> int | None:
        rooms = [self._bytes("meminfo", "MemAvailable")]
        if place := self._place:
            name, key = ("memory.max", b"anon") if place.v2 else ("memory.limit_in_bytes", b"total_rss")
            for folder in place.lineage:
                if (limit := cgroups.contents(f"{folder}/{name}").strip()).isdigit():
                    rooms.append(int(limit) - cgroups.table(cgroups.contents(f"{folder}/memory.stat")).get(key, 0))
        return min((each for each in rooms if each is not None), default=None)

    def _bytes(self, file: str, key: str) -> int | None:
        found = re.search(rf"{key}:\s*(\d+) kB".encode(), cgroups.contents(f"{self._proc}/{file}"))
        return int(found[1]) * KIB if found else None
