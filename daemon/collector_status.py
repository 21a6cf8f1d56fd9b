"""The state of each collector, for `status` and for /metrics."""

from profiler_daemon import clock
from profiler_daemon.collectors.registry import COLLECTORS
from profiler_daemon.daemon.collector_scheduler import TURNED_OFF, CollectorScheduler
from profiler_daemon.daemon.ebpf_service import NAME as EBPF
from profiler_daemon.daemon.ebpf_service import EbpfService
from profiler_daemon.daemon.runner import Runner
from profiler_daemon.records import Record


def of_collectors(scheduler: CollectorScheduler, ebpf: EbpfService) -> Record:
    return {name: _of_collector(scheduler.runners.get(name)) for name in COLLECTORS} | {EBPF: ebpf.status()}


def _of_collector(runner: Runner | None) -> Record:
    if runner is None:
        return {"state": "off", "reason": TURNED_OFF}
    if (latest := runner.latest) is None:
        return {"state": "unavailable", "reason": "it has not finished its first reading yet"}
    return {
        "state": latest.state,
        "reason": latest.reason or None,
        "unavailable": latest.batch.unavailable,
        "age_ns": clock.now() - latest.time,
        "duration_ns": latest.duration,
        "failures": runner.failures,
    }
