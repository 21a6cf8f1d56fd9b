"""Pods as the daemon sees them: real cgroups with the kubelet's names, and its links to their logs."""

import contextlib
import json
import signal
import uuid

import pytest

from profiler_daemon.collectors.processes import Container, parse_container
from profiler_daemon.daemon.kubernetes.log_links import read_links
from support import COMMAND, ROOT, USER, as_user, cli, needs_root, run, wait_for
from support.daemons import Client, of_type
from support.jobs import running

UID, ID = "0a1b2c3d-0000-4000-8000-0123456789ab", "ab" * 32
SLICE = f"pod{UID.replace('-', '_')}.slice"


@pytest.mark.parametrize(
    "line",
    [
        f"4:cpu,cpuacct:/kubepods/burstable/pod{UID}/{ID}",
        f"0::/kubepods/pod{UID}/{ID}",
        f"0::/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-{SLICE}/cri-containerd-{ID}.scope",
        f"0::/kubepods.slice/kubepods-{SLICE}/crio-{ID}.scope/container",
        f"0::/system.slice/containerd.service/kubepods-burstable-{SLICE}:cri-containerd:{ID}",
        f"0::/../../kubepods-burstable-{SLICE}/docker-{ID}.scope",  # From the daemon's own cgroup namespace.
        f"0::/../../pod{UID}/{ID}",
        f"0::/../../../besteffort/pod{UID}/{ID}",
        f"0::/kubepods/pod{UID}/{ID}/user@0.service/kubepods/pod{'f' * 32}/{'f' * 64}",  # What it made itself.
    ],
)
def test_a_pod_is_known_by_its_outermost_cgroup(line):
    assert parse_container(f"9:name=systemd:/\n{line}\n".encode()) == Container(UID, ID)


@pytest.mark.parametrize(
    "path",
    [
        "/",
        f"/../{ID}",
        f"/system.slice/docker-{ID}.scope",
        f"/machine.slice/libpod-{ID}.scope",
        f"/user.slice/user-1000.slice/user@1000.service/kubepods/pod{UID}/{ID}",
    ],
)
def test_other_cgroups_are_no_pod(path):
    assert parse_container(f"0::{path}\n".encode()) == Container()


def link_log(folder, name, uid=UID, container_id=ID):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}_ml_main-{container_id}.log").symlink_to(f"/var/log/pods/ml_{name}_{uid}/main/0.log")


@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("train-x7k2p", "train"),
        ("a-b-12-x7k2p", "a-b"),
        ("bert-worker-3", "bert"),
        ("rank-0", None),
        ("my-model", None),
    ],
)
def test_without_labels_a_job_is_guessed_only_from_a_generated_name(tmp_path, name, job):
    link_log(tmp_path, name)
    (tmp_path / "other.log").touch()
    (listed,) = read_links(tmp_path).values()
    assert (listed.namespace, listed.name, listed.job, listed.containers) == ("ml", name, job, {ID: "main"})


JOB = """
import os, time, profiler_daemon
os.environ.update(SLURM_JOB_ID="other/job", PROFILER_DAEMON_SOCKET={!r})
profiler_daemon.attach()
while True:
    time.sleep(0.02)
    profiler_daemon.step()
"""


@pytest.fixture
def node(cpu_cgroup, folder, start_daemon):
    """A function that starts a daemon, and one that makes a pod and returns a wrapper for commands in it."""

    def start(config=""):
        (folder / "log").mkdir(exist_ok=True)
        mount = f'mount --bind {folder}/log /var/log && exec "$@"'
        return start_daemon(config, wrap=lambda command: ["unshare", "--mount", "sh", "-c", mount, "sh", *command])

    def pod(name):
        uid, container_id = str(uuid.uuid4()), uuid.uuid4().hex * 2
        link_log(folder / "log/containers", name, uid, container_id)
        (cgroup := cpu_cgroup / f"kubepods/pod{uid}/{container_id}").mkdir(parents=True)
        enter = ["sh", "-c", f'echo $$ >{cgroup}/cgroup.procs && exec "$@"', "sh"]
        return lambda command, uid=0: [*enter, *(as_user(uid, command) if uid else command)]

    return start, pod


