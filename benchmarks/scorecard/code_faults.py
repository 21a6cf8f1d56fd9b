"""Faults whose finding must also name a function."""

import collections
import json
import os
import queue
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
import torch

from benchmarks.scorecard.fault import Fault, cpu_timed, timed


class _InStep(Fault):
    """`function` is a method, which `before` calls in each planted step."""

    def before(self):
        return timed(getattr(self, self.function)) if self.is_on else 0.0

    def fit(self):
        """Sets `self.size` so that the function takes as long as the fault should."""
        self.size = 1
        for _ in range(3):
            self.size = max(
                1, round(self.size * self.extra / min(timed(getattr(self, self.function)) for _ in range(2)))
            )


class _WholeStep(Fault):
    """It has no piece of its own to time."""

    method = "the step's wall time"

    def cost(self, step, piece):
        return step["wall"]


class PythonWork(_InStep):
    method, is_on_cpu = "the piece's CPU time", True
    TEXT = "the quick brown fox jumps over the lazy dog " * 20

    def prepare(self, job):
        super().prepare(job)
        self.function, self.history = self.plant.variant, []
        self.fit()
        self.history = []

    def before(self):
        return cpu_timed(getattr(self, self.function)) if self.is_on else 0.0

    def count_words(self):
        for _ in range(self.size):
            counts = collections.defaultdict(int)
            for word in re.findall(r"\w+", self.TEXT):
                counts[word.upper()] += 1

    def encode_metrics(self):
        json.dumps([{"name": self.TEXT[:9], "value": each / 7} for each in range(20 * self.size)], indent=1)

    def sort_scores(self):
        for _ in range(self.size):
            np.argsort(np.random.default_rng(0).random(2000))

    def rescan_history(self):
        self.history.append(None)
        for _ in range(max(1, len(self.history) // 4)):
            sum(each % 7 for each in range(300 * self.size))


class Blocking(_InStep):
    def prepare(self, job):
        super().prepare(job)
        self.function, (self.near, far), self.answers = self.plant.variant, socket.socketpair(), queue.Queue()

        def serve():
            while asked := far.recv(1):
                time.sleep(self.extra)
                far.send(asked) if asked == b"s" else self.answers.put(asked)

        threading.Thread(target=serve, daemon=True).start()

    def ask_server(self):
        self.near.send(b"s")
        self.near.recv(1)

    def await_writer(self):
        self.near.send(b"q")
        self.answers.get()

    def run_tool(self):
        subprocess.run(["sleep", f"{self.extra:.3f}"], check=True)

    def poll_file(self):
        time.sleep(self.extra)


class GilHog(Fault):
    method, function = "the step's wall time, less any other fault's piece", "hash_shards"

    def prepare(self, job):
        super().prepare(job)
        sys.setswitchinterval(self.extra / 40)
        self.wanted = threading.Event()
        threading.Thread(target=self.hash_shards, daemon=True).start()
        self.wanted.set()
        for _ in range(2):  # A step waits for one interval each time that it takes the GIL back.
            added = max(timed(job.learn, job.batch) - job.usual, self.extra / 4)
            sys.setswitchinterval(max(sys.getswitchinterval() * self.extra / added, 1e-5))
        self.wanted.clear()

    def hash_shards(self):
        while self.wanted.wait():
            sum(hash(str(each)) for each in range(200))

    def switch(self, is_on):
        self.wanted.set() if is_on else self.wanted.clear()

    def cost(self, step, piece):
        return step["wall"] - sum(step["pieces"])


class Saving(_InStep):
    function = "write_snapshot"

    def surround(self, stack, gpu):
        self.folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))

    def prepare(self, job):
        super().prepare(job)
        self.model, self.state = job.model, torch.ones(64 << 20, dtype=torch.uint8).split(1 << 18)
        self.state = [each.clone() for each in self.state]
        self.fit()

    def write_snapshot(self):
        torch.save({"model": self.model.state_dict(), "state": self.state[: self.size]}, f"{self.folder}/last.pt")


class Scoring(_InStep):
    function = "score_held_out"

    def prepare(self, job):
        super().prepare(job)
        self.job = job
        self.fit()
        self.size = max(self.size, 2)

    def score_held_out(self):
        modes = {"no_grad": torch.no_grad, "inference": torch.inference_mode, "grad": torch.enable_grad}
        with modes[self.plant.variant]():
            for _ in range(self.size):
                self.job.model(self.job.batch).argmax(-1)


class Restarts(_InStep):
    function = "begin_epoch"

    def begin_epoch(self):
        def open_shards(_):
            time.sleep(self.extra)

        list(torch.utils.data.DataLoader(range(4), 2, num_workers=int(self.plant.variant), worker_init_fn=open_shards))


class PinnedWorkers(Fault):
    method, function = "the wait in next(loader)", "decode_sample"

    def prepare(self, job):
        self.extra, core = job.usual * (1.5 + self.plant.strength), min(os.sched_getaffinity(0))
        job.loader_options = {"num_workers": 2, "worker_init_fn": lambda _: os.sched_setaffinity(0, {core})}
        job.on_load = lambda number: number in job.planted(self.plant) and self.decode_sample()

    def decode_sample(self):
        end = time.thread_time() + self.extra
        while time.thread_time() < end:
            bytes(each % 251 for each in range(2000))

    def cost(self, step, piece):
        return step["loader"]


class Anomaly(_WholeStep):
    def switch(self, is_on):
        torch.autograd.set_detect_anomaly(is_on)


class Oversubscribed(_WholeStep):
    def switch(self, is_on):
        too_many = round(2 + self.plant.strength) * len(os.sched_getaffinity(0))
        torch.set_num_threads(too_many if is_on else self.run.threads)


class Denormals(_InStep):
    method, function, is_on_cpu = "the piece's CPU time", "update_moments", True

    def prepare(self, job):
        super().prepare(job)
        self.moments, self.is_on = torch.ones(1 << 22), True
        self.fit()
        self.is_on = False

    def update_moments(self):
        moments = self.moments[: 1024 * self.size]
        torch.sqrt(moments.fill_(1e-40 if self.is_on else 1), out=moments)

    def before(self):
        return cpu_timed(self.update_moments)


CODE_FAULTS = {
    "python_code": PythonWork,
    "blocking_call": Blocking,
    "gil_contention": GilHog,
    "checkpoint": Saving,
    "evaluation": Scoring,
    "dataloader_restart": Restarts,
    "cpu_affinity": PinnedWorkers,
    "debug_mode": Anomaly,
    "oversubscribed": Oversubscribed,
    "slower_op": Denormals,
}
