"""`merge`: a trace and a recording, into one trace."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator

from profiler_daemon import records
from profiler_daemon.client.connection import service_path
from profiler_daemon.client.history import recall
from profiler_daemon.client.job_signals import hold_exceptions, interruptible
from profiler_daemon.client.recording import Recording
from profiler_daemon.errors import warn
from profiler_daemon.files import Handed, StrPath, is_stream
from profiler_daemon.formats.recording import reader as recordings
from profiler_daemon.formats.source import Source
from profiler_daemon.formats.xplane.profile import is_profile, read_profile
from profiler_daemon.merged.trace import merge_trace, unix_start
from profiler_daemon.merged.xplane import merge_profile
from profiler_daemon.units import MINUTE

_MARGIN = 2 * MINUTE  # A track starts from the reading before the trace.


@hold_exceptions
def merge(trace: StrPath, recording: StrPath | Recording | None, output: StrPath) -> None:
    """Write `trace` to `output` with the recording's counts on its ops, and its tracks beside them.

    `recording` is a file, what `record` returned, or None for the daemon's history. `output` may be `trace`,
    and is compressed if it ends in `.gz`. Raises ProfilerError, and then leaves `output` as it was.

    `trace` may also be an `.xplane.pb` of JAX or torch_xla. `output` is then one too, with the tracks only.
    """
    interruptible(lambda: merge_with(trace, recording, output, service_path()))


def merge_with(trace: StrPath, recording: StrPath | Recording | None, output: StrPath, socket: str) -> None:
    with _rereadable(trace) as trace:
        with contextlib.closing(Source(trace)) as source:
            profile = read_profile(source) if is_profile(source) else None
        if recording is None:
            age = time.time_ns() - (profile.start if profile else unix_start(trace))
            last = age + _MARGIN if 0 < age < records.FOREVER // 2 else None
            data = recordings.parse(map(records.pack, recall(socket, last)), "the daemon's history")
        elif isinstance(recording, Recording):
            data = recordings.parse(recording.blocks(), "the recording")
        else:
            data = recordings.load(recording, output)
        warnings = merge_profile(profile, data, output) if profile else merge_trace(trace, data, output).warnings
    for message in warnings:
        warn(message)


@contextlib.contextmanager
def _rereadable(trace: StrPath) -> Iterator[StrPath]:
    """A pipe can be read only once, and its format must be known before it is merged."""
    if not is_stream(trace):
        yield trace
        return
    with tempfile.TemporaryFile() as copy:
        with contextlib.closing(Source(trace)) as source:
            copy.writelines(source.blocks())
        copy.flush()
        yield Handed(os.fspath(trace), copy.fileno())
