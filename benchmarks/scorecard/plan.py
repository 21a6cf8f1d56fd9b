"""Which runs a seed gives."""

import os
import random
from dataclasses import dataclass, field

STEPS = range(1, 31)  # Step 0 warms up.
MODELS = ["mlp", "transformer", "cnn", "lstm"]
# For each cause: its number of runs, whether it can hit every step, and its variants.
SINGLES = {
    "cpu_contention": (8, True, [""]),
    "cpu_throttling": (8, True, ["100ms", "100ms", "20ms"]),
    "page_faults": (8, True, [""]),
    "dataloader_wait": (7, True, [""]),
    "dataloader_cpu": (7, True, [""]),
    "python_gc": (8, True, [""]),
    "disk_io": (8, True, ["fsync", "direct"]),
    "more_work": (6, False, ["shapes", "plain"]),
    "xla_compile": (4, False, [""]),
    "gpu_throttling": (6, False, ["thermal", "power_cap"]),
}
# Those in the job's code, which need its stacks. For each: whether each run hits every step, and its variants.
IN_CODE = {
    "python_code": [
        (False, "count_words"),
        (True, "encode_metrics"),
        (True, "sort_scores"),
        (True, "rescan_history"),
        (False, "sort_scores"),
    ],
    "blocking_call": [
        (True, "ask_server"),
        (False, "await_writer"),
        (False, "run_tool"),
        (True, "poll_file"),
        (False, "ask_server"),
    ],
    "gil_contention": [(False, ""), (True, "")] * 2,
    "checkpoint": [(False, ""), (False, ""), (False, ""), (True, "")],
    "evaluation": [(False, "no_grad"), (False, "inference"), (False, "grad"), (False, "no_grad")],
    "dataloader_restart": [(False, "1"), (False, "2")] * 2,
    "cpu_affinity": [(True, ""), (True, ""), (False, "")],
    "debug_mode": [(True, "")] * 4,
    "oversubscribed": [(True, "")] * 3,
    "slower_op": [(False, "shapes"), (False, "plain")] * 2,
}
CAUSE_OF = {"oversubscribed": "cpu_contention"}
# Neither of a pair hides the other, as a wait would hide a quota by leaving it unspent.
PAIRS = [
    ("python_gc", "page_faults"),
    ("cpu_contention", "python_gc"),
    ("cpu_throttling", "page_faults"),
    ("dataloader_wait", "python_gc"),
    ("disk_io", "page_faults"),
    ("dataloader_cpu", "disk_io"),
    ("cpu_contention", "page_faults"),
    ("cpu_throttling", "python_gc"),
    ("dataloader_wait", "disk_io"),
    ("python_gc", "disk_io"),
]
HEALTHY = 40


@dataclass
class Plant:
    cause: str
    variant: str
    strength: float  # How many times longer it aims to make a step. The truth is measured.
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

    @classmethod
    def from_json(cls, fields):
        return cls(**fields | {"plants": [Plant(**each) for each in fields["plants"]]})


def card(seed):
    dice = random.Random(seed)

    def dealt(choices, count):
        """Each about equally often, which independent draws would not give in so few runs."""
        hand = (dice.sample(choices, len(choices)) * count)[:count]
        return dice.sample(hand, count)

    def block(length=10):
        first = dice.randint(6, 16)
        return list(range(first, first + length))

    def make(kind, index, model, threads, source, plants, loader=False):
        causes = [plant.cause for plant in plants]
        if "dataloader_cpu" in causes and len(os.sched_getaffinity(0)) <= threads:
            threads = 1  # A worker with no core of its own would plant contention too.
        loader = loader or any(cause in ("dataloader_wait", "dataloader_cpu", "cpu_affinity") for cause in causes)
        words = [kind, f"{index:02}", *causes * (len(causes) > 1), model, f"{threads}t", source]
        words += [plant.variant for plant in plants if plant.variant]
        words += ["every"] * any(plant.every_step for plant in plants) + ["loader"] * (loader and not plants)
        return Run("-".join([*words, f"s{seed}"]), model, dice.uniform(0.015, 0.05), threads, source, loader, plants)

    runs, sources = [], ["schedule"] * 4 + ["optimizer", "attached"]
    for cause, (count, can_last, variants) in SINGLES.items():
        is_xla = cause == "xla_compile"
        hands = (
            ["mlp", "cnn"] if is_xla else MODELS,
            [1] if is_xla else [1, 2],  # XLA has its own threads.
            sources[2:] if is_xla else sources[:-1] if cause == "more_work" else sources,
            variants,
            [False, False, can_last],
            [1.5 + 3.5 * (index + dice.random()) / count for index in range(count)],
        )
        for index, hand in enumerate(zip(*(dealt(each, count) for each in hands), strict=True)):
            model, threads, source, variant, lasts, strength = hand
            steps = list(STEPS) if lasts else block(3 if is_xla else 10)
            runs.append(make(cause, index, model, threads, source, [Plant(cause, variant, strength, steps)]))
    hands = (dealt(each, len(PAIRS)) for each in (MODELS, [1, 1, 2], sources, [False, False, True]))
    for index, (pair, model, threads, source, lasts) in enumerate(zip(PAIRS, *hands, strict=True)):
        steps = list(STEPS) if lasts else block()
        plants = [Plant(cause, dice.choice(SINGLES[cause][2]), dice.uniform(2, 3), steps) for cause in pair]
        runs.append(make("double", index, model, threads, source, plants))
    kinds = [(model, threads, loader) for model in MODELS for threads in (1, 2) for loader in (False, True)]
    for index, (kind, source) in enumerate(zip(dealt(kinds, HEALTHY), dealt(sources, HEALTHY), strict=True)):
        model, threads, loader = kind
        runs.append(make("healthy", index, model, threads, source, [], loader))
    for cause, kinds in IN_CODE.items():
        strengths = [1.6 + 2.4 * (index + dice.random()) / len(kinds) for index in range(len(kinds))]
        hands = (dealt(each, len(kinds)) for each in (MODELS, sources[:-1], strengths))
        for index, ((lasts, variant), model, source, strength) in enumerate(zip(kinds, *hands, strict=True)):
            steps = (
                list(STEPS)
                if lasts
                else block()
                if cause in ("cpu_affinity", "slower_op") or index % 2
                else block(15)[::5]
            )
            runs.append(make(cause, index, model, 1, source, [Plant(cause, variant, strength, steps)]))
    return runs
