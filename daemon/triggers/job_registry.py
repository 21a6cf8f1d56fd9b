"""The attached and stock jobs that the daemon knows, and starting a capture of one."""

from collections.abc import Callable, Container, Iterable

import msgspec

from profiler_daemon.collectors.processes import Process, Tenant
from profiler_daemon.daemon.collector_scheduler import CollectorScheduler, Delivery
from profiler_daemon.daemon.connection import Connection
from profiler_daemon.daemon.kubernetes.directory import PodDirectory
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.peer import Peer
from profiler_daemon.daemon.requests import Attach, RefusedError, Trace
from profiler_daemon.daemon.subscription import Subscription
from profiler_daemon.daemon.triggers.attached import Allowance, AttachedJob, Step
from profiler_daemon.daemon.triggers.capture import AttachedCapture, Capture, StockCapture, check
from profiler_daemon.daemon.triggers.kineto import KinetoSocket, StockJob
from profiler_daemon.records import Packet, Record


class JobRegistry:
    """As a listener of the scheduler, it has the collectors read each job whenever anyone else has them run."""

    is_waiting = False

    def __init__(
        self,
        loop: Loop,
        scheduler: CollectorScheduler,
        pods: PodDirectory,
        on_spans: Callable[[AttachedJob, Packet, list[Step]], None],
    ) -> None:
        self.attached: dict[Process, AttachedJob] = {}
        self.kineto, self.pods = KinetoSocket(loop), pods
        self._loop, self._scheduler, self._on_spans = loop, scheduler, on_spans
        self._followed: set[Process] = set()
        self._allowances: dict[Tenant, Allowance] = {}
        self._reporting: set[AttachedJob] = set()  # Also those that exited before their `attach` was read.
        scheduler.add(self)

    def attach(self, connection: Connection, request: Attach) -> AttachedJob:
        """A job sends `attach` again when its identity changes."""
        if not isinstance(connection.holder, AttachedJob):
            peer = connection.peer
            try:
                process, is_running = peer.target(None, None), True
            except RefusedError as error:
                if error.code != "no_such_pid" or not peer.pid:
                    raise
                # A short job can exit before this is read. Its steps follow, and are its user's to see.
                process, is_running = Process(peer.pid, 0, peer.uid, peer.container), False
            allowance = self._allowances.setdefault(process.tenant, Allowance())
            job = connection.holder = AttachedJob(process, connection, allowance, self._on_spans)
            self._reporting.add(job)
            if is_running:
                self.attached[process] = job
            connection.on_close.append(lambda: self._detach(job))
            connection.send({"type": "attached"})
            self._pace()
        connection.holder.identity = self.pods.identify(connection.holder.process.container, request)
        return connection.holder

    def catch_up(self, gone: Container[Process]) -> None:
        """Take in what these processes sent before they exited."""
        for job in [job for job in self._reporting if job.process in gone]:
            job.connection.catch_up()

    def lost_steps(self, peer: Peer) -> int:
        """Since the daemon started, of the jobs that this peer may see."""
        return sum(
            each.lost_steps for owner, each in self._allowances.items() if peer.is_operator or owner == peer.tenant
        )

    def _detach(self, job: AttachedJob) -> None:
        self._reporting.discard(job)
        if self.attached.get(job.process) is job:
            del self.attached[job.process]
            self._pace()

    def tick(self) -> None:
        self.kineto.tick()
        owners = {job.process.tenant for job in self._reporting}
        self._allowances = {
            owner: each for owner, each in self._allowances.items() if owner in owners or not each.is_as_new
        }
        self._pace()

    def _pace(self) -> None:
        followed = {*self.attached, *(job.process for job in self.kineto.jobs.values())}
        if followed != self._followed:
            self._followed = followed
            self._scheduler.pace()

    def describe(self) -> dict[Process, Record]:
        """A job that is both is reached through its hook, which is quicker."""
        found = {job.process: self._of_stock(job) for job in self.kineto.jobs.values()}
        return found | {process: job.describe() for process, job in self.attached.items()}

    def _of_stock(self, job: StockJob) -> Record:
        found = job.describe()
        return found | {"job_ids": [*self.pods.job_ids(job.process.container), *found["job_ids"]]}

    def identity_of(self, process: Process) -> Record | None:
        """As `jobs.identity` gives it. The daemon reads no environment, so of a stock job it knows only Slurm's id."""
        if attached := self.attached.get(process):
            return msgspec.structs.asdict(attached.identity)
        stock = self.kineto.jobs.get(process.pid)
        return self._of_stock(stock) if stock and stock.process == process else None

    def capture(self, request: Trace, process: Process, subscribe: Callable[[], Subscription]) -> None:
        stock = self.kineto.jobs.get(process.pid)
        job = self.attached.get(process) or (stock if stock and stock.process == process else None)
        request = check(request, job)
        subscription = subscribe()
        if isinstance(job, AttachedJob):
            AttachedCapture(request, job, subscription, self._loop).start()
        elif job:
            StockCapture(request, job, subscription, self._loop).start()
        else:
            Capture(request, process, subscription, self._loop).start()

    def interval_for(self, source: str) -> None:
        return None

    def followed(self) -> Iterable[Process]:
        return self._followed

    def receive(self, delivery: Delivery) -> None:
        pass
