"""Real slow jobs under `run`, each with the cause and the function that must be named."""

import gzip
import json
import statistics
import sys
from pathlib import Path

import pytest

from profiler_daemon.reports import results
from profiler_daemon.reports.reading import make_report
from support import SHARED, cli, needs_perf, needs_program, needs_shared, run
from support.browser import chromium, report_page
from support.merged import Trace
from support.processes import await_asleep
from support.stacks import peer, started

pytestmark = needs_perf

JOB = """\
import gc, json, os, select, sys, time; gc.disable(); import torch
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
def post(reply=os.pipe()[0]):
    select.select([reply], [], [], 0.04)
def tally():
    sum(each * each for each in range(1_500_000))
gc.freeze(); gc.enable()
waits = []
for step in range(24):
    for _ in range(2):
        model(torch.ones(128, 256)).square().mean().backward()
    optimizer.step()
    start = time.monotonic()
    post()
    waits.append(1e6 * (time.monotonic() - start))
    if 12 <= step < 18:
        tally()
json.dump(waits[4:23], open(f"{__file__}.waits", "w"))
"""


def captured(folder, *command, steps=40, options=()):
    cli("run", "--steps", steps, "-o", folder, "--no-report", *options, "--", *command, timeout=400)
    return json.loads(cli("report", folder, "--json").stdout)


def named(report):
    return [
        (each["cause"], next((at["function"] for at in each.get("where", ())), None)) for each in report["findings"]
    ]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "train.py").write_text(JOB)
    report = captured(folder / "traces", sys.executable, folder / "train.py", steps=18)
    return next((folder / "traces").glob("*.json")), report


def is_the_wait_in_post(job, microseconds, tolerance):
    """Of a step. It is 40 ms, and on a busy machine up to as long as the job measured."""
    measured = statistics.mean(json.loads((job[0].parents[1] / "train.py.waits").read_text()))
    return 40_000 * (1 - tolerance) < microseconds < measured * (1 + tolerance)


def test_two_faults_get_their_lines(job):
    path, report = job
    assert set(named(report)) >= {("python_code", "tally"), ("blocking_call", "post")}
    (post,) = (each for each in report["findings"] if each["cause"] == "blocking_call")
    assert post["where"][0] == {"function": "post", "file": str(path.parents[1] / "train.py"), "line": 6, "share": 1}
    assert is_the_wait_in_post(job, post["extra_us"], 0.1)


def test_phases_add_up_with_gradient_accumulation(job):
    phases = job[1]["runs"][0]["phases_us"]
    assert sum(phases.values()) == pytest.approx(sum(each["dur_us"] for each in job[1]["steps"]))
    assert min(phases["forward"], phases["backward"]) > phases["optimizer"] > 0 == phases["evaluation"]


def test_stacks_are_a_track_of_the_trace(job):
    assert is_the_wait_in_post(job, sum(each["dur"] for each in Trace(job[0]).slices("post (train.py:6)")) / 18, 0.15)


def test_folded_stacks(job, tmp_path):
    assert cli("export", job[0], "--format", "folded", "-o", tmp_path).stdout == f"{tmp_path}/stacks.folded\n"
    lines = (tmp_path / "stacks.folded").read_text().splitlines()
    waits = [int(line.rpartition(" ")[2]) for line in lines if "train.py:6);[waiting: poll]" in line]
    assert is_the_wait_in_post(job, sum(waits) * 10_000 / 18, 0.25)
    plain = cli(
        "export",
        Path(__file__).parents[1] / "project/formats/v1.trace.json",
        "--format",
        "pprof",
        "-o",
        tmp_path,
        check=False,
    )
    assert (plain.returncode, "has no sampled stacks" in plain.stderr) == (1, True)


@pytest.mark.system
def test_go_opens_the_pprof_export(job, tmp_path):
    cli("export", job[0], "--format", "pprof", "-o", path := tmp_path / "out.pb.gz")
    assert gzip.decompress(path.read_bytes())
    go = [peer("go", "go"), "tool", "pprof", "-top", "-lines", "-symbolize=none"]
    wall, cpu = (
        run(
            [*go, f"-sample_index={each}", path],
            env={"GOTOOLCHAIN": "local", "GOPROXY": "off", "CGO_ENABLED": 0},
            timeout=170,
        ).stdout
        for each in ("wall", "cpu")
    )
    costliest = wall.partition("flat%")[2].splitlines()[1:]
    assert any("train.py:6" in line and float(line.split()[1].rstrip("%")) > 5 for line in costliest)
    assert "tally" in cpu


@pytest.mark.system
@needs_program("chromium", "chromium")
def test_the_flame_graph_follows_the_steps_and_the_kind_of_time(job, tmp_path):
    results.Report(make_report([job[0]])).write_html(tmp_path / "page.html")
    with chromium() as browser, report_page(browser, tmp_path / "page.html") as page:

        def shown():
            return {"post", "tally"} & set(page.locator("#flame .boxes .own").all_inner_texts())

        assert shown() == {"post", "tally"}
        page.select_option("#flame .kind", "1")
        assert "post" in shown()
        page.select_option("#flame .kind", "all")
        page.evaluate("drawSteps(current, [4.5, 10.5])")
        assert shown() == {"post"}


