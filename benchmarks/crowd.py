"""A job with 2,000 threads that wake and fault: its pace under each profiler, and `status` while it is followed."""

import contextlib
import functools
import json
import math
import os
import select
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
    """On two cores, such a job can fall behind for good with no profiler: its threads then only queue for the GIL.

    One that does so before it enters the profiler is started again, and counted. One that does so inside is a miss.
    """
    command = [sys.executable, "-m", "benchmarks.crowd_job", profiler, str(threads)]
    for stalled_alone in range(5):
        with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, bufsize=0) as process:
            try:
                if select.select([process.stdout], [], [], _PATIENCE)[0] and process.stdout.readline():
                    is_in_time = select.select([process.stdout], [], [], _PATIENCE)[0]
                    stalled = {"op": math.inf, "entering": math.inf}
                    found = json.loads(process.stdout.readline()) if is_in_time else stalled
                    return found | {"stalled_alone": stalled_alone}
            finally:
                process.kill()
    raise SystemExit("the job stalls with no profiler. Run this on an idle machine.")


def paces():
    with daemon() as service:
        where = {"private daemon": {}, "service": {"PROFILER_DAEMON_SOCKET": service.socket}}
        for environment in where.values():
            job("ours", 0, **environment)  # eBPF's program is compiled once, and then cached.
        ours = {name: functools.partial(job, "ours", **environment) for name, environment in where.items()}
        runs = interleave(ROUNDS, torch=functools.partial(job, "torch"), **ours)
    for name in where:
        assert all(each.get("was_counted", True) for each in runs[name]), runs[name]
        mine, theirs = (
            {key: statistics.median(each[key] for each in runs[which]) for key in ("op", "entering")}
            for which in (name, "torch")
        )
        ratios = [one["op"] / theirs["op"] for one in runs[name]]
        stalled = sum(each["stalled_alone"] for each in (*runs[name], *runs["torch"]))
        detail = f"{mine['op'] * 1e3:.0f} ms, against {theirs['op'] * 1e3:.0f}. {stalled} jobs stalled before entering"
        yield Row(f"an op beside 2,000 threads, over torch's: {name}", ratios, 1.2, "×", detail)
        delays = [one["entering"] - theirs["entering"] for one in runs[name]]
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
