"""Which runs a seed gives."""

import os
import random
from dataclasses import dataclass, field
from typing import NamedTuple

STEPS = range(1, 31)  # Step 0 warms up.
MODELS = ["mlp", "transformer", "cnn", "lstm"]
TRACES = ["schedule"] * 4 + ["optimizer"]
SOURCES = [*TRACES, "attached"]
# What a fault aims to add to a step, as a share of it. The judge goes by what the job measured.
MILD = [(0.12, 0.18), (0.22, 0.45)]
STRONG = [(0.55, 0.75), (0.75, 0.95), (1.1, 1.5), (1.5, 1.9), (2.2, 3.5)]


class Kind(NamedTuple):
    """The forms in which one fault is planted. Each of `strengths` gives a run."""

    strengths: list[tuple[float, float]]
    variants: tuple[str, ...] = ("",)
    patterns: tuple[str, ...] = ("block", "block", "every")  # Or "few": three steps that are apart.
    sources: list[str] = SOURCES


def _in_code(strengths, variants=("",), patterns=("block", "few", "every")):
    """A recording has no stacks and no ops."""
    return Kind(strengths, variants, patterns, TRACES)


ALL = MILD * 2 + STRONG
OUTSIDE_CODE = {
    "cpu_contention": Kind(ALL),
    "cpu_throttling": Kind(ALL, ("100ms", "100ms", "20ms")),
    "page_faults": Kind(ALL),
    "dataloader_wait": Kind(ALL),
    "dataloader_cpu": Kind(ALL),
    "python_gc": Kind(ALL),
    "disk_io": Kind(ALL, ("fsync", "direct")),
    "more_work": Kind(ALL, ("shapes", "plain"), ("block",), TRACES),
    "gpu_throttling": Kind(ALL, ("thermal", "power_cap"), ("block",)),
    # A compilation takes as long as it takes.
    "xla_compile": Kind(STRONG[:2], patterns=("few",), sources=SOURCES[3:]),
    "torch_compile": Kind(STRONG, ("eager", "aot_eager"), ("few", "few", "block", "every"), TRACES),
}
IN_CODE = {
    "python_code": _in_code(ALL, ("count_words", "encode_metrics", "sort_scores", "rescan_history")),
    "blocking_call": _in_code(ALL, ("ask_server", "await_writer", "run_tool", "poll_file")),
    "gil_contention": _in_code(ALL),
    "checkpoint": _in_code(ALL),
    "slower_op": _in_code(ALL, ("shapes", "plain"), ("block",)),
    # These cannot be made mild.
    "evaluation": _in_code(STRONG[1:], ("no_grad", "inference", "grad"), ("block", "few")),
    "dataloader_restart": _in_code(STRONG[:3], ("1", "2"), ("block", "few")),
    "cpu_affinity": _in_code(STRONG[:3], patterns=("every", "every", "block")),
    "debug_mode": _in_code(STRONG[:3], patterns=("every",)),
    "oversubscribed": _in_code(STRONG[:2], patterns=("every",)),
}
KINDS = OUTSIDE_CODE | IN_CODE
CAUSE_OF = {"oversubscribed": "cpu_contention"}
DISTINCT_PAIRS = [
    ("python_gc", "page_faults"),
    ("cpu_contention", "python_gc"),
    ("cpu_throttling", "page_faults"),
    ("dataloader_wait", "python_gc"),
    ("disk_io", "page_faults"),
    ("dataloader_cpu", "disk_io"),
]
# They look alike, or one takes time from the other, as a wait leaves a quota unspent.
HIDING_PAIRS = [
    ("cpu_throttling", "cpu_contention"),
    ("python_gc", "python_code"),
    ("page_faults", "slower_op"),
    ("dataloader_wait", "cpu_contention"),
    ("cpu_throttling", "blocking_call"),
    ("disk_io", "blocking_call"),
    ("gil_contention", "python_code"),
] * 2
# Each is planted on one of two ranks.
STRAGGLERS = ["python_code", "blocking_call", "python_gc", "cpu_contention", "cpu_throttling", "dataloader_wait"]
STRAGGLER_STRENGTHS = MILD * 3 + STRONG * 2 + STRONG[:2]
HEALTHY, HEALTHY_RANKS = 32, 6


@dataclass
class Plant:
    cause: str
    variant: str
    strength: float  # The share of a step that it aims to add.
    steps: list[int]

    @property
    def every_step(self):
        return len(self.steps) == len(STEPS)


