"""Who is at the other end of a connection, according to the kernel."""

import contextlib
import glob
import os
import select
import socket
import struct
from collections.abc import Callable

from profiler_daemon import pods
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.processes import Container, Process, Task, Tenant
from profiler_daemon.daemon.requests import RefusedError

_SO_PEERGROUPS = 59  # Linux 4.13
_SO_PEERPIDFD = 77  # Linux 6.5
SHARE_PIDS = pods.remedy("Run the daemon on the host.", processes.SET_HOST_PID)
_SOME_POD = Container("unknown")  # It owns no process.


class Peer:
    def __init__(self, connection: socket.socket, operators: Callable[[], int | None]) -> None:
        """`operators` gives the group in force, which a reload can change."""
        self._operators = operators
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        ids: tuple[int, ...] = struct.unpack("=iII", credentials)
        self.pid, self.uid, gid = ids
        self.groups = {gid}
        with contextlib.suppress(OSError):
            self.groups.update(memoryview(connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)).cast("I"))
        self._pidfd: int | None = None
        try:
            self._pidfd = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
        except OSError:
            with contextlib.suppress(OSError, AttributeError):
                self._pidfd = os.pidfd_open(self.pid)
        try:
            self.container = self._find_container()
        except OSError:
            self.close()
            raise

    def _find_container(self) -> Container:
        """A peer that has exited, or that the daemon cannot see, is not taken for the node's own root or user."""
        with contextlib.suppress(*processes.GONE, PermissionError):
            found = processes.container_of(self.pid)
            if found.pod or (
                processes.identify(self.pid) and not (self._pidfd is not None and _has_exited(self._pidfd))
            ):
                return found
        return _SOME_POD if pods.in_pod() or _has_pods() else Container()

    def act_for(self, uid: int, container: Container) -> None:
        """For the daemon's own connections, which then see just what that user may."""
        self.uid, self.groups, self.container = uid, set(), container

    @property
    def tenant(self) -> Tenant:
        return self.container.pod or self.uid

    @property
    def is_operator(self) -> bool:
        """No pod is one, since a pod chooses its own uid and groups."""
        return not self.container.pod and (self.uid == 0 or self._operators() in self.groups)

    def may_see(self, process: Process) -> bool:
        return self.may_see_owner(process.owner, process.container.pod)

    def may_see_owner(self, uid: int, pod: str) -> bool:
        """A pod's root sees all of that pod."""
        return self.is_operator or (pod == self.container.pod and self.uid in (uid, 0))

    @property
    def may_count_host(self) -> bool:
        """Whether it may choose host-wide events. For the daemon's own user, the kernel decides."""
        return self.is_operator or self.tenant == os.geteuid()

    def target(self, pid: int | None, pidfd: int | None) -> Process:
        """The process that a request names: by a pidfd, by its pid as the peer knows it, or else the peer itself."""
        named = f"process {pid}" if pid else "this process"
        if pidfd is not None:
            pid = _pid_of(pidfd)
        elif not self.pid:
            pid = 0
        elif pid is None or self._is_own(pid):
            pid, pidfd = self.pid, self._pidfd
        if pid == 0:
            raise RefusedError("no_such_pid", f"{named} is outside the daemon's pid namespace. {SHARE_PIDS}")
        process = processes.identify(pid) if pid > 0 else None
        # The pidfd says whether the pid still meant the same process while /proc was read.
        if process is None or (pidfd is not None and _has_exited(pidfd)):
            raise RefusedError("no_such_pid", f"there is no {named}. It has exited, or that is a thread's id.")
        return self._checked(process, named)

    def target_by_key(self, key: int) -> Process:
        """By its pid as the daemon knows it, which `status` gives."""
        process = processes.identify(key)
        if process is None:
            raise RefusedError("exited", f"process {key} has exited.")
        return self._checked(process, f"process {key}")

    def _checked(self, process: Process, named: str) -> Process:
        if not self.may_see(process) and process.container.pod != self.container.pod:
            raise RefusedError(
                "not_yours", f"{named} is in another pod, or on the node. Only operators can follow it from here."
            )
        if not self.may_see(process):
            raise RefusedError(
                "not_yours",
                f"{named} is not yours, or runs with raised rights. Only its owner, root and operators can follow it.",
            )
        return process

    def local_pid(self, task: Task) -> int | None:
        """The pid of a task's process in the peer's pid namespace, if that is as deep as the peer's."""
        own = processes.read_task(self.pid, self.pid)
        return task.pids[len(own.pids) - 1] if own and len(task.pids) >= len(own.pids) else None

    def _is_own(self, pid: int) -> bool:
        task = processes.read_task(self.pid, self.pid)
        if task is None or len(task.pids) == 1:
            return pid == self.pid
        if pid != task.pids[-1]:
            raise RefusedError("bad_request", "from another pid namespace, name a process by sending its pidfd.")
        return True

    def close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None


def _has_pods() -> bool:
    """Whether this host is a node, with cgroup v2 or v1."""
    return any(glob.glob(f"/sys/fs/cgroup/{folder}kube*") for folder in ("", "cpu/"))


def _pid_of(pidfd: int) -> int:
    """In our namespace: 0 if it has none there, and -1 if it has exited."""
    fields = processes.status_fields(f"/proc/self/fdinfo/{pidfd}")
    if b"Pid" not in fields:
        raise RefusedError("bad_request", "the descriptor sent with the request is not a pidfd.")
    return int(fields[b"Pid"])


def _has_exited(pidfd: int) -> bool:
    poller = select.poll()
    poller.register(pidfd, select.POLLIN)
    return bool(poller.poll(0))
