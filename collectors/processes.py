"""Who a process is, and who may look at it."""

import functools
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from profiler_daemon.files import read_kernel_file

read = read_kernel_file
GONE = (FileNotFoundError, ProcessLookupError)
# The kernel escapes a newline in a task's name, so these cannot match inside it.
_IDENTITY = re.compile(rb"\n(Tgid|Uid|Threads):\t(.*)")
_TASK = re.compile(rb"\n(Name|State|PPid|NStgid|NSpid):\t(.*)")
# A pod's cgroup, as each of the kubelet's drivers names it. From a cgroup namespace, `..` may stand for `kubepods`.
_IN_POD = re.compile(
    rb":(?P<above>[^:\n]*?)(?:kubepods[^\n]*?|/\.\./(?:burstable/|besteffort/)?)"
    rb"pod(?P<pod>[0-9a-f][0-9a-f_-]{31,35})(?:[^\n]*?(?P<id>[0-9a-f]{64}))?"
)
_WHOLE_CHECK_SECONDS = 5
SET_HOST_PID = "Set hostPID: true in the spec of the daemon's pod."

Tenant = int | str  # A uid, or the uid of a pod. Each has a share of every limit, and a journal.


class Container(NamedTuple):
    """Both are empty outside Kubernetes, and for the daemon's own pod, whose processes count as the host's."""

    pod: str = ""  # Its uid.
    id: str = ""


class Process(NamedTuple):
    """One process for as long as it has one owner. A reused pid, or a setuid exec, makes another."""

    pid: int
    started: int  # Clock ticks since boot.
    owner: int
    container: Container = Container()

    @property
    def tenant(self) -> Tenant:
        return self.container.pod or self.owner


class Task(NamedTuple):
    """What /proc says of a thread."""

    name: str
    state: str
    parent: int
    pids: tuple[int, ...]  # Its process id in each nested pid namespace, from ours inwards.
    tids: tuple[int, ...]


def stat_fields(path: str) -> list[bytes]:
    return split_stat(read(path))


def split_stat(text: bytes) -> list[bytes]:
    """The fields of a `stat` file from the third, the state, on. The name before them can hold anything."""
    return text.rpartition(b") ")[2].split()


def status_fields(path: str) -> dict[bytes, bytes]:
    return {name: value for name, _, value in (line.partition(b":\t") for line in read(path).split(b"\n"))}


def identify(pid: int) -> Process | None:
    """None if it is gone. As in the kernel's own check, a process with mixed or raised rights belongs to root."""
    try:
        status = dict(_IDENTITY.findall(read(f"/proc/{pid}/status")))
        # The kernel gives root the files of a process that is not dumpable, as after a setuid or setgid exec.
        owners = {*map(int, status[b"Uid"].split()), os.stat(f"/proc/{pid}/status").st_uid}
        fields = stat_fields(f"/proc/{pid}/task/{pid}/stat")  # The process's own adds up all its threads.
        if int(status[b"Tgid"]) != pid or (fields[0] in b"ZX" and int(status[b"Threads"]) <= 1):
            return None
        return Process(pid, int(fields[19]), owners.pop() if len(owners) == 1 else 0, container_of(pid))
    except (*GONE, KeyError, IndexError):
        return None


