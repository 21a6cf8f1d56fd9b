import sys

import pytest
import torch

import profiler_daemon
from profiler_daemon import ProfilerWarning
from support import cli, needs_perf, run
from support.training import TRAINER, assert_counted, await_jobs, capture, training

WITH_BACKEND = """\
import torch, profiler_daemon
from torch.profiler import ProfilerActivity as Activity
from profiler_daemon.client.hook import session, other_profilers
torch.utils.backend_registration._setup_privateuseone_for_python_backend("aiu")
prepare = torch.autograd.profiler._prepare_profiler

def told(config, activities, **more):
    print(*sorted(each.name for each in activities))
    prepare(config, activities, **more)

torch.autograd.profiler._prepare_profiler = told
holding_some = [{Activity.CPU: ["CPU_OP", "PRIVATEUSE1_RUNTIME"]}]
for chosen in (None, [Activity.CPU], [Activity.CPU, Activity.CUDA], holding_some):
    with profiler_daemon.profile(activities=chosen):
        torch.ones(1)
session.Session({"activities": [], "options": []}, other_profilers.OtherProfilers(print)).stop(1)
"""


@pytest.mark.usefixtures("served")
def test_the_variable_adds_the_activity_to_what_is_selected():
    done = run([sys.executable, "-c", WITH_BACKEND], env={"ProfilerActivity": "PrivateUse1"})
    assert done.stdout.splitlines() == ["AIU CPU"] * 5  # The backend lends the activity its name.
    assert "ProfilerWarning: profiler-daemon: ProfilerActivity" not in done.stderr


@pytest.mark.usefixtures("served")
def test_with_no_backend_it_warns_once(monkeypatch):
    monkeypatch.setenv("ProfilerActivity", "PrivateUse1")
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1)
    with pytest.warns(ProfilerWarning) as caught, profiler_daemon.profile(schedule=schedule) as prof:
        for _ in range(4):
            prof.step()
    assert sum("no PrivateUse1 backend" in str(each.message) for each in caught) == 1


@needs_perf
def test_run_says_so_too(shared_daemon, tmp_path):
    words = ["run", "--socket", shared_daemon.socket, "-o", tmp_path, "--skip", 1, "--steps", 1, *TRAINER, "steps=3"]
    assert cli(*words, env={"ProfilerActivity": "PrivateUse1"}).stderr.count("no PrivateUse1 backend") == 1


@needs_perf
def test_a_stock_job_takes_the_activity_types_beside_its_usual_ones(start_daemon, kineto, tmp_path):
    daemon = start_daemon(kineto[0])
    with training(TRAINER, ProfilerActivity="PrivateUse1", **kineto[1]) as job:
        await_jobs(daemon, "stock")
        (target,) = capture(daemon.socket, tmp_path, "--pid", job.pid, "--steps", 2)
    assert_counted(target["trace"])
    assert "no sign of a PrivateUse1 backend" in target["notes"][0]
