"""One profiling cycle's trace: PyTorch's own file, and its merge with the cycle's recording."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from profiler_daemon.client.job_signals import interruptible
from profiler_daemon.client.main_thread import Finalizer
from profiler_daemon.client.recording import Recording
from profiler_daemon.errors import ProfilerError, describe
from profiler_daemon.files import check_writable, is_stream, scratch_beside, write_packed
from profiler_daemon.units import MIB

if TYPE_CHECKING:  # The merge loads at the first export, so that entering a profile does not wait for it.
    from profiler_daemon.merged.counter_table import OpTable
    from profiler_daemon.reports.results import Report

Export = Callable[[str], object]
T = TypeVar("T")

_SMALL_RECORDING, _SMALL_TRACE = 2 * MIB, 32 * MIB


class Cycle:
    """PyTorch exports a trace only once, so its file is kept until the merged one is written."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._raw: Path | None = None
        self._table: OpTable | None = None
        self._exported: str | None = None
        self._is_merged = False  # Otherwise what was exported is PyTorch's own trace.
        self._discard: Callable[[], object] = lambda: None

    def export(self, path: str, export_raw: Export) -> str:
        """Returns what the user should be warned of. As under torch, a bad path or a full disk ends no job."""
        try:
            return self._export(path, export_raw)
        except (ProfilerError, OSError) as error:
            return f"no trace was written: {describe(error)}"

    def _export(self, path: str, export_raw: Export) -> str:
        from profiler_daemon.merged.trace import merge_trace

        check_writable(path)  # While the trace can still be exported to another path.
        target = None if is_stream(path) else os.path.realpath(path)
        # Beside the target, the fallback is a rename, which works on a full disk too.
        raw = self._raw_trace(Path(target) if target else None, export_raw)
        self._exported = target or path
        try:
            if self.recording.is_foreign:
                raise ProfilerError("the profile was started before this process was forked")
            merge = functools.partial(merge_trace, raw, output=path, trace_name=path, tabulating=True)
            merged = self._apply(merge, raw, may_leave=_is_shared_path(path))
        except BaseException as error:
            if isinstance(error, Exception) or not is_stream(path):  # A pipe's reader may never come.
                _deliver_plain(raw, path)
            self._drop_raw()
            if not isinstance(error, Exception):
                raise
            # A recording that never began was warned of when it failed to.
            said = self.recording.failed and self.recording.trouble
            return "" if said else f"{path} is PyTorch's own trace, without counters: {describe(error)}"
        self._table, self._is_merged = merged.table, True
        self._drop_raw()
        return " ".join(merged.warnings)

    def table(self, export_raw: Export) -> "OpTable":
        from profiler_daemon.merged.trace import tabulate

        if self._table is None:
            raw = self._exported_file("counter_table") or self._raw_trace(None, export_raw)
            self._table = self._apply(functools.partial(tabulate, raw), raw)
        return self._table

    def report(self, export_raw: Export, step: str | None) -> "Report":
        """Before the export it leaves PyTorch's file for that, and after it, it reads what was exported."""
        from profiler_daemon.merged.trace import merge_trace
        from profiler_daemon.reports.reading import make_report
        from profiler_daemon.reports.results import Report

        raw = self._exported_file("report") or self._raw_trace(None, export_raw)
        if self._is_merged:
            return Report(interruptible(lambda: make_report([raw], step)))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "profile")
            if self.recording.failed or self.recording.is_foreign:
                path.symlink_to(raw)
            else:
                self._apply(functools.partial(merge_trace, raw, output=path), raw)
            try:
                found = interruptible(lambda: make_report([path], step))
            except ProfilerError as error:
                raise ProfilerError(str(error).replace(str(path), "the profile")) from None
        for run in found.runs:
            run.file = path.name
        return Report(found)

    def _exported_file(self, method: str) -> Path | None:
        if self._exported and not os.path.isfile(self._exported):
            raise ProfilerError(
                f"the trace went to {self._exported}, which is no file now. Call {method} before exporting."
            )
        return Path(self._exported) if self._exported else None

    def _apply(self, work: Callable[..., T], raw: Path, may_leave: bool = True) -> T:
        """`work(recording)`. It runs in another process, unless starting one would cost the job more than it saves."""
        from profiler_daemon.client import merge_process

        is_large = self.recording.size > _SMALL_RECORDING or raw.stat().st_size > _SMALL_TRACE
        run = merge_process.run_apart if is_large and may_leave else merge_process.run_here
        return interruptible(lambda: run(work, self.recording.blocks()))

    def _raw_trace(self, beside: Path | None, export_raw: Export) -> Path:
        if self._raw is None:
            raw = scratch_beside(beside or Path(tempfile.gettempdir(), "trace"))
            self._discard = Finalizer(self, functools.partial(_remove, raw, os.getpid()), at_exit=True)
            export_raw(str(raw))
            if not raw.exists():
                self._discard()
                raise ProfilerError(f"PyTorch wrote no trace. Check that {raw.parent} is writable and has room.")
            self._raw = raw
        return self._raw

    def _drop_raw(self) -> None:
        self._discard()
        self._raw = None


def _is_shared_path(path: str) -> bool:
    """Whether it means the same to another process."""
    return not is_stream(path) and not os.path.abspath(path).startswith(("/dev/fd/", "/dev/std", "/proc/"))


def _remove(raw: Path, owner: int) -> None:
    if os.getpid() == owner:
        for path in (raw, raw.with_name(f"{raw.name}.tmp")):  # Kineto writes the second, and renames it.
            with contextlib.suppress(OSError):
                path.unlink()


def _deliver_plain(raw: Path, path: str) -> None:
    target = Path(os.path.realpath(path))
    if not path.endswith(".gz") and raw.parent == target.parent and not is_stream(path):
        raw.replace(target)
        return
    with open(raw, "rb") as source, write_packed(path) as file:
        shutil.copyfileobj(source, file)
