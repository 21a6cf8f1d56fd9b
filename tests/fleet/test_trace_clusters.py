"""`fleet trace` on a real DDP job, through a real Slurm and a real sshd."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from support import COMMAND, OPTIONAL, ROOT, cli, needs_perf, needs_program, needs_root, wait_for
from support.ddp_cluster import JOB, JOB_ENVIRONMENT, Cluster, await_ranks, inner
from support.merged import Trace
from support.slurm import start_slurm
from support.sshd import start_sshd

pytestmark = [
    pytest.mark.system,
    pytest.mark.alone,
    pytest.mark.filterwarnings("ignore::FutureWarning:hta"),
    needs_root,
    needs_perf,
    needs_program("ip", "iproute2"),
]
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason=f"{OPTIONAL}needs a core for each rank")


@pytest.fixture(scope="class")
def cluster():
    folder = Path(tempfile.mkdtemp(prefix="pd-"))
    made = Cluster(folder)
    yield made
    made.close()
    shutil.rmtree(folder)


def same_steps(folder):
    """The steps that both ranks' merged traces cover."""
    traces = [Trace(path) for path in sorted(folder.glob("*.pt.trace.json*"))]
    assert [trace.top["distributedInfo"]["rank"] for trace in traces] == [0, 1]
    first, second = ([int(step["name"].split("#")[1]) for step in trace.slices("ProfilerStep#")] for trace in traces)
    assert first == second
    assert all(None not in trace.values("ProfilerStep#", "on_cpu_us") for trace in traces)
    return first


def check_hta_opens(folder, steps):
    from hta.trace_analysis import TraceAnalysis

    analysis = TraceAnalysis(trace_dir=str(folder), include_last_profiler_step=True)
    assert {rank: analysis.t.get_iterations(rank) for rank in analysis.t.traces} == {0: steps, 1: steps}


def check_straggler(folder, rank):
    findings = json.loads(cli("report", folder, "--json").stdout)["findings"]
    stragglers = [(each["rank"], each["host_cause"]) for each in findings if each["cause"] == "straggler"]
    assert stragglers[:1] == [(rank, "cpu_contention")], findings


def reasons(done):
    return {host["host"]: host["reason"] for host in json.loads(done.stdout)["hosts"]}


@needs_program("slurmctld", "slurmctld")
@needs_program("slurmd", "slurmd")
@needs_program("srun", "slurm-client")
class TestSlurm:
    @pytest.fixture(scope="class")
    @staticmethod
    def nodes(cluster):
        """Both nodes see one daemon, and so both ranks."""
        daemon, nodes = cluster.daemon("both"), start_slurm(cluster)
        cluster.environment["PROFILER_DAEMON_SOCKET"] = daemon.socket
        cluster.start(["srun", "--nodes=2", "--ntasks-per-node=1", *JOB], env=JOB_ENVIRONMENT)
        await_ranks([daemon])
        return nodes

    @needs_two_cores
    def test_one_command_gathers_the_same_steps_and_the_straggler_is_named(self, cluster, nodes, tmp_path):
        inside_another_job = {"SLURM_NTASKS_PER_NODE": 8, "SLURM_LABELIO": 1, "SLURM_JOB_ID": 77}
        with cluster.neighbours(rank=1):
            words = ["--job", 1, "--steps", 8, "--gzip", "-o", tmp_path, "--json"]
            found = json.loads(cluster.cli("fleet", "trace", *words, env=inside_another_job).stdout)
        assert [(target["host"], target["rank"]) for target in found["targets"]] == [("n1", 0), ("n2", 1)]
        first = found["targets"][0]["start_step"]
        assert same_steps(tmp_path) == list(range(first, first + 8))
        check_hta_opens(tmp_path, same_steps(tmp_path))
        check_straggler(tmp_path, 1)

    def test_the_journals_are_gathered_and_a_stopped_rank_is_named(self, cluster, nodes):
        def ask(action):
            return json.loads(cluster.cli("fleet", action, "--job", 1, "--json").stdout)

        assert ask("stacks")["findings"] == []
        runs = ask("report")["runs"]
        assert [run["rank"] for run in runs] == [0, 1]
        cluster.run(["sh", "-c", f"kill -STOP {runs[1]['pid']}"])
        try:
            found = ask("stacks")
        finally:
            cluster.run(["sh", "-c", f"kill -CONT {runs[1]['pid']}"])
        assert ([each["ranks"] for each in found["findings"]], found["groups"][0]["ranks"]) == ([[1]], [1])

    def test_an_unknown_job_is_refused(self, cluster, nodes, tmp_path):
        done = cluster.cli("fleet", "trace", "--job", 99, "-o", tmp_path, check=False)
        assert (done.returncode, "Slurm shows no job 99" in done.stderr) == (1, True)

    def test_a_hung_node_costs_only_its_own_result(self, cluster, nodes, tmp_path):
        slurmd = inner(nodes["n2"])
        slurmd.suspend()
        done = cluster.cli("fleet", "trace", "--job", 1, "-o", tmp_path, "--json", check=False)
        assert done.returncode == 3, done.stderr
        assert [host for host, reason in reasons(done).items() if reason] == ["n2"]
        assert list(tmp_path.glob("rank0_n1_*.pt.trace.json"))
        assert not cluster.processes("--overlap")
        assert cluster.run(["squeue", "--noheader", "--format=%T"]).stdout == "RUNNING\n"


