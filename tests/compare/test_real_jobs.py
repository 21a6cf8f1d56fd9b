"""The command and the Python names, on a real job with a change that no noise can hide."""

import json
import sys

import pytest

import profiler_daemon
from support import cli, needs_perf, run, wait_for

JOB = """
import sys, time, torch, profiler_daemon

def post_metrics():
    time.sleep(0.25)

def train(is_slow):
    torch.set_num_threads(1)
    weights = torch.ones(128, 128, requires_grad=True)
    optimizer = torch.optim.SGD([weights], 0.1)
    with profiler_daemon.profile(record_shapes=True) as prof:
        for _ in range(8):
            time.sleep(0.03)
            if is_slow:
                post_metrics()
            (torch.ones(64 + 64 * is_slow, 128) @ weights).sum().backward()
            optimizer.step()
    return prof

train(False).export_chrome_trace("before/trace.json")
prof = train(True)
first = prof.report()
prof.export_chrome_trace("after/trace.json")
print(first.findings[0].cause, first.findings[0].where[0].function, prof.report().findings[0].where[0].line)
"""

pytestmark = needs_perf


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    (folder / "train.py").write_text(JOB)
    return folder, run([sys.executable, "train.py"], cwd=folder).stdout


def test_a_profile_reports_with_no_file_and_still_exports(job):
    assert job[1] == "blocking_call post_metrics 5\n"


def test_the_objects_print_what_the_commands_print(job, monkeypatch):
    monkeypatch.chdir(job[0])
    for words, found in (
        (["report", "after"], profiler_daemon.report("after")),
        (["compare", "before", "after"], profiler_daemon.compare("before", "after")),
    ):
        assert cli(*words).stdout == f"{found}\n" == f"{found!r}\n"
        assert json.loads(cli(*words, "--json").stdout) == found.to_dict()
    first = next(each for each in found.differences if each.kind == "function")
    assert (found.verdict, first.name, first.status, first.line) == ("slower", "post_metrics", "new", 5)
    assert first.extra_us == pytest.approx(250_000, rel=0.2)
    assert any(each.after.startswith("float[128, 128]") for each in found.setup)


def test_the_gate_fails_only_above_its_limit(job):
    def status(before, after, limit):
        return cli("compare", before, after, "--fail-above", limit, check=False, cwd=job[0]).returncode

    assert status("before", "after", "5%") == 4
    assert status("before", "after", "9000 %") == status("after", "before", "5%") == 0
    assert status("before", "after", "5") == 2


def test_tables_compare_as_their_traces_do(job, tmp_path):
    for name in ("before", "after"):
        cli("export", job[0] / name, "--format", "parquet", "-o", tmp_path / name)
    traces, tables = (profiler_daemon.compare(each / "before", each / "after") for each in (job[0], tmp_path))
    assert (tables.change, tables.interval, tables.setup) == (traces.change, traces.interval, traces.setup)
    assert tables.differences == [each for each in traces.differences if each.kind != "function"]
    assert (
        "B has no stacks, so functions are not compared."
        in profiler_daemon.compare(job[0] / "before", tmp_path / "after").notes
    )


def test_a_name_that_is_neither_a_file_nor_a_job_says_so(job, shared_daemon):
    done = cli("compare", "befor", "after", "--socket", shared_daemon.socket, check=False, cwd=job[0])
    assert done.returncode == 1
    assert "befor is no file or folder. As a job's id: the journal holds no job" in done.stderr


ATTACHED = """
import sys, time, profiler_daemon
def wait_for_data():
    time.sleep(float(sys.argv[1]))
profiler_daemon.attach()
for _ in range(25):
    wait_for_data()
    profiler_daemon.step()
"""


def test_jobs_in_the_journal_compare_by_their_ids(start_daemon, tmp_path):
    daemon = start_daemon()
    (tmp_path / "job.py").write_text(ATTACHED)
    for name, wait in ((1, 0.03), (2, 0.12)):
        run(
            [sys.executable, tmp_path / "job.py", wait],
            env={"PROFILER_DAEMON_SOCKET": daemon.socket, "SLURM_JOB_ID": name},
        )

    def ended():
        return [
            each
            for each in json.loads(cli("jobs", "--json", "--socket", daemon.socket).stdout)["jobs"]
            if each.get("ended")
        ]

    wait_for(lambda: len(ended()) == 2)
    found = profiler_daemon.compare(1, "2", socket=daemon.socket)
    assert (found.verdict, found.to_dict()["after"]["name"]) == ("slower", "job 2")
    assert profiler_daemon.report(job=2, socket=daemon.socket).to_dict()["runs"][0]["step_us"]["p50"] >= 120_000