@needs_shared
@pytest.mark.system
@pytest.mark.parametrize(
    ("case", "cause", "function", "words"),
    [
        ("collect", "python_gc", "train", "slow.py:102"),
        ("gil", "gil_contention", "upload", "the thread uploader"),
        ("checkpoint", "checkpoint", "train", "slow.py:93"),
        ("evaluation", "evaluation", "evaluate", ""),
        ("growing_log", "python_code", "rewrite_log", "grows with each step"),
        ("worker_restart", "dataloader_restart", "epochs", "persistent_workers"),
        ("anomaly_mode", "debug_mode", "train", "set_detect_anomaly"),
    ],
)
def test_the_reported_cases(tmp_path, case, cause, function, words):
    """Other tests run beside it, and add findings. The scorecard, which has the machine to itself, checks the order."""
    report = captured(tmp_path, sys.executable, SHARED / "cases/slow.py", case, 46 if case != "gil" else 24)
    found = [each for each in report["findings"] if each["cause"] == cause]
    assert [(each["where"][0]["function"], words in each["message"]) for each in found[:1]] == [(function, True)], (
        named(report)
    )


GIL = """\
import ctypes, json, sys, threading, time, profiler_daemon
waited, sleep = [], ctypes.CDLL(None).usleep
def hog():
    while True: sum(range(100_000))
def innocent(lock=threading.Lock()):
    lock.acquire(timeout=0.005)
def runnable():
    return int(open("/proc/thread-self/schedstat").read().split()[1]) / 1e9
for step in range(50):
    if step == 25: threading.Thread(target=hog, name="hog", daemon=True).start()
    start, cpu, queued = time.perf_counter(), time.thread_time(), runnable()
    for _ in range(8): innocent()
    queued = runnable() - queued
    waited.append(time.perf_counter() - start - (time.thread_time() - cpu) - queued)
    profiler_daemon.step()
json.dump(waited, open(sys.argv[1], "w"))
"""


@pytest.mark.system
@pytest.mark.alone
def test_waits_for_the_gil_are_as_long_as_the_job_measures(tmp_path):
    report = captured(tmp_path / "traces", sys.executable, "-c", f"import torch\n{GIL}", tmp_path / "waited", steps=44)
    waited = json.loads((tmp_path / "waited").read_text())
    found = {each["step"]: each["parts_us"].get("gil_contention", 0) / 1e6 for each in report["steps"]}
    assert sum(found[step] for step in range(5, 24)) == 0
    timed_out = sum(waited[5:24]) / 19
    assert sum(found[step] for step in range(26, 49)) == pytest.approx(sum(waited[26:49]) - 23 * timed_out, rel=0.1)


@pytest.mark.system
@pytest.mark.timeout(500)
def test_a_slow_collator_under_hugging_faces_trainer(tmp_path):
    command = (peer("trainers"), Path(__file__).with_name("trainers.py"), "trainer", tmp_path)
    report = captured(tmp_path / "traces", *command, steps=3, options=("--skip", 2))
    assert ("dataloader_cpu", "pad_and_mask") in named(report)
    phases = report["runs"][0]["phases_us"]
    assert min(phases[name] for name in ("data", "forward", "backward", "optimizer")) > phases["other"]
    assert phases["evaluation"] == phases["checkpoint"] == 0


@pytest.mark.system
def test_validation_and_checkpoints_under_lightning(tmp_path):
    report = captured(
        tmp_path / "traces", peer("trainers"), Path(__file__).with_name("trainers.py"), "lightning", tmp_path
    )
    assert set(named(report)) >= {("evaluation", "validation_step"), ("checkpoint", "lightning")}
    assert "python_code" not in dict(named(report))
    phases = report["runs"][0]["phases_us"]
    assert (
        min(phases[name] for name in ("forward", "backward", "optimizer", "evaluation", "checkpoint"))
        > phases["data"]
        > 0
    )


def test_a_python_that_is_not_attached_gives_stacks_too(tmp_path):
    with started("-c", "def fetch(): input()\nprint(flush=True)\nfetch()") as process:
        await_asleep(process.pid)
        cli("trace", "--pid", process.pid, "--duration", "400ms", "-o", tmp_path)
    assert named(json.loads(cli("report", tmp_path, "--json").stdout)) == [("blocking_call", "fetch")]


@pytest.mark.system
def test_a_rate_of_zero_takes_none(tmp_path):
    (tmp_path / "train.py").write_text(JOB)
    report = captured(tmp_path / "traces", sys.executable, tmp_path / "train.py", steps=2, options=("--stack-rate", 0))
    assert "stacks" not in report["runs"][0]