@needs_program("slurmctld", "slurmctld")
@needs_program("slurmd", "slurmd")
@needs_program("srun", "slurm-client")
class TestHeterogeneousSlurm:
    def test_an_id_means_all_components_and_an_offset_one(self, cluster):
        start_slurm(cluster)
        daemon = cluster.daemon("both")
        cluster.environment["PROFILER_DAEMON_SOCKET"] = daemon.socket
        component = ["--nodes=1", sys.executable, ROOT / "tests/support/light_job.py"]
        cluster.start(["srun", *component, ":", *component])
        await_ranks([daemon])

        def ask(action, job):
            return json.loads(cluster.cli("fleet", action, "--job", job, "--json").stdout)

        assert [(run["job"], run["rank"]) for run in ask("report", 1)["runs"]] == [("1", 0), ("1", 1)]
        missing = ["--remote-command", "/no/such"]  # Each node that is tried says so.
        for job, nodes in {"1": ["n1", "n2"], "1+0": ["n1"], "1+1": ["n2"], "2": ["n2"]}.items():
            lines = cluster.cli("fleet", "stacks", "--job", job, *missing, check=False).stderr.splitlines()
            assert [line.split(": ")[:2] for line in lines] == [[node, "not installed"] for node in nodes]


@needs_program("sshd", "openssh-server")
class TestSsh:
    @pytest.fixture(scope="class")
    @staticmethod
    def words(cluster):
        """Each host has a daemon of its own, which sees one rank."""
        daemons = [cluster.daemon(f"node{rank}") for rank in range(2)]
        for rank, daemon in enumerate(daemons):
            own = {"RANK": rank, "TORCHELASTIC_RUN_ID": "a b;$(c)", "PROFILER_DAEMON_SOCKET": daemon.socket}
            # In the tests' own session, the scheduler can starve a rank for seconds beside its neighbours.
            cluster.start(["setsid", *JOB], env=JOB_ENVIRONMENT | own)
        config = start_sshd(cluster, {"node01": daemons[0].socket, "node02": daemons[1].socket, "bare": "/none.sock"})
        await_ranks(daemons)
        return ["fleet", "trace", "--ssh-config", config]

    @needs_two_cores
    def test_one_command_gathers_the_same_steps_and_the_straggler_is_named(self, cluster, words, tmp_path):
        out = tmp_path / "it's $(here)"
        with cluster.neighbours(rank=0):
            done = cluster.cli(*words, "--hosts", "node[01-02]", "--job", "a b;$(c)", "--steps", 8, "-o", out)
        assert sorted(out.iterdir()) == [out / "manifest.yaml", *map(Path, done.stdout.splitlines())]
        assert len(same_steps(out)) == 8
        check_hta_opens(out, same_steps(out))
        check_straggler(out, 0)
        assert "Hosts: " in done.stderr
        assert "There is no summary" not in done.stderr
        for host in yaml.safe_load((out / "manifest.yaml").read_text())["hosts"]:
            assert abs(host["clock_offset_ns"]) <= host["clock_uncertainty_ns"]  # It is the same clock.

    def test_dead_and_hung_hosts_cost_only_their_own_results(self, cluster, words, tmp_path):
        hosts = "hung,dead,bare,node[01-02]"
        done = cluster.cli(*words, "--hosts", hosts, "--timeout", "1h", "-o", tmp_path, "--json", check=False)
        assert done.returncode == 3, done.stderr
        failures = {"hung": "timed_out", "dead": "unreachable", "bare": "no_daemon"}
        assert reasons(done) == failures | {"node01": None, "node02": None}
        assert all(f"{host}: {reason.replace('_', ' ')}: " in done.stderr for host, reason in failures.items())
        assert same_steps(tmp_path)
        assert not cluster.processes("BatchMode")

    def test_only_tables_travel(self, cluster, words, tmp_path):
        import duckdb

        done = cluster.cli(*words, "--hosts", "node[01-02]", "--steps", 3, "--format", "parquet", "-o", tmp_path)
        endings = sorted(path.name.split(".", 2)[-1] for path in tmp_path.iterdir())
        assert endings == sorted(["yaml", *["steps.parquet", "ops.parquet", "series.parquet"] * 2])
        counts = duckdb.sql(f"select count(distinct rank) from '{tmp_path}/*.steps.parquet' group by step").fetchall()
        assert counts == [(2,)] * 3
        assert "There is no summary" not in done.stderr

    def test_a_missing_command_is_named(self, cluster, words, tmp_path):
        remote = f"'/no such; touch {tmp_path}/ran'"
        done = cluster.cli(*words, "--hosts", "node01", "--remote-command", remote, "-o", tmp_path, check=False)
        assert done.returncode == 1
        assert "node01: not installed: profiler-daemon was not found there" in done.stderr
        assert not list(tmp_path.iterdir())

    def test_ctrl_c_leaves_nothing_running(self, cluster, words, tmp_path):
        scratch = cluster.folder / "ssh/tmp"
        command = [*COMMAND, *words, "--hosts", "node[01-02],hung", "--duration", "10m", "-o", tmp_path]
        process = cluster.start(command, stderr=subprocess.DEVNULL)
        wait_for(lambda: len(list(scratch.iterdir())) == 2, timeout=60)
        inner(process).send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert not cluster.processes("BatchMode")
        wait_for(lambda: not cluster.processes("fleet-agent"))
        assert not [*scratch.iterdir(), *tmp_path.iterdir()]
