"""One capture on many hosts: start the agents, agree on a start, and give up on the hosts that do not keep up."""

import collections
import contextlib
import resource
import signal
import time
from collections.abc import Callable
from pathlib import Path

from profiler_daemon.capture.plan import STOCK_LEAD, Plan, Sighting
from profiler_daemon.capture.request import CaptureRequest
from profiler_daemon.fleet import messages
from profiler_daemon.fleet.host_session import HostSession, Target
from profiler_daemon.fleet.launch import Launcher
from profiler_daemon.fleet.one_job import need_one_id
from profiler_daemon.units import MILLISECOND, SECOND, format_duration

PATIENCE = 5.0  # Seconds for which a slow host may keep the others from starting.
_LEAD = 3 * SECOND  # A straggler's host is slow to pass an order on, too.
_GRACE = 2.0  # Seconds that a launcher gets to end by itself, and then again after SIGTERM.
_LATE = "its host answered only after the others had started. Try again, or name a later --start-at."


class Capture:
    def __init__(
        self,
        launcher: Launcher,
        ask: messages.Ask,
        asked: CaptureRequest,
        folder: Path,
        fanout: int,
        say: Callable[[str], None],
    ) -> None:
        self.sessions = [HostSession(host, launcher, ask, folder) for host in launcher.commands]
        self.plan: Plan | None = None
        self._asked, self._fanout, self._say = asked, fanout, say
        self._launcher = launcher
        self._common_id: str | None = None
        self._timeout = ask.timeout / SECOND
        self._allowed = format_duration(ask.timeout)
        self._surveyed = self._told_at = 0.0
        self._told = ""
        self._claimed: set[str] = set()

    def run(self) -> None:
        """When it returns or raises, no launcher is left."""
        with contextlib.suppress(ValueError, OSError):  # Each host takes three descriptors.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        try:
            while live := [session for session in self.sessions if not session.ended]:
                self._launch(live)
                self._steer(live)
                self._keep_deadlines(live)
                self._tell_progress()
                time.sleep(0.02)
        finally:
            self._close()

    def _launch(self, live: list[HostSession]) -> None:
        now = time.monotonic()
        starting = sum(session.stage == "starting" and now - session.began < PATIENCE for session in live)
        for session in [session for session in live if session.stage == "queued"][: max(0, self._fanout - starting)]:
            session.launch()

    def _steer(self, live: list[HostSession]) -> None:
        now = time.monotonic()
        waiting = [session for session in live if session.ready_at and session.targets is None]
        answered = [session for session in waiting if session.sightings is not None]
        if self.plan is None:
            if not answered:
                return
            if not self._surveyed:
                if self._is_time(live, answered):
                    self._surveyed = now
                    for session in answered:  # What the first hosts said is stale by now.
                        session.survey()
                return
            if len(answered) < len(waiting) and now - self._surveyed < PATIENCE / 2:
                return
            sightings = [each for session in answered for each in session.sightings or ()]
            if need_one_id((each.rank.job, each.rank.rank) for each in sightings):
                self._common_id = self._launcher.group
            self._rename(sightings)
            self.plan = Plan(self._asked, sightings, time.time_ns(), self._margin(answered))
            self._tell_plan(self.plan)
        self._order(self.plan, answered)

    def _rename(self, sightings: list[Sighting]) -> None:
        for rank in (each.rank for each in sightings if each.rank.rank is not None):
            rank.job = self._common_id or rank.job

    def _margin(self, sessions: list[HostSession]) -> int:
        return _LEAD + 4 * max(session.clock_uncertainty or 0 for session in sessions) + len(sessions) * MILLISECOND

    def _is_time(self, live: list[HostSession], ready: list[HostSession]) -> bool:
        if any(session.stage == "queued" for session in live):
            return False
        if start_at := self._asked.start_at:
            has_stock = any(each.rank.kind == "stock" for session in ready for each in session.sightings or ())
            if start_at - time.time_ns() > self._margin(ready) + STOCK_LEAD * has_stock:
                return False
        if len(ready) == len(live):
            return True
        latest = max(max(session.began, session.ready_at) for session in live)
        return time.monotonic() - latest > PATIENCE

    def _order(self, plan: Plan, sessions: list[HostSession]) -> None:
        """Two names may lead to one machine. Each rank is captured once, by the node that Slurm says it is on."""
        own = {
            each.rank.key: session
            for session in sessions
            for each in session.sightings or ()
            if each.rank.node == session.host
        }
        for session in sessions:
            targets = {}
            self._rename(session.sightings or [])
            for sighting in session.sightings or ():
                key = sighting.rank.key
                if key not in self._claimed and own.get(key, session) is session:
                    self._claimed.add(key)
                    targets[key] = target = Target(sighting.rank, plan.request(sighting, session.clock_offset or 0))
                    if target.request is None:
                        target.fail("late", _LATE)
            session.targets = targets
            if requests := {key: target.request.record() for key, target in targets.items() if target.request}:
                session.stage = "capturing"
                session.send(messages.Order(requests, self._common_id))
            else:
                session.end()

    def _keep_deadlines(self, live: list[HostSession]) -> None:
        now = time.monotonic()
        ordered = [session for session in self.sessions if session.targets]
        served = sorted(session.ended for session in ordered if session.ended and _has_files(session))
        half_done = served[(len(ordered) - 1) // 2] if served and 2 * len(served) >= len(ordered) else now
        is_over = bool(served) and all(session.ended for session in ordered)
        for session in live:
            if session.stage == "queued":
                continue
            if session.targets is None and is_over:
                session.end("timed_out", "it had not answered when the other hosts were done.")
            elif not session.ready_at and now - session.began > self._timeout:
                session.end("timed_out", f"it did not answer in {self._allowed}. If it is only slow, raise --timeout.")
            elif now - session.heard > self._timeout:
                session.end("timed_out", f"it fell silent for {self._allowed} while {session.stage}. Raise --timeout.")
            elif now - half_done > self._timeout:
                message = (
                    f"it was still {session.stage} {self._allowed} after half the hosts were done. Raise --timeout."
                )
                session.end("timed_out", message)

    def _tell_plan(self, plan: Plan) -> None:
        for window in plan.windows:
            job = f" of job {window.job}" if window.job else ""
            self._say(f"Capturing steps {window.start_step} to {window.start_step + window.steps - 1}{job}.")
        if len(plan.windows) > 1:
            self._say("warning: these processes are not in step with each other. To capture one job, give --job.")

    def _tell_progress(self) -> None:
        if (now := time.monotonic()) - self._told_at < 0.5:
            return
        stages = collections.defaultdict(list)
        for session in self.sessions:
            stages["failed" if session.reason else "done" if session.ended else session.stage].append(session.host)
        parts = (
            f"{len(names)} {stage}" + f" ({', '.join(names)})" * (len(names) <= 3) for stage, names in stages.items()
        )
        if (text := f"{'Pods' if self._launcher.has_pods else 'Hosts'}: {', '.join(parts)}") != self._told:
            self._told, self._told_at = text, now
            self._say(text)

    def _close(self) -> None:
        for session in self.sessions:
            session.end("interrupted", "the command was interrupted.")
            if session.heard == session.began:  # No agent is there to see its stdin end.
                session.signal(signal.SIGTERM)
        for number in (signal.SIGTERM, signal.SIGKILL):
            self._wait_for_launchers()
            for session in self.sessions:
                session.signal(number)
        self._wait_for_launchers()

    def _wait_for_launchers(self) -> None:
        deadline = time.monotonic() + _GRACE
        with contextlib.suppress(KeyboardInterrupt):  # A second Ctrl-C only hurries this on.
            while any(session.is_running() for session in self.sessions) and time.monotonic() < deadline:
                time.sleep(0.02)


def _has_files(session: HostSession) -> bool:
    return any(target.files for target in (session.targets or {}).values())
