"""Jobs with nothing of ours in them."""

import contextlib
import json
import os
import socket
import struct
import sys
from pathlib import Path

import pytest

from profiler_daemon.collectors.processes import Process
from profiler_daemon.daemon.requests import Trace
from profiler_daemon.daemon.triggers import kineto as protocol
from support import PATIENCE, ROOT, cli, needs_perf, needs_program, needs_root, wait_for
from support.daemons import Client
from support.jobs import BUSY, running
from support.training import TRAINER, assert_counted, await_jobs, capture, training

pytestmark = needs_perf


def whose(file):
    (run,) = json.loads(cli("report", "--json", file).stdout)["runs"]
    return run["job"], run["rank"]


def test_a_stock_job(start_daemon, kineto, tmp_path):
    config, environment = kineto
    daemon = start_daemon(config)
    with training(TRAINER, SLURM_JOB_ID=41, SLURM_PROCID=5, **environment) as job:
        await_jobs(daemon, "stock")
        words = ["--job", 41, "--duration", "200ms", "--record-shapes", "--activities", "cpu"]
        (target,) = capture(daemon.socket, tmp_path, *words)
        assert_counted(target["trace"])
        assert target["trace"].values("aten::addmm", "Input Dims")[0][:2] == [[8], [4, 8]]
        assert (target["kind"], target["trace"].top["distributedInfo"]["rank"]) == ("stock", 5)
        assert whose(target["file"]) == ("41", 5)
        assert not list(Path("/tmp").glob(f"profiler-daemon-*_{job.pid}.json"))

        job.do("own = torch.profiler.profile(); own.start()")
        assert capture(daemon.socket, tmp_path, "--pid", job.pid, status=1)[0]["reason"] == "busy"
        job.do("own.stop()")
        job.finish()


# A new /tmp, which keeps only the sockets' folder, and this checkout and Python if they lie there.
OWN_TMP = """\
import os, subprocess, sys
paths = sorted({*sys.argv[1:3], sys.prefix, sys.base_prefix})
kept = {path: os.open(path, os.O_RDONLY) for path in paths if path.startswith("/tmp/")}
subprocess.run(["mount", "-t", "tmpfs", "tmp", "/tmp"], check=True)
for path, fd in kept.items():
    os.makedirs(path, exist_ok=True)
    subprocess.run(["mount", "-c", "--bind", f"/proc/self/fd/{fd}", path], pass_fds=[fd], check=True)
os.execv(sys.argv[3], sys.argv[3:])
"""


@needs_root
@needs_program("unshare", "util-linux")
@pytest.mark.parametrize("kind", ["stock", "attached"])
@pytest.mark.system
def test_a_job_in_its_own_pid_and_mount_namespaces(start_daemon, kineto, folder, tmp_path, kind):
    config, environment = kineto
    daemon = start_daemon(config)
    container = ["unshare", "--pid", "--mount-proc", "--kill-child", sys.executable, "-c", OWN_TMP, folder, ROOT]
    if kind == "attached":
        environment = {"PROFILER_DAEMON_SOCKET": daemon.socket}
    with training([*container, *TRAINER, *["attach"] * (kind == "attached")], **environment) as launcher:
        assert launcher.own_pid == 1
        await_jobs(daemon, kind)
        (target,) = capture(daemon.socket, tmp_path, "--pid", launcher.pid, "--steps", 3)
    assert len(target["trace"].slices("planted")) >= 3  # Kineto stops on another thread, and so can run over.
    assert_counted(target["trace"])
    assert (target["kind"], {op["pid"] for op in target["trace"].slices("planted")}) == (kind, {1})


def test_any_other_process_gives_counters_and_says_how_to_get_ops(shared_daemon, tmp_path):
    with running(BUSY) as job:
        for address in (shared_daemon.socket, "absent.sock"):
            (target,) = capture(address, tmp_path, "--pid", job.pid, "--duration", "200ms")
            assert "KINETO_USE_DAEMON=1" in target["notes"][0]
            (whole,) = target["trace"].slices("Capture")
            assert whole["dur"] > 199_000
            assert whole["args"]["on_cpu_us"] + whole["args"].get("runnable_us", 0) > 0.9 * whole["dur"]
            assert target["trace"].slices("On CPU")


def test_a_plain_process_carries_the_job_of_its_environment(shared_daemon, tmp_path):
    with running(BUSY, lambda command: ["env", "TORCHELASTIC_RUN_ID=sweep", "RANK=2", *command]) as job:
        (target,) = capture(shared_daemon.socket, tmp_path, "--pid", job.pid, "--duration", "100ms")
    assert whose(target["file"]) == ("sweep", 2)