@needs_root
def test_a_pod_is_named_and_sees_only_itself_whatever_its_uid(node):
    start, pod = node
    daemon = start("triggers: [{name: any, when: {series: process_threads, above: 0}}]\nhistory: {processes: 0}")
    mine, other = pod("train-0-x7k2p"), pod("stranger")

    def ask(wrap, *words):
        return json.loads(run(wrap([*COMMAND, *words, "--json", "--socket", daemon.socket])).stdout)

    def seen(wrap):
        return [
            len(ask(wrap, "status")["jobs"]),
            len(ask(wrap, "jobs")["jobs"]),
            len(ask(wrap, "captures", "list")["captures"]),
        ]

    with running(JOB.format(daemon.socket), lambda command: mine(command, USER)) as job:
        wait_for(lambda: of_type(Client(daemon.socket).ask("captures"), "saved"), 60)
        names = {"namespace": "ml", "name": "train-0-x7k2p", "container": "main", "node": daemon.status()["host"]}
        (listed,), (kept,) = ask(list, "status")["jobs"], ask(list, "jobs")["jobs"]
        assert (listed["pod"], listed["job_ids"]) == (names, ["ml/train", "train"])
        assert (kept["pods"], kept["job"]) == ([names], "ml/train")
        assert ask(list, "report", "--job", "train")["runs"][0]["pod"] == names
        assert ask(list, "report", "--job", "ml/train-0-x7k2p")["runs"][0]["job"] == "ml/train"
        assert seen(mine) == [1, 1, 1]
        assert seen(other) == seen(lambda command: as_user(USER, command)) == [0, 0, 0]
        assert ask(lambda command: other(command, USER), "status")["jobs"] == []
        words = [*COMMAND, "record", "--pid", job.pid, "--last", "1s", "-o", "/dev/null", "--socket", daemon.socket]
        assert "is in another pod" in run(other(words), check=False).stderr
        job.send_signal(signal.SIGSTOP)
        (hang,) = wait_for(lambda: ask(list, "stacks", "--all")["findings"], 60)
        assert f"`kubectl exec -n ml train-0-x7k2p -c main -- kill -CONT {job.pid}`" in hang["advice"]


HOLD = """
import sys
sys.path.insert(0, {tests!r})
from support.daemons import Client
held = Client({socket!r})
held.until("hello")
print(next(record for record in Client({socket!r}).ask("status") if record["type"] != "hello")["type"], flush=True)
input()
"""


@needs_root
def test_each_pod_has_its_own_share_of_a_limit(node):
    start, pod = node
    daemon = start("limits: {connections_per_user: 2}")
    code, first = HOLD.format(tests=str(ROOT / "tests"), socket=daemon.socket), pod("one")
    with contextlib.ExitStack() as stack:
        answers = [stack.enter_context(running(code, wrap)).stdout.readline() for wrap in (first, pod("two"))]
    assert answers == ["status\n", "status\n"]


BURST = """
import sys
sys.path.insert(0, {tests!r})
from support.daemons import Client
clients = [Client({socket!r}) for _ in range(3)]
print(clients[2].status()["code"], flush=True)
"""


@needs_root
def test_a_new_pods_connections_count_while_its_name_is_looked_up(node):
    start, pod = node
    daemon = start("limits: {connections_per_user: 2}")
    with running(BURST.format(tests=str(ROOT / "tests"), socket=daemon.socket), pod("one")) as burst:
        assert burst.stdout.readline() == "limit\n"


@needs_root
def test_two_pods_whose_jobs_have_one_pid_stay_apart_in_the_history(node, tmp_path):
    start, pod = node
    daemon = start()
    with contextlib.ExitStack() as stack:
        for wrap in (pod("one"), pod("two")):
            stack.enter_context(
                running(
                    JOB.format(daemon.socket),
                    lambda command, wrap=wrap: wrap(["unshare", "--pid", "--kill-child", "--mount-proc", *command]),
                )
            )
        wait_for(lambda: [job.get("step", 0) > 5 for job in daemon.status()["jobs"]] == [True, True], 60)
        cli("record", "--last", "1m", "-o", tmp_path / "all", "--socket", daemon.socket)
    runs = json.loads(cli("report", tmp_path / "all", "--json").stdout)["runs"]
    assert sorted(each["pod"]["name"] for each in runs) == ["one", "two"]
