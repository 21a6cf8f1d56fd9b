"""The `status` record: the daemon's health, and the processes that one peer may see."""

import contextlib
import os
from collections.abc import Mapping

from profiler_daemon import __version__, clock, pods
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.processes import Process
from profiler_daemon.daemon.collector_status import of_collectors
from profiler_daemon.daemon.history import History
from profiler_daemon.daemon.kubernetes import pod_spec
from profiler_daemon.daemon.kubernetes.directory import PodDirectory
from profiler_daemon.daemon.parts import Parts
from profiler_daemon.daemon.peer import Peer
from profiler_daemon.records import Record


def of_daemon(parts: Parts, peer: Peer, asked: Process | None, *, with_settings: bool) -> Record:
    followed = [each.tree.root for each in parts.subscriptions() if each.tree and each.is_job]
    jobs = {process: {"kind": "followed"} for process in followed} | parts.registry.describe()
    busy = parts.busy.latest[: parts.settings.history.processes]
    kineto = parts.registry.kineto
    record = {
        "type": "status",
        "software": __version__,
        "host": pods.host_name(),
        "pid": os.getpid(),
        "uptime_ns": clock.now() - parts.started,
        "clients": len(parts.budgets) - 1,
        "config_error": parts.config_error or None,
        "setup": [each._asdict() for each in (*parts.lacks, *pod_spec.of_names(parts.pods))],
        "collectors": of_collectors(parts.scheduler, parts.ebpf),
        "history": of_history(parts.history, peer),
        "lost_steps": parts.registry.lost_steps(peer),
        "jobs": of_processes(jobs, peer, parts.pods),
        "busy": of_processes({each: {} for each in busy}, peer, parts.pods),
        "kineto": {"state": kineto.state, "reason": kineto.reason or None},
        "prometheus": parts.metrics.describe(),
        "triggers": parts.triggers.rules.describe(),
        **({"process": of_process(asked, peer, parts.pods)} if asked else {}),
    }
    if with_settings:
        from profiler_daemon.config.loader import dump

        record["settings"] = dump(parts.settings)
    return record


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
