"""Holds the daemon's parts together, and gives each request to its part."""

import contextlib
import fcntl
import functools
import gc
import logging
import os
import resource
import socket
import sys
from collections.abc import Callable

from profiler_daemon import __version__, clock, jobs, pods, records
from profiler_daemon.collectors.base import Roots
from profiler_daemon.collectors.processes import Container, Process, read_task
from profiler_daemon.config.schema import Settings
from profiler_daemon.config.values import group_id
from profiler_daemon.daemon import status
from profiler_daemon.daemon.acceptor import Acceptor
from profiler_daemon.daemon.budgets import Budgets
from profiler_daemon.daemon.busy_processes import BusyProcesses
from profiler_daemon.daemon.collector_scheduler import CollectorScheduler
from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.follower_threads import FollowerThreads
from profiler_daemon.daemon.history import History
from profiler_daemon.daemon.journal.service import JournalService
from profiler_daemon.daemon.kubernetes import pod_spec
from profiler_daemon.daemon.kubernetes.directory import PodDirectory
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.metrics.endpoint import Endpoint
from profiler_daemon.daemon.peer import SHARE_PIDS, Peer
from profiler_daemon.daemon.requests import (
    Attach,
    Captures,
    Exiting,
    Hello,
    Journal,
    Recall,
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
from profiler_daemon.daemon.sources.base import Shared
from profiler_daemon.daemon.subscription import Subscription
from profiler_daemon.daemon.triggers.attached import AttachedJob, Step
from profiler_daemon.daemon.triggers.job_registry import JobRegistry
from profiler_daemon.daemon.triggers.trigger_service import TriggerService
from profiler_daemon.daemon.waits import Waits
from profiler_daemon.daemon.watchers import Watcher, Watchers
from profiler_daemon.records import Packet
from profiler_daemon.units import SECOND

log = logging.getLogger(__name__)

_TICK = 2 * SECOND
_SWITCH_INTERVAL = 0.001  # Seconds that the loop waits for the GIL after each system call, while a follower is busy.
_DESCRIPTOR_TABLE = 16384


class Server:
    def __init__(
        self, listener: socket.socket, settings: Settings, only_uid: int | None = None, roots: Roots | None = None
    ):
        _make_room_for_descriptors(listener)
        sys.setswitchinterval(_SWITCH_INTERVAL)
        self.loop = Loop()
        self.config_error = ""  # Why the last reload failed.
        self._started = clock.now()
        self._only_uid, self._roots = only_uid, roots or Roots()
        self._budgets = Budgets()
        self._history = History()
        self._busy = BusyProcesses(self.loop, self._keep_busy)
        self._scheduler = CollectorScheduler(self.loop, self._roots)
        self._scheduler.add(self._history)
        self._waits = Waits(self.loop, self._roots)
        self._shared = Shared(self.loop, self._roots, FollowerThreads(self.loop), self._waits)
        self._pods = PodDirectory(self.loop)
        self._pods.on_change = self._name_pods
        self._lacks: list[pod_spec.Lack] = []
        self._has_met_stranger = False
        self._registry = JobRegistry(self.loop, self._scheduler, self._pods, self._share_spans)
        self._journal = JournalService(self.loop, self._pods)
        self._scheduler.add(self._journal)
        self._watchers = Watchers(self.loop, self._registry, self._journal)
        self._triggers = TriggerService(self.loop, self._scheduler, self._registry, self._watchers, self._connect_as)
        self._metrics = Endpoint(self.loop, self._scheduler, self._waits, self._registry)
        self._acceptor = Acceptor(self.loop, listener, self._admit)
        self.on_tick: list[Callable[[], None]] = [self._scheduler.supervise, self._history.tick, self._find_busy]
        self.on_tick += [self._registry.tick, self._triggers.tick, self._waits.tick, self._metrics.tick]
        self.on_tick.append(self._journal.tick)
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Clients and history stay. A running subscription keeps the perf settings that it began with."""
        self.settings = settings
        self._operators = None
        try:
            self._operators = group_id(settings.operators)
        except LookupError as error:
            log.warning("%s", error)
        self._budgets.limits = settings.limits
        self._history.settings = settings.history
        self._history.tick()
        self._registry.kineto.configure(settings.kineto)
        self._triggers.configure(settings)
        self._journal.configure(settings.journal, self._triggers.folder)
        self._scheduler.configure(settings)
        self._waits.configure(settings.collectors.ebpf.enabled)
        self._metrics.configure(settings.prometheus)

    def check_pod(self) -> None:
        """For a daemon that serves a node from a pod."""
        self._lacks = pod_spec.of_spec(self._roots)
        for lack in self._lacks:
            log.warning("the daemon's pod lacks %s. %s %s", *lack)
        if pods.in_pod():
            self._pods.refresh()

    def run(self) -> None:
        gc.freeze()  # A full collection holds the GIL, and most of its time would go to the modules.
        self._tick()
        self.loop.run()
        self._journal.close()
        self._metrics.close()
        self._scheduler.close()
        self._waits.close()
        self._registry.kineto.close()

    def shut_down(self) -> None:
        """Give each subscriber its last records, then stop."""
        self._acceptor.close()
        for connection in list(self._budgets):
            connection.on_close.insert(0, self._stop_if_idle)
            self._stop(connection, "shutdown")
        self.loop.call_later(SECOND, self.loop.stop)
        self._stop_if_idle()

    def _stop_if_idle(self) -> None:
        if not len(self._budgets):
            self.loop.stop()

    def _tick(self) -> None:
        self.loop.call_later(_TICK, self._tick)
        for callback in self.on_tick:
            self.loop.soon(callback)

    def _keep_busy(self, busy: list[Process]) -> None:
        busy = busy if self.settings.history.duration else []
        if set(busy) != set(self._history.busy):
            self._history.busy = busy
            self._scheduler.pace()

    def _find_busy(self) -> None:
        wanted = self.settings.history
        self._busy.refresh(wanted.processes if wanted.duration else 0)

    def _admit(self, sock: socket.socket) -> None:
        with contextlib.ExitStack() as undo:
            peer = undo.enter_context(contextlib.closing(Peer(sock, lambda: self._operators)))
            if self._only_uid not in (None, peer.uid):
                raise RefusedError("not_yours", "this is another user's private daemon.")
            self._budgets.check_connection(peer)
            undo.pop_all()
        if not peer.pid and not self._has_met_stranger:
            self._has_met_stranger = True
            log.warning(
                "a client is outside the daemon's pid namespace, so it cannot attach (logged once). %s", SHARE_PIDS
            )
        self._pods.when_known([peer.container], lambda: self._serve(sock, peer))

    def _name_pods(self) -> None:
        for process, job in self._registry.attached.items():
            job.identity = self._pods.identify(process.container, job.identity)
        self._journal.name_pods()

    def _connect_as(self, uid: int, container: Container) -> socket.socket:
        """From any thread."""
        ours, theirs = socket.socketpair()
        peer = Peer(ours, lambda: None)
        peer.act_for(uid, container)
        self.loop.post(lambda: self._serve(ours, peer))
        return theirs

    def _serve(self, sock: socket.socket, peer: Peer) -> None:
        connection = Connection(self.loop, sock, peer, self._handle, self._budgets.queue_room)
        self._budgets.add(connection)
        connection.send(records.hello(software=__version__, host=pods.host_name(), time=clock.now()))

    def _handle(self, connection: Connection, request: Request) -> None:
        if isinstance(request, Hello):
            connection.version = min(request.version, records.VERSION)
            return
        if not connection.version:
            raise RefusedError("bad_request", 'send {"type": "hello", "version": 1} first.')
        if isinstance(request, Stop):
            self._stop(connection, "stopped")
            return
        if isinstance(connection.holder, AttachedJob) and isinstance(request, Exiting):
            if ending := self._journal.ending(connection.holder.process):
                ending.exiting = request
            return
        if isinstance(connection.holder, AttachedJob | Watcher) and isinstance(request, Report):
            connection.holder.receive(request)
            return
        if connection.has_asked and not (isinstance(connection.holder, AttachedJob) and isinstance(request, Attach)):
            raise RefusedError("bad_request", "a connection carries one request. Open another.")
        connection.has_asked = True
        if isinstance(request, Subscribe):
            wanted = request.follow or request.pid
            self._subscribe(connection, request, _target(connection, request.pid) if wanted else None)
        elif isinstance(request, Trace):
            self._trace(connection, request)
        elif isinstance(request, Attach):
            job = self._registry.attach(connection, request)
            self._journal.entry(job.process, request, job.task)
            self._scheduler.pace()
        elif isinstance(request, Watch):
            self._watchers.add(connection, request, _target(connection, request.pid))
        elif isinstance(request, Stacks):
            self._watchers.answer(connection, request, _target(connection, request.pid) if request.pid else None)
        elif isinstance(request, Journal):
            self._journal.answer(connection, request)
        elif isinstance(request, Captures):
            self._triggers.answer(connection, request)
        elif isinstance(request, Recall):
            self._recall(connection, request)
        elif isinstance(request, Status):
            asked = request.pid and _target(connection, request.pid)
            answer = functools.partial(self._when_named, lambda: self._status(connection, request, asked or None))
            find_busy = functools.partial(self._busy.refresh, self.settings.history.processes, answer)
            self._scheduler.refresh(lambda: self._waits.refresh(find_busy), age=records.FOREVER)
        else:
            raise RefusedError("bad_request", "send `attach` first.")

    def _when_named(self, then: Callable[[], None]) -> None:
        """Once the pods are known whose processes may be listed without having connected."""
        listed = [*self._busy.latest, *(job.process for job in self._registry.kineto.jobs.values())]
        self._pods.when_known([process.container for process in listed], then)

    @staticmethod
    def _stop(connection: Connection, reason: str) -> None:
        if connection.holder:
            connection.holder.stop(reason)
        else:
            connection.finish()

    def _subscribe(self, connection: Connection, request: Subscribe, target: Process | None) -> Subscription:
        peer = connection.peer
        self._budgets.check_subscription(peer)
        subscription = connection.holder = Subscription(
            request, target, connection, self._scheduler, self.settings, self._shared, lambda: self._budgets.spare(peer)
        )
        subscription.before_leaving = self._registry.catch_up
        subscription.start()
        task = read_task(target.pid, target.pid) if target and target.container.pod else None
        if target and task and (named := self._pods.record(target.container, task.pids[-1])):
            connection.send(named)
        return subscription

    def _trace(self, connection: Connection, request: Trace) -> None:
        process = connection.peer.target_by_key(request.key) if request.key else _target(connection, request.pid)
        if request.folder != "/tmp" and connection.peer.uid not in (0, process.owner):
            raise RefusedError("not_yours", "only a job's owner chooses the folder that it writes to.")
        self._registry.capture(
            request, process, lambda: self._subscribe(connection, Subscribe(events=request.events), process)
        )

    def _subscriptions(self) -> list[Subscription]:
        return [each.holder for each in self._budgets if isinstance(each.holder, Subscription)]

    def _share_spans(self, job: AttachedJob, packet: Packet, steps: list[Step]) -> None:
        self._history.receive_spans(job.process, packet, job.task)
        for subscription in self._subscriptions():
            # A job that records itself keeps its own GC pauses.
            if jobs.STEP in packet.series or subscription.connection.peer.pid != job.process.pid:
                subscription.receive_spans(job.process, packet)
        if steps:
            self._journal.receive_steps(job.process, packet, steps[-1].number + 1)
        self._triggers.rules.receive_steps(job.process, steps)
        self._metrics.receive_steps(job, packet, steps)

    def _recall(self, connection: Connection, request: Recall) -> None:
        if not self.settings.history.duration:
            raise RefusedError("failed", "this daemon keeps no history. Set history.duration in its config.")
        pid = request.pid
        try:
            pid = pid and _target(connection, pid).pid
        except RefusedError as error:  # History holds processes that have gone, also under a pid that is now another's.
            if not (pid and error.code != "bad_request" and self._history.has_seen(pid, connection.peer)):
                raise
        self._scheduler.refresh(
            lambda: connection.stream(self._history.replay(connection.peer, request.last, pid, self._pods.record))
        )

    def _status(self, connection: Connection, request: Status, asked: Process | None) -> None:
        record = status.of_daemon(
            status.Parts(
                self._scheduler,
                self._waits,
                self._history,
                self._registry,
                self._triggers.rules,
                self._metrics,
            ),
            connection.peer,
            started=self._started,
            clients=len(self._budgets) - 1,
            config_error=self.config_error,
            lacks=[*self._lacks, *pod_spec.of_names(self._pods)],
            followed=[each.tree.root for each in self._subscriptions() if each.tree and each.is_job],
            busy=self._busy.latest[: self.settings.history.processes],
            asked=asked,
            settings=self.settings if request.settings else None,
        )
        connection.send(record)
        connection.finish()


def _make_room_for_descriptors(any_file: socket.socket) -> None:
    """Growing the table stalls each thread that opens a file for tens of milliseconds, unless there is only one."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.suppress(OSError):
        os.close(fcntl.fcntl(any_file, fcntl.F_DUPFD_CLOEXEC, min(hard, _DESCRIPTOR_TABLE) - 1))


def _target(connection: Connection, pid: int | None) -> Process:
    with contextlib.ExitStack() as stack:
        if (pidfd := connection.take_descriptor()) is not None:
            stack.callback(os.close, pidfd)
        return connection.peer.target(pid, pidfd)
