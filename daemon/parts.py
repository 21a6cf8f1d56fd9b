"""The parts that a daemon has one of, and what they pass to each other."""

from collections.abc import Callable

from profiler_daemon import clock, jobs
from profiler_daemon.collectors.base import Roots
from profiler_daemon.collectors.processes import Process
from profiler_daemon.config.schema import Settings
from profiler_daemon.daemon.budgets import Budgets
from profiler_daemon.daemon.busy_processes import BusyProcesses
from profiler_daemon.daemon.collector_scheduler import CollectorScheduler
from profiler_daemon.daemon.ebpf_service import EbpfService
from profiler_daemon.daemon.follower_threads import FollowerThreads
from profiler_daemon.daemon.history import History
from profiler_daemon.daemon.journal.service import JournalService
from profiler_daemon.daemon.kubernetes import pod_spec
from profiler_daemon.daemon.kubernetes.directory import PodDirectory
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.metrics.endpoint import MetricsEndpoint
from profiler_daemon.daemon.report_batching import ReportBatching
from profiler_daemon.daemon.sources.base import Shared
from profiler_daemon.daemon.subscription import Subscription
from profiler_daemon.daemon.triggers.attached import AttachedJob, Step
from profiler_daemon.daemon.triggers.job_registry import JobRegistry
from profiler_daemon.daemon.triggers.saver import Connect
from profiler_daemon.daemon.triggers.trigger_service import TriggerService
from profiler_daemon.daemon.watchers import Watchers
from profiler_daemon.records import Packet


class Parts:
    def __init__(self, loop: Loop, roots: Roots, settings: Settings, connect: Connect) -> None:
        """Nothing runs until `configure`."""
        self.settings = settings
        self.started = clock.now()
        self.config_error = ""  # Why the last reload failed.
        self.lacks: list[pod_spec.Lack] = []
        self.budgets = Budgets()
        self.history = History()
        self.busy = BusyProcesses(loop, self._keep_busy)
        self.scheduler = CollectorScheduler(loop, roots)
        self.scheduler.add(self.history)
        self.ebpf = EbpfService(loop, roots)
        self.shared = Shared(loop, roots, FollowerThreads(loop), self.ebpf)
        self.pods = PodDirectory(loop)
        self.pods.on_change = self._name_pods
        self.reports = ReportBatching(loop)
        self.registry = JobRegistry(loop, self.scheduler, self.pods, self._share_spans)
        self.journal = JournalService(loop, self.pods, self.reports.catch_up)
        self.scheduler.add(self.journal)
        self.watchers = Watchers(loop, self.registry, self.journal)
        self.triggers = TriggerService(loop, self.scheduler, self.registry, self.watchers, connect)
        self.metrics = MetricsEndpoint(loop, self.scheduler, self.ebpf, self.registry)
        self.on_tick: list[Callable[[], None]] = [
            self.reports.tick,
            self.scheduler.supervise,
            self.history.tick,
            self._find_busy,
            self.registry.tick,
            self.triggers.tick,
            self.ebpf.tick,
            self.metrics.tick,
            self.journal.tick,
        ]

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.budgets.limits = settings.limits
        self.history.settings = settings.history
        self.history.tick()
        self.registry.kineto.configure(settings.kineto)
        self.triggers.configure(settings)
        self.journal.configure(settings.journal, self.triggers.folder)
        self.scheduler.configure(settings)
        self.ebpf.configure(settings.collectors.ebpf.enabled)
        self.metrics.configure(settings.prometheus)

    def close(self) -> None:
        self.journal.close()
        self.metrics.close()
        self.scheduler.close()
        self.ebpf.close()
        self.registry.kineto.close()

    def subscriptions(self) -> list[Subscription]:
        return [each.holder for each in self.budgets if isinstance(each.holder, Subscription)]

    def _keep_busy(self, busy: list[Process]) -> None:
        busy = busy if self.settings.history.duration else []
        if set(busy) != set(self.history.busy):
            self.history.busy = busy
            self.scheduler.pace()

    def _find_busy(self) -> None:
        wanted = self.settings.history
        self.busy.refresh(wanted.processes if wanted.duration else 0)

    def _name_pods(self) -> None:
        for process, job in self.registry.attached.items():
            job.identity = self.pods.identify(process.container, job.identity)
        self.journal.name_pods()

    def _share_spans(self, job: AttachedJob, packet: Packet, steps: list[Step]) -> None:
        self.history.receive_spans(job.process, packet, job.task)
        for subscription in self.subscriptions():
            # A job that records itself keeps its own GC pauses.
            if jobs.STEP in packet.series or subscription.connection.peer.pid != job.process.pid:
                subscription.receive_spans(job.process, packet)
        if steps:
            self.journal.receive_steps(job.process, packet, steps[-1].number + 1)
        self.triggers.rules.receive_steps(job.process, steps)
        self.metrics.receive_steps(job, packet, steps)
