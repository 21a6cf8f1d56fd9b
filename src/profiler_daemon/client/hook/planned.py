"""The capture that `profiler-daemon run` has planned, through the environment, for each process that steps."""

import atexit
import contextlib
import json
import os
import socket
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from profiler_daemon import records
from profiler_daemon.client.hook.attachment import Hook, hook
from profiler_daemon.client.hook.first_forward import at_first_forward
from profiler_daemon.client.hook.inside_stacks import InsideStacks
from profiler_daemon.client.hook.named_steps import NamedSteps
from profiler_daemon.client.hook.planned_captures import TimedCapture
from profiler_daemon.client.hook.work_start import WorkStart
from profiler_daemon.client.identity import own_identity
from profiler_daemon.client.job_signals import hold_exceptions
from profiler_daemon.client.steps_around import MOST_STEPS, StepsAround
from profiler_daemon.errors import describe, warn_quietly
from profiler_daemon.files import write_whole
from profiler_daemon.jobs import stack_rate

if TYPE_CHECKING:
    from profiler_daemon.client.hook.session import Session
    from profiler_daemon.client.recording import Recording

VARIABLE = "PROFILER_DAEMON_RUN"
# In a folder for each process. The first says how far it has come, in case it never writes the second.
PROGRESS, RESULT = "progress.json", "result.json"
STEPS_AFTER = "steps-after"  # More records, which come up to AFTER_TIME seconds after the result.
AFTER_TIME = 2.0
# In `run`'s own folder, for all processes: there is a torch that is supported; why one is not.
HAS_TORCH, UNSUPPORTED = "has-torch", "unsupported"
NO_NAMED_STEP = "no-named-step-"  # And a pid. What a process knows of a name that made no step.


@hold_exceptions
def install(text: str) -> None:
    try:
        plan = json.loads(text)
        folder = Path(plan["folder"])
        ours = hook(
            lambda made: _torch_is_watched(made, plan), lambda reason: _leave(folder / UNSUPPORTED, reason.encode())
        )
        ours.on_first_step.append(lambda: _take(ours, plan))
    except Exception as error:
        warn_quietly(f"cannot attach to this Python: {describe(error)}")


def _take(ours: Hook, plan: dict[str, Any]) -> None:
    ours.take(
        plan["order"] | {"draws_steps": True}, _FolderOutlet(plan, ours), TimedCapture if _is_timed(plan) else None
    )


def _is_timed(plan: dict[str, Any]) -> bool:
    """Whether the capture waits for no step."""
    return not plan.get("step_name") and "steps" not in plan["order"] and plan["order"]["start_step"] == 0


def _torch_is_watched(ours: Hook, plan: dict[str, Any]) -> None:
    _leave(Path(plan["folder"], HAS_TORCH), b"")
    ours.watch.start()
    if name := plan.get("step_name"):
        steps = NamedSteps(name, ours)
        atexit.register(ours.guarded, lambda: _leave_why_no_step(steps, Path(plan["folder"])))
    elif _is_timed(plan):
        WorkStart(lambda is_sure: ours.guarded(lambda: _begin_timed(ours, plan, is_sure)))
    elif plan["order"]["start_step"] == 0:
        at_first_forward(lambda: None if ours.meter.count else ours.guarded(ours.at_boundary))


def _begin_timed(ours: Hook, plan: dict[str, Any], is_sure: bool) -> None:
    """A capture that began on a guess gives way to one that begins with the model."""
    if ours.meter.count:
        return
    if is_sure and ours.has_begun:
        for capture in list(ours.captures):
            capture.end_at_exit("It began before the job's model ran.")
        _take(ours, plan)
    ours.at_boundary()


def _leave_why_no_step(steps: NamedSteps, folder: Path) -> None:
    if why := steps.why_none():
        _leave(folder / f"{NO_NAMED_STEP}{os.getpid()}", json.dumps(why).encode())


def _leave(path: Path, data: bytes) -> None:
    with contextlib.suppress(Exception):  # `run` has gone, or the disk is full.
        if path.parent.is_dir():
            with write_whole(path) as file:
                file.write(data)


class _FolderOutlet:
    """Leaves the raw trace and the recording in `run`'s folder, which merges them."""

    def __init__(self, plan: dict[str, Any], ours: Hook) -> None:
        self._plan, self._hook = plan, ours
        self._folder: Path | None = None
        self._recording: Recording | None = None
        self._records: list[records.Record] = []
        self._write(PROGRESS, state="waiting")

    def _path(self, name: str) -> Path:
        self._folder = self._folder or Path(tempfile.mkdtemp(dir=self._plan["folder"]))
        return self._folder / name

    def _write(self, name: str, **details: object) -> None:
        about = {"pid": os.getpid(), "host": socket.gethostname(), "rank": own_identity()["rank"]}
        with contextlib.suppress(OSError):
            _leave(self._path(name), json.dumps(about | details).encode())

    def report(self, state: str, note: str = "", pause: int = 0, missed_steps: bool = False) -> None:
        if state == "running":
            from profiler_daemon.client.recording import Recording

            self._write(PROGRESS, state=state)
            address = self._plan["socket"]
            address = address.encode("latin-1") if address.startswith("\0") else address
            self._recording = Recording(
                self._plan["events"], quiet=True, address=address, stack_rate=stack_rate(self._plan["order"])
            ).__enter__()
            # Then only the steps' own totals tell work from waiting. No private daemon hears of them.
            if isinstance(address, bytes) and self._recording.lacks_thread_states:
                self._hook.meter.keep_steps()
        elif state == "saving" and self._recording:
            self._recording.catch_up()
        elif state != "saving":
            self._conclude(state, note, pause, missed_steps)

    def _conclude(self, state: str, note: str, pause: int, missed_steps: bool) -> None:
        notes = [note]
        if recording := self._recording:
            recording.__exit__()
            notes.append(recording.trouble)
            self._records += self._hook.meter.kept_steps()
            try:
                with write_whole(self._path("recording")) as file:
                    file.writelines(recording.blocks())
                    file.writelines(map(records.pack, self._records))
            except Exception as error:
                notes.append(f"Its counters were not saved: {describe(error)}")
        details = {"notes": list(filter(None, notes)), "pause": pause, "has_started": recording is not None}
        self._write(RESULT, state=state, missed_steps=missed_steps, **details)
        if recording:
            self._first_after, self._until = self._hook.meter.count, time.monotonic() + AFTER_TIME
            self._hook.on_tick.append(self._write_steps_after)

    def _write_steps_after(self) -> None:
        steps = self._hook.meter.recent_steps(since=self._first_after)
        if len(steps) >= MOST_STEPS or time.monotonic() > self._until:
            self._hook.on_tick.clear()
        if len(steps):
            _leave(self._path(STEPS_AFTER), b"".join(map(records.pack, steps.records(0))))

    @property
    def has_stacks(self) -> bool:
        return bool(self._recording and self._recording.has_stacks)

    @property
    def is_starting(self) -> bool:
        return False

    def close(self) -> None:
        if self._recording:
            self._recording.__exit__()

    def beat(self, state: str) -> None:
        pass

    def hand_over_records(self, source: InsideStacks | StepsAround) -> None:
        self._records += source.records(0)

    def hand_over(self, session: "Session") -> None:
        if self._recording:
            self._recording.marks |= session.marks
            self._recording.__exit__()
        session.export(str(self._path("trace")))
