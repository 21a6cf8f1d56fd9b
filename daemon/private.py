"""A daemon for one job, on a socket that the job made. It dies with the job."""

import os
import select
import signal
import socket

from profiler_daemon.config.schema import (
    Collectors,
    EbpfSettings,
    HistorySettings,
    JournalSettings,
    KinetoSettings,
    PerfSettings,
    Settings,
)
from profiler_daemon.daemon.server import Server


def _cache_folder() -> str:
    """All that it stores is its compiled eBPF program."""
    given = os.environ.get("XDG_CACHE_HOME", "")
    base = given if os.path.isabs(given) else os.path.expanduser("~/.cache")
    return os.path.join(base if os.path.isabs(base) else os.devnull, "profiler-daemon")  # It may have no home.


def main(listener: int, lifeline: int) -> None:
    """`lifeline` becomes readable when the job has gone."""
    # Slurm sends a job's signal, such as a warning of its time limit, to every process. These would end this one.
    meant_for_job = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU, signal.SIGPWR, signal.SIGQUIT)
    for number in (*meant_for_job, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)):
        signal.signal(number, lambda *_: None)
    ebpf = EbpfSettings(enabled=os.environ.get("PROFILER_DAEMON_EBPF") != "0")
    # Host-wide events would take hardware counters from the job's threads, once for each rank.
    settings = Settings(
        state_dir=_cache_folder(),
        kineto=KinetoSettings(enabled=False),
        history=HistorySettings(duration=0),
        journal=JournalSettings(enabled=False),
        collectors=Collectors(perf=PerfSettings(host_wide=False), ebpf=ebpf),
    )
    os.chdir("/")
    server = Server(socket.socket(fileno=listener), settings, only_uid=os.geteuid())
    server.loop.watch(lifeline, select.EPOLLIN, lambda _: server.loop.stop())
    server.run()
