"""The pids under which a trace shows the work of devices."""

import contextlib
import re
from typing import NamedTuple

import msgspec

from profiler_daemon.formats.chrome.columns import Columns
from profiler_daemon.formats.chrome.events import OP_CATEGORIES, as_id

_KERNELS = frozenset(("kernel", "Kernel"))  # The second before 2022.
_LABEL = re.compile(r"(?!CPU)([A-Z]{2,8}) ([0-9]{1,9})")  # As in "GPU 0".


class DevicePid(NamedTuple):
    pid: int
    number: int  # The profiler's, which is the job's index with most profilers.
    kinds: frozenset[str]  # As the trace labels the pid, in lower case. Empty if it does not.

    def admits(self, kind: str) -> bool:
        return not self.kinds or kind in self.kinds


class Survey:
    def __init__(self) -> None:
        self._seen: set[tuple[object, str | None]] = set()
        self._labels: dict[int | None, dict[str, int]] = {}

    def add(self, columns: Columns) -> None:
        seen = {(kind.pid, kind.cat) for kind in columns.kinds}
        self._seen |= seen
        if all(category for _, category in seen):  # Metadata has none.
            return
        for event in columns.events:
            if event.ph == "M" and event.name in ("process_labels", "process_name"):
                with contextlib.suppress(msgspec.DecodeError, RecursionError):
                    for text in msgspec.json.decode(event.args, type=dict[str, str]).values():
                        if match := _LABEL.fullmatch(text):
                            self._labels.setdefault(as_id(event.pid), {})[match[1].lower()] = int(match[2])

    def job(self) -> set[int]:
        return self._pids(OP_CATEGORIES)

    def devices(self) -> list[DevicePid]:
        """Only those with work: Kineto labels sixteen, whatever the job used."""
        kernels = self._pids(_KERNELS)
        if not self._labels:
            return [DevicePid(pid, pid, frozenset()) for pid in sorted(kernels)]
        # In a container, the job's own pid can be one of the sixteen.
        busy = kernels | (self._pids({category for _, category in self._seen if category}) - self.job())
        return [
            DevicePid(pid, min(labels.values()), frozenset(labels))
            for pid in sorted(busy)
            if (labels := self._labels.get(pid))
        ]

    def _pids(self, categories: frozenset[str] | set[str]) -> set[int]:
        found = (as_id(pid) for pid, category in self._seen if category in categories)
        return {pid for pid in found if pid is not None}
