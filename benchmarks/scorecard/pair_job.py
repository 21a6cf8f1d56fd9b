"""One run of a pair for `compare`: an ordinary training loop, with or without a change that slows each step."""

import collections
import json
import statistics
import subprocess
import time

import torch

import profiler_daemon
from benchmarks.scorecard import models
from benchmarks.scorecard.fault import timed

STEPS, WARM_UP = 30, 8
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "the", "lazy", "dog"] * 5
SCORES = torch.rand(200_000, generator=torch.Generator().manual_seed(0))


def wait_for_logger(size):
    time.sleep(size * 1e-5)


def count_words(size):
    for _ in range(size):
        collections.Counter(word.upper() for word in WORDS)


def encode_metrics(size):
    json.dumps([{"loss": each / 7} for each in range(size)], indent=1)


def run_tool(size):
    subprocess.run(["sleep", f"{size * 1e-5:.5f}"], check=True)


def rank_scores(size):
    SCORES[:size].sort()


def square_weights(size):
    """More calls of an op that every model here has."""
    weights = SCORES[:16384].view(128, 128)
    for _ in range(size):
        torch.mm(weights, weights)


# Each change, with the op that may be named in place of its function.
CHANGES = {
    wait_for_logger: None,
    count_words: None,
    encode_metrics: None,
    run_tool: None,
    rank_scores: "aten::sort",
    square_weights: "aten::mm",
}


def train(pair, is_changed, stem):
    torch.manual_seed(0)
    torch.set_num_threads(pair.threads)
    model, row = getattr(models, pair.model)()
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(pair.rows, *row)
    change, size = next(each for each in CHANGES if each.__name__ == pair.change), 0

    def step(size):
        """The time of the change, and of the rest."""
        start = time.perf_counter()
        piece = timed(change, size) if size else 0
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        return piece, time.perf_counter() - start - piece

    usual = statistics.median(step(0)[1] for _ in range(WARM_UP))
    if is_changed:
        size = 100
        for _ in range(4):
            size = max(1, round(size * pair.strength * usual / min(timed(change, size) for _ in range(2))))
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=STEPS, repeat=1)
    with profiler_daemon.profile(schedule=schedule, record_shapes=pair.has_shapes) as prof:
        times = []
        for _ in range(STEPS + 1):
            times.append(step(size))
            prof.step()
    prof.export_chrome_trace(stem.with_suffix(".trace.json.gz"))
    if not is_changed:
        return None
    # A change also slows the rest of its step, as a fork does. Steps with and without it, in turns, say how much.
    with profiler_daemon.profile(record_shapes=pair.has_shapes):
        indirect = statistics.median(step(size)[1] / step(0)[1] for _ in range(STEPS))
    pieces, rest = map(sum, zip(*times[1:], strict=True))
    return {"size": (1 + pieces / rest) * indirect - 1, "names": [pair.change, CHANGES[change]]}
