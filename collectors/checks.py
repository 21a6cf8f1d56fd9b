"""What this machine lets this process measure, and how to get the rest."""

import errno
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from profiler_daemon import pods
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.base import Roots, UnavailableError
from profiler_daemon.collectors.ebpf import access as ebpf
from profiler_daemon.collectors.perf import access, libpfm, tracepoints
from profiler_daemon.collectors.perf.access import START_SERVICE
from profiler_daemon.collectors.perf.encoding import core_pmus, online_cpus
from profiler_daemon.errors import describe
from profiler_daemon.events import parse_event
from profiler_daemon.units import KIB, MIB

_RINGS_PER_CPU = 4 * MIB  # What the default events' rings take before they shrink, rounded up.
_MOST_RINGS = 128 * MIB
_DESCRIPTORS = 4096
_DEVICES = {
    "NVIDIA": ("nvidia[0-9]*",),
    "AMD": ("kfd",),
    "TPU": ("accel[0-9]*",),
    "InfiniBand": ("infiniband/uverbs*",),
}
_GOOGLE = "0x1ae0"


class Finding(NamedTuple):
    """`limited` and `blocked` cost measurements. `absent` is something optional. `unknown` could not be checked."""

    name: str
    state: Literal["ok", "limited", "blocked", "absent", "unknown"]
    detail: str
    remedy: str | None = None


def examine(roots: Roots, root: Path = Path("/")) -> list[Finding]:
    """`root` holds dev/ and usr/."""
    checks: dict[str, Callable[[], Finding]] = {
        "perf events": lambda: perf_events(roots),
        "PMU": lambda: pmu(roots),
        "paranoid level": lambda: paranoid(roots),
        "capabilities": lambda: capabilities(roots),
        "seccomp": lambda: seccomp(roots, access.attempt(access.DUMMY)),
        "locked memory": lambda: locked_memory(roots),
        "descriptors": lambda: descriptors(roots),
        "/proc": lambda: hidepid(roots),
        "tracefs": lambda: tracefs(roots),
        "libpfm4": vendor_names,
        "bcc": lambda: bcc(root, sys.path),
        "eBPF": lambda: ebpf_rights(roots),
    }
    findings = []
    for name, check in checks.items():
        try:
            findings.append(check())
        except (OSError, ValueError, LookupError) as error:  # Sandboxes have a /proc and a /sys with holes.
            findings.append(Finding(name, "unknown", f"It could not be checked: {describe(error)}."))
    return findings + devices(roots, root / "dev")


def _from_reason(name: str, state: Literal["limited", "blocked", "absent"], reason: str) -> Finding:
    """Our reasons are a cause and then a remedy."""
    cause, _, remedy = reason.partition(". ")
    if not re.match(r"kernel\.|perf_|tracefs|libpfm", cause):
        cause = cause[0].upper() + cause[1:]
    return Finding(name, state, f"{cause.rstrip('.')}.", remedy or None)


def perf_events(roots: Roots) -> Finding:
    if reason := access.why_forbidden():
        return _from_reason("perf events", "blocked", reason)
    if access.why_not_host_wide(roots.sys) is None:
        return Finding("perf events", "ok", "Any process, and the whole host.")
    modes = " in user mode" if access.attempt(access.DUMMY._replace(flags=0)) else ""
    return Finding("perf events", "limited", f"Your own processes{modes}, and nothing host-wide.", START_SERVICE)


def pmu(roots: Roots) -> Finding:
    if not (cores := ", ".join(path.name for path in core_pmus(roots.sys))):
        detail = "No hardware counters (common in VMs), so no cycles or instructions. Software events do not need them."
        return Finding("PMU", "limited", detail, "Turn on the hypervisor's virtual PMU, or use bare metal.")
    if access.why_forbidden():
        return Finding("PMU", "unknown", f"Present ({cores}), but it cannot be tried without perf events.")
    if reason := access.usable([parse_event("cycles")], roots.sys, per_thread=True)[1].get("cycles"):
        return _from_reason("PMU", "limited", f"present ({cores}), but as for cycles, {reason}")
    return Finding("PMU", "ok", f"Hardware counters work ({cores}).")


