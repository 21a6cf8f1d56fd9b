"""One run of torch's profiler, on a capture's behalf."""

import contextlib
import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from profiler_daemon.client.hook import devices
from profiler_daemon.client.hook.other_profilers import OtherProfilers
from profiler_daemon.client.marks import put_marks
from profiler_daemon.client.private_use import CpuProfile, Profile
from profiler_daemon.errors import ProfilerError
from profiler_daemon.files import write_whole
from profiler_daemon.formats.chrome import step_ranges
from profiler_daemon.records import Record

_ACTIVITY_NAMES = {"cpu": "CPU", "cuda": "CUDA", "xpu": "XPU", "privateuse1": "PrivateUse1"}
_autograd: Any = torch._C._autograd


def all_threads_config() -> object | None:
    """None in a torch that can profile only the thread that starts it."""
    try:
        return torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    except TypeError:
        return None


class Session:
    def __init__(self, order: Record, others: OtherProfilers, all_threads: object | None = None) -> None:
        """Prepares the profiler, which on a device begins its warm-up. `all_threads` is from `all_threads_config`."""
        # A job that makes no step may have a device that hangs.
        self.activities = devices.activities_for(order["activities"], may_use_devices=all_threads is None)
        self.marks: dict[str, list[int]] = {}
        self.notes: list[str] = []
        self._others, self._has_all_threads = others, all_threads is not None
        self._options: dict[str, Any] = dict.fromkeys(order["options"], True)
        self._is_started = self._has_steps = False
        self._leaves_marks = bool(order.get("draws_steps"))
        self._collections = _collections()
        if missing := devices.left_out(order["activities"], self.activities):
            why = "it makes no steps" if all_threads else "it has not started such a device"
            self.notes.append(f"There is no {' or '.join(missing)} activity, since {why}.")
        if all_threads:
            self._options.pop("with_stack", None)  # It would put a tracer on threads that are in the middle of a call.
            self._options["experimental_config"] = all_threads
        elif sys.getprofile() is not None and self._options.pop("with_stack", None):
            self.notes.append("There are no Python stacks, since tracing them would end the job's own Python profiler.")
        activities = [getattr(torch.profiler.ProfilerActivity, _ACTIVITY_NAMES[name]) for name in self.activities]
        self._profiler = (CpuProfile if all_threads else Profile)(activities=activities, **self._options)
        self.notes += filter(None, [self._profiler._private_use_warning])
        with others.starting_ours():
            self._profiler.prepare_trace()

    def start(self) -> None:
        with self._others.starting_ours():
            self._profiler.start_trace()
        self._is_started = True
        self.marks.update([put_marks()])

    def begin_step(self, number: int) -> None:
        self._has_steps = True
        _mark(f"{step_ranges.STEP_MARK}{number}")

    def end_step(self, number: int) -> None:
        """Only if the next does not begin here."""
        _mark(f"{step_ranges.STEP_END_MARK}{number}")

    def label(self, text: str) -> None:
        _mark(text)

    def stop(self, device_timeout: float, is_mid_step: bool = False) -> None:
        """With `is_mid_step`, what followed the last whole step is not drawn as a step."""
        if not self._is_started:  # torch has no way back from a warm-up but through a start.
            self.start()
        try:
            if self._has_steps:
                _mark(step_ranges.EARLY_END_MARK if is_mid_step else step_ranges.END_MARK)
                if self._leaves_marks:
                    _mark(step_ranges.UNDRAWN_MARK)
            if not self._has_all_threads:  # Another thread's range could be ending by itself.
                _end_open_ranges(self._collections)
            self.marks.update([put_marks()])
            if not devices.wait_for_kernels(self.activities, device_timeout):
                self.notes.append(f"The device was still busy after {device_timeout:g} s, so kernels are missing.")
        finally:
            if self._profiler.profiler.use_device in ("cuda", "xpu"):
                self._profiler.profiler.use_device = None  # Or it would call `synchronize`.
            self._profiler.stop_trace()

    def export(self, path: str) -> None:
        must_draw = self._has_steps and not self._leaves_marks
        raw = f"{path}.raw" if must_draw else path
        self._profiler.export_chrome_trace(raw)
        if not os.path.exists(raw):
            raise ProfilerError(f"PyTorch wrote no trace. Check that {os.path.dirname(path)} has room.")
        if must_draw:
            with open(raw, "rb") as trace, write_whole(path) as output:
                os.unlink(raw)
                step_ranges.draw_steps(trace, output)

    @contextlib.contextmanager
    def exported(self) -> Iterator[int]:
        """A descriptor of the trace, which has no name left that anyone must remove."""
        with tempfile.TemporaryDirectory(prefix="profiler-daemon-") as folder:
            self.export(f"{folder}/trace.json")
            with open(f"{folder}/trace.json", "rb") as file:
                yield file.fileno()

    def silence_in_child(self) -> None:
        """A forked DataLoader worker would go on recording for its whole life. A real stop takes as long as a save."""
        torch.autograd.profiler._run_on_profiler_stop()  # type: ignore[no-untyped-call]
        if (
            not self._has_all_threads and not _autograd._profiler_enabled()
        ):  # It was warming up, or another thread forked.
            return
        _autograd._enable_record_function(False)
        if "with_stack" in self._options:
            sys.setprofile(None)
        # Only a real stop ends the memory events, and on a device that is not safe after a fork.
        if "profile_memory" in self._options and self.activities == {"cpu"}:
            self.stop_in_child()

    def stop_in_child(self) -> None:
        """Before the child starts a profiler of its own."""
        if _autograd._profiler_enabled() or (self._has_all_threads and self._is_started):
            self._is_started = False
            _end_open_ranges(self._collections)
            _autograd._disable_profiler()
        _autograd._enable_record_function(True)


def _collections() -> list[int]:
    """How often the collector has moved objects to its oldest generation. Python 3.14 may do so at any collection."""
    return [generation["collections"] for generation in gc.get_stats()[sys.version_info < (3, 14) :]]


def _end_open_ranges(collections: list[int]) -> None:
    """A range points into the buffers of the profiler under which it began, and a stop frees those.

    If it then ended under a later profiler, ours or the job's, torch would write into freed memory. Ending a range
    twice is harmless, and so is ending one that began under no profiler.

    `collections` is from before the profiler began. While it holds, all later ranges are among the few young objects.
    """
    kind = torch.autograd.profiler.record_function
    found = gc.get_objects(0) + gc.get_objects(1)
    if _collections() != collections:
        found = gc.get_referrers(kind, *kind.__subclasses__())
    for each in found:
        if issubclass(type(each), kind) and (record := getattr(each, "record", None)) is not None:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                torch.ops.profiler._record_function_exit._RecordFunction(record)


def _mark(name: str) -> None:
    """Unlike `record_function`, this is no op, so the job's dispatch modes and tracers do not see it."""
    _autograd._record_function_with_args_exit(_autograd._record_function_with_args_enter(name))
