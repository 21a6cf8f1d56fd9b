"""Traces of many ranks, made by playing one step's launches again and again with one change.

Each rank has a main stream and one for collectives. A collective ends for all when the last has joined it, the
optimizer's kernels wait for it, and the host then reads the loss.
"""

import gzip
import json
from typing import NamedTuple

import numpy as np

from support.traces import op


class Launch(NamedTuple):
    at: float  # From the start of the step.
    name: str
    length: float


class Step(NamedTuple):
    launches: list[Launch]
    optimizer: tuple[float, float]


def made_up_step():
    kernels = [Launch(20 + 100 * index, f"kernel_{index % 7}", 900.0) for index in range(100)]
    update = [Launch(10_200 + 20 * index, "update", 300.0) for index in range(5)]
    return Step([*kernels, Launch(10_050, "ncclDevKernel_AllReduce", 3000), *update], (10_150, 10_400))


def first_step_of(path):
    """A job of one rank launches nothing for its all-reduces, so there each gets a kernel of half a millisecond."""
    events = [each for each in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if each["ph"] == "X"]
    ranges = sorted((each for each in events if each["cat"] == "user_annotation"), key=lambda each: each["ts"])
    step, update = (
        next(each for each in ranges if each["name"].startswith(name)) for name in ("ProfilerStep", "Optimizer.step")
    )
    calls = {
        each["args"]["correlation"]: each["ts"] for each in events if each["cat"] in ("cuda_runtime", "cuda_driver")
    }
    launches = [
        Launch(calls.get(each["args"]["correlation"], 0) - step["ts"], each["name"], each["dur"])
        for each in events
        if each["cat"] == "kernel"
    ]
    if not any("nccl" in each.name for each in launches):
        reduces = (each["ts"] - step["ts"] for each in ranges if each["name"] == "nccl:all_reduce")
        launches += [Launch(at, "ncclDevKernel_AllReduce", 500) for at in reduces]
    start = update["ts"] - step["ts"]
    return Step(
        sorted(each for each in launches if 0 < each.at < start + update["dur"]), (start, start + update["dur"])
    )


def replay(folder, step, ranks=4, steps=11, scale=None, stall=None, rename=None, marks=True, seed=0):
    """`scale(rank, number)` stretches kernels, and `stall(rank, number)` holds the host up after it has read the loss.

    `rename(rank, name)` gives a kernel's name. Without `marks`, only the optimizer's range says where a step ends.
    """
    random, events, ids = np.random.default_rng(seed), [[] for _ in range(ranks)], iter(range(1, 1 << 30))
    now = 1e6 + random.uniform(0, 500, ranks)
    main, side, speeds = now.copy(), now.copy(), random.uniform(0.98, 1.02, ranks)

    def add(name, starts, lengths, **more):
        for rank, (start, length) in enumerate(
            zip(starts.tolist(), np.broadcast_to(lengths, ranks).tolist(), strict=True)
        ):
            shown = rename(rank, name) if rename and more.get("cat") == "kernel" and "nccl" not in name else name
            events[rank].append(op(shown, round(start, 3), round(length, 3), **more))

    for number in range(1, steps + 1):
        factors = (
            speeds * random.uniform(0.99, 1.01, ranks) * [scale(rank, number) if scale else 1 for rank in range(ranks)]
        )
        for launch in step.launches:
            called, of_launch = now + launch.at, {"correlation": next(ids)}
            add("cudaLaunchKernel", called, 2, cat="cuda_runtime", **of_launch)
            if "nccl" in launch.name:
                starts = np.max([called + 6, main, side], axis=0) + 1
                side = np.full(ranks, starts.max() + launch.length)
                add(launch.name, starts, side - starts, cat="kernel", pid=0, tid=20, **of_launch)
            else:
                starts = np.max([called + 6, main, side * (launch.at > step.optimizer[0])], axis=0) + 1
                main = starts + launch.length * factors
                add(launch.name, starts, main - starts, cat="kernel", pid=0, tid=7, **of_launch)
        add("Optimizer.step#SGD.step", now + step.optimizer[0], np.diff(step.optimizer), cat="user_annotation")
        called, of_launch = now + step.optimizer[1] + 10, {"correlation": next(ids)}
        main = np.maximum(main, called + 10) + 3
        add("aten::item", called - 2, main - called + 10)
        add("cudaMemcpyAsync", called, main - called + 5, cat="cuda_runtime", **of_launch)
        add("Memcpy DtoH (Device -> Pageable)", main - 2, 2, cat="gpu_memcpy", pid=0, tid=7, bytes=4, **of_launch)
        ends = main + 20 + [stall(rank, number) if stall else 0 for rank in range(ranks)]
        if marks:
            add(f"ProfilerStep#{number}", now, ends - now, cat="user_annotation")
        now = ends + 1
    for rank, own in enumerate(events):
        about = {"backend": "nccl", "rank": rank, "world_size": ranks}
        (folder / f"rank{rank}.json").write_text(json.dumps({"distributedInfo": about, "traceEvents": own}))
    return folder
