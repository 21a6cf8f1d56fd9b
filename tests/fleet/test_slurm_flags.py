"""Other releases of Slurm, and pyxis, played by scripts in place of srun and squeue."""

import pytest

from profiler_daemon import jobs
from profiler_daemon.errors import ProfilerError
from profiler_daemon.fleet.slurm import through_slurm
from support import cli

PLAIN, HETEROGENEOUS = "7|RUNNING|n1|7", "7|RUNNING|n[1-2]|7+0\n8|RUNNING|n[2-3]|7+1\n9|COMPLETED|n4|7+2"


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    def install(flags, rows):
        scripts = {"srun": f"[ $1 = --help ] || exit 127; echo ' {flags}'", "squeue": f"echo '{rows}'"}
        for name, text in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    return install


@pytest.mark.parametrize(("flags", "overlaps"), [("--ntasks --overlap", True), ("--ntasks", False), ("", True)])
def test_the_step_takes_nothing_from_the_job_and_overlaps_where_it_can(slurm, flags, overlaps):
    slurm(flags, PLAIN)
    words = through_slurm("7", None, 60).commands["n1"]
    assert ("--overlap" in words, "--mem=0" in words, "--gres=none" in words) == (overlaps, True, True)


@pytest.mark.parametrize("flag", ["--het-group", "--pack-group"])
def test_each_node_of_a_heterogeneous_job_is_entered_once(slurm, flag):
    slurm(f"--ntasks {flag}=value", HETEROGENEOUS)
    commands = through_slurm("7", None, 60).commands
    groups = {"n1": 0, "n2": 0, "n3": 1}
    assert {node: words[1:3] for node, words in commands.items()} == {
        node: ["--jobid=7", f"{flag}={group}"] for node, group in groups.items()
    }
    assert list(through_slurm("7+1", None, 60).commands) == ["n2", "n3"]


@pytest.mark.parametrize(
    ("job", "rows", "why"),
    [
        ("7+5", HETEROGENEOUS, "shows no job"),
        ("7+2", HETEROGENEOUS, "is completed"),
        ("7", "8|RUNNING|n1|7_0\n7|RUNNING|n2|7_1", "Name one task of an array"),
    ],
)
def test_refusals(slurm, job, rows, why):
    slurm("", rows)
    with pytest.raises(ProfilerError, match=why):
        through_slurm(job, None, 60)


@pytest.mark.parametrize("name", ["SLURM_HET_JOB_ID", "SLURM_JOB_ID_HET_GROUP_0", "SLURM_JOB_ID_PACK_GROUP_0"])
def test_a_component_is_named_by_the_whole_job(name):
    assert jobs.identity({"SLURM_JOB_ID": "8", name: "7"})["job_ids"] == ["7", "8"]
    assert jobs.identity({"SLURM_JOB_ID": "7", name: "7"})["job_ids"] == ["7"]


@pytest.mark.parametrize("has_pyxis", [True, False])
def test_with_pyxis_a_missing_agent_is_explained(slurm, has_pyxis):
    slurm("--ntasks" + " --container-image=IMAGE" * has_pyxis, PLAIN)
    assert ("outside the job's container" in cli("fleet", "stacks", "--job", 7, check=False).stderr) == has_pyxis
