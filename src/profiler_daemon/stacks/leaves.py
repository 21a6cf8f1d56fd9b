"""Where a process's threads are in native code: perf samples of the instruction pointer alone."""

import bisect
import contextlib
import os
import struct
from array import array

from profiler_daemon.collectors.perf import abi
from profiler_daemon.collectors.perf.ring import Ring, split
from profiler_daemon.records import Record, time_column
from profiler_daemon.stacks.memory import Mapping, read_mappings
from profiler_daemon.units import KIB, MILLISECOND

_MOST_THREADS = 64
_LEAST_CPU = 5 * MILLISECOND  # A thread that has used less is not followed yet.
_RING = 8 * KIB  # For 250 samples.
_SAMPLE = struct.Struct("<8xQIIq")  # After the header: the address, the pid, the tid and the time.


class Leaves:
    def __init__(self, pid: int, own_pid: int, interval: int) -> None:
        self._pid, self._own_pid, self._interval = pid, own_pid, interval
        self._rings: dict[int, tuple[int, Ring]] = {}
        self._samples: list[tuple[int, int, int, int]] = []
        self._mappings: list[Mapping] = []
        self._lost = 0
        self.trouble = ""

    def look(self) -> None:
        """Takes the samples so far, and follows threads that have begun to work."""
        self._drain()
        alive = set(map(int, os.listdir(f"/proc/{self._pid}/task")))
        for tid in self._rings.keys() - alive:
            fd, ring = self._rings.pop(tid)
            ring.close()
            os.close(fd)
        for tid in sorted(alive - self._rings.keys()):
            if self.trouble or len(self._rings) >= _MOST_THREADS:
                return
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                with open(f"/proc/{self._pid}/task/{tid}/schedstat", "rb", 0) as file:
                    used = int(file.readall().split()[0])
                if used >= _LEAST_CPU or tid == self._pid:
                    self._follow(tid)

    def _follow(self, tid: int) -> None:
        kinds = abi.SAMPLE_IP | abi.SAMPLE_TID | abi.SAMPLE_TIME
        attr = abi.Attr(
            abi.TYPE_SOFTWARE, abi.SW_TASK_CLOCK, flags=abi.USER_ONLY, period=self._interval, sample_type=kinds
        )
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(os.close, fd := abi.open_event(attr, tid, -1))
                self._rings[tid] = fd, Ring(fd, _RING)
                stack.pop_all()
            except ProcessLookupError:
                pass
            except OSError as error:
                self.trouble = f"perf events cannot sample it ({error.strerror}). See `profiler-daemon doctor`."

    def _drain(self) -> None:
        for _, ring in self._rings.values():
            samples, others = split(ring.take()[0], abi.RECORD_SAMPLE, _SAMPLE.size)
            self._samples += _SAMPLE.iter_unpack(samples)
            self._lost += sum(
                int.from_bytes(each.body[8:16], "little") for each in others if each.type == abi.RECORD_LOST
            )

    def take(self, offset: int, own_ids: dict[int, int]) -> Record | None:
        """Addresses become offsets in files. `own_ids` maps our thread ids to the process's, where they differ."""
        self._drain()
        samples, self._samples, lost, self._lost = self._samples, [], self._lost, 0
        if not samples:
            return None
        if not all(self._mapping_of(address) for address in {each[0] for each in samples}):
            with contextlib.suppress(OSError):
                self._mappings = [each for each in read_mappings(self._pid) if each.is_executable] or self._mappings
        files: dict[tuple[str, int], int] = {}
        indices, offsets = array("i"), array("q")
        for address, *_ in samples:
            mapping = self._mapping_of(address)
            indices.append(files.setdefault((mapping.path, mapping.inode), len(files)) if mapping else -1)
            offsets.append(address - mapping.start + mapping.offset if mapping else 0)
        return {
            "type": "leaves",
            "pid": self._own_pid,
            "rows": len(samples),
            "interval": self._interval,
            "lost": lost,
            "files": list(files),
            "time": time_column((each[3] for each in samples), offset),
            "tid": array("i", [own_ids.get(each[2], each[2]) for each in samples]).tobytes(),
            "file": indices.tobytes(),
            "offset": offsets.tobytes(),
        }

    def _mapping_of(self, address: int) -> Mapping | None:
        index = bisect.bisect_left(self._mappings, (address + 1,)) - 1
        return self._mappings[index] if index >= 0 and address < self._mappings[index].end else None