def paranoid(roots: Roots) -> Finding:
    name, level = "paranoid level", access.paranoid_level(roots.proc)
    if level is None:
        return Finding(name, "blocked", "This kernel has no perf events.", "Run on a kernel with CONFIG_PERF_EVENTS.")
    if level <= 2:
        scope = {2: "their own processes in user mode", 1: "their own processes"}.get(level, "the whole host")
        return Finding(name, "ok", f"{level}: users may count {scope}.")
    detail = f"{level}: on Debian and Ubuntu, perf events then need CAP_SYS_ADMIN"
    if "CAP_SYS_ADMIN" in access.capabilities(roots.proc):
        return Finding(name, "limited", f"{detail}. You have it; users and the service do not.", access.LOWER_PARANOID)
    return Finding(name, "blocked", f"{detail}. CAP_PERFMON is not enough.", access.LOWER_PARANOID)


def capabilities(roots: Roots) -> Finding:
    held = access.capabilities(roots.proc)
    listed = ", ".join(sorted(held))
    if held & {"CAP_PERFMON", "CAP_SYS_ADMIN"}:
        return Finding("capabilities", "ok", f"{listed}.")
    if (level := access.paranoid_level(roots.proc)) is not None and level <= 0:
        return Finding("capabilities", "ok", f"None is needed at paranoid level {level}.")
    return Finding("capabilities", "limited", f"No CAP_PERFMON{f', only {listed}' if held else ''}.", START_SERVICE)


def seccomp(roots: Roots, refusal: OSError | None) -> Finding:
    """`refusal` is what opening an event gave."""
    if not access.has_seccomp_filter(roots.proc):
        return Finding("seccomp", "ok", "No filter.")
    if refusal is None or refusal.errno not in (errno.EPERM, errno.ENOSYS):  # The kernel's own refusal is EACCES.
        return Finding("seccomp", "ok", "A filter is set, and lets perf_event_open through.")
    return _from_reason("seccomp", "blocked", access.SECCOMP)


def _limits(roots: Roots, name: str) -> list[int | None]:
    """Soft and hard. None is no limit."""
    lines = (roots.proc / "self/limits").read_text().splitlines()
    words = [line.removeprefix(name).split() for line in lines if line.startswith(name)]
    return [None if word == "unlimited" else int(word) for word in words[0][:2]]


def locked_memory(roots: Roots) -> Finding:
    name, limit = "locked memory", _limits(roots, "Max locked memory")[0]
    if limit is None or "CAP_IPC_LOCK" in access.capabilities(roots.proc) or access.paranoid_level(roots.proc) == -1:
        return Finding(name, "ok", "No limit on ring buffers.")
    cpus = len(online_cpus(roots.sys))
    allowed = limit + int((roots.proc / "sys/kernel/perf_event_mlock_kb").read_text()) * KIB * cpus
    wanted = min(_RINGS_PER_CPU * cpus, _MOST_RINGS)
    if allowed >= wanted:
        return Finding(name, "ok", f"{allowed / MIB:.1f} MiB for ring buffers.")
    detail = f"{allowed / MIB:.1f} MiB for ring buffers, of {wanted // MIB} wanted. Smaller ones overflow sooner."
    on_host = f"Raise it with `ulimit -l {wanted // KIB}`, or in limits.conf."
    in_pod = "Raise LimitMEMLOCK of the node's container runtime, or add IPC_LOCK to the pod's capabilities."
    return Finding(name, "limited", detail, pods.remedy(on_host, in_pod))


def descriptors(roots: Roots) -> Finding:
    limit = _limits(roots, "Max open files")[1]  # The daemon raises its soft limit to the hard one.
    if limit is None or limit >= _DESCRIPTORS:
        return Finding("descriptors", "ok", f"Up to {limit:,}." if limit else "No limit.")
    detail = f"Up to {limit:,}, too few for a job with hundreds of threads."
    return Finding("descriptors", "limited", detail, "Raise `nofile` in limits.conf, or the container's --ulimit.")


