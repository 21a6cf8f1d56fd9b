"""Only the ranks of one capture of one job are compared, and only a DataLoader's worker loads data."""

import json
import sys

import pytest

from profiler_daemon.reports import json_view, text
from profiler_daemon.reports.export_tables import export_tables
from profiler_daemon.reports.page.ranks import heat_map
from profiler_daemon.reports.reading import make_report
from support import cli, needs_perf, run, wait_for
from support.jobs import running
from support.recordings import ON_CPU, PID
from support.scenes import RANGE, START, WORKER, Play, found
from support.traces import Merge, op, text_of
from support.training import await_jobs


def rank_file(folder, name, rank, work, wait, *, sleep=0, later=0, host="node7", parent=1, size=2, **identity):
    play = Play()
    play.now += later
    for _ in play.steps(20):
        play.op("aten::mm", work, blocked=sleep)
        start = play.op("backward", 10, blocked=wait, cat=RANGE)
        play.events.append(op("gloo:all_reduce", start, play.now - start, tid=PID + 2, cat=RANGE))
    recording = play.recording().add("note", source="client", pid=PID, **identity)
    recording.records[0]["host"] = host
    next(each for each in recording.records if each["type"] == "task")["parent"] = parent
    folder.mkdir(exist_ok=True)
    Merge(folder, text_of(play.events, distributedInfo={"rank": rank, "world_size": size}), recording, name)


def stragglers(report):
    return [(each.run.identity.job, each.run.identity.rank) for each in report.findings if each.cause == "straggler"]


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        ({"job_id": "7"}, {"job_id": "8"}, "2 jobs: job 7; job 8."),
        ({"job_id": "7"}, {"job_id": "7", "later": 10**7}, "2 captures of one job: job 7, capture 1 ("),
        ({"master_port": 1}, {"master_port": 2}, "2 jobs or captures"),
        ({}, {"later": 10**7}, "2 jobs or captures"),
        ({}, {"parent": 2}, "2 jobs or captures"),
        ({}, {"host": "other", "later": 5}, "2 jobs or captures"),
        ({}, {}, "4 jobs or captures"),
    ],
)
def test_two_healthy_jobs_give_no_straggler(tmp_path, first, second, said):
    """One computes and hardly waits, and the other mostly waits. Any rank of the first is late beside the second's."""
    for rank in range(2):
        rank_file(tmp_path, f"{rank}{'ab'[rank]}.json", rank, 90_000, 2000, **first)
        rank_file(tmp_path, f"{rank}{'ba'[rank]}.json", rank, 20_000, 72_000, **{"later": 5} | second)
    report = make_report([tmp_path])
    assert (report.findings, said in report.notes[0]) == ([], True)
    if first or second.keys() & {"later", "parent"}:
        export_tables([tmp_path], tmp_path / "tables")
        assert make_report([tmp_path / "tables"]).findings == []


def test_each_job_gets_its_own_straggler(tmp_path):
    for job, late in (("7", 0), ("8", 1)):
        for rank in range(2):
            times = (90_000, 2000) if rank == late else (20_000, 72_000)
            rank_file(tmp_path, f"{job}-{rank}.json", rank, *times, job_id=job, host=f"n{rank}", later=rank * 10**9)
    report = make_report([tmp_path])
    assert sorted(stragglers(report)) == [("7", 0), ("8", 1)]
    assert "The others wait for rank 1 on n1 of job 8." in " ".join(text.render(report).split())
    document = json.loads("".join(json_view.pieces(report)))
    assert [(each["job"], each["rank"]) for each in document["runs"]] == [("7", 0), ("7", 1), ("8", 0), ("8", 1)]
    assert {each["job"] for each in document["findings"]} == {"7", "8"}
    assert document["findings"][0]["time"].startswith("2026-")


def test_one_rank_each_of_two_captures_on_a_host_are_not_compared(tmp_path):
    rank_file(tmp_path, "a.json", 0, 90_000, 2000)
    rank_file(tmp_path, "b.json", 1, 20_000, 72_000, later=10**8)
    assert stragglers(make_report([tmp_path])) == []


