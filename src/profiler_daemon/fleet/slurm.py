"""Starting the agent on a job's nodes, as steps of that job."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence

from profiler_daemon.errors import ProfilerError
from profiler_daemon.fleet import hosts
from profiler_daemon.fleet.launch import Launcher, agent_command

# The rest describe the allocation that we may be running in, and srun would take them as options.
_SLURM_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_OR_SSH = "To go through ssh, name the hosts with --hosts."


def through_slurm(job: str, remote: Sequence[str] | None, seconds: float) -> Launcher:
    """One job step for each node: a step over all of them would fail as a whole if one were dead."""
    if not re.fullmatch(r"[0-9]{1,10}(_[0-9]{1,10})?", job):
        raise ProfilerError(f'"{job[:60]}" is not a Slurm job id. {_OR_SSH}')
    if not (shutil.which("srun") and shutil.which("squeue")):
        raise ProfilerError(f"--job needs Slurm's srun and squeue, which are not on the PATH. {_OR_SSH}")
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _SLURM_KEPT or not name.startswith(("SLURM_", "SRUN_", "SQUEUE_"))
    }
    job, nodes = _allocation(job, environment, seconds)
    srun = ["srun", f"--jobid={job}", "--overlap", "--nodes=1", "--ntasks=1", "--cpu-bind=none", "--mpi=none"]
    srun += ["--chdir=/", "--job-name=profiler-daemon", "--quiet"]
    return Launcher(
        "srun", {node: [*srun, f"--nodelist={node}", *agent_command(remote)] for node in nodes}, job, environment
    )


def _allocation(job: str, environment: dict[str, str], seconds: float) -> tuple[str, list[str]]:
    """The id that the job's processes know, which differs for an array's task, and its nodes."""
    command = ["squeue", "--noheader", f"--jobs={job}", "--format=%A|%T|%N"]
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise ProfilerError(f"Slurm did not answer in {seconds:g} s. {_OR_SSH}") from None
    rows = [line.strip().split("|") for line in done.stdout.splitlines() if line.count("|") == 2]
    if not rows:
        said = "".join(f" ({line})" for line in done.stderr.strip().splitlines()[-1:])
        raise ProfilerError(f"Slurm shows no job {job}{said}. See `squeue --me`. {_OR_SSH}")
    if len(rows) > 1:
        raise ProfilerError(f"job {job} has several parts. Name one task of an array, as {job}_0. {_OR_SSH}")
    ((own_id, state, nodes),) = rows
    if state != "RUNNING":
        raise ProfilerError(f"job {job} is {state.lower()}, not running. See `squeue --me`.")
    try:
        return own_id, hosts.expand(nodes)
    except ValueError as error:
        raise ProfilerError(f"cannot use the nodes of job {job}: {error}") from None
