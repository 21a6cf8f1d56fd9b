import os
import signal

import psutil

from support import wait_for
from support.daemons import Client, load, of_type
from support.jobs import running

JOB = """\
import os, sys, profiler_daemon
for _ in range(2):
    with profiler_daemon.record() as recording:
        pass
recording.save({path!r})
print([name for name in ("numpy", "torch") if name in sys.modules], flush=True)
try:
    os.wait()
except ChildProcessError:
    print("no child", flush=True)
input()
"""


def test_one_private_daemon_serves_a_job_and_dies_with_it(tmp_path, monkeypatch):
    monkeypatch.setenv("JOB_TAG", str(tmp_path))

    def tagged():
        processes = psutil.process_iter(["environ"])
        return {each.pid for each in processes if (each.info["environ"] or {}).get("JOB_TAG") == str(tmp_path)}

    with running(JOB.format(path=str(tmp_path / "run.msgpack"))) as job:
        assert [job.stdout.readline(), job.stdout.readline()] == ["[]\n", "no child\n"]
        (daemon,) = tagged() - {job.pid}
        os.kill(daemon, signal.SIGUSR1)  # As Slurm sends a job's signals to all of its processes.
        listening = next(each.laddr for each in psutil.Process(daemon).net_connections("unix") if each.laddr)
        assert Client(f"\0{listening[1:]}").status()["pid"] == daemon
    wait_for(lambda: not tagged())
    assert {task["process"] for task in of_type(load(tmp_path / "run.msgpack"), "task")} == {job.pid}
