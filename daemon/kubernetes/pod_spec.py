"""What the spec of the daemon's own pod lacks."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from profiler_daemon import cgroups, pods
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.base import Roots
from profiler_daemon.collectors.perf import access
from profiler_daemon.daemon.kubernetes import log_links
from profiler_daemon.daemon.kubernetes.directory import PodDirectory


class Lack(NamedTuple):
    name: str
    detail: str
    remedy: str


def of_spec(roots: Roots) -> list[Lack]:
    return list(_of_spec(roots)) if pods.in_pod() else []


def _of_spec(roots: Roots) -> Iterator[Lack]:
    sees_node = processes.sees_node(roots.proc)
    if not sees_node:
        yield Lack("hostPID", "It sees only its own pod's processes, so no job can attach.", processes.SET_HOST_PID)
    mounts = cgroups.find_mounts(roots.proc)
    if sees_node and not cgroups.locate(processes.read(f"{roots.proc}/1/cgroup"), "cpu", mounts):
        yield Lack("cgroups", "It cannot read other pods' limits and throttling.", cgroups.MOUNT_IN_POD)
    held = access.capabilities(roots.proc)
    for name, lost in (
        ("PERFMON", "It cannot count for jobs, or see their threads' states."),
        ("BPF", "It cannot say why a thread waited."),
    ):
        if not held & {f"CAP_{name}", "CAP_SYS_ADMIN"}:
            yield Lack(name, lost, f"Add {name} to securityContext.capabilities.add in the daemon's pod.")
    if not os.environ.get(pods.NODE_VARIABLE):
        remedy = f"Set {pods.NODE_VARIABLE} in the daemon's pod, from the fieldRef spec.nodeName."
        yield Lack("node name", "It does not know its node, so the host's name is its pod's.", remedy)


def of_names(directory: PodDirectory) -> list[Lack]:
    if not directory.api_trouble:
        return []
    cause, _, remedy = directory.api_trouble.rpartition(". ")
    if directory.has_links:
        return [Lack("pod labels", f"A pod's job is guessed from its name, since {cause}.", remedy)]
    remedy += f" Or mount the node's {log_links.FOLDER}."
    return [Lack("pod names", f"Pods are kept apart but not named, since {cause}.", remedy)]
