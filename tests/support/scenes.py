"""Made-up runs for the report, merged by the real merge. Times are microseconds."""

import numpy as np

from profiler_daemon.reports.reading import make_report
from support.recordings import BLOCKED, ON_CPU, PID, RUNNABLE, Builder
from support.traces import Merge, op

START = 1_000_000
WORKER, AUTOGRAD = PID + 50, PID + 1


class Play:
    """A job that is written down in order. `now` is the main thread's time."""

    def __init__(self):
        self.now, self.events, self.states, self.faults, self.pauses = START, [], {PID: []}, [], []
        self.device_free, self._launches = START, 0

    def steps(self, count, first=1):
        for number in range(first, first + count):
            start = self.now
            self.now += 1
            yield number
            self.events.append(op(f"ProfilerStep#{number}", start, self.now - start, cat="user_annotation"))

    def state(self, state, start, end, tid=PID):
        self.states.setdefault(tid, []).extend([(start, state), (end, ON_CPU if tid == PID else BLOCKED)])

    def op(self, name, on_cpu, runnable=0, blocked=0, faults=0, cat="cpu_op", **args):
        start = self.now
        self.faults += np.linspace(start, start + on_cpu, faults + 2)[1:-1].tolist()
        self.now += on_cpu
        for state, length in ((RUNNABLE, runnable), (BLOCKED, blocked)):
            if length:
                self.state(state, self.now, self.now + length)
                self.now += length
        self.now += 1
        self.events.append(op(name, start, self.now - start, cat=cat, **args))
        return start

    def batch(self, wait, worker_computes):
        start = self.op("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", 50, blocked=wait, cat=RANGE)
        self.state(ON_CPU, start if worker_computes else self.now - 100, self.now - 2, WORKER)

    def launch(self, length, name="gemm"):
        self._launches += 1
        self.op("cudaLaunchKernel", 5, cat="cuda_runtime", correlation=self._launches)
        start = max(self.now + 5, self.device_free + 20)
        self.events.append(op(name, start, length, tid=7, pid=0, cat="kernel", correlation=self._launches))
        self.device_free = start + length

    def synchronize(self, name="cudaStreamSynchronize"):
        self.op(name, max(1, self.device_free + 10 - self.now), cat="cuda_runtime")

    def recording(self):
        builder = Builder(START - 300_000, max(self.now, self.device_free) + 300_000)
        for tid, changes in self.states.items():
            owner = {"pid": WORKER, "parent": PID} if tid == WORKER else {}
            builder.thread(tid, state="on_cpu" if tid == PID else "blocked", **owner).switches(changes, tid)
        builder.faults(self.faults)
        return builder.pauses(*self.pauses) if self.pauses else builder

    def report(self, folder, recording=None, range_name=None):
        self.merged = Merge(folder, self.events, recording or self.recording())
        return make_report([self.merged.path], range_name)


RANGE = "user_annotation"


def found(report):
    """The cause, first and last step, and milliseconds of each finding."""
    return [(each.cause, each.steps[0], each.steps[-1], round(each.extra_us / 1000)) for each in report.findings]


def assert_adds_up(report):
    for run in report.runs:
        parts = np.array(list(run.steps.parts.values())).reshape(-1, len(run.steps))
        assert (parts >= -1e-6).all()
        np.testing.assert_allclose(parts.sum(axis=0), run.steps.durs, rtol=1e-6, atol=0.01)
