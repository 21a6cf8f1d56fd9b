"""Switch records from the rings to a client, beside `perf script` decoding the same job's from a file."""

import contextlib
import os
import statistics
import subprocess
import tempfile

from benchmarks.daemons import daemon
from benchmarks.harness import Row, interleave
from benchmarks.subscriber import find_perf, of_type, watch
from benchmarks.targets import target
from profiler_daemon.records import THREAD_STATE

ROUNDS, SECONDS = 5, 2
RATE = 200_000
STRATEGIES = ["inherit", "cpu", "thread"]
SMALL = "cpu, with rings as small as on 224 CPUs"


def ours(process, strategy):
    """Records for each CPU second, records for each second, and how many were lost."""
    with target("switches", 1.05 * RATE) as pid:
        seen = watch(process, SECONDS, pid=pid, events=["context-switches"])
    assert {note["strategy"] for note in of_type(seen.everything, "note")} == {strategy}, "run it as root"
    states = {each["id"] for each in of_type(seen.everything, "series") if each["name"] == THREAD_STATE}
    count = sum(each["rows"] for each in of_type(seen.records, "samples") if each["series"] in states)
    return count / seen.cpu, count / seen.seconds, sum(gap.get("count", 1) for gap in of_type(seen.everything, "gap"))


def record(path, seconds):
    """The command that prints what was recorded, and its number of records."""
    with target("switches", 1.05 * RATE) as pid:
        command = [find_perf(), "record", "--switch-events", "-e", "dummy", "-m", "8M", "-N", "-o", path]
        subprocess.run([*command, "-p", str(pid), "sleep", str(seconds)], check=True, capture_output=True)
    script = [find_perf(), "script", "--show-switch-events", "-F", "tid,time", "-i", path]
    return script, subprocess.run(script, check=True, capture_output=True).stdout.count(b"PERF_RECORD_SWITCH")


def cpu_of(command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime


def run():
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        # The short file takes perf's start out of its rate.
        (long, many), (short, few) = record(f"{folder}/long", 2 * SECONDS), record(f"{folder}/short", 0.01)
        measures = {"perf": lambda: (many - few) / (cpu_of(long) - cpu_of(short))}
        for name in STRATEGIES:
            process = stack.enter_context(daemon(f"collectors: {{perf: {{strategy: {name}}}}}"))
            measures[name] = lambda process=process, name=name: ours(process, name)
        memory = 128 * os.cpu_count() * 1024 // 224
        small = stack.enter_context(daemon(f"collectors: {{perf: {{strategy: cpu, ring_memory: {memory}KB}}}}"))
        measures[SMALL] = lambda: ours(small, "cpu")
        runs = interleave(ROUNDS, **measures)
    paces, losses = [], []
    for name in (*STRATEGIES, SMALL):
        rates, pace, lost = zip(*runs[name], strict=True)
        paces, losses = [*paces, *pace], [*losses, *lost]
        ratios = [mine / perf for mine, perf in zip(rates, runs["perf"], strict=True)]
        mine, perf = statistics.median(rates) / 1e6, statistics.median(runs["perf"]) / 1e6
        detail = f"{mine:.1f} million for each CPU second, against {perf:.2f} million"
        detail += f". The median is {statistics.median(ratios):.3g}, and the best {max(ratios):.3g}"
        title = f"Ring records ({name}): the worst rate over perf script's"
        yield Row(title, [min(ratios)], None if name == SMALL else 4, "×", detail, True)
    yield Row("The same: thousands delivered a second", [pace / 1e3 for pace in paces], RATE / 1e3, at_least=True)
    yield Row("The same: records lost in all rounds", [sum(losses)], 0)
