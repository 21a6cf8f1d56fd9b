"""Reaching pods through kubectl, and `run` in a restricted pod, on a real cluster with a daemon on its node."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from support import ROOT
from support.daemons import Daemon
from support.ddp_cluster import inner
from support.kubernetes import PYTHON, pod

pytestmark = [pytest.mark.system, pytest.mark.timeout(400)]

NAMESPACE = "reach"
SUPPORT = ROOT / "tests/support"
IDLE = ["/busybox/sleep", "inf"]


def restricted_pod(shared):
    """It has no temporary folder and no home. `shared` stands in for a volume."""
    job = ["run", "--skip", 2, "--steps", 8, "-o", shared / "restricted", "--", PYTHON, SUPPORT / "tokenizing_job.py"]
    limits = {"limits": {"cpu": "200m"}}
    made = pod("restricted", ["profiler-daemon", *job], namespace=NAMESPACE, socket=False, shared=shared)
    (container,) = made["spec"]["containers"]
    container["securityContext"] |= {"readOnlyRootFilesystem": True, "runAsNonRoot": True}
    container["resources"] = limits
    return made


@pytest.fixture(scope="module")
def shared(cluster):
    """Holds the socket of a daemon of this module's own, so that the chart's folder on the node is left alone."""
    folder = Path(tempfile.mkdtemp(prefix="pd-"))
    folder.chmod(0o1777)
    daemon = Daemon(folder, wrap=cluster.command)
    cluster.add_namespace(NAMESPACE)

    def member(name, command, env=None, **options):
        variables = {"PROFILER_DAEMON_SOCKET": daemon.socket} | (env or {})
        options = {"labels": {"app": "train"}, "shared": folder} | options
        return pod(name, command, namespace=NAMESPACE, env=variables, socket=False, **options)

    job, labels = [PYTHON, SUPPORT / "light_job.py"], {"app": "train", "stepping": ""}
    try:
        cluster.apply(
            restricted_pod(folder),
            *(member(f"rank{rank}", job, {"RANK": rank}, labels=labels) for rank in range(2)),
            member("pending", IDLE, resources={"requests": {"cpu": "9999"}}),
            member("ended", ["/busybox/true"]),
            member("no-socket", IDLE, shared=None),
            member("no-package", IDLE, volumeMounts=[]),
        )
        phases = {"ended": "Succeeded", "no-socket": "Running", "no-package": "Running"}
        phases |= {"rank0": "Running", "rank1": "Running"}
        cluster.wait_for(lambda: phases.items() <= phases_of(cluster).items())
        cluster.wait_for(lambda: sum(job.get("step", 0) > 5 for job in attached(cluster, daemon)) == 2)
        yield folder
    finally:
        cluster.kubectl("delete", "pods", "--all", "--namespace", NAMESPACE)
        inner(daemon.process).terminate()
        daemon.process.wait(60)
        shutil.rmtree(folder)


def phases_of(cluster):
    found = cluster.get("pods", "--namespace", NAMESPACE)["items"]
    return {each["metadata"]["name"]: each["status"]["phase"] for each in found}


def attached(cluster, daemon):
    return json.loads(cluster.cli("status", "--socket", daemon.socket, "--json").stdout)["jobs"]


def reasons(done):
    return dict(line.split(": ")[:2] for line in done.stderr.splitlines() if line.startswith(f"{NAMESPACE}/"))


def test_bare_pods_are_one_job_and_each_other_pod_fails_alone(cluster, shared):
    done = cluster.cli("fleet", "report", "--pods", "app=train", "--namespace", NAMESPACE, "--json", check=False)
    failures = {"pending": "pending", "ended": "ended", "no-socket": "no daemon", "no-package": "not installed"}
    assert (done.returncode, reasons(done)) == (3, {f"{NAMESPACE}/{name}": why for name, why in failures.items()})
    assert "Insufficient cpu" in done.stderr
    runs = json.loads(done.stdout)["runs"]
    assert [(run["job"], run["rank"]) for run in runs] == [(f"{NAMESPACE}/app=train", rank) for rank in range(2)]


def test_the_traces_of_bare_pods_carry_one_id_and_their_pods_names(cluster, shared, tmp_path):
    words = ["--pods", "stepping", "-n", NAMESPACE, "--steps", 2, "--no-report", "-o", tmp_path]
    done = cluster.cli("fleet", "trace", *words, check=False)
    assert done.returncode in (0, 3), done.stderr  # On a busy machine, a rank may miss the common step.
    paths = sorted(tmp_path.glob("*.json"))
    assert [path.name.split(".")[0] for path in paths] == [f"rank{n}_{NAMESPACE}-rank{n}_1" for n in range(2)]
    assert {json.loads(path.read_text())["profilerDaemon"]["job"] for path in paths} == {f"{NAMESPACE}/stepping"}
    assert "same daemon" not in done.stderr


def test_stacks_name_their_pod_beside_one_that_is_gone(cluster, shared):
    done = cluster.cli("stacks", "--pod", "rank1", f"{NAMESPACE}/gone", "-n", NAMESPACE, "--json", check=False)
    assert (done.returncode, reasons(done)) == (3, {f"{NAMESPACE}/gone": "gone"})
    (group,) = (each for each in json.loads(done.stdout)["groups"] if each["is_stepping"])
    assert group["frames"][-1]["file"].endswith("light_job.py")
    assert [(each["pod"], each["rank"], each["pid"]) for each in group["threads"]] == [(f"{NAMESPACE}/rank1", 1, 1)]


def test_a_user_who_may_only_look_is_told_which_right_is_missing(cluster, shared):
    cluster.kubectl("create", "role", "look", "-n", NAMESPACE, "--verb=get,list", "--resource=pods")
    cluster.kubectl("create", "rolebinding", "look", "-n", NAMESPACE, "--role=look", "--user=guest")
    config = json.loads(cluster.kubectl("config", "view", "--raw", "--output=json").stdout)
    config["users"].append({"name": "guest", "user": config["users"][0]["user"] | {"as": "guest"}})
    config["contexts"].append(
        {"name": "guest", "context": {"cluster": "test", "user": "guest", "namespace": NAMESPACE}}
    )
    (shared / "guest.json").write_text(json.dumps(config))

    def refused():
        words = ["stacks", "--pod", "rank0", "--context", "guest"]
        done = cluster.cli(*words, env={"KUBECONFIG": shared / "guest.json"}, check=False)
        return (done.returncode, reasons(done)) == (1, {f"{NAMESPACE}/rank0": "forbidden"}) and done.stderr

    assert 'resource "pods/exec"' in cluster.wait_for(refused)  # The role takes a moment to count.


def test_a_restricted_pod_gets_its_limit_and_its_slow_function(cluster, shared):
    cluster.wait_for(lambda: phases_of(cluster)["restricted"] in ("Succeeded", "Failed"), 300)
    said = " ".join(cluster.kubectl("logs", "--namespace", NAMESPACE, "restricted").stdout.split())
    assert "Mount an emptyDir volume at /tmp" in said
    assert "this pod's seccomp profile blocks perf_event_open" in said
    assert "cgroup CPU quota (20 ms per 100 ms)" in said
    assert "resources.limits.cpu in the pod's spec, which is 200m" in said
    assert "By function: tokenize (tokenizing_job.py:" in said
