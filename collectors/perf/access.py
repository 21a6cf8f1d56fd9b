"""What the kernel lets this process count, found by trying, and the remedy where it refuses."""

import errno
import os
import resource
from collections.abc import Iterable
from pathlib import Path

from profiler_daemon import pods
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.base import UnavailableError
from profiler_daemon.collectors.perf import abi
from profiler_daemon.collectors.perf.encoding import NO_PMU, Encoding, core_pmus, encode, online_cpus
from profiler_daemon.events import Event
from profiler_daemon.units import KIB

DUMMY = abi.Attr(abi.TYPE_SOFTWARE, abi.SW_DUMMY, flags=abi.USER_ONLY)
CAPABILITIES = {"CAP_IPC_LOCK": 14, "CAP_SYS_PTRACE": 19, "CAP_SYS_ADMIN": 21, "CAP_PERFMON": 38, "CAP_BPF": 39}
SEE_LIST = "Run `profiler-daemon events` for those that it can."
START_SERVICE = pods.remedy(
    "Run `sudo profiler-daemon service install`, then `sudo systemctl start profiler-daemon`.",
    "Install the daemon's Helm chart, and mount the node's /run/profiler-daemon in this pod's spec.",
)
LOWER_PARANOID = pods.remedy(
    "Run `sudo sysctl kernel.perf_event_paranoid=2`, or give the service that capability with "
    "`sudo profiler-daemon service install --sys-admin`.",
    "Set kernel.perf_event_paranoid to 2 on the node, or add SYS_ADMIN to the capabilities of the daemon's pod.",
)
SECCOMP = pods.remedy(
    "a seccomp filter blocks perf_event_open, as Docker's default one does. "
    "Start the container with `--cap-add PERFMON`, or mount the socket of a daemon on the host.",
    "this pod's seccomp profile blocks perf_event_open. In its spec, mount the node's /run/profiler-daemon, "
    "or add PERFMON to securityContext.capabilities.add.",
)
NO_PTRACE = (
    "this kernel opens perf events on another user's process only with CAP_SYS_PTRACE, as all before Linux 5.9 do. "
) + pods.remedy(
    "Run `sudo profiler-daemon service install --sys-admin`, which adds it on such a kernel, and restart the service.",
    "Add SYS_PTRACE to securityContext.capabilities.add in the daemon's pod.",
)
_PROC = Path("/proc")
_DENIED = (errno.EACCES, errno.EPERM)
_KERNEL_MODE_ONLY = (abi.SW_CONTEXT_SWITCHES, abi.SW_CPU_MIGRATIONS)  # With exclude_kernel these always read 0.


def paranoid_level(proc: Path = _PROC) -> int | None:
    try:
        return int(processes.read(f"{proc}/sys/kernel/perf_event_paranoid"))
    except OSError:
        return None


def capabilities(proc: Path = _PROC) -> set[str]:
    effective = int(processes.status_fields(f"{proc}/self/status")[b"CapEff"], 16)
    return {name for name, bit in CAPABILITIES.items() if effective >> bit & 1}


def has_seccomp_filter(proc: Path = _PROC) -> bool:
    return processes.status_fields(f"{proc}/self/status").get(b"Seccomp") == b"2"


