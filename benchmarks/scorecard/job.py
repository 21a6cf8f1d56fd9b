"""One training run: it writes its trace or recording, and what it measured of itself."""

import dataclasses
import gzip
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

import profiler_daemon
from benchmarks.scorecard import models
from benchmarks.scorecard.fault import timed
from benchmarks.scorecard.plan import CAUSE_OF, STEPS

NEARBY = 6  # Unplanted steps on each side of the planted ones, which the truth is measured against.


class Batches(torch.utils.data.Dataset):
    """Item 0 is the first step's, whose number is -NEARBY."""

    def __init__(self, job):
        self.job = job

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.job.on_load(index - NEARBY)
        return self.job.batch + 0.01 * index


class Job:
    def __init__(self, run, faults, device="cpu", sync=lambda: None):
        self.run, self.faults, self.device, self.sync = run, faults, device, sync
        self.on_load, self.steps, self.switched_on = lambda number: None, {}, set()
        self.loader_options = {"num_workers": 1}
        for fault in faults:
            fault.enter()
        torch.manual_seed(0)
        torch.set_num_threads(run.threads)
        model, self.row = getattr(models, run.model)()
        self.model = model.to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        self.rank = torch.distributed.get_rank() if run.ranks > 1 else 0
        self._fit_batch()
        if run.ranks > 1:
            self._join_ranks()
        for fault in faults:
            fault.prepare(self)
        self.loader = run.loader and iter(
            torch.utils.data.DataLoader(Batches(self), batch_size=None, **self.loader_options)
        )

    def _fit_batch(self):
        rows = 256 if self.run.model == "mlp" else 8
        for _ in range(3):
            self.batch = torch.randn(rows, *self.row)
            for _ in range(2):
                self.learn(self.batch)
            cpu = time.process_time()
            times = [timed(self.learn, self.batch) for _ in range(3)]
            self.usual, self.busy_cores = min(times), (time.process_time() - cpu) / sum(times)
            if 0.8 < self.usual / self.run.seconds < 1.25:
                break
            rows = max(2, round(rows * self.run.seconds / self.usual))

    def _join_ranks(self):
        rows = torch.tensor(len(self.batch))
        torch.distributed.broadcast(rows, 0)
        self.batch = torch.randn(int(rows), *self.row)
        self.model = torch.nn.parallel.DistributedDataParallel(self.model)
        self.usual = min(timed(self.learn, self.batch) for _ in range(5))

    def learn(self, batch, before_update=lambda: None):
        self.optimizer.zero_grad()
        self.model(batch.to(self.device)).square().mean().backward()
        self.synced = timed(self.sync)
        before_update()
        self.optimizer.step()  # Last, so that a step is the same stretch by each way of finding it.

    @staticmethod
    def planted(plant):
        return [0, *plant.steps] if plant.every_step else plant.steps

    def _switch(self, number):
        for fault in self.faults:
            if (is_on := number in self.planted(fault.plant)) != (fault in self.switched_on):
                fault.switch(is_on)
                self.switched_on ^= {fault}

    def _counters(self):
        found = {
            "wall": time.perf_counter(),
            "cpu": time.thread_time(),
            "runnable": int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9,
            "page_faults": resource.getrusage(resource.RUSAGE_SELF).ru_minflt,
        }
        return found | {name: value for fault in self.faults for name, value in fault.counters().items()}

    def step(self, number):
        before = self._counters()
        self._switch(number)
        asked = time.perf_counter()
        batch = next(self.loader) if self.loader else self.batch
        waited, pieces = time.perf_counter() - asked, []
        for fault in self.faults:
            batch = fault.resize(batch)
            pieces.append(fault.before())

        def finish():
            pieces[:] = [piece + fault.after() for piece, fault in zip(pieces, self.faults, strict=True)]

        self.learn(batch, finish)
        rises = {name: value - before[name] for name, value in self._counters().items()}
        self.steps[number] = rises | {"loader": waited, "sync": self.synced, "pieces": pieces}

    def _profiled(self, stem):
        has_schedule = self.run.source == "schedule"
        schedule = torch.profiler.schedule(wait=0, warmup=1, active=len(STEPS), repeat=1) if has_schedule else None
        shapes = any(plant.variant == "shapes" for plant in self.run.plants)
        with profiler_daemon.profile(schedule=schedule, record_shapes=shapes) as prof:
            for number in [0, *STEPS]:
                self.step(number)
                if has_schedule:
                    prof.step()
            self._switch(None)
        if any(plant.every_step for plant in self.run.plants):
            for number in range(STEPS.stop, STEPS.stop + NEARBY):
                self.step(number)
        prof.export_chrome_trace(stem.with_suffix(".trace.json.gz"))

    def _attached(self, stem):
        start = time.monotonic()
        profiler_daemon.attach()
        time.sleep(0.5)  # For the hook to connect.
        if self.run.ranks > 1:
            torch.distributed.barrier()
        for number in [0, *STEPS]:
            self.step(number)
        self._switch(None)
        time.sleep(1.1)  # For its last report, and the daemon's next sample.
        plain, path = stem.with_suffix(".msgpack"), stem.with_suffix(".msgpack.gz")
        words = ["--pid", str(os.getpid()), "--last", f"{time.monotonic() - start + 0.5:.1f}s", "-o", plain]
        subprocess.run(
            [sys.executable, "-m", "profiler_daemon", "record", *words], check=True, stdout=subprocess.DEVNULL
        )
        path.write_bytes(gzip.compress(plain.read_bytes()))
        plain.unlink()

    def _truth(self, index, fault):
        costs = {number: fault.cost(step, step["pieces"][index]) for number, step in self.steps.items()}
        planted = self.planted(fault.plant)
        nearby = [*range(planted[0] - NEARBY, planted[0]), *range(planted[-1] + 1, planted[-1] + 1 + NEARBY)]
        nearby = [number for number in nearby if number and number in costs]  # Step 0 holds the profiler's start.
        usual = statistics.median(costs[number] for number in nearby)  # A first step also waits for the loader's.
        step_us = statistics.median(self.steps[number]["wall"] for number in nearby) * 1e6
        extra = {number: round((costs[number] - usual) * 1e6) for number in fault.plant.steps}
        about = {"cause": CAUSE_OF.get(fault.plant.cause, fault.plant.cause), "kind": fault.plant.cause}
        about |= {"function": fault.function, "method": fault.method}
        about["strength"] = statistics.mean(extra.values()) / step_us
        return about | {"total_us": sum(extra.values()), "extra_us": extra}

    def record(self, folder):
        for number in range(-NEARBY, 0):
            self.step(number)
        (traces := folder / self.run.name).mkdir(exist_ok=True)
        (self._attached if self.run.source == "attached" else self._profiled)(traces / f"rank{self.rank}")
        self.loader = None  # This ends its worker.
        if self.rank != self.run.planted_rank:
            return
        truth = [self._truth(*each) for each in enumerate(self.faults)]
        notes = {"run": dataclasses.asdict(self.run), "truth": truth, "steps": self.steps}
        usual = statistics.median(self.steps[number]["wall"] for number in range(-NEARBY, 0))
        (folder / f"{self.run.name}.truth.json").write_text(json.dumps(notes | {"usual": usual}))
