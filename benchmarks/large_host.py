"""A simulated host of 224 CPUs, with 8 attached ranks and 64 workers: the daemon at rest, and captures of all ranks."""

import collections
import contextlib
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks.daemons import cpu_seconds, listens, resident_megabytes, started
from benchmarks.harness import Row
from benchmarks.large_host_job import PAGES
from profiler_daemon import systemd
from profiler_daemon.client.connection import fetch_status
from profiler_daemon.units import GIB, MIB

CPUS, RANKS, WORKERS, BYSTANDERS = 224, 8, 8, 400
ROUNDS, SECONDS, CAPTURES = 4, 10, 3
JOB = "4242"
_STRAY_FAULTS = 16  # The profiler's own, inside the op.
_SHOWN = {"cpu": "/sys/devices/system/cpu", "stat": "/proc/stat", "cpuinfo": "/proc/cpuinfo"}


def write_host(folder):
    """The files that grow with the number of CPUs."""
    total, first, *rest = Path("/proc/stat").read_text().splitlines()
    each = [f"cpu{cpu} {first.partition(' ')[2]}" for cpu in range(CPUS)]
    about = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].partition("\n")[2]
    files = {
        "stat": "\n".join([total, *each, *(line for line in rest if not line.startswith("cpu"))]),
        "cpuinfo": "\n".join(f"processor\t: {cpu}\n{about}\n" for cpu in range(CPUS)),
        **{f"cpu/{name}": f"0-{CPUS - 1}" for name in ("online", "possible", "present")},
    }
    for cpu in range(CPUS):
        files |= {f"cpu/cpufreq/policy{cpu}/scaling_{name}_freq": "2000000" for name in ("cur", "min", "max")}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def unit_settings():
    """The unit's capabilities, and its limits on descriptors and locked memory, or ours where those are lower."""
    unit = dict(re.findall(r"(?m)^(\w+)=(.*)", Path(systemd.__file__).with_name("profiler-daemon.service").read_text()))
    limits = {
        resource.RLIMIT_NOFILE: int(unit["LimitNOFILE"]),
        resource.RLIMIT_MEMLOCK: int(unit["LimitMEMLOCK"].removesuffix("G")) * GIB,
    }
    for kind, limit in limits.items():
        try:
            resource.setrlimit(kind, (limit, limit))
        except ValueError:  # Raising it takes CAP_SYS_RESOURCE.
            limits[kind] = resource.getrlimit(kind)[1]
    return unit["CapabilityBoundingSet"].lower().replace("cap_", "+").split(), *limits.values()


@contextlib.contextmanager
def large_daemon(folder):
    write_host(folder)
    capabilities, descriptors, locked = unit_settings()
    path, config = str(folder / "daemon.sock"), folder / "config.yaml"
    config.write_text(f"kineto: {{socket_dir: {folder}/kineto}}")
    mounts = "".join(f'mount --bind "$0/{name}" {place} && ' for name, place in _SHOWN.items())
    command = ["unshare", "--mount", "sh", "-c", f'{mounts} exec "$@"', folder]
    command += ["prlimit", f"--nofile={descriptors}", f"--memlock={locked}"]
    command += ["setpriv", f"--bounding-set=-all,{','.join(capabilities)}"]
    command += [sys.executable, "-m", "benchmarks.large_host_daemon", "serve", "--config", config, "--socket", path]
    options = {"env": os.environ | {"STATE_DIRECTORY": str(folder)}}
    with (
        open(folder / "log", "w") as log,
        started(command, lambda: listens(socket.AF_UNIX, path), stderr=log, **options) as process,
    ):
        process.socket, process.limits = path, f"{descriptors:,} descriptors and {locked / MIB:,.0f} MiB locked"
        yield process


