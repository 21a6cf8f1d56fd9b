"""`xprof_trace_handler`: each profiling cycle, as a run in XProf's log folder."""

import os
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from profiler_daemon.client.identity import own_identity
from profiler_daemon.client.job_signals import hold_exceptions, interruptible
from profiler_daemon.errors import ProfilerError, describe, warn
from profiler_daemon.files import StrPath, check_writable


def xprof_trace_handler(dir_name: StrPath, worker_name: str | None = None) -> Callable[[Any], None]:
    """An `on_trace_ready` for `profile` or `torch.profiler.profile`. Open the result with `xprof --logdir dir_name`.

    `worker_name` is the host's name in XProf, by default this host's with the rank or the pid. A failure is a
    warning, which says where the trace was kept as JSON.
    """
    folder = Path(dir_name)

    @hold_exceptions
    def handle(profile: Any) -> None:
        for message in _deliver(profile, folder, worker_name or _worker()):
            warn(message)

    return handle


def _worker() -> str:
    rank = own_identity()["rank"]
    return f"{socket.gethostname()}-{os.getpid() if rank is None else f'rank{rank}'}"


def _deliver(profile: Any, folder: Path, worker: str) -> list[str]:
    # PyTorch exports a trace only once, so it goes straight to where it can stay if the rest fails.
    trace = folder / f"{socket.gethostname()}_{os.getpid()}.{time.time_ns()}.pt.trace.json"
    try:
        try:
            check_writable(trace)
        except ProfilerError:
            trace = Path(tempfile.gettempdir(), trace.name)
        profile.export_chrome_trace(str(trace))
        from profiler_daemon.formats.xplane.export import export_traces  # numpy loads only when there is a trace.

        warnings = interruptible(lambda: export_traces([trace], folder, worker)).warnings
        trace.unlink()
    except Exception as error:
        kept = f" The trace is kept as {trace}." if os.path.exists(trace) else ""
        return [f"nothing was written for XProf: {describe(error).rstrip('.')}.{kept}"]
    return warnings
