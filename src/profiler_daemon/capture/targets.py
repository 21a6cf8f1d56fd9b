"""From what the user named, to the processes to capture."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from profiler_daemon import clock, jobs, proc_stat
from profiler_daemon.capture.outcome import Outcome
from profiler_daemon.capture.plan import Rank
from profiler_daemon.capture.request import DEFAULT_FOLDER
from profiler_daemon.client.connection import RefusedError, fetch_status
from profiler_daemon.errors import encodable
from profiler_daemon.records import Record
from profiler_daemon.units import SECOND

_HOOK_RETRY = 1.2  # Seconds after its start by which a daemon has heard from every attached job.
_KINETO_RETRY = 16.0  # Kineto backs off for up to 10 s from a socket that is not there, and then polls.


class Finder:
    """A target is an entry of the status's `jobs`, or a plain process in the same form."""

    def __init__(self, address: str | bytes, is_private: bool) -> None:
        self._address, self._is_private = address, is_private
        self.status = fetch_status(address)
        if not is_private and (young := _HOOK_RETRY - self.status["uptime_ns"] / SECOND) > 0:
            time.sleep(young)

    def _jobs(self, pid: int | None = None) -> list[Record]:
        self.status = fetch_status(self._address, pid=pid)
        found = [_with_environment(job) for job in self.status["jobs"] if job["kind"] in ("attached", "stock")]
        return [job for job in found if not _is_helper(job)]

    def all_visible(self) -> list[Record]:
        return _ranks(self._jobs())

    def of_job(self, job_id: str) -> list[Record]:
        return _ranks([job for job in self._jobs() if job_id in job["job_ids"]])

    def of_pid(self, pid: int) -> list[Record] | Outcome:
        deadline = time.monotonic() + _KINETO_RETRY - self.status["uptime_ns"] / SECOND
        while True:
            try:
                found = self._jobs(pid)
            except RefusedError as error:
                return Outcome(pid, reason=str(error.code), message=str(error))
            if (process := self.status["process"]) is None:
                return Outcome(pid, reason="exited", message="it has exited.")
            family = _ranks([job for job in found if process["pid"] in (job["pid"], *job["ancestors"])])
            if family:
                return family
            plain = _with_environment(process | {"kind": "other", "job_ids": [], "rank": None})
            if not plain["uses_kineto"] or self._is_private:
                return [plain]
            if self.status["kineto"]["state"] != "ok":
                return [plain | {"note": f"Its Kineto cannot be reached: {self.status['kineto']['reason']}"}]
            deadline = max(deadline, _started(pid) + _KINETO_RETRY)  # It may still be importing torch.
            if time.monotonic() > deadline:
                return [
                    plain | {"note": "Its Kineto has not polled this daemon. In a container, set kineto.socket_dir."}
                ]
            time.sleep(0.2)


def _started(pid: int) -> float:
    """When the process started, on the clock of time.monotonic."""
    if not (fields := proc_stat.read(pid)[1]):
        return 0.0
    ticks = int(fields[proc_stat.START_TICKS])
    return time.monotonic() - (time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"))


def _words(job: Record, name: str) -> Iterator[str]:
    try:
        data = Path(f"/proc/{job['local_pid']}/{name}").read_bytes()
    except OSError:
        data = b""
    return map(os.fsdecode, data.split(b"\0"))


def _environment(job: Record) -> dict[str, str]:
    return dict(word.partition("=")[::2] for word in _words(job, "environ"))


def _with_environment(job: Record) -> Record:
    """The daemon cannot read a job's environment, and only an attached job sends what is in it."""
    if job["kind"] == "attached":
        return job
    environment = _environment(job)
    own = jobs.identity(environment)
    return job | {
        "job_ids": [*job["job_ids"], *own["job_ids"]],
        "rank": own["rank"],
        "master_port": own["master_port"],
        "private_use": jobs.wants_private_use(environment),
        "devices": jobs.visible_devices(environment),
        "is_rank": "RANK" in environment,
        "uses_kineto": "KINETO_USE_DAEMON" in environment,
        "folder": environment.get("KINETO_ONDEMAND_TRACE_DIR", "").rstrip("/") or DEFAULT_FOLDER,
    }


def _is_helper(job: Record) -> bool:
    """A DataLoader's or a compiler's worker. These poll or attach too, since they import torch or rerun the script."""
    if "step" in job:
        return False
    return job["name"] == "pt_data_worker" or any("compile_worker" in word for word in _words(job, "cmdline"))


def _ranks(found: list[Record]) -> list[Record]:
    """Leaves out launchers, and the children of ranks."""
    ranks = {job["pid"] for job in found if "step" in job}
    named = {job["pid"] for job in found if job.get("is_rank")}
    ranks |= {job["pid"] for job in found if job["pid"] in named and not named.intersection(job["ancestors"])}
    found = [job for job in found if job["pid"] in ranks or not ranks.intersection(job["ancestors"])]
    parents = {pid for job in found for pid in job["ancestors"]}
    found = [job for job in found if job["pid"] in ranks or job["pid"] not in parents]
    return sorted(found, key=lambda job: (job["rank"] or 0, job["pid"]))


def rank_of(target: Record, key: str = "") -> Rank:
    """What a plan needs to know of a target."""
    rank = Rank(key, target["local_pid"] or target["pid"], target["rank"], target["kind"])
    rank.job = encodable(next(iter(target["job_ids"]), ""))
    rank.node = encodable(_environment(target).get("SLURMD_NODENAME", "")) or None
    if "step" in target:
        rank.step, rank.step_ns = target["step"], target["step_ns"]
        rank.age = max(0, clock.now() - target["stepped_at"])
    return rank
