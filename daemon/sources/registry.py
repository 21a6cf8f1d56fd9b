"""Every source. A subscription opens, in this order, those that are wanted."""

from profiler_daemon.daemon.sources.base import Source
from profiler_daemon.daemon.sources.ebpf import EbpfSource
from profiler_daemon.daemon.sources.perf import HostPerfSource, JobPerfSource
from profiler_daemon.daemon.sources.timer import TimerSource

SOURCES: list[type[Source]] = [
    JobPerfSource,
    HostPerfSource,
    TimerSource,
    EbpfSource,
]
