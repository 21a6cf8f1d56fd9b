"""Ten minutes of 64 clients at once, with targets, attached jobs, reloads and scrapes. Nothing may pile up.

Everything is on: eight stand-in GPUs, eBPF, stacks, the journal, /metrics, and rules that fire.
"""

import collections
import contextlib
import http.client
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from unittest import mock

import msgpack
import psutil

from benchmarks.daemons import daemon, resident_megabytes
from benchmarks.harness import Row
from profiler_daemon.client.connection import fetch_status
from tests.support.nvml import StandIn, build

MINUTES, CLIENTS, TARGETS, JOBS = 10, 64, 8, 4
# The limits are low, so that history fills early and old captures are removed.
COMMON = """\
kineto: {enabled: false}
history: {memory: 1MB}
journal: {disk_per_user: 1MB}
prometheus: {listen: "ADDRESS"}
triggers:
  - {name: slow, when: {step_slower_than: 5x}, save: {history: 10s, steps: 3}, cooldown: 10s, quota: 4MB}
  - {name: stuck, when: {no_step_for: 4s}, save: {history: 10s}, cooldown: 10s, quota: 1MB}
  - {name: hot, when: {series: gpu_temperature_celsius, above: 1}, save: {history: 5s}, cooldown: 10s, quota: 1MB}
"""
CONFIGS = [
    COMMON + "collectors: {host: {interval: 100ms}}",
    COMMON + "collectors: {host: {interval: 90ms}, cgroup: {enabled: false}, perf: {strategy: thread}}",
    "history: {memory: 1}",
    COMMON + "collectors: {host: {interval: 100ms}, process: {isolate: true}, perf: {strategy: cpu}}",
]
JOB = """\
import os, sys, time, profiler_daemon
profiler_daemon.attach()
for step in range(120):
    time.sleep(1 if step == 40 else 0.05)
    profiler_daemon.step()
exec(sys.argv[1])
"""
ENDINGS = ["", "raise ValueError", "os.kill(os.getpid(), 9)", "time.sleep(8)"]
ANSWERS = ("end", "error", "status")
TARGET = """\
import threading, time
while True:
    threading.Thread(target=bytearray, args=(1 << 18,)).start()
    time.sleep(0.2)
"""


def visit(path, chance, pid):
    """One client's life. Returns the type of the last record that it read."""
    follow = {"type": "subscribe", "pid": pid, "interval": 500_000_000}
    request = chance.choice(
        [follow, follow, follow | {"per_op": False, "thread_times": True}, {"type": "subscribe"}] * 3
        + [{"type": "status"}, {"type": "history", "last": 10**10}, {"type": "subscribe", "pid": "garbage"}]
        + [{"type": "journal"}, {"type": "stacks"}, {"type": "captures"}, {"type": "trace", "pid": pid}]
    )
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        connection.settimeout(30)
        connection.sendall(msgpack.packb({"type": "hello", "version": 1}) + msgpack.packb(request))
        if request["type"] == "subscribe" and request.get("pid") != "garbage":
            time.sleep(chance.uniform(1, 6))
            if chance.random() < 0.3:
                return "left without reading"
            with contextlib.suppress(ConnectionError):
                connection.sendall(msgpack.packb({"type": "stop"}))
        with connection.makefile("rb", buffering=0) as stream:
            return next(r["type"] for r in msgpack.Unpacker(stream) if r["type"] in ANSWERS)


def scrape(address):
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=30)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read()
    has_all = b"\nprofiler_daemon_gpu_power_watts" in text and b"\nprofiler_daemon_job_step_seconds" in text
    return "scraped GPUs and jobs" if has_all else "scraped"


def run_job(path, chance):
    """An attached job that has one slow step, and then ends in one of four ways."""
    environment = os.environ | {"PROFILER_DAEMON_SOCKET": path, "SLURM_JOB_ID": str(chance.randrange(10**6))}
    command = [sys.executable, "-c", JOB, chance.choice(ENDINGS)]
    return f"job ended with {subprocess.run(command, env=environment, stderr=subprocess.DEVNULL).returncode}"