def test_a_hung_job_with_all_its_ranks_is_not_said_to_lack_any(tmp_path):
    for rank in range(2):
        (tmp_path / f"{rank}.json").write_bytes(text_of([], distributedInfo={"rank": rank, "world_size": 2}))
    assert make_report([tmp_path]).notes == []
    assert "Only 1 of the job's 2 ranks are here" in make_report([tmp_path / "0.json"]).notes[0]


def test_torch_distributeds_rank_comes_before_slurms(tmp_path):
    code = """\
import torch, sys
from profiler_daemon.client.identity import own_identity
def main(rank):
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    assert own_identity()["rank"] == rank
    torch.distributed.destroy_process_group()
    assert own_identity()["rank"] == rank
assert own_identity()["rank"] == 5
torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""
    run([sys.executable, "-c", code, tmp_path / "store"], env={"SLURM_PROCID": 5, "GLOO_SOCKET_IFNAME": "lo"})


def test_a_sleeping_worker_beside_a_busy_child_waits(tmp_path):
    play = Play()
    for _ in play.steps(30):
        play.batch(100_000, worker_computes=False)
        play.op("aten::mm", 29_000)
    recording = play.recording().add("task", key=WORKER, process=WORKER, name="pt_data_worker")
    recording.thread(9, 9, parent=PID, name="logger").switches([(START - 1, ON_CPU)], 9)
    assert found(play.report(tmp_path, recording)) == [("dataloader_wait", 1, 30, 100)]


BESIDE_A_LOGGER = """\
import os, sys, time, torch, profiler_daemon
if not os.fork():
    parent = os.getppid()
    while os.getppid() == parent: pass
    os._exit(0)
profiler_daemon.attach()
torch.set_num_threads(1)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters())
for _ in torch.utils.data.DataLoader(range(10**6), num_workers=1, collate_fn=lambda _: time.sleep(0.1), multiprocessing_context="fork"):
    model(torch.ones(8)).sum().backward()
    optimizer.step()
"""  # noqa: E501


@needs_perf
@pytest.mark.system
def test_a_real_sleeping_worker_beside_a_busy_child_in_a_trace_and_in_a_recording(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("PROFILER_DAEMON_SOCKET", daemon.socket)
    monkeypatch.setenv("SLURM_JOB_ID", "8812")
    with running(BESIDE_A_LOGGER) as job:
        wait_for(lambda: await_jobs(daemon, "attached")[0]["step"] > 5)
        cli("trace", "--pid", job.pid, "--steps", 8, "-o", tmp_path / "traces", "--no-report")
        cli("record", "--pid", job.pid, "--duration", "2s", "-o", tmp_path / "run.msgpack")
    for source in ("traces", "run.msgpack"):
        report = make_report([tmp_path / source])
        assert (report.findings[0].cause, report.runs[0].identity.job) == ("dataloader_wait", "8812")
        assert "dataloader_cpu" not in [each.cause for each in report.findings]
        assert "pt_data_worker (child)" in {each.owner.title for each in report.runs[0].series}


def test_the_heat_map_shades_each_job_against_itself(tmp_path):
    for job, work in (("7", 90_000), ("8", 20_000)):
        for rank in range(2):
            rank_file(tmp_path, f"{job}-{rank}.json", rank, work, 2000, job_id=job)
    assert {cell for row in heat_map(make_report([tmp_path]).runs, 1)["ratios"] for cell in row} == {1}


def test_a_straggler_that_sleeps_is_not_sent_to_another_host(tmp_path):
    rank_file(tmp_path, "0.json", 0, 20_000, 72_000)
    rank_file(tmp_path, "1.json", 1, 20_000, 2000, sleep=70_000)
    (finding,) = make_report([tmp_path]).findings
    assert finding.evidence[1] == "It slept 70 ms longer than they did, outside collectives."
    assert "another host" not in finding.advice
