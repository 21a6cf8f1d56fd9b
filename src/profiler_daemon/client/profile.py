"""`profile`: torch.profiler.profile, with counters."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal

try:
    import torch
except ImportError as error:
    raise ImportError(
        "profiler_daemon.profile needs PyTorch. Install torch, or use profiler_daemon.record, which does not."
    ) from error

from profiler_daemon.client import torch_version
from profiler_daemon.client.export import Cycle
from profiler_daemon.client.job_signals import hold_exceptions
from profiler_daemon.client.marks import put_marks
from profiler_daemon.client.private_use import Profile
from profiler_daemon.client.recording import Recording, event_names
from profiler_daemon.client.steps_around import StepsAround
from profiler_daemon.errors import ProfilerError, describe, warn
from profiler_daemon.files import StrPath
from profiler_daemon.jobs import MOST_STACK_RATE, STACK_RATE
from profiler_daemon.records import MARK_PREFIX

if TYPE_CHECKING:
    from profiler_daemon.reports.results import Report

_torch_profile: Any = torch.profiler.profile


class profile(Profile):
    """Takes every argument of `torch.profiler.profile`, and offers all its methods.

    `perf_events` takes `perf list` names, as a list or one comma-separated string. The default is
    cycles, instructions, page-faults and context-switches, less those that the machine lacks.
    A misspelt name raises ValueError. `stack_rate` is how often a second Python's stacks are sampled, or 0 for never.
    """

    @hold_exceptions
    def __init__(
        self, *, perf_events: str | Iterable[str] | None = None, stack_rate: int = STACK_RATE, **kwargs: Any
    ) -> None:
        if not (isinstance(stack_rate, int) and 0 <= stack_rate <= MOST_STACK_RATE):
            raise ValueError(
                f"stack_rate is in samples a second: a whole number up to {MOST_STACK_RATE}, or 0 for none."
            )
        self._event_names, self._stack_rate = event_names(perf_events), stack_rate
        self._recording: Recording | None = None
        self._cycle: Cycle | None = None
        self._warned: set[str] = set()
        self._unsupported = torch_version.why_unsupported()
        self._phase: Literal["idle", "prepared", "running"] = "idle"
        self._was_interrupted = False
        self._steps_before = StepsAround()
        super().__init__(**kwargs)

    def __enter__(self) -> Any:
        try:
            return super().__enter__()
        except BaseException:  # The `with` statement will not call `__exit__`.
            self._was_interrupted = True
            if self._phase != "idle":
                self.stop_trace()
            raise

    @functools.wraps(_torch_profile.step)
    def step(self) -> None:
        """The steps in which a schedule waits or warms up show what the job does unprofiled."""
        self._steps_before.end_step(self.step_num)
        super().step()
        if self._phase != "running":
            self._steps_before.begin_step()

    def prepare_trace(self) -> None:
        self._transit(self._prepare)

    def start_trace(self) -> None:
        self._transit(self._start)

    def stop_trace(self) -> None:
        self._transit(self._stop)

    def _transit(self, action: Callable[[], None]) -> None:
        """A signal handler's exception skips the rest of a schedule's step, so later actions make up for that."""
        try:
            hold_exceptions(action)()
        except BaseException:
            self._was_interrupted = True
            raise

    def _prepare(self) -> None:
        if self._was_interrupted and self._phase == "running":
            self._stop()
        super().prepare_trace()
        self._phase = "prepared"

    def _start(self) -> None:
        if self._was_interrupted and self._phase != "prepared":
            self._prepare()
        if self._unsupported:
            self._warn_once(self._unsupported)
            super().start_trace()
            self._phase = "running"
            return
        recording = Recording(self._event_names, quiet=True, stack_rate=self._stack_rate).__enter__()
        try:
            self._warn_once(recording.trouble)
            self._warn_once(self._private_use_warning)
            super().start_trace()
        except BaseException:
            recording.__exit__()
            self._phase = "idle"
            raise
        self._recording, self._phase = recording, "running"
        recording.steps_around, self._steps_before = self._steps_before, StepsAround()
        self._mark(recording)

    def _stop(self) -> None:
        if self._was_interrupted and self._phase != "running":
            self._start()
        recording, self._recording, self._phase = self._recording, None, "idle"
        if recording is None:
            super().stop_trace()
            return
        recording.catch_up()
        self._mark(recording)
        try:
            super().stop_trace()  # It waits for the device, so the recording ends after it.
        finally:
            recording.__exit__()
            self._cycle = Cycle(recording)

    @hold_exceptions
    def export_chrome_trace(self, path: StrPath, *args: Any, **kwargs: Any) -> None:
        """Write the merged trace. It is complete on return, and compressed if `path` ends in `.gz`."""
        export = super().export_chrome_trace
        if self._cycle is None or self._recording:
            export(os.fspath(path), *args, **kwargs)  # There is no trace yet, and torch says so.
        else:
            self._warn_once(self._cycle.export(os.fspath(path), lambda raw: export(raw, *args, **kwargs)))

    @hold_exceptions
    def counter_table(self, sort_by: str = "dur", row_limit: int = 20) -> str:
        """The last cycle's ops with their counts, children included.

        `sort_by` is `dur`, `calls` or any key that ops carry, such as `page-faults` or `runnable_us`.
        A negative `row_limit` shows every row.
        """
        if self._unsupported:
            return f"No counters: {self._unsupported}"
        cycle = self._last_cycle("counter_table")
        try:
            table = cycle.table(super().export_chrome_trace)
        except Exception as error:
            return f"No counters: {cycle.recording.trouble or describe(error)}"
        note = "\nThis is the last cycle only, whatever acc_events says." if getattr(self, "acc_events", False) else ""
        return table.render(sort_by, row_limit) + note

    @hold_exceptions
    def report(self, step: str | None = None) -> "Report":
        """Say why the last cycle's steps were slow. `step` names the `record_function` ranges that are its steps."""
        if self._unsupported:
            raise ProfilerError(self._unsupported)
        return self._last_cycle("report").report(super().export_chrome_trace, step)

    def _last_cycle(self, method: str) -> Cycle:
        if self._cycle is None or self._recording:
            raise ProfilerError(f"no cycle has ended. Call {method} after the `with` block, or in on_trace_ready.")
        return self._cycle

    @functools.wraps(_torch_profile.events)
    def events(self) -> Any:
        events = super().events()
        if events:
            events[:] = [event for event in events if not event.name.startswith(MARK_PREFIX)]
        return events

    @functools.wraps(_torch_profile.key_averages)
    def key_averages(self, *args: Any, **kwargs: Any) -> Any:
        averages = super().key_averages(*args, **kwargs)
        averages[:] = [average for average in averages if not average.key.startswith(MARK_PREFIX)]
        return averages

    def _mark(self, recording: Recording) -> None:
        if not (recording.failed or recording.is_foreign):
            recording.marks.update([put_marks()])

    def _warn_once(self, message: str) -> None:
        if message and message not in self._warned:
            self._warned.add(message)
            warn(message)
