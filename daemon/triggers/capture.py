"""One `trace` request: a subscription to a process, and the steering of its profiler while that runs."""

import itertools
import os
import time
from collections.abc import Callable

import msgspec

from profiler_daemon import jobs
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.processes import Process
from profiler_daemon.daemon.loop import Loop, Timer
from profiler_daemon.daemon.requests import Progress, RefusedError, Trace
from profiler_daemon.daemon.subscription import Subscription
from profiler_daemon.daemon.triggers.attached import AttachedJob
from profiler_daemon.daemon.triggers.kineto import StockJob, config_for
from profiler_daemon.units import SECOND, format_duration

_FIRST_ANSWER = 2 * SECOND
_SILENCE = 10 * SECOND
_MUTE = (
    "the job's hook does not answer: the process is stopped, or a call holds Python's GIL. "
    "There are counters and thread states only."
)
_HOW_TO_GET_OPS = (
    "There are counters and thread states, and no ops. To get ops, call profiler_daemon.attach() in the job, "
    "start it with `profiler-daemon run`, or start it with KINETO_USE_DAEMON=1."
)
_STAGES = ("", "waiting", "running", "saving")
_ids = itertools.count(1)


def check(request: Trace, job: AttachedJob | StockJob | None) -> Trace:
    """Raises what can be known before anything is opened."""
    try:
        request = msgspec.structs.replace(request, activities=jobs.parse_activities(request.activities))
    except ValueError as error:
        raise RefusedError("bad_request", str(error)) from None
    if set(request.options) - set(jobs.OPTIONS):
        raise RefusedError("bad_request", f"the options are {', '.join(jobs.OPTIONS)}.")
    if ".." in request.folder:
        raise RefusedError("bad_request", 'the folder may not hold "..".')
    if request.start_at and request.start_at - time.time_ns() > request.timeout:
        raise RefusedError("bad_request", "counting begins with the request, so send it within `timeout` of the start.")
    if job and (job.on_progress if isinstance(job, AttachedJob) else job.on_poll):
        raise RefusedError("busy", "another capture of it is under way. Try again when that has ended.")
    return request


class Capture:
    """Of a process that has no profiler to steer: counters and thread states, for a duration."""

    def __init__(self, request: Trace, process: Process, subscription: Subscription, loop: Loop) -> None:
        self._request, self._process, self._subscription, self._loop = request, process, subscription, loop
        self._connection = subscription.connection
        self._timer: Timer | None = None
        self._is_done = False
        subscription.hurry()
        subscription.before_end = self._ending
        self._connection.on_close.append(self._release)

    @property
    def _lead(self) -> int:
        return max(0, (self._request.start_at or 0) - time.time_ns())

    def start(self) -> None:
        self._subscription.when_open(self._begin)

    def _begin(self) -> None:
        unseen = "Its steps cannot be seen, so this is a stretch of time. " if self._request.steps else ""
        self._count_only(unseen + _HOW_TO_GET_OPS, self._lead)

    def _count_only(self, note: str, lead: int, missed_steps: bool | None = None) -> None:
        self._say("running")
        self._expect(lead + self._request.duration, lambda: self._done(note, missed_steps=missed_steps))

    def _say(self, state: str, **details: object) -> None:
        self._connection.send({"type": "capture", "state": state, **details})

    def _expect(self, delay: int, otherwise: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay, otherwise)

    def _done(self, note: str, pause: int = 0, missed_steps: bool | None = None) -> None:
        self._is_done = True
        self._say("done", note=note, pause=pause, missed_steps=missed_steps)
        self._release()
        self._subscription.stop()

    def _fail(self, code: str, message: str) -> None:
        self._release()
        self._connection.refuse(RefusedError(code, message))

    def _ending(self, reason: str) -> None:
        if reason == "exited" and not self._is_done:
            self._fail("exited", "it exited during the capture.")
        elif reason == "shutdown" and not self._is_done:
            self._fail("failed", "the daemon was stopped during the capture.")
        self._release()

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()


