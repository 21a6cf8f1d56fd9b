"""A job with 2,000 threads that wake and fault: its pace under each profiler, and `status` while it is followed."""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import time

from benchmarks.daemons import daemon
from benchmarks.harness import Row, interleave
from benchmarks.targets import target
from profiler_daemon.client.connection import Connection, QuietDaemonError, fetch_status

ROUNDS, THREADS = 5, 2000
_PATIENCE = 20
# A named strategy sheds nothing, so it opens and closes 6,000 events with a ring each. The limit is for the default.
STATUS_CASES = {"shed": ("", 50), "all followed": ("collectors: {perf: {strategy: thread}}", None)}


def job(profiler, threads=THREADS, **environment):
    command = [sys.executable, "-m", "benchmarks.crowd_job", profiler, str(threads)]
    return json.loads(subprocess.check_output(command, env=os.environ | environment, timeout=120))


def paces():
    with daemon() as service:
        where = {"private daemon": {}, "service": {"PROFILER_DAEMON_SOCKET": service.socket}}
        for environment in where.values():
            job("ours", 0, **environment)  # eBPF's program is compiled once, and then cached.
        ours = {name: functools.partial(job, "ours", **environment) for name, environment in where.items()}
        runs = interleave(ROUNDS, torch=functools.partial(job, "torch"), **ours)
    for name in where:
        assert all(each["was_counted"] for each in runs[name]), runs[name]
        pairs = list(zip(runs[name], runs["torch"], strict=True))
        mine, theirs = (
            {key: statistics.median(each[key] for each in runs[which]) for key in ("op", "entering")}
            for which in (name, "torch")
        )
        ratios = [one["op"] / other["op"] for one, other in pairs]
        detail = f"{mine['op'] * 1e3:.0f} ms, against {theirs['op'] * 1e3:.0f}"
        yield Row(f"an op beside 2,000 threads, over torch's: {name}", ratios, 1.2, "×", detail)
        delays = [one["entering"] - other["entering"] for one, other in pairs]
        detail = f"{mine['entering']:.2f} s, against {theirs['entering']:.2f}"
        yield Row(f"entering, less torch's: {name}", delays, 1, " s", detail)


def answer_times(path, pid):
    """Of `status`, asked every 5 ms from before a subscription opens until after it has closed."""
    times = []

    def ask_until(kind):
        while True:
            start = time.monotonic()
            fetch_status(path)
            times.append(time.monotonic() - start)
            with contextlib.suppress(QuietDaemonError):
                while subscription.receive(0)["type"] != kind:
                    pass
                return
            time.sleep(0.005)

    with contextlib.closing(Connection(path, _PATIENCE)) as subscription:
        subscription.send({"type": "subscribe", "pid": pid})
        ask_until("subscribed")
        subscription.send({"type": "stop"})
        ask_until("end")
    return times


def answers():
    with target("threads", THREADS, 0.5) as pid:
        for case, (config, limit) in STATUS_CASES.items():
            with daemon(config) as service:
                fetch_status(service.socket)  # The first waits for each collector's first reading.
                rounds = [answer_times(service.socket, pid) for _ in range(ROUNDS)]
            usual = statistics.median(each for times in rounds for each in times)
            detail = f"of {sum(map(len, rounds))} answers, whose median is {usual * 1e3:.1f} ms"
            slowest = [max(times) * 1e3 for times in rounds]
            yield Row(f"slowest `status` while it is opened and closed: {case}", slowest, limit, " ms", detail)


def run():
    yield from paces()
    yield from answers()