def churn(served, configs, address, seed, outcomes, seconds=60):
    end = time.monotonic() + seconds
    targets = [subprocess.Popen([sys.executable, "-Sc", TARGET]) for _ in range(TARGETS)]
    actors = [lambda chance: visit(served.socket, chance, chance.choice(targets).pid)] * CLIENTS
    actors += [lambda chance: run_job(served.socket, chance)] * JOBS
    actors.append(lambda _: time.sleep(1) or scrape(address))

    def repeat(act, chance):
        while time.monotonic() < end:
            try:
                outcomes.append(act(chance))
            except (OSError, StopIteration, http.client.HTTPException) as error:
                outcomes.append(f"FAILED {error!r}")

    threads = [
        threading.Thread(target=repeat, args=(act, random.Random(f"{seed} {n}"))) for n, act in enumerate(actors)
    ]
    for thread in threads:
        thread.start()
    for turn in range(1, seconds + 1):
        time.sleep(1)
        targets.append(subprocess.Popen([sys.executable, "-Sc", TARGET]))
        with targets.pop(0) as old:
            old.kill()
        if turn % 3 == 0:  # The last of a minute is the first config again.
            served.config.write_text(configs[turn // 3 % len(configs)])
            served.send_signal(signal.SIGHUP)
    for thread in threads:
        thread.join()
    for target in targets:
        with target:
            target.kill()


def at_rest(pid):
    """Descriptors, threads and child processes: the least of several looks, since a rule may be saving."""
    process = psutil.Process(pid)
    looks = [time.sleep(0.1) or (process.num_fds(), process.num_threads(), len(process.children())) for _ in range(30)]
    return tuple(map(min, zip(*looks, strict=True)))


def run():
    outcomes, held, memory, child_memory = [], [], [], []
    with contextlib.ExitStack() as stack:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = probe.getsockname()
        configs = [each.replace("ADDRESS", "{}:{}".format(*address)) for each in CONFIGS]
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        with mock.patch.dict(os.environ, StandIn(build(folder), folder, gpus=8).environment):
            served = stack.enter_context(daemon(configs[0]))
        for minute in range(MINUTES):
            churn(served, configs, address, minute, outcomes)
            held.append(at_rest(served.pid))
            memory.append(resident_megabytes(served.pid))
            child_memory.append(sum(resident_megabytes(each.pid) for each in psutil.Process(served.pid).children()))
        log, status = served.log.read_text(), fetch_status(served.socket)
        has_journal = any(served.log.parent.glob("journal/*.sqlite"))
    counts = collections.Counter(outcomes)
    saved = {rule["name"]: log.count(f"trigger {rule['name']} saved") for rule in status["triggers"]}
    states = {name: status["collectors"][name]["state"] for name in ("nvidia", "ebpf")}
    assert all(saved.values()) and set(states.values()) == {"ok"}, (saved, states, log[-2000:])
    assert has_journal and counts["scraped GPUs and jobs"], counts
    failures = sum(count for outcome, count in counts.items() if "FAILED" in outcome) + log.count("Traceback")
    detail = f"{dict(counts)}; {log.count('reloaded')} reloads; rules saved {saved}"
    yield Row("Soak: clients left unanswered, and tracebacks in the log", [failures], 0, detail=detail)
    for name, each in zip(("descriptors", "threads", "child processes"), zip(*held, strict=True), strict=True):
        yield Row(f"Soak: {name} gained", [max(each) - each[0]], 0, detail=f"Each minute: {list(each)}")
    for name, each in (("memory", memory), ("the GPU collector's memory", child_memory)):
        growth, detail = 100 * (max(each[2:]) / each[2] - 1), " ".join(f"{mb:.1f}" for mb in each)
        yield Row(f"Soak: {name} gained after the third minute", [growth], 5, "%", detail)
