"""From the start of `profiler-daemon trace` to its merged file, for 500 ms of a CPU job."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.daemons import daemon, trainer
from benchmarks.harness import Row

ROUNDS = 9


def measure(served, job):
    job.steps(10**9, wait=False)
    chance = random.Random(0)
    command = [sys.executable, "-m", "profiler_daemon", "trace", "--socket", served.socket, "--pid", str(job.pid)]
    for _ in range(ROUNDS):
        time.sleep(1 + chance.random())  # Anywhere in Kineto's polling period.
        start = time.monotonic()
        output = subprocess.run([*command, "--json", "-o", served.log.parent], capture_output=True, check=True).stdout
        seconds = time.monotonic() - start
        (target,) = json.loads(output)["targets"]
        ops = Path(target["file"]).read_bytes().count(b'"on_cpu_us"')
        assert ops > 1000, "the trace has no counts"
        yield seconds, ops


def run():
    with daemon() as served:
        with trainer("attach", PROFILER_DAEMON_SOCKET=served.socket) as job:
            seconds, ops = zip(*measure(served, job), strict=True)
        yield Row("Trigger to merged file: attached", seconds, 1.5, " s", f"{Row('', ops).median:,.0f} ops")

        folder = served.log.parent
        (folder / "kineto.conf").write_text("ON_DEMAND_CONFIG_UPDATE_INTERVAL_SECS=1\n")
        stock = {"KINETO_CONFIG": f"{folder}/kineto.conf", "KINETO_IPC_SOCKET_DIR": f"{folder}/kineto"}
        with trainer(KINETO_USE_DAEMON="1", **stock) as job:
            seconds, _ = zip(*measure(served, job), strict=True)
        yield Row("Trigger to merged file: stock, polling every second", seconds, 4.5, " s")
