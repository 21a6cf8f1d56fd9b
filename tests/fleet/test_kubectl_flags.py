"""What is asked of kubectl, which a script plays. tests/kubernetes has a real cluster."""

import json
import sys

import pytest

from profiler_daemon.fleet import launch
from profiler_daemon.fleet.kubectl import Kubectl
from profiler_daemon.fleet.one_job import need_one_id
from support import cli, run, wait_for
from support.jobs import running

# `exec` runs the command here, with the socket that the pod's file names.
KUBECTL = """
import json, os, pathlib, sys
folder, words = pathlib.Path(__file__).parent, sys.argv[1:]
with open(folder / "calls", "a") as calls:
    print(json.dumps(words), file=calls)
pods = json.loads((folder / "pods").read_text())
if "exec" in words:
    command = words[words.index("--") + 1 :]
    name = words[words.index("--") - 1].removeprefix("pod/")
    os.environ["PROFILER_DAEMON_SOCKET"] = pods[name]["socket"]
    os.execvp(command[0], command)
print(json.dumps(pods[words[-1]] if "--" in words else {"items": list(pods.values())}))
"""


def pod(name, socket="", containers=({"name": "main"},), state=None, **metadata):
    statuses = [{"name": each["name"], "state": state or {"running": {}}} for each in containers]
    return {
        "metadata": {"name": name, "namespace": "team", **metadata},
        "spec": {"containers": containers},
        "status": {"phase": "Running", "containerStatuses": statuses},
        "socket": socket,
    }


@pytest.fixture
def pods(tmp_path, monkeypatch):
    (tmp_path / "kubectl").write_text(f"#!{sys.executable}\n{KUBECTL}")
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    return lambda *found: (tmp_path / "pods").write_text(json.dumps({each["metadata"]["name"]: each for each in found}))


def test_values_stay_text(pods, tmp_path):
    pods(pod("a"))
    launcher = Kubectl("--server=x y", "-A", None, ["--tty"], 60).into_selected("--all-namespaces", None)
    (call,) = map(json.loads, (tmp_path / "calls").read_text().splitlines())
    assert call[:2] + call[-1:] == ["--context=--server=x y", "--namespace=-A", "--selector=--all-namespaces"]
    assert launcher.commands["team/a"][-4:] == ["pod/a", "--", "--tty", "fleet-agent"]


def test_the_container_with_the_socket_is_preferred_to_a_sidecar(pods):
    mounts = [{"mountPath": "/run/profiler-daemon/"}]
    default = {"kubectl.kubernetes.io/default-container": "b"}
    pods(
        pod("mounted", containers=[{"name": "a"}, {"name": "b"}, {"name": "c", "volumeMounts": mounts}]),
        pod("annotated", containers=[{"name": "a"}, {"name": "b"}], annotations=default),
    )
    commands = Kubectl(None, None, None, None, 60).into_pods(["mounted", "annotated"], None).commands
    assert "--container=c" in commands["team/mounted"]
    assert "--container=b" in commands["team/annotated"]
    assert (
        Kubectl(None, None, "z", None, 60).into_pods(["mounted"], None).unusable["team/mounted"].reason
        == "no_container"
    )


def test_pods_with_no_rank_are_shown_apart_and_a_crashing_one_fails_alone(pods, shared_daemon, monkeypatch):
    crashing = pod("b", state={"waiting": {"reason": "CrashLoopBackOff"}})
    pods(pod("a", shared_daemon.socket), crashing)
    monkeypatch.setenv("PROFILER_DAEMON_SOCKET", shared_daemon.socket)
    with running("import profiler_daemon; profiler_daemon.attach(); input()"):
        wait_for(lambda: cli("stacks", "--all", check=False).returncode == 0, 60)
        done = cli("stacks", "--pod", "a", "b", check=False)
    assert (done.returncode, done.stdout.splitlines()[0]) == (3, "Pod team/a:")
    assert "team/b: pending: its container main is not running (CrashLoopBackOff)" in done.stderr


def test_python3_is_the_last_resort(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no such/python")
    (tmp_path / "python3").symlink_to("/bin/echo")
    assert run(launch.agent_command(None), env={"PATH": tmp_path}).stdout == "-m profiler_daemon fleet-agent\n"


@pytest.mark.parametrize(
    ("ranks", "needed"),
    [
        ([("j1", 0), ("j2", 1)], True),
        ([("", 0), ("", 1)], True),
        ([("train", 0), ("train", 1), ("j1", None)], False),
        ([("a", 0), ("a", 1), ("b", 0), ("b", 1)], False),
        ([("j1", None), ("j2", None)], False),
    ],
)
def test_ranks_are_one_job_unless_they_repeat(ranks, needed):
    assert need_one_id(ranks) == needed


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["stacks", "--pod=--kubeconfig=x"], "is not a pod's name"),
        (["stacks", "--pod", "a/b/c"], "is not a pod's name"),
        (["stacks", "--all", "--namespace", "a"], "need --pod"),
        (["fleet", "stacks", "--pods", ""], "is not a label selector"),
        (["fleet", "stacks", "--pods", "a=b", "--hosts", "c"], "not allowed with"),
    ],
)
def test_refusals(pods, tmp_path, words, why):
    done = cli(*words, check=False)
    assert (done.returncode, why in done.stderr, (tmp_path / "calls").exists()) == (2, True, False)
