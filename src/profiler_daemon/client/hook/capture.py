"""One capture inside a job: when torch's profiler starts and stops, and what happens when no step comes.

The profiler belongs to the thread that starts it. So the stepping thread starts and stops it, and the
hook's own thread, in `tend`, only watches the time.
"""

import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Literal

from profiler_daemon import clock
from profiler_daemon.client import main_thread
from profiler_daemon.client.hook import devices
from profiler_daemon.client.hook.dynamo import is_any_compiling, without_dynamo
from profiler_daemon.client.hook.inside_stacks import sample_stacks
from profiler_daemon.client.hook.meter import Meter
from profiler_daemon.client.hook.other_profilers import OtherProfilers
from profiler_daemon.client.hook.outlet import Outlet
from profiler_daemon.client.job_signals import hold_exceptions
from profiler_daemon.errors import describe
from profiler_daemon.jobs import OWN_THREADS
from profiler_daemon.records import Record
from profiler_daemon.units import MILLISECOND, MINUTE, SECOND

if TYPE_CHECKING:
    from profiler_daemon.client.hook.session import Session

BUSY = "its own profiler is on. Try again when that has ended."
_OWN_PROFILER = "its own profiler was on"
_LONGEST_STEP = 5 * SECOND  # Or ten usual ones. After that, the job has stopped stepping.
_SHORT_STEP = 200 * MILLISECOND  # Making a few more of these is better than standing still for the stacks' reader.
_LONGEST_COMPILATION = 5 * MINUTE
_DEVICE_TIMEOUT = 10.0  # Seconds that a stop waits for the job's kernels. One that is forced waits a tenth.
_REQUIRED = {"duration": int, "timeout": int, "activities": list, "options": list}
_OPTIONAL = ("steps", "start_at", "start_step", "step_multiple", "stack_rate")

Edge = Literal["start", "end"]  # Of a step that does not begin where the one before it ended.


def check_order(order: Record) -> str:
    """What is wrong with it, if anything."""
    wrong = [key for key, kind in _REQUIRED.items() if not isinstance(order.get(key), kind)]
    wrong += [key for key in _OPTIONAL if not isinstance(order.get(key), int | None)]
    return f"the order has no valid {' or '.join(wrong)}" if wrong else ""


