"""A daemon to measure, and what the kernel says that a process has cost."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path


@contextlib.contextmanager
def started(command, is_ready, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            while not is_ready():
                assert process.poll() is None, f"{command[0]} did not start"
                time.sleep(0.05)
            yield process
        finally:
            process.terminate()


def listens(family, address):
    with socket.socket(family) as probe:
        return probe.connect_ex(address) == 0


@contextlib.contextmanager
def daemon(config=""):
    """Its process, which also has the paths `socket`, `config` and `log`."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        path, file = f"{folder}/daemon.sock", Path(folder, "config.yaml")
        # Kineto's abstract socket is the whole machine's, and may be a real service's.
        file.write_text(config if "kineto" in config else f"{config}\nkineto: {{socket_dir: {folder}/kineto}}")
        command = [sys.executable, "-m", "profiler_daemon", "serve", "--config", file, "--socket", path]
        with started(
            command, lambda: listens(socket.AF_UNIX, path), stderr=log, env=os.environ | {"STATE_DIRECTORY": folder}
        ) as process:
            process.socket, process.config, process.log = path, file, Path(log.name)
            yield process


def status_field(path, name):
    return next(int(line.split()[1]) for line in Path(path).read_text().splitlines() if line.startswith(f"{name}:"))


def resident_megabytes(pid):
    return status_field(f"/proc/{pid}/status", "VmRSS") * 1024 / 1e6


def cpu_seconds(pid):
    return time.clock_gettime((~pid << 3) | 2)  # As clock_getcpuclockid makes it.


def wake_ups(pid):
    threads = os.listdir(f"/proc/{pid}/task")
    return sum(status_field(f"/proc/{pid}/task/{tid}/status", "voluntary_ctxt_switches") for tid in threads)


@contextlib.contextmanager
def trainer(*words, **environment):
    """Its `steps(n)` gives the mean time of that many steps, or with `wait=False` only starts them."""
    command = [sys.executable, "-m", "benchmarks.trainer", *words]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=os.environ | environment) as process:

        def steps(count, wait=True):
            print(count, file=process.stdin, flush=True)
            return float(process.stdout.readline()) if wait else None

        process.steps = steps
        try:
            steps(30)
            yield process
        finally:
            process.kill()
