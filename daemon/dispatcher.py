"""Gives each of a connection's requests to the part that answers it."""

import contextlib
import functools
import os

from profiler_daemon import records
from profiler_daemon.capture.request import DEFAULT_FOLDER
from profiler_daemon.collectors.processes import Process, read_task
from profiler_daemon.daemon import status
from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.parts import Parts
from profiler_daemon.daemon.requests import (
    Attach,
    Captures,
    Exiting,
    Hello,
    Journal,
    ReadHistory,
    RefusedError,
    Report,
    Request,
    Stacks,
    Status,
    Stop,
    Subscribe,
    Trace,
    Watch,
)
from profiler_daemon.daemon.subscription import Subscription
from profiler_daemon.daemon.triggers.attached import AttachedJob
from profiler_daemon.daemon.watchers import Watcher


class Dispatcher:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def handle(self, connection: Connection, request: Request) -> None:
        holder = connection.holder
        if isinstance(request, Hello):
            connection.version = min(request.version, records.VERSION)
        elif not connection.version:
            raise RefusedError("bad_request", 'send {"type": "hello", "version": 1} first.')
        elif isinstance(holder, AttachedJob) and isinstance(request, Exiting):
            if ending := self._parts.journal.ending(holder.process):
                ending.exiting = request
        elif isinstance(holder, AttachedJob | Watcher) and isinstance(request, Report):
            holder.receive(request)
        elif isinstance(holder, AttachedJob) and isinstance(request, Attach):
            self._attach(connection, request)
        elif isinstance(request, Stop):
            self._parts.reports.catch_up()
            connection.stop("stopped")
        elif connection.has_asked:
            raise RefusedError("bad_request", "a connection carries one request. Open another.")
        else:
            connection.has_asked = True
            self._parts.reports.catch_up()
            self._answer(connection, request)

    def _answer(self, connection: Connection, request: Request) -> None:
        parts = self._parts
        if isinstance(request, Subscribe):
            wanted = request.follow or request.pid
            self._subscribe(connection, request, _target(connection, request.pid) if wanted else None)
        elif isinstance(request, Trace):
            self._trace(connection, request)
        elif isinstance(request, Attach):
            parts.reports.add(connection, self._attach(connection, request))
        elif isinstance(request, Watch):
            parts.reports.add(connection, parts.watchers.add(connection, request, _target(connection, request.pid)))
        elif isinstance(request, Stacks):
            parts.watchers.answer(connection, request, _target(connection, request.pid) if request.pid else None)
        elif isinstance(request, Journal):
            parts.journal.answer(connection, request)
        elif isinstance(request, Captures):
            parts.triggers.answer(connection, request)
        elif isinstance(request, ReadHistory):
            self._history(connection, request)
        elif isinstance(request, Status):
            self._status(connection, request, _target(connection, request.pid) if request.pid else None)
        else:
            raise RefusedError("bad_request", "send `attach` first.")

    def _attach(self, connection: Connection, request: Attach) -> AttachedJob:
        job = self._parts.registry.attach(connection, request)
        self._parts.journal.entry(job.process, request, job.task)
        self._parts.scheduler.pace()
        return job

    def _subscribe(self, connection: Connection, request: Subscribe, target: Process | None) -> Subscription:
        parts, peer = self._parts, connection.peer
        parts.budgets.check_subscription(peer)
        subscription = connection.holder = Subscription(
            request,
            target,
            connection,
            parts.scheduler,
            parts.settings,
            parts.shared,
            lambda: parts.budgets.spare(peer),
        )
        subscription.before_leaving = parts.registry.catch_up
        subscription.start()
        task = read_task(target.pid, target.pid) if target and target.container.pod else None
        if target and task and (named := parts.pods.record(target.container, task.pids[-1])):
            connection.send(named)
        return subscription

    def _trace(self, connection: Connection, request: Trace) -> None:
        process = connection.peer.target_by_key(request.key) if request.key else _target(connection, request.pid)
        if request.folder != DEFAULT_FOLDER and connection.peer.uid not in (0, process.owner):
            raise RefusedError("not_yours", "only a job's owner chooses the folder that it writes to.")
        self._parts.registry.capture(
            request, process, lambda: self._subscribe(connection, Subscribe(events=request.events), process)
        )

    def _history(self, connection: Connection, request: ReadHistory) -> None:
        parts = self._parts
        if not parts.settings.history.duration:
            raise RefusedError("failed", "this daemon keeps no history. Set history.duration in its config.")
        pid = request.pid
        try:
            pid = pid and _target(connection, pid).pid
        except RefusedError as error:  # History holds processes that have gone, also under a pid that is now another's.
            if not (pid and error.code != "bad_request" and parts.history.has_seen(pid, connection.peer)):
                raise
        parts.scheduler.refresh(
            lambda: connection.stream(parts.history.replay(connection.peer, request.last, pid, parts.pods.record))
        )

    def _status(self, connection: Connection, request: Status, asked: Process | None) -> None:
        """It waits in turn for the collectors, the search for bcc, the busiest processes, and their pods' names."""
        parts = self._parts

        def send() -> None:
            connection.send(status.of_daemon(parts, connection.peer, asked, with_settings=request.settings))
            connection.finish()

        def name_pods() -> None:  # Of those that may be listed without having connected.
            listed = [*parts.busy.latest, *(job.process for job in parts.registry.kineto.jobs.values())]
            parts.pods.when_known([process.container for process in listed], send)

        find_busy = functools.partial(parts.busy.refresh, parts.settings.history.processes, name_pods)
        parts.scheduler.refresh(lambda: parts.ebpf.refresh(find_busy), age=records.FOREVER)


def _target(connection: Connection, pid: int | None) -> Process:
    with contextlib.ExitStack() as stack:
        if (pidfd := connection.take_descriptor()) is not None:
            stack.callback(os.close, pidfd)
        return connection.peer.target(pid, pidfd)
