"""Each followed process: CPU time, memory, faults, threads and I/O."""

import mmap
import os
from collections.abc import Sequence

from profiler_daemon.collectors.base import Collector, Roots, SampleBatch
from profiler_daemon.collectors.kernel_files import KernelFiles
from profiler_daemon.collectors.processes import GONE, Process, split_stat
from profiler_daemon.config.schema import CollectorSettings
from profiler_daemon.records import Series, declare

_TICKS = os.sysconf("SC_CLK_TCK")
_HAS_IO = os.path.exists("/proc/self/io")
_CPU = declare("process_cpu_seconds", "CPU", "seconds", "counter", "process")
_RESIDENT = declare("process_resident_bytes", "Memory resident", "bytes", "gauge", "process")
_FAULTS = declare("process_page_faults", "page-faults", "events", "counter", "process")
_MAJOR_FAULTS = declare("process_major_page_faults", "major-faults", "events", "counter", "process")
_THREADS = declare("process_threads", "Threads", "", "gauge", "process")
_READ = declare("process_read_bytes", "Disk read", "bytes", "counter", "process")
_WRITTEN = declare("process_written_bytes", "Disk write", "bytes", "counter", "process")


class ProcessCollector(Collector):
    """It runs ten times a second beside a profiled job, where psutil would cost it twice as much."""

    def __init__(self, settings: CollectorSettings, roots: Roots) -> None:
        super().__init__(settings, roots)
        self.files: KernelFiles = KernelFiles()

    def sample(self, batch: SampleBatch, processes: Sequence[Process]) -> None:
        for process in processes:
            try:
                values = self._read(process.pid, batch)
            except (PermissionError, IndexError, *GONE):
                continue
            for series, value in values.items():
                batch.add(series, value, process.pid, about=process.pid)

    def _read(self, pid: int, batch: SampleBatch) -> dict[Series, float]:
        read = self.files.read
        fields = split_stat(read(f"/proc/{pid}/stat"))
        values = {
            _CPU: (int(fields[11]) + int(fields[12])) / _TICKS,
            _RESIDENT: int(read(f"/proc/{pid}/statm").split()[1]) * mmap.PAGESIZE,  # The one in stat is coarser.
            _FAULTS: int(fields[7]) + int(fields[9]),
            _MAJOR_FAULTS: int(fields[9]),
            _THREADS: int(fields[17]),
        }
        if not _HAS_IO:
            batch.lacks("io", "this kernel does not count a process's I/O. It needs CONFIG_TASK_IO_ACCOUNTING.")
            return values
        try:
            io = read(f"/proc/{pid}/io").split()
        except PermissionError:
            batch.lacks(
                "io",
                "only a process's owner can read /proc/PID/io. "
                "Give the daemon CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH if you need it.",
            )
        else:
            values[_READ], values[_WRITTEN] = (
                int(io[io.index(name) + 1]) for name in (b"read_bytes:", b"write_bytes:")
            )
        return values
