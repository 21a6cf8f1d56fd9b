"""Kineto's on-demand protocol. A job started with KINETO_USE_DAEMON=1 polls for a request with datagrams."""

import contextlib
import errno
import logging
import os
import select
import socket
import stat
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from profiler_daemon import clock, jobs
from profiler_daemon.collectors import processes
from profiler_daemon.collectors.processes import Process
from profiler_daemon.config.schema import KinetoSettings
from profiler_daemon.daemon.collector_scheduler import TURNED_OFF
from profiler_daemon.daemon.listener import bind_for_all
from profiler_daemon.daemon.loop import Loop
from profiler_daemon.daemon.requests import Trace
from profiler_daemon.records import Record
from profiler_daemon.units import MILLISECOND, SECOND

log = logging.getLogger(__name__)

_ABSTRACT = b"\0dynolog\0"
_CLIENT = b"dynoconfigclient"
_HEADER = struct.Struct("=Q32s")
_BODIES = {b"req": struct.Struct("=iiq"), b"ctxt": struct.Struct("=iiq")}  # Each has the Slurm job id last.
_ACTIVITIES = 2  # In a request's type. It is clear while a profiler is busy.
_SO_TIMESTAMPNS = 35
# Kineto waits 90 ms for an answer. A later one would be taken for the answer to its next question.
_IN_TIME = 60 * MILLISECOND
# It looks at a request up to 1 s after delivery, and silently drops one whose start has passed by then.
_LEAD = 1150 * MILLISECOND
_MOST_JOBS = 4096
_MODULES = "/sys/module"
_GPU_DRIVERS = ("nvidia", "amdgpu", "i915", "xe", "dxgkrnl")  # The last is WSL's.
_OPTIONS = {
    "record_shapes": "PROFILE_REPORT_INPUT_SHAPES",
    "with_stack": "PROFILE_WITH_STACK",
    "profile_memory": "PROFILE_PROFILE_MEMORY",
    "with_flops": "PROFILE_WITH_FLOPS",
    "with_modules": "PROFILE_WITH_MODULES",
}


@dataclass
class StockJob:
    process: Process
    slurm_id: int = 0
    gpus: set[int] = field(default_factory=set)
    trouble: str = ""  # Why it cannot be answered.
    # Set while a capture holds the job. It is told whether the job is free, and a way to send it a config.
    on_poll: Callable[[bool, Callable[[str], bool]], None] | None = None

    def describe(self) -> Record:
        return {"kind": "stock", "job_ids": [str(self.slurm_id)] if self.slurm_id else [], "rank": None}


def _may_trace_a_device(job: StockJob, types: list[str]) -> bool:
    """Only an old Kineto names its GPUs, with `ctxt`. The service may not read a job's open files, so the host's
    drivers decide: a needless warm-up only delays the capture by a second."""
    if types and set(types) <= set(jobs.ACTIVITIES["cpu"]):
        return False
    has_driver = any(os.path.exists(f"{_MODULES}/{name}") for name in _GPU_DRIVERS)
    return bool(job.gpus) or has_driver or "privateuse1_runtime" in types


def config_for(request: Trace, job: StockJob, path: str) -> tuple[str, int]:
    """The text to send, and how long from now a timed capture starts. Every value was checked: none holds a newline."""
    types = [name for activity in request.activities for name in jobs.ACTIVITIES.get(activity, [activity])]
    warm_up = 1 if _may_trace_a_device(job, types) else 0  # CUPTI distorts what it first sees.
    now = time.time_ns()
    start = max(now + _LEAD + warm_up * SECOND, request.start_at or 0)
    settings = {
        "ACTIVITIES_LOG_FILE": path,
        "ACTIVITIES_WARMUP_PERIOD_SECS": warm_up,
        # Kineto falls back to this if the job counts no steps.
        "ACTIVITIES_DURATION_MSECS": request.duration // MILLISECOND,
        "PROFILE_START_TIME": start // MILLISECOND,
        "ACTIVITY_TYPES": ",".join(dict.fromkeys(types)) or None,
        **{_OPTIONS[option]: "true" for option in request.options},
    }
    if request.steps:
        settings |= {
            "ACTIVITIES_ITERATIONS": request.steps,
            "ACTIVITIES_WARMUP_ITERATIONS": 1,
            "PROFILE_START_ITERATION": request.start_step or 0,
            "PROFILE_START_ITERATION_ROUNDUP": request.step_multiple,
        }
    return "\n".join(f"{key}={value}" for key, value in settings.items() if value is not None), start - now