@contextlib.contextmanager
def process_group(command, **environment):
    with subprocess.Popen(command, env=os.environ | environment, start_new_session=True) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def large_host():
    """The daemon, the ranks' watchers, and a folder."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        served = stack.enter_context(large_daemon(folder))
        stack.enter_context(process_group(["sh", "-c", f"for _ in $(seq {BYSTANDERS}); do sleep 3600 & done; wait"]))
        command = [sys.executable, "-m", "benchmarks.large_host_job", str(WORKERS)]
        identity = {"PROFILER_DAEMON_SOCKET": served.socket, "SLURM_JOB_ID": JOB}
        ranks = [stack.enter_context(process_group(command, RANK=str(rank), **identity)) for rank in range(RANKS)]
        while sum(job.get("step", 0) > 40 for job in fetch_status(served.socket)["jobs"]) < RANKS:
            assert all(rank.poll() is None for rank in ranks), "a rank has ended"
            time.sleep(1)
        watchers = [each.pid for each in psutil.process_iter(["cmdline"]) if _is_watcher(each.info["cmdline"], ranks)]
        assert len(watchers) == RANKS, watchers
        yield served, watchers, folder


def _is_watcher(words, ranks):
    return "stacks.watcher" in " ".join(words or ()) and any(str(rank.pid) in words for rank in ranks)


def at_rest(served, watchers):
    def share():
        before, start = [cpu_seconds(pid) for pid in (served.pid, *watchers)], time.monotonic()
        time.sleep(SECONDS)
        used = [cpu_seconds(pid) - was for pid, was in zip((served.pid, *watchers), before, strict=True)]
        return 100 * used[0] / (time.monotonic() - start), 100 * sum(used[1:]) / (time.monotonic() - start)

    own, theirs = zip(*(share() for _ in range(ROUNDS)), strict=True)
    resident, status = resident_megabytes(served.pid), fetch_status(served.socket)
    assert not psutil.Process(served.pid).children(), "the daemon has a child, which is not counted"
    assert not status["collectors"]["perf"]["unavailable"], status["collectors"]["perf"]
    assert len(status["busy"]) == 16, "history does not follow the busiest workers"
    history = status["history"]
    full = min(history["bytes"] * history["duration_ns"] / history["span_ns"], history["memory_bytes"])
    yield Row("224 CPUs at rest: the daemon's share of a core", own, 1, "%")
    detail = (
        f"{resident:.1f} MB now, of which {history['bytes'] / 1e6:.1f} is history. That will grow to {full / 1e6:.1f}"
    )
    yield Row(
        "The same: its memory once history is full", [resident + (full - history["bytes"]) / 1e6], 60, " MB", detail
    )
    yield Row("The same: the eight ranks' watchers, together", theirs, unit="%")
    private = sum(psutil.Process(pid).memory_full_info().pss for pid in watchers)
    yield Row("The same: their memory, with shared pages counted once", [private / 1e6], unit=" MB")


@contextlib.contextmanager
def peak_descriptors(pid):
    counts, done = [], threading.Event()

    def count():
        while not done.wait(0.5):
            counts.append(len(os.listdir(f"/proc/{pid}/fd")))

    threading.Thread(target=count, daemon=True).start()
    try:
        yield counts
    finally:
        done.set()


def capture(served, folder):
    """Seconds from the command's start until the last rank's first op, and what the traces say was lost."""
    words = ["trace", "--socket", served.socket, "--job", JOB, "--duration", "3s", "--json", "-o", folder / "traces"]
    start, begun, lost = time.time_ns(), [], collections.Counter()
    done = subprocess.run([sys.executable, "-m", "profiler_daemon", *words], capture_output=True, check=True)
    targets = json.loads(done.stdout)["targets"]
    assert len(targets) == RANKS, targets
    for target in targets:
        trace = json.loads(Path(target["file"]).read_bytes())
        assert trace["profilerDaemon"]["strategy"] == "cpu", trace["profilerDaemon"]
        first = min(each["ts"] for each in trace["traceEvents"] if each.get("cat") in ("cpu_op", "user_annotation"))
        begun.append((trace["baseTimeNanoseconds"] - start) / 1e9 + first / 1e6)
        faults = [each["args"].get("page-faults") for each in trace["traceEvents"] if each.get("name") == "touch"]
        assert len(faults) > 5, faults
        lost["ops with a wrong count"] += sum(not PAGES <= (each or 0) <= PAGES + _STRAY_FAULTS for each in faults)
        lost.update(trace["profilerDaemon"]["lost"])
    return max(begun), lost


def captures(served, folder):
    with peak_descriptors(served.pid) as counts:
        before = cpu_seconds(served.pid)
        starts, losses = zip(*(capture(served, folder) for _ in range(CAPTURES)), strict=True)
        used = (cpu_seconds(served.pid) - before) / CAPTURES
    lost = sum(losses, collections.Counter())
    detail = (
        f"{', '.join(f'{each:.2f}' for each in starts)} s in turn. Each 3 s capture took the daemon {used:.2f} s of CPU"
    )
    yield Row("224 CPUs: from `trace` until all ranks capture, at worst", [max(starts)], 2, " s", detail)
    detail = f"{dict(lost) or 'None'}. It held up to {max(counts):,} descriptors, under limits of {served.limits}"
    yield Row("The same: records lost, and planted faults miscounted", [lost.total()], 0, detail=detail)


def run():
    if os.geteuid():
        raise SystemExit("the benchmark `large_host` needs root.")
    with large_host() as (served, watchers, folder):
        yield from at_rest(served, watchers)
        yield from captures(served, folder)
        assert "Traceback" not in (log := (folder / "log").read_text()), log