@dataclass
class Run:
    name: str
    model: str
    seconds: float  # What a healthy step aims at.
    threads: int
    source: str  # "schedule", "optimizer" or "attached".
    loader: bool = False
    plants: list[Plant] = field(default_factory=list)
    ranks: int = 1
    planted_rank: int = 0

    @classmethod
    def from_json(cls, fields):
        return cls(**fields | {"plants": [Plant(**each) for each in fields["plants"]]})


class _Planner:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)

    def _spread(self, count, *choices):
        """`count` combinations, with each choice about equally often, which so few independent draws would not give."""
        sample = self.random.sample
        return enumerate(
            zip(*(sample((sample(each, len(each)) * count)[:count], count) for each in choices), strict=True)
        )

    def _steps(self, pattern):
        first = self.random.randint(6, 16)
        return list({"every": STEPS, "block": range(first, first + 10), "few": range(first, first + 15, 5)}[pattern])

    def _plant(self, cause, strengths, steps, variant=None):
        variant = self.random.choice(KINDS[cause].variants) if variant is None else variant
        return Plant(cause, variant, self.random.uniform(*strengths), steps)

    def _source(self, source, causes):
        return source if all(source in KINDS[cause].sources for cause in causes) else TRACES[0]

    def _run(self, kind, index, model, threads, source, plants, loader=False, ranks=1):
        causes = [plant.cause for plant in plants]
        if "dataloader_cpu" in causes and len(os.sched_getaffinity(0)) <= threads:
            threads = 1  # A worker with no core of its own would plant contention too.
        if "cpu_contention" in causes and plants[0].strength < 1:
            threads = 1  # Two threads meet at every op's end, so no neighbour is mild for them.
        loader = loader or any(cause in ("dataloader_wait", "dataloader_cpu", "cpu_affinity") for cause in causes)
        words = [kind, f"{index:02}", *causes * (kind not in KINDS), model, f"{threads}t", source]
        words += [plant.variant for plant in plants if plant.variant]
        words += ["every"] * any(plant.every_step for plant in plants) + ["loader"] * (loader and not plants)
        name, seconds = "-".join([*words, f"s{self.seed}"]), self.random.uniform(0.015, 0.04)
        return Run(name, model, seconds, threads, source, loader, plants, ranks, self.random.randrange(ranks))

    def singles(self):
        for cause, kind in KINDS.items():
            models = ["mlp", "cnn"] if cause == "xla_compile" else MODELS
            threads = [1] if cause == "xla_compile" or cause in IN_CODE else [1, 2]
            for index, (model, count, strengths, variant, pattern, source) in self._spread(
                len(kind.strengths), models, threads, *kind
            ):
                plant = self._plant(cause, strengths, self._steps(pattern), variant)
                yield self._run(cause, index, model, count, source, [plant])

    def pairs(self, kind, pairs, threads):
        for index, (pair, model, count, source, pattern) in self._spread(
            len(pairs), pairs, MODELS, threads, SOURCES, ["block", "block", "every"]
        ):
            steps = self._steps(pattern if all(pattern in KINDS[cause].patterns for cause in pair) else "block")
            plants = [self._plant(cause, (0.6, 1.6), steps) for cause in pair]
            yield self._run(kind, index, model, count, self._source(source, pair), plants)

    def stragglers(self):
        for index, (cause, strengths, model, source, pattern) in self._spread(
            len(STRAGGLER_STRENGTHS), STRAGGLERS, STRAGGLER_STRENGTHS, MODELS, SOURCES, ["block", "every"]
        ):
            plant = self._plant(cause, strengths, self._steps(pattern))
            yield self._run("straggler", index, model, 1, self._source(source, [cause]), [plant], ranks=2)

    def healthy(self):
        forms = [(model, threads, loader) for model in MODELS for threads in (1, 2) for loader in (False, True)]
        for index, ((model, threads, loader), source) in self._spread(HEALTHY, forms, SOURCES):
            yield self._run("healthy", index, model, threads, source, [], loader)
        for index, (model, source) in self._spread(HEALTHY_RANKS, MODELS, SOURCES):
            yield self._run("healthy_ranks", index, model, 1, source, [], ranks=2)


def card(seed):
    """In random order, so that a noisy minute on the machine hits no one kind."""
    planner = _Planner(seed)
    runs = [
        *planner.singles(),
        *planner.pairs("distinct", DISTINCT_PAIRS, [1, 1, 2]),
        *planner.pairs("hiding", HIDING_PAIRS, [1]),
        *planner.stragglers(),
        *planner.healthy(),
    ]
    return planner.random.sample(runs, len(runs))
