"""The first release's client, taken from the history, against today's daemon."""

import json
import shutil
import sys

import pytest

from support import OPTIONAL, ROOT, needs_perf, run
from support.daemons import load, of_type, rows, spans
from support.merged import Trace
from support.training import TRAINER, assert_counted, await_jobs, training

RELEASE = "01e8d3b"
PROFILED = """
import os, sys, torch, profiler_daemon
from jobs import fresh_pages, touch

memory = fresh_pages(100)
with profiler_daemon.profile() as prof:
    with torch.profiler.record_function("planted"):
        touch(memory)
    print(os.getpid(), flush=True)
    input()
prof.export_chrome_trace(sys.argv[1])
"""

pytestmark = [pytest.mark.system, needs_perf]


@pytest.fixture(scope="module")
def released(tmp_path_factory, shared_daemon):
    """The environment in which Python imports the release, and finds today's daemon."""
    git = ["git", "-C", ROOT]
    if not shutil.which("git") or run([*git, "cat-file", "-e", f"{RELEASE}^{{commit}}"], check=False).returncode:
        pytest.skip(f"{OPTIONAL}needs commit {RELEASE} in the history")
    folder = tmp_path_factory.mktemp("release")
    run([*git, "archive", "-o", folder / "source.tar", RELEASE])
    run(["tar", "-xf", "source.tar"], cwd=folder)
    environment = {"PYTHONPATH": f"{folder}/src:{ROOT}/tests/support", "PROFILER_DAEMON_SOCKET": shared_daemon.socket}
    imported = run([sys.executable, "-c", "import profiler_daemon; print(profiler_daemon.__file__)"], env=environment)
    assert imported.stdout.startswith(str(folder))
    return environment


@pytest.fixture(scope="module")
def job(released, shared_daemon):
    with training([*TRAINER, "attach"], **released) as job:
        await_jobs(shared_daemon, "attached")
        yield job
        job.finish()


def command(released, *words):
    return run([sys.executable, "-m", "profiler_daemon", *words], env=released).stdout


def test_profile(released, shared_daemon, tmp_path):
    with training([sys.executable, "-c", PROFILED, tmp_path / "trace.json"], **released) as job:
        # It would count just as well through a private daemon of its own version.
        assert job.pid in [each["pid"] for each in shared_daemon.status()["jobs"]]
        job.communicate("\n", timeout=60)
        assert job.returncode == 0
    assert_counted(Trace(tmp_path / "trace.json"), steps=1)


def test_attach_and_trace(released, job, tmp_path):
    answer = command(released, "trace", "--pid", job.pid, "--steps", 3, "-o", tmp_path, "--json")
    (target,) = json.loads(answer)["targets"]
    assert (target["kind"], target["reason"]) == ("attached", None)
    assert_counted(Trace(target["file"]), steps=3)


def test_record(released, job, tmp_path):
    command(released, "record", "--pid", job.pid, "--duration", "2s", "-o", tmp_path / "recording")
    records = load(tmp_path / "recording")
    assert sum(count for _, tid, count in rows(records, "page-faults") if tid == job.pid) >= 100
    assert spans(records, "step")  # Only the daemon that the job is attached to has them.
    assert of_type(records, "end")


def test_status(released, shared_daemon, job):
    status = json.loads(command(released, "status", "--json"))
    assert status["pid"] == shared_daemon.pid
    assert (job.pid, "attached") in [(each["pid"], each["kind"]) for each in status["jobs"]]
    assert str(job.pid) in command(released, "status")
