"""How long a capture holds up an attached job, by the job's own clock, against torch's own stop and export."""

import functools
import json
import os
import statistics
import subprocess
import sys

from benchmarks.daemons import daemon
from benchmarks.harness import Row, interleave

ROUNDS = 11
STEPS = (20, 60)


def _say(job, *words):
    print(*words, file=job.stdin, flush=True)
    return job.stdout.readline()


def _ours(served, job, steps):
    _say(job, "ours")
    command = [sys.executable, "-m", "profiler_daemon", "trace", "--socket", served.socket, "--pid", str(job.pid)]
    command += ["--steps", str(steps), "--json", "-o", served.log.parent]
    subprocess.run(command, capture_output=True, check=True)
    start, stop = json.loads(_say(job, "done"))
    return start, stop


def _theirs(job, steps):
    return json.loads(_say(job, "torch", steps))


def run():
    with daemon() as served:
        environment = os.environ | {"PROFILER_DAEMON_SOCKET": served.socket}
        command = [sys.executable, "-m", "benchmarks.pause_job"]
        with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=environment) as job:
            job.stdout.readline()
            for steps in STEPS:
                ours, theirs = functools.partial(_ours, served, job, steps), functools.partial(_theirs, job, steps)
                found = interleave(ROUNDS, ours=ours, theirs=theirs)
                ratios = [sum(pauses) / peer for pauses, peer in zip(*found.values(), strict=True)]
                start, stop, peer = (1e3 * statistics.median(each) for each in (*zip(*found["ours"]), found["theirs"]))  # noqa: B905
                detail = f"{start:.0f} ms to start and {stop:.0f} ms to stop, against {peer:.0f} ms"
                yield Row(f"Pause for {steps} steps / torch's stop and export", ratios, 1.1, detail=detail)
