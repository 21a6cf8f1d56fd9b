"""`run` as in a restricted pod: no daemon, no perf events, a CPU quota, and a read-only root."""

import json
import sys

import pytest

from support import COMMAND, ROOT, cli, run

SUPPORT = ROOT / "tests/support"
IN_POD = {"KUBERNETES_SERVICE_HOST": "set in every pod"}
ONLY_IN_TMPDIR = """
import os, tempfile
from profiler_daemon.cli import main
tempfile._candidate_tempdir_list = lambda: [os.environ["TMPDIR"]]
main()
"""


@pytest.mark.parametrize("has_steps", [True, pytest.param(False, marks=pytest.mark.system)])
def test_a_throttled_job_gets_its_quota_and_its_slow_function(quarter_core, tmp_path, has_steps):
    job = [sys.executable, SUPPORT / "tokenizing_job.py", "--cgroup", quarter_core, *["--no-steps"] * (not has_steps)]
    length = ["--skip", 2, "--steps", 6] if has_steps else ["--duration", "1m"]
    words = ["run", "--socket", tmp_path / "none.sock", *length, "-o", tmp_path / "out", "--", *job]
    done = run([sys.executable, SUPPORT / "no_perf.py", *COMMAND, *words], env=IN_POD)
    assert "this pod's seccomp profile blocks perf_event_open" in done.stderr
    found = json.loads(cli("report", tmp_path / "out", "--json").stdout)
    message = next(each["message"] for each in found["findings"] if each["cause"] == "cpu_throttling")
    assert "25 ms per 100 ms" in message
    assert "resources.limits.cpu in the pod's spec, which is 250m" in message
    assert "tokenize (tokenizing_job.py:" in " ".join(done.stderr.split())


def test_with_no_temporary_folder_the_output_serves(tmp_path):
    words = ["run", "--socket", tmp_path / "none.sock", "-o", tmp_path, "--", "mktemp"]
    done = run([sys.executable, "-c", ONLY_IN_TMPDIR, *words], env=IN_POD | {"TMPDIR": "/proc/none"}, check=False)
    assert done.stdout.startswith(f"{tmp_path}/")
    assert "Mount an emptyDir volume at /tmp in the pod's spec" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("env", "advice"), [({}, "choose another path"), (IN_POD, "a volume of the pod's spec")])
def test_an_output_that_cannot_be_written_is_refused(env, advice):
    done = cli("run", "-o", "/proc/traces", "--", "true", env=env, check=False)
    assert (done.returncode, advice in done.stderr) == (1, True)