def unchanged(processes: Iterable[Process]) -> list[Process]:
    """`identify` for those that are asked about again and again, at a quarter of the cost. From any thread.

    A pid that is reused gets another inode in /proc, and a setuid exec gives its files another owner. Only rarer
    changes, such as a move to another pod's cgroup, wait for the whole check.
    """
    found, now = [], time.monotonic()
    checked = _checked_in(now // _WHOLE_CHECK_SECONDS)
    for process in processes:
        try:
            status = os.stat(f"/proc/{process.pid}/status")
        except GONE:
            continue
        file = (status.st_ino, status.st_uid)
        if checked.get(process) == file or identify(process.pid) == process:
            checked[process] = file
            found.append(process)
        else:
            checked.pop(process, None)
    return found


@functools.lru_cache(1)
def _checked_in(period: float) -> dict[Process, tuple[int, int]]:
    """The inode and owner of each process that has passed the whole check in this period."""
    return {}


def container_of(pid: int) -> Container:
    """Raises one of `GONE`."""
    found = parse_container(read(f"/proc/{pid}/cgroup")) if _HAS_CGROUPS else Container()
    return Container() if found.pod == _own_pod() else found


@functools.lru_cache(1024)
def parse_container(membership: bytes) -> Container:
    """From the text of /proc/PID/cgroup. A user can name cgroups as they like below their own systemd."""
    found = _IN_POD.search(membership)
    if found is None or b"user@" in found["above"]:
        return Container()
    return Container(found["pod"].decode().replace("_", "-"), (found["id"] or b"").decode())


@functools.cache
def _own_pod() -> str:
    return parse_container(read("/proc/self/cgroup")).pod if _HAS_CGROUPS else ""


def sees_node(proc: Path) -> bool:
    """Of a process in a pod: whether pid 1 is the node's, and not its container's or its pod's."""
    try:
        first, own = (read(f"{proc}/{pid}/cgroup") for pid in (1, "self"))
        return first != own and not parse_container(first).pod and read(f"{proc}/1/comm") != b"pause\n"
    except OSError:
        return False


def read_task(pid: int, tid: int) -> Task | None:
    try:
        status = dict(_TASK.findall(b"\n" + read(f"/proc/{pid}/task/{tid}/status")))
        task = Task(
            status[b"Name"].decode(errors="replace"),
            status[b"State"][:1].decode(),
            int(status[b"PPid"]),
            tuple(map(int, status.get(b"NStgid", b"%d" % pid).split())),
            tuple(map(int, status.get(b"NSpid", b"%d" % tid).split())),
        )
    except (*GONE, KeyError):
        return None
    return None if task.state in "ZX" else task


def newest_pid() -> bytes | None:
    """The last id that any process or thread was given. None without CONFIG_CHECKPOINT_RESTORE."""
    try:
        return read("/proc/sys/kernel/ns_last_pid")
    except OSError:
        return None


def list_threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except GONE:
        return []


def cpu_times(pid: int, threads: Iterable[int]) -> dict[int, int]:
    """The nanoseconds that each has spent on a CPU, less those that have gone."""
    found = {}
    for tid in threads:
        try:
            if _HAS_SCHEDSTAT and (total := int(read(f"/proc/{pid}/task/{tid}/schedstat").split()[0])):
                found[tid] = total
            else:  # Coarser and slower. Before Linux 5.14, schedstat can be switched off, and reads as zeros.
                found[tid] = sum(map(int, stat_fields(f"/proc/{pid}/task/{tid}/stat")[11:13])) * _TICK
        except (*GONE, IndexError):
            continue
    return found


def with_children(pid: int, threads: Iterable[int]) -> set[int]:
    """The threads that `list_children` must be given to find all that these have."""
    return {tid for tid in threads if list_children(pid, [tid])} if _HAS_CHILDREN_FILE else set()


def list_children(pid: int, threads: list[int]) -> list[int]:
    if not _HAS_CHILDREN_FILE:
        import psutil

        try:
            return [child.pid for child in psutil.Process(pid).children()]
        except psutil.Error:
            return []
    children: list[int] = []
    for tid in threads:
        try:
            children += map(int, read(f"/proc/{pid}/task/{tid}/children").split())
        except GONE:
            continue
    return children


_TICK = 10**9 // os.sysconf("SC_CLK_TCK")
_HAS_CGROUPS = os.path.exists("/proc/self/cgroup")
_HAS_SCHEDSTAT = os.path.exists("/proc/self/schedstat")  # CONFIG_SCHED_INFO
_HAS_CHILDREN_FILE = os.path.exists("/proc/thread-self/children")  # CONFIG_PROC_CHILDREN
