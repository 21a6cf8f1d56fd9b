"""The `status` record: the daemon's health, and the processes that one peer may see."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from profiler_daemon import __version__, clock, pods
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.processes import Process
from profiler_daemon.collectors.registry import COLLECTORS
from profiler_daemon.config.schema import Settings
from profiler_daemon.daemon.collector_scheduler import TURNED_OFF, CollectorScheduler
from profiler_daemon.daemon.history import History
from profiler_daemon.daemon.kubernetes.directory import PodDirectory
from profiler_daemon.daemon.kubernetes.pod_spec import Lack
from profiler_daemon.daemon.metrics.endpoint import Endpoint
from profiler_daemon.daemon.peer import Peer
from profiler_daemon.daemon.runner import Runner
from profiler_daemon.daemon.triggers.job_registry import JobRegistry
from profiler_daemon.daemon.triggers.rules import Rules
from profiler_daemon.daemon.waits import NAME as EBPF
from profiler_daemon.daemon.waits import Waits
from profiler_daemon.records import Record


class Parts(NamedTuple):
    scheduler: CollectorScheduler
    waits: Waits
    history: History
    registry: JobRegistry
    rules: Rules
    metrics: Endpoint


def of_daemon(
    parts: Parts,
    peer: Peer,
    *,
    started: int,
    clients: int,
    config_error: str,
    lacks: list[Lack],
    followed: Iterable[Process],
    busy: Iterable[Process],
    asked: Process | None,
    settings: Settings | None,
) -> Record:
    jobs = {process: {"kind": "followed"} for process in followed} | parts.registry.describe()
    kineto = parts.registry.kineto
    record = {
        "type": "status",
        "software": __version__,
        "host": pods.host_name(),
        "pid": os.getpid(),
        "uptime_ns": clock.now() - started,
        "clients": clients,
        "config_error": config_error or None,
        "setup": [each._asdict() for each in lacks],
        "collectors": of_collectors(parts.scheduler, parts.waits),
        "history": of_history(parts.history, peer),
        "lost_steps": parts.registry.lost_steps(peer),
        "jobs": of_processes(jobs, peer, parts.registry.pods),
        "busy": of_processes({each: {} for each in busy}, peer, parts.registry.pods),
        "kineto": {"state": kineto.state, "reason": kineto.reason or None},
        "prometheus": parts.metrics.describe(),
        "triggers": parts.rules.describe(),
        **({"process": of_process(asked, peer, parts.registry.pods)} if asked else {}),
    }
    if settings is not None:
        from profiler_daemon.config.loader import dump

        record["settings"] = dump(settings)
    return record


def of_collectors(scheduler: CollectorScheduler, waits: Waits) -> Record:
    return {name: _of_collector(scheduler.runners.get(name)) for name in COLLECTORS} | {EBPF: waits.status()}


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


def of_history(history: History, peer: Peer) -> Record:
    limits = {"duration_ns": history.settings.duration, "memory_bytes": history.settings.memory}
    reach = history.reach([peer.tenant])
    return {"span_ns": reach.span, "bound": reach.bound, "bytes": history.size, **limits}


def of_process(process: Process, peer: Peer, directory: PodDirectory) -> Record | None:
    """None unless it is still that process, and the peer's to see as it is now."""
    task = processes.read_task(process.pid, process.pid)
    now = processes.identify(process.pid)
    if task is None or now is None or now.started != process.started or not peer.may_see(now):
        return None
    inner = {"inner_pid": task.pids[-1]} if len(task.pids) > 1 else {}
    ids = {"pid": process.pid, "local_pid": peer.local_pid(task), "ancestors": _ancestors(task.parent)}
    return {**ids, "name": task.name, "uid": now.owner, **inner, **directory.describe(now.container)}


def _ancestors(pid: int) -> list[int]:
    found: list[int] = []
    with contextlib.suppress(*processes.GONE, IndexError):
        while pid and len(found) < 32:
            found.append(pid)
            pid = int(processes.stat_fields(f"/proc/{pid}/stat")[1])
    return found


def of_processes(found: Mapping[Process, Record], peer: Peer, directory: PodDirectory) -> list[Record]:
    """Each with the details that it is given."""
    return [record | details for process, details in found.items() if (record := of_process(process, peer, directory))]