class KinetoSocket:
    def __init__(self, loop: Loop) -> None:
        self.jobs: dict[int, StockJob] = {}
        self.state, self.reason = "off", ""
        self._loop = loop
        self._settings: KinetoSettings | None = None
        self._socket: socket.socket | None = None
        self._address = _ABSTRACT

    def configure(self, settings: KinetoSettings) -> None:
        if settings != self._settings:
            self.close()
            self._settings = settings
            self._address = os.fsencode(f"{settings.socket_dir}/dynolog") if settings.socket_dir else _ABSTRACT
            self.state, self.reason = "off", TURNED_OFF
            self.tick()

    def tick(self) -> None:
        for pid, job in list(self.jobs.items()):
            if processes.identify(pid) != job.process:
                del self.jobs[pid]
        if self._socket is None and self._settings and self._settings.enabled:
            self._bind()

    def close(self) -> None:
        if self._socket:
            self._loop.unwatch(self._socket.fileno())
            self._socket.close()
            if self._address != _ABSTRACT:
                with contextlib.suppress(OSError):
                    os.unlink(self._address)
        self._socket = None
        self.jobs.clear()

    def _bind(self) -> None:
        try:
            self._socket = _bound(self._address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                reason = "dynolog, or another daemon, holds Kineto's socket. Stop it, or set kineto.socket_dir."
            else:
                reason = f"cannot bind Kineto's socket: {error.strerror}. Let the daemon write to kineto.socket_dir."
            if reason != self.reason:
                log.warning("stock jobs cannot be triggered: %s", reason)
            self.state, self.reason = "unavailable", reason
            return
        self.state, self.reason = "ok", ""
        self._loop.watch(self._socket.fileno(), select.EPOLLIN, self._read)

    def _read(self, _: int) -> None:
        assert self._socket is not None
        try:
            # There is room for the time and the credentials, and none for descriptors, which the kernel then closes.
            data, ancillary, _, sender = self._socket.recvmsg(4096, socket.CMSG_SPACE(16) + socket.CMSG_SPACE(12))
        except OSError:
            return
        found = {kind: value for _, kind, value in ancillary}
        kind = data[8 : _HEADER.size].partition(b"\0")[0]
        if kind not in _BODIES or len(data) < _HEADER.size + _BODIES[kind].size or not sender:
            return
        # The pids in the message are the sender's own claim, and of its own namespace.
        pid, uid, _ = struct.unpack("=iII", found[socket.SCM_CREDENTIALS])
        process = processes.identify(pid) if pid > 0 else None
        if process is None or process.owner not in (uid, 0) or (pid not in self.jobs and len(self.jobs) >= _MOST_JOBS):
            return
        if pid not in self.jobs or self.jobs[pid].process != process:
            self.jobs[pid] = StockJob(process)
        job, address = self.jobs[pid], os.fsencode(sender)
        first, _, job.slurm_id = _BODIES[kind].unpack_from(data, _HEADER.size)
        job.trouble = self._trouble(address)
        seconds, nanoseconds = struct.unpack("=qq", found[_SO_TIMESTAMPNS])
        deadline = clock.now() + _IN_TIME - (time.time_ns() - seconds * SECOND - nanoseconds)

        def answer(body: bytes) -> bool:
            return not job.trouble and clock.now() < deadline and self._send(kind, body, address, uid)

        if kind == b"ctxt" and len(job.gpus) < 64:
            job.gpus.add(first)
            peers = [each for each in self.jobs.values() if each.process.tenant == process.tenant]
            answer(struct.pack("=i", sum(first in each.gpus and each.slurm_id == job.slurm_id for each in peers)))
        elif kind == b"req" and job.on_poll:  # Silence means "nothing to do", and leaves nothing to be misread.
            job.on_poll(bool(first & _ACTIVITIES), lambda text: answer(text.encode()))

    def _trouble(self, address: bytes) -> str:
        if self._address == _ABSTRACT:
            return "" if address.startswith(b"\0" + _CLIENT) else "its socket's name is not one of Kineto's."
        folder, _, name = address.rpartition(b"/")
        # Kineto aborts the job on an answer from a path that does not begin with its own spelling of the folder.
        if folder + b"/dynolog" != self._address or not name.startswith(_CLIENT):
            return f"its KINETO_IPC_SOCKET_DIR must be exactly {os.fsdecode(os.path.dirname(self._address))}."
        return ""

    def _send(self, kind: bytes, body: bytes, address: bytes, uid: int) -> bool:
        assert self._socket is not None
        try:
            with contextlib.ExitStack() as stack:
                if self._address != _ABSTRACT:  # Anyone can write to the folder, so follow no link there.
                    fd = os.open(address, os.O_PATH | os.O_NOFOLLOW)
                    stack.callback(os.close, fd)
                    if not stat.S_ISSOCK((found := os.fstat(fd)).st_mode) or found.st_uid != uid:
                        return False
                    address = b"/proc/self/fd/%d" % fd
                self._socket.sendto(_HEADER.pack(len(body), kind) + body, address)
        except OSError:
            return False
        return True


def _bound(address: bytes) -> socket.socket:
    kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
    if address != _ABSTRACT:
        with contextlib.suppress(FileExistsError):
            os.makedirs(os.path.dirname(address))
            os.chmod(os.path.dirname(address), 0o1777)  # Each job makes its own socket here.
        with socket.socket(socket.AF_UNIX, kind) as probe:
            if probe.connect_ex(address) == errno.ECONNREFUSED and stat.S_ISSOCK(os.lstat(address).st_mode):
                os.unlink(address)
    with contextlib.ExitStack() as undo:
        endpoint = undo.enter_context(socket.socket(socket.AF_UNIX, kind))
        endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        endpoint.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        # The umask is every thread's, so it is left alone in the retries while another holds the socket.
        if address == _ABSTRACT or os.path.lexists(address):
            endpoint.bind(address)
        else:
            bind_for_all(endpoint, address)
        undo.pop_all()
    return endpoint