def lockable_memory() -> int | None:
    """The most that this user's rings may take. None if there is no limit."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or "CAP_IPC_LOCK" in capabilities() or paranoid_level() == -1:
        return None
    return limit + int(processes.read("/proc/sys/kernel/perf_event_mlock_kb")) * KIB * (os.cpu_count() or 1)


def attempt(attr: abi.Attr, pid: int = 0, cpu: int = -1) -> OSError | None:
    try:
        fd = abi.open_event(attr.with_flags(abi.DISABLED), pid, cpu)
    except OSError as error:
        return error
    before_closing(attr)
    os.close(fd)
    return None


def before_closing(attr: abi.Attr) -> None:
    """Makes closing that event quick, which for a tracepoint it otherwise is not."""
    if attr.type == abi.TYPE_TRACEPOINT:
        from profiler_daemon.collectors.perf import deferred_close

        deferred_close.hold(attr)


def why_forbidden() -> str | None:
    """None if this process may open perf events at all."""
    error = attempt(DUMMY)
    if error is None:
        return None
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
        return explain(error)
    return explain_ban(error, paranoid_level(), capabilities(), has_seccomp_filter())


def explain_ban(error: OSError, paranoid: int | None, held: set[str], seccomp: bool) -> str:
    if paranoid is None:
        return "this kernel has no perf events (as under gVisor). Run on a kernel with CONFIG_PERF_EVENTS."
    if paranoid > 2 and error.errno == errno.EACCES:
        more = " CAP_PERFMON is not enough at this level." if "CAP_PERFMON" in held else ""
        return (
            f"kernel.perf_event_paranoid is {paranoid}, which forbids perf events without CAP_SYS_ADMIN.{more} "
            f"{LOWER_PARANOID}"
        )
    if seccomp:
        return SECCOMP
    return f"perf_event_open failed: {error.strerror}. A security module such as SELinux may forbid it."


def why_not_host_wide(sys: Path) -> str | None:
    error = attempt(DUMMY, -1, min(online_cpus(sys)))
    if error and error.errno in _DENIED:
        return (
            "counting the whole host needs CAP_PERFMON, or kernel.perf_event_paranoid at 0. The systemd service has it."
        )
    return explain(error) if error else None


def explain(error: OSError) -> str:
    """Why an event that this machine has could not be opened."""
    if error.errno == errno.EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return f"the daemon has used all its {limit} file descriptors. Raise `ulimit -n` or the unit's LimitNOFILE."
    if error.errno in _DENIED:
        return "the kernel refused it. It needs CAP_PERFMON, or kernel.perf_event_paranoid at 1: start the service."
    if error.errno == errno.EBUSY:
        return "another program holds this machine's counters for itself. Stop it and try again."
    return f"the kernel refused it: {error.strerror}."


def explain_for_thread(error: OSError, tid: int) -> str:
    """As `explain`, for an event on a job's thread."""
    # From Linux 5.9 on, either of the first two capabilities skips the kernel's check of who owns the thread.
    if error.errno == errno.EACCES:
        held = capabilities()
        if held & {"CAP_PERFMON", "CAP_SYS_ADMIN"} and "CAP_SYS_PTRACE" not in held and attempt(DUMMY, tid):
            return NO_PTRACE
    return explain(error)


def usable(wanted: Iterable[Event], sys: Path, *, per_thread: bool) -> tuple[list[Encoding], dict[str, str]]:
    """The encodings that open here, and the reason for each event that has none."""
    found, reasons = [], {}
    for event in wanted:
        try:
            found += _usable(event, sys, per_thread)
        except UnavailableError as error:
            reasons[event.name] = str(error)
    return found, reasons


def _usable(event: Event, sys: Path, per_thread: bool) -> list[Encoding]:
    found = []
    reason = ""
    for encoding in encode(event, sys):
        if encoding.is_software(*_KERNEL_MODE_ONLY) and event.mode == "u":
            raise UnavailableError("it happens only in kernel mode, so it would read 0. Leave out the :u.")
        if encoding.is_clock and event.mode:
            raise UnavailableError("the kernel does not split CPU time by mode. Leave out the modifier.")
        if per_thread and not encoding.per_thread:
            whole = "both hyperthreads of a core" if encoding.any_thread else "a whole socket"
            raise UnavailableError(f"it counts {whole}, not a thread. List it under collectors.perf.events.")
        target = (0, -1) if per_thread else (-1, min(encoding.cpus or online_cpus(sys)))
        error = attempt(encoding.attr, *target)
        in_user_mode = not encoding.is_software(*_KERNEL_MODE_ONLY) and encoding.attr.type != abi.TYPE_TRACEPOINT
        if error and error.errno in _DENIED and not event.mode and in_user_mode:
            encoding = encoding._replace(attr=encoding.attr.with_flags(abi.USER_ONLY), user_only=not encoding.is_clock)
            retry = attempt(encoding.attr, *target)
            # Some PMUs cannot tell the modes apart. For them the first error is the real one.
            error = error if retry and retry.errno == errno.EINVAL else retry
        if error is None:
            found.append(encoding)
        elif error.errno not in (errno.ENOENT, errno.EOPNOTSUPP, errno.EINVAL, errno.ENODEV):
            reason = explain(error)
        elif event.mode and attempt(encoding.attr._replace(flags=0), *target) is None:
            reason = "its PMU cannot tell user from kernel mode. Leave out the modifier."
        elif event.family != "pmu" and not encoding.stamped and not core_pmus(sys):
            reason = NO_PMU
        else:
            reason = f"this machine cannot count it. {SEE_LIST}"
    if reason:  # On hybrid cores, a count from only some of them would be too low.
        raise UnavailableError(reason)
    return found