class Capture:
    def __init__(
        self, order: Record, meter: Meter, others: Callable[[], OtherProfilers | None], outlet: Outlet
    ) -> None:
        self.order, self.outlet = order, outlet
        self.is_planned = "id" not in order  # By `run`, which waits for its steps however long they take.
        self.state: Literal["waiting", "warming", "running", "stepless", "saving", "over"] = "waiting"
        self.session: Session | None = None
        self._meter, self._others = meter, others
        self._lock = threading.Lock()
        self._ordered = clock.now()
        self._due = self._ordered + max(0, (order.get("start_at") or 0) - time.time_ns())
        self._started = self._first_step = self._pause = self._compiled = 0
        self._thread: int | None = None  # The one that the profiler belongs to.
        self._is_shared = False  # It profiles all threads, and any of them may stop it.
        self._has_helper = self._is_unwanted = self._is_displaced = self._is_stop_pending = False
        self._is_mid_step = False  # The job has cut it short, and did not stall.
        self._ending, self._over = threading.Event(), threading.Event()
        self._note = ""
        self._missed_steps = False  # It began after its start step, or the job stalled.
        self._obstacle = ""  # Why it did not start when it was due.

    @property
    def has_reported(self) -> bool:
        """Its state is "over" a little sooner, while another thread still uses the outlet."""
        return self._over.is_set()

    @property
    def is_due(self) -> bool:
        """Whether `at_boundary` may have something to do. A warm-up begins a step early."""
        return self.state != "waiting" or self._meter.count + 1 >= (self.order.get("start_step") or 0)

    def at_boundary(self, edge: Edge | None = None) -> bool:
        """From the stepping thread. Returns whether it paused the job."""
        may_act = self._is_shared or self._thread in (None, threading.get_ident())
        if not may_act or not self._lock.acquire(blocking=False):
            return False
        try:
            before, state = clock.now(), self.state
            self._guarded(lambda: self._advance(edge))
            if self.state != state:
                self._pause += clock.now() - before
            return self.state != state
        finally:
            self._lock.release()

    def _advance(self, edge: Edge | None) -> None:
        order, count = self.order, self._meter.count
        if self.state == "waiting" and clock.now() >= self._due:
            self._begin(count)
        elif self.state not in ("warming", "running") or not self.session:
            return
        elif self._find_obstacle(self._is_displaced):
            if self.state == "running" and not self._ending.is_set():
                self._mark(count, edge)
        elif self._ending.is_set():
            self._finish()
        elif self.state == "warming":
            self._start(count)
        elif count - self._first_step >= steps if (steps := order.get("steps")) else self._is_time_up():
            self._finish()
        else:
            self._mark(count, edge)

    def _mark(self, count: int, edge: Edge | None) -> None:
        assert self.session is not None
        self.session.begin_step(count)

    def _is_time_up(self) -> bool:
        return bool(clock.now() - self._started >= self.order["duration"])

    def _find_obstacle(self, minds_others: bool) -> str:
        """Why this thread must not start or stop the profiler now."""
        if devices.is_capturing_graph():
            return (
                "its optimizer stepped inside torch.cuda.graph, whose replays run no hook. Call profiler_daemon.step()"
            )
        if sys.modules["torch"]._C._current_graph_task_id() != -1:  # Autograd restores the profiler's state.
            return "its optimizer steps inside the backward pass. Call profiler_daemon.step() after it"
        return _OWN_PROFILER if minds_others and (others := self._others()) and others.is_one_on else ""

    def _begin(self, count: int) -> None:
        if (others := self._others()) is None:  # It steps, and has no torch that we support.
            if count >= (self.order.get("start_step") or 0):
                self._go_stepless("The job has not imported a torch that is supported, so there are no ops.")
            return
        warm_up = devices.activities_for(self.order["activities"]) != {"cpu"} and count > 0
        first, wanted = count + warm_up, self.order.get("start_step")
        if first < (wanted or 0) or first % (self.order.get("step_multiple") or 1):
            return
        if self.outlet.is_starting and 0 < self._meter.usual < _SHORT_STEP and not self.order.get("step_multiple"):
            return
        if obstacle := self._find_obstacle(minds_others=True):
            self._obstacle = obstacle
            if obstacle == _OWN_PROFILER and not self.is_planned:
                self._conclude("busy", BUSY)
            return
        if wanted is not None and first > wanted:
            why = f"At step {wanted} {self._obstacle.partition('. ')[0]}" if self._obstacle else ""
            self._note = f"{why or f'Step {wanted} had passed'}, so it starts at step {first}. "
            self._missed_steps = True
        self._thread, self._started, self.state = threading.get_ident(), clock.now(), "warming"
        self.outlet.hand_over_records(self._meter.recent_steps())
        self.outlet.report("running")
        self.session = self._new_session(others)
        if not warm_up:
            self._start(count)

    def _new_session(self, others: OtherProfilers) -> "Session":
        from profiler_daemon.client.hook.session import Session

        return Session(self.order, others)

    def _start(self, count: int) -> None:
        assert self.session is not None
        self.session.start()
        self._started, self._first_step, self.state = clock.now(), count, "running"
        self._started_now(count)

    def _started_now(self, count: int) -> None:
        self._mark(count, None)

    def _finish(self) -> None:
        assert self.session is not None
        before, self._thread, self.state = clock.now(), threading.get_ident(), "saving"
        try:
            if not self._is_unwanted:
                self.outlet.report("saving")
        finally:
            self.session.stop(_DEVICE_TIMEOUT / 10 if self._ending.is_set() else _DEVICE_TIMEOUT, self._is_mid_step)
        self._note += " ".join(self.session.notes)
        if not self._is_unwanted:
            self.outlet.hand_over(self.session)
        self.session = None
        # Another thread's work holds up the job too, through the GIL.
        self._pause += clock.now() - before
        self._conclude("done", self._note)

    def _conclude(self, state: str, note: str) -> None:
        self.state, self.session = "over", None
        try:
            if not self._is_unwanted:
                self.outlet.report(state, note.strip(), self._pause, self._missed_steps)
        finally:
            self._over.set()

    def _give_up(self, note: str) -> None:
        """Answer now. The profiler stays on until its thread can stop it."""
        if not self._is_unwanted:
            self._is_unwanted = True
            self.outlet.report("done", f"{self._note}{note}", self._pause, missed_steps=True)

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            if self.state == "over":
                return
            if self.session and self.state != "saving":
                self._is_unwanted, was_unwanted = True, self._is_unwanted
                self._guarded(self._finish)
                self._is_unwanted = was_unwanted
            self._conclude("done", f"{self._note}There are no ops, since torch's profiler failed: {describe(error)}")

    def cancel(self) -> None:
        """Nobody waits for it any more."""
        self._is_unwanted = True
        self._end_soon()

    def make_way(self) -> None:
        """From any thread, before the job starts its own profiler. `run` may still get its steps after that."""
        if self.state == "over" or (self.state == "waiting" and self.is_planned):
            return
        self._end_now("The job started its own profiler.")
        if self.state in ("warming", "running"):
            # Kineto is one for all threads, so stopping ours from now on would stop the job's.
            self._is_displaced = True
            self._give_up("Its thread holds the ops, and does not answer.")

    def end_at_exit(self, note: str = "") -> None:
        if self.state != "over":
            self._end_now(note or self.exit_note())

    def exit_note(self) -> str:
        return f"The job ended after {self._meter.count} steps."

    def _end_now(self, note: str) -> None:
        if not self._ending.is_set():
            self._note, self._is_mid_step = f"{self._note}{note} ", True
        self._end_soon()
        if self._thread == threading.get_ident() and not self._is_shared:
            self._is_displaced = False
            self.at_boundary()
        elif self.state in ("warming", "running") and not self._is_displaced:
            self._await_stop()
        if self.state in ("stepless", "saving") and self._thread != threading.get_ident():
            self._over.wait(30)

    def _end_soon(self) -> None:
        self._ending.set()
        if self._lock.acquire(blocking=False):
            try:
                if self.state == "waiting" and self._obstacle:
                    self._conclude("busy", f"{self._obstacle}. {self._note}")
                elif self.state == "waiting":
                    self._conclude("done", f"{self._note}There are no ops.")
            finally:
                self._lock.release()

    def tend(self) -> float:
        """From the hook's thread. Returns in how many seconds to call it again, at the latest."""
        now, left = clock.now(), SECOND
        is_late = SECOND // 2 < now - self._meter.last_time < _LONGEST_COMPILATION
        if is_late and self.order.get("steps") and is_any_compiling():
            self._compiled = now
        if self.state == "waiting" and not self.is_planned:
            left = self._tend_waiting(now)
        elif self.state in ("warming", "running") and not self._lock.locked():
            left = self._time_to_stall(now)
            if left <= 0 and not self._has_helper and not self._help(self._interrupt):
                self._ending.set()
                self._give_up("The job stopped making steps, and can start no thread.")
        if self.state != "over" and not self._is_unwanted:
            self.outlet.beat(self.state if self.state in ("waiting", "saving") else "running")
        return left / SECOND if left > 0 else 1

    def _tend_waiting(self, now: int) -> int:
        meter, order = self._meter, self.order
        first_patience = 5 * SECOND if order.get("steps") else 0  # It may still be loading.
        # Ranks that were given a common step must not part ways over one slow step.
        patience = _LONGEST_STEP if order.get("start_step") else SECOND
        left = meter.last_time + max(patience, int(3 * meter.usual)) - now
        left = max(left if meter.count else self._ordered + first_patience - now, self._due - now)
        left = max(left, self._compiled + _LONGEST_STEP - now)
        if self._lock.acquire(blocking=False):
            try:
                if self.state == "waiting" and now - self._due > order["timeout"]:
                    short = f"it was at step {meter.count}, short of the start. Raise --timeout"
                    self._conclude("timed_out", f"{self._obstacle or short}.")
                elif self.state == "waiting" and left <= 0:
                    self._missed_steps = True
                    self._go_stepless("The job made no step, so this is a stretch of time, with Python's stacks.")
            finally:
                self._lock.release()
        return left

    def _time_to_stall(self, now: int) -> int:
        meter, order = self._meter, self.order
        since = max(meter.last_time, self._started)
        # `run` may capture the first steps, when nothing says yet how long one takes.
        longest = _LONGEST_COMPILATION if self.is_planned and not meter.usual else _LONGEST_STEP
        left = max(since, self._compiled) + max(longest, int(10 * meter.usual)) - now
        if self.state == "running" and not order.get("steps"):
            left = self._started + order["duration"] + max(SECOND, int(3 * meter.usual)) - now
        return min(left, since + SECOND - now) if self._ending.is_set() else left

    def _help(self, work: Callable[[], None]) -> bool:
        """Returns whether a thread could be started for it."""

        def run() -> None:
            try:
                work()
            except BaseException:  # The thread that the profiler belongs to ends the capture when it next steps.
                self._ending.set()

        try:
            threading.Thread(target=run, name=f"{OWN_THREADS}-capture", daemon=True).start()
        except RuntimeError:
            return False
        self._has_helper = True
        return True

    def _go_stepless(self, note: str) -> None:
        self.state, self._note = "stepless", f"{note} "
        if not self._help(lambda: self._guarded(self._watch_all_threads)):
            self._conclude("done", "The job makes no steps and can start no thread, so there are no ops or stacks.")

    def _watch_all_threads(self) -> None:
        self._thread = threading.get_ident()
        self.outlet.report("running")
        if others := self._others():
            from profiler_daemon.client.hook.session import Session, all_threads_config

            if others.is_one_on:
                self._conclude("busy", BUSY)
                return
            if config := all_threads_config():
                self.session = Session(self.order, others, config)
                self.session.start()
            else:
                version = sys.modules["torch"].__version__
                self._note += f"There are no ops, since torch {version} cannot profile another thread. "
        self._hand_over_stacks(self.order["duration"], self._ending.wait)
        if self.session:
            self._finish()
        else:
            self._conclude("done", self._note)

    def _hand_over_stacks(self, duration: int, is_over_after: Callable[[float], object]) -> None:
        if self.outlet.has_stacks:
            is_over_after(duration / SECOND)
            return
        stacks = sample_stacks(duration, is_over_after)
        if not self._is_unwanted:
            self.outlet.hand_over_records(stacks)

    def _interrupt(self) -> None:
        """The steps have stopped with the profiler on. It would record without end, so get its thread to stop it."""
        self._note += "The job stopped making steps during the capture. "
        self._missed_steps = True
        self._hand_over_stacks(200 * MILLISECOND, time.sleep)
        self._ending.set()
        while not self._await_stop():
            self._give_up("Its thread holds the ops, and does not answer.")

    def _await_stop(self) -> bool:
        """For a second. The main thread can be asked to stop it between two bytecodes, and another at its next step."""
        stop, deadline = without_dynamo(self._stop_between_bytecodes), clock.now() + SECOND
        asks_main = self._thread == threading.main_thread().ident != threading.get_ident()
        while self.state in ("warming", "running") and clock.now() < deadline:
            if asks_main and not self._is_stop_pending:
                self._is_stop_pending = True
                main_thread.call_soon(stop)
            elif self._is_shared:
                self.at_boundary()
            self._over.wait(0.05)
        return self.state not in ("warming", "running")

    @hold_exceptions
    def _stop_between_bytecodes(self) -> None:
        self._is_stop_pending = False
        frame: FrameType | None = sys._getframe()
        while frame and "/torch/autograd/" not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame is None:  # Otherwise the job may be in the middle of starting a profiler.
            self.at_boundary()