def hidepid(roots: Roots) -> Finding:
    if pods.in_pod() and not processes.sees_node(roots.proc):
        detail = "Only this pod's processes are visible. That is enough for a job's pod, and not for the daemon's."
        return Finding("/proc", "absent", detail, processes.SET_HOST_PID)
    mounts = [line.split() for line in (roots.proc / "self/mounts").read_text(errors="replace").splitlines()]
    topmost = [fields[3] for fields in mounts if fields[1:3] == ["/proc", "proc"]][-1]
    options = dict(option.partition("=")[::2] for option in topmost.split(","))
    if (hiding := options.get("hidepid", "off")) in ("0", "off"):
        return Finding("/proc", "ok", "Every process is visible.")
    remedy = "Exempt its group: `sudo mount -o remount,gid=profiler-daemon /proc`."
    if hiding in ("4", "ptraceable"):  # This one exempts no group.
        remedy = "Run `sudo mount -o remount,hidepid=invisible,gid=profiler-daemon /proc`."
    elif "gid" in options:
        remedy = f"Give its unit `SupplementaryGroups={options['gid']}`, unless it is in that group."
    return Finding("/proc", "limited", f"hidepid={hiding} hides users' jobs from the service.", remedy)


def tracefs(roots: Roots) -> Finding:
    try:
        folder = tracepoints.find_folder(roots.sys).parent
    except UnavailableError as error:
        finding = _from_reason("tracefs", "absent", str(error))
        return finding._replace(detail=f"{finding.detail} Only tracepoints need it.")
    if not folder.stat().st_mode & 0o011:
        detail = "You can read it, but the service cannot, so it counts no tracepoints."
        return Finding("tracefs", "limited", detail, tracepoints.SHARE)
    return Finding("tracefs", "ok", f"Tracepoints can be named, from {folder}.")


def vendor_names() -> Finding:
    try:
        models = libpfm.models()
    except UnavailableError as error:
        return _from_reason("libpfm4", "absent", str(error))
    if not models:
        detail = "Installed, but it has no event names for this CPU."
        return Finding("libpfm4", "absent", detail, "Install a newer libpfm4, or use raw codes such as r412e.")
    return Finding("libpfm4", "ok", f"Event names for {', '.join(model.description for model in models)}.")


def bcc(root: Path, search: Sequence[str]) -> Finding:
    if found := ebpf.find_bcc(root, search):
        return Finding("bcc", "ok", f"In {found.parent}.")
    return Finding("bcc", "absent", "Not installed, so traces do not say why a thread waited.", ebpf.INSTALL)


def ebpf_rights(roots: Roots) -> Finding:
    if reason := ebpf.why_not_this_kernel(roots):
        return _from_reason("eBPF", "absent", reason)
    if not ebpf.has_rights(roots):
        return Finding("eBPF", "absent", "It needs CAP_BPF and CAP_PERFMON, which the service has.", START_SERVICE)
    return Finding("eBPF", "ok", "The kernel describes its types, and you may load programs.")


def _tpus_behind_vfio(roots: Roots, dev: Path) -> list[Path]:
    """From v5 on, a TPU's node is that of its IOMMU group."""
    found = []
    for device in (roots.sys / "bus/pci/drivers/vfio-pci").glob("*:*"):
        try:
            if (device / "vendor").read_text().strip() == _GOOGLE:
                found.append(dev / "vfio" / (device / "iommu_group").readlink().name)
        except OSError:
            continue
    return [node for node in found if node.exists()]


def devices(roots: Roots, dev: Path) -> list[Finding]:
    """Nodes are never opened: that can wake a GPU, or take a TPU from its job."""
    findings = []
    for name, patterns in _DEVICES.items():
        nodes = sorted(node for pattern in patterns for node in dev.glob(pattern))
        nodes += _tpus_behind_vfio(roots, dev) if name == "TPU" else []
        if not nodes:
            findings.append(Finding(name, "absent", "No device."))
        elif closed := [node for node in nodes if not os.access(node, os.R_OK)]:
            remedy = f"Join the group that `ls -l {closed[0]}` shows, or pass the device to the container."
            findings.append(Finding(name, "limited", f"{len(closed)} of {len(nodes)} cannot be read.", remedy))
        else:
            shown = f"{nodes[0]} is" if len(nodes) == 1 else f"{nodes[0]} and {len(nodes) - 1} more are"
            findings.append(Finding(name, "ok", f"{shown} readable. `profiler-daemon status` shows its collector."))
    return findings