class AttachedCapture(Capture):
    def __init__(self, request: Trace, job: AttachedJob, subscription: Subscription, loop: Loop) -> None:
        super().__init__(request, job.process, subscription, loop)
        self._job, self._id = job, next(_ids)
        self._state = ""
        self._parts: set[str] = set()

    def start(self) -> None:
        self._job.on_progress = self._progress
        super().start()

    def _begin(self) -> None:
        self._first_lead = self._lead
        order = msgspec.to_builtins(self._request)
        self._job.connection.send(order | {"type": "capture", "id": self._id})
        self._expect(_FIRST_ANSWER, self._unanswered)

    def _unanswered(self) -> None:
        self._release()
        if self._state:
            self._done(_MUTE, missed_steps=True)
        else:
            self._count_only(_MUTE, max(-_FIRST_ANSWER, self._first_lead - _FIRST_ANSWER), missed_steps=True)

    def _progress(self, report: Progress, fd: int | None) -> None:
        if fd is not None:
            if report.capture == self._id and report.part and report.part not in self._parts:
                self._parts.add(report.part)
                self._connection.send_file({"type": "capture", "state": "part", "part": report.part}, fd)
            else:
                os.close(fd)
        if report.capture != self._id or report.state == "part":
            return
        if report.state in ("busy", "timed_out"):
            self._fail(report.state, report.note)
        elif report.state == "done":
            self._done(report.note, report.pause, report.missed_steps)
        elif _STAGES.index(report.state) >= _STAGES.index(self._state):  # Two threads report, so one can be late.
            if report.state != self._state:
                self._say(report.state)
            self._state = report.state
            if report.state == "saving":  # torch holds the GIL while it processes a trace, so the hook is silent.
                message = (
                    f"it was still saving its trace after {format_duration(self._request.timeout)}. Raise --timeout."
                )
                self._expect(self._request.timeout, lambda: self._fail("timed_out", message))
            else:
                self._expect(_SILENCE, self._unanswered)

    def _release(self) -> None:
        super()._release()
        if self._job.on_progress == self._progress:
            self._job.on_progress = None
            self._job.connection.send({"type": "cancel", "id": self._id})


class StockCapture(Capture):
    """Kineto writes a file and tells no one, so the client watches for that, and then sends `stop`."""

    def __init__(self, request: Trace, job: StockJob, subscription: Subscription, loop: Loop) -> None:
        super().__init__(request, job.process, subscription, loop)
        self._job = job
        self._is_ready = False  # To answer Kineto's next poll.

    def start(self) -> None:
        if not self._job.trouble:
            self._job.on_poll = self._polled
        super().start()

    def _begin(self) -> None:
        if self._job.on_poll != self._polled:
            self._count_only(f"There are counters and thread states only: {self._job.trouble}", self._lead)
            return
        self._is_ready = True
        self._say("waiting")
        waited = format_duration(self._request.timeout)
        self._expect(self._request.timeout, lambda: self._fail("timed_out", f"its Kineto did not poll in {waited}."))

    def _polled(self, is_free: bool, send: Callable[[str], bool]) -> None:
        if not self._is_ready:
            return
        if not is_free:
            self._fail("busy", "its profiler is in use. Try again when that has ended.")
            return
        request, pid = self._request, self._process.pid
        stem = f"{request.folder}/profiler-daemon-{os.urandom(12).hex()}"
        text, lead = config_for(request, self._job, f"{stem}.json")
        if (task := processes.read_task(pid, pid)) and send(text):
            self._is_ready, self._is_done = False, True  # If it exits now, it may have written the file.
            self._say("delivered", path=f"{stem}_{task.pids[-1]}.json")
            message = f"it wrote no trace in {format_duration(request.timeout)}. See its stderr, or raise --timeout."
            self._expect(lead + request.duration + request.timeout, lambda: self._fail("timed_out", message))

    def _release(self) -> None:
        super()._release()
        if self._job.on_poll == self._polled:
            self._job.on_poll = None
