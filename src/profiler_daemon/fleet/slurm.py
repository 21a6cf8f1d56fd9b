"""Starting the agent on a job's nodes, as steps of that job."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from profiler_daemon.errors import ProfilerError
from profiler_daemon.fleet import hosts
from profiler_daemon.fleet.launch import Launcher, agent_command

# The rest describe the allocation that we may be running in, and srun would take them as options.
_SLURM_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_OR_SSH = "To go through ssh, name the hosts with --hosts."
# Before Slurm 22.05, --overlap shares only CPUs, and a step waits for the memory and GPUs that the job's step holds.
# Nothing that srun prints tells the two meanings apart, and these flags do no harm under either.
_TAKES_NOTHING = ("--mem=0", "--gres=none")
_ONE_TASK = ("--nodes=1", "--ntasks=1", "--cpu-bind=none", "--mpi=none", "--chdir=/", "--job-name=profiler-daemon")
_WITH_PYXIS = {
    "not_installed": "With pyxis, it runs outside the job's container, so name the node's own installation.",
    "no_job": "With pyxis, start the job with --container-mounts=/run/profiler-daemon:/run/profiler-daemon.",
}


class _Part(NamedTuple):
    """A job, or one component of a heterogeneous job."""

    own_id: str  # The one that its processes know, which differs from `shown` for an array's task.
    state: str
    nodes: str
    shown: str  # 12, 12_3 for an array's task, or 12+1 for a component.

    @property
    def leader(self) -> str:
        return self.shown.partition("+")[0] if self.component else self.own_id

    @property
    def component(self) -> str:
        return self.shown.partition("+")[2]


def through_slurm(job: str, remote: Sequence[str] | None, seconds: float) -> Launcher:
    """One job step for each node: a step over all of them would fail as a whole if one were dead."""
    if not re.fullmatch(r"[0-9]{1,10}([_+][0-9]{1,10})?", job):
        raise ProfilerError(f'"{job[:60]}" is not a Slurm job id. {_OR_SSH}')
    if not (shutil.which("srun") and shutil.which("squeue")):
        raise ProfilerError(f"--job needs Slurm's srun and squeue, which are not on the PATH. {_OR_SSH}")
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _SLURM_KEPT or not name.startswith(("SLURM_", "SRUN_", "SQUEUE_"))
    }
    parts = _running_parts(job, environment, seconds)
    flags = set(re.findall(r"--[a-z-]+", _ask(["srun", "--help"], environment, seconds).stdout))
    # Steps of a Slurm that has no --overlap share CPUs anyway. A site's wrapper may list no flag.
    overlap = ["--overlap"] if "--overlap" in flags or "--ntasks" not in flags else []
    group_flag = "--pack-group" if "--pack-group" in flags and "--het-group" not in flags else "--het-group"
    launcher = Launcher("srun", {}, parts[0].leader, environment)
    launcher.advice = _WITH_PYXIS if "--container-image" in flags else {}
    for part in parts:
        # srun takes no component's own id, and no ID+OFFSET.
        which = [f"--jobid={part.leader}", *([f"{group_flag}={part.component}"] if part.component else [])]
        srun = ["srun", *which, *overlap, *_TAKES_NOTHING, *_ONE_TASK, "--quiet"]
        try:
            nodes = hosts.expand(part.nodes)
        except ValueError as error:
            raise ProfilerError(f"cannot use the nodes of job {job}: {error}") from None
        for node in nodes:  # Components may share a node, and one agent finds all of its ranks.
            launcher.commands.setdefault(node, [*srun, f"--nodelist={node}", *agent_command(remote)])
    return launcher


def _ask(command: list[str], environment: dict[str, str], seconds: float) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise ProfilerError(f"Slurm did not answer in {seconds:g} s. {_OR_SSH}") from None


def _running_parts(job: str, environment: dict[str, str], seconds: float) -> list[_Part]:
    done = _ask(["squeue", "--noheader", f"--jobs={job}", "--format=%A|%T|%N|%i"], environment, seconds)
    parts = [_Part(*line.strip().split("|")) for line in done.stdout.splitlines() if line.count("|") == 3]
    if "+" in job:  # squeue lists every component, whichever is asked for.
        parts = [part for part in parts if part.shown == job]
    if not parts:
        said = "".join(f" ({line})" for line in done.stderr.strip().splitlines()[-1:])
        raise ProfilerError(f"Slurm shows no job {job}{said}. See `squeue --me`. {_OR_SSH}")
    if len(parts) > 1 and not all(part.component for part in parts):
        raise ProfilerError(f"job {job} has several parts. Name one task of an array, as {job}_0. {_OR_SSH}")
    if not (running := [part for part in parts if part.state == "RUNNING"]):
        raise ProfilerError(f"job {job} is {parts[0].state.lower()}, not running. See `squeue --me`.")
    return running
