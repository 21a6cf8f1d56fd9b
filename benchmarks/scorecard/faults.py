"""Faults in the job's own code, and the fault for each cause."""

import gc
import mmap
import os
import tempfile
import time

import torch

from benchmarks.scorecard.code_faults import CODE_FAULTS
from benchmarks.scorecard.fault import Fault, cpu_timed, timed
from benchmarks.scorecard.machine_faults import Neighbour, Quota, SlowClock


class FreshTensor(Fault):
    """An unplanted step fills a warm tensor of the same size."""

    method, is_on_cpu = "the piece's CPU time", True

    def prepare(self, job):
        super().prepare(job)
        self.warm = torch.ones(1 << 21)
        for _ in range(2):
            fresh, warm = (min(timed(self._fill, is_fresh) for _ in range(2)) for is_fresh in (True, False))
            self.warm = torch.ones(int(len(self.warm) * self.extra / max(fresh - warm, fresh / 2)))

    def _fill(self, is_fresh):
        if is_fresh:  # As malloc maps a large tensor. It would reuse the memory of one under 32 MiB.
            torch.frombuffer(mmap.mmap(-1, self.warm.nbytes, mmap.MAP_PRIVATE), dtype=self.warm.dtype).fill_(1)
        else:
            self.warm.fill_(1)

    def before(self):
        return cpu_timed(self._fill, self.is_on)


class Worker(Fault):
    """The job's dataset does the sleeping or the computing."""

    method = "the wait in next(loader)"

    def prepare(self, job):
        # It works ahead, so it must outlast the whole step, with any other fault in it.
        seconds = job.usual * (1.05 + sum(plant.strength for plant in self.run.plants))
        if self.plant.strength < 1:  # Else the batches that are ready would hide most of it.
            job.loader_options["prefetch_factor"] = 1
        delay = time.sleep if self.plant.cause == "dataloader_wait" else self._compute
        job.on_load = lambda number: number in job.planted(self.plant) and delay(seconds)

    @staticmethod
    def _compute(seconds):
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            sum(each * each for each in range(2000))

    def cost(self, step, piece):
        return step["loader"]


class Collections(Fault):
    method, is_on_cpu = "the piece's CPU time", True

    def prepare(self, job):
        super().prepare(job)
        gc.freeze()  # Else torch's own objects set the least strength.
        gc.disable()
        count = round(self.extra * 1e7)
        for _ in range(3):  # An object costs more once the heap outgrows the CPU's caches.
            self.heap = [[each] for each in range(count)]
            count = round(count * (self.extra / min(timed(gc.collect) for _ in range(2))) ** 0.8)
        gc.enable()

    def before(self):
        return cpu_timed(gc.collect) if self.is_on else 0.0


class Writes(Fault):
    CHUNK, CHUNKS = 256 << 10, 64

    def surround(self, stack, gpu):
        self.folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))  # /tmp is often in memory.

    def prepare(self, job):
        super().prepare(job)
        direct = os.O_DIRECT * (self.plant.variant == "direct")
        self.file = os.open(f"{self.folder}/checkpoint", os.O_CREAT | os.O_WRONLY | direct)
        self.chunk, self.written = mmap.mmap(-1, self.CHUNK), 0  # Aligned, as O_DIRECT needs.
        self.chunk.write(os.urandom(self.CHUNK))

    def _write(self):
        end = time.perf_counter() + self.extra
        while time.perf_counter() < end:
            os.pwrite(self.file, self.chunk, self.written % self.CHUNKS * self.CHUNK)
            self.written += 1
            if self.plant.variant == "fsync":
                os.fsync(self.file)

    def before(self):
        return timed(self._write) if self.is_on else 0.0


class LongerBatch(Fault):
    method = "the step's wall time"

    def prepare(self, job):
        self.longer = torch.randn(round(len(job.batch) * (1 + self.plant.strength) + 0.5), *job.batch.shape[1:])
        for _ in range(2):  # The first of a new shape also pays for its kernels' set-up.
            job.learn(self.longer)

    def resize(self, batch):
        return self.longer if self.is_on else batch

    def cost(self, step, piece):
        return step["wall"]


class TorchRecompile(Fault):
    """Each planted step gives a compiled function a length that it has not seen."""

    length = 8

    def prepare(self, job):
        torch._dynamo.config.recompile_limit = 100
        self.scale = torch.compile(lambda values: values / values.norm(), backend=self.plant.variant, dynamic=False)
        self.before()

    def before(self):
        self.length += self.is_on
        return timed(self.scale, torch.ones(self.length))


class XlaRecompile(Fault):
    """Each planted step has one row more than the last."""

    method = "the wait in torch_xla.sync"
    added = 0

    def resize(self, batch):
        self.added += self.is_on
        return torch.cat([batch, batch[:1].expand(self.added, *batch.shape[1:])]) if self.is_on else batch

    def cost(self, step, piece):
        return step["sync"]


FAULTS = {
    **CODE_FAULTS,
    "cpu_contention": Neighbour,
    "cpu_throttling": Quota,
    "page_faults": FreshTensor,
    "dataloader_wait": Worker,
    "dataloader_cpu": Worker,
    "python_gc": Collections,
    "disk_io": Writes,
    "more_work": LongerBatch,
    "xla_compile": XlaRecompile,
    "torch_compile": TorchRecompile,
    "gpu_throttling": SlowClock,
}
