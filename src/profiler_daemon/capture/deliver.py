"""Merging a capture's raw trace and recording into the one file that its owner gets."""

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from profiler_daemon.capture.outcome import Outcome
from profiler_daemon.errors import ProfilerError, describe
from profiler_daemon.files import Handed, StrPath, check_writable, write_packed
from profiler_daemon.formats.chrome import step_ranges
from profiler_daemon.jobs import worker_name
from profiler_daemon.records import Record
from profiler_daemon.units import MICROSECOND

if TYPE_CHECKING:
    from profiler_daemon.formats.recording.model import Recording


def trace_path(folder: StrPath, host: str, outcome: Outcome, gzip: bool) -> Path:
    """Named as TensorBoard names them: the worker, then the time."""
    worker = worker_name(outcome.rank, host)
    return Path(folder, f"{worker}_{outcome.pid}.{time.time_ns()}.pt.trace.json{'.gz' * gzip}")


def deliver(
    blocks: Iterable[bytes],
    trace: StrPath | None,
    pid: int | None,
    path: Path,
    rank: int | None,
    job: str | None = None,
) -> list[str]:
    """Write the merged trace, and return the warnings. `pid` is the job's own, for when there is no `trace`.

    `job` replaces the job's own id.
    """
    if trace is not None:
        with open(os.dup(trace.fd) if isinstance(trace, Handed) else trace, "rb") as file:
            if step_ranges.is_undrawn(file):
                check_writable(path)
                with tempfile.TemporaryFile(dir=path.parent) as drawn:
                    step_ranges.draw_steps(file, drawn)
                    drawn.flush()
                    return _merge(blocks, Handed(os.fspath(trace), drawn.fileno()), pid, path, rank, job)
    return _merge(blocks, trace, pid, path, rank, job)


def _merge(
    blocks: Iterable[bytes], trace: StrPath | None, pid: int | None, path: Path, rank: int | None, job: str | None
) -> list[str]:
    from profiler_daemon.formats.recording import reader as recordings
    from profiler_daemon.formats.source import Source
    from profiler_daemon.merged.trace import merge_trace

    try:
        recording = recordings.parse(blocks, "the recording")
        if job:
            recording.notes[:] = [replace(note, job_id=job) for note in recording.notes]
            recording.pods |= {key: replace(each, job_id=job) for key, each in recording.pods.items()}
        with tempfile.TemporaryFile() as blank:
            if trace is None:
                blank.write(json.dumps(_blank_trace(recording, pid)).encode())
                blank.flush()
            source = Handed("the capture", blank.fileno()) if trace is None else trace
            return merge_trace(source, recording, path, trace_name=str(path), rank=rank).warnings
    except Exception as error:
        if trace is None:
            raise
        # The same steps cannot be captured again, so keep PyTorch's trace even if the merge fails.
        with contextlib.closing(Source(trace)) as plain, write_packed(path) as file:
            file.writelines(plain.blocks())
        return [f"This is PyTorch's own trace, without counters: {describe(error)}"]


def _blank_trace(recording: "Recording", pid: int | None) -> Record:
    """One range over the recording, which gets the main thread's totals."""
    first, last = recording.pairs[0], recording.pairs[-1]
    start, end = 0.0, float(last.monotonic - recording.origin)
    threads = [thread for segment in recording.segments for thread in segment.threads if thread.tid == pid]
    if threads and not any(note.source == "history" for note in recording.notes):
        start, end = max(start, threads[0].start), min(end, threads[0].end)
    margin = 20 * MICROSECOND
    if end - start <= 2 * margin:
        raise ProfilerError("the recording is empty.")
    times = {"ts": (start + margin) / 1000, "dur": (end - start - 2 * margin) / 1000}
    ids = {"pid": pid or 0, "tid": pid or 0}
    name = {"ph": "M", "name": "process_name", **ids, "args": {"name": threads[0].name if threads else "Capture"}}
    span = {"ph": "X", "cat": "user_annotation", "name": "Capture", **ids, **times}
    return {"baseTimeNanoseconds": first.realtime, "displayTimeUnit": "ms", "traceEvents": [name, span]}