def test_what_a_rule_saves_of_a_stock_job_carries_its_job(start_daemon, kineto, tmp_path):
    config, environment = kineto
    rule = "{name: hot, when: {series: process_cpu_seconds, above: 1%}}"
    daemon = start_daemon(f"{config}\ntriggers: [{rule}]\nhistory: {{processes: 0}}")

    def saved():
        listed = json.loads(cli("captures", "list", "--json", "--socket", daemon.socket).stdout)["captures"]
        return [each["id"] for each in listed if each["pid"] == job.pid]

    with training(TRAINER, SLURM_JOB_ID=42, **environment) as job, Client(daemon.socket) as client:
        await_jobs(daemon, "stock")
        client.subscribe(pid=job.pid, per_op=False)
        (name,) = wait_for(saved)
    _, history = cli("captures", "get", name, "-o", tmp_path, "--socket", daemon.socket).stdout.split()
    assert whose(history)[0] == "42"


def test_a_process_that_exits_meanwhile(shared_daemon):
    with running(BUSY) as job, Client(shared_daemon.socket) as client:
        client.send(type="trace", pid=job.pid, duration=60 * 10**9)
        client.until("capture")
        job.kill()
        assert client.refusal()[0] == "exited"


def test_when_the_name_is_taken_it_says_so_and_takes_it_later(start_daemon, kineto, folder):
    (folder / "k").mkdir()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as dynolog:
        dynolog.bind(f"{folder}/k/dynolog")
        daemon = start_daemon(kineto[0])
        assert "dynolog, or another daemon, holds" in daemon.status()["kineto"]["reason"]
        assert "holds Kineto's socket" in daemon.log
    wait_for(lambda: daemon.status()["kineto"]["state"] == "ok")


@contextlib.contextmanager
def poller(path):
    """This process, asking as Kineto does."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind(path)

        def ask(kind, body, patience=PATIENCE):
            sock.settimeout(patience)
            sock.sendto(struct.pack("=Q32s", len(body), kind) + body, f"{os.path.dirname(path)}/dynolog")
            with contextlib.suppress(TimeoutError):
                return sock.recv(4096)[40:]

        yield ask


POLL = struct.pack("=iiqi", 3, 1, 0, 1)  # It claims to be pid 1.


def test_only_the_kernels_word_names_the_sender_and_a_gpu_job_warms_up(start_daemon, kineto, folder):
    daemon = start_daemon(kineto[0])
    with poller(f"{folder}/k/dynoconfigclient1") as ask, Client(daemon.socket) as client:
        assert (ask(b"req", b"\0", 0.2), ask(b"what", POLL, 0.2), daemon.status()["jobs"]) == (None, None, [])
        assert ask(b"ctxt", struct.pack("=iiq", 0, 1, 0)) == struct.pack("=i", 1)
        assert [job["pid"] for job in daemon.status()["jobs"]] == [os.getpid()]
        client.send(type="trace", pid=os.getpid(), steps=4, activities=["cuda"], options=["with_flops"], timeout=10**9)
        client.until("capture")
        config = dict(line.split("=") for line in wait_for(lambda: ask(b"req", POLL)).decode().splitlines())
        assert client.refusal()[0] == "timed_out"
    assert (config["ACTIVITIES_ITERATIONS"], config["ACTIVITIES_WARMUP_PERIOD_SECS"]) == ("4", "1")
    assert (config["PROFILE_WITH_FLOPS"], "kernel" in config["ACTIVITY_TYPES"].split(",")) == ("true", True)


@pytest.mark.parametrize(
    ("driver", "activities", "seconds"),
    [
        ("nvidia", [], 1),
        ("amdgpu", ["cpu", "cuda"], 1),
        ("nvidia", ["kernel"], 1),
        ("nvidia", ["cpu"], 0),
        ("ext4", [], 0),
        ("ext4", ["privateuse1"], 1),
    ],
)
def test_a_job_that_names_no_gpu_warms_up_if_it_may_have_one(tmp_path, monkeypatch, driver, activities, seconds):
    (tmp_path / driver).mkdir()
    monkeypatch.setattr(protocol, "_MODULES", tmp_path)
    request = Trace(pid=1, activities=activities)
    text, lead = protocol.config_for(request, protocol.StockJob(Process(1, 0, 0)), "trace.json")
    assert f"ACTIVITIES_WARMUP_PERIOD_SECS={seconds}" in text.splitlines()
    assert lead == (1150 + 1000 * seconds) * 10**6  # Kineto drops a request that leaves no time to warm up.


def test_a_job_that_spells_the_folder_otherwise_is_never_answered(start_daemon, kineto, folder):
    """Kineto would abort on the answer."""
    daemon = start_daemon(kineto[0])
    with poller(f"{folder}/k//dynoconfigclient1") as ask:
        assert ask(b"ctxt", struct.pack("=iiq", 0, 1, 0), 0.2) is None
        records = Client(daemon.socket).ask("trace", pid=os.getpid(), duration=10**7)
    assert f"must be exactly {folder}/k" in [each for each in records if each["type"] == "capture"][-1]["note"]
