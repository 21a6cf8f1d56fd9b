"""Following 1,000 threads, beside following 100. Each thread wakes and takes a page fault twice a second."""

import functools
import statistics

from benchmarks.daemons import daemon
from benchmarks.harness import Row, interleave
from benchmarks.subscriber import of_type, watch
from benchmarks.targets import target

ROUNDS, SECONDS = 5, 1.1  # Each window holds one of the follower's checks against /proc, which come a second apart.
FEW, MANY = 100, 1000
EVENTS = ["page-faults", "context-switches"]
# Left to itself the daemon sheds most of 1,000 threads, which `crowd` measures. A named strategy follows them all.
CASES = {
    "per op": ("collectors: {perf: {strategy: inherit, descriptors: 1000000}}", True),
    "per op, by thread": ("collectors: {perf: {strategy: thread}}", True),
    "counted": ("collectors: {perf: {strategy: thread}}", False),
}


def follow(process, pid, threads, per_op):
    seen = watch(process, SECONDS, settle=0.1, pid=pid, events=EVENTS, per_op=per_op)
    assert len({task["key"] for task in of_type(seen.everything, "task")}) == threads
    assert not of_type(seen.everything, "gap"), of_type(seen.everything, "gap")[0]
    return seen.setup, seen.cpu / seen.seconds


def run():
    with target("threads", FEW, 0.5) as few, target("threads", MANY, 0.5) as many:
        for case, (config, per_op) in CASES.items():
            with daemon(config) as process:
                watch(process, 0, settle=0, pid=few, events=EVENTS, per_op=per_op)  # The first one imports modules.
                measure = functools.partial(follow, process, per_op=per_op)
                runs = interleave(
                    ROUNDS, few=functools.partial(measure, few, FEW), many=functools.partial(measure, many, MANY)
                )
            for place, (phase, unit) in enumerate([("setting up", "ms"), ("steady", "ms a second")]):
                small, large = ([each[place] * 1e3 for each in runs[size]] for size in ("few", "many"))
                ratios = [big / little for big, little in zip(large, small, strict=True)]
                detail = f"{statistics.median(large):.1f} {unit}, against {statistics.median(small):.1f}"
                yield Row(f"1,000 threads over 100, {case}: {phase}", ratios, 11, "×", detail)
