"""How often `compare` is right. Each pair is run three times: as it is, as it is again, and with a change."""

import json
import multiprocessing
import os
import random
import sys
from dataclasses import dataclass
from unittest import mock

import profiler_daemon
from benchmarks.daemons import daemon
from benchmarks.harness import share_row
from benchmarks.scorecard import pair_job

PAIRS = 48
ROWS = {"mlp": 384, "transformer": 16, "cnn": 16, "lstm": 16}
STRENGTHS = [0.13, 0.13, 0.2, 0.35, 0.6, 1]
LEAST, TRIES = 0.1, 3


@dataclass
class Pair:
    name: str
    model: str
    rows: int
    threads: int
    has_shapes: bool
    change: str
    strength: float  # What it aims to add to a step. The truth is measured.


def card(seed):
    dice = random.Random(seed)
    hands = (list(ROWS), [1, 1, 2], [False, True], [each.__name__ for each in pair_job.CHANGES], STRENGTHS)
    dealt = [dice.sample(each * (PAIRS // len(each)), PAIRS) for each in hands]
    for index, (model, threads, has_shapes, change, strength) in enumerate(zip(*dealt, strict=True)):
        name = f"pair-{index:02}-{model}-{threads}t-{change}-s{seed}"
        yield Pair(name, model, round(ROWS[model] * dice.uniform(0.7, 1.4)), threads, has_shapes, change, strength)


def _train(pair, is_changed, stem):
    stem.with_suffix(".planted.json").write_text(json.dumps(pair_job.train(pair, is_changed, stem)))


def _record_one(pair, role, folder):
    stem = folder / f"{pair.name}-{role}"
    process = multiprocessing.get_context("fork").Process(target=_train, args=(pair, role == "changed", stem))
    process.start()
    process.join()
    return json.loads(stem.with_suffix(".planted.json").read_text())


def record(pairs, folder):
    folder.mkdir(parents=True, exist_ok=True)
    with daemon() as served, mock.patch.dict(os.environ, PROFILER_DAEMON_SOCKET=served.socket):
        for pair in pairs:
            for role in ("before", "again"):
                _record_one(pair, role, folder)
            for _ in range(TRIES):  # A change that came out under 10% is planted again, larger.
                if (size := _record_one(pair, "changed", folder)["size"]) >= LEAST:
                    break
                pair.strength *= 1.3
            print(f"{pair.name}: +{size:.0%}", file=sys.stderr, flush=True)


def _checks(found, truth):
    first = next((each.name for each in found.differences if each.kind in ("function", "op")), None)
    return {
        "is called slower": found.verdict == "slower",
        "has its function or op first": first is not None and first in truth["names"],
        "is within a quarter of its size": abs(found.change - truth["size"]) <= truth["size"] / 4,
    }


def judge(folder):
    names = sorted(path.name.removesuffix("-changed.planted.json") for path in folder.glob("*-changed.planted.json"))
    checks, same = [], []
    for name in names:
        before, again, changed = (folder / f"{name}-{role}.trace.json.gz" for role in ("before", "again", "changed"))
        truth = json.loads((folder / f"{name}-changed.planted.json").read_text())
        found, unchanged = (profiler_daemon.compare(before, each) for each in (changed, again))
        checks.append(_checks(found, truth))
        same.append(unchanged.verdict == "same")
        if not all(checks[-1].values()):
            print(f"{name}: {found.verdict} {found.change:+.1%}, of {truth['size']:+.1%}", file=sys.stderr)
        if not same[-1]:
            print(f"{name}, unchanged: {unchanged.verdict} {unchanged.change:+.1%}", file=sys.stderr)
    if not names:
        raise SystemExit(f"{folder} holds no pair. Make some with `python -m benchmarks.scorecard record-pairs`.")
    yield share_row("Compare: a slowdown of 10% or more passes all three", [all(each.values()) for each in checks])
    for check in checks[0]:
        yield share_row(f"  It {check}", [each[check] for each in checks], None)
    yield share_row("Compare: two runs of the same code are the same", same)
