"""A capture's dealings with a GPU, with torch's real profiler and a stand-in for the driver's answers."""

from types import SimpleNamespace

import pytest
import torch

from profiler_daemon.client.hook import capture, devices
from profiler_daemon.client.hook.meter import Meter
from profiler_daemon.client.hook.other_profilers import OtherProfilers


@pytest.fixture
def gpus(monkeypatch):
    """A rank that works on the second of two GPUs, and never called `set_device`."""
    state = SimpleNamespace(is_capturing=False, is_stuck=False, asked=set(), synchronized=[])

    def stream(index):
        state.asked.add(index)
        return SimpleNamespace(query=lambda: not state.is_stuck)

    answers = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: state.is_capturing,
        "device_count": lambda: 2,
        "memory_reserved": lambda index: index * 2**30,
        "current_stream": stream,
        "default_stream": stream,
        "synchronize": lambda *device: state.synchronized.append(device),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    # Without CUPTI, torch would time each op with CUDA events, which this build lacks.
    supported = {torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA}
    monkeypatch.setattr(torch.autograd.profiler, "_supported_activities", lambda: supported)
    return state


class Job:
    """Steps by hand under one capture of two steps, and is that capture's outlet."""

    is_starting = False

    def __init__(self, others):
        order = {"steps": 2, "duration": 1, "timeout": 1 << 60, "activities": [], "options": []}
        self.meter, self.note = Meter(), None
        self.capture = capture.Capture(order, self.meter, lambda: others, self)

    def steps(self, count):
        for _ in range(count):
            self.meter.mark()
            self.capture.at_boundary()
        return self.capture.state

    def report(self, state, note="", pause=0, missed_steps=False):
        self.note = note

    def hand_over_records(self, source):
        pass

    def hand_over(self, session):
        self.activities = session.activities


@pytest.fixture
def job(gpus, monkeypatch):
    monkeypatch.setattr(OtherProfilers, "_call_before", lambda *_: None)  # Leave this process's torch as it is.
    job = Job(OtherProfilers(lambda: None))
    yield job
    job.meter.close()
    assert (torch.autograd._profiler_enabled(), gpus.synchronized) == (False, [])


def test_it_warms_up_and_waits_only_for_the_device_that_the_job_uses(job, gpus):
    assert [job.steps(1) for _ in range(4)] == ["warming", "running", "running", "over"]
    assert (job.activities, job.note, gpus.asked) == ({"cpu", "cuda"}, "", {1})


def test_it_neither_starts_nor_stops_inside_a_cuda_graph(job, gpus):
    gpus.is_capturing = True
    assert job.steps(3) == "waiting"
    gpus.is_capturing = False
    assert job.steps(3) == "running"
    gpus.is_capturing = True
    assert (job.steps(3), gpus.asked) == ("running", set())
    gpus.is_capturing = False
    assert job.steps(1) == "over"


def test_an_exit_does_not_wait_for_a_stuck_collective(job, gpus):
    job.steps(2)
    gpus.is_stuck = True
    job.capture.end_at_exit("The job ended.")
    assert "The device was still busy after 1 s" in job.note


@pytest.mark.parametrize("asked", [[], ["cuda"], ["kernel", "cpu_op"], ["privateuse1"]])
def test_a_job_that_makes_no_steps_is_captured_without_its_devices(gpus, asked):
    assert devices.activities_for(asked, may_use_devices=False) == {"cpu"}


def test_a_capture_is_not_cleared_away_before_it_has_reported_its_end(job, monkeypatch):
    seen = []
    monkeypatch.setattr(job, "report", lambda state, *_: seen.append((state, job.capture.has_reported)))
    job.steps(4)
    assert (seen[-1], job.capture.has_reported) == (("done", False), True)


def test_a_device_is_never_started():
    assert devices.activities_for(["cuda", "xpu"]) == {"cpu"}
    assert devices.left_out(["kernel", "xpu", "cpu"], {"cpu"}) == ["cuda", "xpu"]
