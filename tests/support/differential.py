"""Running a seeded job alone and under `run`, `attach` and `profile`. It must do the same, and be captured."""

import os
import subprocess
import sys

from support import COMMAND, ROOT, old_torch, run
from support.daemons import Client, of_type
from support.merged import Trace
from support.training import await_jobs, step_numbers

JOB = ROOT / "tests/support/seeded_job.py"
GRAPHS = ["compiled_model", "compiled_optimizer", "fullgraph_optimizer", "compiled_loop"]
PLAIN = ["eager", "scripted", "ddp", "forked_workers", "spawned_workers", "grad_scaler", "lbfgs", "two_optimizers"]


def outcome(command, environment):
    done = run(command, check=False, env=environment)
    assert "profiler-daemon:" not in done.stderr
    return done.returncode, done.stdout


def attached(command, environment, daemon, folder, ranks):
    with subprocess.Popen(command, stdout=-1, text=True, env=os.environ | environment) as job:
        try:
            clients = [Client(daemon.socket) for _ in range(ranks)]
            for client, each in zip(clients, await_jobs(daemon, "attached", ranks), strict=True):
                client.send(type="trace", pid=each["pid"], steps=5, start_step=4, options=["record_shapes"])
                assert client.until("capture")["state"] == "waiting"
        finally:
            (folder / "go").touch()
        for client in clients:
            with client:
                *_, trace, _, done = of_type(list(client), "capture")
            assert (trace["part"], done["state"], done["note"]) == ("trace", "done", "")
        stdout, _ = job.communicate()
    return job.returncode, stdout


def assert_the_same(daemon, tmp_path, case, version):
    python = old_torch.python_with(version) if version else sys.executable
    environment = {"PROFILER_DAEMON_SOCKET": daemon.socket, "GLOO_SOCKET_IFNAME": "lo", **old_torch.ENVIRONMENT}
    ranks = 2 if case == "ddp" else 1

    def job(way):
        (tmp_path / way).mkdir()
        return [python, str(JOB), case, way, str(tmp_path / way)]

    alone = outcome(job("alone"), environment)
    assert alone[0] == (7 if case == "failing" else 0)
    assert case == "failing" or (" 0 graphs" in alone[1]) != (case in GRAPHS)

    skip = 0 if case in GRAPHS else 4  # From the start, the capture is on while the job compiles.
    words = ["run", "--quiet", "--no-report", "--skip", skip, "-o", tmp_path / "traces", "--"]
    assert outcome([*COMMAND, *words, *job("run")], environment) == alone
    steps = [step_numbers(Trace(path)) for path in (tmp_path / "traces").iterdir()]
    assert steps == [list(range(skip, skip + 5))] * ranks

    assert attached(job("attach"), environment, daemon, tmp_path / "attach", ranks) == alone

    assert outcome(job("profile"), environment) == alone
    assert [Trace(path).summary["lost"] for path in (tmp_path / "profile").glob("*.json")] == [{}] * ranks
